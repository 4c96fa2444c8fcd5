// The server's --api-key: asking for it, keeping it, and offering it.

import { byId, say } from "./dom.js";
import { lasting, thisTab } from "./memory.js";

// Each tab keeps its own copy of the key, with the time at which it was given.
const isForgotten = () => lasting.get("keyForgotten", 0) > thisTab.get("keyGiven", 0);

if (isForgotten()) thisTab.set("key", null);
let key = thisTab.get("key") ?? lasting.get("key", "");
let asking = null;

const dialog = byId("key-dialog");
const bytes = () => [...new TextEncoder().encode(key)];

export const currentKey = () => key;

/** The header that carries the key. A header holds bytes, one to a character. */
export const keyHeaders = () =>
  key ? { authorization: `Bearer ${String.fromCharCode(...bytes())}` } : {};

/** The subprotocols that carry the key, since a socket takes no header. Each byte is escaped. */
export function keyProtocols() {
  const escaped = bytes().map((byte) => `%${byte.toString(16).padStart(2, "0")}`);
  return key ? ["realtime", `openai-insecure-api-key.${escaped.join("")}`] : ["realtime"];
}

/** Resolves when another key has been typed. Requests that are refused together share one dialog. */
export function askForKey() {
  if (!asking) {
    asking = Promise.withResolvers();
    say(byId("key-problem"), key && "The server refused that key.");
    dialog.showModal();
    byId("key").select();
  }
  return asking.promise;
}

function keep(remember) {
  thisTab.set("key", key || null);
  thisTab.set("keyGiven", Date.now());
  lasting.set("key", (remember && key) || null);
  byId("forget-key").hidden = !key;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  keep(byId("remember-key").checked);
  asking.resolve();
  asking = null;
  dialog.close();
});

// Nothing works without the key, so Escape does not dismiss the question.
dialog.addEventListener("close", () => asking && !dialog.open && dialog.showModal());

byId("forget-key").hidden = !key;
byId("forget-key").addEventListener("click", () => {
  key = "";
  keep(false);
  lasting.set("keyForgotten", Date.now());
  location.reload();
});

// Not by a reload, which would end this tab's recording or answer.
lasting.watch("keyForgotten", () => {
  key = byId("key").value = "";
  keep(false);
  askForKey();
});
