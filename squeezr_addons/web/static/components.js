// UI components that several pages use.

import { createElement, renderInlineCode } from "./dom.js";
import { formatCompact, formatCount, formatUsd } from "./format.js";

const MAX_BARS = 7;
const MIN_DISPLAYED_USD = 0.00005;

export const renderCard = (title, ...children) => createElement("section.card", createElement("h2", title), children);
export const renderMutedText = (...children) => createElement("p.quiet", children);
export const renderTokenRequiredNote = () =>
  renderMutedText(renderInlineCode("Shown only in a tab that `squeezr dashboard` has opened."));
export const renderSignedValue = (amount, text) => createElement(amount < 0 ? "span.loss" : "span", text);

export const renderLegend = (entries) =>
  createElement(
    "ul.legend.inline",
    entries.map(([name, className]) => createElement("li", createElement(`i.${className}`), name)),
  );

export function renderTile(label, value, note, amount = 0) {
  return createElement(
    "section.card.tile",
    { "aria-label": label },
    createElement("h2", label),
    createElement("p.figure", renderSignedValue(amount, value)),
    renderMutedText(note),
  );
}

export function renderDefinitionList(pairs) {
  return createElement(
    "dl.facts",
    pairs
      .filter(Boolean)
      .map(([name, value]) => createElement("div", createElement("dt", name), createElement("dd", value))),
  );
}

/** Return a table whose first column holds names and whose other columns hold numbers. */
export function renderTable(headings, rows) {
  const renderRow = (tag, [name, ...values]) =>
    createElement(
      "tr",
      createElement(`${tag}.name`, { title: name.textContent ?? name }, name),
      values.map((value) => createElement(`${tag}.number`, value)),
    );
  return createElement(
    ".scrolls",
    createElement(
      "table",
      createElement("thead", renderRow("th", headings)),
      createElement(
        "tbody",
        rows.map((row) => renderRow("td", row)),
      ),
    ),
  );
}

/** Return a bar chart of `rows`, which are {name, size, note} in descending order of size. */
export function renderBars(rows, emptyMessage) {
  if (!rows.length) return renderMutedText(emptyMessage);
  const maxSize = Math.max(1, ...rows.map((row) => Math.abs(row.size)));
  const renderBar = ({ name, size, note }) =>
    createElement(
      "li",
      createElement(size ? "span.name" : "span.name.wide", { title: name }, name),
      size !== 0 &&
        createElement(
          "span.number",
          { title: `${formatCount(size)} tokens` },
          renderSignedValue(size, formatCompact(size)),
        ),
      createElement("span.number.quiet", note),
      size !== 0 &&
        createElement(
          ".track",
          createElement(size < 0 ? ".bar.lost" : ".bar", { style: { width: `${(100 * Math.abs(size)) / maxSize}%` } }),
        ),
    );
  return createElement("ul.bars", rows.map(renderBar));
}

/** Return a bar chart of `savings`, {tokens, usd} by name. The smallest gains share one row; losses never do. */
export function renderSavingBars(savings) {
  const sorted = Object.entries(savings).sort(([, first], [, second]) => second.tokens - first.tokens);
  const gains = sorted.filter(([, saving]) => saving.tokens > 0);
  const losses = sorted.filter(([, saving]) => saving.tokens <= 0);
  if (gains.length > MAX_BARS) {
    const remainder = gains.splice(MAX_BARS - 1);
    const sumField = (field) => remainder.reduce((total, [, saving]) => total + saving[field], 0);
    gains.push([`${remainder.length} more`, { tokens: sumField("tokens"), usd: sumField("usd") }]);
  }
  const buildRow = ([name, { tokens, usd }]) => ({
    name,
    size: tokens,
    note: Math.abs(usd) >= MIN_DISPLAYED_USD ? renderSignedValue(usd, formatUsd(usd)) : "",
  });
  return renderBars([...gains, ...losses].map(buildRow), "Nothing was saved or lost.");
}

/** Return a stacked bar and its legend. `segments` are [name, tokens, colorClass]. */
export function renderStackedBar(segments) {
  const visibleSegments = segments.filter(([, tokens]) => tokens > 0);
  const renderSegment = ([name, tokens, colorClass]) =>
    createElement(`.${colorClass}`, { title: name, style: { flexGrow: tokens } });
  const renderLegendItem = ([name, tokens, colorClass]) =>
    createElement(
      "li",
      createElement(`i.${colorClass}`),
      createElement("span.name", { title: name }, name),
      createElement("span.number", formatCount(tokens)),
    );
  return [
    createElement(".stack", visibleSegments.map(renderSegment)),
    createElement("ul.legend", visibleSegments.map(renderLegendItem)),
  ];
}

export const renderCacheBar = (read, written, uncached) =>
  renderStackedBar([
    ["Read from the cache", read, "c0"],
    ["Written to it", written, "c1"],
    ["Not cached", uncached, "c7"],
  ]);

/** Return a group of buttons in which `selectedValue` is pressed. `options` are [value, text, title]. */
export function renderButtonGroup(label, options, selectedValue, onSelect) {
  const renderButton = ([value, text, title]) =>
    createElement(
      "button",
      {
        "aria-pressed": value === selectedValue,
        "data-key": `${label} ${value}`,
        title,
        onclick: () => onSelect(value),
      },
      text,
    );
  return createElement(".choice", { role: "group", "aria-label": label }, options.map(renderButton));
}
