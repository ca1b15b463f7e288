// Routes the URL fragment to a page, and updates that page from the event stream.
// A page factory returns {node, updatePage(liveState, routeParameters, query)}.

import { createAdvicePage } from "./advice.js";
import { streamEvents, tokenStorage } from "./api.js";
import { createConversationsPage } from "./conversations.js";
import { createElement, renderInlineCode, showToast, updateChildren } from "./dom.js";
import { formatPlural, formatUsd } from "./format.js";
import { createOverviewPage } from "./overview.js";
import { createRequestsPage } from "./requests.js";
import { createSavingsPage } from "./savings.js";
import { applyTheme, createSettingsPage } from "./settings.js";

const RECONNECT_DELAY_MS = 1000;
const pageFactories = new Map(
  Object.entries({
    overview: createOverviewPage,
    savings: createSavingsPage,
    conversations: createConversationsPage,
    requests: createRequestsPage,
    advice: createAdvicePage,
    settings: createSettingsPage,
  }),
);
const pages = new Map();
const liveState = { stats: null, config: null };
let streamController;

async function renderPage() {
  if (location.hash.startsWith("#token=")) {
    tokenStorage.setToken(location.hash.slice("#token=".length));
    history.replaceState(null, "", location.pathname);
    connectEventStream();
  }
  const [, route, query] = /^#?([^?]*)(.*)$/s.exec(location.hash);
  const [requestedName, ...routeParameters] = route.split("/");
  const name = pageFactories.has(requestedName) ? requestedName : "overview";
  for (const link of document.querySelectorAll(".top nav a"))
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  if (!liveState.stats || !liveState.config) return;
  if (!pages.has(name)) pages.set(name, pageFactories.get(name)());
  const page = pages.get(name);
  const main = document.querySelector("main");
  if (main.firstChild !== page.node) main.replaceChildren(page.node);
  const savedUsd = liveState.stats.today.totals.net_usd;
  document.title = savedUsd > 0 ? `${formatUsd(savedUsd)} saved today · Squeezr` : "Squeezr";
  updateChildren(
    document.getElementById("notices"),
    listNotices().map((text) => createElement("p.notice", renderInlineCode(text))),
  );
  try {
    await page.updatePage(liveState, routeParameters, new URLSearchParams(query));
  } catch (error) {
    showToast(error.message);
  }
}

function applyEvent(name, data) {
  if (name === "config" && liveState.config && liveState.config.version !== data.version) location.reload();
  liveState[name] = data;
  renderPage();
}

function listNotices() {
  const { config, stats } = liveState;
  const bindingErrorCount = stats.today.totals.binding_errors;
  return [
    ...config.problems,
    config.paused && `No new rewrites or compactions: ${config.paused}. Stored ones still apply.`,
    bindingErrorCount &&
      `${formatPlural(bindingErrorCount, "thinking-binding error")} today: the provider found a history changed. See Requests.`,
  ].filter(Boolean);
}

function setConnectionStatus(text) {
  const node = document.getElementById("connection");
  if (node.textContent === text) return;
  node.textContent = text;
  node.className = text.toLowerCase();
}

// A browser allows six connections per host, so a hidden tab closes its event stream.
async function connectEventStream() {
  streamController?.abort();
  if (document.hidden && liveState.stats) return;
  const { signal } = (streamController = new AbortController());
  let hasConnected = false;
  try {
    for await (const [name, data] of streamEvents(signal)) {
      hasConnected = true;
      setConnectionStatus("Live");
      if (name === "trouble") showToast(data.error);
      else applyEvent(name, data);
    }
  } catch {
    // Reconnect after an error, as after the end of the stream.
  }
  if (signal.aborted) return;
  setConnectionStatus("Offline");
  if (!hasConnected) dispatchEvent(new Event("unreachable"));
  setTimeout(() => signal.aborted || connectEventStream(), RECONNECT_DELAY_MS);
}

addEventListener("hashchange", renderPage);
addEventListener("config", (event) => applyEvent("config", event.detail));
addEventListener("tokenchange", connectEventStream);
document.addEventListener("visibilitychange", connectEventStream);
applyTheme();
renderPage();
if (!streamController) connectEventStream();
