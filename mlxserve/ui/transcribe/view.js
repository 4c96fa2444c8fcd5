// The transcribe view: one job at a time, on a file or on the microphone.

import { newId } from "../chat/tree.js";
import { whyLocked } from "../shared/access.js";
import { requestJson } from "../shared/api.js";
import { catalog, offerModels } from "../shared/catalog.js";
import { byId, onSingleClick, say } from "../shared/dom.js";
import { clock, padded } from "../shared/format.js";
import { acceptFiles } from "../shared/intake.js";
import { lasting } from "../shared/memory.js";
import { explain, noticeLines, relabelled } from "../shared/words.js";
import { listen } from "./live.js";
import { whyNoMicrophone } from "./microphone.js";
import { addSound, files, save } from "./store.js";
import { drawGrowth, setBusy, showTranscript, startTranscript } from "./transcript.js";

const PHASES = {
  loading: "Recording, while the model loads…",
  listening: "Listening…",
  offline: "Still recording, though transcription has stopped…",
  finishing: "Finishing…",
};
const LABELS = { language: "Language", prompt: "Words to expect", track: "Audio track" };
// A refusal comes sooner than this, and should leave no recording behind.
const WORTH_KEEPING_SECONDS = 2;

const picker = byId("speech-model");
const complain = (text) => explain(byId("transcribe-problem"), text);
// While one runs: its `status`, whether it is `recording`, and controllers to `cancel` and `finish` it.
let job = null;

export async function startTranscribe() {
  await startTranscript((transcript, recording) => take([recording], transcript));
  say(byId("no-microphone"), whyNoMicrophone());
  for (const id of ["language", "expected"]) {
    byId(id).value = lasting.get(id, "");
    byId(id).addEventListener("input", () => lasting.set(id, byId(id).value));
  }
  byId("diarize").checked = lasting.get("diarize", false);
  byId("diarize").addEventListener("change", () => lasting.set("diarize", byId("diarize").checked));
  picker.addEventListener("change", () => lasting.set("speechModel", picker.value));
  onSingleClick(byId("record"), () => run("Waiting for the microphone…", record));
  onSingleClick(byId("finish"), () => job.finish.abort());
  onSingleClick(byId("cancel"), () => job.cancel.abort());
  acceptFiles({ view: byId("transcribe"), button: byId("choose"), input: byId("recording-input") }, take);
  addEventListener("beforeunload", (event) => job && event.preventDefault());
  catalog.watch(draw);
  return draw;
}

export function openTranscribe(model) {
  lasting.set("speechModel", model);
  location.hash = "#transcribe";
}

function draw() {
  offerModels(picker, "speech", lasting.get("speechModel"));
  const hadFocus = document.activeElement.matches("#record, #choose, #finish, #cancel");
  byId("no-speech-model").hidden = !catalog.models || Boolean(picker.value);
  byId("get-speech-model").hidden = !catalog.access?.manages_models;
  explain(byId("speech-locked"), catalog.access?.manages_models === false && whyLocked(catalog.access));
  byId("listening").disabled = Boolean(job);
  byId("record").disabled = !picker.value || Boolean(whyNoMicrophone());
  byId("choose").disabled = !picker.value;
  byId("record").hidden = byId("choose").hidden = Boolean(job);
  byId("finish").hidden = byId("level").hidden = !job?.recording;
  byId("cancel").hidden = !job || job.recording;
  byId("to-transcribe").classList.toggle("recording", Boolean(job?.recording));
  say(byId("progress"), job?.status);
  say(byId("elapsed"), job && clock((Date.now() - job.began) / 1000));
  // The buttons take turns in one place, and the focus stays with it.
  if (hadFocus && (document.activeElement.hidden || document.activeElement === document.body)) {
    byId(job ? (job.recording ? "finish" : "cancel") : "record").focus();
  }
}

