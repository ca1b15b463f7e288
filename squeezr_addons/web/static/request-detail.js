// Detail view of one request: its context composition, cache usage and rewritten blocks.

import { getJson } from "./api.js";
import { renderCompaction } from "./compaction.js";
import {
  renderCacheBar,
  renderCard,
  renderDefinitionList,
  renderMutedText,
  renderSavingBars,
  renderSignedValue,
  renderStackedBar,
  renderTokenRequiredNote,
} from "./components.js";
import { renderSideBySideDiff, renderVisibleText } from "./diff-view.js";
import { createElement, renderInlineCode, showToast } from "./dom.js";
import {
  formatCount,
  formatPercent,
  formatPlural,
  formatTimestamp,
  formatUsd,
  labelUsd,
  UNKNOWN_VALUE,
} from "./format.js";

const COLOR_COUNT = 8;
const PREVIEW_CHARS = 60;
const MISS_DESCRIPTIONS = {
  "idle expiry": "The cache had expired since the call before",
  "model switch": "Each model has a cache of its own, and the model changed",
  "tools changed": "The client changed its list of tools, which comes first in the prompt",
  "system changed": "The client changed its system prompt",
  "message changed": "The client changed an earlier message",
  "context editing": "The provider cleared old content, as the client asked",
  Squeezr: "Squeezr changed the prompt",
  provider: "The provider did not use its cache",
};

export function getRequestTitle(record) {
  if (record.kind === "call") return record.model || "Model call";
  return record.kind === "spend" ? `Squeezr's own call: ${record.purpose}` : `Result from the ${record.purpose}`;
}

/** Return true if the saving of `record` is known. A failed call has none. */
export const hasSaving = (record) => record.status < 400 && record.tokens_after > 0;

/** Return the cards of `record`, a row of a search. `remedies` has the remedy for each cause of a cache miss. */
export async function loadRequestDetail(record, remedies) {
  const { id, compaction } = record;
  const [{ changes }, carried] = await Promise.all([getJson(`requests/${id}/changes`), loadCarriedChanges(id)]);
  return [
    renderRequestHeader(record),
    createElement(
      ".grid.three",
      renderContextCard(record),
      renderCacheCard(record, remedies),
      renderCard(
        "Saved, in old and new blocks",
        record.status >= 400 ? renderMutedText("A failed call saves nothing.") : renderSavingBars(record.by_technique),
      ),
    ),
    compaction &&
      renderCard(
        "Compaction",
        renderCompaction({ ...compaction, request: id, at: record.at }, record.subscription, true),
      ),
    renderCard("Rewritten in this request", renderChangeList(changes, record)),
    renderUnchangedCard(record, changes),
    carried.length > 0 && renderCard("Carried from earlier requests, newest first", carried),
  ].filter(Boolean);
}

function renderRequestHeader(record) {
  const originNames = [record.client, record.project].filter((name) => name && name !== "unknown");
  const formatSize = (tokens) =>
    tokens > 0 ? `${record.is_estimated ? "~" : ""}${formatCount(tokens)}` : UNKNOWN_VALUE;
  const savedUsd = record.usd === null || record.status >= 400 ? null : record.saved_usd;
  const conversationLink = record.conversation && [
    " · ",
    createElement("a", { href: `#conversations/${record.conversation}` }, "Conversation"),
  ];
  return createElement(
    "section.card.headline",
    createElement(
      ".heading",
      createElement("h2.name", getRequestTitle(record)),
      renderMutedText([`#${record.id}`, ...originNames, formatTimestamp(record.at)].join(" · "), conversationLink),
    ),
    record.status >= 400 && createElement("p.notice", describeFailure(record)),
    renderDefinitionList([
      ["Received", formatSize(record.tokens_before)],
      ["Sent", formatSize(record.tokens_after)],
      [
        "Saved",
        hasSaving(record) ? renderSignedValue(record.saved_pct, formatPercent(record.saved_pct)) : UNKNOWN_VALUE,
      ],
      [labelUsd("Cost", record.subscription), formatUsd(record.usd)],
      [labelUsd("Money saved", record.subscription), renderSignedValue(savedUsd, formatUsd(savedUsd))],
    ]),
  );
}

function describeFailure(record) {
  if (!record.binding_error) return `The call failed with status ${record.status}.`;
  return "The provider refused this call: its signed thinking belongs to a history that differs from the one sent.";
}

