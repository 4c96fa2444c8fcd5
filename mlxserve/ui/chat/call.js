// One spoken conversation over /v1/realtime. What both sides say becomes messages of a chat.

import { catalog } from "../shared/catalog.js";
import { fromBase64, openRealtime, toBase64, TRANSCRIPTION } from "../shared/realtime.js";
import { noticeLines } from "../shared/words.js";
import { openMicrophone } from "../transcribe/microphone.js";
import { answering } from "./answer.js";
import { asPart } from "./attachments.js";
import { openPlayer, SAMPLE_RATE } from "./player.js";
import { chats, save } from "./store.js";
import * as tree from "./tree.js";
import { preferredModel } from "./voice.js";

// The id of an event whose refusal need not end the call.
const OPTIONAL = "optional";
const FINISHES = { completed: "stop", incomplete: "length", cancelled: "stopped" };
const EFFORTS = { off: "none", on: "high", low: "low", medium: "medium", high: "high" };

export class Call {
  /** The message that the conversation has reached. */
  leaf;
  #chat;
  #listeners;
  #player = openPlayer();
  #microphone;
  #socket;
  // Events from before the socket is ready wait here, so that the first words are not lost.
  #waiting = [];
  // The id of each item's message.
  #messages = new Map();
  // The answer that is being written or played.
  #answer = null;
  #isOver = false;

  /** `onPhase` gets "connecting", "listening", "hearing", "thinking" and "speaking". `onEnd` gets any problem. */
  constructor(chat, model, listeners) {
    this.#chat = chat;
    this.#listeners = listeners;
    this.chatId = chat.id;
    this.model = model;
    this.leaf = chat.leaf;
    this.#open().catch((error) => this.end(error.message));
  }

  end(problem = "") {
    this.#microphone?.release();
    if (this.#isOver) return;
    if (this.#answer) this.#change(this.#answer.itemId, { finish: "stopped" });
    this.#closeAnswer();
    this.#isOver = true;
    this.#socket?.close();
    this.#player.close();
    this.#listeners.onEnd(problem);
  }

  async #open() {
    this.#listeners.onPhase("connecting");
    const onSound = (samples) => this.#send({ type: "input_audio_buffer.append", audio: toBase64(samples) });
    this.#microphone = await openMicrophone({ onSound, onEnd: () => this.end("The microphone has gone."), isCall: true });
    const said = tree.shownLine(this.#chat).filter(({ role, text }) => role === "user" || text);
    const items = await Promise.all(said.map((message) => asItem(message, catalog.find(this.model))));
    if (this.#isOver) return this.end();
    this.#socket = openRealtime({ model: this.model });
    this.#socket.onmessage = ({ data }) => this.#isOver || this.#obey(JSON.parse(data));
    this.#socket.onclose = () => this.end("The connection to the server was refused or lost.");
    this.#socket.onopen = () => {
      this.#send({ type: "session.update", session: sessionFor(this.#chat.settings, this.#microphone.rate) });
      for (const item of items) this.#send({ type: "conversation.item.create", event_id: OPTIONAL, item });
      for (const event of this.#waiting.splice(0)) this.#send(event);
    };
  }

  #send(event) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
    else this.#waiting.push(event);
  }

  #obey(event) {
    const { onPhase, onNote } = this.#listeners;
    switch (event.type) {
      case "session.updated":
        onNote(noticeLines(event.notices ?? []));
        return onPhase("listening");
      case "input_audio_buffer.speech_started":
        this.#interrupt();
        return onPhase("hearing");
      case `${TRANSCRIPTION}.delta`:
        return this.#write(event.item_id, { role: "user", files: [] }, event.delta);
      case `${TRANSCRIPTION}.completed`:
        return this.#titleChat(event.transcript);
      case `${TRANSCRIPTION}.failed`:
        onNote(`That was not heard: ${event.error.message}`);
        return onPhase("listening");
      case "response.created":
        return onPhase("thinking");
      case "response.output_item.added":
        return this.#openAnswer(event.item.id);
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        return this.#answer && this.#write(event.item_id, {}, event.delta);
      case "response.output_audio.delta":
        return this.#answer && this.#play(event.delta);
      case "response.done":
        return this.#finishAnswer(event.response);
      case "conversation.item.retrieved":
        return this.#change(event.item.id, { text: event.item.content[0].transcript });
      case "error":
        if (event.error.event_id !== OPTIONAL) return this.end(event.error.message);
        return event.error.code !== "response_cancel_not_active" && onNote(event.error.message);
    }
  }

  /** The chat as it is stored now, which another tab's change replaces. */
  #stored() {
    return chats.get(this.chatId) ?? this.#chat;
  }

