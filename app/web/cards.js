/** @file The cards that represent images in the grid. */
import { undeleteImage } from "./changes.js";
import { canWrite } from "./collection-info.js";
import { createButton, createElement, isolateText, withErrorHandler } from "./dom.js";
import { createImageView } from "./image-view.js";
import { formatFieldValue, getFileName } from "./records.js";
import { excludeValue, getState, navigate } from "./router.js";
import { showToast } from "./toast.js";

/**
 * Creates a button for the grid. It ignores the second click of a double click, which may have been
 * aimed at the element that this button replaced.
 */
export const createCardButton = (content, onClick, properties) =>
  createButton(content, (event) => event.detail > 1 || onClick(), properties);

/** Creates a button that opens `image` in the viewer. */
export const createViewerButton = (image, ...content) =>
  createCardButton(content, () => navigate({ view: image.id }), {
    className: "open",
    title: image.path,
  });

/** Renders a slash-separated label, truncated at its start. Its last part gets `className`. */
export function createNestedLabel(label, className) {
  const leafStart = label.lastIndexOf("/") + 1;
  return createElement(
    "span.nested",
    { title: label, dir: "auto" },
    createElement("span.parents", {}, createElement("span", {}, label.slice(0, leafStart))),
    createElement(`span.${className}`, {}, label.slice(leafStart)),
  );
}

/** Creates the card of `image`, with the `footer` elements below its description. */
export function createCard(image, ...footer) {
  const metadataNodes = Object.entries(image.metadata).flatMap(([name, value]) => [
    " · ",
    isolateText(name),
    ": ",
    isolateText(formatFieldValue(value)),
  ]);
  const thumbnail = createImageView(image, "thumbnail_url");
  if ("distance" in image)
    thumbnail.append(
      createElement("span.distance", { title: "Distance" }, image.distance.toFixed(4)),
    );
  const viewerButton = createViewerButton(
    image,
    thumbnail,
    createElement("span.line", {}, createNestedLabel(image.label ?? "", "label")),
    createElement("span.path", { dir: "auto" }, getFileName(image)),
    createElement("span.metadata", {}, metadataNodes.slice(1)),
  );
  return createElement("li.card", {}, viewerButton, createElement("div.below", {}, footer));
}

/** Creates the placeholder of a deleted image, which prevents a layout shift under the pointer. */
export function createDeletedCard(image) {
  const restoreImage = withErrorHandler(showToast, () => undeleteImage(image).then(showToast));
  const canRestore = canWrite() && !image.uploaded;
  return createElement(
    "li.deleted",
    {},
    createElement("span", {}, isolateText(image.path), " is deleted."),
    canRestore &&
      createCardButton("Bring back", restoreImage, { ariaLabel: `Bring back ${image.path}` }),
  );
}

/** Creates the two buttons that add `image` to the query, as a positive or a negative example. */
export function createExampleButtons(image) {
  const id = String(image.id);

  function createExampleButton(text, parameter, oppositeParameter) {
    const addExample = () =>
      navigate({
        [parameter]: [...excludeValue(getState()[parameter], id), id],
        [oppositeParameter]: excludeValue(getState()[oppositeParameter], id),
        name: null,
      });
    return createCardButton(text, addExample, {
      title: `${text} like this`,
      ariaLabel: `${text} like this: ${getFileName(image)}`,
    });
  }

  return [
    createExampleButton("More", "like", "unlike"),
    createExampleButton("Less", "unlike", "like"),
  ];
}
