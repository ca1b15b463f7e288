"""Rules for repetitive logs: similar lines and recurring phrases."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from squeezr_addons.compression.lossy.excerpt import (
    Excerpt,
    RuleContext,
    find_categories,
    find_mismatched_rows,
    find_numeric_outliers,
)
from squeezr_addons.compression.lossy.records import restrict_to_whole_records, split_records
from squeezr_addons.compression.markers import MARKER_PREFIX, is_marker
from squeezr_addons.compression.text_scan import count_items
from squeezr_addons.compression.validation import MAX_SCAN_LENGTH, has_error_word

# Line templates
_TIMESTAMP = re.compile(
    r"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\b\d\d?:\d\d:\d\d(?:[.,]\d+)?Z?|(?<=T)\d\d:\d\d:\d\d(?:\.\d+)?Z?"
)
_ID = re.compile(r"\b(?:[0-9a-f]{8}-[0-9a-f-]{27}|(?=[a-f]*\d)[0-9a-f]{12,64})\b")
_ID_PREFILTER = re.compile(r"[0a-f][0a-f-]{11}")
_NUMBER = re.compile(rf"{_ID.pattern}|(?<![\w.])\d+(?:\.\d+)?(?![\w-]*\.[A-Za-z])")
_SOURCE_LOCATION = re.compile(r"\s*\S+\.\w+[:(]\d|\d+[:-](?!\d)|\s*\d+:\d+\s")
_MASK_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_MASK_HEX_LETTERS = bytes.maketrans(b"abcdef", b"0" * 6)
_VARIABLE_BYTES = b"0123456789abcdef-/:.,TZ "

# Collapsing
_LOG_LEVEL = re.compile(r"\b(?:TRACE|DEBUG|INFO|LOG|NOTICE|WARN|WARNING|ERROR)\b|\blevel\W")
_WORD = re.compile(r"[^\W\d]{3,}")
_MIN_LOG_GROUP_SIZE = 5
_MIN_PROGRESS_GROUP_SIZE = 30
_MAX_STATUS_CODES = 8
_RARE_COUNT = 3
_RARE_RATIO = 0.1
_MAX_RARE_LINES = 20
_MAX_LABEL_LENGTH = 60

# Abbreviations
_PLACEHOLDER_DELIMITER = "§"
_PLACEHOLDER_COST = 8
_MAX_ABBREVIATIONS = 9
_MAX_CANDIDATE_PHRASES = 200
_MIN_PHRASE_LENGTH = 24
_MIN_PHRASE_USES = 4
_MAX_PHRASE_SEGMENTS = 10
_MAX_SCANNED_LINES = 500
_MAX_SCANNED_LINE_LENGTH = 300
_PHRASE_SEGMENT = re.compile(r"[^\s/]+[ /]?|[\s/]")

type _Segments = tuple[str, ...]
type _GroupKey = tuple[tuple[bool, ...], _Segments, str]
"""The timestamp flags, fixed segments and failure message that the lines of a group share."""
type _Row = tuple[int, _Segments]
"""The index of a line, and its numbers."""


class _LineTemplate(NamedTuple):
    """Splits a log line into fixed segments and variable ones, which are timestamps or numbers."""

    timestamp_flags: tuple[bool, ...]
    """For each variable segment, True if it is a timestamp."""
    get_fixed_segments: Callable[[str], _Segments]
    get_numbers: Callable[[str], _Segments]


class _TemplateCache(dict[bytes, _LineTemplate | None]):
    """Templates by masked line. Lines that differ only in digits have the same offsets, so they are parsed once."""

    def get_template(self, line: str) -> _LineTemplate | None:
        """Return the template of `line`, or None if it starts with a source location."""
        return self[line.encode(errors="replace").translate(_MASK_DIGITS)]

    def __missing__(self, key: bytes) -> _LineTemplate | None:
        masked_line = key.decode()
        if _ID_PREFILTER.search(masked_line):
            line_with_masked_ids = _ID.sub(_mask_id, masked_line)
            if line_with_masked_ids != masked_line:
                return self[line_with_masked_ids.encode()]
        template = None if _SOURCE_LOCATION.match(masked_line) else _parse_template(masked_line)
        self[key] = template
        return template


def _mask_id(match: re.Match[str]) -> str:
    return match[0].encode().translate(_MASK_HEX_LETTERS).decode()


def _parse_template(masked_line: str) -> _LineTemplate:
    timestamp_spans = []
    if masked_line.count(":") > 1:
        timestamp_spans = [match.span() for match in _TIMESTAMP.finditer(masked_line)]
    if timestamp_spans:
        # Overwrite the timestamps, at the same length, so that their digits do not match as numbers.
        masked_line = _TIMESTAMP.sub(lambda match: "\1" * len(match[0]), masked_line)
    number_spans = []
    if "0" in masked_line:
        number_spans = [match.span() for match in _NUMBER.finditer(masked_line)]
    variable_spans = sorted(timestamp_spans + number_spans)
    offsets = [0, *chain.from_iterable(variable_spans), len(masked_line)]
    fixed_spans = list(zip(offsets[::2], offsets[1::2], strict=True))
    timestamp_flags = tuple(span in timestamp_spans for span in variable_spans)
    return _LineTemplate(timestamp_flags, _make_slicer(fixed_spans), _make_slicer(number_spans))


def _make_slicer(spans: list[tuple[int, int]]) -> Callable[[str], _Segments]:
    """Return a function that extracts `spans` from a line. `itemgetter` returns a tuple only for two or more."""
    slices = [slice(*span) for span in spans]
    if len(slices) > 1:
        return itemgetter(*slices)
    if slices:
        return lambda line: (line[slices[0]],)
    return lambda _: ()


def collapse_log_lines(text: str, context: RuleContext) -> str:
    """Return `text` without the log lines that differ from others only in timestamps and numbers.

    Each group keeps its first and last line, and those with a rare or outlying number. A short group is kept whole if
    it is rare or mentions an error. Markers count the lines of every group except the largest.
    """
    excerpt = Excerpt(text, context)
    groups = _group_by_template(excerpt)
    context.deadline.raise_if_expired()
    if not groups:
        return text
    (_, common_segments, _), largest_group = max(groups.items(), key=lambda item: len(item[1]))
    common_text = "\0".join(common_segments)
    omitted: set[int] = set()
    for (timestamp_flags, segments, failure), rows in groups.items():
        if len(rows) < _MIN_LOG_GROUP_SIZE:
            continue
        fixed_text = "\0".join(segments)
        if not _can_collapse_group(rows, fixed_text, has_timestamp=any(timestamp_flags)):
            continue
        routine_indexes = {index for index, _ in rows[1:-1]} - set(_find_notable_lines(rows, excerpt))
        is_unusual = failure or has_error_word(fixed_text) or len(rows) <= _RARE_RATIO * len(largest_group)
        if is_unusual or rows is not largest_group:
            label = _choose_template_label(segments, common_text)
            for index, _ in rows:
                excerpt.add_label(index, label)
        if is_unusual and len(rows) <= _MAX_RARE_LINES and len({numbers for _, numbers in rows}) > 1:
            continue
        omitted |= routine_indexes
    # The lines next to a failure may show its cause.
    for index in excerpt.first_failure_indexes:
        omitted -= {index - 1, index + 1}
    lines = excerpt.lines
    omitted = restrict_to_whole_records(lines, split_records(lines), omitted)
    excerpt.omit_lines(omitted, lambda indexes: _describe_collapsed_lines(lines[indexes[0]], lines[indexes[-1]]))
    return excerpt.render_text()


def _group_by_template(excerpt: Excerpt) -> dict[_GroupKey, list[_Row]]:
    """Group the lines by template. Failures share a group only if their messages are identical."""
    lines = excerpt.lines
    verbatim_indexes = excerpt.verbatim_indexes
    failures = excerpt.failures
    # Lines with the same fixed segments have the same fingerprint, which is much cheaper than a template.
    buckets: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, line in enumerate(lines):
        if len(line) < MAX_SCAN_LENGTH and index not in verbatim_indexes:
            fingerprint = line.encode(errors="replace").translate(None, _VARIABLE_BYTES)
            buckets[fingerprint].append(index)
    templates = _TemplateCache()
    groups: defaultdict[_GroupKey, list[_Row]] = defaultdict(list)
    for bucket in buckets.values():
        if len(bucket) < _MIN_LOG_GROUP_SIZE:
            continue
        for index in bucket:
            line = lines[index]
            template = templates.get_template(line)
            if template:
                key = (template.timestamp_flags, template.get_fixed_segments(line), failures.get(index, ""))
                groups[key].append((index, template.get_numbers(line)))
    return groups


def _can_collapse_group(rows: list[_Row], fixed_text: str, *, has_timestamp: bool) -> bool:
    """Return True if `rows` are log lines or progress lines, with at least two fixed words."""
    if len(_WORD.findall(fixed_text)) <= 1:
        return False
    if has_timestamp or _LOG_LEVEL.search(fixed_text):
        return True
    return len(rows) >= _MIN_PROGRESS_GROUP_SIZE and _has_only_counters(rows)


def _has_only_counters(rows: list[_Row]) -> bool:
    """Return True if each column is constant or ascending. Other numbers outside a log are the command's results."""
    return all(
        len(set(column)) == 1 or (all(map(str.isdecimal, column)) and list(column) == sorted(column, key=float))
        for column in _iter_number_columns(rows)
    )


