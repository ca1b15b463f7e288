// The Savings page: statistics for a day, week, month or all time. The URL fragment is #savings/SPAN/OFFSET.

import { getJson } from "./api.js";
import { createSeriesChart } from "./chart.js";
import { renderButtonGroup, renderTile } from "./components.js";
import { createElement, updateChildren } from "./dom.js";
import { formatCount, formatPlural, formatTotalUsd, labelUsd } from "./format.js";
import { renderBreakdown, renderMoneyTile, renderPercentTile, renderTokensTile } from "./summary.js";

export const SPANS = [
  ["day", "Day"],
  ["week", "Week"],
  ["month", "Month"],
  ["all", "All time"],
];

export function createSavingsPage() {
  const title = createElement("h1");
  const controls = createElement(".switches");
  const tiles = createElement(".grid.four");
  const details = createElement(".rows");
  const charts = [createSeriesChart("money", "Money"), createSeriesChart("tokens", "Input tokens")];
  const node = createElement(
    ".rows",
    createElement(".heading", title, controls),
    tiles,
    createElement(
      ".grid.two",
      charts.map((chart) => chart.node),
    ),
    details,
  );
  let latestLoadId = 0;

  async function updatePage(_, [requestedSpan, requestedOffset]) {
    const span = SPANS.some(([name]) => name === requestedSpan) ? requestedSpan : "week";
    const offset = span === "all" ? 0 : Math.max(0, parseInt(requestedOffset) || 0);
    updateChildren(
      controls,
      renderPeriodButtons(span, offset),
      renderButtonGroup("Period", SPANS, span, (selectedSpan) => navigateToPeriod(selectedSpan, 0)),
    );
    const loadId = ++latestLoadId;
    const summary = await getJson(`history?span=${span}&back=${offset}`);
    if (loadId !== latestLoadId) return;
    const { totals } = summary;
    updateChildren(title, summary.label);
    updateChildren(
      tiles,
      renderMoneyTile(totals),
      renderTokensTile(totals),
      renderPercentTile("Share saved", totals),
      renderPaidTile(totals),
    );
    updateChildren(details, renderBreakdown(summary));
    const [moneyChart, tokenChart] = charts;
    moneyChart.updateSeries(summary.series, labelUsd("Money", totals.subscription_calls > 0));
    tokenChart.updateSeries(summary.series);
  }

  return { node, updatePage };
}

function renderPaidTile(totals) {
  const failed = totals.failed ? `; ${formatCount(totals.failed)} failed` : "";
  return renderTile(
    totals.subscription_calls ? labelUsd("Cost", true) : "Paid",
    formatTotalUsd(totals.cost_usd + totals.spend_usd, totals),
    `for ${formatPlural(totals.conversations, "conversation")}${failed}`,
  );
}

function navigateToPeriod(span, offset) {
  location.hash = `savings/${span}/${offset}`;
}

function renderPeriodButtons(span, offset) {
  const renderButton = (label, text, targetOffset) => {
    const isEnabled = span !== "all" && targetOffset >= 0;
    const attributes = {
      "aria-label": label,
      "aria-disabled": !isEnabled,
      "data-key": label,
      "data-to": `${span} ${targetOffset}`,
    };
    return createElement(
      "button",
      { ...attributes, onclick: () => isEnabled && navigateToPeriod(span, targetOffset) },
      text,
    );
  };
  return createElement(".choice", renderButton("Earlier", "←", offset + 1), renderButton("Later", "→", offset - 1));
}
