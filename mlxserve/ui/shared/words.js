// The server's words, as the page shows them. In them, backticks mark what is to be typed.

import { html } from "./dom.js";

// Python's name for an error, and the system's number for it, tell a page's user nothing.
const JARGON = /\b(?:[A-Z]\w*)?(?:Error|Exception|Timeout): |\[Errno -?\d+\] /g;
// Where a file lay in a request. A chat from an earlier version holds errors that say only this.
const PART = /`messages\[\d+\]\.content\[\d+\][^`]*`/g;
const CODE = /(?<!\\)`([^`]+)`/;

export const joined = (parts) => parts.filter(Boolean).join(" · ");

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** The nodes of a message. A backtick after a backslash is only a backtick. */
export function withCode(text) {
  const parts = text.replace(JARGON, "").replace(PART, "An attachment").split(CODE);
  return parts.map((part, index) => (index % 2 ? html("code", {}, part) : part.replaceAll("\\`", "`")));
}

/** A name of the user's own, as a message must hold it to show it unchanged. */
export const verbatim = (name) => name.replaceAll("`", "\\`");

/** An error's message, with the page's label in the place of the request's field that it names. */
export function relabelled({ message, field }, label) {
  if (!field || !label) return message;
  // The server may have put a file's name after the field.
  return message.replace(`\`${field}\` (${label})`, () => `\`${field}\``).replace(`\`${field}\``, () => verbatim(label));
}

/** A reply's notices as lines, each after the name of the file that `nameOf` gives for its field. */
export function noticeLines(notices, nameOf = () => null) {
  const line = ({ message, param }) => {
    const name = nameOf(param);
    return name && !message.includes(name) ? `${verbatim(name)}: ${message}` : capitalized(message);
  };
  return notices.map(line).join("\n");
}

/** Like `say`, for such a message. */
export function explain(node, text) {
  if (node.dataset.text !== (text || "")) node.replaceChildren(...withCode(text || ""));
  node.dataset.text = text || "";
  node.hidden = !text;
}
