// The server's --api-key and the owner's token: getting them, keeping them, and offering them.

import { byId, say } from "./dom.js";
import { lasting, thisTab } from "./memory.js";
import { toast } from "./widgets.js";

// As in system/owner.py.
const TOKEN_PREFIX = "mlxserve-owner-";

// Each tab keeps its own copy of the key, with the time at which it was given.
const isForgotten = () => lasting.get("keyForgotten", 0) > thisTab.get("keyGiven", 0);

if (isForgotten()) for (const name of ["key", "owner"]) thisTab.set(name, null);
let key = thisTab.get("key") ?? lasting.get("key", "");
// Never kept beyond the tab, since another program may serve its own page on this port later.
let owner = thisTab.get("owner", "");
let asking = null;

const dialog = byId("key-dialog");
const bytes = (text) => [...new TextEncoder().encode(text)];
const asHeader = (text) => String.fromCharCode(...bytes(text));

// An earlier version took a token that was typed into the dialog for the key, and could remember it.
if (key.startsWith(TOKEN_PREFIX)) {
  [owner, key] = [key, ""];
  keepInTab();
}
if (lasting.get("key", "").startsWith(TOKEN_PREFIX)) lasting.set("key", null);

/** A text that changes whenever the key or the token does. */
export const credentials = () => JSON.stringify([key, owner]);

/** The headers that carry the key and the token. A header holds bytes, one to a character. */
export const keyHeaders = () => ({
  ...(key && { authorization: `Bearer ${asHeader(key)}` }),
  ...(owner && { "x-api-key": asHeader(owner) }),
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
  keepInTab();
  // The token stands in for the key.
  answered();
  return true;
}

/** Resolves when another key has been typed. Requests that are refused together share one dialog. */
export function askForKey() {
  if (!asking) {
    asking = Promise.withResolvers();
    say(byId("key-problem"), (key || owner) && "The server refused that key.");
    dialog.showModal();
    byId("key").select();
  }
  return asking.promise;
}

function keepInTab() {
  thisTab.set("key", key || null);
  thisTab.set("owner", owner || null);
  thisTab.set("keyGiven", Date.now());
  byId("forget-key").hidden = !key && !owner;
}

function answered() {
  asking?.resolve();
  asking = null;
  dialog.close();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  if (typed.startsWith(TOKEN_PREFIX)) {
    owner = typed;
    if (byId("remember-key").checked) toast("That is the owner's token, which is kept for this tab only.");
  } else {
    key = typed;
    lasting.set("key", byId("remember-key").checked ? key : null);
  }
  keepInTab();
  answered();
});

// Nothing works without the key, so Escape does not dismiss the question.
dialog.addEventListener("close", () => asking && !dialog.open && dialog.showModal());

byId("forget-key").hidden = !key && !owner;
byId("forget-key").addEventListener("click", () => {
  key = owner = "";
  keepInTab();
  lasting.set("key", null);
  lasting.set("keyForgotten", Date.now());
  location.reload();
});

// Not by a reload, which would end this tab's recording or answer.
lasting.watch("keyForgotten", () => {
  const hadKey = Boolean(key);
  key = owner = byId("key").value = "";
  keepInTab();
  if (hadKey) askForKey();
});
