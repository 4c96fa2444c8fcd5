// The list of chats: searching, renaming and deleting them.

import { byId, fill, html, isComposing } from "../shared/dom.js";
import { iconButton } from "../shared/widgets.js";
import { answering } from "./answer.js";
import { chats, save } from "./store.js";

const DAY_MS = 86_400_000;

/** Sets up the list of chats, and returns the function that draws it. */
export function startHistory({ currentId, onOpen, onRename, onDelete }) {
  const [list, search] = ["chats", "search"].map(byId);
  let drawnFrom;

  function draw() {
    const wanted = search.value.trim().toLowerCase();
    const has = (text) => text.toLowerCase().includes(wanted);
    const found = [...chats.values()]
      .filter((chat) => chat.title && (has(chat.title) || chat.messages.some(({ text }) => has(text))))
      .sort((a, b) => b.updated - a.updated);
    // This is called for each token, and must not take the focus or a half-typed name away.
    const facts = found.map((chat) => [chat.id, chat.title, period(chat), answering.has(chat.id)]);
    const source = JSON.stringify([currentId(), wanted, facts]);
    if (source === drawnFrom || list.querySelector("input")) return;
    drawnFrom = source;
    const rows = found.map((chat, index) => {
      const startsPeriod = !index || period(found[index - 1]) !== period(chat);
      return [startsPeriod && html("li", { class: "period" }, period(chat)), row(chat)];
    });
    const nothing = wanted ? "No chat has those words." : "Your chats are kept here, in this browser.";
    fill(list, found.length ? rows : html("li", { class: "muted small nothing" }, nothing));
  }

  function row({ id, title }) {
    const attributes = { href: `#chat/${id}`, title, dir: "auto", onclick: onOpen };
    const link = html("a", { ...attributes, "aria-current": id === currentId() && "true" }, title);
    const node = html(
      "li",
      { class: answering.has(id) ? "row live" : "row" },
      link,
      iconButton("edit", `Rename ${title}`, () => rename(node, id, title)),
      iconButton("trash", `Delete ${title}`, () => onDelete(chats.get(id))),
    );
    return node;
  }

  function rename(node, id, title) {
    const onblur = () => {
      const chat = chats.get(id);
      if (chat && input.value.trim()) save(Object.assign(chat, { title: input.value.trim() }));
      drawnFrom = null;
      input.removeEventListener("blur", onblur);
      input.remove();
      onRename();
    };
    const onkeydown = (event) => {
      if (isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      if (event.key === "Escape") input.value = title;
      onblur();
      list.querySelector(`[href="#chat/${id}"]`)?.focus();
    };
    const input = html("input", { value: title, class: "grow", "aria-label": "Name of the chat", onblur, onkeydown });
    fill(node, input);
    input.focus();
    input.select();
  }

  search.addEventListener("input", draw);
  return draw;
}

function period({ updated }) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - updated) / DAY_MS);
  if (days <= 1) return days === 1 ? "Yesterday" : "Today";
  return days <= 7 ? "Past week" : "Earlier";
}
