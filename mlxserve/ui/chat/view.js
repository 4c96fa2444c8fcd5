// The chat view: which chat is open, and what each action does to it.

import { catalog, offerModels, showState } from "../shared/catalog.js";
import { byId, isComposing, say, setText } from "../shared/dom.js";
import { count } from "../shared/format.js";
import { lasting } from "../shared/memory.js";
import { announce, saveFile, toast } from "../shared/widgets.js";
import { answer, answering, stopAnswer } from "./answer.js";
import { startComposer } from "./composer.js";
import { startHistory } from "./history.js";
import { showPanel, startPanels, uncover } from "./panels.js";
import { findMistake, showDefaults, showSettings, startSettings } from "./settings.js";
import { chats, dropFiles, fileIds, openStore, remove, save } from "./store.js";
import { drawThread, focusButton, followEnd } from "./thread.js";
import * as tree from "./tree.js";
import { drawWelcome } from "./welcome.js";

const picker = byId("chat-model");
let chat = tree.newChat();
let composer;
let drawHistory;
let frame = null;

const chosenModel = () => catalog.find(picker.value);
// Until its first message, a chat follows whatever was last chosen in any other.
const settings = () => chat.settings ?? lasting.get("settings", {});

/** Sets up the chat view, and returns the function that shows the chat with an id, or a new one. */
export async function startChat() {
  startPanels();
  startSettings((values) => {
    lasting.set("settings", values);
    if (chat.title) save(Object.assign(chat, { settings: values }));
    else chat.settings = values;
  });
  composer = startComposer({
    current: () => ({ chat, model: chosenModel() }),
    onSend: send,
    onStop: () => stopAnswer(chat),
  });
  drawHistory = startHistory({ currentId: () => chat.id, onOpen: uncover, onRename: draw, onDelete: deleteChat });
  await openStore({ isBusy: (id) => answering.has(id), onNews });

  picker.addEventListener("change", () => chooseModel(picker.value));
  byId("new-chat").addEventListener("click", () => openNewChat());
  byId("export").addEventListener("click", () => saveFile(`${chat.title}.md`, tree.asMarkdown(chat)));
  document.addEventListener("keydown", onKey);
  catalog.watch(draw);
  catalog.hurryWhile(() => answering.size > 0);
  return open;
}

export function openNewChat(model) {
  uncover();
  if (model) lasting.set("model", model);
  if (location.hash === "#chat") open();
  else location.hash = "#chat";
}

function open(id) {
  const previous = chat;
  chat = chats.get(id) ?? [...chats.values()].find((stored) => !stored.title) ?? tree.newChat();
  if (!chat.title) chat.settings = chat.model = undefined;
  showSettings(settings());
  draw();
  composer.draw();
  composer.focus();
  if (chat.id !== previous.id) followEnd();
}

function onNews(id) {
  if (id === chat.id) {
    chat = chats.get(id) ?? tree.newChat();
    showSettings(settings());
    composer.draw();
  }
  draw();
}

function onKey(event) {
  if (byId("chat").hidden || isComposing(event)) return;
  if (event.key === "Escape" && !uncover()) stopAnswer(chat);
  if (event.key.toLowerCase() === "o" && event.shiftKey && (event.metaKey || event.ctrlKey)) {
    event.preventDefault();
    openNewChat();
  }
}

function chooseModel(id) {
  lasting.set("model", id);
  chat.model = id;
  if (chat.title) save(chat);
  composer.complain("");
  draw();
}

function draw() {
  cancelAnimationFrame(frame);
  frame = null;
  offerModels(picker, "chat", chat.model ?? lasting.get("model"));
  const model = chosenModel();
  byId("chat-model-state").hidden = !model;
  if (model) showState(byId("chat-model-state"), model);
  showDefaults(model);
  const used = tree.shownLine(chat).findLast((message) => message.usage)?.usage.total_tokens;
  const room = model?.context_length;
  say(byId("context"), used && room && `${count(used)} of ${count(room)} tokens`);
  byId("export").disabled = !chat.messages.length;
  drawWelcome(chat, model);
  drawThread(chat, actions);
  drawHistory();
  composer.setBusy(answering.has(chat.id));
  composer.complain();
  drawAddress();
}

function drawAddress() {
  const address = chat.title ? `#chat/${chat.id}` : "#chat";
  const link = byId("to-chat");
  if (link.hash !== address && !byId("chat").hidden) history.replaceState(null, "", address);
  link.hash = address;
  if (!byId("chat").hidden) setText(document.querySelector("title"), `${chat.title || "Chat"} · mlxserve`);
}

/** Whether a request can be made now. If not, the user is told why. */
function isReady() {
  const mistake = findMistake();
  if (mistake) {
    showPanel("settings", true);
    mistake.field.reportValidity();
    composer.complain(mistake.text);
  } else if (!chosenModel()) {
    composer.complain(catalog.problem || "There is no chat model to send this to.");
  }
  return !mistake && Boolean(chosenModel()) && !answering.has(chat.id);
}

function send(content) {
  if (!isReady()) return;
  chat.title ||= tree.titleFor(content);
  chat.draft = { text: "", files: [] };
  composer.draw();
  ask(chat.leaf, content);
}

function ask(parent, content) {
  replyTo(tree.addMessage(chat, parent, { role: "user", ...content }).id);
}

function replyTo(parent) {
  Object.assign(chat, { model: picker.value, settings: settings() });
  tree.addMessage(chat, parent, { role: "assistant", model: chat.model });
  write(chat);
}

async function write(written) {
  const message = tree.shownLine(written).at(-1);
  save(written);
  const ended = answer(written, () => {
    // Not if it was deleted meanwhile.
    if (chats.has(written.id)) save(written);
    frame ??= requestAnimationFrame(draw);
  });
  draw();
  followEnd();
  composer.focus();
  catalog.refresh();
  await ended;
  draw();
  catalog.refresh();
  if (written === chat) announce(message.text);
}

const actions = {
  edit(message, content) {
    if (isReady()) ask(message.parent, content);
  },
  retry(message) {
    if (!isReady()) return;
    // A try that gave nothing is not worth keeping as a version.
    if (message.id === chat.leaf && !message.text && !message.reasoning) tree.removeFrom(chat, message);
    replyTo(message.parent);
  },
  goOn() {
    if (isReady()) write(chat);
  },
  showVersion(id, label) {
    tree.showFrom(chat, id);
    save(chat);
    draw();
    focusButton(id, label);
  },
  remove(message) {
    const { id, leaf } = chat;
    const removed = tree.removeFrom(chat, message);
    const undo = () => {
      const owner = chats.get(id);
      if (!owner) return;
      owner.messages.push(...removed);
      if (!answering.has(id)) owner.leaf = leaf;
      save(owner);
      draw();
    };
    save(chat);
    draw();
    composer.focus();
    toast("Messages deleted", { undo, settle: () => dropFiles(fileIds(removed)) });
  },
};

async function deleteChat(deleted) {
  stopAnswer(deleted);
  const removing = remove(deleted);
  if (deleted.id === chat.id) open();
  else draw();
  await removing;
  const undo = () => {
    save(deleted);
    draw();
  };
  toast("Chat deleted", { undo, settle: () => dropFiles(fileIds([deleted.draft, ...deleted.messages])) });
}