def _iter_number_columns(rows: list[_Row]) -> Iterator[_Segments]:
    return zip(*(numbers for _, numbers in rows), strict=False)


def _find_notable_lines(rows: list[_Row], excerpt: Excerpt) -> Iterator[int]:
    """Yield the indexes of the lines to keep. Label the lines whose status codes are too frequent to keep."""
    columns = list(_iter_number_columns(rows))
    yield from (rows[row_index][0] for row_index in find_mismatched_rows(columns))
    for column in columns:
        counts = count_items(column)
        max_rare_count: float = _RARE_COUNT
        has_status_codes = len(counts) <= _MAX_STATUS_CODES and len(counts) * 2 < len(column)
        if has_status_codes:
            yield from (rows[column.index(value)][0] for value in counts)
            max_rare_count = max(_RARE_COUNT, min(_MAX_RARE_LINES, _RARE_RATIO * len(column)))
        categories = find_categories(counts)
        if len(counts) > 1 and (categories or max(counts.values()) * 2 > len(column)):
            for (index, _), value in zip(rows, column, strict=True):
                if counts[value] <= max_rare_count:
                    yield index
                if value in categories:
                    excerpt.add_label(index, value)
        yield from (rows[row_index][0] for row_index in find_numeric_outliers(column))


def _choose_template_label(segments: _Segments, common_text: str) -> str:
    """Return the fixed text that best identifies a group: preferably text that is not in `common_text`."""

    def rank_candidate(candidate: tuple[str, re.Match[str]]) -> tuple[int, ...]:
        segment, word = candidate
        return segment.strip() not in common_text, word[0] not in common_text, has_error_word(word[0]), len(segment)

    candidates = ((segment, word) for segment in segments for word in _WORD.finditer(segment))
    label, word = max(candidates, key=rank_candidate)
    if len(label) > _MAX_LABEL_LENGTH:
        label = label[word.start() :]
    return label.strip()[:_MAX_LABEL_LENGTH]


