/** @file The HTTP client. URLs are relative, so the page works below any base path. */
import { getApiKey, getAuthorizationHeaders, requestApiKey } from "./key.js";

const DEFAULT_TIMEOUT_SECONDS = 30;
const GATEWAY_ERROR_MESSAGE = "The service isn't answering behind its proxy.";
/** Messages by status, for a proxy's error responses, which have no JSON body. */
const FALLBACK_MESSAGES = {
  413: "The file is too large for the proxy in front of the service.",
  502: GATEWAY_ERROR_MESSAGE,
  503: GATEWAY_ERROR_MESSAGE,
  504: GATEWAY_ERROR_MESSAGE,
};

/**
 * Sends a request with the API key, and resolves to the response's `status`, `headers` and `blob`.
 *
 * After a 401 it prompts for a key and retries, unless `promptForKey` is false. Other `options` go
 * to `fetch`. The error for a status below 500 has that `status`; except for 401, it also has
 * `isPermanent`, since a retry would fail too.
 */
export async function sendRequest(
  url,
  { promptForKey = true, timeoutSeconds = DEFAULT_TIMEOUT_SECONDS, ...options } = {},
) {
  for (;;) {
    const apiKey = getApiKey();
    const { status, headers, blob } = await fetchWithTimeout(url, options, timeoutSeconds);
    if (status < 300) return { status, headers, blob };
    if (status === 401 && promptForKey && (await requestApiKey(apiKey))) continue;
    if (status === 401)
      throw Object.assign(new Error("This collection needs its key."), { status });
    const message =
      (await parseErrorMessage(blob)) ??
      FALLBACK_MESSAGES[status] ??
      `The service answered with status ${status}.`;
    throw Object.assign(new Error(message), status < 500 ? { isPermanent: true, status } : {});
  }
}

/** Like `sendRequest`, but resolves to the parsed JSON body. */
export async function fetchJson(url, options) {
  const { blob } = await sendRequest(url, options);
  return JSON.parse(await blob.text());
}

/** Makes one attempt. `timeoutSeconds` includes the download of the body. */
async function fetchWithTimeout(url, { signal, headers, ...options }, timeoutSeconds) {
  const timeoutController = new AbortController();
  const timeoutSignal = timeoutController.signal;
  const timer = setTimeout(() => timeoutController.abort(), 1000 * timeoutSeconds);
  try {
    const response = await fetch(url, {
      ...options,
      headers: { ...headers, ...getAuthorizationHeaders() },
      signal: signal ? AbortSignal.any([signal, timeoutSignal]) : timeoutSignal,
    });
    return { status: response.status, headers: response.headers, blob: await response.blob() };
  } catch {
    throw new Error(
      timeoutSignal.aborted
        ? "The service takes too long to answer."
        : "The service can't be reached.",
    );
  } finally {
    clearTimeout(timer);
  }
}

/** Resolves to the message in an error response's body, or to undefined if it isn't JSON. */
async function parseErrorMessage(blob) {
  try {
    const { detail, errors } = JSON.parse(await blob.text());
    return errors?.[0]?.message ?? detail; // Unlike `detail`, `message` omits the parameter name.
  } catch {
    return undefined;
  }
}

/** Appends `parameters` to `path`. An array repeats its name, and falsy values are omitted. */
export function buildUrl(path, parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, value]),
  );
  const queryString = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  return queryString ? `${path}?${queryString}` : path;
}
