// The transcribe view: one job at a time, on a file or on the microphone.

import { requestJson } from "../shared/api.js";
import { catalog, offerModels } from "../shared/catalog.js";
import { byId, say } from "../shared/dom.js";
import { clock, padded } from "../shared/format.js";
import { acceptFiles } from "../shared/intake.js";
import { lasting } from "../shared/memory.js";
import { listen } from "./live.js";
import { whyNoMicrophone } from "./microphone.js";
import { replaceTranscript, setBusy, setSegments, startTranscript } from "./transcript.js";

const PHASES = { loading: "Recording, while the model loads…", listening: "Listening…", finishing: "Finishing…" };

const picker = byId("speech-model");
const complain = (text) => say(byId("transcribe-problem"), text);
// While one runs: its `status`, whether it is `recording`, and controllers to `cancel` and `finish` it.
let job = null;

export function startTranscribe() {
  startTranscript();
  say(byId("no-microphone"), whyNoMicrophone());
  for (const id of ["language", "expected"]) {
    byId(id).value = lasting.get(id, "");
    byId(id).addEventListener("input", () => lasting.set(id, byId(id).value));
  }
  picker.addEventListener("change", () => lasting.set("speechModel", picker.value));
  byId("record").addEventListener("click", () => run("Waiting for the microphone…", record));
  byId("finish").addEventListener("click", () => job.finish.abort());
  byId("cancel").addEventListener("click", () => job.cancel.abort());
  acceptFiles({ view: byId("transcribe"), button: byId("choose"), input: byId("recording-input") }, take);
  addEventListener("beforeunload", (event) => job?.recording && event.preventDefault());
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

async function run(status, work) {
  const [cancel, finish] = [new AbortController(), new AbortController()];
  job = { status, recording: false, began: Date.now(), cancel, finish };
  const ticking = setInterval(draw, 500);
  complain("");
  setBusy(true);
  draw();
  try {
    await work(cancel.signal);
  } catch (error) {
    if (!cancel.signal.aborted) complain(error.message);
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

function take([file, ...others]) {
  if (job) complain("Another transcription is running. Stop it first, or wait for it.");
  else if (others.length) complain("Give one file at a time. `mlxserve transcribe` takes many.");
  else if (!picker.value) complain("There is no speech model to give this to.");
  else run(`Transcribing ${file.name}…`, (signal) => upload(file, signal));
}

async function upload(file, signal) {
  const form = new FormData();
  const fields = { ...options(), response_format: "verbose_json", include: "words", file };
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  const route = byId("translate").checked ? "translations" : "transcriptions";
  const reply = await requestJson(`v1/audio/${route}`, { form, signal });
  const segments = reply.segments.map(({ start, end, text, words }) => ({ start, end, text, words }));
  replaceTranscript({ name: file.name, segments }, file);
}

function record(signal) {
  let begun = false;
  // Not before the model has answered, so that a refusal leaves the last transcript where it is.
  const begin = () => {
    if (!begun) replaceTranscript({ name: recordingName(new Date()), segments: [] });
    begun = true;
  };
  return listen(options(), {
    signal,
    finish: job.finish.signal,
    onPhase(phase) {
      Object.assign(job, { status: PHASES[phase], recording: phase !== "finishing" });
      if (phase === "loading") job.began = Date.now();
      if (phase === "listening") begin();
      draw();
    },
    onLevel: (peak) => byId("level").style.setProperty("--level", Math.sqrt(peak)),
    onSegments(segments) {
      begin();
      setSegments(segments);
    },
  });
}

function recordingName(now) {
  const day = [now.getFullYear(), now.getMonth() + 1, now.getDate()].map((part) => padded(part)).join("-");
  return `Recording ${day} ${padded(now.getHours())}h${padded(now.getMinutes())}`;
}
