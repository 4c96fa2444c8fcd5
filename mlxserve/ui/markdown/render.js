// Draws Markdown, which the server parses. Text that it has not parsed is shown as it is.

import { requestJson } from "../shared/api.js";
import { openFence } from "./fences.js";
import { patch } from "./nodes.js";

const MIN_PAUSE_MS = 40;
const MAX_PAUSE_MS = 1000;
const RETRY_MS = 3000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Returns the function that shows a text in this container, and is told whether it is still `growing`.
 * `decorate` may change each block's tree before it is drawn.
 */
export function markdownIn(container, decorate = (tree) => tree) {
  let wanted = { text: "", growing: false };
  // The last text that was parsed, and its blocks.
  let parsed = { ...wanted, blocks: [] };
  let drawn = [];
  let [busy, failedAt] = [false, null];

  const isCurrent = () => parsed.text === wanted.text && (wanted.growing || !parsed.growing);

  function draw() {
    const blocks = wanted.text.startsWith(parsed.text) ? parsed.blocks : [];
    const rest = wanted.text.slice(blocks.length ? parsed.text.length : 0);
    const trees = blocks.map(({ node }) => decorate(node));
    const fence = rest && blocks.length && openFence(wanted.text);
    if (fence && fence.starts <= parsed.text.length) {
      // Code need not wait for its colours, which take longer the longer it gets.
      trees.push(withCode(trees.pop(), rest.replaceAll(`\n${fence.indent}`, "\n")));
    } else if (rest && (failedAt !== null || !blocks.length)) {
      trees.push(["p", { class: failedAt === null ? "plain early" : "plain", dir: "auto" }, rest]);
    }
    patch(container, drawn, trees);
    drawn = trees;
  }

  async function catchUp() {
    busy = true;
    while (!isCurrent()) {
      const began = performance.now();
      try {
        parsed = await parse(wanted, parsed);
        failedAt = null;
      } catch {
        failedAt = performance.now();
      }
      draw();
      if (failedAt !== null) break;
      // The server has a model to run, so it spends at most a quarter of its time on this.
      const pause = Math.min(MAX_PAUSE_MS, Math.max(MIN_PAUSE_MS, 3 * (performance.now() - began)));
      if (wanted.growing) await sleep(pause);
    }
    busy = false;
  }

  return (text, growing = false) => {
    const changed = text !== wanted.text;
    wanted = { text, growing };
    if (changed) draw();
    if (!busy && (failedAt === null || performance.now() - failedAt > RETRY_MS)) catchUp();
  };
}

/**
 * Parses a text. While it grows only its last two blocks are sent, since the last may yet join the one
 * before. At the end all of it is, since a link's address can be defined anywhere.
 */
async function parse({ text, growing }, earlier) {
  const kept = growing && text.startsWith(earlier.text) ? earlier.blocks.slice(0, -2) : [];
  const first = kept.length ? earlier.blocks[kept.length].line : 0;
  const tail = text.split(/\r\n?|\n/).slice(first).join("\n");
  const { blocks } = await requestJson("ui/markdown", { json: { text: tail } });
  return { text, growing, blocks: [...kept, ...blocks.map(({ line, node }) => ({ line: first + line, node }))] };
}

/** A tree with more code in the code block that ends it. */
function withCode(tree, code) {
  if (typeof tree === "string" || tree.length < 3 && tree[0] !== "pre") return tree;
  return tree[0] === "pre" ? [...tree, code] : tree.with(-1, withCode(tree.at(-1), code));
}
