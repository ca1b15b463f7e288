// The charts: a period's time series as stacked bars, and a conversation's prompt sizes as lines.

import { renderLegend, renderMutedText } from "./components.js";
import { createElement, updateChildren } from "./dom.js";
import { formatCompact, formatCount, formatTimestamp, formatUsd } from "./format.js";

const MEASURES = {
  tokens: {
    formatExact: formatCount,
    formatShort: formatCompact,
    datasets: [
      ["Sent", (point) => point.tokens_after],
      ["Saved", (point) => point.tokens_saved],
    ],
  },
  money: {
    formatExact: formatUsd,
    formatShort: (usd) => (Number.isInteger(usd) ? `$${formatCompact(usd)}` : formatUsd(usd)),
    datasets: [
      ["Paid", (point) => (point.is_priced ? point.cost_usd + point.spend_usd : null)],
      ["Saved", (point) => (point.is_priced ? point.net_usd : null)],
    ],
  },
};
const SERIES_COLORS = ["--sent", "--accent"];
const PROMPT_LEGEND = [
  ["Without Squeezr (estimated)", "baseline"],
  ["With Squeezr", "c0"],
  ["Compaction", "diamond"],
  ["Cache miss", "triangle"],
];

// Chart.js asks for a color once per point. This listener precedes those that redraw the charts.
const colorCache = new Map();
addEventListener("theme", () => colorCache.clear());

export function createSeriesChart(measureName, title) {
  const measure = MEASURES[measureName];
  const canvas = createElement("canvas", { role: "img", "aria-label": title });
  const legend = createElement("div");
  const heading = createElement("h2", title);
  const node = createElement(
    "section.card",
    createElement(".heading", heading, legend),
    createElement(".chart", canvas),
  );
  let chart;

  function updateSeries(series, displayedTitle = title) {
    const [[sentName], [savedName, getSaving]] = measure.datasets;
    const lossEntries = series.some((point) => getSaving(point) < 0) ? [["Lost", "lost"]] : [];
    updateChildren(heading, displayedTitle);
    updateChildren(legend, renderLegend([[sentName, "sent"], [savedName, "c0"], ...lossEntries]));
    const getBarColor = ({ raw, datasetIndex }) => resolveColor(raw < 0 ? "--loss" : SERIES_COLORS[datasetIndex]);
    chart ??= new Chart(canvas, { type: "bar", options: buildChartOptions(measure) });
    chart.data.labels = series.map((point) => formatTickLabel(point.label));
    chart.data.datasets = measure.datasets.map(([label, getValue]) => ({
      label,
      data: series.map(getValue),
      backgroundColor: getBarColor,
      hoverBackgroundColor: getBarColor,
      borderRadius: 3,
      maxBarThickness: 44,
    }));
    chart.update();
    // The canvas's fallback content gives the values to screen readers.
    const describePoint = (point) =>
      measure.datasets.map(([name, getValue]) => `${name} ${measure.formatExact(getValue(point))}`).join(", ");
    updateChildren(
      canvas,
      series
        .filter((point) => point.tokens_after)
        .map((point) => createElement("p", `${point.label}: ${describePoint(point)}`)),
    );
  }

  addEventListener("theme", () => chart?.update());
  return { node, updateSeries };
}

/** Return the chart of a conversation's prompt size per call. A click on it opens the nearest request. */
export function createPromptChart() {
  const title = "Prompt tokens per call";
  const canvas = createElement("canvas", { role: "img", "aria-label": title });
  const note = createElement("div");
  const node = createElement(
    "section.card",
    createElement(".heading", createElement("h2", title), renderLegend(PROMPT_LEGEND)),
    createElement(".chart", canvas),
    note,
  );
  let chart;

  /** Draw `calls`, which are the latest of the conversation's `callCount` calls. */
  function updateCalls(calls, callCount) {
    chart ??= new Chart(canvas, { type: "line", options: buildPromptChartOptions() });
    const omittedCount = Math.max(0, callCount - calls.length);
    const points = calls
      .map((call, index) => ({ x: omittedCount + index + 1, call }))
      .filter(({ call }) => !call.outcomes.includes("failed"));
    chart.data.datasets = buildPromptDatasets(points);
    chart.update();
    note.hidden = !omittedCount;
    updateChildren(
      note,
      renderMutedText(`The latest ${formatCount(calls.length)} of ${formatCount(callCount)} calls.`),
    );
    updateChildren(canvas, points.length > 0 && describeCall(points.at(-1).call).join(". "));
  }

  addEventListener("theme", () => chart?.update());
  return { node, updateCalls };
}

