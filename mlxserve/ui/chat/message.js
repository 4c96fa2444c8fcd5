// One message on the screen. Each kind gives its node, and an `update` that follows the data.

import { renderMarkdown } from "../markdown/render.js";
import { catalog } from "../shared/catalog.js";
import { fill, fitHeight, html, isComposing, isSubmit, say, setText } from "../shared/dom.js";
import { count, duration, plural, rate } from "../shared/format.js";
import { copyButton, iconButton } from "../shared/widgets.js";
import { preview } from "./attachments.js";
import { readAloudButton, voiceModel } from "./voice.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off at the token limit", unknown: "Unfinished" };

export const drawMessage = (message, actions) =>
  (message.role === "user" ? question : reply)(message, actions);

/** Calls `draw` only when the values change, so that buttons keep their focus. */
function whenChanged(draw) {
  let last;
  return (...values) => {
    const now = JSON.stringify(values);
    if (now !== last) draw(...values);
    last = now;
  };
}

function versionSwitch(message, versions, busy, actions) {
  if (versions.length < 2) return null;
  const index = versions.indexOf(message.id);
  const button = (name, label, id) =>
    iconButton(name, label, () => actions.showVersion(id, label), { disabled: busy || !id });
  return html(
    "span",
    { class: "row versions" },
    button("left", "Previous version", versions[index - 1]),
    `${index + 1} / ${versions.length}`,
    button("right", "Next version", versions[index + 1]),
  );
}

function question(message, actions) {
  const footer = html("footer", { class: "row" });
  const node = html("article", { class: "message user", "aria-label": "You", "data-id": message.id });
  const show = () =>
    fill(
      node,
      html("div", { class: "files" }, message.files.map((file) => preview(file))),
      Boolean(message.text) && html("p", { class: "bubble", dir: "auto" }, message.text),
      footer,
    );
  const edit = () => {
    const cancel = () => show().querySelector("[aria-label=Edit]").focus();
    const submit = (content) => actions.edit(message, content);
    const area = fill(node, editor(message, submit, cancel)).querySelector("textarea");
    fitHeight(area);
    area.focus();
    area.setSelectionRange(area.value.length, area.value.length);
  };
  const drawFooter = whenChanged((versions, busy) =>
    fill(
      footer,
      versionSwitch(message, versions, busy, actions),
      copyButton("Copy", () => message.text),
      iconButton("edit", "Edit", edit, { disabled: busy }),
      iconButton("trash", "Delete from here", () => actions.remove(message), { disabled: busy }),
    ),
  );
  return { node: show(), update: (_, { versions, busy }) => drawFooter(versions, busy) };
}

function editor(message, submit, cancel) {
  const kept = new Set(message.files);
  const previews = message.files.map((file) => {
    const node = preview(file, () => {
      kept.delete(file);
      node.remove();
    });
    return node;
  });
  const onsubmit = (event) => {
    event.preventDefault();
    if (area.value.trim() || kept.size) submit({ text: area.value, files: [...kept] });
  };
  const onkeydown = (event) => {
    if (isSubmit(event)) onsubmit(event);
    else if (event.key === "Escape" && !isComposing(event)) cancel();
  };
  const oninput = () => fitHeight(area);
  const area = html("textarea", { "aria-label": "Edited message", dir: "auto", onkeydown, oninput }, message.text);
  const buttons = [
    html("button", { type: "button", onclick: cancel }, "Cancel"),
    html("button", { class: "primary" }, "Send again"),
  ];
  const files = html("div", { class: "files" }, previews);
  return html("form", { class: "editor", onsubmit }, files, area, html("div", { class: "row" }, buttons));
}

function reply(first, actions) {
  let message = first;
  const summary = html("summary");
  const thoughts = html("div", { class: "markdown" });
  // Folded reasoning, which can be very long, is not drawn.
  const drawThoughts = () => reasoning.open && renderMarkdown(thoughts, message.reasoning);
  const reasoning = html("details", { class: "reasoning", ontoggle: drawThoughts }, summary, thoughts);
  const body = html("div", { class: "markdown answer" });
  const waiting = html("p", { class: "waiting" });
  const problem = html("p", { class: "problem", role: "alert" });
  const footer = html("footer", { class: "row wrap" });
  const attributes = { class: "message assistant", "aria-label": "Answer", "data-id": message.id };
  const heading = html("header", {}, message.model);
  const node = html("article", attributes, heading, reasoning, body, waiting, problem, footer);

  const readAloud = readAloudButton(body);
  const drawBody = whenChanged((text) => renderMarkdown(body, text));
  const drawFooter = whenChanged((versions, busy, live, isLast, canSpeak) => {
    if (live) return fill(footer);
    const ending = message.error ? null : ENDINGS[message.finish ?? "unknown"];
    const canGoOn = isLast && Boolean(message.text && (ending || message.error));
    return fill(
      footer,
      versionSwitch(message, versions, busy, actions),
      Boolean(message.text) && copyButton("Copy", () => message.text),
      Boolean(message.text) && canSpeak && readAloud,
      iconButton("retry", "Retry", () => actions.retry(message), { disabled: busy }),
      canGoOn && html("button", { onclick: () => actions.goOn() }, "Continue"),
      html(
        "span",
        { class: "row wrap figures" },
        ending && html("span", { class: "ending" }, ending),
        figures(message).map((text) => html("span", {}, text)),
      ),
    );
  });

  function update(latest, { versions, busy, live, isLast }) {
    message = latest;
    const thinking = live && !message.text;
    node.ariaBusy = String(live);
    reasoning.hidden = !message.reasoning;
    reasoning.classList.toggle("live", thinking);
    setText(summary, thinking ? "Thinking…" : `Thought for ${duration(message.thoughtSeconds ?? 0)}`);
    drawThoughts();
    drawBody(message.text);
    const loaded = catalog.find(message.model)?.status.value === "loaded";
    say(waiting, thinking && !message.reasoning && (loaded ? "Reading the prompt…" : "Loading the model…"));
    say(problem, message.error);
    drawFooter(versions, busy, live, isLast, Boolean(voiceModel()), message.finish, message.error, message.usage);
  }
  return { node, update };
}

function figures({ usage, timings }) {
  if (!usage) return [];
  return [
    `${rate(timings.predicted_per_second)} tokens/s`,
    plural(usage.completion_tokens, "token"),
    `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
    `read in ${duration(timings.prompt_ms / 1000)}`,
  ];
}
