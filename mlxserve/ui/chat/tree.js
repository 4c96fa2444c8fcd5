// A chat is plain data. Its messages form a tree, so that an edit or a retry loses nothing:
// each names its `parent`, and the chat's `leaf` picks the line that is shown and sent.

// randomUUID is missing over plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newChat() {
  const draft = { text: "", files: [] };
  return { id: newId(), title: "", updated: Date.now(), messages: [], leaf: null, draft };
}

export function shownLine(chat) {
  const byId = new Map(chat.messages.map((message) => [message.id, message]));
  const line = [];
  for (let at = byId.get(chat.leaf); at; at = byId.get(at.parent)) line.push(at);
  return line.reverse();
}

const childrenOf = (chat, id) => chat.messages.filter((message) => message.parent === id);

export const versionsOf = (chat, message) => childrenOf(chat, message.parent);

export function addMessage(chat, parent, fields) {
  const message = { id: newId(), parent, text: "", ...fields };
  chat.messages.push(message);
  chat.leaf = message.id;
  chat.updated = Date.now();
  return message;
}

/** Shows the newest line that goes through this message. */
export function showFrom(chat, id) {
  for (let next = id; next !== undefined; next = childrenOf(chat, next).at(-1)?.id) chat.leaf = next;
}

/** Removes a message and all that follows from it, and returns those. */
export function removeFrom(chat, message) {
  const ids = new Set([message.id]);
  // A child is always later in the list than its parent.
  for (const other of chat.messages) if (ids.has(other.parent)) ids.add(other.id);
  const removed = chat.messages.filter((other) => ids.has(other.id));
  chat.messages = chat.messages.filter((other) => !ids.has(other.id));
  showFrom(chat, message.parent);
  return removed;
}

export function titleFor({ text, files }) {
  const letters = [...(text.trim().split("\n")[0] || files[0].name)];
  return letters.slice(0, 60).join("") + (letters.length > 60 ? "…" : "");
}

export function asMarkdown(chat) {
  const section = (speaker, ...parts) => [`## ${speaker}`, ...parts].filter(Boolean).join("\n\n");
  const sections = shownLine(chat).map(({ model, files = [], text }) =>
    section(model ?? "You", ...files.map((file) => `*Attached: ${file.name}*`), text),
  );
  if (chat.settings?.system) sections.unshift(section("System", chat.settings.system));
  return `${[`# ${chat.title}`, ...sections].join("\n\n")}\n`;
}
