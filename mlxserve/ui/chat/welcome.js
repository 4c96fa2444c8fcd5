// What an empty chat shows.

import { catalog } from "../shared/catalog.js";
import { byId, fill, html } from "../shared/dom.js";

const NOUNS = { image: "pictures", video: "clips", audio: "sound" };
const anyOf = new Intl.ListFormat("en-GB", { type: "disjunction" });
let drawnFor;

export function drawWelcome(chat, model) {
  const node = byId("welcome");
  node.hidden = chat.messages.length > 0 || !catalog.models;
  const inputs = model?.architecture.input_modalities;
  if (drawnFor === String(inputs)) return;
  drawnFor = String(inputs);
  if (!model) {
    fill(
      node,
      html("img", { src: "ui/icon.svg", alt: "", width: 44, height: 44 }),
      html("h1", {}, "This server has no chat model"),
      html("p", {}, "Download one, and it runs on this computer."),
      html("button", { class: "primary", onclick: () => (location.hash = "models/get") }, "Get a model"),
    );
    return;
  }
  const nouns = Object.keys(NOUNS).filter((kind) => inputs.includes(kind)).map((kind) => NOUNS[kind]);
  nouns.push("PDFs", "text files");
  fill(
    node,
    html("img", { src: "ui/icon.svg", alt: "", width: 44, height: 44 }),
    html("h1", {}, "What would you like to ask?"),
    html("p", {}, `Type a message, or drop or paste ${anyOf.format(nouns)}.`),
  );
}
