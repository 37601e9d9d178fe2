/** @file The dialog that uploads images to the collection. */
import { sendRequest } from "./api.js";
import { openDialog } from "./dialog.js";
import { createButton, createElement, formatCount, isolateText } from "./dom.js";
import { createLabelField } from "./editor.js";

const UPLOAD_TIMEOUT_SECONDS = 300;

/** Opens the dialog. Resolves to the number of images added, once it has closed. */
export async function openUploadDialog() {
  const fileInput = createElement("input", { type: "file", multiple: true, required: true });
  const labelField = createLabelField("");
  const statusLine = createElement("p", { role: "status" });
  const errorList = createElement("ul.alarm");
  const submitButton = createElement("button.primary", {}, "Add");
  let addedCount = 0;
  let pendingUpload;

  /** Uploads `files` one at a time, and stops if the dialog closes. */
  async function uploadFiles(files) {
    submitButton.disabled = true;
    errorList.replaceChildren();
    for (const [index, file] of files.entries()) {
      if (!dialog.open) break;
      statusLine.textContent = `Adding ${index + 1} of ${files.length}…`;
      const body = new FormData();
      body.set("file", file);
      body.set("label", labelField.input.value);
      try {
        await sendRequest("images", {
          method: "POST",
          body,
          timeoutSeconds: UPLOAD_TIMEOUT_SECONDS,
        });
        addedCount++;
      } catch (error) {
        errorList.append(createElement("li", {}, isolateText(file.name), `: ${error.message}`));
      }
    }
    statusLine.textContent = `${formatCount(addedCount, "picture")} added.`;
    fileInput.value = "";
    submitButton.disabled = false;
    fileInput.focus();
  }

  function handleSubmit(event) {
    event.preventDefault();
    pendingUpload = uploadFiles([...fileInput.files]);
  }

  const closeButton = createButton("Close", () => dialog.close());
  const form = createElement(
    "form",
    { onsubmit: handleSubmit },
    createElement("label", {}, "Pictures", fileInput),
    labelField.element,
    statusLine,
    errorList,
    createElement("div.actions", {}, submitButton, closeButton),
  );
  const { dialog, closed } = openDialog("Add pictures", form);
  await closed;
  await pendingUpload;
  return addedCount;
}
