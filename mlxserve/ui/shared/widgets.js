// Small controls that every view uses.

import { byId, html } from "./dom.js";
import { icon } from "./icons.js";
import { ONCE } from "./once.js";

const TOAST_MS = 10_000;
const COPIED_MS = 1500;

export function iconButton(name, label, onclick, attributes = {}) {
  const named = { type: "button", class: "quiet", "aria-label": label, title: label };
  return html("button", { ...named, onclick, ...attributes }, icon(name));
}

export function copyButton(label, read) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(read()))) return toast("The browser refused to copy.");
    announce("Copied");
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), COPIED_MS);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine there is no Clipboard API.
    const focused = document.activeElement;
    const area = html("textarea", { class: "unseen", readonly: true }, text);
    document.body.append(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    focused?.focus();
    return copied;
  }
}

export function saveFile(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  html("a", { href, download: name }).click();
  // Safari reads it after the click has returned.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A passing notice, as a string or as nodes. With `undo` it has that button, and `settle` is called if nobody presses it. */
export function toast(text, { undo, settle } = {}) {
  const onclick = () => {
    clearTimeout(timer);
    node.remove();
    undo();
  };
  const button = undo && html("button", { onclick, ...ONCE }, "Undo");
  const node = html("div", { class: "toast" }, html("span", { dir: "auto" }, text), button);
  const timer = setTimeout(() => {
    node.remove();
    settle?.();
  }, TOAST_MS);
  byId("toasts").append(node);
}

/** Announces text to screen readers, without showing it. */
export function announce(text) {
  byId("announcer").textContent = text;
}
