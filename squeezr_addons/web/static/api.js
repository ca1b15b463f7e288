// Client for the control API, and storage for the control token.

import { showToast } from "./dom.js";

const RESTART_POLL_MS = 200;

// Not localStorage: another program may later listen on this port, and its pages could then read the token.
export const tokenStorage = {
  getToken: () => sessionStorage.getItem("token"),
  setToken: (value) => sessionStorage.setItem("token", value),
};

export const READ_ONLY_MESSAGE = "This tab is read-only. Run `squeezr dashboard` to open one that has the token.";

export const getJson = (path) => fetchJson(path, { headers: buildAuthHeaders() });

/** Return the response body, or null if there is no such resource. */
export const findJson = (path) => getJsonUnlessStatus(path, 404);

/** Return the response body, or null if this tab lacks the token. */
export const getOptionalJson = (path) => getJsonUnlessStatus(path, 401);

async function getJsonUnlessStatus(path, status) {
  try {
    return await getJson(path);
  } catch (error) {
    if (error.cause?.status === status) return null;
    throw error;
  }
}

/** Yield [name, data] for each server-sent event. Uses fetch, because EventSource cannot send the token. */
export async function* streamEvents(signal) {
  const response = await fetch("/squeezr/events", { headers: buildAuthHeaders(), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  let chunk;
  while (!(chunk = await reader.read()).done) {
    const blocks = (buffer + chunk.value).split("\n\n");
    buffer = blocks.pop();
    for (const block of blocks) {
      const [, name, data] = /^event: (\w+)\ndata: (.*)$/s.exec(block) ?? [];
      if (name) yield [name, JSON.parse(data)];
    }
  }
}

/** Return the response body. On failure, show the error in a toast and return undefined. */
export async function postJson(path, body = {}) {
  try {
    return await fetchJson(path, { method: "POST", headers: buildAuthHeaders(), body: JSON.stringify(body) });
  } catch (error) {
    showToast(error.message);
  }
}

/** Store `token` once the restarted proxy gives `proof`. Until then, another program may hold the port. */
export async function adoptNextToken({ token, proof }) {
  const health = await fetchJson("health?challenge=restart").catch(() => null);
  if (health?.proof !== proof) return void setTimeout(() => adoptNextToken({ token, proof }), RESTART_POLL_MS);
  tokenStorage.setToken(token);
  dispatchEvent(new Event("tokenchange"));
}

function buildAuthHeaders() {
  return tokenStorage.getToken() ? { authorization: `Bearer ${tokenStorage.getToken()}` } : {};
}

async function fetchJson(path, options) {
  const response = await fetch(`/squeezr/${path}`, options).catch(() => {
    throw new Error("The proxy does not answer.");
  });
  if (response.status === 401) throw new Error(READ_ONLY_MESSAGE, { cause: response });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message ?? body.error, { cause: response });
  return body;
}
