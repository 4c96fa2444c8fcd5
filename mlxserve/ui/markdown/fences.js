// Code fences in Markdown's source, for what must work without the server.

const FENCE = /^(?<before> *(?:(?:[-*+]|\d+[.)]) +)?)(?<marks>`{3,}(?=[^`\n]*$)|~{3,})(?<info>.*)$/gm;

/** The fence that the text ends inside, if any: its `marks`, its `indent`, and where its code `starts`. */
export function openFence(text) {
  let open = null;
  for (const { 0: line, index, groups: { before, marks, info } } of text.matchAll(FENCE)) {
    if (!open) open = { marks, indent: " ".repeat(before.length), starts: index + line.length + 1 };
    else if (marks.startsWith(open.marks) && !(before + info).trim() && before.length < open.indent.length + 4) open = null;
  }
  return open;
}

export function withFenceClosed(text) {
  const open = openFence(text);
  return open ? `${text.replace(/\n$/, "")}\n${open.indent}${open.marks}` : text;
}

/** The opening line of a fence that nothing in this code can close. */
export function fenceFor(code, language) {
  const longest = (code.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  return `${"`".repeat(longest + 1)}${language}\n`;
}
