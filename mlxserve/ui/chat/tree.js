// A chat is plain data. Its messages form a tree, so that an edit or a retry loses nothing:
// each names its `parent`, and the chat's `leaf` picks the line that is shown and sent.

// randomUUID is missing over plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newChat() {
  const draft = { text: "", files: [] };
  return { id: newId(), title: "", updated: Date.now(), messages: [], leaf: null, draft };
}

/** Whether nothing has been sent or drafted in a chat. */
export const isBlank = ({ title, draft }) => !title && !draft.text.trim() && !draft.files.length;

/** Makes a merged chat a tree again: one tab may have deleted what another went on from. */
export function mend(chat) {
  if (!chat) return chat;
  const ids = new Set([null, ...chat.messages.map(({ id }) => id)]);
  for (const message of chat.messages) if (!ids.has(message.parent)) message.parent = null;
  if (!ids.has(chat.leaf) || !chat.leaf) showFrom(chat, null);
  return chat;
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

/** Removes a message and all that follows from it, and returns what `restore` needs to undo that. */
export function removeFrom(chat, message) {
  const { messages: before, leaf } = chat;
  const removed = new Set([message.id]);
  // A child is always later in the list than its parent.
  for (const other of before) if (removed.has(other.parent)) removed.add(other.id);
  const ancestors = shownLine({ messages: before, leaf: message.parent }).map(({ id }) => id);
  chat.messages = before.filter((other) => !removed.has(other.id));
  showFrom(chat, message.parent);
  return { before, leaf, needed: new Set([...ancestors, ...removed]) };
}

/** Puts removed messages back in their places, with any that led to them and have gone since. */
export function restore(chat, { before, needed }) {
  const present = new Map(chat.messages.map((message) => [message.id, message]));
  const earlier = before.filter(({ id }) => needed.has(id) || present.has(id)).map((message) => present.get(message.id) ?? message);
  chat.messages = [...new Set([...earlier, ...chat.messages])];
}

/** A chat's name in the list. One that is only a draft goes by that. */
export const nameOf = (chat) => chat.title || `Draft: ${titleFor(chat.draft)}`;

export function titleFor({ text, files }) {
  const letters = [...(text.trim().split("\n")[0] || files[0].name)];
  return letters.slice(0, 60).join("") + (letters.length > 60 ? "…" : "");
}
