// Where a message is written. The draft belongs to its chat, and is stored with it.

import { byId, fill, fitHeight, isSubmit, isTouch, onSingleClick, say, setValue, whenChanged } from "../shared/dom.js";
import { acceptFiles } from "../shared/intake.js";
import { attach, leftOut, mismatch, preview, refusedEarlier } from "./attachments.js";
import { dropFiles } from "./store.js";
import { shownLine } from "./tree.js";

const area = byId("draft");

/** Sets up the message box. `current` gives the chat and the model on screen. */
export function startComposer({ current, onDraft, onSend, onStop }) {
  let problem = "";
  let attaching = Promise.resolve();
  let refusedCount = 0;

  const drawFiles = whenChanged((files) => fill(byId("draft-files"), files.map((file) => preview(file, () => detach(file)))));

  function draw() {
    const { chat } = current();
    setValue(area, chat.draft.text);
    fitHeight(area);
    drawFiles(chat.draft.files);
    complain("");
  }

  function complain(text = problem) {
    const { chat, model } = current();
    problem = text;
    say(byId("composer-problem"), problem || mismatch(chat.draft.files, model));
    const line = shownLine(chat);
    say(byId("composer-note"), leftOut(line, model) || refusedEarlier(line));
  }

  function detach({ id }) {
    const { chat } = current();
    chat.draft.files = chat.draft.files.filter((file) => file.id !== id);
    onDraft(chat);
    dropFiles([id]);
    draw();
    area.focus();
  }

  async function take(chat, files) {
    const refusals = [];
    for (const file of files) {
      await attach(file).then(
        (attached) => chat.draft.files.push(attached),
        (error) => refusals.push(error.message),
      );
    }
    refusedCount += refusals.length;
    onDraft(chat);
    draw();
    complain(refusals.join("\n"));
    focus();
  }

  async function submit(event) {
    event.preventDefault();
    // A file that was pasted just before Enter belongs to this message, which waits if it is refused.
    const refusedBefore = refusedCount;
    await attaching;
    if (refusedCount > refusedBefore) return;
    const { chat, model } = current();
    const { text, files } = chat.draft;
    complain("");
    if ((text.trim() || files.length) && !mismatch(files, model)) onSend({ text, files });
  }

  function setBusy(busy) {
    const [shown, gone] = (busy ? ["stop", "send"] : ["send", "stop"]).map(byId);
    if (document.activeElement === gone) focus();
    shown.hidden = false;
    gone.hidden = true;
  }

  // On a phone, focus would raise the keyboard over the answer.
  const focus = () => isTouch() || area.focus();

  area.addEventListener("input", () => {
    const { chat } = current();
    chat.draft.text = area.value;
    onDraft(chat);
    fitHeight(area);
  });
  area.addEventListener("keydown", (event) => isSubmit(event) && submit(event));
  addEventListener("resize", () => fitHeight(area));
  onSingleClick(byId("send"), submit);
  onSingleClick(byId("stop"), onStop);
  acceptFiles({ view: byId("chat"), button: byId("attach"), input: byId("attach-input") }, (files) => {
    const { chat } = current();
    attaching = attaching.then(() => take(chat, files));
  });
  return { draw, complain, setBusy, focus };
}
