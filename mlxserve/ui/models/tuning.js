// Tuning a model: the dialog that starts it, and its progress and result under the model's name.

import { request } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { fill, html, onSingleClick, say, setText, whenChanged } from "../shared/dom.js";
import { rate } from "../shared/format.js";
import { announce } from "../shared/widgets.js";
import { explain } from "../shared/words.js";
import { openDialog } from "./dialog.js";
import { management } from "./management.js";

export async function offerTuning(model) {
  openDialog({
    title: `Tune ${model}?`,
    content: [
      html("p", { class: "muted" }, "This times other ways to run the model on this machine, and keeps those that are faster. It takes a few minutes."),
      html("p", { class: "note" }, "Every model is unloaded first. A request to any model stops the tuning."),
    ],
    action: "Tune",
    async submit() {
      await request("models/tune", { json: { model } });
      await management.refresh();
      await catalog.refresh();
    },
  });
}

/** The part of a model's row that shows its tuning. It is hidden while the last one was another's. */
export function createTuningPanel(model) {
  let lastState;
  const bar = html("progress", { "aria-label": `Tuning of ${model}` });
  const status = html("p", { class: "small" });
  const result = html("div");
  const problem = html("p", { class: "problem", role: "alert" });
  const button = html("button");
  const node = html("div", { class: "tuning", hidden: true }, html("div", { class: "about" }, bar, status, result, problem), button);
  const drawResult = whenChanged((tuning) => fill(result, tuning && describe(tuning)));

  onSingleClick(button, async () => {
    await request("models/tune/cancel", { json: {} }).catch((error) => explain(problem, error.message));
    await management.refresh();
    update();
  });

  function update() {
    const { tuning } = management;
    node.hidden = tuning?.model !== model || Boolean(catalog.problem);
    if (node.hidden) return;
    const isRunning = tuning.state === "running";
    if (lastState === "running" && !isRunning) announce(`The tuning of ${model} has ended`);
    lastState = tuning.state;
    bar.hidden = !isRunning;
    bar.value = tuning.progress.fraction;
    say(status, isRunning && `Tuning: ${tuning.progress.stage}…`);
    drawResult(tuning.result);
    explain(problem, tuning.error);
    setText(button, isRunning ? "Stop tuning" : "Dismiss");
  }
  return { node, update };
}

function describe({ choices, gains, in_use, float16 }) {
  const helped = Object.keys(choices).length > 0;
  const summary = helped
    ? `Tuned. From its next load it runs with: ${[...new Set(Object.values(in_use))].join("; ")}.`
    : "Nothing helped: on this machine, no choice is measurably faster than the defaults.";
  return [html("p", { class: "small" }, summary), table(["Before", "After"], gains), float16?.is_faster && describeFloat16(float16)];
}

function describeFloat16({ gains, verify_passed, fault }) {
  const verdict = verify_passed
    ? "and passes its checks. It changes rounding, so it is used only if you set it in the model's settings"
    : `but fails its checks: ${fault}`;
  return [html("p", { class: "small" }, `The number type float16 is faster, ${verdict}.`), table(["bfloat16", "float16"], gains)];
}

function table(columns, gains) {
  const heading = html("tr", {}, ["Tokens/s", ...columns].map((name) => html("th", { scope: "col" }, name)));
  const rows = gains.map(({ workload, before, after }) =>
    html("tr", {}, html("th", { scope: "row" }, workload), html("td", {}, rate(before)), html("td", {}, rate(after))),
  );
  return html("table", { class: "small" }, html("thead", {}, heading), html("tbody", {}, rows));
}
