// The server's words, as the page shows them.

import { html } from "../shared/dom.js";

export const joined = (parts) => parts.filter(Boolean).join(" · ");

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** The nodes of a message in which backticks mark what is to be typed. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

/** Like `say`, for such a message. */
export function explain(node, text) {
  if (node.dataset.text !== (text || "")) node.replaceChildren(...withCode(text || ""));
  node.dataset.text = text || "";
  node.hidden = !text;
}
