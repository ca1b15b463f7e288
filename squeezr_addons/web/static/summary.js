// The cards that summarize one period, for the Overview and Savings pages.

import {
  renderCacheBar,
  renderCard,
  renderDefinitionList,
  renderMutedText,
  renderSavingBars,
  renderSignedValue,
  renderTable,
  renderTile,
  renderTokenRequiredNote,
} from "./components.js";
import { createElement } from "./dom.js";
import {
  formatCompact,
  formatCount,
  formatNetUsd,
  formatPercent,
  formatPlural,
  formatSubtotalUsd,
  formatTotalUsd,
  formatUsd,
} from "./format.js";

export function renderMoneyTile(totals) {
  const baselineCost = formatUsd(totals.cost_usd + totals.saved_usd);
  const note = totals.cost_usd
    ? `${formatPercent(totals.net_pct)} of ${baselineCost}${totals.subscription_calls ? ", API-equivalent" : " at list prices"}`
    : "No call with a known price";
  return renderTile("Net money saved", formatNetUsd(totals), note, totals.net_usd);
}

export function renderTokensTile(totals) {
  const note = `${formatCompact(totals.tokens_before)} received, ${formatCompact(totals.tokens_after)} sent`;
  return renderTile("Net tokens saved", formatCount(totals.tokens_saved), note, totals.tokens_saved);
}

export function renderPercentTile(label, totals) {
  const results = totals.results ? ` and ${formatPlural(totals.results, "hook or gateway result")}` : "";
  return renderTile(
    label,
    formatPercent(totals.saved_pct),
    `of input tokens, over ${formatPlural(totals.requests, "request")}${results}`,
    totals.saved_pct,
  );
}

export function renderBreakdown(summary) {
  return [
    createElement(
      ".grid.three",
      renderCard("By technique", renderSavingBars(summary.by_technique)),
      renderCard("By tool", summary.by_tool ? renderSavingBars(summary.by_tool) : renderTokenRequiredNote()),
      renderCacheCard(summary),
    ),
    createElement(
      ".grid.two",
      renderTotalsCard("Model", summary.by_model),
      renderTotalsCard("Client", summary.by_client),
    ),
    createElement(
      ".grid.two",
      renderTotalsCard("Project", summary.by_project),
      createElement(".grid.two", renderExpandRateCard(summary), renderAiSpendCard(summary)),
    ),
    renderFootnote(summary.totals),
  ];
}

function renderFootnote({ unpriced, subscription_calls: subscriptionCalls }) {
  return renderMutedText(
    "Savings are estimates, at list prices.",
    subscriptionCalls > 0 &&
      ` Dollars are API-equivalent: a subscription covers ${formatPlural(subscriptionCalls, "call")}.`,
    unpriced > 0 && ` Counted in tokens only, without a price or usage: ${formatPlural(unpriced, "record")}.`,
  );
}

function renderTotalsCard(dimension, groups) {
  const title = `By ${dimension.toLowerCase()}`;
  if (!groups) return renderCard(title, renderTokenRequiredNote());
  const buildRow = ([name, totals]) => [
    name,
    formatCount(totals.requests + totals.results),
    renderSignedValue(totals.tokens_saved, formatCompact(totals.tokens_saved)),
    renderSignedValue(totals.saved_pct, formatPercent(totals.saved_pct)),
    renderSignedValue(totals.net_usd, formatNetUsd(totals)),
  ];
  const rows = Object.entries(groups)
    .sort(([, first], [, second]) => second.tokens_saved - first.tokens_saved)
    .map(buildRow);
  return renderCard(
    title,
    rows.length ? renderTable([dimension, "Requests", "Saved", "Share", "Net"], rows) : renderMutedText("No requests."),
  );
}

export const renderCacheAdvice = ({ advice }) =>
  advice.map(([template, usd]) => renderMutedText(template.replace("{}", () => formatUsd(usd))));

function renderCacheCard(summary) {
  const { totals, misses, compactions } = summary;
  const buildRows = (costs, formatCost) =>
    Object.entries(costs).map(([name, cost]) => [name, formatCount(cost.count), formatCost(cost)]);
  const missRows = buildRows(misses, (cost) => formatSubtotalUsd(cost.usd, totals));
  const compactionRows = buildRows(compactions, (cost) => formatCompact(cost.tokens));
  const hasCacheUse = totals.cache_read > 0 || totals.cache_write > 0;
  const hitRate = createElement("b", formatPercent(totals.hit_pct));
  return renderCard(
    "Prompt cache",
    hasCacheUse
      ? [
          createElement("p.lead", hitRate, " hit rate. Its discount is not counted as saved."),
          renderCacheBar(totals.cache_read, totals.cache_write, totals.uncached),
        ]
      : renderMutedText("The provider reported no cache use."),
    missRows.length > 0 && [
      renderTable(["Cause of miss", "Misses", "Cost"], missRows),
      createElement("a", { href: "#advice", "data-key": "remedies" }, "How to prevent these misses"),
    ],
    hasCacheUse && !missRows.length && renderMutedText("No misses."),
    compactionRows.length > 0 && renderTable(["Compaction", "Count", "Tokens removed"], compactionRows),
    renderCacheAdvice(summary),
  );
}

function renderExpandRateCard({ totals, left_alone: skipCounts }) {
  const reasons = Object.entries(skipCounts).sort(([, first], [, second]) => second - first);
  return renderCard(
    "Expand rate",
    createElement("p.lead", createElement("b", formatPercent(totals.expand_pct)), " of rewritten blocks"),
    renderDefinitionList([
      ["Blocks rewritten", formatCount(totals.shortened)],
      ["Expanded", formatCount(totals.expands)],
    ]),
    reasons.length > 0 &&
      renderTable(
        ["Sent unchanged", "Results"],
        reasons.map(([reason, count]) => [reason, formatCount(count)]),
      ),
    totals.would_save > 0 && renderMutedText(`The dry run would have saved ${formatCount(totals.would_save)} tokens.`),
  );
}

function renderAiSpendCard({ totals, spend: costsByPurpose }) {
  return renderCard(
    "AI spend",
    createElement(
      "p.lead",
      createElement("b", totals.spend_calls ? formatSubtotalUsd(totals.spend_usd, totals) : formatUsd(0)),
      ` on ${formatPlural(totals.spend_calls, "call")} of its own`,
    ),
    renderDefinitionList([
      ...Object.entries(costsByPurpose).map(([purpose, cost]) => [
        `${purpose}, ${formatPlural(cost.count, "call")}`,
        formatSubtotalUsd(cost.usd, totals),
      ]),
      ["Tokens spent", formatCount(totals.spend_tokens)],
      ["Saved before spend", renderSignedValue(totals.saved_usd, formatTotalUsd(totals.saved_usd, totals))],
      ["Net", renderSignedValue(totals.net_usd, formatNetUsd(totals))],
    ]),
  );
}
