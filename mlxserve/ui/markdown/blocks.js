// Markdown's blocks, as plain data. Text may end anywhere, since it is parsed while it streams.

const MAX_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])( +|$)/;
const TASK = /^\[([ xX])\] +/;
const MATH_ENDS = { $$: "$$", "\\[": "\\]" };

const indentOf = (line) => line.length - line.trimStart().length;
const isBlank = (line) => !line.trim();

export function parseBlocks(text) {
  return blocksOf(text.split(/\r\n?|\n/), 0);
}

// A reader takes the lines and a position, and gives a block and the position after it, or nothing.
const LEAVES = [fence, formula, heading, rule, table];
const READERS = [...LEAVES, quote, list];

function blocksOf(lines, depth) {
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    let found;
    for (const read of depth < MAX_DEPTH ? READERS : LEAVES) found ||= read(lines, at, depth);
    const [block, next] = found || paragraph(lines, at);
    blocks.push(block);
    at = next;
  }
  return blocks;
}

/** The first position from `start` whose line fails the test. */
function endOf(lines, start, belongs) {
  let at = start;
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

function startsBlock(lines, at) {
  const marked = [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(lines[at]));
  return marked || Boolean(formula(lines, at) || alignments(lines, at));
}

const continues = (lines) => (line, at) => !isBlank(line) && !startsBlock(lines, at);

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, continues(lines));
  return [{ type: "paragraph", text: lines.slice(at, end).join("\n").trim() }, end];
}

function fence(lines, at) {
  const [, indent, marks, language] = FENCE.exec(lines[at]) ?? [];
  if (!marks) return null;
  const closing = new RegExp(`^\\s{0,${indent.length + 3}}${marks}+\\s*$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const unindented = (line) => line.slice(Math.min(indent.length, indentOf(line)));
  const text = lines.slice(at + 1, end).map(unindented).join("\n");
  return [{ type: "code", language, text }, end + 1];
}

function formula(lines, at) {
  const first = lines[at].trim();
  const closing = MATH_ENDS[first.slice(0, 2)];
  if (typeof closing !== "string") return null;
  const isOpen = (line) => !isBlank(line) && !line.includes(closing);
  const last = first.includes(closing, 2) ? at : endOf(lines, at + 1, isOpen);
  const source = lines.slice(at, last + 1).join("\n").trim();
  const closesAtEnd = source.length > 4 && source.indexOf(closing, 2) === source.length - 2;
  return closesAtEnd && [{ type: "math", text: source.slice(2, -2) }, last + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [{ type: "heading", level: marks.length, text: text.replace(/ #+$/, "") }, at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [{ type: "rule" }, at + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  if (end === at) return null;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [{ type: "quote", blocks: blocksOf(inner, depth + 1) }, end];
}

function list(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  if (!first) return null;
  const isNumbered = (match) => /\d/.test(match[2]);
  const items = [];
  let at = start;
  while (at < lines.length && !RULE.test(lines[at])) {
    const match = ITEM.exec(lines[at]);
    if (!match || isNumbered(match) !== isNumbered(first)) break;
    // Models indent by two under "1." as often as by three, so two is enough to belong.
    const belongs = (line, position) =>
      isBlank(line) ||
      indentOf(line) >= match[1].length + 2 ||
      line.startsWith("\t") ||
      (!isBlank(lines[position - 1]) && !startsBlock(lines, position));
    const end = endOf(lines, at + 1, belongs);
    items.push(item(lines.slice(at, end), match[0].length, depth));
    at = end;
  }
  return [{ type: "list", start: isNumbered(first) ? parseInt(first[2], 10) : null, items }, at];
}

function item([head, ...rest], markerWidth, depth) {
  const text = head.slice(markerWidth);
  const task = TASK.exec(text);
  const margin = rest.reduce(
    (least, line) => (isBlank(line) || !indentOf(line) ? least : Math.min(least, indentOf(line))),
    markerWidth,
  );
  const inner = rest.map((line) => line.slice(Math.min(margin, indentOf(line))));
  const blocks = blocksOf([text.replace(TASK, ""), ...inner], depth + 1);
  return { done: task && task[1] !== " ", blocks };
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Each column's alignment, if a table starts here. */
function alignments(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const marks = cells(lines[at + 1]);
  if (!marks.every((mark) => /^:?-+:?$/.test(mark))) return null;
  return marks.map((mark) => (!mark.endsWith(":") ? null : mark[0] === ":" ? "center" : "right"));
}

function table(lines, at) {
  const align = alignments(lines, at);
  if (!align) return null;
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const rows = lines.slice(at + 2, end).map(cells);
  return [{ type: "table", align, head: cells(lines[at]), rows }, end];
}
