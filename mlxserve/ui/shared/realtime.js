// A socket to /v1/realtime, and the base64 in which it carries sound.

import { keyProtocols } from "./key.js";

export const TRANSCRIPTION = "conversation.item.input_audio_transcription";

export function openRealtime(query) {
  const address = new URL(`v1/realtime?${new URLSearchParams(query)}`, document.baseURI);
  address.protocol = address.protocol.replace("http", "ws");
  return new WebSocket(address, keyProtocols());
}

export function toBase64(samples) {
  return btoa(Array.from(new Uint8Array(samples.buffer), (byte) => String.fromCharCode(byte)).join(""));
}

export function fromBase64(text) {
  return new Int16Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
}
