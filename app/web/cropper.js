/** @file Selects a crop box on the query image, with a pointer or the keyboard. */
import { clamp, positionBox } from "./boxes.js";

const MIN_EDGE_PIXELS = 8;
const KEYBOARD_STEP = 0.05;
const DEFAULT_BOX = { x: 0.25, y: 0.25, w: 0.5, h: 0.5 };
const ARROW_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** Draws a draft box while the user adjusts it, and reports it once it is selected. */
export class Cropper {
  #frame;
  #outline;
  #selectedBox = null;
  #draftBox = null;

  /**
   * @param {HTMLElement} frame Contains the image, and receives the input events.
   * @param {HTMLElement} outline Displays the box.
   * @param {HTMLElement} touchToggle Switches a touch drag between scrolling and drawing.
   * @param {Function} onSelect Called with the selected box.
   */
  constructor(frame, outline, touchToggle, onSelect) {
    this.#frame = frame;
    this.#outline = outline;
    let dragStart = null;
    const setTouchDrawing = (isEnabled) =>
      (touchToggle.ariaPressed = frame.classList.toggle("drawing", isEnabled));
    touchToggle.onclick = () => setTouchDrawing(!frame.matches(".drawing"));
    frame.addEventListener("pointerdown", (event) => {
      if (event.button !== 0 || (event.pointerType === "touch" && !frame.matches(".drawing")))
        return;
      dragStart = this.#getPointerPosition(event);
      frame.setPointerCapture(event.pointerId);
    });
    frame.addEventListener("pointermove", (event) => {
      if (dragStart) this.#drawBox(this.#getDragBox(dragStart, event));
    });
    frame.addEventListener("pointerup", (event) => {
      const box = dragStart && this.#getDragBox(dragStart, event);
      dragStart = null;
      const minEdge = box ? Math.min(box.w * frame.clientWidth, box.h * frame.clientHeight) : 0;
      if (minEdge < MIN_EDGE_PIXELS) return this.#drawBox(this.#selectedBox);
      setTouchDrawing(false);
      onSelect(box);
    });
    frame.addEventListener("pointercancel", () => {
      dragStart = null;
      this.#drawBox(this.#selectedBox);
    });
    frame.addEventListener("keydown", (event) => {
      if (event.key in ARROW_DIRECTIONS) {
        event.preventDefault();
        this.#adjustDraft(...ARROW_DIRECTIONS[event.key], event.shiftKey);
      } else if (event.key === "Enter" && this.#draftBox) onSelect(this.#draftBox);
      else if (event.key === "Escape") this.#drawBox(this.#selectedBox);
    });
  }

  /** Sets the selected box. An unchanged `box` is ignored, which preserves a draft. */
  setBox(box) {
    if (JSON.stringify(box) === JSON.stringify(this.#selectedBox)) return;
    this.#selectedBox = box;
    this.#drawBox(box);
  }

  #drawBox(box) {
    this.#draftBox = box;
    positionBox(this.#outline, box);
  }

  /** Returns `[x, y]` in fractions of the frame's size. */
  #getPointerPosition(event) {
    const { left, top, width, height } = this.#frame.getBoundingClientRect();
    return [
      clamp((event.clientX - left) / width, 0, 1),
      clamp((event.clientY - top) / height, 0, 1),
    ];
  }

  #getDragBox([x0, y0], event) {
    const [x1, y1] = this.#getPointerPosition(event);
    return { x: Math.min(x0, x1), y: Math.min(y0, y1), w: Math.abs(x1 - x0), h: Math.abs(y1 - y0) };
  }

  /** Moves the draft box by one keyboard step, or resizes it if `isResize`. */
  #adjustDraft(directionX, directionY, isResize) {
    const { x, y, w, h } = this.#draftBox ?? DEFAULT_BOX;
    const [dx, dy] = [directionX * KEYBOARD_STEP, directionY * KEYBOARD_STEP];
    this.#drawBox(
      isResize
        ? { x, y, w: clamp(w + dx, KEYBOARD_STEP, 1 - x), h: clamp(h + dy, KEYBOARD_STEP, 1 - y) }
        : { x: clamp(x + dx, 0, 1 - w), y: clamp(y + dy, 0, 1 - h), w, h },
    );
  }
}
