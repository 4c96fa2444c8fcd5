// What an empty chat shows.

import { whyLocked } from "../shared/access.js";
import { catalog } from "../shared/catalog.js";
import { byId, fill, html } from "../shared/dom.js";
import { withCode } from "../shared/words.js";

const NOUNS = { image: "pictures", video: "clips", audio: "sound" };
const anyOf = new Intl.ListFormat("en-GB", { type: "disjunction" });
let drawnFor;

export function drawWelcome(chat, model) {
  const node = byId("welcome");
  node.hidden = chat.messages.length > 0 || !catalog.models;
  const inputs = model?.architecture.input_modalities;
  const facts = JSON.stringify([inputs, catalog.access]);
  if (node.hidden || drawnFor === facts) return;
  drawnFor = facts;
  if (!model) {
    fill(
      node,
      html("img", { src: "ui/icon.svg", alt: "", width: 44, height: 44 }),
      html("h1", {}, "This server has no chat model"),
      howToGetOne(),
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

function howToGetOne() {
  if (!catalog.access.manages_models) return html("p", {}, withCode(whyLocked(catalog.access)));
  return [
    html("p", {}, "Download one, and it runs on this computer."),
    html("button", { class: "primary", onclick: () => (location.hash = "models/get") }, "Get a model"),
  ];
}
