// The models view: the finder, the downloads, the plots, the requests and the list.

import { whyLocked } from "../shared/access.js";
import { request } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { byId, fill, html, say } from "../shared/dom.js";
import { count, rate, size } from "../shared/format.js";
import { copyButton } from "../shared/widgets.js";
import { explain } from "../shared/words.js";
import { drawSuggestions, startFinder } from "./finder.js";
import { management } from "./management.js";
import { createPlot } from "./plot.js";
import { drawUnservedPresets } from "./presets.js";
import { drawPulls } from "./pulls.js";
import { drawRequests, requestsView } from "./requests.js";
import { createRow } from "./row.js";
import { Samples, sum } from "./samples.js";

const samples = new Samples();
let rows = new Map();
let memoryLimit = null;
let wantsFinder = false;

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
  byId("plots").after(requestsView);
  byId("filter").addEventListener("input", drawList);
  byId("only-loaded").addEventListener("change", drawList);
  startFinder();
  byId("get-model").addEventListener("click", () => {
    showFinder(!wantsFinder);
    byId("wanted").focus();
  });
  byId("finder").addEventListener("pulling", async () => {
    await management.refresh();
    showFinder(false);
    byId("pulls").querySelector("li:last-child button")?.focus();
  });
  catalog.hurryWhile(() => !byId("models").hidden);
  catalog.watch(() => {
    // Sampled in every view, so that the plots already show the chat that has just run.
    if (!catalog.problem) samples.add(catalog.models, performance.now() / 1000);
    if (byId("models").hidden) return;
    draw();
    if (!catalog.problem) management.refresh().then(draw);
  });
  return (part) => {
    showFinder(part === "get");
    catalog.refresh();
    readLimit();
  };
}

function showFinder(wanted) {
  wantsFinder = wanted;
  draw();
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
  drawManagement();
  explain(byId("warnings"), catalog.warnings.join("\n"));
}

function drawManagement() {
  const { access } = catalog;
  const { pulls, file } = management;
  const isEmpty = !catalog.models.length;
  const finds = access.manages_models && (wantsFinder || (isEmpty && !pulls.length));
  if (finds && byId("finder").hidden) drawSuggestions();
  byId("finder").hidden = !finds;
  byId("get-model").hidden = !access.manages_models || Boolean(catalog.problem) || (isEmpty && !pulls.length);
  byId("get-model").ariaExpanded = String(finds);
  byId("plots").hidden = byId("model-filter").hidden = isEmpty;
  drawPulls(pulls);
  drawUnservedPresets(file?.unserved_presets ?? []);
  requestsView.hidden = isEmpty || Boolean(catalog.problem);
  drawRequests(management.requests.data, management.requests.may_cancel);
  explain(byId("locked"), whyLocked(access));
  // Where there is nothing else to do, it is the point of the page and not a footnote.
  byId("locked").className = isEmpty || wantsFinder ? "note" : "muted small";
  const restart = file?.needs_restart.map((name) => `\`${name}\``).join(", ");
  explain(byId("file-problem"), file?.error && `The settings file was not applied, so the old settings stand: ${file.error}`);
  explain(byId("file-warnings"), file?.warnings.join("\n"));
  explain(byId("file-restart"), restart && `Restart the server to apply ${restart}.`);
}

function drawPlots() {
  const last = samples.all.at(-1);
  const peak = Math.max(...samples.all.map(({ tokens }) => tokens));
  const rates = samples.all.map(({ time, tokens }) => ({ time, values: [tokens] }));
  throughput.draw(rates, catalog.problem ? "Offline" : `${rate(last.tokens)} tokens/s`, `peak ${rate(peak)}`);
  const bytes = samples.all.map((sample) => ({ time: sample.time, values: sample.memory }));
  memory.draw(bytes, catalog.problem ? "Offline" : size(sum(last.memory)), memoryLimit ? `of ${size(memoryLimit)}` : "");
}

const keyOf = ({ id, task, preset }) => `${task} ${preset} ${id}`;

function drawList() {
  const models = catalog.models ?? [];
  const list = byId("model-list");
  rows = new Map(models.map((model) => [keyOf(model), rows.get(keyOf(model)) ?? createRow(model)]));
  const nodes = [...rows.values()].map(({ node }) => node);
  if (nodes.length !== list.children.length || nodes.some((node, index) => node !== list.children[index])) {
    fill(list, nodes);
  }
  for (const model of models) {
    const { node, update } = rows.get(keyOf(model));
    node.hidden = !isWanted(model);
    update(model);
  }
  list.hidden = nodes.every((node) => node.hidden);
  const nothing = catalog.access?.manages_models === false && "There are no models yet.";
  say(byId("no-models"), list.hidden && (models.length ? "No model matches." : nothing));
}

function isWanted({ id, aliases, task, precision, architecture, status }) {
  const text = [id, ...aliases, task, precision, ...architecture.input_modalities].join(" ").toLowerCase();
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word)) && !(byId("only-loaded").checked && status.value === "unloaded");
}
