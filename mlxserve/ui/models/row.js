// One model in the list. It is changed in place, so that its buttons keep their focus.

import { openNewChat } from "../chat/view.js";
import { request } from "../shared/api.js";
import { catalog, showState } from "../shared/catalog.js";
import { fill, html, say, setText } from "../shared/dom.js";
import { count, duration, size } from "../shared/format.js";
import { ONCE } from "../shared/once.js";
import { copyButton, iconButton } from "../shared/widgets.js";
import { explain, joined } from "../shared/words.js";
import { openTranscribe } from "../transcribe/view.js";
import { offerDeletion } from "./delete.js";
import { management } from "./management.js";
import { offerNewPreset, offerPresetDeletion, offerPresetEdit } from "./presets.js";
import { memoryOf, sum } from "./samples.js";
import { offerSettings } from "./settings.js";
import { createTuningPanel, offerTuning } from "./tuning.js";

export const USES = { chat: ["Chat", openNewChat], speech: ["Transcribe", openTranscribe] };

/** A row is for one id and one task, and for a preset or not. */
export function createRow({ id, task, preset }) {
  let model;
  // The request of ours that is under way, and why the last one failed.
  let pending = null;
  let refusal = "";

  const state = html("span", { class: "state" });
  const tags = html("span", { class: "row wrap" });
  const facts = html("span");
  const usage = html("p", { class: "usage small" });
  const problem = html("p", { class: "problem", role: "alert" });
  const toggle = html("button", { class: "toggle", onclick: change });
  const [useName, use] = USES[task] ?? [];
  const useButton = use && html("button", { onclick: () => use(id) }, useName);
  const tune = iconButton("gauge", "Tune for this machine", () => offer(offerTuning));
  const tuning = createTuningPanel(id);
  const derive = iconButton("plus", "New preset", () => offer(offerNewPreset));
  const configure = iconButton("sliders", preset ? "Edit the preset" : "Model settings", () => offer(preset ? offerPresetEdit : offerSettings));
  const remove = iconButton("trash", "Delete", () => offer(preset ? offerPresetDeletion : offerDeletion), ONCE);
  const node = html(
    "li",
    { class: "model", "aria-label": id },
    html(
      "div",
      { class: "about" },
      html("div", { class: "row" }, html("h2", {}, id), copyButton("Copy the name", () => id)),
      html("div", { class: "row wrap muted small" }, tags, facts),
      usage,
    ),
    html("div", { class: "row" }, state, useButton, toggle, tune, derive, configure, remove),
    tuning.node,
    problem,
  );

  const verb = () => (model.status.value === "unloaded" ? "load" : "unload");

  async function change() {
    if (pending) return;
    [pending, refusal] = [verb(), ""];
    update(model);
    const failure = await request(`models/${pending}`, { json: { model: id } }).then(
      () => "",
      (error) => error.message,
    );
    await catalog.refresh();
    [pending, refusal] = [null, failure];
    update(model);
  }

  async function offer(dialog) {
    refusal = "";
    await dialog(id).catch((error) => (refusal = error.message));
    update(model);
  }

  function update(latest) {
    // A refusal is about the model as it was then.
    if (model && condition(latest) !== condition(model)) refusal = "";
    model = latest;
    const isOffline = model.status.value === "offline";
    // Its model's row has the worker's figures and buttons.
    const isShared = model.served_by !== id;
    toggle.hidden = isOffline || isShared || (verb() === "unload" && !catalog.access.unloads_models);
    configure.hidden = isOffline || !catalog.access.owner;
    derive.hidden = configure.hidden || task !== "chat";
    tune.hidden = configure.hidden || isShared || task !== "chat" || Boolean(model.problem);
    tuning.update();
    remove.hidden = preset ? configure.hidden : isOffline || Boolean(model.adapter) || !catalog.access.manages_models;
    showState(state, model);
    const label = verb() === "load" ? "Load" : "Unload";
    setText(toggle, pending ? { load: "Loading…", unload: "Unloading…" }[pending] : label);
    // Not `disabled`, which would drop the focus.
    toggle.ariaDisabled = String(Boolean(pending));
    const names = [task, ...model.architecture.input_modalities];
    if (tags.textContent !== names.join("")) fill(tags, names.map((name) => html("span", { class: "tag" }, name)));
    const context = task !== "speech" && model.context_length && `${count(model.context_length)} tokens of context`;
    const needs = model.status.value === "unloaded" && !model.problem && `needs about ${size(model.memory_bytes)} of memory`;
    const own = isShared ? [context] : [size(model.size_bytes), model.precision, context, drafting(model.drafter), needs];
    setText(facts, joined([origin(model), ...own]));
    say(usage, !isShared && model.status.value === "loaded" && model.worker && describe(model));
    explain(problem, refusal || model.status.error || (model.problem && `It cannot run: ${model.problem.message}`));
    if (useButton) useButton.hidden = isOffline || Boolean(model.problem);
  }
  return { node, update };
}

const condition = ({ status, problem }) => JSON.stringify([status, problem]);

function origin({ preset, adapter, parent }) {
  if (!parent) return null;
  if (!preset) return `adapter of ${parent}`;
  const hasOwnAdapter = adapter && !parent.endsWith(`:${adapter}`);
  return hasOwnAdapter ? `preset of ${parent}, with the adapter ${adapter}` : `preset of ${parent}`;
}

function drafting(drafter) {
  if (!drafter) return null;
  if (drafter.acceptance === null) return `drafter: ${drafter.name}`;
  const verdict = drafter.looks_broken ? ", looks broken" : "";
  return `drafter: ${drafter.name} (${Math.round(100 * drafter.acceptance)}% accepted${verdict})`;
}

function describe({ id, task, worker }) {
  // A worker counts no socket that is quiet, though that keeps it in memory.
  const isLive = management.requests.data.some(({ stage, model, other_models }) => stage === "live" && [model, ...other_models].includes(id));
  const rest = isLive ? "in a live session" : "idle";
  const memory = memoryOf(worker);
  return joined([
    `${size(sum(memory))} in memory`,
    memory[2] && `${size(memory[2])} of it cached prompts`,
    worker.adapters?.length && `adapters: ${worker.adapters.join(", ")}`,
    worker.running ? `${worker.running} running` : rest,
    worker.waiting && `${worker.waiting} waiting`,
    !isLive && worker.expires_in && `unloads in ${duration(worker.expires_in)}`,
    task === "chat" && worker.unbatched_because && `one request at a time: ${worker.unbatched_because}`,
  ]);
}