/** Runs a job. `name` is that of its file, if it has one. */
async function run(status, work, name) {
  const [cancel, finish] = [new AbortController(), new AbortController()];
  job = { status, recording: false, began: Date.now(), cancel, finish };
  const ticking = setInterval(draw, 500);
  complain("");
  setBusy(true);
  draw();
  try {
    await work(cancel.signal);
  } catch (error) {
    if (!cancel.signal.aborted) complain(relabelled(error, { ...LABELS, file: name }[error.field]));
  }
  clearInterval(ticking);
  job = null;
  setBusy(false);
  draw();
}

function options() {
  const given = { model: picker.value, language: byId("language").value.trim(), prompt: byId("expected").value.trim() };
  return Object.fromEntries(Object.entries(given).filter(([, value]) => value));
}

/** Transcribes a file, into a new transcript unless it is the sound of an `earlier` one. */
function take([file, ...others], earlier) {
  if (job) complain("Another transcription is running. Stop it first, or wait for it.");
  else if (others.length) complain("Give one file at a time. `mlxserve transcribe` takes many.");
  else if (!picker.value) complain("There is no speech model to give this to.");
  else run(`Transcribing ${file.name}…`, (signal) => upload(file, earlier, signal), file.name);
}

async function upload(file, earlier, signal) {
  const form = new FormData();
  const fields = { ...options(), response_format: "verbose_json", include: "words", file };
  if (byId("track").value && !earlier) fields.track = byId("track").value;
  if (byId("diarize").checked) fields.diarize = true;
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  const route = byId("translate").checked ? "translations" : "transcriptions";
  const reply = await requestJson(`v1/audio/${route}`, { form, signal });
  const segments = reply.segments.map(({ start, end, text, words, speaker }) => ({ start, end, text, words, speaker }));
  const leftOut = noticeLines(reply.notices ?? []);
  const transcript = { ...(earlier ?? newTranscript(file.name)), segments, leftOut, unfinished: false };
  files.set(transcript.id, file);
  save(transcript);
  showTranscript(transcript);
}

const newTranscript = (name) => ({ id: newId(), name, created: Date.now(), segments: [] });

async function record(signal) {
  const transcript = { ...newTranscript(recordingName(new Date())), unfinished: true };
  // The sound so far, until there is a reason to keep the recording.
  let early = [];
  let seconds = 0;
  const begin = () => {
    if (!early) return;
    showTranscript(transcript);
    for (const samples of early) addSound(transcript, samples);
    early = null;
    save(transcript);
  };
  const handlers = {
    onPhase(phase) {
      Object.assign(job, { status: PHASES[phase], recording: phase !== "finishing" });
      if (phase === "loading") job.began = Date.now();
      draw();
    },
    onSound(samples, rate) {
      const peak = samples.reduce((highest, sample) => Math.max(highest, Math.abs(sample)), 0);
      byId("level").style.setProperty("--level", Math.sqrt(peak / 32767));
      transcript.rate = rate;
      seconds += samples.length / rate;
      if (seconds > WORTH_KEEPING_SECONDS || job.status === PHASES.listening) begin();
      if (early) early.push(samples);
      else addSound(transcript, samples);
    },
    onNotices(notices) {
      transcript.leftOut = noticeLines(notices);
    },
    onSegments(segments) {
      begin();
      save(Object.assign(transcript, { segments }));
      drawGrowth();
    },
  };
  try {
    await listen(options(), { signal, finish: job.finish.signal, ...handlers });
    transcript.unfinished = false;
  } finally {
    // Whoever has pressed Stop has said something, however short.
    if (job.finish.signal.aborted) begin();
    if (!early) {
      save(transcript);
      showTranscript(transcript);
    }
  }
}

function recordingName(now) {
  const day = [now.getFullYear(), now.getMonth() + 1, now.getDate()].map((part) => padded(part)).join("-");
  return `Recording ${day} ${padded(now.getHours())}h${padded(now.getMinutes())}`;
}
