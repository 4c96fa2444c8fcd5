// The owner's dialogs that make, edit and delete a preset, and the list of those that are not served.

import { request, requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { byId, fill, html } from "../shared/dom.js";
import { ONCE } from "../shared/once.js";
import { announce, iconButton, toast } from "../shared/widgets.js";
import { withCode } from "../shared/words.js";
import { openDialog } from "./dialog.js";
import { createForm } from "./settings.js";

const describe = (model) => requestJson(`models/presets?${new URLSearchParams({ model })}`);

const savedIn = (file) => ["It is saved in ", html("code", {}, file), ". An empty field is left as the model has it."];

function createNameField(value = "") {
  const input = html("input", { id: "preset-name", required: true, autocomplete: "off", spellcheck: "false", autocapitalize: "off" });
  input.value = value;
  const node = html("div", { class: "fields" }, html("div", { class: "field whole" }, html("label", { for: input.id }, "Name"), input));
  return { input, node };
}

/** Offers a new preset of a model or an adapter, or a copy of a preset. */
export async function offerNewPreset(model) {
  const { file, settings } = await describe(model);
  const form = createForm(settings);
  const name = createNameField();
  openDialog({
    title: `New preset from ${model}`,
    className: "wide",
    content: html(
      "div",
      { class: "scrolls" },
      html("p", { class: "muted small" }, "Every client lists it as a model, and it takes no more memory. ", savedIn(file)),
      name.node,
      form.nodes,
    ),
    action: "Create",
    async submit() {
      const json = { name: name.input.value.trim(), model, settings: form.changes() };
      const created = await requestJson("models/presets", { json }).catch(form.rethrow);
      await catalog.refresh();
      toast(`Created ${created.name}.`);
    },
  });
  name.input.focus();
}

export async function offerPresetEdit(name) {
  const { model, file, settings } = await describe(name);
  const form = createForm(settings);
  const newName = createNameField(name);
  openDialog({
    title: `Preset ${name}`,
    className: "wide",
    content: html("div", { class: "scrolls" }, html("p", { class: "muted small" }, `A preset of ${model}. `, savedIn(file)), newName.node, form.nodes),
    action: "Save",
    async submit() {
      const json = { name, edit: true, settings: form.changes() };
      const typed = newName.input.value.trim();
      if (typed !== name) json.new_name = typed;
      await request("models/presets", { json }).catch(form.rethrow);
      toast("Saved and applied.");
      catalog.refresh();
    },
  });
}

export async function offerPresetDeletion(name) {
  openDialog({
    title: `Delete the preset ${name}?`,
    content: html("p", { class: "muted" }, "Only its section of the settings file is deleted. Its model stays as it is."),
    action: "Delete",
    actionClass: "danger",
    async submit() {
      await request("models/presets/delete", { json: { name } });
      announce(`Deleted ${name}`);
      await catalog.refresh();
    },
  });
}

/** Lists the presets that have no row among the models, each with the cause. */
export function drawUnservedPresets(presets) {
  const list = byId("unserved-presets");
  list.hidden = !presets.length;
  // Rebuilding it would drop a button's focus.
  if (list.dataset.presets === JSON.stringify(presets)) return;
  list.dataset.presets = JSON.stringify(presets);
  fill(list, presets.map(createUnservedRow));
}

function createUnservedRow({ name, cause }) {
  const about = html("div", { class: "about" }, html("h2", {}, name), html("p", { class: "muted small" }, withCode(`This preset is not served: ${cause}`)));
  return html("li", { class: "model", "aria-label": name }, about, iconButton("trash", "Delete", () => offerPresetDeletion(name), ONCE));
}
