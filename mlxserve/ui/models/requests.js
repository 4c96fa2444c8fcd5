// The requests in progress. Each row is changed in place, so that its button keeps its focus.

import { request } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { html, setText } from "../shared/dom.js";
import { count, duration, plural, rate } from "../shared/format.js";
import { ONCE } from "../shared/once.js";
import { STAGES, tokensRead } from "../shared/stages.js";
import { announce } from "../shared/widgets.js";
import { explain, joined } from "../shared/words.js";

const rows = new Map();
let latest = [[], false];

const summary = html("summary");
const list = html("ul", { class: "card", "aria-label": "Requests in progress", onpointerleave: () => drawRequests(...latest) });
/** It is folded at first, or the models' buttons would move with every request. */
export const requestsView = html("details", { id: "requests" }, summary, list);

/** Draws the reply of /requests. */
export function drawRequests(requests, mayCancel) {
  latest = [requests, mayCancel];
  const ids = new Set(requests.map(({ id }) => id));
  // If rows moved under the pointer, a click could cancel someone else's request.
  const isAimedAt = mayCancel && matchMedia("(hover: hover)").matches && list.matches(":hover");
  for (const [id, row] of rows) {
    if (ids.has(id)) continue;
    if (isAimedAt) row.end();
    else {
      row.node.remove();
      rows.delete(id);
    }
  }
  for (const listed of requests) {
    if (!rows.has(listed.id)) {
      rows.set(listed.id, createRow(listed));
      list.append(rows.get(listed.id).node);
    }
    rows.get(listed.id).update(listed, mayCancel);
  }
  list.hidden = !rows.size;
  setText(summary, `${requests.length ? plural(requests.length, "request") : "No requests"} in progress`);
}

function createRow({ id, route, client, client_request_id: givenId }) {
  async function cancel() {
    explain(problem, "");
    try {
      await request("requests/cancel", { json: { id } });
      announce(`Cancelled ${id}`);
    } catch (error) {
      // With a 404 it has ended by itself.
      if (error.status !== 404) explain(problem, error.message);
    }
    catalog.refresh();
  }

  const title = html("h3");
  const status = html("p", { class: "small" });
  const bar = html("progress", { "aria-label": `Progress of ${id}` });
  const details = html("p", { class: "muted small" }, joined([id, givenId, route, client]));
  const problem = html("p", { class: "problem", role: "alert", hidden: true });
  const button = html("button", { onclick: cancel, "aria-label": `Cancel ${id}`, ...ONCE }, "Cancel");
  const about = html("div", { class: "about" }, title, status, bar, details);
  const node = html("li", { class: "model", "aria-label": `Request ${id}` }, about, button, problem);

  function update(listed, mayCancel) {
    setText(title, joined([listed.model, ...listed.other_models]));
    setText(status, joined([STAGES[listed.stage], ...progressOf(listed), duration(listed.age_seconds)]));
    const share = shareDone(listed);
    // It keeps its room, so that the rows below it stay where they are.
    bar.classList.toggle("unused", share === null);
    bar.value = share ?? 0;
    button.hidden = !mayCancel;
  }

  function end() {
    setText(status, "Ended");
    button.disabled = true;
  }
  return { node, update, end };
}

function shareDone({ stage, progress, prompt_tokens: total, processed_tokens: processed }) {
  if (progress?.total) return progress.done / progress.total;
  return stage === "prefill" && processed !== null ? processed / total : null;
}

function progressOf({ stage, progress, prompt_tokens: total, processed_tokens: processed, completion_tokens: generated, tokens_per_second: speed }) {
  if (progress) return [`${count(progress.done)} of ${count(progress.total)} ${progress.unit}`];
  if (stage === "prefill" && total) return [processed === null ? plural(total, "token") : tokensRead(processed, total)];
  if (stage === "decoding" && speed) return [plural(generated, "token"), `${rate(speed)} tokens/s`];
  return [];
}
