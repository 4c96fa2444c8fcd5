// A modal form that stays open, with the reason, if what it asks for fails.

import { html } from "../shared/dom.js";
import { explain } from "./words.js";

/** Shows a dialog. `submit` is awaited when its button is pressed, and closes it unless it throws. */
export function openDialog({ title, content, action, submit, className = "", actionClass = "primary" }) {
  const problem = html("p", { class: "problem", role: "alert", hidden: true });
  const button = html("button", { class: actionClass }, action);
  const cancel = html("button", { type: "button", onclick: () => dialog.close() }, "Cancel");

  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    await submit().then(
      () => dialog.close(),
      (error) => explain(problem, error.message),
    );
    button.ariaDisabled = null;
  }

  const form = html("form", { onsubmit }, html("h2", {}, title), content, problem, html("div", { class: "row end" }, cancel, button));
  const dialog = html("dialog", { class: className, "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
