/** @file The response of `GET /collection`, polled while the page is visible. */
import { fetchJson } from "./api.js";
import { emit } from "./events.js";
import { getApiKey } from "./key.js";

const POLL_INTERVAL_MS = 3000;
const EMPTY_INFO = {
  images: 0,
  labels: {},
  fields: [],
  encoders: [],
  access: "none",
  has_key: true,
};

/** The latest response; `EMPTY_INFO` before the first one, and after a 401. */
export let collectionInfo = EMPTY_INFO;

/** Returns whether the user may add, edit and delete images. */
export const canWrite = () => collectionInfo.access === "change";

/** Returns whether the user may read everything, including reports and originals. */
export const canReadAll = () => canWrite() || collectionInfo.access === "read";

/**
 * Updates `collectionInfo`, and emits "collectionchange" if it differs. Errors aren't shown here,
 * since the listing's request fails in the same way and shows them.
 */
export async function refreshCollectionInfo() {
  const apiKey = getApiKey();
  const getFallback = (error) => (error.status === 401 ? EMPTY_INFO : collectionInfo);
  const info = await fetchJson("collection", { promptForKey: false }).catch(getFallback);
  if (apiKey !== getApiKey() || JSON.stringify(info) === JSON.stringify(collectionInfo)) return;
  const previousInfo = collectionInfo;
  collectionInfo = info;
  emit("collectionchange", previousInfo);
}

/** Refreshes `collectionInfo` now and then every `POLL_INTERVAL_MS`, except in a hidden tab. */
export async function pollCollectionInfo() {
  if (!document.hidden) await refreshCollectionInfo();
  setTimeout(pollCollectionInfo, POLL_INTERVAL_MS);
}
