// Makes a button with `data-once` act once for a double click, a double tap or a held key.
//
// Such a button removes or covers itself, so the second press would land on whatever takes its place:
// the next row's Delete, or the button of the dialog that it opened.

// Not every browser counts taps in `detail`, so a second one is also known by its time and place.
const REPEAT_MS = 600;
const REPEAT_PX = 30;

let last = null;

function isRepeat(event) {
  if (!last) return false;
  const isSoon = event.timeStamp - last.timeStamp < REPEAT_MS;
  const isFromKeyboard = event.detail === 0;
  if (isFromKeyboard) return isSoon && event.target === last.target;
  const distance = Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY);
  return distance < REPEAT_PX && (isSoon || event.detail > 1);
}

function onClick(event) {
  if (isRepeat(event)) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    last = event.target.closest("[data-once]") ? event : null;
  }
}

function onKeyDown(event) {
  if (event.repeat && event.key === "Enter" && event.target.closest("[data-once]")) event.preventDefault();
}

/** The attribute, for a button that is built in a script. */
export const ONCE = { "data-once": true };

document.addEventListener("click", onClick, { capture: true });
document.addEventListener("keydown", onKeyDown, { capture: true });
// Whoever has typed something in between means the second press.
document.addEventListener("input", () => (last = null), { capture: true });
