// Timed segments as text, SubRip and WebVTT.

import { padded } from "../shared/format.js";

// About what fits on a screen at once.
const LONGEST_CUE = 120;

export const asText = (segments) => segments.map(({ text }) => text.trim()).join("\n");

export function asSrt(segments) {
  // An arrow would be read as the next cue's times.
  const cue = (segment, index) => `${index + 1}\n${times(segment, ",")}\n${segment.text.replaceAll("-->", "→")}\n\n`;
  return segments.flatMap(cues).map(cue).join("");
}

export function asVtt(segments) {
  const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const cue = (segment) => `${times(segment, ".")}\n${escaped(segment.text)}\n\n`;
  return `WEBVTT\n\n${segments.flatMap(cues).map(cue).join("")}`;
}

/** Splits a long segment between words into even cues, which share its time by their lengths. */
function cues({ start, end, text }) {
  const whole = text.trim().replace(/\s+/g, " ");
  const target = whole.length / Math.ceil(whole.length / LONGEST_CUE);
  const cuts = [0];
  for (const { index, isWordLike } of new Intl.Segmenter([], { granularity: "word" }).segment(whole)) {
    if (isWordLike && index >= cuts.length * target) cuts.push(index);
  }
  const timeAt = (index) => start + ((end - start) * index) / whole.length;
  return cuts.map((from, number) => {
    const to = cuts[number + 1] ?? whole.length;
    return { start: timeAt(from), end: timeAt(to), text: whole.slice(from, to).trim() };
  });
}

function times({ start, end }, point) {
  const stamp = (seconds) => {
    const ms = Math.round(seconds * 1000);
    const parts = [ms / 3_600_000, (ms / 60_000) % 60, (ms / 1000) % 60];
    return `${parts.map((part) => padded(part)).join(":")}${point}${padded(ms % 1000, 3)}`;
  };
  return `${stamp(start)} --> ${stamp(end)}`;
}
