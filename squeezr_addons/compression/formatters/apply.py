"""Replaces the lines that formatters match by markers. Every other line stays unchanged."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from squeezr_addons.compression import validation
from squeezr_addons.compression.formatters.catalog import BuiltinFormatter, FormatterSelection, select_formatters
from squeezr_addons.compression.formatters.rules import PARSERS, FormatterMatcher, Span
from squeezr_addons.compression.markers import format_count, format_marker, has_markers
from squeezr_addons.compression.text_scan import Deadline, count_tokens, sample_evenly
from squeezr_addons.compression.tool_calls import CallInfo
from squeezr_addons.config.schema import Formatter

MAX_LINE_LENGTH = 1000
"""Patterns see only this many characters of a line, which keeps their cost linear. A longer line is never hidden."""
_MAX_COMMAND_LENGTH = 4000
_SAMPLE_LINE_COUNT = 1500
_CRASH_CONTEXT_LINES = 5
_MIN_SAVED_TOKENS = 8
_ALWAYS_REPLACE_LENGTH = 1000
"""Hidden text of this many characters is replaced without counting its tokens."""

_STREAM_LABEL = re.compile(
    r"(?P<job>[^\t]++\t[^\t]++\t(?=\ufeff?\d{4}-))?(?:\ufeff?\d{4}-\d\d-\d\dT[\d:.]++Z )?"  # GitHub Actions
    r"(?P<task>\[(?!info\]|warn|error\]|debug\]|success\]|notice\]|gw\d)[a-z][\w:./-]*+\] "  # mise, concurrently
    r"|[@\w/.-]++[: ](?:test|build|lint|check|typecheck)(?:[:-][\w-]++)*+: "  # turbo, pnpm -r
    r"|[a-z][\w.-]*[-_]\d++ ++\| "  # Compose
    r"|  [a-z][\w:-]*+ – "  # hk
    r"|#\d++ (?=\d++\.\d++ ))?(?(task)(?:(?<=\d )\d++\.\d++ )?)"  # BuildKit
)

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Stream:
    """One program's lines, without the label that a task runner or a CI service put before them."""

    indexes: list[int] = field(default_factory=list)
    """The index of each line in the whole output."""
    lines: list[str] = field(default_factory=list)


def format_output(
    text: str,
    call: CallInfo,
    original_id: str,
    exit_code: int | None,
    user_formatters: Sequence[Formatter] = (),
    *,
    can_sample: bool = True,
) -> str | None:
    """Return `text` with its routine lines replaced by markers, or None if no formatter recognizes it.

    A recognized text is returned unchanged if no marker would save tokens. Without `can_sample`, only noise is hidden.
    """
    if has_markers(text):
        return None
    lines = validation.get_protected_lines(text).lines
    try:
        hidden_labels = find_hidden_lines(lines, call, exit_code, user_formatters, can_sample=can_sample)
    except TimeoutError:
        logger.warning("a pattern in [[formatters.custom]] is too slow, so no formatter was applied to this output")
        return None
    if hidden_labels is None:
        return None
    for index in _find_hidden_headings(lines, hidden_labels):
        del hidden_labels[index]
    return replace_hidden_lines(lines, hidden_labels, original_id)


def _find_hidden_headings(lines: list[str], hidden_labels: dict[int, str]) -> set[int]:
    """Return the hidden lines under which a visible line is indented, such as the test file of a console message."""
    heading_indexes = set()
    heading_index = -1
    for index, line in enumerate(lines):
        if line[:2].strip() and not line.startswith("\t"):
            heading_index = index
        elif line.strip() and index not in hidden_labels and hidden_labels.get(heading_index):
            heading_indexes.add(heading_index)
    return heading_indexes


def find_hidden_lines(
    lines: list[str],
    call: CallInfo,
    exit_code: int | None,
    user_formatters: Sequence[Formatter] = (),
    *,
    can_sample: bool = True,
) -> dict[int, str] | None:
    """Map the index of each line to hide to the label of the span that starts there, or to "".

    Return None if no formatter recognizes `lines`.
    """
    selection = select_formatters(call, user_formatters)
    selection.can_sample = can_sample
    deadline = Deadline()
    by_command = [FormatterMatcher(formatter, deadline) for formatter in selection.by_command]
    by_shape = [FormatterMatcher(formatter, deadline) for formatter in selection.by_shape]
    if len(lines) > _SAMPLE_LINE_COUNT:
        # A match that is too rare to be in the sample does not justify searching every line.
        sample = [line for stream in split_streams(sample_evenly(lines, _SAMPLE_LINE_COUNT)) for line in stream.lines]
        distinct_lines = list(set(sample))
        by_shape = [matcher for matcher in by_shape if matcher.has_shape(distinct_lines)]
        if not (
            by_shape
            or any(matcher.has_shape(distinct_lines) for matcher in by_command)
            or any(_select_spans(by_command, sample, call.command, selection))
        ):
            return None
    if not (by_command or by_shape):
        return None

    blocks: list[tuple[list[int], str]] = []
    is_recognized = False
    for stream in split_streams(lines):
        distinct_lines = list(set(stream.lines))
        shape_matchers = [matcher for matcher in by_command + by_shape if matcher.has_shape(distinct_lines)]
        is_recognized |= bool(shape_matchers)
        matchers = list(dict.fromkeys(by_command + shape_matchers))
        for span in _select_spans(matchers, stream.lines, call.command, selection):
            blocks.append((stream.indexes[span.start : span.end], span.label))
    if not (is_recognized or blocks):
        return None
    return _label_hidden_lines(lines, blocks, exit_code)


