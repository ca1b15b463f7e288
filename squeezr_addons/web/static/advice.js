// The "What else to do" page: cache misses and unused definitions, with remedies. The URL fragment is #advice/SPAN.

import { getJson, getOptionalJson } from "./api.js";
import { renderButtonGroup, renderCard, renderMutedText, renderTokenRequiredNote } from "./components.js";
import { createElement, renderInlineCode, updateChildren } from "./dom.js";
import { formatCompact, formatCount, formatPlural, formatSubtotalUsd, formatUsd, labelUsd } from "./format.js";
import { SPANS } from "./savings.js";
import { renderCacheAdvice } from "./summary.js";

export function createAdvicePage() {
  const controls = createElement(".switches");
  const cards = createElement(".grid.two.top-aligned");
  const node = createElement(
    ".rows",
    createElement(".heading", createElement("h1", "What else to do"), controls),
    cards,
  );
  let latestSpan;

  async function updatePage({ stats }, [requestedSpan]) {
    const span = SPANS.some(([name]) => name === requestedSpan) ? requestedSpan : "month";
    latestSpan = span;
    const selectSpan = (selectedSpan) => (location.hash = `advice/${selectedSpan}`);
    updateChildren(controls, renderButtonGroup("Period", SPANS, span, selectSpan));
    const [summary, report] = await Promise.all([getJson(`history?span=${span}`), getOptionalJson("unused")]);
    if (span !== latestSpan) return;
    updateChildren(cards, renderMissCard(summary), renderUnusedCard(report?.unused, stats.all_time));
  }

  return { node, updatePage };
}

function renderMissCard(summary) {
  const { label, misses, remedies, totals } = summary;
  const renderMiss = ([cause, { count, tokens, usd }]) =>
    renderRemedy(
      cause,
      formatSubtotalUsd(usd, totals),
      `${formatPlural(count, "miss", "misses")}, ${formatCompact(tokens)} tokens`,
      remedies[cause],
    );
  const rows = Object.entries(misses).sort(([, first], [, second]) => second.usd - first.usd);
  return renderCard(
    "Cache misses",
    renderMutedText(`${label}. ${labelUsd("Extra cost", totals.subscription_calls > 0)} by cause.`),
    rows.length ? createElement("ul.remedies", rows.map(renderMiss)) : createElement("p", "No misses."),
    renderCacheAdvice(summary),
    rows.length > 0 &&
      createElement("a", { href: "#requests?outcome=miss", "data-key": "misses" }, "Show requests with a miss"),
  );
}

function renderUnusedCard(definitions, totals) {
  const title = "Unused MCP servers, tools and skills";
  if (!definitions) return renderCard(title, renderTokenRequiredNote());
  const renderDefinition = ({ kind, name, client, tokens, calls, monthly_usd: monthlyUsd, remedy }) =>
    renderRemedy(
      name,
      formatUsd(monthlyUsd || null),
      `${kind} in ${client}, about ${formatCount(tokens)} tokens in each of ${formatPlural(calls, "call")}`,
      remedy,
    );
  const costLabel = labelUsd("Estimated monthly cost", totals.subscription_calls > 0);
  return renderCard(
    title,
    renderMutedText(`Sent in the last 30 days and never used. ${costLabel}.`),
    definitions.length
      ? createElement("ul.remedies", definitions.map(renderDefinition))
      : createElement("p", "None found."),
  );
}

function renderRemedy(name, cost, details, remedy) {
  return createElement(
    "li",
    createElement("b", name),
    createElement("b.number", cost),
    renderMutedText(details),
    remedy && createElement("p", renderInlineCode(remedy)),
  );
}
