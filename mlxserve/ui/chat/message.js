// One message on the screen. Each kind gives its node, and an `update` that follows the data.

import { markdownIn } from "../markdown/render.js";
import { fill, fitHeight, html, isComposing, isSubmit, say, setText, setValue, whenChanged } from "../shared/dom.js";
import { count, duration, plural, rate } from "../shared/format.js";
import { ONCE } from "../shared/once.js";
import { STAGES, tokensRead } from "../shared/stages.js";
import { copyButton, iconButton } from "../shared/widgets.js";
import { explain } from "../shared/words.js";
import { progress } from "./answer.js";
import { preview } from "./attachments.js";
import { isJson, sourceOf } from "./export.js";
import { framesView, withTimeButtons } from "./frames.js";
import { readAloudButton, voiceModel } from "./voice.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off at the token limit", unknown: "Unfinished" };
const WAITS = [["queue_ms", "waiting"], ["load_ms", "loading"], ["media_ms", "on attachments"]];
const NOTABLE_MS = 500;

export const drawMessage = (message, actions) =>
  (message.role === "user" ? question : reply)(message, actions);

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

/** A user's message. While it has an `edit`, which is stored like any draft, that is shown in its place. */
function question(first, actions) {
  let message = first;
  const footer = html("footer", { class: "row" });
  const node = html("article", { class: "message user", "aria-label": "You", "data-id": message.id });
  const change = (fields) => actions.draftEdit(message, { ...message.edit, ...fields });
  const begin = () => {
    change({ text: message.text, files: message.files });
    area.focus();
    area.setSelectionRange(area.value.length, area.value.length);
  };
  const cancel = () => {
    actions.draftEdit(message, null);
    footer.querySelector("[aria-label=Edit]").focus();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (message.edit.text.trim() || message.edit.files.length) actions.sendEdit(message);
  };
  const onkeydown = (event) => {
    if (isSubmit(event)) onsubmit(event);
    else if (event.key === "Escape" && !isComposing(event)) cancel();
  };
  const oninput = () => change({ text: area.value });
  const area = html("textarea", { "aria-label": "Edited message", dir: "auto", onkeydown, oninput });
  const keptFiles = html("div", { class: "files" });
  const buttons = [
    html("button", { type: "button", onclick: cancel }, "Cancel"),
    html("button", { class: "primary" }, "Send again"),
  ];
  const editor = html("form", { class: "editor", onsubmit }, keptFiles, area, html("div", { class: "row" }, buttons));

  const drawContent = whenChanged((isEditing) => {
    if (isEditing) return fill(node, editor);
    const files = html("div", { class: "files" }, message.files.map((file) => preview(file)));
    return fill(node, files, Boolean(message.text) && html("p", { class: "bubble", dir: "auto" }, message.text), footer);
  });
  const drawEditedText = whenChanged((text) => {
    setValue(area, text ?? "");
    fitHeight(area);
  });
  const drawKeptFiles = whenChanged((files) => {
    const without = (file) => change({ files: files.filter((other) => other !== file) });
    fill(keptFiles, files.map((file) => preview(file, () => without(file))));
  });
  const drawFooter = whenChanged((versions, busy) =>
    fill(
      footer,
      versionSwitch(message, versions, busy, actions),
      copyButton("Copy", () => message.text),
      iconButton("edit", "Edit", begin, { disabled: busy }),
      iconButton("trash", "Delete from here", () => actions.remove(message), { disabled: busy, ...ONCE }),
    ),
  );

  function update(latest, { versions, busy }) {
    message = latest;
    drawContent(Boolean(message.edit));
    drawEditedText(message.edit?.text);
    drawKeptFiles(message.edit?.files ?? []);
    drawFooter(versions, busy);
  }
  return { node, update };
}

function reply(first, actions) {
  let message = first;
  const summary = html("summary");
  const thoughts = html("div", { class: "markdown" });
  const showThoughts = markdownIn(thoughts);
  // Folded reasoning, which can be very long, is not drawn.
  const drawThoughts = () => reasoning.open && showThoughts(message.reasoning, reasoning.matches(".live"));
  const reasoning = html("details", { class: "reasoning", ontoggle: drawThoughts }, summary, thoughts);
  const frames = framesView();
  // A time in the answer is taken to be of the latest clip.
  const onclick = ({ target }) => target.matches(".moment") && frames.play(message.clips.at(-1), Number(target.dataset.seconds));
  const body = html("div", { class: "markdown answer", onclick });
  const waiting = html("p", { class: "waiting" });
  const leftOut = html("p", { class: "note", role: "status" });
  const problem = html("p", { class: "problem", role: "alert" });
  const footer = html("footer", { class: "row wrap" });
  const attributes = { class: "message assistant", "aria-label": "Answer", "data-id": message.id };
  const heading = html("header", {}, message.model);
  const node = html("article", attributes, heading, reasoning, body, waiting, frames.node, leftOut, problem, footer);

  const readAloud = readAloudButton(body);
  const drawBody = markdownIn(body, (tree) => (message.clips?.length ? withTimeButtons(tree) : tree));
  const drawFooter = whenChanged((versions, busy, live, isLast, canSpeak) => {
    if (live) return fill(footer);
    const ending = message.error ? null : ENDINGS[message.finish ?? "unknown"];
    // A schema holds from an answer's start, so such an answer can only be retried.
    const canGoOn = isLast && !message.json && Boolean(message.text && (ending || message.error));
    return fill(
      footer,
      versionSwitch(message, versions, busy, actions),
      Boolean(message.text) && copyButton("Copy", () => message.text),
      Boolean(message.text) && canSpeak && !isJson(message) && readAloud,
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
    body.classList.toggle("json", isJson(message));
    drawBody(sourceOf(message), live);
    say(waiting, thinking && !message.reasoning && waitingFor(progress.get(message.id)));
    frames.update(message.clips ?? []);
    explain(leftOut, message.leftOut);
    explain(problem, message.error);
    drawFooter(versions, busy, live, isLast, Boolean(voiceModel()), message.finish, message.error, message.usage);
  }
  return { node, update };
}

/** What an answer that has no text yet is waiting for. Only the tab that asked knows. */
function waitingFor({ stage, prompt } = { stage: "decoding" }) {
  if (stage === "prefill" && prompt) return `${STAGES.prefill}: ${tokensRead(prompt.processed, prompt.total)}`;
  return `${STAGES[stage]}…`;
}

/** Why so little was cached. */
function nearMiss({ token, role }) {
  const place = { system: "the system prompt", user: "a question", assistant: "an answer" }[role] ?? "the prompt";
  return `${place} changed at token ${count(token)}`;
}

function figures({ usage, timings }) {
  if (!usage) return [];
  return [
    `${rate(timings.predicted_per_second)} tokens/s`,
    plural(usage.completion_tokens, "token"),
    `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
    ...(timings.cache_disk_n ? [`${count(timings.cache_disk_n)} of them on disk`] : []),
    ...(timings.near_miss ? [nearMiss(timings.near_miss)] : []),
    `read in ${duration(timings.prompt_ms / 1000)}`,
    ...WAITS.filter(([field]) => timings[field] >= NOTABLE_MS).map(([field, name]) => `${duration(timings[field] / 1000)} ${name}`),
  ];
}
