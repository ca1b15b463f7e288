"""Samples long output by whole records. Rare records stay, and those relevant to the call and the task."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from squeezr_addons.compression import text_scan
from squeezr_addons.compression.lossy.excerpt import (
    PATH_PATTERN,
    Excerpt,
    RuleContext,
    describe_paths,
    find_line_categories,
    find_outlier_lines,
)
from squeezr_addons.compression.lossy.records import MIN_RECORD_COUNT, restrict_to_whole_records, split_records
from squeezr_addons.compression.markers import format_count
from squeezr_addons.compression.validation import has_error_word

_HEAD_LINES = 5
_TAIL_LINES = 10
_EXAMPLE_COUNT = 3
_TABLE_RATIO = 0.75
_MAX_SCANNED_LENGTH = 200
_MAX_QUOTE_LENGTH = 40
_VARIABLE_PART = re.compile(r"\b[0-9a-f]{7,}\b|\d+")
_SENTENCE = re.compile(r"(?:\b[^\W\d_]{1,15},? ){7}|[\u3040-\u30ff\u3400-\u9fff]{12}")
_CODE = re.compile(
    r".*(?:[{};]|\):|\) ->.*:)\s*$|\s*(?:import|from|return|def|if|for|const|let|package|use) |\s+[\w.]+ = "
)
_CHANGED_FILE = re.compile(
    r"(?:[MADRCU?!][ MADRCU?!]| [MADRCU]) \S|[MADRC]\d*\t|\s*(?:modified|deleted|renamed|new file|both \w+):"
    r"| \S.* \| +(?:\d+|Bin)\b| (?:create|delete) mode |\d+\t\d+\t"
)
_DIAGNOSTIC = re.compile(r".*\b(?i:warn(?:ing)?|deprecated)\b|\s*(?:--> )?\S+\.\w+[:(]\d")


def sample_records(text: str, context: RuleContext) -> str:
    """Return `text` without the records whose lines are all typical members of large groups of similar lines."""
    excerpt = Excerpt(text, context)
    lines = excerpt.lines
    if _is_code(lines) or _is_prose(lines):
        return text
    records = split_records(lines)
    groups = _group_similar_lines(lines, _find_optional_lines(excerpt))
    typical_indexes = [index for group in groups for index in _find_typical_lines(lines, group)]
    context.deadline.raise_if_expired()
    blank_indexes = [index for index, line in enumerate(lines) if not line.strip()]
    omitted = _exclude_relevant_lines(excerpt, typical_indexes) + blank_indexes
    starts = [record.start for record in records]
    excerpt.omit_lines(
        restrict_to_whole_records(lines, records, omitted), lambda indexes: _describe_records(lines, starts, indexes)
    )
    if excerpt.omitted:
        _label_categories(excerpt, groups)
    return excerpt.render_text()


def _find_optional_lines(excerpt: Excerpt) -> list[int]:
    """Return the indexes that may be omitted: not the head, the tail, protected lines, errors or changed files."""
    indexes = []
    for index in range(_HEAD_LINES, len(excerpt.lines) - _TAIL_LINES):
        prefix = excerpt.lines[index][:_MAX_SCANNED_LENGTH]
        if index in excerpt.protected_indexes or not prefix.strip():
            continue
        if not (has_error_word(prefix) or _CHANGED_FILE.match(prefix) or _DIAGNOSTIC.match(prefix)):
            indexes.append(index)
    return indexes


def _group_similar_lines(lines: Sequence[str], indexes: list[int]) -> list[list[int]]:
    """Return the large groups of `indexes` whose lines start alike, and the other lines if they form one table."""
    indexes_by_key: defaultdict[str, list[int]] = defaultdict(list)
    for index in indexes:
        indexes_by_key[_get_group_key(lines[index])].append(index)
    indexes_by_key.pop("", None)
    groups = []
    indexes_by_layout: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for group in indexes_by_key.values():
        if len(group) >= MIN_RECORD_COUNT:
            groups.append(group)
            continue
        for index in group:
            indexes_by_layout[_count_columns(lines[index])].append(index)
    ungrouped_count = sum(map(len, indexes_by_layout.values()))
    for layout, rows in indexes_by_layout.items():
        if max(layout) > 2 and len(rows) >= max(MIN_RECORD_COUNT, _TABLE_RATIO * ungrouped_count):
            groups.append(sorted(rows))
    return groups


def _get_group_key(line: str) -> str:
    """Return a path's directory and extension, or else `line` up to its first word, with the numbers masked.

    Return "" for a bare name or a heading, which no other line can represent.
    """
    line = line[:_MAX_SCANNED_LENGTH].strip()
    if line.endswith(":"):
        return line
    if PATH_PATTERN.fullmatch(line):
        directory, slash, name = line.rpartition("/")
        extension = name.rpartition(".")[2] if "." in name else ""
        return f"{directory}/*.{extension}" if slash else ""
    words = _VARIABLE_PART.sub("0", line).split()
    first_word_index = next((index for index, word in enumerate(words) if any(map(str.isalpha, word))), 0)
    return " ".join(words[: first_word_index + 1])


def _count_columns(line: str) -> tuple[int, ...]:
    return len(line.split()), *(line.count(separator) + 1 for separator in "\t|,;")


def _find_typical_lines(lines: Sequence[str], group: list[int]) -> list[int]:
    """Return the indexes of `group`, except for its outliers and a few examples."""
    outliers = find_outlier_lines([lines[index] for index in group])
    return [index for row, index in enumerate(group) if row >= _EXAMPLE_COUNT and row not in outliers]


def _label_categories(excerpt: Excerpt, groups: list[list[int]]) -> None:
    """Label lines with their categories. A status too frequent to be an outlier may still be what was looked for."""
    for index, categories in enumerate(find_line_categories(excerpt.lines, groups)):
        for category in categories:
            excerpt.add_label(index, category)


def _exclude_relevant_lines(excerpt: Excerpt, indexes: list[int]) -> list[int]:
    context = excerpt.context
    lines = [excerpt.lines[index][:_MAX_SCANNED_LENGTH] for index in indexes]
    scores = [
        score + 3 * context.is_active_file(line.strip())
        for score, line in zip(text_scan.score_chunks(lines, context.query_terms), lines, strict=True)
    ]
    median_score = sorted(scores)[len(scores) // 2] if scores else 0
    budget = context.threshold
    omitted = []
    for score, index, line in sorted(zip(scores, indexes, lines, strict=True), key=lambda row: -row[0]):
        if score > median_score + 2 and budget > 0:
            budget -= len(line) + _MAX_SCANNED_LENGTH // 2  # each kept line also adds a marker
        else:
            omitted.append(index)
    return omitted


def _describe_records(lines: Sequence[str], starts: list[int], indexes: range) -> str:
    """Return what the records at `indexes` are: paths with their directories, whole records, or rows."""
    range_starts = starts[bisect_left(starts, indexes.start) : bisect_left(starts, indexes.stop)]
    first_lines = [line for index in range_starts if (line := " ".join(lines[index][:_MAX_SCANNED_LENGTH].split()))]
    if not first_lines:
        return "all blank"
    if all("/" in line and PATH_PATTERN.fullmatch(line) for line in first_lines):
        directory_counts = Counter(line.rpartition("/")[0] + "/" for line in first_lines)
        return "paths in " + describe_paths(directory_counts, _MAX_SCANNED_LENGTH)
    if len(range_starts) < len(indexes):
        size = format_count(len(first_lines), "whole record")
        return f"{size}, first {_quote_line(first_lines[0])}, last {_quote_line(first_lines[-1])}"
    first_words = {line.split()[0] for line in first_lines}
    if len(first_words) == 1 and len(min(first_words)) <= _MAX_QUOTE_LENGTH:
        return f"other rows starting `{first_words.pop()}`"
    return "other rows, with their own values"


def _quote_line(line: str) -> str:
    """Return the start of `line` in backticks. It is cut between words, so that no value is shown in part."""
    if len(line) > _MAX_QUOTE_LENGTH:
        line = re.sub(r"[^\s,;|]*$", "…", line[:_MAX_QUOTE_LENGTH], count=1)
    return f"`{line}`"


def _is_code(lines: list[str]) -> bool:
    """Return True if `lines` look like source code, since an unknown program may have printed a file."""
    nonblank_lines = [line[:_MAX_SCANNED_LENGTH] for line in lines[:2000] if line.strip()]
    return sum(_CODE.match(line) is not None for line in nonblank_lines) * 4 > len(nonblank_lines)


def _is_prose(lines: list[str]) -> bool:
    """Return True for text such as an issue or a manual. Repeated sentences, which programs print, count once."""
    sentence_lengths = {
        _VARIABLE_PART.sub("", line[:30]): len(line)
        for line in lines[:2000]
        if _SENTENCE.search(line[:_MAX_SCANNED_LENGTH])
    }
    return sum(sentence_lengths.values()) * 5 > sum(map(len, lines[:2000]))