  #message(itemId) {
    return this.#stored().messages.find(({ id }) => id === this.#messages.get(itemId));
  }

  #change(itemId, fields) {
    const message = this.#message(itemId);
    if (!message) return;
    Object.assign(message, fields);
    // Not if it was deleted meanwhile.
    if (chats.has(this.chatId)) save(this.#stored());
    this.#listeners.onChange();
  }

  /** Adds text to an item's message. The first makes the message, with these fields. */
  #write(itemId, fields, text) {
    if (!this.#messages.has(itemId)) {
      const chat = this.#stored();
      this.leaf = tree.addMessage(chat, this.leaf, fields).id;
      this.#messages.set(itemId, this.leaf);
      chat.model = this.model;
      chat.title ||= tree.titleFor({ text: text.trim() || "Talk" });
      save(chat);
    }
    const message = this.#message(itemId);
    // The stamp tells other tabs that an answer is still being written.
    const stamp = message?.role === "assistant" && { writtenAt: Date.now() };
    this.#change(itemId, { text: message?.text + text, ...stamp });
  }

  /** A chat that began with this turn has only its first words as a title. */
  #titleChat(transcript) {
    const chat = this.#stored();
    if (chat.messages.length === 1 && transcript.trim() && transcript.startsWith(chat.title)) {
      chat.title = tree.titleFor({ text: transcript });
      save(chat);
      this.#listeners.onChange();
    }
    if (!transcript.trim()) this.#listeners.onPhase("listening");
  }

  #openAnswer(itemId) {
    this.#closeAnswer();
    this.#write(itemId, { role: "assistant", model: this.model }, "");
    this.#answer = { itemId, hasSound: false, isWritten: false };
    // The Stop button and Escape silence it, as they stop any answer.
    const controller = new AbortController();
    controller.signal.addEventListener("abort", () => {
      if (!this.#answer.isWritten) this.#send({ type: "response.cancel", event_id: OPTIONAL });
      this.#interrupt();
      this.#listeners.onPhase("listening");
    });
    answering.set(this.chatId, { message: this.#message(itemId), controller });
  }

  #play(audio) {
    this.#answer.hasSound = true;
    this.#player.play(fromBase64(audio));
    this.#listeners.onPhase("speaking");
  }

  async #finishAnswer({ status, status_details: details }) {
    const answer = this.#answer;
    if (status === "failed") {
      if (!answer) return this.end(details.error.message);
      this.#change(answer.itemId, { error: details.error.message });
    }
    if (answer) answer.isWritten = true;
    // The user's speech has stopped it, and that event does the rest.
    if (status === "cancelled") return;
    await this.#player.ended();
    if (this.#answer !== answer) return;
    if (answer) this.#change(answer.itemId, { finish: FINISHES[status] });
    this.#closeAnswer();
    this.#listeners.onPhase("listening");
  }

  /** Silences the answer, and cuts its text to what was heard, on the server and then here. */
  #interrupt() {
    if (!this.#answer) return;
    const { itemId, hasSound } = this.#answer;
    const heardMs = Math.round(1000 * this.#player.stop());
    if (hasSound) {
      const about = { event_id: OPTIONAL, item_id: itemId };
      this.#send({ type: "conversation.item.truncate", ...about, content_index: 0, audio_end_ms: heardMs });
      this.#send({ type: "conversation.item.retrieve", ...about });
    }
    this.#change(itemId, { finish: "stopped" });
    this.#closeAnswer();
  }

  #closeAnswer() {
    if (!this.#answer) return;
    this.#player.stop();
    answering.delete(this.chatId);
    this.#change(this.#answer.itemId, { writtenAt: null });
    this.#answer = null;
  }
}

function sessionFor({ system, temperature, max_tokens: limit, reasoning }, rate) {
  const input = {
    format: { type: "audio/pcm", rate },
    transcription: { model: preferredModel("speech") },
    turn_detection: { type: "semantic_vad" },
  };
  const output = { format: { type: "audio/pcm", rate: SAMPLE_RATE }, model: preferredModel("tts") };
  return {
    type: "realtime",
    audio: { input, output },
    ...(system?.trim() && { instructions: system }),
    ...(temperature && { temperature: Number(temperature) }),
    ...(limit && { max_output_tokens: Number(limit) }),
    ...(reasoning && { reasoning: { effort: EFFORTS[reasoning] } }),
  };
}

/** An earlier message as an item. Of its files, a conversation takes only text and pictures. */
async function asItem({ role, text, files = [] }, model) {
  const content = [];
  for (const file of files) {
    const part = await asPart(file, model);
    if (part.image_url) content.push({ type: "input_image", image_url: part.image_url.url });
    else content.push({ type: "input_text", text: part.text ?? `[${JSON.stringify(file.name)} was attached here, but is left out.]` });
  }
  if (text) content.push({ type: role === "user" ? "input_text" : "output_text", text: text.toWellFormed() });
  return { type: "message", role, content };
}
