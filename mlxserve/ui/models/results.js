// The models that a search of Hugging Face found, each with its verdict and a button to download it.

import { html } from "../shared/dom.js";
import { count, size } from "../shared/format.js";
import { capitalized, joined, withCode } from "../shared/words.js";

/** The nodes for a search's reply. `pull` takes a model's id, and `showMore` is null at the limit. */
export function createResults({ data, has_more, warning }, pull, showMore) {
  const rows = data.map((found) => createRow(found, pull));
  return [
    rows.length ? html("ul", { "aria-label": "Search results" }, rows) : html("p", { class: "muted" }, "No MLX model matches. Try fewer or shorter words."),
    warning && html("p", { class: "small doubtful" }, withCode(`${capitalized(warning)}.`)),
    has_more && showMore && html("button", { onclick: showMore }, "Show more"),
  ];
}

function createRow(found, pull) {
  const { id, task, size_bytes, precision, downloads, problem, on_disk } = found;
  const isHopeless = ["unsupported", "broken"].includes(problem?.kind);
  const [tone, words] = judgement(found, isHopeless);
  const about = html(
    "div",
    { class: "about" },
    html("h3", {}, id),
    html("p", { class: "muted small" }, joined([task, size_bytes && size(size_bytes), precision, `${count(downloads)} downloads`])),
    html("p", { class: `small ${tone}` }, withCode(words)),
  );
  const label = problem ? "Download anyway" : "Download";
  const button = !on_disk && !isHopeless && html("button", { "aria-label": `${label}: ${id}`, onclick: () => pull(id) }, label);
  return html("li", {}, about, button);
}

function judgement({ problem, unchecked, on_disk, memory_bytes }, isHopeless) {
  if (isHopeless) return ["bad", `It cannot run: ${problem.message}.`];
  if (problem) return ["doubtful", `${capitalized(problem.message)}.`];
  if (on_disk) return ["good", "It is already here."];
  if (unchecked) return ["muted", `Not checked: ${unchecked}.`];
  return ["good", `It fits: it needs about ${size(memory_bytes)} of memory.`];
}
