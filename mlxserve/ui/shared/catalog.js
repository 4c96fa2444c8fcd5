// The server's models, polled while the page is visible.

import { requestJson } from "./api.js";

const BUSY_MS = 1000;
const IDLE_MS = 4000;

const watchers = [];
const reasonsToHurry = [];
let timer;
let latest = 0;

// The list stays, so that what was chosen does too, but nothing is known to be loaded.
const offline = (model) => ({ ...model, status: { value: "offline" }, worker: undefined });

export const catalog = {
  /** The list of models, or null until the server has answered. */
  models: null,
  /** What this browser may do to them: the reply of /access, which comes with the list. */
  access: null,
  warnings: [],
  problem: "",

  find: (id) => catalog.models?.find((model) => model.id === id),
  watch: (watcher) => watchers.push(watcher),
  /** Adds a condition under which the server is polled more often. */
  hurryWhile: (condition) => reasonsToHurry.push(condition),

  async refresh() {
    clearTimeout(timer);
    const number = ++latest;
    const news = await Promise.all([requestJson("models"), requestJson("access")]).then(
      ([{ data, warnings }, access]) => ({ models: data, access, warnings, problem: "" }),
      (error) => ({ models: catalog.models?.map(offline) ?? null, problem: error.message }),
    );
    if (number !== latest) return;
    Object.assign(catalog, news);
    const wait = reasonsToHurry.some((condition) => condition()) ? BUSY_MS : IDLE_MS;
    if (!document.hidden) timer = setTimeout(catalog.refresh, wait);
    for (const watcher of watchers) watcher();
  },
};

document.addEventListener("visibilitychange", () => document.hidden || catalog.refresh());

const STATES = { unloaded: "Not loaded", loading: "Loading", loaded: "Loaded", failed: "Failed", offline: "Offline" };

export function showState(node, { status }) {
  const state = status.failed && status.value === "unloaded" ? "failed" : status.value;
  if (node.dataset.state === state) return;
  node.dataset.state = state;
  node.textContent = STATES[state] ?? state;
}

/** Keeps a <select> to the models of a task. It holds `wanted` if it can, or else a loaded one. */
export function offerModels(select, task, wanted) {
  const models = (catalog.models ?? []).filter((model) => model.task === task && model.problem?.kind !== "unsupported");
  const ids = models.map((model) => model.id);
  // Rebuilding it would close its menu under the pointer.
  if (select.dataset.ids !== JSON.stringify(ids)) {
    select.dataset.ids = JSON.stringify(ids);
    select.replaceChildren(...ids.map((id) => new Option(id, id)));
    if (!ids.length) select.append(new Option(`No ${task} model`, ""));
    select.disabled = !ids.length;
    select.value = (models.find((model) => model.status.value === "loaded") ?? models[0])?.id ?? "";
  }
  if (ids.includes(wanted) && select.value !== wanted) select.value = wanted;
}
