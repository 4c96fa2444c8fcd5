// Chats and their files, kept in the browser's database and in step between its tabs.

import { lasting } from "../shared/memory.js";
import { toast } from "../shared/widgets.js";

const SAVE_MS = 500;

export const chats = new Map();
const blobs = new Map();
// Changed and not yet in the database, by id.
const unsaved = new Map();
const otherTabs = new BroadcastChannel("mlxserve.chats");
let database = null;
let timer = null;
let warned = false;

function transact(store, mode, act) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(store, mode);
    const request = act(transaction.objectStore(store));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

const read = (store, act) => transact(store, "readonly", act);

/** Runs a write transaction, and resolves to whether it worked. */
function write(store, act) {
  return transact(store, "readwrite", act).then(() => true, warn);
}

function warn() {
  if (!warned) toast("This browser is not storing chats: its storage is full or turned off.");
  warned = true;
  return false;
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("mlxserve", 1);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("chats", { keyPath: "id" });
      request.result.createObjectStore("files");
    };
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Opens the database. Another tab's change is taken, with a call of `onNews(id)`, unless `isBusy(id)`. */
export async function openStore({ isBusy, onNews }) {
  try {
    database = await openDatabase();
    for (const chat of await read("chats", (store) => store.getAll())) chats.set(chat.id, chat);
  } catch {
    warn();
  }
  for (const chat of lasting.get("unsaved", [])) {
    if (chat.revision > (chats.get(chat.id)?.revision ?? 0)) save(chat);
  }
  flush().then(() => unsaved.size || lasting.set("unsaved", null));
  read("files", (store) => store.getAllKeys()).then(dropFiles, warn);

  otherTabs.onmessage = ({ data: { id, chat } }) => {
    if (isBusy(id) || unsaved.has(id)) return;
    if (chat) chats.set(id, chat);
    else chats.delete(id);
    onNews(id);
  };
  // The database answers too late for a page that is going. This storage is written at once.
  addEventListener("pagehide", () => {
    if (unsaved.size) lasting.set("unsaved", [...lasting.get("unsaved", []), ...unsaved.values()]);
  });
  document.addEventListener("visibilitychange", flush);
}

export function save(chat) {
  chat.revision = (chat.revision ?? 0) + 1;
  chats.set(chat.id, chat);
  unsaved.set(chat.id, chat);
  timer ??= setTimeout(flush, SAVE_MS);
}

function flush() {
  clearTimeout(timer);
  timer = null;
  const writes = [...unsaved.values()].map(async (chat) => {
    const { id, revision } = chat;
    otherTabs.postMessage({ id, chat });
    const written = await write("chats", (store) => store.put(chat));
    if (written && chat.revision === revision) unsaved.delete(id);
  });
  return Promise.all(writes);
}

export function remove({ id }) {
  chats.delete(id);
  unsaved.delete(id);
  otherTabs.postMessage({ id });
  return write("chats", (store) => store.delete(id));
}

export function saveBlob(id, blob) {
  blobs.set(id, blob);
  return write("files", (store) => store.put(blob, id));
}

/** Loads a stored file, or gives undefined if the browser has lost it. */
export async function loadBlob(id) {
  return blobs.get(id) ?? read("files", (store) => store.get(id)).catch(() => undefined);
}

export const fileIds = (holders) => holders.flatMap(({ files = [] }) => files.map(({ id }) => id));

/** Deletes those of these files that no chat holds. */
export function dropFiles(ids) {
  const held = new Set(fileIds([...chats.values()].flatMap((chat) => [chat.draft, ...chat.messages])));
  for (const id of ids.filter((fileId) => !held.has(fileId))) {
    blobs.delete(id);
    write("files", (store) => store.delete(id));
  }
}
