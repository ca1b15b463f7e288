// One compaction: what it removed, and the indexes that the model received instead.

import { getJson } from "./api.js";
import { renderMutedText } from "./components.js";
import { renderVisibleText } from "./diff-view.js";
import { createElement, renderInlineCode, updateChildren } from "./dom.js";
import { formatCompact, formatCount, formatPlural, formatTimestamp, formatUsd } from "./format.js";

const REASON_DESCRIPTIONS = {
  "cache expired": "The cache had expired, so the history had to be written again anyway.",
  "read cost": "Reading the old history had cost as much as writing a compacted one.",
};

/** Return a collapsible element for `compaction`. Its indexes are fetched when it is first opened. */
export function renderCompaction(compaction, isSubscription, isOpen) {
  const indexes = createElement(".rows.indexes");
  const summary = createElement(
    "summary",
    createElement("b", `${formatCompact(compaction.tokens_before)} → ${formatCompact(compaction.tokens_after)} tokens`),
    createElement("span.badge.info", compaction.reason),
    createElement("span.quiet", formatTimestamp(compaction.at)),
  );
  const description = renderMutedText(
    describeCompaction(compaction, isSubscription),
    " ",
    createElement("a", { href: `#requests/${compaction.request}` }, `Request #${compaction.request}`),
  );
  const node = createElement("details.compaction", summary, description, indexes);
  async function showIndexes() {
    const report = getJson(`requests/${compaction.request}/compaction`);
    updateChildren(
      indexes,
      await report.then(renderIndexes, (error) => renderMutedText(renderInlineCode(error.message))),
    );
  }
  node.addEventListener("toggle", showIndexes, { once: true });
  node.open = isOpen;
  return node;
}

function describeCompaction(
  { reason, call_count: callCount, thinking_tokens: thinkingTokens, write_usd: writeUsd },
  isSubscription,
) {
  const thinking = thinkingTokens ? ` and about ${formatCount(thinkingTokens)} tokens of thinking` : "";
  const sentences = [
    `Removed ${formatPlural(callCount, "tool call")} with results${thinking}.`,
    REASON_DESCRIPTIONS[reason],
    writeUsd > 0 && `The extra cache write cost ${formatUsd(writeUsd)}${isSubscription ? " (API-equivalent)" : ""}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

function renderIndexes({ is_stored: isStored, indexes }) {
  if (!isStored) return renderMutedText("Its index was purged or has expired.");
  const attributes = { tabindex: 0, role: "group", "aria-label": "Index as sent" };
  const text = indexes.map((index) => index.text).join("\n\n");
  return text && createElement("pre.index", attributes, renderVisibleText(text));
}
