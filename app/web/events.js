/**
 * @file The event bus, which decouples the page's modules. The events and their arguments:
 *
 * - "navigate" (state, isPopState): the router's state changed; `isPopState` after Back or Forward.
 * - "collectionchange" (previousInfo): `collectionInfo` changed.
 * - "keychange" (hasKey): the prompt for the API key closed.
 * - "recordchange" (id, changes): these properties of an image's record changed.
 */

const listeners = { navigate: [], collectionchange: [], keychange: [], recordchange: [] };

/** Registers `listener` for the event `eventName`. */
export const subscribe = (eventName, listener) => listeners[eventName].push(listener);

/** Calls each listener of `eventName` synchronously, in the order of registration. */
export function emit(eventName, ...args) {
  for (const listener of listeners[eventName]) listener(...args);
}
