/** @file Toast notifications, with an optional Undo button. */
import { createButton, createElement, getElement } from "./dom.js";

const AUTO_DISMISS_MS = 8000;
const container = getElement("toast");
let dismissTimer;

/**
 * Replaces the current toast with `message`. With `undo`, an async function that resolves to the
 * next message, the toast has an Undo button and isn't dismissed automatically.
 */
export function showToast(message, undo) {
  const handleUndo = () =>
    undo().then(showToast, (error) => showToast(error.message, error.isPermanent ? null : undo));
  clearTimeout(dismissTimer);
  dismissToast();
  container.replaceChildren(
    createElement(
      "div",
      {},
      createElement("span", {}, message),
      undo ? createButton("Undo", handleUndo) : null,
      createButton("×", dismissToast, { ariaLabel: "Dismiss" }),
    ),
  );
  if (!undo) dismissTimer = setTimeout(dismissToast, AUTO_DISMISS_MS);
}

function dismissToast() {
  const focusTarget =
    container.closest("dialog")?.querySelector("[autofocus]") ?? getElement("heading");
  if (container.contains(document.activeElement)) focusTarget.focus({ preventScroll: true });
  container.replaceChildren();
}

/** Moves the toast into `parent`. Outside an open modal dialog, its buttons would be inert. */
export const moveToastInto = (parent) => parent.append(container);
