/** @file The results grid, which renders and paginates any `Listing`. */
import { createDeletedCard } from "./cards.js";
import { getElement, setMessage } from "./dom.js";
import { renderDownloadButton } from "./download.js";
import { subscribe } from "./events.js";

/**
 * The data source of the grid. searches.js and reviews.js implement it.
 *
 * @typedef {object} Listing
 * @property {(items: object[] | undefined) => string} getHeading `items` is falsy until loaded.
 * @property {string} emptyMessage
 * @property {(item: object) => HTMLElement} renderItem
 * @property {(loadedItems: object[], signal: AbortSignal) => Promise<object>} fetchPage Resolves to
 *   the next page's `items`, and `hasMore`.
 * @property {(items: object[]) => string} [getStatus]
 * @property {(items: object[]) => Function | null} [getCsvRequestBuilder] Returns the argument of
 *   `renderDownloadButton`.
 */

const LISTING_CACHE_SIZE = 10;
const grid = getElement("grid");
/** An LRU cache of earlier values of `current` by their keys, for Back and Forward. */
const listingCache = new Map();
/** The displayed `listing`, with its `key`, its loaded `items`, `isLoaded` and `hasMore`. */
let current = { key: null, items: [] };
let abortController = new AbortController();

const renderItem = (item) =>
  item.isDeleted ? createDeletedCard(item) : current.listing.renderItem(item);

/** Returns the loaded items that are image records, including deleted ones. */
export const getImages = () => current.items.filter((item) => item.id);

/** Returns whether the listing has another page. */
export const hasNextPage = () => Boolean(current.hasMore);

/** Returns whether the listing's last page has been loaded. */
export const isFullyLoaded = () => current.isLoaded && !current.hasMore;

/**
 * Displays the listing that `createListing` returns, unless `key` is that of the current one.
 * With `isPopState`, the items and the scroll position are restored from the cache if possible.
 */
export async function renderListing(key, createListing, isPopState) {
  if (key === current.key) return;
  abortController.abort();
  if (current.isLoaded) cacheListing({ ...current, scrollY });
  const cachedEntry = isPopState && listingCache.get(key);
  current = cachedEntry || { key, listing: createListing(), items: [] };
  if (grid.contains(document.activeElement)) getElement("heading").focus({ preventScroll: true });
  renderGrid();
  renderLoadResult();
  scrollTo(0, current.scrollY ?? 0);
  if (!cachedEntry) await loadNextPage();
}

function cacheListing(entry) {
  listingCache.delete(entry.key);
  listingCache.set(entry.key, entry);
  if (listingCache.size > LISTING_CACHE_SIZE) listingCache.delete(listingCache.keys().next().value);
}

/** Invalidates every listing, including the current one, so that the next render fetches again. */
export function clearListingCache() {
  listingCache.clear();
  current = { ...current, key: null, isLoaded: false };
}

/** Appends the next page, and resolves to its new items. Aborts a request that is in flight. */
export async function loadNextPage() {
  abortController.abort();
  abortController = new AbortController();
  const { signal } = abortController;
  grid.ariaBusy = "true";
  getElement("status").textContent = "Loading…";
  try {
    const page = await current.listing.fetchPage(current.items, signal);
    if (signal.aborted) return [];
    const loadedIds = new Set(getImages().map((image) => image.id));
    const newItems = page.items.filter((item) => !loadedIds.has(item.id));
    current.items.push(...newItems);
    Object.assign(current, { hasMore: page.hasMore, isLoaded: true });
    grid.append(...newItems.map(renderItem));
    renderLoadResult();
    return newItems;
  } catch (error) {
    if (!signal.aborted) renderLoadResult(error);
    return [];
  }
}

/** Ends the busy state, and renders the heading, the buttons, and `error` or the empty message. */
function renderLoadResult(error) {
  const { listing, items, isLoaded, hasMore } = current;
  grid.ariaBusy = "false";
  getElement("heading").textContent = listing.getHeading(isLoaded && items);
  setMessage(getElement("empty"), isLoaded && !items.length && !error && listing.emptyMessage);
  getElement("error-text").textContent = error?.message ?? "";
  getElement("error").hidden = !error;
  getElement("retry").hidden = Boolean(error?.isPermanent);
  getElement("more").hidden = !hasMore || Boolean(error);
  renderStatusBar();
}

function renderStatusBar() {
  const items = current.items.filter((item) => !item.isDeleted);
  getElement("status").textContent = items.length
    ? (current.listing.getStatus?.(items) ?? `${items.length} shown`)
    : "";
  renderDownloadButton(items.length > 0 && current.listing.getCsvRequestBuilder?.(items));
}

/** Renders every loaded item again, without a request. */
export function renderGrid() {
  grid.replaceChildren(...current.items.map(renderItem));
  if (current.isLoaded) renderStatusBar();
}

/** Returns the first button in the items from `startIndex` on, or else the heading. */
function findFocusTarget(startIndex) {
  const buttons = [...grid.children].slice(startIndex).map((item) => item.querySelector("button"));
  return buttons.find(Boolean) ?? getElement("heading");
}

/** Focuses the card of `image`, or the heading if the grid has no such card. */
export function focusImage(image) {
  const index = current.items.indexOf(image);
  (index < 0 ? getElement("heading") : findFocusTarget(index)).focus({ preventScroll: index < 0 });
}

/** Loads the next page, and focuses its first item, or the retry button after an error. */
async function handleLoadClick() {
  const firstNewIndex = current.items.length;
  if ((await loadNextPage()).length) findFocusTarget(firstNewIndex).focus({ preventScroll: true });
  else if (!getElement("error").hidden) getElement("retry").focus();
}

subscribe("recordchange", (id, changes) => {
  for (const { items } of [current, ...listingCache.values()])
    Object.assign(items.find((item) => item.id === id) ?? {}, changes);
  const index = current.items.findIndex((item) => item.id === id);
  if (index < 0) return;
  const staleCard = grid.children[index];
  const hadFocus = staleCard.contains(document.activeElement);
  staleCard.replaceWith(renderItem(current.items[index]));
  if (hadFocus) findFocusTarget(index).focus({ preventScroll: true });
  renderStatusBar();
});
getElement("more").onclick = handleLoadClick;
getElement("retry").addEventListener("click", handleLoadClick);
