// Markdown's blocks as nodes.

import { html } from "../shared/dom.js";
import { copyButton } from "../shared/widgets.js";
import { parseBlocks } from "./blocks.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";
import { formula } from "./math.js";

const drawnFrom = new WeakMap();

/** Renders Markdown, redrawing only the blocks that changed, so that a selection survives. */
export function renderMarkdown(container, text) {
  const blocks = parseBlocks(text);
  blocks.forEach((block, index) => {
    const [old, source] = [container.children[index], JSON.stringify(block)];
    if (old && drawnFrom.get(old) === source) return;
    const node = old?.matches(".code") && block.type === "code" ? fillCode(old, block) : draw(block);
    drawnFrom.set(node, source);
    if (!old) container.append(node);
    else if (node !== old) old.replaceWith(node);
  });
  while (container.children.length > blocks.length) container.lastChild.remove();
}

const draw = (block) => DRAWERS[block.type](block);

const DRAWERS = {
  paragraph: ({ text }) => html("p", { dir: "auto" }, inline(text)),
  heading: ({ level, text }) => html(`h${level}`, { dir: "auto" }, inline(text)),
  rule: () => html("hr"),
  quote: ({ blocks }) => html("blockquote", { dir: "auto" }, blocks.map(draw)),
  list: ({ start, items }) => html(start === null ? "ul" : "ol", { start, dir: "auto" }, items.map(item)),
  math: ({ text }) => html("div", { class: "wide" }, formula(text, "block") ?? html("code", {}, text)),
  table,
  code,
};

function item({ done, blocks }) {
  const box = done !== null && html("input", { type: "checkbox", disabled: true, checked: done });
  return html("li", { class: box && "task" }, box, blocks.map(draw));
}

function table({ align, head, rows }) {
  const line = (tag, cells) =>
    html("tr", {}, cells.map((text, column) => html(tag, { class: align[column] }, inline(text))));
  const body = html("tbody", {}, rows.map((cells) => line("td", cells)));
  return html("div", { class: "wide" }, html("table", {}, html("thead", {}, line("th", head)), body));
}

function code(block) {
  const content = html("code");
  const bar = html("div", { class: "row" }, html("span"), copyButton("Copy the code", () => content.textContent));
  return fillCode(html("div", { class: "code" }, bar, html("pre", { tabindex: 0 }, content)), block);
}

/** Updates a code block in place, so that it can be scrolled and copied while it grows. */
function fillCode(node, { language, text }) {
  node.querySelector(".row > span").textContent = language;
  node.querySelector("code").replaceChildren(html("span", {}, highlight(text, language)));
  return node;
}
