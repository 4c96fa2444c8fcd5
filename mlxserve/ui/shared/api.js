// Requests to the server. Paths are relative, so the page also works under a proxy's prefix.

import { askForKey, currentKey, keyHeaders } from "./key.js";

/** Resolves to a response that succeeded, or throws the server's own message. */
export async function request(path, { json, form, signal } = {}) {
  const body = json ? JSON.stringify(json, wellFormed) : form;
  for (;;) {
    const offered = currentKey();
    const headers = { ...keyHeaders(), ...(json && { "content-type": "application/json" }) };
    const options = { method: body ? "POST" : "GET", body, headers, signal, cache: "no-store" };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached. Is it running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(await messageOf(response));
    if (offered === currentKey()) await askForKey();
  }
}

export const requestJson = async (path, options) => (await request(path, options)).json();

// Replaces lone surrogates. The server refuses them, which would spoil a conversation for good.
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

async function messageOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server answered ${response.status} ${response.statusText}`;
}

/** The events of a stream, which must end with [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((candidate) => candidate.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
