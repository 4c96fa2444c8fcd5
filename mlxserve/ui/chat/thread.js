// The shown line of messages, which stays scrolled to its end until the reader scrolls away.

import { byId } from "../shared/dom.js";
import { liveAnswer } from "./answer.js";
import { drawMessage } from "./message.js";
import { shownLine, versionsOf } from "./tree.js";
import { stopIfGone } from "./voice.js";

const NEAR_END_PX = 40;

const [scroller, thread, toEnd] = ["scroller", "thread", "to-end"].map(byId);
let drawn = new Map();
let following = true;
let lastTop = 0;

export function drawThread(chat, actions) {
  const line = shownLine(chat);
  const live = liveAnswer(chat);
  drawn = new Map(line.map((message) => [message.id, drawn.get(message.id) ?? drawMessage(message, actions)]));
  for (const node of [...thread.children]) if (!drawn.has(node.dataset.id)) node.remove();
  for (const [index, message] of line.entries()) {
    const { node, update } = drawn.get(message.id);
    if (!node.isConnected) thread.insertBefore(node, thread.children[index] ?? null);
    const versions = versionsOf(chat, message).map(({ id }) => id);
    update(message, { versions, busy: Boolean(live), live: message === live, isLast: message === line.at(-1) });
  }
  stopIfGone();
}

/** Moves the focus to a message's button of that name, or to its first if that one is disabled. */
export function focusButton(id, label) {
  const buttons = [...drawn.get(id).node.querySelectorAll("footer button:enabled")];
  (buttons.find((button) => button.ariaLabel === label) ?? buttons[0])?.focus();
}

export function followEnd() {
  following = true;
  toEnd.hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

const isNearEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;

function stopFollowing() {
  following = false;
  toEnd.hidden = isNearEnd();
}

scroller.addEventListener("scroll", () => {
  // Only a move upwards is the reader's: the end also gets further away as text arrives.
  if (isNearEnd()) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
  toEnd.hidden = following;
});
// Reasoning that is unfolded is to be read from its start.
thread.addEventListener("click", (event) => event.target.closest("summary") && stopFollowing());
toEnd.addEventListener("click", followEnd);

const sizes = new ResizeObserver(() => (following ? followEnd() : stopFollowing()));
sizes.observe(thread);
sizes.observe(scroller);
