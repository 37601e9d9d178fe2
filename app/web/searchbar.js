/** @file The query controls: the text input, the query image with its crop box, and the encoder. */
import { collectionInfo } from "./collection-info.js";
import { Cropper } from "./cropper.js";
import { getElement } from "./dom.js";
import { listenForQueryFiles } from "./file-input.js";
import { evictQueryImage, loadQueryImage, storeQueryFile } from "./query-image.js";
import {
  NO_FILTER,
  NO_QUERY,
  NO_QUERY_IMAGE,
  getState,
  hasQueryImage,
  navigate,
} from "./router.js";

const ARCHITECTURE_LABELS = {
  semantic: "Subject",
  general: "Shapes",
  texture: "Pattern and colour",
};
const textInput = getElement("query-text");
const encoderSelect = getElement("encoder");
const cropper = new Cropper(getElement("frame"), getElement("box"), getElement("crop"), (box) =>
  navigate({ box }),
);
let renderedImageKey = null;
let renderedText = null;

/** Replaces the query, and clears the filters, which applied to the previous one. */
function startQuery(query) {
  navigate({ ...NO_QUERY, ...NO_FILTER, tab: null, ...query });
}

/** Starts a search by a stored image. It is loaded again, since its file may have been replaced. */
export function findSimilar({ id }) {
  evictQueryImage(String(id));
  renderedImageKey = null;
  startQuery({ similar: id });
}

/** Renders the query controls. An unchanged `state.text` doesn't overwrite what is being typed. */
export function renderQuery(state) {
  if (state.text !== renderedText) textInput.value = state.text ?? "";
  renderedText = state.text;
  getElement("query").hidden = !hasQueryImage(state) || Boolean(state.tab);
  getElement("whole").hidden = !state.box;
  getElement("identify").textContent = state.identify
    ? "Show the nearest pictures"
    : "Is it in the collection?";
  cropper.setBox(state.box);
  renderEncoderControls(state);
  if ((state.upload ?? state.similar) !== renderedImageKey) renderQueryImage(state);
}

async function renderQueryImage(state) {
  const key = state.upload ?? state.similar;
  renderedImageKey = key;
  getElement("subject").hidden = true;
  const queryImage = key && (await loadQueryImage(state).catch(() => null));
  if (key !== renderedImageKey) return;
  if (!queryImage) {
    renderedImageKey = null; // The grid shows the error, and its retry button renders this again.
    return;
  }
  getElement("query-image").src = queryImage.previewUrl;
  getElement("frame").style.setProperty("--aspect", queryImage.width / queryImage.height);
  getElement("query-name").textContent = queryImage.name;
  getElement("subject").hidden = false;
  const { scrollWidth, clientWidth, scrollHeight, clientHeight } = getElement("window");
  getElement("rest").hidden = scrollWidth <= clientWidth + 1 && scrollHeight <= clientHeight + 1;
}

/** Fills the encoder menu, and disables the text input if no encoder supports text. */
function renderEncoderControls(state) {
  const { encoders } = collectionInfo;
  const supportsText = encoders.length === 0 || encoders.some((encoder) => encoder.takes_words);
  textInput.disabled = getElement("submit").disabled = !supportsText;
  textInput.placeholder = supportsText
    ? "Describe it, or drop a picture"
    : "Drop or choose a picture";
  getElement("encoder-choice").hidden = encoders.length < 2 && !state.encoder;
  const options = encoders.map((encoder) => {
    const option = new Option(formatEncoderLabel(encoder), encoder.name);
    return Object.assign(option, { disabled: Boolean(state.text) && !encoder.takes_words });
  });
  encoderSelect.replaceChildren(new Option("Automatic", ""), ...options);
  encoderSelect.value = state.encoder ?? "";
}

function formatEncoderLabel({ name, kind: architecture, regions }) {
  const description = ARCHITECTURE_LABELS[architecture] ?? architecture;
  const label = architecture === name ? description : `${description} (${name})`;
  return regions ? `${label}, parts too` : label;
}

/** Returns the state changes for the typed text. They reset an encoder without text support. */
function readTextQuery() {
  const text = textInput.value.trim();
  const selectedEncoder = collectionInfo.encoders.find(({ name }) => name === getState().encoder);
  return text && !selectedEncoder?.takes_words ? { text, encoder: null } : { text };
}

listenForQueryFiles((file) => startQuery({ upload: storeQueryFile(file), ...readTextQuery() }));
getElement("search").onsubmit = (event) => {
  event.preventDefault();
  navigate({ ...readTextQuery(), identify: null, name: null, tab: null });
};
encoderSelect.onchange = () => navigate({ encoder: encoderSelect.value }, { replace: true });
getElement("whole").onclick = () => navigate({ box: null });
getElement("remove-image").onclick = () => navigate(NO_QUERY_IMAGE);
getElement("identify").onclick = () =>
  navigate({ identify: !getState().identify || null, text: null, like: [], unlike: [] });