function buildPromptDatasets(points) {
  const buildDataset = (label, cssVariable, selectedPoints, getTokens, style) => {
    const getColor = () => resolveColor(cssVariable);
    const data = selectedPoints.map((point) => ({ ...point, y: getTokens(point.call) }));
    return { label, data, borderColor: getColor, backgroundColor: getColor, clip: false, ...style };
  };
  const selectPoints = (outcome) => points.filter(({ call }) => call.outcomes.includes(outcome));
  const getSentTokens = (call) => call.tokens_after;
  const lineStyle = { borderWidth: 2, borderJoinStyle: "round", pointRadius: points.length === 1 ? 3 : 0 };
  const markerStyle = { showLine: false, pointRadius: 6, pointHoverRadius: 8 };
  // Chart.js draws the first dataset on top.
  return [
    buildDataset("Compaction", "--info", selectPoints("compaction"), getSentTokens, {
      ...markerStyle,
      pointStyle: "rectRot",
    }),
    buildDataset("Cache miss", "--miss", selectPoints("miss"), () => 0, { ...markerStyle, pointStyle: "triangle" }),
    buildDataset("With Squeezr", "--accent", points, getSentTokens, lineStyle),
    buildDataset("Without Squeezr", "--quiet", points, (call) => call.tokens_before, lineStyle),
  ];
}

function buildPromptChartOptions() {
  const options = buildChartOptions(MEASURES.tokens);
  const { x, y } = options.scales;
  Object.assign(x, { type: "linear", stacked: false, bounds: "data" });
  Object.assign(x.ticks, { precision: 0, padding: 8 });
  Object.assign(y, { stacked: false, beginAtZero: true });
  options.interaction = { mode: "nearest", axis: "x", intersect: false };
  options.plugins.tooltip = {
    displayColors: false,
    filter: (_, index) => index === 0,
    callbacks: {
      title: ([item]) => item && `Call ${formatCount(item.raw.x)}, ${formatTimestamp(item.raw.call.at)}`,
      label: (item) => describeCall(item.raw.call),
    },
  };
  options.onClick = (_, [element], chart) => {
    if (element) location.hash = `requests/${chart.data.datasets[element.datasetIndex].data[element.index].call.id}`;
  };
  return options;
}

function describeCall(call) {
  return [
    `Without Squeezr: about ${formatCount(call.tokens_before)} tokens`,
    `With Squeezr: ${formatCount(call.tokens_after)} tokens`,
    call.outcomes.includes("compaction") && "Compaction",
    call.miss && `Cache miss: ${call.miss.cause}`,
  ].filter(Boolean);
}

function buildChartOptions(measure) {
  const getTextColor = () => resolveColor("--quiet");
  const getGridColor = () => resolveColor("--line");
  return {
    animation: false,
    maintainAspectRatio: false,
    interaction: { mode: "index", intersect: false },
    plugins: {
      legend: { display: false },
      tooltip: { callbacks: { label: (item) => ` ${item.dataset.label}: ${measure.formatExact(item.raw)}` } },
    },
    scales: {
      x: {
        stacked: true,
        grid: { display: false },
        border: { display: false },
        ticks: { color: getTextColor, maxRotation: 0, autoSkipPadding: 16 },
      },
      y: {
        stacked: true,
        grid: { color: getGridColor },
        border: { display: false },
        ticks: { color: getTextColor, maxTicksLimit: 5, callback: (value) => measure.formatShort(value) },
      },
    },
  };
}

/** Return the axis text for `label`, which is an hour (2027-01-02T16), a day or a month. */
function formatTickLabel(label) {
  const [day, hour] = label.split("T");
  if (hour) return `${hour}:00`;
  const [year, month, date] = day.split("-").map(Number);
  const dateFormat = date ? { month: "short", day: "numeric" } : { month: "short", year: "numeric" };
  return new Date(year, month - 1, date ?? 1).toLocaleDateString("en-US", dateFormat);
}

/** Return the computed color of `cssVariable`. A canvas cannot resolve light-dark(), so a temporary element does. */
function resolveColor(cssVariable) {
  if (!colorCache.has(cssVariable)) colorCache.set(cssVariable, computeColor(cssVariable));
  return colorCache.get(cssVariable);
}

function computeColor(cssVariable) {
  const probe = document.body.appendChild(createElement("i", { style: { color: `var(${cssVariable})` } }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}
