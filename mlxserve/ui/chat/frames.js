// The frames of a clip that the model saw, and a player that starts at any of them or at a time in the answer.

import { fill, html, whenChanged } from "../shared/dom.js";
import { clock, plural } from "../shared/format.js";
import { addressOf } from "./attachments.js";

const THUMBNAIL_HEIGHT = 144;
// A seek to a frame's exact start may be rounded to the frame before.
const INTO_FRAME_SECONDS = 0.004;
// 1:02:03, 10:05, 12.5 s or 12 seconds, but no time of day.
const TIME = /(?<![\w:.])((?:\d{1,2}:)?\d{1,3}:[0-5]\d(?:\.\d+)?(?![\w:]|\s?[ap]\.?m\b)|\d+(?:\.\d+)? (?:s|seconds)\b)/i;
const UNLINKED_TAGS = ["a", "code", "pre", "math"];

/** Gives the node for one answer's frames, an `update` that takes the message's `clips`, and `play`. */
export function framesView() {
  const strips = html("div");
  const player = html("video", { controls: true, playsinline: true, hidden: true });
  const problem = html("p", { class: "note", role: "status", hidden: true }, "This browser cannot play the clip's format.");
  const node = html("div", { class: "frames" }, strips, player, problem);
  player.addEventListener("error", () => {
    player.hidden = true;
    problem.hidden = false;
  });

  async function play(clip, seconds) {
    const address = await addressOf(clip.id);
    if (!address || (player.src === address && player.error)) return;
    if (player.src !== address) player.src = address;
    player.ariaLabel = `Player for ${clip.name}`;
    player.hidden = false;
    problem.hidden = true;
    player.currentTime = seconds + INTO_FRAME_SECONDS;
    // It may be refused, and then has its own button.
    await player.play().catch(() => {});
    player.scrollIntoView({ block: "nearest" });
  }

  const update = whenChanged((clips) => fill(strips, clips.filter(({ isNew }) => isNew).map((clip) => strip(clip, play))));
  return { node, update, play };
}

function strip(clip, play) {
  const canvases = clip.times.map(() => html("canvas", { width: 0, height: 0 }));
  const buttons = clip.times.map((time, index) =>
    html("button", { "aria-label": `Play from ${clock(time)}`, onclick: () => play(clip, time) }, canvases[index], clock(time)),
  );
  const caption = `The model saw ${plural(clip.times.length, "frame")} of ${clip.name}`;
  const node = html("figure", {}, html("figcaption", { class: "muted" }, caption), html("div", { class: "strip" }, buttons));
  // A long chat may have many clips, and each takes a decoder.
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some(({ isIntersecting }) => isIntersecting)) return;
    observer.disconnect();
    drawFrames(clip, canvases);
  });
  observer.observe(node);
  return node;
}

/** Draws the frames from the browser's own copy of the clip. If it cannot decode that, only their times show. */
async function drawFrames({ id, times }, canvases) {
  const address = await addressOf(id);
  if (!address) return;
  const video = html("video", { preload: "auto", playsinline: true });
  const succeeds = (event) =>
    new Promise((resolve) => {
      video[`on${event}`] = () => resolve(true);
      video.onerror = () => resolve(false);
    });
  video.muted = true;
  video.src = address;
  if ((await succeeds("loadeddata")) && video.videoWidth) {
    for (const [index, canvas] of canvases.entries()) {
      video.currentTime = times[index] + INTO_FRAME_SECONDS;
      if (!canvas.isConnected || !(await succeeds("seeked"))) break;
      canvas.height = THUMBNAIL_HEIGHT;
      canvas.width = Math.round((THUMBNAIL_HEIGHT * video.videoWidth) / video.videoHeight);
      canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
    }
  }
  video.removeAttribute("src");
  video.load();
}

const linked = new WeakMap();

/** A Markdown tree in which each time is a button, with its seconds in `data-seconds`. */
export function withTimeButtons(tree) {
  if (typeof tree === "string" || UNLINKED_TAGS.includes(tree[0])) return tree;
  // The same tree gives the same result, so that it is not drawn again.
  if (!linked.has(tree)) {
    const [tag, attributes, ...children] = tree;
    const pieces = children.flatMap((child) => (typeof child === "string" ? splitAtTimes(child) : [withTimeButtons(child)]));
    linked.set(tree, [tag, attributes, ...pieces]);
  }
  return linked.get(tree);
}

function splitAtTimes(text) {
  return text.split(TIME).map((piece, index) => {
    if (index % 2 === 0) return piece;
    const seconds = piece.split(":").reduce((total, field) => total * 60 + parseFloat(field), 0);
    return ["button", { class: "moment", title: "Play from here", "data-seconds": seconds }, piece];
  });
}