def _describe_collapsed_lines(first_line: str, last_line: str) -> str:
    description = "repeating shown messages with other times and numbers"
    first_time = _TIMESTAMP.search(first_line)
    last_time = _TIMESTAMP.search(last_line)
    if first_time and last_time and first_time[0] != last_time[0]:
        description += f", {first_time[0]} to {last_time[0]}"
    return description


def abbreviate_phrases(text: str, context: RuleContext) -> str | None:
    """Return `text` with long recurring phrases replaced by placeholders and a legend, or None if it has none.

    Failures, stack traces, secrets and totals are never abbreviated.
    """
    if _PLACEHOLDER_DELIMITER in text:
        return None
    excerpt = Excerpt(text, context)
    lines = list(excerpt.lines)  # The original list belongs to the shared `ProtectedLines`.
    editable_indexes = [
        index
        for index, line in enumerate(lines)
        if index not in excerpt.protected_indexes and not is_marker(line) and MARKER_PREFIX not in line
    ]
    legend: list[str] = []
    for phrase in _rank_phrases([lines[index] for index in editable_indexes[:_MAX_SCANNED_LINES]]):
        matching_indexes = [index for index in editable_indexes if phrase in lines[index]]
        if len(matching_indexes) >= _MIN_PHRASE_USES and len(legend) < _MAX_ABBREVIATIONS:
            placeholder = f"{_PLACEHOLDER_DELIMITER}{len(legend) + 1}{_PLACEHOLDER_DELIMITER}"
            legend.append(f"{placeholder} is `{phrase}`")
            for index in matching_indexes:
                lines[index] = lines[index].replace(phrase, placeholder)
    if not legend:
        return None
    return "\n".join([context.format_marker(", ".join(legend)), *lines])


def _rank_phrases(lines: list[str]) -> list[str]:
    """Return the frequent phrases of `lines`, sorted by the characters that abbreviating them would save."""
    counts = Counter(phrase for line in lines for phrase in set(_iter_phrases(line[:_MAX_SCANNED_LINE_LENGTH])))
    savings = {
        phrase: (count - 1) * (len(phrase) - _PLACEHOLDER_COST)
        for phrase, count in counts.items()
        if count >= _MIN_PHRASE_USES
    }
    return sorted(savings, key=lambda phrase: (-savings[phrase], phrase))[:_MAX_CANDIDATE_PHRASES]


def _iter_phrases(line: str) -> Iterator[str]:
    segments = _PHRASE_SEGMENT.findall(line)
    for start in range(len(segments)):
        for end in range(start + 1, min(len(segments), start + _MAX_PHRASE_SEGMENTS) + 1):
            phrase = "".join(segments[start:end]).strip()
            if len(phrase) >= _MIN_PHRASE_LENGTH and "`" not in phrase:
                yield phrase
