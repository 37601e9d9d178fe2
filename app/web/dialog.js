/** @file A small modal dialog, which is removed from the document when it closes. */
import { createElement } from "./dom.js";

/** Shows `form` in a dialog. Returns the `dialog`, and the promise `closed`. */
export function openDialog(title, form) {
  form.prepend(createElement("h2", {}, title));
  const dialog = createElement("dialog.small", { ariaLabel: title }, form);
  document.body.append(dialog);
  dialog.showModal();
  const closed = new Promise((resolve) => (dialog.onclose = resolve)).then(() => dialog.remove());
  return { dialog, closed };
}
