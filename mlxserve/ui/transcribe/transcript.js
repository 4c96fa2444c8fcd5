// The transcript on the screen: its `name`, its `segments` and the `names` that the user has given to
// their speakers, and the list of those that are kept.

import { request } from "../shared/api.js";
import { byId, fill, html, isComposing, say, setText, whenChanged } from "../shared/dom.js";
import { clock } from "../shared/format.js";
import { icon } from "../shared/icons.js";
import { thisTab } from "../shared/memory.js";
import { ONCE } from "../shared/once.js";
import { copyButton, iconButton, saveFile, toast } from "../shared/widgets.js";
import { explain, withCode } from "../shared/words.js";
import { asText, paragraphStarts } from "./paragraphs.js";
import { loadRecording, openStore, remove, save as keep, transcripts } from "./store.js";

const FORMATS = ["txt", "srt", "vtt"];
const NEAR_END_PX = 80;

const [list, player, picker, view] = ["segments", "player", "transcripts", "transcribe"].map(byId);
let shown = null;
let busy = false;

const nameOf = (speaker) => shown.names?.[speaker] ?? speaker;
const spoken = () =>
  shown.segments.filter(({ text }) => text.trim()).map((segment) => ({ ...segment, speaker: nameOf(segment.speaker) }));
const newestFirst = () => [...transcripts.values()].sort((a, b) => b.created - a.created);

/** Sets up the transcript's card. `onTranscribe(transcript, recording)` is asked to finish an unfinished one. */
export async function startTranscript(onTranscribe) {
  const saveButtons = FORMATS.map((format) => {
    const onclick = () => save(format).catch((error) => toast(withCode(error.message)));
    const name = format.toUpperCase();
    return html("button", { onclick, "aria-label": `Save as ${name}` }, icon("save"), name);
  });
  const clear = iconButton("trash", "Delete the transcript", () => discard(shown), { id: "clear", ...ONCE });
  fill(byId("transcript-actions"), copyButton("Copy the text", () => asText(spoken())), saveButtons, clear);
  player.addEventListener("loadedmetadata", () => (player.hidden = false));
  player.addEventListener("timeupdate", draw);
  picker.addEventListener("change", () => showTranscript(transcripts.get(picker.value)));
  const withRecording = (use) => async () => {
    const [transcript, recording] = [shown, await loadRecording(shown)];
    if (recording) use(transcript, recording);
    else toast("This browser no longer has the sound.");
  };
  byId("transcribe-again").addEventListener("click", withRecording(onTranscribe));
  byId("save-recording").addEventListener("click", withRecording((_, recording) => saveFile(recording.name, recording)));
  await openStore((id) => {
    if (id === shown?.id && !busy) shown = transcripts.get(id);
    if (shown) draw();
    else showTranscript(newestFirst()[0]);
  });
  showTranscript(transcripts.get(thisTab.get("transcript")) ?? newestFirst()[0]);
}

/** Saves the transcript as a file. The server makes the subtitles, as it does for any client. */
async function save(format) {
  const [name, segments] = [`${shown.name.replace(/\.\w+$/, "")}.${format}`, spoken()];
  if (format === "txt") return saveFile(name, `${asText(segments)}\n`);
  const response = await request("v1/audio/subtitles", { json: { segments, response_format: format } });
  saveFile(name, await response.text());
}

async function discard(transcript) {
  const restore = await remove(transcript);
  showTranscript(newestFirst()[0]);
  const undo = () => {
    restore();
    if (busy) draw();
    else showTranscript(transcript);
  };
  toast(`Deleted “${transcript.name}”`, { undo });
}

/** Shows a transcript, or none. If its recording is at hand, it can be played from any segment. */
export async function showTranscript(transcript) {
  shown = transcript;
  thisTab.set("transcript", shown?.id ?? null);
  setRecording(null);
  const recording = transcript && (await loadRecording(transcript));
  if (recording && shown?.id === transcript.id) setRecording(recording);
}

function setRecording(recording) {
  URL.revokeObjectURL(player.src);
  player.hidden = true;
  if (recording) player.src = URL.createObjectURL(recording);
  else player.removeAttribute("src");
  player.load();
  fill(list);
  draw();
}

/** Draws the segments that have been added, and follows them if the reader was at the end. */
export function drawGrowth() {
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_END_PX;
  draw();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

export function setBusy(value) {
  busy = value;
  draw();
}

const drawPicker = whenChanged((choices) => fill(picker, choices.map(([name, id]) => new Option(name, id))));

function draw() {
  drawPicker(newestFirst().map(({ name, id }) => [name, id]));
  Object.assign(picker, { value: shown?.id, hidden: transcripts.size < 2, disabled: busy });
  byId("no-transcript").hidden = Boolean(shown);
  byId("transcript").hidden = !shown;
  if (!shown) return;
  setText(byId("transcript-name"), shown.name);
  for (const button of byId("transcript-actions").children) {
    button.disabled = button.id === "clear" ? busy : !spoken().length;
  }
  explain(byId("left-out"), shown.leftOut);
  byId("unfinished").hidden = busy || !shown.unfinished;
  list.dataset.empty = busy ? "Words appear here as you speak." : shown.unfinished ? "" : "No speech was heard.";
  const segments = shown.segments.filter(({ text, open }) => text.trim() || open);
  const starts = paragraphStarts(segments);
  segments.forEach(({ start, end, text, open, speaker }, index) => {
    const row = list.children[index] ?? list.appendChild(newRow());
    row.dataset.start = start;
    row.classList.toggle("paragraph", starts[index]);
    row.classList.toggle("open", Boolean(open && busy));
    row.classList.toggle("cut", Boolean(open && !busy));
    row.classList.toggle("playing", !player.paused && start <= player.currentTime && player.currentTime < end);
    setText(row.firstChild, clock(start));
    setText(row.querySelector("p"), text.trim());
    const label = row.querySelector("button.speaker");
    label.value = speaker ?? "";
    const isRenaming = Boolean(row.querySelector("input"));
    say(label, !isRenaming && speaker !== segments[index - 1]?.speaker && nameOf(speaker));
  });
  while (list.children.length > segments.length) list.lastChild.remove();
}

function newRow() {
  const onclick = () => {
    player.currentTime = Number(row.dataset.start);
    // It fails for a format that only the server can read, and then no player is shown either.
    player.play().catch(() => toast("This browser cannot play the recording."));
  };
  const playable = { class: "time quiet", title: "Play from here", onclick };
  const time = player.hasAttribute("src") ? html("button", playable) : html("span", { class: "time" });
  const label = html("button", { class: "speaker quiet", dir: "auto", title: "Rename this speaker", onclick: () => rename(label) });
  const row = html("li", {}, time, html("div", { class: "said" }, label, html("p", { dir: "auto" })));
  return row;
}

/** Puts a field in the place of a speaker's name. An empty one brings back the server's label. */
function rename(label) {
  const [transcript, speaker, before] = [shown, label.value, label.textContent];
  const onblur = () => {
    input.removeEventListener("blur", onblur);
    transcript.names = { ...transcript.names, [speaker]: input.value.trim() || speaker };
    keep(transcript);
    input.remove();
    draw();
  };
  const onkeydown = (event) => {
    if (isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape") input.value = before;
    onblur();
    label.focus();
  };
  const input = html("input", { value: before, maxlength: 64, "aria-label": "Name of the speaker", onblur, onkeydown });
  label.after(input);
  label.hidden = true;
  input.select();
}
