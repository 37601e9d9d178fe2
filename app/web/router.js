/**
 * @file Stores the page's state in the current history entry, so that Back and Forward restore it.
 *
 * The URL holds the shareable state. `history.state` holds the rest: `upload` (the id of a query
 * file in memory), its crop `box`, the `identify` flag, and `view` (the image id in the viewer).
 */
import { buildUrl } from "./api.js";
import { emit } from "./events.js";

const STRING_PARAMETERS = ["tab", "text", "similar", "encoder", "group_by", "name"];
const LIST_PARAMETERS = ["like", "unlike", "label", "where"];
const HISTORY_STATE_KEYS = ["upload", "box", "identify", "view"];

/** The state change that removes the query image. */
export const NO_QUERY_IMAGE = { upload: null, similar: null, box: null, identify: null };
/** The state change that removes the whole query. */
export const NO_QUERY = { ...NO_QUERY_IMAGE, text: null, like: [], unlike: [] };
/** The state change that removes every filter. */
export const NO_FILTER = { label: [], where: [], name: null };

const buildObject = (keys, getValue) => Object.fromEntries(keys.map((key) => [key, getValue(key)]));

/** Returns the state of the current history entry. */
export function getState() {
  const parameters = new URLSearchParams(location.search);
  return {
    ...buildObject(STRING_PARAMETERS, (name) => parameters.get(name) || null),
    ...buildObject(LIST_PARAMETERS, (name) => parameters.getAll(name)),
    ...buildObject(HISTORY_STATE_KEYS, (key) => history.state?.[key] ?? null),
  };
}

/**
 * Merges `changes` into the state and emits "navigate". The viewer closes unless `changes` has a
 * `view`. With `replace`, the current history entry is overwritten.
 */
export function navigate(changes, { replace = false } = {}) {
  const state = { ...getState(), view: null, ...changes };
  const parameters = buildObject([...STRING_PARAMETERS, ...LIST_PARAMETERS], (name) => state[name]);
  const historyState = buildObject(HISTORY_STATE_KEYS, (key) => state[key]);
  // A navigation from the viewer replaces the viewer's entry, so that Back returns to the grid.
  const method = replace || getState().view ? "replaceState" : "pushState";
  history[method](historyState, "", buildUrl("./", parameters));
  emit("navigate", getState(), false);
}

history.scrollRestoration = "manual";
addEventListener("popstate", () => emit("navigate", getState(), true));

/** Returns whether `state` has a name, label or field filter. */
export const hasFilter = (state) => Boolean(state.name || state.label.length || state.where.length);

/** Returns whether `state` has a query image, either uploaded or stored. */
export const hasQueryImage = (state) => Boolean(state.upload || state.similar);

/** Returns whether `state` has a query image, a text query or examples. */
export const hasQuery = (state) =>
  Boolean(hasQueryImage(state) || state.text || state.like.length || state.unlike.length);

/** Returns a copy of `values` without `excluded`. */
export const excludeValue = (values, excluded) => values.filter((value) => value !== excluded);
