// The TeX that models commonly write, as MathML, which the browser lays out.

import { mathml } from "../shared/dom.js";
import * as symbols from "./symbols.js";

const TOKEN = /\\(?:text\w*|mathrm|operatorname|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+|\\[^]|\d+(?:\.\d+)?|\S/gu;
const MAX_LENGTH = 4000;
const IGNORED = /^\\(displaystyle|limits|[bB]igg?[lr]?)$/;

/** Converts TeX to MathML. Null if it is unfinished or unsupported, to be shown as written. */
export function formula(source, display = "inline") {
  if (source.length > MAX_LENGTH) return null;
  const tokens = (source.match(TOKEN) ?? []).filter((token) => !IGNORED.test(token));
  try {
    const content = row(tokens, () => !tokens.length);
    return mathml("math", { display }, content);
  } catch {
    return null;
  }
}

const node = (tag, ...children) => mathml(tag, {}, children);
const upright = (text) => mathml("mi", { mathvariant: "normal" }, text);
const space = (width) => mathml("mspace", { width });
const operator = (sign) => mathml("mo", { stretchy: "false" }, sign);
const bracket = (sign) => sign !== "." && node("mo", sign);

function take(tokens) {
  if (!tokens.length) throw new SyntaxError("the formula is unfinished");
  return tokens.shift();
}

function row(tokens, isOver) {
  const children = [];
  while (!isOver()) children.push(scripted(tokens));
  return node("mrow", children);
}

function rowUntil(tokens, closing) {
  const content = row(tokens, () => tokens[0] === closing);
  tokens.shift();
  return content;
}

function scripted(tokens) {
  const name = tokens[0]?.slice(1);
  const base = "^_".includes(tokens[0]) ? node("mrow") : atom(tokens);
  const scripts = {};
  while (tokens[0] === "^" || tokens[0] === "_") scripts[tokens.shift()] = argument(tokens);
  const { _: below, "^": above } = scripts;
  const tags = symbols.SUMS.has(name) ? ["munder", "mover", "munderover"] : ["msub", "msup", "msubsup"];
  const whole = below || above ? node(tags[below && above ? 2 : below ? 0 : 1], base, below, above) : base;
  if (!symbols.FUNCTIONS.has(name)) return whole;
  return [space("0.17em"), whole, tokens[0] !== "(" && space("0.17em")];
}

/** Parses a command's argument. Without braces it is one character: \frac12 is a half. */
function argument(tokens) {
  if (/^\d./.test(tokens[0])) tokens.splice(0, 1, ...tokens[0]);
  return atom(tokens);
}

function atom(tokens) {
  const token = take(tokens);
  if (token === "{") return rowUntil(tokens, "}");
  if (token.startsWith("\\")) return command(token.slice(1), tokens);
  if (/^\d/.test(token)) return node("mn", token);
  if (/\p{L}/u.test(token)) return node("mi", token);
  if ("}&".includes(token)) throw new SyntaxError(`${token} is out of place`);
  return operator({ "-": "−", "'": "′", "*": "∗" }[token] ?? token);
}

function command(name, tokens) {
  const [, head, text] = /^(\w+) ?\{(.*)\}$/s.exec(name) ?? [];
  if (head === "begin") return environment(text, tokens);
  if (head?.startsWith("text")) return node("mtext", text.replaceAll(" ", "\u00a0"));
  if (head && head !== "end") return upright(text);
  if (symbols.LETTERS.has(name)) {
    const letter = symbols.LETTERS.get(name);
    return /^[A-Z]/.test(name) ? upright(letter) : node("mi", letter);
  }
  if (symbols.OPERATORS.has(name)) return operator(symbols.OPERATORS.get(name));
  if (symbols.SUMS.has(name)) return mathml("mo", { movablelimits: "true" }, symbols.SUMS.get(name));
  if (symbols.FUNCTIONS.has(name)) return upright(name);
  if (symbols.SPACES.has(name)) return space(symbols.SPACES.get(name));
  if (symbols.ACCENTS.has(name)) {
    const accent = node("mo", symbols.ACCENTS.get(name));
    return mathml("mover", { accent: "true" }, argument(tokens), accent);
  }
  return construction(name, tokens);
}

function construction(name, tokens) {
  switch (name) {
    case "frac":
    case "dfrac":
    case "tfrac":
      return node("mfrac", argument(tokens), argument(tokens));
    case "binom": {
      const pair = mathml("mfrac", { linethickness: "0" }, argument(tokens), argument(tokens));
      return node("mrow", bracket("("), pair, bracket(")"));
    }
    case "sqrt": {
      if (tokens[0] !== "[") return node("msqrt", argument(tokens));
      tokens.shift();
      const degree = rowUntil(tokens, "]");
      return node("mroot", argument(tokens), degree);
    }
    case "left": {
      const side = () => bracket(atom(tokens).textContent);
      return node("mrow", side(), rowUntil(tokens, "\\right"), side());
    }
    case "pmod":
      return node("mrow", space("0.5em"), operator("("), upright("mod"), space("0.3em"), argument(tokens), operator(")"));
    case "boxed":
      return mathml("mrow", { class: "boxed" }, argument(tokens));
    case "mathbf":
    case "boldsymbol":
      return mathml("mrow", { class: "bold" }, argument(tokens));
    case "mathcal":
    case "mathit":
      return argument(tokens);
    case "mathbb": {
      const letter = argument(tokens).textContent;
      return upright(symbols.DOUBLE_STRUCK.get(letter) ?? letter);
    }
    default:
      throw new SyntaxError(`\\${name} is unknown`);
  }
}

function environment(name, tokens) {
  if (!symbols.ENVIRONMENTS.has(name)) throw new SyntaxError(`${name} is unknown`);
  const end = `\\end{${name}}`;
  const rows = [[]];
  for (let separator; separator !== end; ) {
    rows.at(-1).push(node("mtd", row(tokens, () => ["&", "\\\\", end].includes(tokens[0]))));
    separator = tokens.shift();
    if (separator === "\\\\") rows.push([]);
  }
  const kind = name.startsWith("align") ? "aligned" : name;
  const grid = mathml("mtable", { class: kind }, rows.map((cells) => node("mtr", cells)));
  const [left, right] = symbols.ENVIRONMENTS.get(name);
  return node("mrow", bracket(left), grid, bracket(right));
}
