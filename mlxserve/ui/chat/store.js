// Chats and their files, kept in the browser's database and in step between its tabs.
//
// A tab never overwrites a chat. In one transaction it reads the stored one, merges in what it has
// changed since it last read it, and writes that back. Then it tells the other tabs, which do the same.

import { openDatabase } from "../shared/database.js";
import { lasting } from "../shared/memory.js";
import { merge, same } from "./merge.js";
import { isBlank, mend, newId } from "./tree.js";

const SAVE_MS = 300;
// Longer than another tab can offer to undo a deletion.
const SWEEP_MS = 60_000;
const DAY_MS = 86_400_000;

const database = openDatabase("mlxserve", { chats: { keyPath: "id" }, files: {} });
const otherTabs = new BroadcastChannel("mlxserve.changed-chats");

export const chats = new Map();
// Each chat as this tab last saw it in the database.
const bases = new Map();
// The ids of the chats that may differ from their bases.
const unsaved = new Set();
// The ids of the journal's entries that this tab has taken over.
const replayed = new Set();
const blobs = new Map();
// For each deletion that can still be undone, the drafts and messages that it would bring back.
const undoable = new Set();
let timer = null;
let onNews = () => {};

/** Reads the chats. `listener(id)` is called whenever another tab has changed or deleted one. */
export async function openStore(listener) {
  for (const chat of (await database.read("chats", (store) => store.getAll())) ?? []) {
    chats.set(chat.id, chat);
    bases.set(chat.id, structuredClone(chat));
    if (isBlank(chat) && Date.now() - chat.updated > DAY_MS) remove(chat);
  }
  // Version 0.1.0 left whole chats here as its page closed.
  for (const chat of lasting.get("unsaved", [])) {
    if (chat.revision > (chats.get(chat.id)?.revision ?? 0)) save(chat);
  }
  replayJournal().then(() => unsaved.size || lasting.set("unsaved", null));
  onNews = listener;
  otherTabs.onmessage = ({ data: id }) => sync(id);
  lasting.watch("journal", replayJournal);
  addEventListener("blur", flush);
  document.addEventListener("visibilitychange", flush);
  const files = (await database.read("files", (store) => store.getAllKeys())) ?? [];
  setTimeout(dropFiles, SWEEP_MS, unheld(files));
}

export function save(chat) {
  chats.set(chat.id, chat);
  unsaved.add(chat.id);
  timer ??= setTimeout(flush, SAVE_MS);
}

export function remove({ id }) {
  chats.delete(id);
  unsaved.add(id);
  return sync(id);
}

function flush() {
  clearTimeout(timer);
  timer = null;
  return Promise.all([...unsaved].map(sync));
}

/** Brings this tab's chat and the stored one to their merger. */
async function sync(id) {
  let [merged, changed] = [undefined, false];
  const committed = await database.write("chats", (store) => {
    store.get(id).onsuccess = ({ target: { result: stored } }) => {
      merged = mend(structuredClone(merge(bases.get(id), chats.get(id), stored)));
      changed = !same(merged, stored);
      if (changed && merged) store.put(merged);
      else if (changed) store.delete(id);
      bases.set(id, stored);
      adopt(id, merged);
    };
  });
  if (!committed) return;
  bases.set(id, merged);
  if (same(chats.get(id), merged)) unsaved.delete(id);
  if (changed) otherTabs.postMessage(id);
}

/** Makes this tab's chat equal to another. It keeps its objects, since an answer may be streaming into one. */
function adopt(id, other) {
  if (same(chats.get(id), other)) return;
  if (other) {
    const [chat, copy] = [chats.get(id) ?? { messages: [] }, structuredClone(other)];
    const known = new Map(chat.messages.map((message) => [message.id, message]));
    const messages = copy.messages.map((message) => Object.assign(known.get(message.id) ?? {}, message));
    chats.set(id, Object.assign(chat, copy, { messages }));
  } else chats.delete(id);
  onNews(id);
}

const othersEntries = () => lasting.get("journal", []).filter(({ entry }) => !replayed.has(entry));

/** Notes what is unsaved in storage that is written at once: the database is too slow for a page that is going. */
export function writeJournal() {
  if (!unsaved.size) return;
  const entries = [...unsaved].map((id) => {
    const [base, mine] = [bases.get(id), chats.get(id)];
    // That storage is small, and a merge needs only the messages that differ.
    const apart = (chat, other) =>
      chat && { ...chat, messages: chat.messages.filter((message, index) => !same(message, other?.messages[index])) };
    return { entry: newId(), id, base: apart(base, mine), mine: apart(mine, base) };
  });
  if (lasting.set("journal", [...othersEntries(), ...entries])) for (const { entry } of entries) replayed.add(entry);
}

async function replayJournal() {
  for (const { entry, id, base, mine } of othersEntries()) {
    replayed.add(entry);
    adopt(id, mend(merge(base, mine, structuredClone(chats.get(id)))));
    unsaved.add(id);
  }
  await flush();
  const left = othersEntries();
  if (!unsaved.size) lasting.set("journal", left.length ? left : null);
}

export function saveBlob(id, blob) {
  blobs.set(id, blob);
  return database.write("files", (store) => store.put(blob, id));
}

/** Loads a stored file, or gives undefined if the browser has lost it. */
export async function loadBlob(id) {
  return blobs.get(id) ?? database.read("files", (store) => store.get(id));
}

const fileIds = (holders) => holders.flatMap(({ files = [] }) => files.map(({ id }) => id));

function unheld(ids) {
  const inChats = [...chats.values()].flatMap((chat) => [chat.draft, ...chat.messages]);
  const held = new Set(fileIds([...inChats, ...[...undoable].flat()]));
  return ids.filter((id) => !held.has(id));
}

/** Keeps the files of these drafts and messages, until the function that this returns is called. */
export function holdFiles(holders) {
  undoable.add(holders);
  return () => {
    undoable.delete(holders);
    dropFiles(fileIds(holders));
  };
}

/** Deletes those of these files that no chat holds. */
export function dropFiles(ids) {
  for (const id of unheld(ids)) {
    blobs.delete(id);
    database.write("files", (store) => store.delete(id));
  }
}
