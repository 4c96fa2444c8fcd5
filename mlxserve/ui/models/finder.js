// Finding a model to download: by a search, by its id or address, or among the suggestions. Its verdict comes first.

import { request, requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { byId, fill, html, setText } from "../shared/dom.js";
import { count, size } from "../shared/format.js";
import { announce } from "../shared/widgets.js";
import { capitalized, explain, joined, withCode } from "../shared/words.js";
import { createResults } from "./results.js";

// How many results a search lists at first, and then with each "Show more".
const LIMITS = [10, 25, 50];

let checking;

export function startFinder() {
  byId("finder-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const wanted = byId("wanted").value.trim();
    if (isOneModel(wanted)) check(wanted);
    else search(wanted, LIMITS);
  });
  byId("wanted").addEventListener("input", clear);
}

/** Whether the text is an id or an address. One with Ollama's tag, or of GGUF, has conversions to search for. */
const isOneModel = (text) => text.includes("/") && !/\s|gguf|:(?!\/\/)/i.test(text);

export async function drawSuggestions() {
  const { data } = await requestJson("models/suggestions").catch(() => ({ data: [] }));
  byId("suggested").hidden = !data.length;
  fill(byId("suggestions"), data.map(createSuggestion));
}

function createSuggestion({ id, purpose, size_bytes }) {
  const onclick = () => check((byId("wanted").value = id));
  const about = html("span", { class: "muted small" }, `${id.split("/")[1]} · about ${size(size_bytes)}`);
  return html("li", {}, html("button", { onclick }, html("span", {}, purpose), about));
}

function clear() {
  checking?.abort();
  fill(byId("verdict"));
  fill(byId("results"));
  setText(byId("find"), isOneModel(byId("wanted").value.trim()) ? "Check" : "Search");
  explain(byId("finder-problem"), "");
}

function complain(error) {
  fill(byId("verdict"));
  explain(byId("finder-problem"), error.message);
  byId("finder-problem").scrollIntoView({ block: "nearest" });
}

async function check(model) {
  clear();
  const { signal } = (checking = new AbortController());
  fill(byId("verdict"), html("p", { class: "muted waiting" }, "Checking the model…"));
  try {
    showVerdict(await requestJson("models/preview", { json: { model }, signal }));
  } catch (error) {
    if (!signal.aborted) complain(error);
  }
}

/** Lists the first of `limits` results. Those on show stay until the longer list has come. */
async function search(query, [limit, ...later]) {
  checking?.abort();
  const { signal } = (checking = new AbortController());
  explain(byId("finder-problem"), "");
  fill(byId("verdict"), html("p", { class: "muted waiting" }, "Searching Hugging Face…"));
  try {
    const results = await requestJson("models/search", { json: { query, limit }, signal });
    fill(byId("verdict"));
    fill(byId("results"), createResults(results, pull, later.length ? () => search(query, later) : null));
    announce(`Models found: ${results.data.length}`);
  } catch (error) {
    if (!signal.aborted) complain(error);
  }
}

function showVerdict(verdict) {
  const { model, task, precision, input_modalities, context_length, download_bytes, problem, drafter } = verdict;
  const context = task !== "speech" && context_length && `${count(context_length)} tokens of context`;
  const tags = [task, ...input_modalities].map((name) => html("span", { class: "tag" }, name));
  const isHere = !download_bytes && catalog.find(model);
  const box = drafter?.download_bytes > 0 && html("input", { type: "checkbox", checked: true, onchange: update });
  const start = () => pull(model, box ? box.checked : undefined);
  const button = !problem?.fatal && (!isHere || box) && html("button", { class: problem ? "" : "primary", onclick: start });
  const summary = html("p", { class: `small ${problem ? (problem.fatal ? "bad" : "doubtful") : "good"}` });

  function update() {
    const hasDrafter = box ? box.checked : drafter && !drafter.problem;
    fill(summary, withCode(judgement(verdict, isHere, hasDrafter ? drafter.memory_bytes : verdict.memory_bytes)));
    if (!button) return;
    const bytes = download_bytes + (hasDrafter ? drafter.download_bytes : 0);
    button.textContent = `${problem ? "Download anyway" : "Download"} · ${size(bytes)}`;
    button.disabled = Boolean(isHere) && !bytes;
  }

  update();
  fill(
    byId("verdict"),
    html(
      "div",
      { class: "about" },
      html("h3", {}, model),
      html("div", { class: "row wrap muted small" }, html("span", { class: "row wrap" }, tags), joined([size(verdict.size_bytes), precision, context])),
      summary,
      drafter && describeDrafter(drafter, box),
    ),
    button,
  );
  if (button) button.focus();
  else byId("verdict").scrollIntoView({ block: "nearest" });
}

/** A model's published drafter: the `box` that declines it, or else why there is nothing to choose. */
function describeDrafter({ model, kind, size_bytes, problem }, box) {
  if (box) return html("label", { class: "check small" }, box, html("span", {}, `With its drafter, for faster answers: ${joined([model, kind, size(size_bytes)])}`));
  const words = problem ? `It comes without the drafter that speeds it up: ${problem}.` : `Its drafter is already here: ${model}.`;
  return html("p", { class: "muted small" }, withCode(words));
}

function judgement({ problem, memory_limit_bytes }, isHere, memoryBytes) {
  if (problem) return problem.fatal ? `It cannot run: ${problem.message}.` : `${capitalized(problem.message)}.`;
  if (isHere) return "It is already here, and up to date.";
  return `It fits: it needs about ${size(memoryBytes)} of memory, of ${size(memory_limit_bytes)}.`;
}

async function pull(model, drafter) {
  try {
    await request("models/pull", { json: { model, drafter } });
  } catch (error) {
    return complain(error);
  }
  byId("wanted").value = "";
  clear();
  byId("finder").dispatchEvent(new Event("pulling"));
}
