// Reads an answer aloud. Its sound is played as it arrives, and one answer is read at a time.

import { request } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { icon } from "../shared/icons.js";
import { iconButton, toast } from "../shared/widgets.js";
import { withCode } from "../shared/words.js";
import { openPlayer } from "./player.js";

const BLOCKS = "p, h1, h2, h3, h4, h5, h6, li, tr";

let reading;

export const voiceModel = () => preferredModel("tts");

/** The id of the model to use for a task, if any is served. A loaded one comes first. */
export function preferredModel(task) {
  const models = (catalog.models ?? []).filter((model) => model.task === task);
  const loaded = models.find((model) => model.status.value === "loaded");
  return (loaded ?? models.find((model) => !model.status.failed) ?? models[0])?.id;
}

/** Stops reading an answer that has left the screen, and its Stop button with it. */
export function stopIfGone() {
  if (reading && !reading.button.isConnected) reading.controller.abort();
}

/** A button that reads the Markdown rendered in `body`, and stops when it is pressed again. */
export function readAloudButton(body) {
  const show = (shape, label) => {
    button.replaceChildren(icon(shape));
    button.ariaLabel = button.title = label;
  };
  const button = iconButton("speaker", "Read aloud", async () => {
    const wasReading = reading?.button === button;
    reading?.controller.abort();
    if (wasReading) return;
    const controller = new AbortController();
    reading = { button, controller };
    show("stop", "Stop reading");
    try {
      await play(spokenText(body), controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) toast(withCode(`It cannot be read aloud: ${error.message}`));
    }
    show("speaker", "Read aloud");
    if (reading?.controller === controller) reading = null;
  });
  return button;
}

/** The words of a rendered answer, a line to each block, without its code blocks. */
function spokenText(body) {
  const copy = body.cloneNode(true);
  for (const code of copy.querySelectorAll(".code")) code.remove();
  for (const cell of copy.querySelectorAll("td:not(:last-child), th:not(:last-child)")) cell.append(", ");
  for (const block of copy.querySelectorAll(`${BLOCKS}, br`)) block.after("\n");
  return copy.textContent.trim();
}

async function play(input, signal) {
  if (!input) throw new Error("it holds only code.");
  // Made before anything is awaited, since Safari allows sound only during the click.
  const player = openPlayer();
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  try {
    const json = { model: voiceModel(), input, response_format: "pcm" };
    for await (const samples of samplesOf(await request("v1/audio/speech", { json, signal }))) player.play(samples);
    await Promise.race([player.ended(), stopped]);
  } finally {
    player.close();
  }
}

/** A response's samples, as they arrive. The network may cut one in half. */
async function* samplesOf(response) {
  const reader = response.body.getReader();
  let rest = new Uint8Array();
  for (;;) {
    const { value, done } = await reader.read();
    if (done) return;
    const bytes = new Uint8Array(rest.length + value.length);
    bytes.set(rest);
    bytes.set(value, rest.length);
    const whole = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    rest = bytes.slice(whole.byteLength);
    if (whole.length) yield whole;
  }
}
