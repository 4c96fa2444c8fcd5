// A modal form that stays open, with the reason, if what it asks for fails.

import { html } from "../shared/dom.js";
import { ONCE } from "../shared/once.js";
import { explain } from "../shared/words.js";

/**
 * Shows a dialog, unless one is open. `submit` is awaited when its button is pressed, and closes it
 * unless it throws. It is given a signal that is aborted when the dialog is cancelled.
 */
export function openDialog({ title, content, action, submit, className = "", actionClass = "primary" }) {
  if (document.querySelector("dialog[open]")) return;
  const cancelled = new AbortController();
  const problem = html("p", { class: "problem", role: "alert", hidden: true });
  const button = html("button", { class: actionClass, ...ONCE }, action);
  const cancel = html("button", { type: "button", onclick: () => dialog.close(), ...ONCE }, "Cancel");

  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    explain(problem, "");
    await submit(cancelled.signal).then(
      () => dialog.close(),
      (error) => explain(problem, error.message),
    );
    button.ariaDisabled = null;
  }

  function onclose() {
    cancelled.abort();
    dialog.remove();
  }

  const form = html("form", { onsubmit }, html("h2", {}, title), content, problem, html("div", { class: "row end" }, cancel, button));
  const dialog = html("dialog", { class: className, "aria-label": title, onclose }, form);
  document.body.append(dialog);
  dialog.showModal();
}
