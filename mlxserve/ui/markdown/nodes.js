// The server's tree as nodes. A tree is a string, which is text, or [tag, attributes, ...trees].

import { html, mathml } from "../shared/dom.js";
import { copyButton } from "../shared/widgets.js";

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/** The element that holds a node's children: for a code block, the one inside its frame. */
const inside = (node) => (node.matches(".code") ? node.querySelector("code") : node);

function create(tree) {
  if (typeof tree === "string") return new Text(tree);
  const [tag, attributes, ...children] = tree;
  if (tag === "pre") return codeBlock(attributes["data-language"], children.map(create));
  // Of the tags that the server sends, MathML's all start with an m, and no other does.
  return (tag.startsWith("m") ? mathml : html)(tag, attributes, children.map(create));
}

function codeBlock(language, children) {
  const code = html("code", {}, children);
  const copy = copyButton("Copy the code", () => code.textContent.replace(/\n$/, ""));
  const bar = html("div", { class: "row" }, html("span", {}, language), copy);
  return html("div", { class: "code" }, bar, html("pre", { tabindex: 0 }, code));
}

/** Changes children drawn from the trees `before` into `after`, in place, so that a selection survives. */
export function patch(parent, before, after) {
  const nodes = [...parent.childNodes];
  after.forEach((tree, index) => {
    const [node, old] = [nodes[index], before[index]];
    if (old === tree) return;
    if (!node) parent.append(create(tree));
    else if (typeof old === "string" && typeof tree === "string") {
      if (tree.startsWith(old)) node.appendData(tree.slice(old.length));
      else node.data = tree;
    } else if (same(old.slice(0, 2), tree.slice(0, 2))) patch(inside(node), old.slice(2), tree.slice(2));
    else node.replaceWith(create(tree));
  });
  for (const node of nodes.slice(after.length)) node.remove();
}
