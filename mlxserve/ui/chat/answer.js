// Streams an answer into its message. It goes on while another chat or view is shown.

import { events, request } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";
import { noticeLines, relabelled } from "../shared/words.js";
import { asPart } from "./attachments.js";
import { labelOf, requestOptions } from "./settings.js";
import { shownLine } from "./tree.js";

// An answer that is being written is stamped this often, which is how other tabs know.
const HEARTBEAT_MS = 2000;

/** By chat id: the `message` that is being written, and the `controller` that stops it. */
export const answering = new Map();

/** By the id of a message that this tab is writing: its request's `stage`, and its prefill's `prompt`. */
export const progress = new Map();

/** The answer that this tab or another is writing in a chat, if any. */
export function liveAnswer(chat) {
  const isFresh = ({ writtenAt, finish }) => !finish && Date.now() - writtenAt < 5 * HEARTBEAT_MS;
  return answering.get(chat.id)?.message ?? chat.messages.find(isFresh);
}

export function stopAnswer(id) {
  answering.get(id)?.controller.abort();
}

/** Writes the last message of the shown line, or goes on with it if it has text already. */
export async function answer(chat, onChange) {
  const line = shownLine(chat);
  const message = line.at(-1);
  const controller = new AbortController();
  answering.set(chat.id, { message, controller });
  Object.assign(message, { finish: null, error: null, refusedFile: null, leftOut: null, usage: null, timings: null });
  const current = { stage: "waiting", prompt: null };
  progress.set(message.id, current);
  const beat = () => {
    message.writtenAt = Date.now();
    onChange();
  };
  const beating = setInterval(beat, HEARTBEAT_MS);
  beat();
  try {
    const json = await bodyFor(line, chat.settings);
    message.json = Boolean(json.response_format);
    const response = await request("v1/chat/completions", { json, signal: controller.signal });
    const take = taker(message);
    const notices = [];
    for await (const chunk of events(response)) {
      if (chunk.stage) current.stage = chunk.stage;
      if (chunk.prompt_progress) current.prompt = chunk.prompt_progress;
      if (chunk.notices) {
        notices.push(...chunk.notices);
        message.leftOut = noticeLines(notices, (field) => fileAt(field, line, chat.settings));
      }
      if (chunk.frame_times) message.clips = clipsSeen(chunk.frame_times, line, chat.settings);
      take(chunk);
      onChange();
    }
  } catch (error) {
    if (controller.signal.aborted) message.finish = "stopped";
    else {
      const file = fileAt(error.field, line, chat.settings);
      message.error = relabelled(error, file?.name ?? labelOf(error.field));
      // The server leaves a file that it cannot read out of later turns.
      if (file && error.status < 500) message.refusedFile = file.id;
    }
  }
  clearInterval(beating);
  message.writtenAt = null;
  answering.delete(chat.id);
  progress.delete(message.id);
  onChange();
}

/** The messages that a request holds, in its order. */
function sentMessages(line, { system }) {
  const said = line.filter(({ role, text }) => role === "user" || text);
  return system?.trim() ? [{ role: "system", text: system }, ...said] : said;
}

/** The file that a field of the request means, such as `messages[2].content[0]`, if it means one. */
function fileAt(field, line, settings) {
  const [, message, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(field) ?? [];
  return sentMessages(line, settings)[message]?.files?.[part];
}

/** Each clip with the times of its frames, which `isNew` unless an earlier answer saw the same ones. */
function clipsSeen(timesByField, line, settings) {
  const earlier = line.slice(0, -1).flatMap(({ clips = [] }) => clips);
  return Object.entries(timesByField).flatMap(([field, times]) => {
    const file = fileAt(field, line, settings);
    // An animated picture has frames too, and no player.
    if (file?.kind !== "video") return [];
    const isNew = !earlier.some((clip) => clip.id === file.id && String(clip.times) === String(times));
    return [{ id: file.id, name: file.name, times, isNew }];
  });
}

async function bodyFor(line, settings) {
  const last = line.at(-1);
  const messages = await Promise.all(sentMessages(line, settings).map((message) => asMessage(message, catalog.find(last.model))));
  return {
    model: last.model,
    messages,
    stream: true,
    return_progress: true,
    stream_options: { include_usage: true },
    ...requestOptions(settings),
    // A schema holds from an answer's start, so it cannot apply to the rest of one.
    ...(last.text && { continue_final_message: true, response_format: undefined }),
  };
}

async function asMessage({ role, text, reasoning, files = [] }, model) {
  // Reasoning goes back too: templates that keep it then find the earlier turns in the cache.
  if (!files.length) return { role, content: text, reasoning_content: reasoning };
  const parts = await Promise.all(files.map((file) => asPart(file, model)));
  return { role, content: text ? [...parts, { type: "text", text }] : parts };
}

function taker(message) {
  let thinkingSince = null;
  return ({ choices: [choice], usage, timings }) => {
    const { content, reasoning_content: thought } = choice?.delta ?? {};
    if (thought) {
      thinkingSince ??= performance.now();
      message.reasoning = (message.reasoning ?? "") + thought;
      message.thoughtSeconds = (performance.now() - thinkingSince) / 1000;
    }
    message.text += content ?? "";
    message.finish ??= choice?.finish_reason;
    if (usage) Object.assign(message, { usage, timings });
  };
}
