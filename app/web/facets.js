/** @file The filter of one field: checkboxes with value counts, or a range. */
import { buildUrl, fetchJson } from "./api.js";
import { createNestedLabel } from "./cards.js";
import { collectionInfo } from "./collection-info.js";
import { createElement, isolateText } from "./dom.js";
import { parseFilterExpression } from "./filter-expression.js";
import { excludeValue, getState, navigate } from "./router.js";

const MAX_VISIBLE_VALUES = 12;
const MAX_FETCHED_LABELS = 10_000;
const MAX_FETCHED_VALUES = 1000;

/** Creates the collapsible facet of a field. Returns its `element` and `render(state)`. */
export function createFacet({ name, kind: fieldType, ambiguity }) {
  const body =
    fieldType === "text" || ambiguity ? createValueFacet(name) : createRangeFacet(name, fieldType);
  const element = createElement(
    "details",
    { open: name === "label" },
    createElement("summary", {}, name === "label" ? "Label" : isolateText(name)),
    body.element,
  );
  // Counting values can be slow, so a collapsed facet isn't rendered.
  const render = (state) => element.open && body.render(state);
  element.ontoggle = () => render(getState());
  return { element, render };
}

/** Creates a searchable list of checkboxes. A filter is a label, or the expression "name:value". */
function createValueFacet(name) {
  const isLabel = name === "label";
  const [parameter, prefix] = isLabel ? ["label", ""] : ["where", `${name}:`];
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Find a value",
    ariaLabel: `Find a value of ${name}`,
    oninput: renderRows,
  });
  const list = createElement("ul");
  const footer = createElement("p.faint");
  let countsByValue = new Map();
  let isTruncated = false;
  let lastRequestKey = "";

  const getActiveFilters = () =>
    getState()[parameter].filter(
      (filter) =>
        isLabel || (filter.startsWith(prefix) && parseFilterExpression(filter).field === name),
    );
  const getSearchText = () => searchInput.value.toLowerCase();
  const getMatchingValues = () =>
    [...countsByValue.keys()].filter((value) => value.toLowerCase().includes(getSearchText()));

  function setSelected(value, isSelected) {
    const filter = prefix + value;
    const otherFilters = excludeValue(getState()[parameter], filter);
    navigate({ [parameter]: isSelected ? [...otherFilters, filter] : otherFilters });
  }

  /** Lists the first matching values and every selected one, and preserves the focus. */
  function renderRows() {
    const selectedValues = getActiveFilters().map((filter) => filter.slice(prefix.length));
    const matchingValues = getMatchingValues();
    const visibleValues = new Set([
      ...matchingValues.slice(0, MAX_VISIBLE_VALUES),
      ...selectedValues,
    ]);
    const focusedElement = document.activeElement;
    const hadFocus = list.contains(focusedElement);
    list.replaceChildren(
      ...[...visibleValues].map((value) => createRow(value, selectedValues.includes(value))),
    );
    if (hadFocus)
      [...list.querySelectorAll("input")]
        .find(({ value }) => value === focusedElement.value)
        ?.focus();
    searchInput.hidden = countsByValue.size <= MAX_VISIBLE_VALUES && !getSearchText();
    const hiddenCount = matchingValues.length - MAX_VISIBLE_VALUES;
    if (isTruncated) footer.textContent = "There are more. Type one in full, and press Enter.";
    else footer.textContent = hiddenCount > 0 ? `and ${hiddenCount.toLocaleString()} more` : "";
  }

  function createRow(value, checked) {
    const checkbox = createElement("input", {
      type: "checkbox",
      value,
      checked,
      ariaLabel: value,
      onchange: () => setSelected(value, checkbox.checked),
    });
    const caption = isLabel
      ? createNestedLabel(value, "label")
      : createElement("span.value", { dir: "auto", title: value }, value);
    const count = createElement(
      "span.faint",
      {},
      (countsByValue.get(value) ?? "").toLocaleString(),
    );
    return createElement("li", {}, createElement("label", {}, checkbox, caption, count));
  }

  /** Renders the cached counts, and fetches new ones if the filters or the revision changed. */
  async function render({ label, where }) {
    // A facet's selected values are combined with OR, so they must not restrict its own counts.
    const otherFilters = isLabel
      ? { where }
      : { label, where: where.filter((filter) => !getActiveFilters().includes(filter)) };
    const url = buildUrl(`fields/${encodeURIComponent(name)}`, {
      ...otherFilters,
      limit: isLabel ? MAX_FETCHED_LABELS : MAX_FETCHED_VALUES,
    });
    const requestKey = `${collectionInfo.revision} ${url}`;
    renderRows();
    if (requestKey === lastRequestKey) return;
    lastRequestKey = requestKey;
    try {
      const response = await fetchJson(url, { promptForKey: false });
      if (!lastRequestKey.endsWith(` ${url}`)) return; // The filters have changed since.
      countsByValue = new Map(response.values.map(({ value, count }) => [value, count]));
      isTruncated = response.more;
      renderRows();
    } catch (error) {
      lastRequestKey = "";
      footer.textContent = error.message;
    }
  }

  searchInput.onkeydown = ({ key }) => {
    if (key !== "Enter" || !getSearchText()) return;
    const matchingValues = getMatchingValues();
    const bestMatch =
      matchingValues.find((value) => value.toLowerCase() === getSearchText()) ??
      (isTruncated ? searchInput.value : matchingValues[0]);
    if (bestMatch) setSelected(bestMatch, true);
  };
  return { element: createElement("div", {}, searchInput, list, footer), render };
}

/** Creates the inputs for the inclusive lower and upper bounds of a number or date field. */
function createRangeFacet(name, fieldType) {
  const bounds = [
    ["From", `${name}>=`],
    ["To", `${name}<=`],
  ].map(([caption, prefix]) => {
    const input = createElement("input", {
      placeholder: fieldType === "date" ? "2024-03-25" : "",
      ariaLabel: `${name} ${caption.toLowerCase()}`,
    });
    return { prefix, input, element: createElement("label", {}, caption, input) };
  });

  function handleSubmit(event) {
    event.preventDefault();
    const otherFilters = getState().where.filter(
      (filter) => !bounds.some(({ prefix }) => filter.startsWith(prefix)),
    );
    const rangeFilters = bounds
      .filter(({ input }) => input.value.trim())
      .map(({ prefix, input }) => prefix + input.value.trim());
    navigate({ where: [...otherFilters, ...rangeFilters] });
  }

  function render({ where }) {
    for (const bound of bounds) {
      const { prefix, input } = bound;
      const value = where.find((filter) => filter.startsWith(prefix))?.slice(prefix.length) ?? "";
      // An unchanged value must not overwrite what the user is typing.
      if (value !== bound.renderedValue) input.value = bound.renderedValue = value;
    }
  }

  const form = createElement(
    "form.range",
    { onsubmit: handleSubmit },
    bounds.map(({ element }) => element),
    createElement("button", { ariaLabel: `Apply the range of ${name}` }, "Apply"),
  );
  return { element: form, render };
}
