// Detail view of one conversation: its cost, prompt sizes, cache countdown, compactions and subagents.

import { postJson } from "./api.js";
import { createPromptChart } from "./chart.js";
import { renderCompaction } from "./compaction.js";
import { renderDefinitionList, renderMutedText, renderSignedValue, renderTable } from "./components.js";
import { renderSwitch } from "./controls.js";
import { createElement, updateChildren } from "./dom.js";
import {
  formatCompact,
  formatCount,
  formatCountdown,
  formatDuration,
  formatNetUsd,
  formatPercent,
  formatTimestamp,
  formatTotalUsd,
  formatUsd,
  labelUsd,
  UNKNOWN_VALUE,
} from "./format.js";

const COUNTDOWN_INTERVAL_MS = 1000;

export const getConversationTitle = ({ title, client, model }) =>
  title || `${client || model || "Untitled"} conversation`;

/** Return the detail pane. It calls `onChange` after the user has changed the conversation's compaction switch. */
export function createConversationDetail(onChange) {
  const header = createElement("section.card.headline");
  const chart = createPromptChart();
  const cacheCard = createElement("section.card", { "aria-label": "Prompt cache" });
  const switchCard = createElement("section.card");
  const compactionCard = createElement("section.card", { "aria-label": "Compactions" });
  const subagentCard = createElement("section.card", { "aria-label": "Subagents" });
  const sections = [
    header,
    chart.node,
    createElement(".grid.three", cacheCard, switchCard),
    compactionCard,
    subagentCard,
  ];
  const node = createElement(".rows.detail");
  let displayed = null;
  let cacheExpiresAtMs;
  // The elements are reused, so that an update does not close an index that the user has opened.
  let compactionNodes = new Map();

  function showConversation(conversation) {
    if (!displayed) node.replaceChildren(...sections);
    if (conversation.calls !== displayed?.calls) chart.updateCalls(conversation.calls, conversation.totals.requests);
    displayed = conversation;
    cacheExpiresAtMs = Date.now() + 1000 * conversation.cache.seconds_left;
    updateChildren(header, renderHeader(conversation));
    updateChildren(switchCard, renderCompactionSwitch(conversation, onChange));
    updateCountdown();
    updateCompactions(conversation.compactions);
    subagentCard.hidden = !conversation.subagents.length;
    updateChildren(subagentCard, renderSubagents(conversation));
  }

  function updateCountdown() {
    updateChildren(cacheCard, renderCacheState(displayed, (cacheExpiresAtMs - Date.now()) / 1000));
  }

  function updateCompactions(compactions) {
    const getNode = (compaction, index) =>
      compactionNodes.get(compaction.request) ??
      renderCompaction(compaction, displayed.totals.subscription_calls > 0, index === 0);
    compactionNodes = new Map(
      compactions.toReversed().map((compaction, index) => [compaction.request, getNode(compaction, index)]),
    );
    compactionCard.hidden = !compactions.length;
    updateChildren(compactionCard, createElement("h2", "Compactions, newest first"), [...compactionNodes.values()]);
  }

  /** Remove the displayed conversation, and show `message` if there is one. */
  function showMessage(message) {
    displayed = null;
    compactionNodes.clear();
    updateChildren(node, message && createElement("section.card", renderMutedText(message)));
  }

  setInterval(() => displayed && node.isConnected && updateCountdown(), COUNTDOWN_INTERVAL_MS);
  return { node, showConversation, showMessage };
}

function renderHeader(conversation) {
  const totals = conversation.totals_with_subagents;
  const title = getConversationTitle(conversation);
  const { project, client, model } = conversation;
  const origin = [conversation.is_subagent && "Subagent", project, client, model].filter(Boolean);
  const requestsAttributes = { href: `#requests?conversation=${conversation.id}`, "data-key": "requests" };
  const isSubscription = totals.subscription_calls > 0;
  return [
    createElement(
      ".heading",
      createElement("h2.name", { title }, title),
      createElement("a", requestsAttributes, "Show requests"),
    ),
    renderMutedText(
      [...origin, `since ${formatTimestamp(conversation.started_at)}`].join(" · "),
      conversation.subagents.length > 0 && " · totals include subagents",
    ),
    renderDefinitionList([
      [labelUsd("Cost", isSubscription), formatTotalUsd(totals.cost_usd, totals)],
      [labelUsd("Saved", isSubscription), renderSignedValue(totals.net_usd, formatNetUsd(totals))],
      [
        "Share of cost saved",
        totals.cost_usd ? renderSignedValue(totals.net_pct, formatPercent(totals.net_pct)) : UNKNOWN_VALUE,
      ],
      ["Tokens saved", renderSignedValue(totals.tokens_saved, formatCompact(totals.tokens_saved))],
      ["Calls", formatCount(totals.requests)],
    ]),
  ];
}

function renderCacheState({ cache, totals }, secondsLeft) {
  const heading = createElement("h2", "Prompt cache");
  const isSubscription = totals.subscription_calls > 0;
  const note = renderMutedText(
    `Estimated ${isSubscription ? "API-equivalent " : ""}input cost. A compaction may lower it after expiry.`,
  );
  if (cache.seconds_left === null) {
    const reason = cache.ttl_seconds === 0 ? "The client does not ask for caching." : "The cache TTL is unknown.";
    return [heading, renderMutedText(reason), renderDefinitionList([["Next message", formatUsd(cache.warm_usd)]])];
  }
  const isExpired = secondsLeft <= 0;
  const ttlText = `TTL ${formatDuration(cache.ttl_seconds)}`;
  return [
    heading,
    createElement(
      "p.lead",
      createElement("b", { role: "timer" }, isExpired ? "Expired" : formatCountdown(secondsLeft)),
      isExpired ? ` (${ttlText})` : ` until it expires (${ttlText})`,
    ),
    renderDefinitionList([
      !isExpired && ["Next message, before expiry", formatUsd(cache.warm_usd)],
      ["Next message, after expiry", formatUsd(cache.cold_usd)],
    ]),
    note,
  ];
}

function renderCompactionSwitch({ id, compaction_enabled: isEnabled, compaction_off_reason: offReason }, onChange) {
  if (offReason) {
    return [
      createElement("h2", "Compaction"),
      createElement("p.lead", createElement("b", "Off"), ` (${offReason})`),
      renderMutedText("No new compactions are made until that changes. Stored ones still apply."),
    ];
  }
  async function toggleCompaction() {
    await postJson(`conversations/${id}/compaction`, { enabled: !isEnabled });
    onChange();
  }
  return [
    createElement("h2", "Compaction"),
    renderSwitch(`compaction ${id}`, "Allow for this conversation", isEnabled, toggleCompaction),
    renderMutedText(
      "A compaction replaces old tool calls, their results and earlier thinking with an index. The model can expand any call again.",
    ),
    renderMutedText("Turning it off stops new compactions. Stored ones still apply."),
  ];
}

function renderSubagents({ subagents }) {
  const buildRow = (subagent) => [
    createElement(
      "a",
      { href: `#conversations/${subagent.id}`, "data-key": subagent.id },
      getConversationTitle(subagent),
    ),
    formatCount(subagent.totals.requests),
    formatTotalUsd(subagent.totals.cost_usd, subagent.totals),
    renderSignedValue(subagent.totals.net_usd, formatNetUsd(subagent.totals)),
  ];
  return [
    createElement("h2", "Subagents"),
    renderTable(["First prompt", "Calls", "Cost", "Saved"], subagents.map(buildRow)),
  ];
}
