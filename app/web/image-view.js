/** @file Displays a stored image. A load error refetches the record, as its URL can expire. */
import { positionBox } from "./boxes.js";
import { createElement, setMessage } from "./dom.js";
import { refreshRecord } from "./records.js";

const RETRY_DELAY_MS = 5000;
const THUMBNAIL_MAX_EDGE = 256;

/**
 * Creates an element that shows `image` uncropped, with its best-matching region outlined.
 *
 * @param {object} image The record.
 * @param {"thumbnail_url" | "preview_url"} urlProperty The record's property with the URL to load.
 * @param {...Element} overlays Elements to show on top of the image.
 */
export function createImageView(image, urlProperty, ...overlays) {
  const { width, height, region } = image;
  const imageElement = createElement("img", { alt: "", loading: "lazy", src: image[urlProperty] });
  const messageElement = createElement("span.note", { hidden: true });
  const regionOutline = createElement("span.region", { title: "The closest part" });
  const isSubregion = region && (region.w < width || region.h < height);
  positionBox(
    regionOutline,
    isSubregion && {
      x: region.x / width,
      y: region.y / height,
      w: region.w / width,
      h: region.h / height,
    },
  );
  const frame = createElement("span.picture", {}, imageElement, regionOutline, overlays);
  frame.style.setProperty("--aspect", width / height);

  let failureCount = 0;
  imageElement.onerror = async () => {
    if (failureCount++) {
      setMessage(messageElement, "The picture can't be loaded. Trying again…");
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
    // If the record has changed, a "recordchange" listener replaces this element.
    if (imageElement.isConnected) await refreshRecord(image);
    if (imageElement.isConnected && !image.isDeleted) imageElement.src = image[urlProperty];
  };
  imageElement.onload = () => {
    // The service falls back to the thumbnail if it can't generate the preview.
    const isFallback =
      urlProperty === "preview_url" &&
      Math.max(imageElement.naturalWidth, imageElement.naturalHeight) <= THUMBNAIL_MAX_EDGE &&
      Math.max(width, height) > THUMBNAIL_MAX_EDGE;
    setMessage(
      messageElement,
      isFallback && "The original is out of reach, so this is its thumbnail.",
    );
  };
  return createElement("span.mat", {}, frame, messageElement);
}
