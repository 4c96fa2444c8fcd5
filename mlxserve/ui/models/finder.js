// Finding a model to download: by its id or address, or among the suggestions. Its verdict comes first.

import { request, requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { byId, fill, html } from "../shared/dom.js";
import { count, size } from "../shared/format.js";
import { capitalized, explain, joined, withCode } from "../shared/words.js";

let checking;

export function startFinder() {
  byId("finder-form").addEventListener("submit", (event) => {
    event.preventDefault();
    check(byId("wanted").value);
  });
  byId("wanted").addEventListener("input", clear);
}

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
  explain(byId("finder-problem"), "");
}

function complain(error) {
  clear();
  explain(byId("finder-problem"), error.message);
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

function showVerdict(verdict) {
  const { model, task, precision, input_modalities, context_length, download_bytes, problem } = verdict;
  const context = task !== "speech" && context_length && `${count(context_length)} tokens of context`;
  const tags = [task, ...input_modalities].map((name) => html("span", { class: "tag" }, name));
  const label = problem ? "Download anyway" : "Download";
  const isHere = !download_bytes && catalog.find(model);
  const button = !problem?.fatal && !isHere && html("button", { class: problem ? "" : "primary", onclick: () => pull(model) }, `${label} · ${size(download_bytes)}`);
  fill(
    byId("verdict"),
    html(
      "div",
      { class: "about" },
      html("h3", {}, model),
      html("div", { class: "row wrap muted small" }, html("span", { class: "row wrap" }, tags), joined([size(verdict.size_bytes), precision, context])),
      html("p", { class: `small ${problem ? (problem.fatal ? "bad" : "doubtful") : "good"}` }, withCode(judgement(verdict, isHere))),
    ),
    button,
  );
  if (button) button.focus();
  else byId("verdict").scrollIntoView({ block: "nearest" });
}

function judgement({ problem, memory_bytes, memory_limit_bytes }, isHere) {
  if (problem) return problem.fatal ? `It cannot run: ${problem.message}.` : `${capitalized(problem.message)}.`;
  if (isHere) return "It is already here, and up to date.";
  return `It fits: it needs about ${size(memory_bytes)} of memory, of ${size(memory_limit_bytes)}.`;
}

async function pull(model) {
  try {
    await request("models/pull", { json: { model } });
  } catch (error) {
    return complain(error);
  }
  clear();
  byId("wanted").value = "";
  byId("finder").dispatchEvent(new Event("pulling"));
}
