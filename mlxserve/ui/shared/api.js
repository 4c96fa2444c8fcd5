// Requests to the server. Paths are relative, so the page also works under a proxy's prefix.

import { askForKey, credentials, keyHeaders } from "./key.js";

/** Resolves to a response that succeeded, or throws the server's own message with its `status`, `field` and `wording`. */
export async function request(path, { json, form, signal } = {}) {
  const body = json ? JSON.stringify(json, wellFormed) : form;
  for (;;) {
    const offered = credentials();
    const headers = { ...keyHeaders(), ...(json && { "content-type": "application/json" }) };
    const options = { method: body ? "POST" : "GET", body, headers, signal, cache: "no-store" };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached. Is it running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await refusalIn(response);
    if (offered === credentials()) await askForKey();
  }
}

export const requestJson = async (path, options) => (await request(path, options)).json();

// Replaces lone surrogates. The server refuses them, which would spoil a conversation for good.
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

const asError = ({ message, param, wording }, status) => Object.assign(new Error(message), { field: param, wording, status });

async function refusalIn(response) {
  const body = await response.json().catch(() => null);
  const unexplained = { message: `The server answered ${response.status} ${response.statusText}` };
  return asError(body?.error?.message ? body.error : unexplained, response.status);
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
      // The status that it would have had, if the stream had not begun.
      if (event.error) throw asError(event.error, event.error.type === "server_error" ? 500 : 400);
      yield event;
    }
  }
}
