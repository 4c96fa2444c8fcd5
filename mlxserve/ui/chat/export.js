// A chat, or an answer, as Markdown.

import { fenceFor, withFenceClosed } from "../markdown/fences.js";
import { shownLine } from "./tree.js";

/** Whether an answer is JSON, whose underscores and backslashes Markdown would change. */
export function isJson({ json, text }) {
  return Boolean(text) && (json || /^\s*(\[\s*)?\{\s*"/.test(text) || /^\s*\[\s*"/.test(text));
}

/** An answer's text as Markdown. A fence around JSON is left open, so that the text can grow. */
export const sourceOf = (message) => (isJson(message) ? fenceFor(message.text, "json") : "") + message.text;

export function asMarkdown(chat) {
  const section = (speaker, ...parts) => [`## ${speaker}`, ...parts.filter(Boolean).map(withFenceClosed)].join("\n\n");
  const sections = shownLine(chat).map((message) =>
    section(message.model ?? "You", ...(message.files ?? []).map((file) => `*Attached: ${file.name}*`), sourceOf(message)),
  );
  if (chat.settings?.system) sections.unshift(section("System", chat.settings.system));
  return `${[`# ${chat.title}`, ...sections].join("\n\n")}\n`;
}
