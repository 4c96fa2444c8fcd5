// Markdown within a line, as nodes. Markup in the text stays text, and nothing is ever fetched.

import { html } from "../shared/dom.js";
import { formula } from "./math.js";

const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', nbsp: "\u00a0" };
// Emphasis that is never closed must not make each later mark search further back.
const MAX_OPEN_MARKS = 32;

const TOKEN = new RegExp(
  [
    /(?<!`)(?<ticks>`+)(?!`)(?<code>[^]*?[^`])\k<ticks>(?!`)/,
    /\\\((?<tex>.{1,500}?)\\\)|\$\$(?<wide>[^$]+)\$\$/,
    // Two prices are no formula: one hugs its dollars, and no digit follows it.
    /(?<![\w$])\$(?<dollars>[^\s$](?:[^$\n`]*[^\s$\\`])?)\$(?![\w$])/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /!?\[(?<label>(?:[^[\]]|\[[^[\]]*\])*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?: +"[^"]*")?\)/,
    /<(?<bracketed>(?:https?|mailto):[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()\u3000-\u303f\uff00-\uffef]|\([^\s()]*\))+(?<![.,;:!?'"*_~\]]))/,
    /&(?<entity>amp|lt|gt|quot|nbsp);/,
    /(?<newline>\n|<br ?\/?>)/,
    /(?<marks>\*+|_+|~~)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function inline(text, inLink = false) {
  const nodes = [];
  const open = [];
  let at = 0;
  for (const match of text.matchAll(TOKEN)) {
    nodes.push(text.slice(at, match.index));
    at = match.index + match[0].length;
    if (match.groups.marks) emphasize(nodes, open, match[0], text[match.index - 1], text[at]);
    else nodes.push(nodeFor(match, inLink));
  }
  return [...nodes, text.slice(at)];
}

function nodeFor({ 0: source, groups }, inLink) {
  const { code, tex, wide, dollars, escaped, label, target, bracketed, bare, entity } = groups;
  if (code) return html("code", {}, code.replace(/^ (.+) $/, "$1"));
  if (tex || wide || dollars) return formula(tex || wide || dollars) ?? source;
  if (escaped) return escaped;
  if (entity) return ENTITIES[entity];
  if (groups.newline) return html("br");
  if (inLink) return label ?? source;
  const href = allowed(target ?? bracketed ?? bare);
  if (!href) return source;
  // A picture becomes a link: loading it would tell its host what the model put in the address.
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return html("a", attributes, label ? inline(label, true) : (target ?? bracketed ?? bare));
}

function allowed(address) {
  const url = URL.canParse(address) && new URL(address);
  return url && ["http:", "https:", "mailto:"].includes(url.protocol) && url.href;
}

/** Closes what the marks can close. The rest stay as text, until later marks close them. */
function emphasize(nodes, open, marks, before = " ", after = " ") {
  const [sign] = marks;
  const word = sign === "_" ? /[\p{L}\p{N}]/u : /[a-z\d]/i;
  // Neither snake_case nor 2*3*4 is emphasis.
  const inWord = word.test(before) && word.test(after) && (sign === "_" || marks === "*");
  const opens = !inWord && /\S/.test(after) && !(sign === "_" && word.test(before));
  const closes = !inWord && /\S/.test(before) && !(sign === "_" && word.test(after));
  let left = marks.length;
  const fits = (opener) =>
    opener.sign === sign && (!opens || opener.left === left || Math.max(opener.left, left) > 2);
  while (closes && left) {
    const index = open.findLastIndex(fits);
    if (index < 0) break;
    const opener = open[index];
    const used = Math.min(2, left, opener.left);
    const tag = sign === "~" ? "del" : used === 2 ? "strong" : "em";
    nodes.push(html(tag, {}, nodes.splice(opener.position + 1)));
    left -= used;
    opener.left -= used;
    nodes[opener.position] = sign.repeat(opener.left);
    open.length = opener.left ? index + 1 : index;
  }
  if (!left) return;
  if (opens && left <= 3) open.push({ sign, left, position: nodes.length });
  if (open.length > MAX_OPEN_MARKS) open.shift();
  nodes.push(sign.repeat(left));
}
