/** @file The listings for browsing, searching and identifying. See `Listing` in results.js. */
import { buildUrl, fetchJson } from "./api.js";
import { formatPixelBox } from "./boxes.js";
import { createCard, createExampleButtons } from "./cards.js";
import { canReadAll } from "./collection-info.js";
import { formatCount } from "./dom.js";
import { createMatchView } from "./match-view.js";
import { QUERY_TIMEOUT_SECONDS, loadQueryImage } from "./query-image.js";
import { hasFilter } from "./router.js";

const PAGE_SIZE = 48;
const MAX_RESULTS = 1000;
const EXPORT_TIMEOUT_SECONDS = 600;

const getFilterParameters = ({ label, where }) => ({ label, where });
const createResultCard = (image) => createCard(image, createExampleButtons(image));

/** Lists the images that match the filters, in the order of their ids. */
export const createBrowseListing = (state) => ({
  getHeading: () => "The collection",
  emptyMessage: hasFilter(state) ? "Nothing found with these filters." : "The collection is empty.",
  renderItem: createResultCard,
  async fetchPage(loadedItems, signal) {
    const url = buildUrl("images", {
      ...getFilterParameters(state),
      name: state.name,
      after: loadedItems.at(-1)?.id,
      limit: PAGE_SIZE,
    });
    const { images, next_url } = await fetchJson(url, { signal });
    return { items: images, hasMore: Boolean(next_url) };
  },
  getCsvRequestBuilder() {
    if (!canReadAll() || state.name) return null;
    const url = buildUrl("export", getFilterParameters(state));
    return () => [url, { timeoutSeconds: EXPORT_TIMEOUT_SECONDS }];
  },
});

/** Resolves to the `box` parameter and the request `options` that upload the query image. */
async function prepareQueryUpload(state) {
  const { body, width, height } = await loadQueryImage(state);
  return {
    box: state.box && formatPixelBox(state.box, width, height),
    options: { method: "POST", body, timeoutSeconds: QUERY_TIMEOUT_SECONDS },
  };
}

/** Lists the nearest images to the query. */
export function createSearchListing(state) {
  const { text, unlike, encoder, group_by, similar, upload } = state;

  /** Resolves to the arguments of `sendRequest` for the first `k` results. */
  async function buildRequest(k, extraOptions) {
    // A stored image is passed by its id, unless it is cropped.
    const needsUpload = upload || (similar && state.box);
    const { box, options } = needsUpload ? await prepareQueryUpload(state) : {};
    const like = needsUpload || !similar ? state.like : [similar, ...state.like];
    const filters = getFilterParameters(state);
    const url = buildUrl("search", { text, like, unlike, encoder, group_by, ...filters, box, k });
    return [url, { ...options, ...extraOptions }];
  }

  return {
    getHeading: () => "Nearest images",
    emptyMessage: "Nothing found with these filters.",
    renderItem: createResultCard,
    async fetchPage(loadedItems, signal) {
      // Always from offset 0, since edits and deletions would shift later pages.
      const k = Math.min(loadedItems.length + PAGE_SIZE, MAX_RESULTS);
      const { results } = await fetchJson(...(await buildRequest(k, { signal })));
      return { items: results, hasMore: results.length === k && k < MAX_RESULTS };
    },
    getCsvRequestBuilder: (items) => () =>
      buildRequest(Math.min(items.length, MAX_RESULTS), { headers: { Accept: "text/csv" } }),
  };
}

/** Lists the images that are verified to show the same object as the query image. */
export function createIdentifyListing(state) {
  const noMatchHeading = hasFilter(state)
    ? "Not among the filtered pictures"
    : "No, it wasn't found";
  const hint = hasFilter(state)
    ? "Remove the filters to look through all."
    : "If it is small in yours, draw a box around it.";
  let queryImage;
  return {
    getHeading(items) {
      if (!items) return "Is it in the collection?";
      return items.length ? "Yes, it is in the collection" : noMatchHeading;
    },
    getStatus: (items) => formatCount(items.length, "verified match", "verified matches"),
    emptyMessage: `No picture is verified to show this very thing. ${hint}`,
    renderItem: (match) => createMatchView(match, queryImage),
    async fetchPage(_, signal) {
      const { box, options } = await prepareQueryUpload(state);
      queryImage = await loadQueryImage(state);
      const url = buildUrl("identify", {
        ...getFilterParameters(state),
        group_by: state.group_by,
        box,
      });
      return { items: (await fetchJson(url, { ...options, signal })).matches };
    },
  };
}