function renderContextCard(record) {
  if (!record.context) return renderCard("What fills the context", renderTokenRequiredNote());
  const parts = Object.entries(record.context).sort(([, first], [, second]) => second - first);
  if (!parts.length)
    return renderCard("What fills the context", renderMutedText("Known only for a model call that was answered."));
  if (parts.length > COLOR_COUNT) {
    const remainder = parts.splice(COLOR_COUNT - 1);
    parts.push([`${remainder.length} more`, remainder.reduce((total, [, tokens]) => total + tokens, 0)]);
  }
  return renderCard(
    "What fills the context",
    renderStackedBar(parts.map((part, index) => [...part, `c${index}`])),
    renderMutedText("Tokens as sent; the split is an estimate."),
  );
}

function renderCacheCard({ usage, miss }, remedies) {
  const read = usage.cache_read ?? 0;
  const written = (usage.cache_write ?? 0) + (usage.cache_write_long ?? 0);
  const bar = renderCacheBar(read, written, usage.uncached);
  if (miss) {
    const notice = createElement("p.notice", createElement("b", `Miss: ${miss.cause}. `), describeCacheMiss(miss));
    return renderCard("Prompt cache", bar, notice, renderMutedText(renderInlineCode(remedies[miss.cause] ?? "")));
  }
  if (read) return renderCard("Prompt cache", bar, renderMutedText("No miss."));
  const message = written ? "Nothing was cached before this call." : "The provider reported no cache use.";
  return renderCard("Prompt cache", bar, renderMutedText(message));
}

function describeCacheMiss({ cause, detail, tokens, usd }) {
  const extraCost = usd ? `, for ${formatUsd(usd)} more` : "";
  return `${MISS_DESCRIPTIONS[cause] ?? cause}${detail ? ` (${detail})` : ""}. ${formatCount(tokens)} tokens were billed as uncached${extraCost}.`;
}

/** Return a card with the command or path of each new result that is not among `changes`, or null without any. */
function renderUnchangedCard({ blocks, left_alone: skipCounts }, changes) {
  const unchangedBlocks = blocks.filter((block) => block.tool);
  for (const { tool, label } of changes) {
    const index = unchangedBlocks.findIndex((block) => block.tool === tool && block.label === label);
    if (index >= 0) unchangedBlocks.splice(index, 1);
  }
  const reasons = Object.entries(skipCounts).map(([reason, count]) => `${reason} (${count})`);
  if (!unchangedBlocks.length && !reasons.length) return null;
  const renderBlock = ({ tool, label }) =>
    createElement("li", createElement("b", tool), createElement("code.label", label));
  return renderCard(
    "Other new results",
    unchangedBlocks.length > 0 && createElement("ul.blocks", unchangedBlocks.map(renderBlock)),
    reasons.length > 0 && renderMutedText(`Sent unchanged: ${reasons.join(", ")}.`),
  );
}

function renderChangeList(changes, { shortened: rewriteCount }) {
  if (!changes.length && !rewriteCount) return renderMutedText("No new block was rewritten.");
  const missingCount = rewriteCount - changes.length;
  return [
    changes.map((change, index) => renderChange(change, index === 0)),
    missingCount > 0 &&
      renderMutedText(
        `Not shown: ${formatPlural(missingCount, "rewritten block")} whose text was purged, has expired or is not linked to this record.`,
      ),
  ];
}

function renderChange(change, isOpen) {
  const ruleBadges = Object.entries(change.saved).map(([rule, tokens]) => [
    createElement("wbr"),
    createElement("span.badge", `${rule}: ${formatCount(tokens)} tokens`),
  ]);
  const preview = (change.received || change.sent).trimStart().slice(0, PREVIEW_CHARS);
  const subject = change.label
    ? createElement("code.label", change.label)
    : createElement("span.quiet", renderVisibleText(preview));
  const block = createElement(
    "details.change",
    createElement("summary", createElement("b", change.tool || "Text"), subject, ruleBadges),
  );
  block.addEventListener("toggle", () => block.append(renderSideBySideDiff(change)), { once: true });
  block.open = isOpen;
  return block;
}

/** Return one page of the blocks rewritten in earlier requests, from `offset`. A conversation can have hundreds. */
async function loadCarriedChanges(id, offset = 0) {
  const { changes, total } = await getJson(`requests/${id}/carried?skip=${offset}`);
  const loadedCount = offset + changes.length;
  const moreButton = createElement(
    "button",
    { onclick: () => loadNextPage().catch((error) => showToast(error.message)) },
    "Show older blocks",
  );
  async function loadNextPage() {
    const olderChanges = await loadCarriedChanges(id, loadedCount);
    if (!moreButton.isConnected) return;
    moreButton.replaceWith(...olderChanges);
    olderChanges[0]?.firstChild.focus();
  }
  return [...changes.map((change) => renderChange(change, false)), ...(loadedCount < total ? [moreButton] : [])];
}
