// Light, dark, or whichever the system is.

import { byId } from "./dom.js";
import { icon } from "./icons.js";
import { lasting } from "./memory.js";

const THEMES = ["system", "light", "dark"];

export function startTheme() {
  const button = byId("theme");
  let index = Math.max(0, THEMES.indexOf(lasting.get("theme")));
  const apply = () => {
    document.documentElement.dataset.theme = THEMES[index];
    button.title = button.ariaLabel = `Theme: ${THEMES[index]}`;
    button.replaceChildren(icon(THEMES[index]));
  };
  button.addEventListener("click", () => {
    index = (index + 1) % THEMES.length;
    lasting.set("theme", THEMES[index]);
    apply();
  });
  apply();
}
