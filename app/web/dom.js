/** @file DOM helpers. Strings are always inserted as text nodes, never parsed as HTML. */

/** Returns the element with this `id`. */
export const getElement = (id) => document.getElementById(id);

/**
 * Creates an element from a tag name with optional classes. Nested arrays of `children` are
 * flattened, and false, null and undefined are skipped.
 *
 * @example createElement("p.faint", { title }, child, "text")
 */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = Object.assign(document.createElement(tagName), properties);
  element.classList.add(...classNames);
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

/** Creates a button that doesn't submit its form. */
export const createButton = (content, onclick, properties = {}) =>
  createElement("button", { type: "button", onclick, ...properties }, content);

/** Wraps user-supplied `text` in `<bdi>`, since it may be right-to-left. */
export const isolateText = (text) => createElement("bdi", {}, text);

/** Formats `count` with its noun, such as "1 image" or "1,200 images". */
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString()} ${count === 1 ? singular : plural}`;

/** Returns a handler that runs the async `action`, and passes an error's message to `onError`. */
export const withErrorHandler = (onError, action) => () =>
  action().catch((error) => onError(error.message));

/** Sets the text of `element`, or hides it if `message` is falsy. */
export function setMessage(element, message) {
  element.textContent = message || "";
  element.hidden = !message;
}
