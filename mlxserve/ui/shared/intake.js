// The three ways that a file reaches a view: dropped, pasted or chosen.

export function acceptFiles({ view, button, input }, take) {
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const files = [...input.files];
    // Otherwise choosing the same file again would be no change.
    input.value = "";
    if (files.length) take(files);
  });

  // On the whole document, since a browser leaves the page for a file that is dropped beside it.
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    view.classList.toggle("dropping", !view.hidden);
  });
  document.addEventListener("dragleave", (event) => {
    if (!event.relatedTarget) view.classList.remove("dropping");
  });
  document.addEventListener("drop", (event) => {
    view.classList.remove("dropping");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    if (!view.hidden) take([...event.dataTransfer.files]);
  });

  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with the text.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (view.hidden || !files.length || isText) return;
    event.preventDefault();
    take([...files]);
  });
}
