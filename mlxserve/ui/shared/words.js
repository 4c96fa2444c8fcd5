// The server's words, as the page shows them. In them, backticks mark what is to be typed.

import { html } from "./dom.js";

const CODE = /(?<!\\)`([^`]+)`/;

export const joined = (parts) => parts.filter(Boolean).join(" · ");

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** The nodes of a message. A backtick after a backslash is only a backtick. */
export function withCode(text) {
  const parts = text.split(CODE);
  return parts.map((part, index) => (index % 2 ? html("code", {}, part) : part.replaceAll("\\`", "`")));
}

/** A name of the user's own, as a message must hold it to show it unchanged. */
export const verbatim = (name) => name.replaceAll("`", "\\`");

/** An error's message, with the page's label in the place of the request's field that it names. */
export function relabelled({ message, wording }, label) {
  return wording && label ? wording.lead + verbatim(label) + wording.cause : message;
}

/** A reply's notices as lines, each after the name of the file that `fileOf` gives for its field. */
export function noticeLines(notices, fileOf = () => null) {
  const line = ({ message, param }) => {
    const file = fileOf(param);
    // The server is told a document's name, and has put it in the message.
    return file && file.kind !== "document" ? `${verbatim(file.name)}: ${message}` : capitalized(message);
  };
  return notices.map(line).join("\n");
}

/** Like `say`, for such a message. */
export function explain(node, text) {
  if (node.dataset.text !== (text || "")) node.replaceChildren(...withCode(text || ""));
  node.dataset.text = text || "";
  node.hidden = !text;
}