def split_streams(lines: list[str]) -> list[Stream]:
    """Group `lines` by the label that a task runner or a CI service put before them."""
    streams: dict[tuple[str | None, ...], Stream] = {}
    for index, line in enumerate(lines):
        text = line[:MAX_LINE_LENGTH].removesuffix("\r")
        label = _STREAM_LABEL.match(text)
        assert label  # Every part of the pattern is optional.
        key = label.groups()
        stream = streams.get(key)
        if stream is None:
            stream = streams[key] = Stream()
        stream.indexes.append(index)
        stream.lines.append(text[label.end() :].rstrip())
    return list(streams.values())


def _select_spans(
    matchers: list[FormatterMatcher], lines: list[str], command: str, selection: FormatterSelection
) -> Iterator[Span]:
    """Yield the non-overlapping spans of `lines` that `matchers` find and that may be hidden."""
    claimed_indexes = {index for matcher in matchers for index in matcher.find_kept_lines(lines)}
    for matcher in matchers:
        if isinstance(matcher.formatter, BuiltinFormatter) and matcher.formatter.listing and not selection.can_sample:
            continue
        spans = list(matcher.find_spans(lines, command[:_MAX_COMMAND_LENGTH], selection))
        if isinstance(matcher.formatter, BuiltinFormatter) and matcher.formatter.parser:
            spans += PARSERS[matcher.formatter.parser](lines, command)
        for span in spans:
            indexes = range(span.start, span.end)
            if (
                claimed_indexes.isdisjoint(indexes)
                and selection.echoed_lines.isdisjoint(filter(None, lines[span.start : span.end]))
                and (span.is_duplicate or not _is_protected_span(lines, span))
            ):
                claimed_indexes.update(indexes)
                yield span


def _is_protected_span(lines: list[str], span: Span) -> bool:
    """Return True if `span` has a failure, a stack trace or a secret, which no rule may hide."""
    block = lines[span.start : span.end]
    unnamed_lines = block[1:] if span.has_name else block
    return (
        any(validation.has_failure_or_exit_status(line.replace(" 0 failed", "")) for line in unnamed_lines)
        or any(map(validation.find_failure, block))
        or any(map(validation.has_secret, block))
        or bool(validation.find_trace_lines(block))
    )


def _label_hidden_lines(lines: list[str], blocks: list[tuple[list[int], str]], exit_code: int | None) -> dict[int, str]:
    """Map the line indexes of `blocks` to their labels, except for the blocks and lines that must stay visible."""
    block_indexes = {index for indexes, _ in blocks for index in indexes}
    kept_indexes = {index for index, line in enumerate(lines) if len(line) > MAX_LINE_LENGTH}
    kept_indexes.update(_find_final_lines(lines, block_indexes, exit_code))
    return {
        index: label if index == indexes[0] else ""
        for indexes, label in blocks
        if kept_indexes.isdisjoint(indexes)
        for index in indexes
        if not validation.find_truncation_notice(lines[index])
    }


def _find_final_lines(lines: list[str], hidden_indexes: set[int], exit_code: int | None) -> list[int]:
    """Return the indexes of the final lines that stay visible.

    The last line is the result, or was truncated. If a command failed with no error message, more lines show where.
    """
    non_blank_indexes = [index for index, line in enumerate(lines) if line.strip()]
    visible_lines = (lines[index][:MAX_LINE_LENGTH] for index in non_blank_indexes if index not in hidden_indexes)
    if exit_code and not any(
        validation.has_failure_or_exit_status(line) or validation.find_failure(line) for line in visible_lines
    ):
        return non_blank_indexes[-_CRASH_CONTEXT_LINES:]
    return non_blank_indexes[-1:]


def replace_hidden_lines(lines: list[str], hidden_labels: dict[int, str], original_id: str) -> str:
    """Join `lines`, with a marker for each run of hidden and adjacent blank lines if that saves tokens."""
    last_index = len(lines) - 1

    def is_removable(index: int) -> bool:
        return index in hidden_labels or (index < last_index and not lines[index].strip())

    output: list[str] = []
    for can_remove, group in groupby(range(len(lines)), is_removable):
        indexes = list(group)
        run = lines[indexes[0] : indexes[-1] + 1]
        if can_remove and any(index in hidden_labels for index in indexes):
            labels = [hidden_labels.get(index, "") for index in indexes]
            marker = format_marker(f"{_describe_hidden_lines(labels)} omitted", original_id)
            if _is_cost_effective("\n".join(run), marker):
                run = [marker]
        output += run
    return "\n".join(output)


def _describe_hidden_lines(labels: list[str]) -> str:
    label_counts = Counter(filter(None, labels))
    contents = ", ".join(format_count(count, label) for label, count in label_counts.items())
    if label_counts.total() == len(labels):
        return contents
    size = format_count(len(labels), "line")
    if contents:
        return f"{size} with {contents}"
    return f"{size} of progress"


def _is_cost_effective(hidden_text: str, marker: str) -> bool:
    if len(hidden_text) >= _ALWAYS_REPLACE_LENGTH:
        return True
    return len(hidden_text) > len(marker) and count_tokens(hidden_text) - count_tokens(marker) >= _MIN_SAVED_TOKENS
