/** @file The form that edits an image's label and fields. */
import { editImage } from "./changes.js";
import { collectionInfo } from "./collection-info.js";
import { createButton, createElement, isolateText, setMessage } from "./dom.js";
import { formatFieldValue } from "./records.js";

const MAX_SUGGESTIONS = 20;

/** Creates a label input that suggests existing labels. Returns the `input` and its `element`. */
export function createLabelField(value) {
  const datalist = createElement("datalist", { id: `labels-${Math.random()}` });
  const input = createElement("input", { value, dir: "auto" });
  input.setAttribute("list", datalist.id);
  input.oninput = input.onfocus = () => {
    const suggestions = Object.keys(collectionInfo.labels)
      .filter((label) => label.toLowerCase().includes(input.value.toLowerCase()))
      .slice(0, MAX_SUGGESTIONS);
    datalist.replaceChildren(...suggestions.map((label) => new Option(label)));
  };
  return { input, element: createElement("label", {}, "Label", input, datalist) };
}

/** Creates the input of one field. Its `getChanges()` returns zero or one `[name, value]` pairs. */
function createFieldRow(name, storedValue) {
  const isList =
    Array.isArray(storedValue) ||
    (storedValue === undefined &&
      collectionInfo.fields.some((field) => field.name === name && field.has_lists));
  const value = formatFieldValue(storedValue ?? "");
  const input = createElement("textarea", { value, rows: 1, dir: "auto" });
  const initialText = input.value;

  function parseInput() {
    const text = input.value.trim();
    if (!text) return null;
    if (!isList) return text;
    return text
      .split(";")
      .map((item) => item.trim())
      .filter(Boolean);
  }

  // Only a modified value becomes an edit, since an edit overrides later metadata files.
  const getChanges = () => (input.value === initialText ? [] : [[name, parseInput()]]);
  const caption = createElement("span", {}, isolateText(name), isList && " (parted by ;)");
  return { name, getChanges, element: createElement("label", {}, caption, input) };
}

/** Returns the editor's `form` and `isDirty()`. Calls `onClose` after a save or a cancel. */
export function createEditor(image, onClose) {
  const storedNames = new Set(Object.keys(image.metadata).map((name) => name.toLowerCase()));
  const missingNames = collectionInfo.fields
    .map(({ name }) => name)
    .filter((name) => !storedNames.has(name.toLowerCase()));
  const rows = [
    ...Object.entries(image.metadata).map(([name, value]) => createFieldRow(name, value)),
    ...missingNames.map((name) => createFieldRow(name)),
  ].filter((row) => row.name.toLowerCase() !== "label");
  const { input: labelInput, element: labelElement } = createLabelField(image.label ?? "");
  const initialLabel = labelInput.value;
  const newNameInput = createElement("input", { dir: "auto" });
  const newValueInput = createElement("input", { dir: "auto" });
  const errorElement = createElement("p.alarm", { role: "alert", hidden: true });
  const showError = (message) => setMessage(errorElement, message);

  function getChanges() {
    const changes = rows.flatMap((row) => row.getChanges());
    if (labelInput.value !== initialLabel) changes.push(["label", labelInput.value.trim() || null]);
    const newValue = newValueInput.value.trim();
    if (newValue) changes.push([newNameInput.value.trim(), newValue]);
    return changes;
  }

  async function handleSubmit(event) {
    event.preventDefault();
    const newName = newNameInput.value.trim().toLowerCase();
    if (newValueInput.value.trim() && !newName) return showError("Give the new field a name.");
    if (newName === "label" || storedNames.has(newName))
      return showError("It has that field already. Change it above.");
    const changes = getChanges();
    if (!changes.length) return onClose();
    await editImage(image, Object.fromEntries(changes)).then(onClose, (error) =>
      showError(error.message),
    );
  }

  const actions = createElement(
    "div.actions",
    {},
    createElement("button.primary", {}, "Save"),
    createButton("Cancel", onClose),
  );
  const form = createElement(
    "form.editor",
    { onsubmit: handleSubmit },
    labelElement,
    rows.map(({ element }) => element),
    createElement(
      "div.range",
      {},
      createElement("label", {}, "New field", newNameInput),
      createElement("label", {}, "Its value", newValueInput),
    ),
    createElement("div.saving", {}, errorElement, actions),
  );
  return { form, isDirty: () => getChanges().length > 0 };
}
