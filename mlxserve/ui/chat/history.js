// The list of chats: searching, renaming and deleting them.

import { byId, fill, html, isComposing } from "../shared/dom.js";
import { ONCE } from "../shared/once.js";
import { iconButton } from "../shared/widgets.js";
import { liveAnswer } from "./answer.js";
import { chats, save } from "./store.js";
import { isBlank, nameOf } from "./tree.js";

const DAY_MS = 86_400_000;

/** Sets up the list of chats, and returns the function that draws it. */
export function startHistory({ currentId, onOpen, onRename, onDelete }) {
  const [list, search] = ["chats", "search"].map(byId);
  let drawnFrom;

  function draw() {
    const wanted = folded(search.value).split(/\s+/).filter(Boolean);
    const found = [...chats.values()]
      .filter((chat) => !isBlank(chat) && (!wanted.length || hasAll(chat, wanted)))
      .sort((a, b) => b.updated - a.updated);
    // This is called for each token, and must not take the focus or a half-typed name away.
    const facts = found.map((chat) => [chat.id, nameOf(chat), period(chat), Boolean(liveAnswer(chat))]);
    const source = JSON.stringify([currentId(), wanted, facts]);
    if (source === drawnFrom || list.querySelector("input")) return;
    drawnFrom = source;
    const rows = found.map((chat, index) => {
      const startsPeriod = !index || period(found[index - 1]) !== period(chat);
      return [startsPeriod && html("li", { class: "period" }, period(chat)), row(chat)];
    });
    const nothing = wanted.length ? "No chat has those words." : "Your chats are kept here, in this browser.";
    const focused = list.querySelector("a:focus")?.hash;
    fill(list, found.length ? rows : html("li", { class: "muted small nothing" }, nothing));
    makeTabStop((list.querySelector("[aria-current]") ?? list.querySelector("a"))?.parentNode);
    if (focused) list.querySelector(`[href="${focused}"]`)?.focus();
  }

  /** Tab visits one row of the list, however long it is. The arrow keys reach the others. */
  function makeTabStop(row) {
    for (const control of list.querySelectorAll("a, button")) control.tabIndex = control.parentNode === row ? 0 : -1;
  }

  function onArrow(event) {
    const links = [...list.querySelectorAll("a")];
    const at = links.findIndex((link) => link.parentNode === event.target.parentNode);
    const next = links[{ ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: links.length - 1 }[event.key]];
    if (at < 0 || !next) return;
    event.preventDefault();
    next.focus();
  }

  function row(chat) {
    const [id, title] = [chat.id, nameOf(chat)];
    const attributes = { href: `#chat/${id}`, title, dir: "auto", onclick: onOpen };
    const link = html("a", { ...attributes, "aria-current": id === currentId() && "true" }, title);
    const node = html(
      "li",
      { class: liveAnswer(chat) ? "row live" : "row" },
      link,
      Boolean(chat.title) && iconButton("edit", `Rename ${title}`, () => rename(node, id, title)),
      iconButton("trash", `Delete ${title}`, () => onDelete(chats.get(id)), ONCE),
    );
    return node;
  }

  function rename(node, id, title) {
    const oninput = () => chats.has(id) && save(Object.assign(chats.get(id), { title: input.value.trim() || title }));
    const onblur = () => {
      oninput();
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
    const input = html("input", { value: title, class: "grow", "aria-label": "Name of the chat", oninput, onblur, onkeydown });
    fill(node, input);
    input.focus();
    input.select();
  }

  search.addEventListener("input", draw);
  list.addEventListener("keydown", onArrow);
  list.addEventListener("focusin", ({ target }) => makeTabStop(target.parentNode));
  return draw;
}

/** Text without case or accents. */
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

function hasAll({ title, draft, messages }, words) {
  const parts = [draft, ...messages].flatMap(({ text, files = [] }) => [text, ...files.map(({ name }) => name)]);
  const text = folded([title, ...parts].join("\n"));
  return words.every((word) => text.includes(word));
}

function period({ updated }) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - updated) / DAY_MS);
  if (days <= 1) return days === 1 ? "Yesterday" : "Today";
  return days <= 7 ? "Past week" : "Earlier";
}
