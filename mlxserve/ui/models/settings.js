// The owner's form for a model's section of the settings file. The server describes its fields.

import { request, requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { html } from "../shared/dom.js";
import { toast } from "../shared/widgets.js";
import { capitalized, relabelled, withCode } from "../shared/words.js";
import { openDialog } from "./dialog.js";

// These come first, and the others are folded away.
const COMMON = ["system_prompt", "temperature", "context_length", "max_tokens", "thinking", "idle_timeout", "pin", "preload"];
const SWITCH = { true: "On", false: "Off" };
const LABELS = { kv_bits: "KV cache bits", fps: "Frames per second", pdf_max_pages: "PDF max pages", name: "Name", new_name: "Name" };

export async function offerSettings(model) {
  const { file, settings } = await requestJson(`models/settings?${new URLSearchParams({ model })}`);
  const form = createForm(settings);
  openDialog({
    title: `Settings of ${model}`,
    className: "wide",
    content: html(
      "div",
      { class: "scrolls" },
      html("p", { class: "muted small" }, "They apply to every client, and are saved in ", html("code", {}, file), ". An empty field is left as the server has it."),
      form.nodes,
    ),
    action: "Save",
    async submit() {
      if (!form.edited().length) return;
      const isLoaded = catalog.find(model)?.status.value === "loaded";
      await request("models/settings", { json: { model, settings: form.changes() } }).catch(form.rethrow);
      toast(isLoaded && form.edited().some(({ reloads }) => reloads) ? "Saved. The model reloads once its requests end." : "Saved and applied.");
      catalog.refresh();
    },
  });
}

/** The fields for the settings that the server has described. */
export function createForm(settings) {
  const fields = settings.map(createField);
  const common = COMMON.flatMap((wanted) => fields.filter(({ name }) => name === wanted));
  const others = fields.filter((field) => !common.includes(field));
  const grid = (some) => html("div", { class: "fields" }, some.map(({ node }) => node));
  const more = html("details", { open: others.some(({ initial }) => initial), hidden: !others.length }, html("summary", {}, "More settings"), grid(others));
  const edited = () => fields.filter(({ control, initial }) => control.value !== initial);
  return {
    nodes: [grid(common), more],
    edited,
    // Only what was changed is sent, so that an edit made meanwhile in the file stands.
    changes: () => Object.fromEntries(edited().map(({ name, control }) => [name, control.value.trim() ? control.value : null])),
    /** Throws the server's error again, with the field's label for its name. */
    rethrow(error) {
      throw new Error(relabelled(error, fields.find(({ name }) => name === error.field)?.label ?? LABELS[error.field]));
    },
  };
}

function createField(setting) {
  const { name, help, kind, value, fixed, reloads } = setting;
  const control = createControl(setting);
  const hint = fixed ? "Set by a flag or a variable, which overrides the file." : `${capitalized(help)}.`;
  Object.assign(control, { id: `setting-${name}`, disabled: fixed, value: (!fixed && value) || "" });
  control.setAttribute("aria-describedby", `hint-${name}`);
  const label = LABELS[name] ?? capitalized(name.replaceAll("_", " "));
  const node = html(
    "div",
    { class: ["TEXT", "JSON"].includes(kind) ? "field whole" : "field" },
    html("div", { class: "row" }, html("label", { for: control.id }, label), reloads && html("span", { class: "tag muted" }, "reloads")),
    control,
    html("p", { id: `hint-${name}`, class: "muted hint" }, withCode(hint)),
  );
  return { name, label, node, control, reloads, initial: control.value };
}

function createControl({ kind, choices, inherited }) {
  const options = kind === "SWITCH" ? SWITCH : choices && Object.fromEntries(choices.map((choice) => [choice, choice]));
  if (options) {
    const unset = inherited ? `Default (${options[inherited].toLowerCase()})` : "Default";
    return html("select", {}, new Option(unset, ""), Object.entries(options).map(([value, text]) => new Option(text, value)));
  }
  const shared = { placeholder: inherited ?? "Default", autocomplete: "off" };
  if (kind === "TEXT") return html("textarea", { ...shared, rows: 3, dir: "auto" });
  return html("input", { ...shared, spellcheck: "false", autocapitalize: "off" });
}
