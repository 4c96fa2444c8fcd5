// The form of a chat's settings, and what they add to a request. Values are kept as typed.

import { byId, html, setValue, whenChanged } from "../shared/dom.js";

// The numeric settings, by the API's names. Those with a `notch` have a slider too.
const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: 2, notch: 0.05 },
  top_p: { label: "Top-p", min: 0, max: 1, notch: 0.01 },
  top_k: { label: "Top-k", min: 0, step: 1 },
  min_p: { label: "Min-p", min: 0, max: 1 },
  repetition_penalty: { label: "Repetition penalty", min: 0.01, max: 10 },
  presence_penalty: { label: "Presence penalty", min: -2, max: 2 },
  frequency_penalty: { label: "Frequency penalty", min: -2, max: 2 },
  max_tokens: { label: "Token limit", min: 1, step: 1, otherwise: "No limit" },
  seed: { label: "Seed", min: 0, max: Number.MAX_SAFE_INTEGER, step: 1, otherwise: "Random" },
};
const REASONING = {
  off: { enable_thinking: false },
  on: { enable_thinking: true },
  low: { reasoning_effort: "low" },
  medium: { reasoning_effort: "medium" },
  high: { reasoning_effort: "high" },
};
// None of these is a keyword of JSON Schema that holds an object.
const WRAPPERS = ["response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema"];
const KEYWORDS = ["type", "properties", "items", "prefixItems", "required", "enum", "const", "pattern", "$ref", "anyOf", "oneOf", "allOf"];

const form = byId("settings-form");
const fields = () => [...form.elements].filter((element) => element.name);
const sliders = new Map();

export function startSettings(onChange) {
  byId("numbers").append(...Object.entries(NUMBERS).flatMap(numberField));
  const changed = () => {
    refresh();
    onChange(Object.fromEntries(fields().map(({ name, value }) => [name, value])));
  };
  form.addEventListener("input", changed);
  form.addEventListener("submit", (event) => event.preventDefault());
  byId("reset-settings").addEventListener("click", () => {
    for (const name of Object.keys(NUMBERS)) form.elements[name].value = "";
    changed();
  });
}

function numberField([name, { label, min, max, notch, step = "any", otherwise = "Default" }]) {
  const input = html("input", { type: "number", name, min, max, step, placeholder: otherwise });
  const pair = html("label", { class: "pair" }, label, input);
  if (!notch) return [pair];
  const oninput = () => (input.value = slider.value);
  // The number beside it is the one for keyboards and screen readers.
  const slider = html("input", { type: "range", min, max, step: notch, oninput, tabindex: -1, "aria-hidden": "true" });
  sliders.set(input, slider);
  return [pair, slider];
}

export function showSettings(settings) {
  for (const field of fields()) setValue(field, settings[field.name] ?? "");
  refresh();
}

function refresh() {
  for (const [input, slider] of sliders) {
    slider.value = input.value || (Number.isNaN(Number(input.placeholder)) ? 1 : input.placeholder);
    slider.classList.toggle("unset", !input.value);
  }
  const { schema } = form.elements;
  try {
    if (schema.value.trim()) readSchema(schema.value);
    schema.setCustomValidity("");
  } catch (error) {
    schema.setCustomValidity(error instanceof SyntaxError ? `This is not JSON: ${error.message}` : error.message);
  }
}

/** The schema in a text, which may also be a part of a request or a tool's definition that holds one. */
function readSchema(text) {
  const isObject = (value) => value?.constructor === Object;
  let schema = JSON.parse(text);
  for (let inner = schema; isObject(inner); inner = WRAPPERS.map((key) => schema[key]).find(isObject)) schema = inner;
  if (schema?.type === "json_object") return { type: "object" };
  if (isObject(schema) && KEYWORDS.some((key) => key in schema)) return schema;
  throw new Error('This is no schema, so it would allow any answer. One looks like {"type": "object", "properties": …}.');
}

/** Shows a model's own values in the empty fields. They are known only while it is in memory. */
export const showDefaults = whenChanged((defaults = {}) => {
  for (const [name, { otherwise = "Default" }] of Object.entries(NUMBERS)) {
    form.elements[name].placeholder = defaults[name] ?? otherwise;
  }
  refresh();
});

/** The label of the setting that a field of the request comes from, if it comes from one. */
export function labelOf(field) {
  const [name] = /^\w+/.exec(field ?? "") ?? [];
  return NUMBERS[name]?.label ?? { response_format: "JSON schema", stop: "Stop strings" }[name];
}

/** The first field that is wrong, and what to tell the user. */
export function findMistake() {
  const field = fields().find((input) => !input.validity.valid);
  return field && { field, text: `${field.labels[0].firstChild.data.trim()}: ${field.validationMessage}` };
}

export function requestOptions(settings) {
  const options = { ...REASONING[settings.reasoning] };
  for (const name of Object.keys(NUMBERS)) if (settings[name]) options[name] = Number(settings[name]);
  if (settings.stop) options.stop = settings.stop.split("\n").filter(Boolean);
  if (settings.schema?.trim()) {
    const json_schema = { name: "answer", schema: readSchema(settings.schema) };
    options.response_format = { type: "json_schema", json_schema };
  }
  return options;
}
