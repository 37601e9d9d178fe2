/** @file The modal viewer, which shows one image of the grid with its full record. */
import { deleteImage, revertEdits } from "./changes.js";
import { canWrite } from "./collection-info.js";
import { createElement, getElement, isolateText, setMessage, withErrorHandler } from "./dom.js";
import { createEditor } from "./editor.js";
import { subscribe } from "./events.js";
import { createImageView } from "./image-view.js";
import { formatFieldValue, getFileName, refreshRecord } from "./records.js";
import * as results from "./results.js";
import { getState, navigate } from "./router.js";
import { findSimilar } from "./searchbar.js";
import { moveToastInto } from "./toast.js";

const viewer = getElement("viewer");
let currentImage = null;
let editor = null;
let isClosing = false;

const showError = (message) => setMessage(getElement("viewer-problem"), message);

/** Returns the images that Previous and Next reach, and the current one even if it is deleted. */
const getViewableImages = () =>
  results.getImages().filter((image) => image === currentImage || !image.isDeleted);

/** Returns true if the editor has no unsaved changes, or the user agrees to discard them. */
const confirmDiscardChanges = () =>
  !editor?.isDirty() || confirm("Leave without saving your changes?");

/** Opens the viewer on the image whose id is the state's `view`, or closes it if that is null. */
export function renderViewer({ view: imageId }) {
  isClosing = false;
  const requestedImage = getViewableImages().find(({ id }) => id === imageId) ?? null;
  if (imageId && !requestedImage && !currentImage) return navigate({}, { replace: true });
  if (requestedImage === currentImage) return;
  if (!confirmDiscardChanges()) {
    if (!viewer.open) viewer.showModal();
    return navigate({ view: currentImage.id });
  }
  const previousImage = currentImage;
  currentImage = requestedImage;
  editor = null;
  moveToastInto(currentImage ? viewer : document.querySelector("main"));
  if (currentImage) return openViewer();
  viewer.close();
  results.focusImage(previousImage);
}

function openViewer() {
  renderPreview();
  renderRecord();
  if (!viewer.open) viewer.showModal();
  refreshRecord(currentImage);
}

function renderPreview() {
  const imageView = createImageView(currentImage, "preview_url");
  // The browser has cached the thumbnail, so it is the placeholder until the preview loads.
  imageView.firstChild.style.backgroundImage = `url(${JSON.stringify(currentImage.thumbnail_url)})`;
  getElement("stage").replaceChildren(imageView);
}

/** Renders the position, the record and the action buttons. Discards an open editor. */
function renderRecord() {
  const image = currentImage;
  const images = getViewableImages();
  const index = images.indexOf(image);
  const hasNextPage = results.hasNextPage();
  getElement("position").textContent = `${index + 1} of ${images.length}${hasNextPage ? "+" : ""}`;
  getElement("previous").ariaDisabled = index === 0;
  getElement("next").ariaDisabled = index === images.length - 1 && !hasNextPage;
  getElement("viewer-path").textContent = getFileName(image);
  const rows = [
    ["Distance", image.distance?.toFixed(4)],
    ["Label", image.label, "label"],
    ["Path", image.path],
    ["Size", `${image.width} × ${image.height}`],
    ["Key", image.key],
    ["Source", image.source],
    ...Object.entries(image.metadata).map(([name, value]) => [name, formatFieldValue(value), name]),
  ];
  const createCells = ([caption, value, fieldName]) => [
    createElement("dt", {}, isolateText(caption), image.edited.includes(fieldName) && " (edited)"),
    createElement("dd", { dir: "auto" }, value),
  ];
  getElement("record").replaceChildren(...rows.filter(([, value]) => value).flatMap(createCells));
  editor = null;
  getElement("editing").replaceChildren();
  getElement("record").hidden = false;
  getElement("viewer-actions").hidden = Boolean(image.isDeleted);
  showError(image.isDeleted && "This image has been deleted.");
  Object.assign(getElement("original"), { hidden: !image.file_url, href: image.file_url ?? "" });
  getElement("edit").hidden = getElement("delete").hidden = !canWrite();
  getElement("revert").hidden = !(canWrite() && image.edited.length);
}

/** Navigates to the previous (`offset` -1) or next (1) image, loading a page if necessary. */
async function showAdjacentImage(offset) {
  const startImage = currentImage;
  if (offset > 0 && getViewableImages().at(-1) === startImage && results.hasNextPage())
    await results.loadNextPage();
  if (startImage !== currentImage || isClosing) return;
  const images = getViewableImages();
  const adjacentImage = images[images.indexOf(startImage) + offset];
  if (adjacentImage) navigate({ view: adjacentImage.id });
  else showError(offset > 0 && getElement("error-text").textContent);
}

/** Goes back one history entry. `isClosing` prevents a second step before "popstate" fires. */
function closeViewer() {
  if (!isClosing && getState().view) history.back();
  isClosing = true;
}

function closeEditor() {
  if (!currentImage) return;
  renderRecord();
  getElement("edit").focus();
}

subscribe("recordchange", (id, changes) => {
  if (id !== currentImage?.id) return;
  const renderedUrl = getElement("stage").querySelector("img").getAttribute("src");
  if (changes.preview_url && changes.preview_url !== renderedUrl) renderPreview();
  if (!editor) renderRecord();
});
getElement("edit").onclick = () => {
  editor = createEditor(currentImage, closeEditor);
  getElement("record").hidden = getElement("viewer-actions").hidden = true;
  getElement("editing").replaceChildren(editor.form);
  editor.form.querySelector("input").focus();
};
getElement("revert").onclick = withErrorHandler(showError, () =>
  revertEdits(currentImage).then(closeEditor),
);
getElement("delete").onclick = withErrorHandler(showError, async () => {
  if (await deleteImage(currentImage)) closeViewer();
});
getElement("find-similar").onclick = () => findSimilar(currentImage);
getElement("previous").onclick = () => showAdjacentImage(-1);
getElement("next").onclick = () => showAdjacentImage(1);
getElement("viewer-close").onclick = closeViewer;
viewer.addEventListener("click", (event) => {
  if (event.target === viewer && event.detail < 2 && !editor) closeViewer();
});
viewer.addEventListener("keydown", (event) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (offset && !editor && !event.altKey) showAdjacentImage(offset);
});
viewer.addEventListener("cancel", (event) => {
  event.preventDefault();
  if (!editor) closeViewer();
  else if (confirmDiscardChanges()) closeEditor();
});
// A browser may close the dialog despite `preventDefault`, for example on a second Escape.
viewer.addEventListener("close", () => currentImage && !viewer.open && closeViewer());
