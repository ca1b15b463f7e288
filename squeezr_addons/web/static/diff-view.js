// Side-by-side diff of a block as it was received and as it was sent.

import { renderMutedText } from "./components.js";
import { createElement, renderInlineCode } from "./dom.js";

const DIFF_TIMEOUT_MS = 300;
const MAX_UNCOLLAPSED_LINES = 16;
const MAX_ALIGNED_LINES = 1000;
// Lines are compared without their line number or path prefix, which some rules remove.
const LINE_PREFIX = /^\s*(?:[^\s:]{1,300}[:-](?=\d+[:-]))?(?:\d+(?:[\t→:|-]|$))?\s*/;
// Terminal escape sequences: CSI, OSC, character set selection, and those of two characters.
const ESCAPE_SEQUENCE = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;
// Control characters other than tab, LF and the CR of a CRLF, and the characters that reorder text.
const CONTROL_CHARACTER = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)/g;
const INVISIBLE_TEXT = new RegExp(`(${ESCAPE_SEQUENCE.source}|${CONTROL_CHARACTER.source})`);

export function renderSideBySideDiff({ received, sent, cut: isTruncated, original_ids: originalIds }) {
  const rows = alignLines(received.split("\n"), sent.split("\n")).map(renderHunk);
  const heading = createElement(
    ".pair.sides",
    createElement("span", received ? "As received" : "As received (not stored)"),
    createElement("span", "As sent"),
  );
  const expandHint = originalIds.length ? ` \`squeezr expand ${originalIds[0]}\` prints the original.` : "";
  return createElement(
    "div",
    createElement(".compare", { tabindex: 0, role: "group", "aria-label": "Before and after" }, heading, rows),
    isTruncated && renderMutedText(renderInlineCode(`This block is too long to show whole.${expandHint}`)),
  );
}

/** Return the rows of a hunk. Matching lines get a row each, so that wrapping does not misalign the two sides. */
function renderHunk([left, right, isMatch]) {
  if (!isMatch) return createElement(".pair", renderDiffSide(left, "gone"), renderDiffSide(right, "new"));
  if (left.length > MAX_ALIGNED_LINES) return renderMatchingLines(left, right);
  return left.map((line, index) => renderMatchingLines([line], [right[index]]));
}

function renderMatchingLines(left, right) {
  const hasKeptControls = INVISIBLE_TEXT.test(joinLines(right));
  return createElement(".pair", renderDiffSide(left, hasKeptControls ? "" : "stripped"), renderDiffSide(right, ""));
}

/** Return `text` as a list of children in which escape sequences and control characters are spelled out. */
export function renderVisibleText(text) {
  const escapeCharacter = (character) => {
    const hex = character.charCodeAt(0).toString(16);
    return hex.length > 2 ? `\\u${hex}` : `\\x${hex.padStart(2, "0")}`;
  };
  const renderPart = (part, index) =>
    index % 2 ? createElement("span.control", part.replace(CONTROL_CHARACTER, escapeCharacter)) : part;
  return text.split(INVISIBLE_TEXT).map(renderPart);
}

const joinLines = (lines) => lines.map((line) => `${line}\n`).join("");

/** Return what a terminal would show of `line`, without its prefix and trailing whitespace. */
function normalizeLine(line) {
  const visibleText = line.replace(ESCAPE_SEQUENCE, "").trimEnd().split("\r").at(-1);
  return visibleText.replace(LINE_PREFIX, "");
}

/** Return the aligned hunks of `left` and `right`, each as [left lines, right lines, isMatch]. */
function alignLines(left, right) {
  const edits = Diff.diffArrays(left.map(normalizeLine), right.map(normalizeLine), { timeout: DIFF_TIMEOUT_MS });
  if (!edits) return [[left, right, false]];
  const hunks = [];
  for (const { added, removed, count } of edits) {
    const hunk = [added ? [] : left.splice(0, count), removed ? [] : right.splice(0, count), !added && !removed];
    if (added && hunks.at(-1)?.[2] === false) hunks.at(-1)[1] = hunk[1];
    else hunks.push(hunk);
  }
  return hunks;
}

/** Return one side of a hunk. A long range of removed lines is collapsed, so that the sent text stays in view. */
function renderDiffSide(lines, className) {
  const renderLines = (selectedLines) => renderVisibleText(joinLines(selectedLines));
  if (className !== "gone" || lines.length <= MAX_UNCOLLAPSED_LINES)
    return createElement(`pre.${lines.length ? className : ""}`, renderLines(lines));
  const collapsedLines = lines.slice(MAX_UNCOLLAPSED_LINES / 2);
  return createElement(
    "pre.gone",
    renderLines(lines.slice(0, -collapsedLines.length)),
    createElement(
      "details",
      createElement("summary", `${collapsedLines.length} more lines`),
      renderLines(collapsedLines),
    ),
  );
}
