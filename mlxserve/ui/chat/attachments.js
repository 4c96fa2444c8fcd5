// Files in a message: what kind each is, how it looks, and how it is sent.

import { html } from "../shared/dom.js";
import { plural, size } from "../shared/format.js";
import { icon } from "../shared/icons.js";
import { ONCE } from "../shared/once.js";
import { iconButton } from "../shared/widgets.js";
import { loadBlob, saveBlob } from "./store.js";
import { newId } from "./tree.js";

// As base64, more would pass the longest string that a browser can make.
const MAX_MEDIA_BYTES = 300 * 2 ** 20;
const MAX_TEXT_BYTES = 2 * 2 ** 20;
// Kinds by file name, since browsers know no type for some of these, and call TypeScript a video.
const ENDINGS = {
  image: /\.(png|jpe?g|webp|hei[cf]|avif|gif|bmp|tiff?)$/i,
  video: /\.(mp4|m4v|mov|webm|mkv|avi)$/i,
  audio: /\.(wav|flac|mp3|og[ga]|opus|m4a|aac|aiff?|caf)$/i,
};
const NOUNS = { image: "pictures", video: "clips", audio: "sound" };

/** Stores a file, and gives what a message keeps of it. */
export async function attach(file) {
  const refusal = (why) => new Error(`${file.name} ${why}.`);
  if (!file.size) throw refusal("is empty, or is a folder");
  if (file.size > MAX_MEDIA_BYTES) throw refusal(`is over ${size(MAX_MEDIA_BYTES)}`);
  // A copy, since the file may be moved or changed while the chat goes on.
  const bytes = await file.arrayBuffer().catch(() => {
    throw refusal("cannot be read");
  });
  const kind = kindOf(file, bytes);
  if (!kind) throw refusal("is not a picture, a clip, a sound, a PDF or a text file");
  if (kind === "text" && file.size > MAX_TEXT_BYTES) throw refusal(`is over ${size(MAX_TEXT_BYTES)} of text`);
  const id = newId();
  // Only media keep their type, so that no stored file can be opened as a page.
  const type = kind in ENDINGS && /^(image|video|audio)\/[\w.-]+$/.test(file.type) ? file.type : "text/plain";
  await saveBlob(id, new Blob([bytes], { type }));
  return { id, kind, name: file.name, size: file.size };
}

function kindOf({ name, type }, bytes) {
  if (new TextDecoder().decode(bytes.slice(0, 5)) === "%PDF-" || /\.pdf$/i.test(name)) return "document";
  const kinds = Object.keys(ENDINGS);
  const named = kinds.find((kind) => ENDINGS[kind].test(name));
  return named ?? (isText(bytes) ? "text" : kinds.find((kind) => type.startsWith(`${kind}/`)));
}

function isText(bytes) {
  try {
    const start = bytes.slice(0, MAX_TEXT_BYTES);
    const text = new TextDecoder("utf-8", { fatal: true }).decode(start, { stream: true });
    return !text.includes("\0");
  } catch {
    return false;
  }
}

// Any model takes text, and the server reads a PDF's for it.
const takes = (model, kind) => !model || !(kind in NOUNS) || model.architecture.input_modalities.includes(kind);

/** Why the model cannot take these files, if it cannot. */
export function mismatch(files, model) {
  const file = files.find(({ kind }) => !takes(model, kind));
  return file ? `${model.id} takes no ${NOUNS[file.kind]}. Remove ${file.name}, or choose another model.` : "";
}

/** What the model will miss of these earlier messages, if anything. */
export function leftOut(messages, model) {
  const [file, ...others] = messages.flatMap(({ files = [] }) => files).filter(({ kind }) => !takes(model, kind));
  if (!file) return "";
  const names = others.length ? `${file.name} and ${plural(others.length, "other file")}` : file.name;
  return `${model.id} takes no ${NOUNS[file.kind]}, so it goes on without ${names}. Another model can still be given ${others.length ? "them" : "it"}.`;
}

/** What is wrong with going on from these messages, if the server refused one of their files. */
export function refusedEarlier(messages) {
  const refused = messages.at(-1)?.refusedFile;
  const file = messages.flatMap(({ files = [] }) => files).find(({ id }) => id === refused);
  return file ? `${file.name} was refused, so a new message would go on without it. To replace it, edit the message that holds it.` : "";
}

export async function asPart({ id, kind, name }, model) {
  if (!takes(model, kind)) {
    return { type: "text", text: `[The ${kind} ${JSON.stringify(name)} was attached here, but you cannot take it.]\n\n` };
  }
  const blob = await loadBlob(id);
  if (!blob) throw new Error(`This browser no longer has ${name}. Edit its message to remove it.`);
  if (kind === "text") {
    return { type: "text", text: `<file name=${JSON.stringify(name)}>\n${await blob.text()}\n</file>\n\n` };
  }
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${name} cannot be read.`));
    reader.readAsDataURL(blob);
  });
  return { type: `${kind}_url`, [`${kind}_url`]: { url }, ...(kind === "document" && { document_name: name }) };
}

const addresses = new Map();

export function addressOf(id) {
  if (!addresses.has(id)) addresses.set(id, loadBlob(id).then((blob) => blob && URL.createObjectURL(blob)));
  return addresses.get(id);
}

/** A label, and above it the picture or a player, where the browser can show that format. */
export function preview(file, onRemove) {
  const name = html("span", { class: "name", title: file.name }, file.name);
  const label = html("figcaption", { class: "row" }, icon("file"), name, html("span", { class: "muted" }, size(file.size)));
  if (onRemove) label.append(iconButton("close", `Remove ${file.name}`, onRemove, ONCE));
  const figure = html("figure", { class: "file" }, label);
  // One that can be removed is still a draft, and too small for a player.
  if (!(file.kind in NOUNS) || (onRemove && file.kind === "audio")) return figure;
  const onerror = () => media.remove();
  const media =
    file.kind === "image"
      ? html("img", { alt: file.name, onerror })
      : html(file.kind, { controls: !onRemove, preload: "metadata", "aria-label": file.name, onerror });
  addressOf(file.id).then((address) => {
    if (!address) return;
    media.src = address;
    figure.prepend(media);
  });
  return figure;
}
