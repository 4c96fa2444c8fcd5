// Deleting a model, after saying what would be deleted.

import { request, requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { html } from "../shared/dom.js";
import { size } from "../shared/format.js";
import { announce } from "../shared/widgets.js";
import { openDialog } from "./dialog.js";

/** Asks whether to delete. Throws if the server would refuse. */
export async function offerDeletion(model) {
  const plan = await requestJson("models/delete", { json: { model, dry_run: true } });
  const what = plan.only_link
    ? "Only this link is deleted, and not the files that it leads to:"
    : `This frees ${size(plan.size_bytes)}, and cannot be undone. The files are in:`;
  openDialog({
    title: `Delete ${plan.model}?`,
    content: [html("p", { class: "muted" }, what), html("code", {}, plan.folder)],
    action: "Delete",
    actionClass: "danger",
    async submit() {
      await request("models/delete", { json: { model } });
      announce(`Deleted ${plan.model}`);
      await catalog.refresh();
    },
  });
}
