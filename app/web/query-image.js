/** @file Loads and caches the query image, which is a user's file or a stored image. */
import { fetchJson, sendRequest } from "./api.js";

/**
 * @typedef {object} QueryImage
 * @property {string} name
 * @property {string} previewUrl An object URL to display.
 * @property {Blob} body The request body of a search.
 * @property {number} width The width of `body` in pixels.
 * @property {number} height The height of `body` in pixels.
 */

/** The timeout of a request that uploads a query image. */
export const QUERY_TIMEOUT_SECONDS = 120;
const CACHE_SIZE = 12;
const filesByUploadId = new Map();
/** Promises of a `QueryImage`, by upload id or image id. */
const cache = new Map();

/** Returns whether the file for `uploadId` is in memory. It isn't after a page reload. */
export const hasQueryFile = (uploadId) => filesByUploadId.has(uploadId);

/** Stores `file` in memory, and returns its id for the state's `upload`. */
export function storeQueryFile(file) {
  const uploadId = `${Date.now()} ${Math.random()}`;
  filesByUploadId.set(uploadId, file);
  return uploadId;
}

/** Resolves to the `QueryImage` of the router's state. A failure isn't cached. */
export function loadQueryImage({ upload, similar }) {
  const key = upload ?? similar;
  if (!cache.has(key)) {
    const promise = upload
      ? loadFromFile(filesByUploadId.get(upload))
      : loadFromCollection(similar);
    cache.set(key, promise);
    promise.catch(() => cache.delete(key));
    if (cache.size > CACHE_SIZE) evictQueryImage(cache.keys().next().value);
  }
  return cache.get(key);
}

/** Removes `key` from the cache, and revokes its object URL. */
export function evictQueryImage(key) {
  cache.get(key)?.then(
    ({ previewUrl }) => URL.revokeObjectURL(previewUrl),
    () => {},
  );
  cache.delete(key);
}

/** The service renders the preview, since browsers lack some formats and misorient others. */
async function loadFromFile(file) {
  const options = { method: "POST", body: file, timeoutSeconds: QUERY_TIMEOUT_SECONDS };
  const { blob, headers } = await sendRequest("preview", options);
  const [width, height] = headers.get("Serupa-Size").split("x").map(Number);
  return { name: file.name, previewUrl: URL.createObjectURL(blob), body: file, width, height };
}

async function loadFromCollection(imageId) {
  const { path, preview_url } = await fetchJson(`images/${encodeURIComponent(imageId)}`);
  const { blob } = await sendRequest(preview_url);
  const { width, height } = await createImageBitmap(blob);
  return { name: path, previewUrl: URL.createObjectURL(blob), body: blob, width, height };
}
