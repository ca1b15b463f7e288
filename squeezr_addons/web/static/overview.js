// The Overview page: today's statistics and the compression controls.

import { getOptionalJson } from "./api.js";
import { createSeriesChart } from "./chart.js";
import { renderCard, renderMutedText, renderSignedValue, renderTile, renderTokenRequiredNote } from "./components.js";
import { renderModeSelector, renderToggle } from "./controls.js";
import { createElement, updateChildren } from "./dom.js";
import { formatCompact, formatDuration, formatPercent, formatTimestamp, UNKNOWN_VALUE } from "./format.js";
import { hasSaving } from "./request-detail.js";
import { renderRequestList } from "./requests.js";
import { renderCopyableText } from "./settings.js";
import { renderBreakdown, renderMoneyTile, renderPercentTile, renderTokensTile } from "./summary.js";

export function createOverviewPage() {
  const controls = createElement(".switches");
  const tiles = createElement(".grid.four");
  const quotaCard = createElement("section.card", { "aria-label": "Plan quota", hidden: "" });
  const latestRequests = createElement("section.card");
  const details = createElement(".rows");
  const chart = createSeriesChart("tokens", "Input tokens by hour");
  const statistics = createElement(
    ".rows",
    tiles,
    quotaCard,
    createElement(".grid.wide-narrow", chart.node, latestRequests),
    details,
  );
  const emptyState = renderEmptyState();
  const node = createElement(
    ".rows",
    createElement(".heading", createElement("h1", "Today"), controls),
    emptyState,
    statistics,
  );

  async function updatePage({ stats, config }) {
    const { today, last_request: lastRequest } = stats;
    updateChildren(
      controls,
      renderModeSelector(config),
      renderToggle(config, "bypass", "Bypass"),
      renderToggle(config, "ai_compression", "AI compression"),
    );
    statistics.hidden = !(stats.latest?.length ?? stats.all_time.requests + stats.all_time.tokens_saved);
    emptyState.hidden = !statistics.hidden;
    updateChildren(
      tiles,
      renderMoneyTile(today.totals),
      renderTokensTile(today.totals),
      renderPercentTile("Share of today", today.totals),
      renderLastRequestTile(lastRequest, stats.latest ? "No model call yet" : "Needs the token"),
    );
    updateChildren(
      latestRequests,
      createElement(
        ".heading",
        createElement("h2", "Latest requests"),
        createElement("a", { href: "#requests", "data-key": "all" }, "See all"),
      ),
      stats.latest ? renderRequestList(stats.latest) : renderTokenRequiredNote(),
    );
    updateChildren(details, renderBreakdown(today));
    chart.updateSeries(today.series);
    const windows = stats.latest ? ((await getOptionalJson("quota"))?.quota ?? []) : [];
    quotaCard.hidden = !windows.length;
    updateChildren(
      quotaCard,
      createElement("h2", "Plan quota"),
      createElement("ul.quota", windows.map(renderQuotaWindow)),
    );
  }

  return { node, updatePage };
}

function renderQuotaWindow({
  client,
  window,
  used_pct: usedPct,
  saved_pct: savedPct,
  resets_at: resetsAt,
  reported_at: reportedAt,
}) {
  const meterAttributes = { role: "meter", "aria-label": `${client}, ${window}`, "aria-valuenow": usedPct };
  const bar = createElement(".bar.c1", { style: { width: `${Math.min(100, usedPct)}%` } });
  const saving =
    savedPct === null
      ? "The saving cannot be estimated yet."
      : renderSignedValue(
          savedPct,
          `Squeezr ${savedPct < 0 ? "cost" : "saved"} about ${formatPercent(Math.abs(savedPct))} of the quota.`,
        );
  return createElement(
    "li",
    createElement("p.lead", createElement("b", formatPercent(usedPct)), ` of the ${window} quota used, ${client}`),
    createElement(".track", meterAttributes, bar),
    renderMutedText(
      saving,
      resetsAt && ` Resets in ${formatDuration(resetsAt - Date.now() / 1000)}.`,
      ` Reported ${formatTimestamp(reportedAt)}.`,
    ),
  );
}

function renderLastRequestTile(lastRequest, emptyText) {
  const label = "Share of the last request";
  if (!lastRequest) return renderTile(label, UNKNOWN_VALUE, emptyText);
  if (!hasSaving(lastRequest)) return renderTile(label, UNKNOWN_VALUE, "It has no recorded saving");
  return renderTile(
    label,
    formatPercent(lastRequest.saved_pct),
    `${formatCompact(lastRequest.tokens_before)} received, ${formatCompact(lastRequest.tokens_after)} sent`,
    lastRequest.saved_pct,
  );
}

function renderEmptyState() {
  const renderStep = (text, command) => createElement("li", createElement("p", text), renderCopyableText(command));
  const steps = createElement(
    "ol.steps",
    renderStep(
      "Start your agent through Squeezr. Codex, Gemini CLI, OpenCode and Aider start the same way.",
      "squeezr run -- claude",
    ),
    renderStep("Or send every launch through it from now on.", "squeezr setup"),
    renderStep(
      "Or first see what it would have saved on your past sessions, with no key and no network.",
      "squeezr replay",
    ),
  );
  return createElement(
    ".welcome",
    renderCard(
      "No request has come through yet",
      renderMutedText("This page fills in by itself when one does."),
      steps,
    ),
  );
}
