/** @file The entry point of the search page. Renders each component from the router's state. */
import { collectionInfo, pollCollectionInfo, refreshCollectionInfo } from "./collection-info.js";
import { formatCount, getElement } from "./dom.js";
import { subscribe } from "./events.js";
import { renderFilters } from "./filters.js";
import { renderHeader } from "./header.js";
import { hasQueryFile } from "./query-image.js";
import * as results from "./results.js";
import { REVIEW_LISTINGS } from "./reviews.js";
import {
  NO_FILTER,
  NO_QUERY,
  NO_QUERY_IMAGE,
  getState,
  hasQuery,
  hasQueryImage,
  navigate,
} from "./router.js";
import { renderQuery } from "./searchbar.js";
import { createBrowseListing, createIdentifyListing, createSearchListing } from "./searches.js";
import { showToast } from "./toast.js";
import { openUploadDialog } from "./upload-dialog.js";
import { renderViewer } from "./viewer.js";

/** Returns the function that creates the listing for `state`. */
function selectListingFactory(state) {
  if (REVIEW_LISTINGS.has(state.tab)) return REVIEW_LISTINGS.get(state.tab);
  if (state.identify && hasQueryImage(state)) return createIdentifyListing;
  return hasQuery(state) ? createSearchListing : createBrowseListing;
}

async function renderPage(state, isPopState) {
  // A query file is only in memory, so a history entry can outlive it across a reload.
  if (state.upload && !hasQueryFile(state.upload)) {
    showToast("Your picture isn't kept when the page is loaded again. Choose it once more.");
    return navigate(NO_QUERY_IMAGE, { replace: true });
  }
  for (const tab of getElement("tabs").children)
    tab.ariaCurrent = tab.dataset.tab === (state.tab ?? "") ? "page" : null;
  renderQuery(state);
  renderFilters(state);
  const pendingListing = results.renderListing(
    JSON.stringify({ ...state, view: null }),
    () => selectListingFactory(state)(state),
    isPopState,
  );
  // The viewer can close at once, but it can only open once its image is in the listing.
  if (!state.view) renderViewer(state);
  await pendingListing;
  renderViewer(getState());
}

/** Discards the cached listings, and fetches and renders the current state again. */
function refreshPage() {
  results.clearListingCache();
  refreshCollectionInfo();
  renderPage(getState());
}

function handleTabClick(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return; // Opens a new tab or window.
  event.preventDefault();
  results.clearListingCache();
  refreshCollectionInfo();
  navigate({
    ...NO_QUERY,
    ...NO_FILTER,
    group_by: null,
    encoder: null,
    tab: event.currentTarget.dataset.tab,
  });
}

subscribe("collectionchange", (previousInfo) => {
  const state = getState();
  renderHeader();
  renderQuery(state);
  renderFilters(state);
  if (collectionInfo.access !== previousInfo.access) results.renderGrid();
  const hasNewImages = collectionInfo.images > previousInfo.images;
  const isBrowsing = selectListingFactory(state) === createBrowseListing;
  if (hasNewImages && isBrowsing && results.isFullyLoaded()) results.loadNextPage();
});
subscribe("navigate", renderPage);
subscribe("keychange", (hasKey) => {
  renderHeader();
  if (hasKey) refreshPage();
});
for (const link of [getElement("home"), ...getElement("tabs").children])
  link.onclick = handleTabClick;
getElement("retry").addEventListener("click", () => renderQuery(getState()));
getElement("add").onclick = async () => {
  const addedCount = await openUploadDialog();
  if (!addedCount) return;
  showToast(`${formatCount(addedCount, "picture")} added.`);
  refreshPage();
};

pollCollectionInfo();
renderPage(getState());
