/** @file The API key, which `sessionStorage` holds until the tab closes. */
import { openDialog } from "./dialog.js";
import { createButton, createElement } from "./dom.js";
import { emit } from "./events.js";

const STORAGE_KEY = "serupa-key";
let pendingPrompt = null;

/** Returns the stored API key, or null. */
export const getApiKey = () => sessionStorage.getItem(STORAGE_KEY);

/** A header value is a byte string, and the service compares it with the key's UTF-8 bytes. */
const toUtf8ByteString = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/** Returns an object with the `Authorization` header, or an empty one if no key is stored. */
export const getAuthorizationHeaders = () =>
  getApiKey() ? { Authorization: `Bearer ${toUtf8ByteString(getApiKey())}` } : {};

/** Deletes the key and reloads the page, so that no protected data remains in it. */
export function signOut() {
  sessionStorage.removeItem(STORAGE_KEY);
  location.replace("./");
}

/**
 * Prompts for a key to replace `rejectedKey`, which may be null, unless another is already stored.
 * Resolves to whether there is a new key. Concurrent calls share one prompt.
 */
export async function requestApiKey(rejectedKey) {
  if (getApiKey() && getApiKey() !== rejectedKey) return true;
  sessionStorage.removeItem(STORAGE_KEY);
  pendingPrompt ??= openKeyDialog(Boolean(rejectedKey)).then((apiKey) => {
    pendingPrompt = null;
    if (apiKey) sessionStorage.setItem(STORAGE_KEY, apiKey);
    emit("keychange", Boolean(apiKey));
    return Boolean(apiKey);
  });
  return pendingPrompt;
}

/** Resolves to the entered key, or to null if the user cancels. */
async function openKeyDialog(wasRejected) {
  const input = createElement("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  const form = createElement(
    "form",
    { method: "dialog" },
    wasRejected && createElement("p.alarm", { role: "alert" }, "That key was refused."),
    createElement("label", {}, "API key", input),
    createElement(
      "div.actions",
      {},
      createElement("button.primary", { value: "submit" }, "Open"),
      createButton("Cancel", () => dialog.close()),
    ),
  );
  const { dialog, closed } = openDialog("Enter the collection's key", form);
  await closed;
  return dialog.returnValue === "submit" ? input.value.trim() : null;
}
