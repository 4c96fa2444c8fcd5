// The models view: the plots and the list.

import { request } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { byId, fill, html, say } from "../shared/dom.js";
import { count, rate, size } from "../shared/format.js";
import { copyButton } from "../shared/widgets.js";
import { createPlot } from "./plot.js";
import { createRow } from "./row.js";
import { Samples, sum } from "./samples.js";

const samples = new Samples();
let rows = new Map();
let memoryLimit = null;

const throughput = createPlot({
  title: "Throughput",
  layers: ["All models"],
  format: count,
  ceiling(highest) {
    const unit = 10 ** Math.floor(Math.log10(Math.max(highest, 10)));
    return unit * [1, 2, 4, 6, 10].find((step) => step * unit >= highest);
  },
});
const memory = createPlot({
  title: "Memory",
  layers: ["Weights", "Requests", "Cache"],
  format: size,
  ceiling: (highest) => 2 ** Math.ceil(Math.log2(Math.max(highest * 1.1, 2 ** 22))),
});

export function startModels() {
  const address = new URL("v1", document.baseURI).href;
  fill(byId("address"), "API", html("code", {}, address), copyButton("Copy the address", () => address));
  fill(byId("plots"), throughput.node, memory.node);
  byId("filter").addEventListener("input", drawList);
  byId("only-loaded").addEventListener("change", drawList);
  catalog.hurryWhile(() => !byId("models").hidden);
  catalog.watch(() => {
    // Sampled in every view, so that the plots already show the chat that has just run.
    if (!catalog.problem) samples.add(catalog.models, performance.now() / 1000);
    if (!byId("models").hidden) draw();
  });
  return () => {
    draw();
    catalog.refresh();
    readLimit();
  };
}

async function readLimit() {
  // If this fails, so does the list, and that is reported.
  const text = await request("metrics").then((response) => response.text(), () => "");
  memoryLimit = Number(/^mlxserve_memory_limit_bytes (\S+)/m.exec(text)?.[1]) || memoryLimit;
  draw();
}

function draw() {
  if (!catalog.models) return;
  drawPlots();
  drawList();
  say(byId("warnings"), catalog.warnings.join("\n"));
}

function drawPlots() {
  const last = samples.all.at(-1);
  const peak = Math.max(...samples.all.map(({ tokens }) => tokens));
  const rates = samples.all.map(({ time, tokens }) => ({ time, values: [tokens] }));
  throughput.draw(rates, `${rate(last.tokens)} tokens/s`, `peak ${rate(peak)}`);
  const bytes = samples.all.map((sample) => ({ time: sample.time, values: sample.memory }));
  memory.draw(bytes, size(sum(last.memory)), memoryLimit ? `of ${size(memoryLimit)}` : "");
}

function drawList() {
  const models = catalog.models ?? [];
  const list = byId("model-list");
  rows = new Map(models.map((model) => [model.id, rows.get(model.id) ?? createRow(model)]));
  const nodes = [...rows.values()].map(({ node }) => node);
  if (nodes.length !== list.children.length || nodes.some((node, index) => node !== list.children[index])) {
    fill(list, nodes);
  }
  for (const model of models) {
    const { node, update } = rows.get(model.id);
    node.hidden = !isWanted(model);
    update(model);
  }
  list.hidden = nodes.every((node) => node.hidden);
  const nothing = "No models were found. Start the server with --models-dir FOLDER, or -m MODEL.";
  say(byId("no-models"), list.hidden && (models.length ? "No model matches." : nothing));
}

function isWanted({ id, aliases, task, precision, architecture, status }) {
  const text = [id, ...aliases, task, precision, ...architecture.input_modalities].join(" ").toLowerCase();
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word)) && !(byId("only-loaded").checked && status.value === "unloaded");
}
