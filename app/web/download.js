/** @file The button that downloads the current listing as CSV. */
import { sendRequest } from "./api.js";
import { createElement, getElement, withErrorHandler } from "./dom.js";
import { showToast } from "./toast.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

/** `buildRequest` resolves to the arguments of `sendRequest`. A falsy one hides the button. */
export function renderDownloadButton(buildRequest) {
  getElement("download").hidden = !buildRequest;
  getElement("download").onclick = withErrorHandler(showToast, async () => {
    const { blob } = await sendRequest(...(await buildRequest()));
    const link = createElement("a", { href: URL.createObjectURL(blob), download: "serupa.csv" });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), OBJECT_URL_LIFETIME_MS);
  });
}
