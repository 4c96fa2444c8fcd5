// The panels on either side of a chat. On a narrow screen one at a time covers it.

import { byId } from "../shared/dom.js";
import { lasting } from "../shared/memory.js";

const NAMES = ["history", "settings"];
// The same width is in chat.css.
const narrow = matchMedia("(max-width: 900px)");

const covering = () => (narrow.matches ? NAMES.find((name) => !byId(name).hidden) : undefined);

function set(name, open) {
  byId(name).hidden = !open;
  byId(`toggle-${name}`).ariaExpanded = String(open);
  byId("conversation").inert = Boolean(covering());
  byId("scrim").hidden = !covering();
}

export function showPanel(name, open) {
  set(name, open);
  if (!narrow.matches) lasting.set(`panel.${name}`, open);
  if (!open) byId(`toggle-${name}`).focus();
  else if (narrow.matches) byId(name).querySelector("button").focus();
}

/** Closes the panel that covers the chat, and tells whether one did. */
export function uncover() {
  const name = covering();
  if (name) showPanel(name, false);
  return Boolean(name);
}

export function startPanels() {
  const arrange = () => {
    for (const name of NAMES) set(name, !narrow.matches && lasting.get(`panel.${name}`, name === "history"));
  };
  for (const name of NAMES) {
    byId(`toggle-${name}`).addEventListener("click", () => showPanel(name, byId(name).hidden));
    byId(name).querySelector(".close").addEventListener("click", () => showPanel(name, false));
  }
  byId("scrim").addEventListener("click", uncover);
  narrow.addEventListener("change", arrange);
  arrange();
}
