// The server's downloads. Each row is changed in place, so that its buttons keep their focus.

import { request } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { byId, fill, html, onSingleClick, setText } from "../shared/dom.js";
import { duration, size } from "../shared/format.js";
import { ONCE } from "../shared/once.js";
import { announce, iconButton } from "../shared/widgets.js";
import { explain, joined } from "../shared/words.js";
import { offerDeletion } from "./delete.js";
import { USES } from "./row.js";

// The speed is the mean over this long.
const SPEED_SECONDS = 10;
const STATES = { checking: "Starting…", waiting: "Waiting for another download of it…", paused: "Unfinished", failed: "Failed", done: "Downloaded" };

let rows = new Map();

export function drawPulls(pulls) {
  const list = byId("pulls");
  const before = [...rows.keys()];
  rows = new Map(pulls.map(({ model }) => [model, rows.get(model) ?? createPull(model)]));
  if (String(before) !== String([...rows.keys()])) fill(list, [...rows.values()].map(({ node }) => node));
  for (const pull of pulls) rows.get(pull.model).update(pull);
  list.hidden = !pulls.length;
}

function createPull(model) {
  let pull;
  let refusal = "";
  let marks = [];

  const post = (path) => request(path, { json: { model } });
  const attempt = (act) => async () => {
    refusal = "";
    await act().catch((error) => (refusal = error.message));
    catalog.refresh();
  };
  const isActive = () => !["paused", "failed", "done"].includes(pull.state);
  const use = () => USES[catalog.find(model)?.task];

  async function act() {
    if (isActive()) return post("models/pull/cancel");
    if (pull.state !== "done") return post("models/pull");
    use()[1](model);
    return post("models/pull/cancel");
  }

  const status = html("p", { class: "muted small" });
  const bar = html("progress", { "aria-label": `Download of ${model}` });
  const problem = html("p", { class: "problem", role: "alert" });
  const button = html("button", { class: "toggle" });
  onSingleClick(button, attempt(act));
  const discard = iconButton("trash", "Discard", attempt(() => offerDeletion(model, { unfinished: true })), ONCE);
  const dismiss = iconButton("close", "Dismiss", attempt(() => post("models/pull/cancel")), ONCE);
  const about = html("div", { class: "about" }, html("h2", {}, model), bar, status);
  const controls = html("div", { class: "row" }, button, discard, dismiss);
  const node = html("li", { class: "model", "aria-label": `Download of ${model}` }, about, controls, problem);

  function pace() {
    const time = performance.now() / 1000;
    marks = [...marks.filter((mark) => time - mark.time < SPEED_SECONDS), { time, bytes: pull.received_bytes }];
    const speed = (pull.received_bytes - marks[0].bytes) / (time - marks[0].time);
    return speed > 0 ? [`${size(speed)}/s`, `${duration(Math.ceil((pull.total_bytes - pull.received_bytes) / speed))} left`] : [];
  }

  function update(latest) {
    if (pull && pull.state !== latest.state && STATES[latest.state]) announce(`${model}: ${STATES[latest.state]}`);
    pull = latest;
    const { state, total_bytes, received_bytes } = pull;
    const amount = total_bytes && (state === "done" ? size(total_bytes) : `${size(received_bytes)} of ${size(total_bytes)}`);
    const isOffline = Boolean(catalog.problem);
    const speed = state === "downloading" && !isOffline ? pace() : [];
    setText(status, joined([isOffline ? "Offline" : STATES[state], amount, ...speed]));
    controls.hidden = isOffline;
    bar.hidden = state === "done" || !(isActive() || total_bytes);
    bar.value = total_bytes && received_bytes / total_bytes;
    bar.dataset.state = isOffline ? "paused" : state;
    const label = isActive() ? "Cancel" : { paused: "Resume", failed: "Try again", done: use()?.[0] }[state];
    setText(button, label ?? "");
    button.hidden = !label;
    button.classList.toggle("primary", state === "done");
    discard.hidden = state !== "paused";
    dismiss.hidden = !["failed", "done"].includes(state);
    explain(problem, refusal || pull.error || pull.warning);
  }
  return { node, update };
}
