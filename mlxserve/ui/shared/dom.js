// Building nodes. A string is always text, never markup.

export const byId = (id) => document.getElementById(id);

const present = (value) => value !== null && value !== undefined && value !== false;

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice("on".length), value);
    else if (present(value)) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

/** Replaces the children. Lists are flattened, and null and false are left out. */
export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (present(child)) node.append(child);
  return node;
}

const maker = (namespace) => (tag, attributes = {}, ...children) =>
  build(document.createElementNS(`http://www.w3.org/${namespace}`, tag), attributes, children);

export const html = maker("1999/xhtml");
export const svg = maker("2000/svg");
export const mathml = maker("1998/Math/MathML");

/** Sets a node's text only if it differs, which keeps a selection and keeps screen readers quiet. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Shows the text, or hides the node if there is none. */
export function say(node, text) {
  setText(node, text || "");
  node.hidden = !text;
}

/** Calls `draw` only when the values change, so that buttons keep their focus. */
export function whenChanged(draw) {
  let last;
  return (...values) => {
    const now = JSON.stringify(values);
    if (now !== last) draw(...values);
    last = now;
  };
}

/** Sets a field's value only if it differs, which leaves the caret and a half-typed number alone. */
export function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

/** Handles a button that takes turns with others in one place, where a double click would press two. */
export function onSingleClick(button, act) {
  button.addEventListener("click", (event) => {
    event.preventDefault();
    if (event.detail < 2) act(event);
  });
}

/** Whether a key belongs to an input method, as Enter can. Safari reports that only by its code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Whether a key submits. A touch keyboard has no Shift+Enter, so there Enter breaks the line. */
export function isSubmit(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return false;
  return event.metaKey || event.ctrlKey || !isTouch();
}

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  if (textarea.scrollHeight) textarea.style.height = `${textarea.scrollHeight}px`;
}
