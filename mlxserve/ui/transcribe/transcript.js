// The transcript on the screen: its `name` and `segments`. The last one outlasts a reload.

import { request } from "../shared/api.js";
import { byId, fill, html, setText } from "../shared/dom.js";
import { clock } from "../shared/format.js";
import { icon } from "../shared/icons.js";
import { lasting } from "../shared/memory.js";
import { copyButton, iconButton, saveFile, toast } from "../shared/widgets.js";

const FORMATS = ["txt", "srt", "vtt"];
const NEAR_END_PX = 80;

const [list, player, view] = ["segments", "player", "transcribe"].map(byId);
let shown = null;
let busy = false;

const spoken = () => shown.segments.filter(({ text }) => text.trim());
const asText = (segments) => segments.map(({ text }) => text.trim()).join("\n");

export function startTranscript() {
  const saveButtons = FORMATS.map((format) => {
    const onclick = () => save(format).catch((error) => toast(error.message));
    const name = format.toUpperCase();
    return html("button", { onclick, "aria-label": `Save as ${name}` }, icon("save"), name);
  });
  const clear = iconButton("trash", "Clear", () => replaceTranscript(null), { id: "clear" });
  fill(byId("transcript-actions"), copyButton("Copy the text", () => asText(spoken())), saveButtons, clear);
  player.addEventListener("loadedmetadata", () => (player.hidden = false));
  player.addEventListener("timeupdate", draw);
  show(lasting.get("transcript"));
}

/** Saves the transcript as a file. The server makes the subtitles, as it does for any client. */
async function save(format) {
  const [name, segments] = [`${shown.name.replace(/\.\w+$/, "")}.${format}`, spoken()];
  if (format === "txt") return saveFile(name, `${asText(segments)}\n`);
  const response = await request("v1/audio/subtitles", { json: { segments, response_format: format } });
  saveFile(name, await response.text());
}

/** Shows a new transcript. With a `recording`, it can be played from any segment. */
export function replaceTranscript(transcript, recording) {
  const old = shown;
  // What was spoken into a microphone cannot be had again.
  if (old && spoken().length) {
    const undo = () => (busy ? saveFile(`${old.name}.txt`, asText(old.segments)) : replaceTranscript(old));
    toast(transcript ? "The last transcript was replaced" : "Transcript cleared", { undo });
  }
  show(transcript, recording);
}

function show(transcript, recording) {
  URL.revokeObjectURL(player.src);
  player.hidden = true;
  if (recording) player.src = URL.createObjectURL(recording);
  else player.removeAttribute("src");
  player.load();
  shown = transcript;
  lasting.set("transcript", shown);
  fill(list);
  draw();
}

export function setSegments(segments) {
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_END_PX;
  shown.segments = segments;
  lasting.set("transcript", shown);
  draw();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

export function setBusy(value) {
  busy = value;
  draw();
}

function draw() {
  byId("no-transcript").hidden = Boolean(shown);
  byId("transcript").hidden = !shown;
  if (!shown) return;
  setText(byId("transcript-name"), shown.name);
  for (const button of byId("transcript-actions").children) {
    button.disabled = button.id === "clear" ? busy : !spoken().length;
  }
  list.dataset.empty = busy ? "Words appear here as you speak." : "No speech was heard.";
  const segments = shown.segments.filter(({ text, open }) => text.trim() || (open && busy));
  segments.forEach(({ start, end, text, open }, index) => {
    const row = list.children[index] ?? list.appendChild(newRow());
    row.dataset.start = start;
    row.classList.toggle("open", Boolean(open && busy));
    row.classList.toggle("playing", !player.paused && start <= player.currentTime && player.currentTime < end);
    setText(row.firstChild, clock(start));
    setText(row.lastChild, text.trim());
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
  const row = html("li", {}, time, html("p", { dir: "auto" }));
  return row;
}
