/** @file The filter panel, with a facet for each field, and the chips of the active filters. */
import { fetchJson } from "./api.js";
import { collectionInfo } from "./collection-info.js";
import { createButton, createElement, getElement, isolateText } from "./dom.js";
import { createFacet } from "./facets.js";
import { parseFilterExpression } from "./filter-expression.js";
import { NO_FILTER, NO_QUERY, excludeValue, hasQuery, navigate } from "./router.js";

const OPERATOR_LABELS = { ":": ": ", ">=": " from ", "<=": " up to ", "!=": " is not " };
let facetsByKey = new Map();
let renderedChipsKey = null;

/** Renders the panel and the chips. Reuses the facet of a field whose type is unchanged. */
export function renderFilters(state) {
  getElement("filters").hidden = Boolean(state.tab) && state.tab !== "doubts";
  const hasLabels = Object.keys(collectionInfo.labels).length > 0;
  const fields = [
    ...(hasLabels ? [{ name: "label", kind: "text" }] : []),
    ...collectionInfo.fields.filter(({ name }) => name.toLowerCase() !== "label"),
  ];
  const keys = fields.map(({ name, kind, ambiguity }) =>
    JSON.stringify([name, kind, Boolean(ambiguity)]),
  );
  if (String(keys) !== String([...facetsByKey.keys()])) {
    facetsByKey = new Map(
      keys.map((key, index) => [key, facetsByKey.get(key) ?? createFacet(fields[index])]),
    );
    getElement("facets").replaceChildren(
      ...[...facetsByKey.values()].map(({ element }) => element),
    );
    getElement("group").replaceChildren(
      new Option("Every picture", ""),
      ...fields.map(({ name }) => new Option(`One for each ${name}`, name)),
    );
  }
  for (const facet of facetsByKey.values()) facet.render(state);
  getElement("group").value = state.group_by ?? "";
  getElement("grouping").hidden = !hasQuery(state) || fields.length === 0;
  getElement("lookup").hidden = Boolean(state.tab);
  const activeCount = state.label.length + state.where.length;
  getElement("filters-title").textContent = activeCount ? `Filters (${activeCount} on)` : "Filters";
  renderChips(state);
}

function renderChips(state) {
  const key = JSON.stringify([{ ...state, view: null }, [...facetsByKey.keys()]]);
  if (key === renderedChipsKey) return;
  renderedChipsKey = key;
  const createChips = (parameter, formatValue) =>
    state[parameter].map((value) =>
      createChip(formatValue(value), { [parameter]: excludeValue(state[parameter], value) }),
    );
  const chips = [
    ...createChips("like", (id) => formatExample("More like", id)),
    ...createChips("unlike", (id) => formatExample("Less like", id)),
    ...createChips("label", (label) => ["Label: ", isolateText(label)]),
    ...createChips("where", formatFilterExpression),
    state.name && createChip(["Key or name: ", isolateText(state.name)], { name: null }),
    state.group_by &&
      hasQuery(state) &&
      createChip(["One for each ", isolateText(state.group_by)], { group_by: null }),
  ];
  getElement("chips").replaceChildren(...chips.filter(Boolean));
}

/** Creates a chip. A click applies `stateChanges`, which removes its filter. */
function createChip(content, stateChanges) {
  function removeFilter() {
    navigate(stateChanges);
    (getElement("chips").querySelector("button") ?? getElement("heading")).focus();
  }

  const children = [
    createElement("span.unseen", {}, "Remove "),
    createElement("span", {}, content),
    createElement("span", { ariaHidden: "true" }, "×"),
  ];
  return createElement("li", {}, createButton(children, removeFilter));
}

/** Returns a chip's content: `caption`, and the thumbnail of `imageId` or else its alt text. */
function formatExample(caption, imageId) {
  const thumbnail = createElement("img", { alt: `image ${imageId}` });
  fetchJson(`images/${encodeURIComponent(imageId)}`, { promptForKey: false }).then(
    ({ thumbnail_url }) => (thumbnail.src = thumbnail_url),
    () => {},
  );
  return [`${caption} `, thumbnail];
}

/** Returns a chip's content, such as "price from 10" for "price>=10". */
function formatFilterExpression(expression) {
  const { field, operator, value } = parseFilterExpression(expression);
  return operator in OPERATOR_LABELS
    ? [isolateText(field), OPERATOR_LABELS[operator], isolateText(value)]
    : isolateText(expression);
}

getElement("group").onchange = () =>
  navigate({ group_by: getElement("group").value }, { replace: true });
getElement("lookup").onsubmit = (event) => {
  event.preventDefault();
  navigate({ ...NO_QUERY, ...NO_FILTER, name: getElement("name").value.trim() });
  getElement("name").value = "";
};
getElement("filters").open = matchMedia("(min-width: 46.01rem)").matches;
