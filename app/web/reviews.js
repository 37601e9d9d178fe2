/** @file The `Listing`s (see results.js) of label issues, duplicates and skipped files. */
import { buildUrl, fetchJson } from "./api.js";
import { createCard, createCardButton, createNestedLabel } from "./cards.js";
import { deleteImage, editImage } from "./changes.js";
import { canWrite } from "./collection-info.js";
import { createElement, formatCount, withErrorHandler } from "./dom.js";
import { showToast } from "./toast.js";

const REPORT_TIMEOUT_SECONDS = 600;
const MAX_LABEL_ISSUES = 1000;

const fetchReport = (url, signal) =>
  fetchJson(url, { signal, timeoutSeconds: REPORT_TIMEOUT_SECONDS });

/** Lists the images whose nearest neighbors vote for another label. */
const createLabelIssueListing = ({ label, where, encoder }) => ({
  getHeading: () => "Doubtful labels",
  emptyMessage: "No label is in doubt.",
  getStatus: ({ length }) =>
    length < MAX_LABEL_ISSUES ? `${length} shown` : `The ${length.toLocaleString()} most doubtful`,
  renderItem(image) {
    const suggestedLabel = image.likelier;
    if (image.label === suggestedLabel)
      return createCard(image, createElement("span.faint", {}, "Relabelled"));
    const relabelImage = withErrorHandler(showToast, () =>
      editImage(image, { label: suggestedLabel }),
    );
    return createCard(
      image,
      createElement("span.faint", {}, "Its neighbours say"),
      createNestedLabel(suggestedLabel, "likelier"),
      canWrite() &&
        createCardButton("Relabel", relabelImage, { ariaLabel: `Relabel it ${suggestedLabel}` }),
    );
  },
  async fetchPage(_, signal) {
    const url = buildUrl("doubts", { label, where, encoder, limit: MAX_LABEL_ISSUES });
    return { items: (await fetchReport(url, signal)).doubts };
  },
});

/** Deletes `image`, after a confirmation if it is the last one of its group. */
async function deleteDuplicate(image) {
  const isLastCopy = image.group.every((member) => member === image || member.isDeleted);
  if (!isLastCopy || confirm("This is the last copy. Delete it too?")) await deleteImage(image);
}

/** Lists each group of duplicates as a header item, which has `groupSize`, and then its images. */
const createDuplicateListing = () => ({
  getHeading: () => "Duplicates",
  emptyMessage: "There are no duplicates.",
  getStatus: (items) => formatCount(items.filter((item) => item.groupSize).length, "group"),
  renderItem(item) {
    if (item.groupSize) {
      const detail = item.confirmed
        ? "the largest first"
        : "unconfirmed: an original is out of reach";
      return createElement("li.wide.group", {}, `${item.groupSize} copies, ${detail}`);
    }
    const sizeText = `${item.width} × ${item.height}, ${Math.ceil(item.bytes / 1000).toLocaleString()} kB`;
    const handleDelete = withErrorHandler(showToast, () => deleteDuplicate(item));
    return createCard(
      item,
      createElement("span.faint", { dir: "auto" }, item.path),
      createElement("span.faint", {}, sizeText),
      canWrite() && createCardButton("Delete", handleDelete, { ariaLabel: `Delete ${item.path}` }),
    );
  },
  async fetchPage(_, signal) {
    const { groups } = await fetchReport("duplicates", signal);
    for (const group of groups) for (const image of group) image.group = group;
    return {
      items: groups.flatMap((group) => [
        { groupSize: group.length, confirmed: group[0].confirmed },
        ...group,
      ]),
    };
  },
});

/** Lists the files that could not be indexed, each with the reason. */
const createSkippedFileListing = () => ({
  getHeading: () => "Skipped files",
  emptyMessage: "No file was skipped.",
  renderItem: ({ path, reason }) =>
    createElement(
      "li.wide.row",
      {},
      createElement("strong", { dir: "auto" }, path),
      createElement("span", {}, reason),
    ),
  async fetchPage(loadedItems, signal) {
    const url = buildUrl("skipped", { offset: loadedItems.length });
    const { files, more } = await fetchJson(url, { signal });
    return { items: files, hasMore: more };
  },
});

/** The listing factory for each value of the URL's `tab` parameter. */
export const REVIEW_LISTINGS = new Map([
  ["doubts", createLabelIssueListing],
  ["duplicates", createDuplicateListing],
  ["skipped", createSkippedFileListing],
]);
