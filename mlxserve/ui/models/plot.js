// A plot of stacked values over the last minutes.

import { fill, html, setText, svg } from "../shared/dom.js";
import { SPAN_SECONDS, sum } from "./samples.js";

const HEIGHT = 100;

/** Creates a plot's node and its `draw`. `ceiling` rounds the highest value up to the scale's top. */
export function createPlot({ title, layers, format, ceiling }) {
  const [value, detail] = [html("strong"), html("span", { class: "muted small" })];
  const ticks = [html("span"), html("span"), html("span", {}, "0")];
  const box = { viewBox: `0 0 ${SPAN_SECONDS} ${HEIGHT}`, preserveAspectRatio: "none" };
  const canvas = svg("svg", { ...box, role: "img", "aria-label": `${title} over the last two minutes` });
  const legend = layers.map((name, index) => html("span", { class: `swatch layer-${index}` }, name));
  const node = html(
    "figure",
    { class: "card plot" },
    html("figcaption", {}, html("div", { class: "row" }, html("h2", { class: "grow" }, title), legend), value, detail),
    html("div", { class: "ticks", "aria-hidden": "true" }, ticks),
    canvas,
    html("div", { class: "row axis" }, html("span", {}, "2 min ago"), html("span", {}, "now")),
  );

  /** Draws the points. Each has a `time`, and `values` with one for each layer. */
  function draw(points, headline, note) {
    const top = ceiling(Math.max(...points.map(({ values }) => sum(values))));
    const now = points.at(-1).time;
    const edge = (depth) =>
      points.map(({ time, values }) => {
        const height = (sum(values.slice(0, depth)) / top) * HEIGHT;
        return `${(SPAN_SECONDS + time - now).toFixed(2)},${(HEIGHT - height).toFixed(2)}`;
      });
    const shapes = layers.map((_, index) => {
      const area = svg("polygon", { points: [...edge(index + 1), ...edge(index).reverse()].join(" ") });
      return svg("g", { class: `layer-${index}` }, area, svg("polyline", { points: edge(index + 1).join(" ") }));
    });
    const grid = [0, 0.5, 1].map((share) => `M0 ${share * HEIGHT}H${SPAN_SECONDS}`).join("");
    // The lowest is drawn last, so that an empty layer does not hide the line beneath it.
    fill(canvas, svg("path", { class: "grid", d: grid }), shapes.reverse());
    setText(ticks[0], format(top));
    setText(ticks[1], format(top / 2));
    setText(value, headline);
    setText(detail, note);
  }
  return { node, draw };
}
