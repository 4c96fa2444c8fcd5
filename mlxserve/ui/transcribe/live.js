// The microphone's sound to /v1/realtime, and its turns of speech back as timed segments.

import { openRealtime, toBase64, TRANSCRIPTION } from "../shared/realtime.js";
import { openMicrophone } from "./microphone.js";

const NORMAL_CLOSURE = 1000;

/**
 * Resolves when all that was said before `finish` aborted is transcribed. `signal` gives up at once.
 * `onPhase` gets "loading", "listening" and "finishing". If the server fails in between it gets
 * "offline": the speaker may not be looking, so `onSound` goes on until `finish`, and only then is it thrown.
 */
export async function listen(transcription, { signal, finish, onPhase, onSound, onSegments, onNotices }) {
  const ended = Promise.withResolvers();
  const segments = new Map();
  // Sound from before the socket opens waits here, so that the first words are not lost.
  const waiting = [];
  let socket;
  let seconds = 0;
  let [listening, finishing, failure] = [false, false, null];

  const send = (event) => {
    if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(event));
    else if (!failure) waiting.push(event);
  };
  const fail = (message) => {
    failure ??= new Error(message);
    if (!listening || finishing) return ended.reject(failure);
    socket.close();
    onPhase("offline");
  };
  const hear = (samples) => {
    seconds += samples.length / microphone.rate;
    onSound(samples, microphone.rate);
    send({ type: "input_audio_buffer.append", audio: toBase64(samples) });
  };
  const wrapUp = async () => {
    if (finishing) return;
    finishing = true;
    onPhase("finishing");
    await microphone.drain();
    if (failure) ended.reject(failure);
    else send({ type: "input_audio_buffer.commit", final: true });
  };
  const change = (id, fields) => {
    const segment = segments.get(id) ?? { start: seconds, text: "", open: true };
    segments.set(id, Object.assign(segment, fields));
    // A turn that has not ended yet lasts until now.
    onSegments([...segments.values()].map((segment) => ({ end: seconds, ...segment })));
  };
  const obey = ({ type, item_id: id, ...event }) => {
    if (event.error) fail(event.error.message);
    else if (type === "session.updated" && !finishing) {
      listening = true;
      onNotices(event.notices ?? []);
      onPhase("listening");
    } else if (type.endsWith("speech_started")) change(id, { start: event.audio_start_ms / 1000 });
    else if (type.endsWith("speech_stopped")) change(id, { end: event.audio_end_ms / 1000 });
    else if (type === `${TRANSCRIPTION}.delta`) change(id, { text: (segments.get(id)?.text ?? "") + event.delta });
    else if (type === `${TRANSCRIPTION}.completed`) change(id, { text: event.transcript, open: false });
  };

  const microphone = await openMicrophone({ onSound: hear, onEnd: wrapUp });
  try {
    signal.throwIfAborted();
    onPhase("loading");
    socket = openRealtime({ intent: "transcription" });
    socket.onopen = () => {
      const input = { format: { type: "audio/pcm", rate: microphone.rate }, transcription };
      send({ type: "session.update", session: { type: "transcription", audio: { input } } });
      waiting.splice(0).forEach(send);
    };
    socket.onmessage = ({ data }) => obey(JSON.parse(data));
    socket.onclose = ({ code }) => {
      if (finishing && !failure && code === NORMAL_CLOSURE) ended.resolve();
      else fail("The connection to the server was refused or lost.");
    };
    finish.addEventListener("abort", wrapUp);
    signal.addEventListener("abort", () => ended.reject(signal.reason));
    await ended.promise;
  } finally {
    // The socket's closing is now no failure to report.
    finishing = true;
    microphone.release();
    socket?.close();
  }
}
