/** @file Shows a verified match beside the query image, and outlines the matched regions. */
import { createViewerButton } from "./cards.js";
import { createElement, isolateText } from "./dom.js";
import { createImageView } from "./image-view.js";
import { getFileName } from "./records.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
/** A match whose `evidence.agreement` is lower gets a warning. */
const AGREEMENT_WARNING_THRESHOLD = 0.9;

/** Creates an SVG polygon from `vertices`, in pixels of an image of this `width` and `height`. */
function createPolygonOverlay(vertices, { width, height }) {
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  const polygon = document.createElementNS(SVG_NAMESPACE, "polygon");
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.ariaHidden = "true";
  polygon.setAttribute("points", vertices.join(" "));
  svg.append(polygon);
  return svg;
}

/** Creates the grid row for `match`, a result of `POST /identify`. */
export function createMatchView(match, queryImage) {
  const queryFrame = createElement(
    "span.picture",
    {},
    createElement("img", { src: queryImage.previewUrl, alt: "" }),
    createPolygonOverlay(match.query_outline, queryImage),
  );
  queryFrame.style.setProperty("--aspect", queryImage.width / queryImage.height);
  const queryPanel = createElement(
    "div.open",
    {},
    createElement("span.mat", {}, queryFrame),
    createElement("span.line", {}, "Your picture"),
  );
  const caption = [match.label, getFileName(match)].filter(Boolean).join(" · ");
  const matchPanel = createViewerButton(
    match,
    createImageView(match, "preview_url", createPolygonOverlay(match.outline, match)),
    createElement("span.line", {}, isolateText(caption)),
  );
  const { agreement } = match.evidence;
  const summary = `${Math.round(100 * agreement)}% of the detail that both show is the same.`;
  const warning =
    " Look at what differs: products of one range, or cloths from one stamp, can pass for each other.";
  return createElement(
    "li.pair.wide",
    {},
    queryPanel,
    matchPanel,
    createElement("p.faint", {}, summary, agreement < AGREEMENT_WARNING_THRESHOLD && warning),
  );
}
