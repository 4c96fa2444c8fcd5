// The browser's database, with promises. A browser may refuse to store, and the page must still work.

import { toast } from "./widgets.js";

let warned = false;

function warn() {
  if (!warned) toast("This browser is not storing your work: its storage is full or turned off.");
  warned = true;
  return false;
}

/** Opens a database. `stores` holds the options of each of its object stores, by name. */
export function openDatabase(name, stores) {
  const opening = new Promise((resolve, reject) => {
    const request = indexedDB.open(name, 1);
    request.onupgradeneeded = () => {
      for (const [store, options] of Object.entries(stores)) request.result.createObjectStore(store, options);
    };
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

  async function transact(store, mode, act) {
    const transaction = (await opening).transaction(store, mode);
    const request = act(transaction.objectStore(store));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  }

  return {
    /** Resolves to the result of the request that `act` makes, or to undefined if that fails. */
    read: (store, act) => transact(store, "readonly", act).catch(() => void warn()),
    /** Resolves to whether the transaction was committed. */
    write: (store, act) => transact(store, "readwrite", act).then(() => true, warn),
  };
}
