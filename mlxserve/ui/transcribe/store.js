// Transcripts, kept in the browser's database. One tab writes each, so they need no merging.
//
// Speech cannot be had again, so a recording's sound is stored too, for as long as it is `unfinished`.

import { openDatabase } from "../shared/database.js";
import { lasting } from "../shared/memory.js";

const database = openDatabase("mlxserve.transcripts", { transcripts: { keyPath: "id" }, sound: {} });
const otherTabs = new BroadcastChannel("mlxserve.changed-transcripts");

export const transcripts = new Map();
// By id: the files that this tab has transcribed, and the pieces of sound that it has recorded or read.
export const files = new Map();
const sounds = new Map();

const piecesOf = (id) => IDBKeyRange.bound([id, 0], [id, Infinity]);

/** Reads the transcripts. `onNews(id)` is called whenever another tab has changed or deleted one. */
export async function openStore(onNews) {
  const stored = (await database.read("transcripts", (store) => store.getAll())) ?? [];
  for (const transcript of stored) transcripts.set(transcript.id, transcript);
  // Version 0.1.0 kept one, here.
  const last = lasting.get("transcript");
  if (last && (await save({ ...last, id: "0.1.0", created: Date.now() }))) lasting.set("transcript", null);
  otherTabs.onmessage = ({ data: { id, transcript } }) => {
    if (transcript) transcripts.set(id, transcript);
    else transcripts.delete(id);
    onNews(id);
  };
}

export function save(transcript) {
  transcripts.set(transcript.id, transcript);
  otherTabs.postMessage({ id: transcript.id, transcript });
  if (!transcript.unfinished) database.write("sound", (store) => store.delete(piecesOf(transcript.id)));
  return database.write("transcripts", (store) => store.put(transcript));
}

/** Deletes a transcript and its sound, and resolves to the function that brings both back. */
export async function remove(transcript) {
  const { id } = transcript;
  const pieces = await loadSound(transcript);
  transcripts.delete(id);
  sounds.delete(id);
  otherTabs.postMessage({ id });
  database.write("transcripts", (store) => store.delete(id));
  database.write("sound", (store) => store.delete(piecesOf(id)));
  return () => {
    for (const piece of pieces) addSound(transcript, piece);
    save(transcript);
  };
}

/** Adds 16-bit samples to a recording. */
export function addSound({ id, unfinished }, samples) {
  if (!sounds.has(id)) sounds.set(id, []);
  const index = sounds.get(id).push(samples) - 1;
  if (unfinished) database.write("sound", (store) => store.put(samples, [id, index]));
}

async function loadSound({ id }) {
  return sounds.get(id) ?? (await database.read("sound", (store) => store.getAll(piecesOf(id)))) ?? [];
}

/** The file that a transcript was made from, or its recording as one, if this tab can still have it. */
export async function loadRecording(transcript) {
  if (files.has(transcript.id)) return files.get(transcript.id);
  const pieces = await loadSound(transcript);
  return pieces.length ? wav(pieces, transcript.rate, `${transcript.name}.wav`) : undefined;
}

function wav(pieces, rate, name) {
  const bytes = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const [pcm, channels, frameBytes, bits] = [1, 1, 2, 16];
  const [long, short] = [Uint32Array, Uint16Array].map((type) => (...values) => type.from(values));
  const format = ["fmt ", long(16), short(pcm, channels), long(rate, rate * frameBytes), short(frameBytes, bits)];
  return new File(["RIFF", long(36 + bytes), "WAVE", ...format, "data", long(bytes), ...pieces], name, { type: "audio/wav" });
}
