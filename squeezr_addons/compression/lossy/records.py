"""Splits output into records, so that a rule omits all of a record's lines or none."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

MIN_RECORD_COUNT = 10

_MAX_MEAN_RECORD_LINES = 60
_MAX_SCANNED_LENGTH = 80
_LOG_LINE = re.compile(r"(?!\s)(?![A-Za-z_ ]+[:=|] ).{0,60}?\d\d:\d\d:\d\d")
_SEPARATOR = re.compile(r"[-*=_~]{3}|-\[ |#{1,6} |\[[^\]]+\]\s*$")
_FIRST_WORD = re.compile(r"\s*([^\W\d]*)")


def split_records(lines: Sequence[str]) -> list[range]:
    """Return the line indexes of each record. Without a repeated multi-line structure, each line is a record."""
    for find_starts in (_find_log_starts, _find_section_starts, _find_field_starts, _find_unindented_starts):
        starts = find_starts(lines)
        if len(starts) >= max(MIN_RECORD_COUNT, len(lines) / _MAX_MEAN_RECORD_LINES):
            return [range(start, end) for start, end in pairwise(sorted({0, *starts, len(lines)}))]
    return [range(index, index + 1) for index in range(len(lines))]


def _find_log_starts(lines: Sequence[str]) -> list[int]:
    """Return the lines with a timestamp, if they are the majority. Any other line continues the entry above it."""
    starts = [index for index, line in enumerate(lines) if _LOG_LINE.match(line)]
    return starts if 2 * len(starts) > len(lines) else []


def _find_section_starts(lines: Sequence[str]) -> list[int]:
    """Return the separator lines or, if there are few, the unindented lines that follow a blank line."""
    starts = [index for index, line in enumerate(lines) if _SEPARATOR.match(line[:_MAX_SCANNED_LENGTH])]
    if len(starts) >= MIN_RECORD_COUNT:
        # A separator that follows the first line of a paragraph underlines a heading.
        is_underline = all(index == 1 or (index > 1 and not lines[index - 2].strip()) for index in starts)
        return [index - 1 for index in starts] if is_underline else starts
    return [index for index in range(1, len(lines)) if lines[index][:1].strip() and not lines[index - 1].strip()]


def _find_unindented_starts(lines: Sequence[str]) -> list[int]:
    """Return the unindented lines, if indented lines recur. A closing bracket belongs to the record above it."""
    if sum(line.startswith((" ", "\t")) for line in lines) < MIN_RECORD_COUNT:
        return []
    return [index for index, line in enumerate(lines) if line[:1].strip(" \t\r)]}")]


def _find_field_starts(lines: Sequence[str]) -> list[int]:
    """Return each occurrence of the first field name, for records such as `name: a`, `role: b` with no separator."""
    names = [match[1] for match in map(_FIRST_WORD.match, lines) if match]
    counts = Counter(names)
    field_names = {name for name, count in counts.items() if name and count >= MIN_RECORD_COUNT}
    first_name = next((name for name in names if name in field_names), None)
    if first_name is None or 2 * counts[first_name] > len(lines):
        return []
    starts = [index for index, name in enumerate(names) if name == first_name]
    if any(index + 1 == next_index for index, next_index in pairwise(starts)):
        return []
    # If no first field follows another field, each record has a title line.
    if all(index and names[index - 1] not in field_names for index in starts):
        return [index - 1 for index in starts]
    return starts


def restrict_to_whole_records(lines: Sequence[str], records: Sequence[range], indexes: Iterable[int]) -> set[int]:
    """Return those of `indexes` that can be omitted without splitting a record or removing a kept line's heading."""
    candidates = set(indexes)
    omitted_records = {index: record for record in records if candidates.issuperset(record) for index in record}
    heading_indexes = _find_heading_indexes(lines)
    for index in reversed(range(len(lines))):
        heading_index = heading_indexes[index]
        if index not in omitted_records and heading_index in omitted_records and lines[index].strip():
            for record_index in omitted_records[heading_index]:
                del omitted_records[record_index]
    return set(omitted_records)


def _find_heading_indexes(lines: Sequence[str]) -> list[int]:
    """Return for each line the index of the nearest preceding line with less indentation, or -1."""
    heading_indexes = []
    stack: list[tuple[int, int]] = []  # (indentation, index) of the enclosing lines
    for index, line in enumerate(lines):
        content = line.lstrip()
        indentation = len(line) - len(content)
        while content and stack and stack[-1][0] >= indentation:
            stack.pop()
        heading_indexes.append(stack[-1][1] if stack else -1)
        if content:
            stack.append((indentation, index))
    return heading_indexes
