// The Talk button beside the message box, and the bar that shows while a call goes on.

import { byId, html, setText } from "../shared/dom.js";
import { iconButton } from "../shared/widgets.js";
import { explain } from "../shared/words.js";
import { whyNoMicrophone } from "../transcribe/microphone.js";
import { Call } from "./call.js";
import { preferredModel } from "./voice.js";

const PHASES = {
  connecting: "Connecting…",
  listening: "Listening…",
  hearing: "Hearing you…",
  thinking: "Thinking…",
  speaking: "Speaking. Talk to interrupt.",
};

/** Sets up talking, and returns the function that follows the chat and the model on screen. */
export function startTalk({ current, isReady, onChange, onProblem }) {
  let call = null;
  const button = iconButton("microphone", "Talk", begin, { type: "button", hidden: true });
  const phase = html("span", { class: "grow", role: "status" });
  const hangUp = html("button", { type: "button", onclick: () => call?.end() }, "End the talk");
  const bar = html("div", { id: "talk-bar", class: "row", hidden: true }, phase, hangUp);
  const note = html("p", { id: "talk-note", class: "note", role: "status", hidden: true });
  byId("send").before(button);
  byId("composer-note").before(note, bar);
  // The microphone must not stay open behind another view.
  addEventListener("hashchange", () => location.hash.startsWith("#chat") || call?.end());

  function begin() {
    onProblem(whyNoMicrophone());
    if (call || whyNoMicrophone() || !isReady()) return;
    const { chat, model } = current();
    call = new Call(chat, model.id, {
      onChange,
      onPhase: (name) => setText(phase, PHASES[name]),
      onNote: (text) => explain(note, text),
      onEnd,
    });
    draw();
    hangUp.focus();
  }

  function onEnd(problem) {
    const hadFocus = document.activeElement === hangUp;
    call = null;
    explain(note, "");
    draw();
    if (hadFocus) button.focus();
    if (problem) onProblem(problem);
    onChange();
  }

  function draw() {
    const { chat, model } = current();
    // The server has its own copy of the history, which any other change would outdate.
    if (call && (call.chatId !== chat.id || call.leaf !== chat.leaf || call.model !== model?.id)) return call.end();
    button.hidden = Boolean(call) || !preferredModel("speech");
    bar.hidden = !call;
  }
  return draw;
}
