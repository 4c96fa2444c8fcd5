// The chat view: which chat is open, and what each action does to it.

import { catalog, offerModels, showState } from "../shared/catalog.js";
import { byId, isComposing, say, setText } from "../shared/dom.js";
import { count } from "../shared/format.js";
import { lasting, thisTab } from "../shared/memory.js";
import { announce, saveFile, toast } from "../shared/widgets.js";
import { answer, answering, liveAnswer, stopAnswer } from "./answer.js";
import { startComposer } from "./composer.js";
import { asMarkdown } from "./export.js";
import { startHistory } from "./history.js";
import { showPanel, startPanels, uncover } from "./panels.js";
import { findMistake, showDefaults, showSettings, startSettings } from "./settings.js";
import { chats, holdFiles, openStore, remove, save, writeJournal } from "./store.js";
import { startTalk } from "./talk.js";
import { drawThread, focusButton, followEnd } from "./thread.js";
import * as tree from "./tree.js";
import { drawWelcome } from "./welcome.js";

const picker = byId("chat-model");
let chat = tree.newChat();
let composer;
let drawHistory;
let drawTalk;
let frame = null;

const chosenModel = () => catalog.find(picker.value);
// What a new chat starts with. This tab's own come first, so that another tab cannot change them unseen.
const lastSettings = () => thisTab.get("settings") ?? lasting.get("settings", {});

/** Sets up the chat view, and returns the function that shows the chat with an id, or a new one. */
export async function startChat() {
  startPanels();
  startSettings((values) => {
    for (const memory of [thisTab, lasting]) memory.set("settings", values);
    chat.settings = values;
    if (!tree.isBlank(chat)) save(chat);
  });
  composer = startComposer({
    current: () => ({ chat, model: chosenModel() }),
    onDraft(drafted) {
      if (!drafted.title) drafted.updated = Date.now();
      if (drafted === chat && picker.value) drafted.model ??= picker.value;
      save(drafted);
      // At once, so that a reload comes back to this draft.
      drawAddress();
      drawSoon();
    },
    onSend: send,
    onStop: stop,
  });
  drawTalk = startTalk({ current: () => ({ chat, model: chosenModel() }), isReady, onChange: drawSoon, onProblem: composer.complain });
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
  showOwnSettings();
  draw();
  composer.draw();
  composer.focus();
  if (chat.id !== previous.id) followEnd();
}

/** Fills the panel with what this chat is sent with. A new chat takes its own copy of the last settings. */
function showOwnSettings() {
  chat.settings ??= lastSettings();
  showSettings(chat.settings);
}

/** Follows what another tab has done to a chat. */
function onNews(id) {
  const written = answering.get(id)?.message;
  if (written && (written.finish === "stopped" || !chats.get(id)?.messages.includes(written))) stopAnswer(id);
  if (id === chat.id) {
    // What was being typed here outlives the chat.
    chat = chats.get(id) ?? { ...tree.newChat(), draft: chat.draft, settings: chat.settings, model: chat.model };
    if (!chats.has(chat.id) && !tree.isBlank(chat)) save(chat);
    showOwnSettings();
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
  if (!tree.isBlank(chat)) save(chat);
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
  showDefaults(model?.worker?.sampling);
  const used = tree.shownLine(chat).findLast((message) => message.usage)?.usage.total_tokens;
  const room = model?.context_length;
  say(byId("context"), used && room && `${count(used)} of ${count(room)} tokens`);
  byId("export").disabled = !chat.messages.length;
  drawTalk();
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
  chat.model = picker.value;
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
    const owner = chat;
    const deletion = tree.removeFrom(chat, message);
    save(chat);
    draw();
    composer.focus();
    offerUndo(`Deleted from “${tree.titleFor(message)}”`, [owner.draft, ...deletion.before], () => {
      // The whole chat may have been deleted since.
      const restored = chats.get(owner.id) ?? owner;
      tree.restore(restored, deletion);
      if (!liveAnswer(restored)) tree.showFrom(restored, deletion.leaf);
      save(restored);
    });
  },
};

async function deleteChat(deleted) {
  stopAnswer(deleted.id);
  const removing = remove(deleted);
  if (deleted.id === chat.id) open();
  else draw();
  await removing;
  offerUndo(`Deleted “${tree.nameOf(deleted)}”`, [deleted.draft, ...deleted.messages], () => chats.has(deleted.id) || save(deleted));
}

/** Says what was deleted. The files of these drafts and messages are kept while it can be undone. */
function offerUndo(text, holders, restore) {
  const release = holdFiles(holders);
  const undo = () => {
    restore();
    release();
    draw();
  };
  toast(text, { undo, settle: release });
}
