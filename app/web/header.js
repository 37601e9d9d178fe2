/** @file The header: the image count, indexing progress, and permission-dependent controls. */
import { canReadAll, canWrite, collectionInfo } from "./collection-info.js";
import { formatCount, getElement } from "./dom.js";
import { getApiKey, requestApiKey, signOut } from "./key.js";

/** Renders the header from `collectionInfo` and the stored API key. */
export function renderHeader() {
  const { images: imageCount, indexing, has_key, access } = collectionInfo;
  getElement("image-count").textContent = access === "none" ? "" : formatCount(imageCount, "image");
  getElement("indexing").hidden = !indexing;
  if (indexing) {
    const { done, total } = indexing;
    getElement("indexing-text").textContent =
      `Indexing: ${done.toLocaleString()} of ${total.toLocaleString()}`;
    Object.assign(getElement("indexing-bar"), { max: total, value: done });
  }
  getElement("tabs").hidden = !canReadAll();
  getElement("add").hidden = !canWrite();
  getElement("sign").hidden = !has_key;
  getElement("sign").textContent = getApiKey() ? "Sign out" : "Sign in";
}

getElement("sign").onclick = () => (getApiKey() ? signOut() : requestApiKey(null));
