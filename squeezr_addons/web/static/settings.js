// The Settings page: compression controls, base URLs, and the proxy's status and actions.

import { adoptNextToken, postJson, READ_ONLY_MESSAGE, tokenStorage } from "./api.js";
import { renderButtonGroup, renderCard, renderDefinitionList, renderMutedText } from "./components.js";
import { getModeDescription, renderModeSelector, renderToggle, updateConfig } from "./controls.js";
import { createElement, renderInlineCode, showToast, updateChildren } from "./dom.js";
import { formatDuration, formatPlural } from "./format.js";

const THEMES = [
  ["light dark", "System"],
  ["light", "Light"],
  ["dark", "Dark"],
];
const STOPPING_MESSAGE = "It stops once the responses in flight have ended.";
const STOPPED_MESSAGE = "It has stopped. `squeezr start` starts it again.";
const getTheme = () => localStorage.getItem("squeezr-theme") ?? THEMES[0][0];

export function applyTheme() {
  document.documentElement.style.colorScheme = getTheme();
  dispatchEvent(new Event("theme"));
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", applyTheme);

export function createSettingsPage() {
  const controls = createElement("div");
  const addresses = createElement("div");
  const status = createElement("div");
  const themeSelector = createElement("div");
  const actionStatus = createElement("p.quiet", { role: "status" });
  const proxyCard = renderCard(
    "Proxy",
    status,
    createElement(".actions", renderActionButtons(actionStatus)),
    actionStatus,
  );
  const cards = createElement(
    ".grid.two",
    renderCard("Compression", controls),
    proxyCard,
    renderCard("Base URLs", addresses),
  );
  const node = createElement(".rows", createElement(".heading", createElement("h1", "Settings"), themeSelector), cards);
  let config;
  let isReachable = true;

  function renderSettings() {
    updateChildren(controls, renderControls(config));
    updateChildren(addresses, renderBaseUrls(config));
    updateChildren(status, renderProxyStatus(config, isReachable));
    updateChildren(themeSelector, renderButtonGroup("Theme", THEMES, getTheme(), selectTheme));
  }

  function selectTheme(value) {
    localStorage.setItem("squeezr-theme", value);
    applyTheme();
    renderSettings();
  }

  addEventListener("unreachable", () => {
    isReachable = false;
    if (actionStatus.textContent === STOPPING_MESSAGE) updateChildren(actionStatus, renderInlineCode(STOPPED_MESSAGE));
    renderSettings();
  });
  setInterval(() => node.isConnected && renderSettings(), 10_000);
  return {
    node,
    updatePage(liveState) {
      if (config && config.started !== liveState.config.started) updateChildren(actionStatus, "It has restarted.");
      config = liveState.config;
      isReachable = true;
      renderSettings();
    },
  };
}

export function renderCopyableText(text) {
  const copyText = () =>
    navigator.clipboard.writeText(text).then(
      () => showToast("Copied."),
      () => showToast("The browser refused to copy."),
    );
  return createElement(
    ".copyable",
    createElement("code", text),
    createElement("button", { "aria-label": `Copy ${text}`, "data-key": text, onclick: copyText }, "Copy"),
  );
}

function renderControls(config) {
  const resetButton = createElement(
    "button.link",
    { "data-key": "undo", onclick: () => updateConfig({ mode: null }) },
    `Go back to ${config.configured_mode}, from your settings`,
  );
  const renderSetting = (control, ...description) => createElement(".setting", control, renderMutedText(description));
  return [
    !tokenStorage.getToken() && createElement("p.notice", renderInlineCode(READ_ONLY_MESSAGE)),
    renderSetting(renderModeSelector(config), `${getModeDescription(config)}. `, config.mode_overridden && resetButton),
    renderSetting(
      renderToggle(config, "bypass", "Bypass"),
      "Makes no new rewrites or compactions. Stored ones still apply, which keeps the cache.",
    ),
    renderSetting(
      renderToggle(config, "ai_compression", "AI compression"),
      config.ai_backend === "zest"
        ? "Lets Zest, the built-in model, select the lines of long logs. It is free, and writes no summaries."
        : `Lets a model (${config.ai_backend}) compress long logs and prose. Its cost counts against the saving.`,
    ),
    renderSetting(
      renderToggle(config, "native_compact", "Native compaction"),
      "Adds Anthropic's compaction beta header to requests made with an API key.",
    ),
  ];
}

function renderBaseUrls(config) {
  const renderEntry = ([name, url]) => createElement(".setting", renderMutedText(name), renderCopyableText(url));
  const description =
    "For a client that you point at Squeezr yourself. `squeezr run` and `squeezr setup` need none of these.";
  return [renderMutedText(renderInlineCode(description)), Object.entries(config.base_urls).map(renderEntry)];
}

function renderProxyStatus(config, isReachable) {
  return renderDefinitionList([
    ["Version", config.version],
    isReachable ? ["Uptime", formatDuration(Date.now() / 1000 - config.started)] : ["Status", "not running"],
    ["Port", String(config.port)],
    ["Intercepting port", String(config.mitm_port ?? "off")],
    ["AI circuit breaker", describeBreaker(config.breaker)],
    ["AI governor", config.governor],
  ]);
}

function describeBreaker({ state, failures, seconds_left: seconds }) {
  const failureSuffix = failures ? `, after ${formatPlural(failures, "failure")}` : "";
  return state === "open" ? `open for ${seconds} s${failureSuffix}` : `${state}${failureSuffix}`;
}

function renderActionButtons(actionStatus) {
  const renderButton = (selector, label, path, pendingMessage, describeResult, confirmation) => {
    async function handleClick() {
      if (confirmation && !confirm(confirmation)) return;
      updateChildren(actionStatus, pendingMessage);
      const response = await postJson(path);
      if (response?.token) adoptNextToken(response);
      updateChildren(actionStatus, response && renderInlineCode(describeResult(response)));
    }
    return createElement(selector, { onclick: handleClick }, label);
  };
  return [
    renderButton(
      "button",
      "Check for an update",
      "control/check-update",
      "Asking where this copy came from…",
      (response) => response.message,
    ),
    renderButton(
      "button",
      "Restart",
      "control/restart",
      "",
      () => "It restarts once the responses in flight have ended.",
    ),
    renderButton(
      "button.danger",
      "Stop",
      "control/stop",
      "",
      () => STOPPING_MESSAGE,
      "Stop Squeezr? Clients that use it fail until it runs again.",
    ),
  ];
}
