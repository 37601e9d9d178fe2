/** @file Formats and refreshes image records. */
import { fetchJson } from "./api.js";
import { emit } from "./events.js";

/** Formats a metadata value, which is a string or an array of strings. */
export const formatFieldValue = (value) => [value].flat().join("; ");

/** Returns the last component of a record's path. */
export const getFileName = ({ path }) => path.split("/").at(-1);

/** Refetches `image`, and emits "recordchange" if it was edited or deleted, or has new URLs. */
export async function refreshRecord(image) {
  try {
    const latest = await fetchJson(`images/${image.id}`, { promptForKey: false });
    const hasChanged = (key) => JSON.stringify(latest[key]) !== JSON.stringify(image[key]);
    if (Object.keys(latest).some(hasChanged)) emit("recordchange", image.id, latest);
  } catch (error) {
    if (error.status === 404) emit("recordchange", image.id, { isDeleted: true });
  }
}
