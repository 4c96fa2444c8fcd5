// Colours for code. One lexer serves every language: they differ mostly in how a comment starts.

import { html } from "../shared/dom.js";

// A longer block is coloured again with each token at a cost that shows.
const MAX_LENGTH = 30_000;

const words = (text) => new Set(text.split(/\s+/));
const KEYWORDS = words(`and as assert async await break case catch class const continue def default
  defer del do done elif else end enum esac except export extends extension fi final finally fn for
  from func function guard if impl implements import in instanceof interface is lambda let loop match
  mod mut namespace new not of or package pass private protected protocol pub public raise return
  select static struct super switch then throw throws trait try typedef typeof use using var void
  where while with yield`);
const SQL_KEYWORDS = words(`alter and as asc by case create delete desc distinct drop else end from
  group having in index inner insert into is join key left like limit not on or order primary select
  set table then union update values when where with`);
const CONSTANTS = words("true false null nil None True False NULL undefined self this");

const HASH = /(?<![^\s;])#.*/;
const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;
const STRING = /"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`[^`]*`/;
// Where a lone quote starts a lifetime, or only ever one character.
const STRING_OR_CHARACTER = /"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'/;
const NUMBER = /\b(?:0x[\da-fA-F]+|\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?)\b/;

function lexer(patterns) {
  const groups = Object.entries(patterns).map(([kind, { source }]) => `(?<${kind}>${source})`);
  return new RegExp(groups.join("|"), "g");
}

const code = (comment, string = STRING) =>
  lexer({ comment, string, number: NUMBER, word: /[A-Za-z_]\w*/ });

const LEXERS = [
  ["python py ruby rb sh bash zsh shell yaml yml toml ini r perl dockerfile makefile", code(HASH)],
  ["js javascript jsx ts typescript tsx json jsonc go swift kotlin php dart scala", code(SLASHES)],
  ["c h cpp c++ objc cs csharp java rust rs zig metal", code(SLASHES, STRING_OR_CHARACTER)],
  ["sql lua haskell", code(/--.*/)],
  ["css scss", lexer({ comment: /\/\*[^]*?\*\//, string: STRING, name: /\b[\w-]{1,40}(?=: )/ })],
  ["html xml svg vue", lexer({ comment: /<!--[^]*?-->/, keyword: /(?<=<\/?)[\w:-]+/, string: /"[^"<]*"/ })],
  ["diff patch", lexer({ string: /(?<![^\n])\+.*/, removed: /(?<![^\n])-.*/, comment: /(?<![^\n])@@.*/ })],
].map(([names, pattern]) => [words(names), pattern]);

export function highlight(text, language) {
  const name = language.toLowerCase();
  const [, pattern] = LEXERS.find(([names]) => names.has(name)) ?? [];
  if (!pattern || text.length > MAX_LENGTH) return text;
  const nodes = [];
  let at = 0;
  for (const { 0: token, index, groups } of text.matchAll(pattern)) {
    const found = Object.keys(groups).find((group) => groups[group] !== undefined);
    const kind = found === "word" ? kindOfWord(token, text[index + token.length], name) : found;
    if (!kind) continue;
    nodes.push(text.slice(at, index), html("span", { class: kind }, token));
    at = index + token.length;
  }
  return [...nodes, text.slice(at)];
}

function kindOfWord(word, following, language) {
  if (language === "sql" ? SQL_KEYWORDS.has(word.toLowerCase()) : KEYWORDS.has(word)) return "keyword";
  if (CONSTANTS.has(word)) return "number";
  return following === "(" ? "name" : null;
}
