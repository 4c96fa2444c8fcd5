// The owner's dialogs that make, edit and delete a preset.

import { request, requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { html } from "../shared/dom.js";
import { announce, toast } from "../shared/widgets.js";
import { openDialog } from "./dialog.js";
import { createForm } from "./settings.js";

const describe = (model) => requestJson(`models/presets?${new URLSearchParams({ model })}`);

const savedIn = (file) => ["It is saved in ", html("code", {}, file), ". An empty field is left as the model has it."];

/** Offers a new preset of a model or an adapter, or a copy of a preset. */
export async function offerNewPreset(model) {
  const { file, settings } = await describe(model);
  const form = createForm(settings);
  const name = html("input", { id: "preset-name", required: true, autocomplete: "off", spellcheck: "false", autocapitalize: "off" });
  openDialog({
    title: `New preset from ${model}`,
    className: "wide",
    content: html(
      "div",
      { class: "scrolls" },
      html("p", { class: "muted small" }, "Every client lists it as a model, and it takes no more memory. ", savedIn(file)),
      html("div", { class: "fields" }, html("div", { class: "field whole" }, html("label", { for: name.id }, "Name"), name)),
      form.nodes,
    ),
    action: "Create",
    async submit() {
      const json = { name: name.value.trim(), model, settings: form.changes() };
      const created = await requestJson("models/presets", { json }).catch(form.rethrow);
      await catalog.refresh();
      toast(`Created ${created.name}.`);
    },
  });
  name.focus();
}

export async function offerPresetEdit(name) {
  const { model, file, settings } = await describe(name);
  const form = createForm(settings);
  openDialog({
    title: `Preset ${name}`,
    className: "wide",
    content: html("div", { class: "scrolls" }, html("p", { class: "muted small" }, `A preset of ${model}. `, savedIn(file)), form.nodes),
    action: "Save",
    async submit() {
      await request("models/presets", { json: { name, edit: true, settings: form.changes() } }).catch(form.rethrow);
      toast("Saved and applied.");
      catalog.refresh();
    },
  });
}

export async function offerPresetDeletion(name) {
  openDialog({
    title: `Delete the preset ${name}?`,
    content: html("p", { class: "muted" }, `Only its section of the settings file is deleted. ${catalog.find(name).parent} stays as it is.`),
    action: "Delete",
    actionClass: "danger",
    async submit() {
      await request("models/presets/delete", { json: { name } });
      announce(`Deleted ${name}`);
      await catalog.refresh();
    },
  });
}
