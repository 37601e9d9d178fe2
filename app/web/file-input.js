/** @file Receives a query file from the file picker, the camera, a drop or a paste. */
import { getElement } from "./dom.js";
import { showToast } from "./toast.js";

/** Calls `onFile` with each query file, except while a form is open in a dialog. */
export function listenForQueryFiles(onFile) {
  function handleFiles([file]) {
    if (!file || document.querySelector("dialog.small[open], dialog[open] .editor")) return;
    if (file.size) onFile(file);
    else showToast(`${file.name} is empty. Save the picture again.`);
  }

  for (const [buttonId, inputId] of [
    ["choose", "file"],
    ["take", "camera"],
  ]) {
    const input = getElement(inputId);
    getElement(buttonId).onclick = () => input.click();
    input.onchange = () => {
      handleFiles(input.files);
      input.value = ""; // Otherwise selecting the same file again fires no change event.
    };
  }

  addEventListener("paste", (event) => handleFiles(event.clipboardData.files));

  const toggleDropOverlay = (isVisible) => document.body.classList.toggle("dropping", isVisible);
  const hasFiles = (event) =>
    event.dataTransfer.types.includes("Files") && event.target.type !== "file";
  addEventListener("dragover", (event) => {
    if (hasFiles(event)) event.preventDefault();
    toggleDropOverlay(hasFiles(event));
  });
  addEventListener("dragleave", (event) => event.relatedTarget || toggleDropOverlay(false));
  addEventListener("drop", (event) => {
    toggleDropOverlay(false);
    if (!hasFiles(event)) return;
    event.preventDefault();
    const hasDirectory = [...event.dataTransfer.items].some(
      (item) => item.webkitGetAsEntry()?.isDirectory,
    );
    if (hasDirectory) showToast("That is a folder. Drop one picture to search by it.");
    else handleFiles(event.dataTransfer.files);
  });
}
