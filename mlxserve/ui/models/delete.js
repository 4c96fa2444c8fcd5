// Deleting a model or an unfinished download, after saying what would be deleted.

import { request, requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { html, say } from "../shared/dom.js";
import { size } from "../shared/format.js";
import { announce, toast } from "../shared/widgets.js";
import { openDialog } from "./dialog.js";

const allOf = new Intl.ListFormat("en-GB");

/** Asks whether to delete a model, or only its `unfinished` download. Throws if the server would refuse. */
export async function offerDeletion(model, { unfinished = false } = {}) {
  const plan = await requestJson("models/delete", { json: { model, unfinished, dry_run: true } });
  // With the folder, the server deletes what this dialog shows or nothing.
  const target = { model, unfinished, folder: plan.folder };
  const name = unfinished ? `the download of ${plan.model}` : plan.model;
  const others = [...plan.revisions, ...plan.drafters.map((drafter) => `its drafter, ${drafter}`)];
  const notes = others.length ? [`This also deletes ${allOf.format(others)}`, ...plan.notes] : plan.notes;
  const progress = html("p", { class: "muted waiting", role: "status", hidden: true });
  openDialog({
    title: `${unfinished ? "Discard" : "Delete"} ${name}?`,
    content: [html("p", { class: "muted" }, consequence(plan)), html("code", {}, plan.folder), ...notes.map((note) => html("p", { class: "note" }, `${note}.`)), progress],
    action: unfinished ? "Discard" : "Delete",
    actionClass: "danger",
    async submit(signal) {
      const worker = !unfinished && catalog.find(model)?.worker;
      say(progress, worker?.running ? "Waiting for its answers to end. Cancel keeps the model." : "Deleting…");
      try {
        await request("models/delete", { json: target, signal });
        announce(`Deleted ${name}`);
      } catch (error) {
        if (!signal.aborted) throw error;
        if (await isGone(target)) toast(`It was too late to cancel: ${name} is deleted.`);
      } finally {
        say(progress, "");
        await catalog.refresh();
      }
    },
  });
}

function consequence({ only_link, unfinished, size_bytes }) {
  if (only_link) return "Only this link is deleted, and not the files that it leads to:";
  if (unfinished) return `This frees ${size(size_bytes)}. Any version that is complete stays. The download is in:`;
  return `This frees ${size(size_bytes)}, and cannot be undone. The files are in:`;
}

function isGone(target) {
  return request("models/delete", { json: { ...target, dry_run: true } }).then(
    () => false,
    (error) => error.status === 404,
  );
}
