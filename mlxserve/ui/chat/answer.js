// Streams an answer into its message. It goes on while another chat or view is shown.

import { events, request } from "../shared/api.js";
import { asPart } from "./attachments.js";
import { requestOptions } from "./settings.js";
import { shownLine } from "./tree.js";

/** By chat id: the `message` that is being written, and the `controller` that stops it. */
export const answering = new Map();

export function stopAnswer(chat) {
  answering.get(chat.id)?.controller.abort();
}

/** Writes the last message of the shown line, or goes on with it if it has text already. */
export async function answer(chat, onChange) {
  const line = shownLine(chat);
  const message = line.at(-1);
  const controller = new AbortController();
  answering.set(chat.id, { message, controller });
  Object.assign(message, { finish: null, error: null, usage: null, timings: null });
  onChange();
  try {
    const json = await bodyFor(line, chat.settings);
    const response = await request("v1/chat/completions", { json, signal: controller.signal });
    const take = taker(message);
    for await (const chunk of events(response)) {
      take(chunk);
      onChange();
    }
  } catch (error) {
    if (controller.signal.aborted) message.finish = "stopped";
    else message.error = error.message;
  }
  answering.delete(chat.id);
  onChange();
}

async function bodyFor(line, settings) {
  const last = line.at(-1);
  const said = line.filter(({ role, text }) => role === "user" || text);
  const messages = await Promise.all(said.map(asMessage));
  if (settings.system?.trim()) messages.unshift({ role: "system", content: settings.system });
  return {
    model: last.model,
    messages,
    stream: true,
    stream_options: { include_usage: true },
    ...requestOptions(settings),
    ...(last.text && { continue_final_message: true }),
  };
}

async function asMessage({ role, text, reasoning, files = [] }) {
  // Reasoning goes back too: templates that keep it then find the earlier turns in the cache.
  if (!files.length) return { role, content: text, reasoning_content: reasoning };
  const parts = await Promise.all(files.map(asPart));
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
