// The chat view: which chat is open, and what each action does to it.

import { catalog, offerModels, showState } from "../shared/catalog.js";
import { byId, isComposing, say, setText } from "../shared/dom.js";
import { count } from "../shared/format.js";
import { lasting } from "../shared/memory.js";
import { announce, saveFile, toast } from "../shared/widgets.js";
import { answer, answering, liveAnswer, stopAnswer } from "./answer.js";
import { startComposer } from "./composer.js";
import { asMarkdown } from "./export.js";
import { startHistory } from "./history.js";
import { showPanel, startPanels, uncover } from "./panels.js";
import { findMistake, showDefaults, showSettings, startSettings } from "./settings.js";
import { chats, dropFiles, fileIds, openStore, remove, save, writeJournal } from "./store.js";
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
    onDraft(drafted) {
      if (!drafted.title) drafted.updated = Date.now();
      save(drafted);
      // At once, so that a reload comes back to this draft.
      drawAddress();
      drawSoon();
    },
    onSend: send,
    onStop: stop,
  });
  drawHistory = startHistory({ currentId: () => chat.id, onOpen: uncover, onRename: draw, onDelete: deleteChat });
  await openStore(onNews);
  addEventListener("pagehide", abandonAnswers);

  picker.addEventListener("change", () => chooseModel(picker.value));
  byId("new-chat").addEventListener("click", () => openNewChat());
  byId("export").addEventListener("click", () => saveFile(`${chat.title}.md`, asMarkdown(chat)));
  byId("skip").addEventListener("click", () => byId("draft").focus());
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
  chat = chats.get(id) ?? tree.newChat();
  if (!chat.title) chat.settings = chat.model = undefined;
  showSettings(settings());
  draw();
  composer.draw();
  composer.focus();
  if (chat.id !== previous.id) followEnd();
}

/** Follows what another tab has done to a chat. */
function onNews(id) {
  const written = answering.get(id)?.message;
  if (written && (written.finish === "stopped" || !chats.get(id)?.messages.includes(written))) stopAnswer(id);
  if (id === chat.id) {
    // What was being typed here outlives the chat.
    chat = chats.get(id) ?? { ...tree.newChat(), draft: chat.draft };
    if (!chats.has(chat.id) && !tree.isBlank(chat)) save(chat);
    showSettings(settings());
    composer.draw();
  }
  drawSoon();
}

function stop() {
  if (answering.has(chat.id)) return stopAnswer(chat.id);
  const message = liveAnswer(chat);
  if (!message) return;
  // The tab that is writing it stops when it sees this.
  message.finish = "stopped";
  save(chat);
  draw();
}

/** Marks this tab's answers as no longer being written, since they end with it. */
function abandonAnswers() {
  for (const [id, { message }] of answering) {
    message.writtenAt = null;
    if (chats.has(id)) save(chats.get(id));
  }
  writeJournal();
}

function onKey(event) {
  if (byId("chat").hidden || isComposing(event)) return;
  if (event.key === "Escape" && !uncover()) stop();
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

const drawSoon = () => (frame ??= requestAnimationFrame(draw));

function draw() {
  cancelAnimationFrame(frame);
  frame = null;
  offerModels(picker, "chat", chat.model ?? lasting.get("model"));
  const model = chosenModel();
  byId("chat-model-state").hidden = !model;
  if (model) showState(byId("chat-model-state"), model);
  // In the list of models, this one may be on its way to be unloaded or deleted.
  if (!byId("chat").hidden) showDefaults(model);
  const used = tree.shownLine(chat).findLast((message) => message.usage)?.usage.total_tokens;
  const room = model?.context_length;
  say(byId("context"), used && room && `${count(used)} of ${count(room)} tokens`);
  byId("export").disabled = !chat.messages.length;
  drawWelcome(chat, model);
  drawThread(chat, actions);
  drawHistory();
  composer.setBusy(Boolean(liveAnswer(chat)));
  composer.complain();
  drawAddress();
}

function drawAddress() {
  const address = tree.isBlank(chat) ? "#chat" : `#chat/${chat.id}`;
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
  return !mistake && Boolean(chosenModel()) && !liveAnswer(chat);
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
    if (chats.get(written.id) === written) save(written);
    drawSoon();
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
  draftEdit(message, edit) {
    message.edit = edit;
    save(chat);
    draw();
  },
  sendEdit(message) {
    if (!isReady()) return;
    const content = message.edit;
    message.edit = null;
    ask(message.parent, content);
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
      if (!liveAnswer(owner)) owner.leaf = leaf;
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
  stopAnswer(deleted.id);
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
