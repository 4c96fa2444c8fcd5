// The server's --api-key and the owner's token: getting them, keeping them, and offering them.

import { byId, say } from "./dom.js";
import { lasting, thisTab } from "./memory.js";

// Each tab keeps its own copy of the key, with the time at which it was given.
const isForgotten = () => lasting.get("keyForgotten", 0) > thisTab.get("keyGiven", 0);

if (isForgotten()) for (const name of ["key", "owner"]) thisTab.set(name, null);
let key = thisTab.get("key") ?? lasting.get("key", "");
// Never kept beyond the tab, since another program may serve its own page on this port later.
let owner = thisTab.get("owner", "");
let asking = null;

const dialog = byId("key-dialog");
const bytes = (text) => [...new TextEncoder().encode(text)];

export const currentKey = () => key;

/** The headers that carry the key and the token. A header holds bytes, one to a character. */
export const keyHeaders = () => ({
  ...(key && { authorization: `Bearer ${String.fromCharCode(...bytes(key))}` }),
  ...(owner && { "x-api-key": owner }),
});

/** The subprotocols that carry them, since a socket takes no header. Each byte is escaped. */
export function keyProtocols() {
  const escaped = (text) => bytes(text).map((byte) => `%${byte.toString(16).padStart(2, "0")}`).join("");
  return ["realtime", ...[...new Set([key, owner])].filter(Boolean).map((text) => `openai-insecure-api-key.${escaped(text)}`)];
}

/** Takes the token out of an owner's link, and out of the address bar. Returns whether there was one. */
export function takeOwnerToken() {
  const [, token] = /^#owner=([\w-]+)$/.exec(location.hash) ?? [];
  if (!token) return false;
  history.replaceState(null, "", location.pathname);
  owner = token;
  keep(Boolean(lasting.get("key")));
  // The token stands in for the key.
  answered();
  return true;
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
  thisTab.set("owner", owner || null);
  thisTab.set("keyGiven", Date.now());
  lasting.set("key", (remember && key) || null);
  byId("forget-key").hidden = !key && !owner;
}

function answered() {
  asking?.resolve();
  asking = null;
  dialog.close();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  keep(byId("remember-key").checked);
  answered();
});

// Nothing works without the key, so Escape does not dismiss the question.
dialog.addEventListener("close", () => asking && !dialog.open && dialog.showModal());

byId("forget-key").hidden = !key && !owner;
byId("forget-key").addEventListener("click", () => {
  key = owner = "";
  keep(false);
  lasting.set("keyForgotten", Date.now());
  location.reload();
});

// Not by a reload, which would end this tab's recording or answer.
lasting.watch("keyForgotten", () => {
  const hadKey = Boolean(key);
  key = owner = byId("key").value = "";
  keep(false);
  if (hadKey) askForKey();
});
