/** @file Edits, reverts, deletes and restores one image. Each has an undo or a confirmation. */
import { buildUrl, fetchJson, sendRequest } from "./api.js";
import { refreshCollectionInfo } from "./collection-info.js";
import { emit } from "./events.js";
import { getFileName } from "./records.js";
import { showToast } from "./toast.js";

function emitRecordChange(id, changes) {
  emit("recordchange", id, changes);
  refreshCollectionInfo();
}

/** Sets the label and the fields, by name. A null value removes one. */
async function patchImage(id, { label, ...metadata }) {
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify({ label, metadata });
  emitRecordChange(id, await fetchJson(`images/${id}`, { method: "PATCH", headers, body }));
}

async function deleteEdits(id, fieldNames) {
  const url = buildUrl(`images/${id}/edits`, { field: fieldNames });
  emitRecordChange(id, await fetchJson(url, { method: "DELETE" }));
}

/**
 * Returns a function that restores the current values of `fieldNames`. A value that is an edit now
 * is restored as an edit; any other is restored by deleting the later edit.
 */
function createUndo({ id, label, metadata, edited }, fieldNames) {
  const editedNames = fieldNames.filter((name) => edited.includes(name));
  const uneditedNames = fieldNames.filter((name) => !edited.includes(name));
  const values = { ...metadata, label };
  return async () => {
    if (uneditedNames.length) await deleteEdits(id, uneditedNames);
    if (editedNames.length)
      await patchImage(
        id,
        Object.fromEntries(editedNames.map((name) => [name, values[name] ?? null])),
      );
    return "It is as it was.";
  };
}

/** Saves `values`, which maps "label" and field names to new values, and offers an undo. */
export async function editImage(image, values) {
  const undo = createUndo(image, Object.keys(values));
  await patchImage(image.id, values);
  showToast(`${getFileName(image)} is changed.`, undo);
}

/** Discards every edit of `image`, and offers an undo. */
export async function revertEdits(image) {
  const undo = createUndo(image, image.edited);
  await deleteEdits(image.id, image.edited);
  showToast("The edits are taken back.", undo);
}

/** Deletes `image`. Resolves to false if the user cancels the confirmation that an upload needs. */
export async function deleteImage(image) {
  const warning = `Delete ${image.path} for good? It was uploaded, so there is no file to bring it back from.`;
  if (image.uploaded && !confirm(warning)) return false;
  await sendRequest(`images/${image.id}`, { method: "DELETE" });
  emitRecordChange(image.id, { isDeleted: true });
  if (image.uploaded) showToast(`${image.path} is deleted.`);
  else
    showToast(`${image.path} is out of the collection. Its file is untouched.`, () =>
      undeleteImage(image),
    );
  return true;
}

/** Restores a deleted image. Resolves to the message to show. */
export async function undeleteImage(image) {
  const { status } = await sendRequest(`images/${image.id}/undelete`, { method: "POST" });
  if (status === 202) return "It will be back after the next indexing.";
  emitRecordChange(image.id, { isDeleted: false });
  return `${image.path} is back.`;
}
