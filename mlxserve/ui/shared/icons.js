// Line icons on a grid of 20.

import { svg } from "./dom.js";

const PATHS = {
  check: "M4 10.5l4 4 8-9",
  clip: "M14 6v7a4 4 0 0 1-8 0V5.5a2.7 2.7 0 0 1 5.4 0V13a1.4 1.4 0 0 1-2.8 0V7",
  close: "M5 5l10 10M15 5L5 15",
  copy: "M7.5 7.5h9v9h-9zM4.5 12.5h-1v-9h9v1",
  dark: "M16.5 12A7 7 0 1 1 8 3.5 6 6 0 0 0 16.5 12z",
  down: "M10 4v12M5 11l5 5 5-5",
  edit: "M3.5 16.5l1-4 9-9 3 3-9 9zM11.5 5.5l3 3",
  file: "M5 2.5h6l4 4v11H5zM11 2.5v4h4",
  gauge: "M4.3 15.5a7.5 7.5 0 1 1 11.4 0M10 11.5L13.5 7",
  key: "M9 10a3.2 3.2 0 1 1 0-.1zM9 10h8.5v3M14 10v2.5",
  left: "M12 5l-5 5 5 5",
  light:
    "M13 10a3 3 0 1 1 0-.1zM10 2v2M10 16v2M2 10h2M16 10h2M4.3 4.3l1.4 1.4" +
    "M14.3 14.3l1.4 1.4M4.3 15.7l1.4-1.4M14.3 5.7l1.4-1.4",
  microphone: "M7.5 5a2.5 2.5 0 0 1 5 0v4.5a2.5 2.5 0 0 1-5 0zM4.5 9.5a5.5 5.5 0 0 0 11 0M10 15v2.5",
  plus: "M10 4v12M4 10h12",
  retry: "M15.5 7.5A6 6 0 1 0 16 11M16 3v4.5h-4.5",
  right: "M8 5l5 5-5 5",
  save: "M10 3v9M6 8.5l4 4 4-4M4 16.5h12",
  sidebar: "M3 4h14v12H3zM8 4v12",
  sliders: "M3 6h8M15 6h2M15 6a2 2 0 1 1 0-.1zM3 14h2M9 14h8M9 14a2 2 0 1 1 0-.1z",
  speaker: "M3 7.5h3l4-3.5v12l-4-3.5H3zM13 7.5a3.5 3.5 0 0 1 0 5M15 5a7 7 0 0 1 0 10",
  stop: "M6 6h8v8H6z",
  system: "M3 4h14v9.5H3zM7 17h6M10 13.5V17",
  trash: "M4 5.5h12M8 5.5V3h4v2.5M5.5 5.5L6 17h8l.5-11.5",
  up: "M10 16V4M5 9l5-5 5 5",
};

export function icon(name) {
  const attributes = { class: "icon", "data-shape": name, viewBox: "0 0 20 20", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: PATHS[name] }));
}

export function fillIcons() {
  for (const node of document.querySelectorAll("[data-icon]")) {
    node.prepend(icon(node.dataset.icon));
    if (node.ariaLabel) node.title = node.ariaLabel;
  }
}
