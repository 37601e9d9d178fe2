/** @file Boxes `{x, y, w, h}` in fractions of an image's size, independent of the layout. */

/** Limits `value` to the range from `min` to `max`. */
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** Positions `element` at `box` within its parent, or hides it if `box` is falsy. */
export function positionBox(element, box) {
  element.hidden = !box;
  if (!box) return;
  const [left, top, width, height] = [box.x, box.y, box.w, box.h].map(
    (fraction) => `${fraction * 100}%`,
  );
  Object.assign(element.style, { left, top, width, height });
}

/** Returns the API's `box` parameter: "x,y,w,h" in integer pixels, clamped to the image. */
export function formatPixelBox(box, width, height) {
  const x = Math.min(Math.floor(box.x * width), width - 1);
  const y = Math.min(Math.floor(box.y * height), height - 1);
  const w = clamp(Math.round(box.w * width), 1, width - x);
  const h = clamp(Math.round(box.h * height), 1, height - y);
  return [x, y, w, h].join(",");
}
