"""Formats and parses the lines that Squeezr adds to a text: markers and sparse line numbers.

Markers state facts and never instruct the model. The sparse format replaces a tool's per-line number prefixes by an
occasional `@@ line N`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from squeezr_addons.compression.text_scan import iter_chunks, sample_evenly, split_lines

MARKER_PREFIX = "[squeezr: "
END_MARKER = "@@ end"
_SAMPLE_LINE_COUNT = 300
IMAGE_MARKER = f"{MARKER_PREFIX}image]\n"
"""The first line of a stored original that is an image. Its `data:` URL follows."""

LINE_NUMBER_INTERVAL = 20
_MIN_NUMBERED_LINES = 4

PADDED_LINE_PREFIX = re.compile(r"(?=[ \d]{6}\t) +([1-9]\d*)\t")
OPENCODE_LINE_PREFIX = re.compile(r"([1-9]\d{0,8}): ")
_CLAUDE_LINE_PREFIX = re.compile(r" *([1-9]\d{0,8})[\t→]")
LINE_PREFIX_BY_TOOL = {
    "Read": _CLAUDE_LINE_PREFIX,
    "Edit": _CLAUDE_LINE_PREFIX,
    "MultiEdit": _CLAUDE_LINE_PREFIX,
    "Write": _CLAUDE_LINE_PREFIX,
    "read_files": re.compile(r" *([1-9]\d{0,8}) \| "),  # Cline
}

_MARKER_LINE = re.compile(r"\n(?:\[squeezr: |@@ (?:line \d|file |under |end(?:\n|\Z)))")
_UNQUOTABLE_TEXT = re.compile(r"[“”\x00-\x08\x0a-\x1f\x85\u2028\u2029]|; id |\[squeezr")
_MARKER_LINE_NUMBER = re.compile(r"@@ line (\d+)|\[squeezr: lines \d+-(\d+) ")


@dataclass(slots=True)
class NumberedLines:
    texts: list[str]
    numbers: list[int]
    """Each line's number in its file, or 0 if it has none."""


@dataclass(frozen=True, slots=True)
class OmittedRange:
    """The lines from index `start` up to, but excluding, `end`, which `marker` replaces."""

    start: int
    end: int
    marker: str


def format_marker(description: str, original_id: str) -> str:
    return f"{MARKER_PREFIX}{description}; id {original_id}]"


def format_quote(text: str) -> str:
    """Return `text`, for which `is_quotable` is True, as a quotation in a marker."""
    return f"“{text}”"


def is_quotable(text: str) -> bool:
    """Return True if `text` can neither end a quotation nor be mistaken for a part of the marker around it."""
    return not _UNQUOTABLE_TEXT.search(text)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    if count == 1:
        return f"{count} {noun}"
    return f"{count} {noun}s"


def is_marker(line: str) -> bool:
    return line.startswith((MARKER_PREFIX, "@@ line ", "@@ file ", "@@ under ")) or line == END_MARKER


def has_markers(text: str) -> bool:
    """Return True if `text` is already compressed, or has lines that are indistinguishable from markers."""
    return any(
        _MARKER_LINE.search("\n" + chunk) for chunk in iter_chunks(text) if MARKER_PREFIX in chunk or "@@ " in chunk
    )


def split_line_numbers(text: str, line_number_prefix: re.Pattern[str] | None) -> NumberedLines:
    """Split `text` into lines, and remove `line_number_prefix` from each run of consecutively numbered lines."""
    texts = split_lines(text)
    numbers = [0] * len(texts)
    if not line_number_prefix:
        return NumberedLines(texts, numbers)

    run: list[str] = []
    expected_number = 0
    for index, match in enumerate(chain(map(line_number_prefix.match, texts), [None])):
        number = int(match[1]) if match else -1
        if number != expected_number:
            if len(run) >= _MIN_NUMBERED_LINES:
                start = index - len(run)
                texts[start:index] = run
                numbers[start:index] = range(expected_number - len(run), expected_number)
            run = []
        if match:
            run.append(match.string[match.end() :])
            expected_number = number + 1
    return NumberedLines(texts, numbers)


def format_sparse_lines(lines: NumberedLines, omitted_ranges: list[OmittedRange]) -> str:
    """Return `lines` in the sparse format, with each of `omitted_ranges` replaced by its marker.

    Such a marker states the numbers of the lines that it replaces, so numbering continues after it.
    """
    output: list[str] = []
    expected_number = 0
    start = 0
    sentinel = OmittedRange(len(lines.texts), len(lines.texts), "")
    for omitted in [*omitted_ranges, sentinel]:
        for text, number in zip(lines.texts[start : omitted.start], lines.numbers[start : omitted.start], strict=True):
            if number:
                if number != expected_number or number % LINE_NUMBER_INTERVAL == 0:
                    output.append(f"@@ line {number}")
                expected_number = number + 1
            elif expected_number:
                output.append(END_MARKER)
                expected_number = 0
            output.append(text)
        if omitted.marker:
            last_number = lines.numbers[omitted.end - 1]
            if last_number:
                expected_number = last_number + 1
            elif expected_number:
                output.append(END_MARKER)
                expected_number = 0
            output.append(omitted.marker)
        start = omitted.end
    return "\n".join(output)


def parse_sparse_lines(text: str) -> NumberedLines:
    """Return the lines of `text`, which is in the sparse format. Markers are included, with the number 0."""
    texts = split_lines(text)
    numbers = []
    number = 0
    for line in texts:
        if is_marker(line):
            numbers.append(0)
            number = _parse_next_line_number(line)
        else:
            numbers.append(number)
            if number:
                number += 1
    return NumberedLines(texts, numbers)


def _parse_next_line_number(marker: str) -> int:
    """Return the number of the line after `marker`, or 0 if `marker` ends the numbering."""
    match = _MARKER_LINE_NUMBER.match(marker)
    if not match:
        return 0
    if match[1]:
        return int(match[1])
    return int(match[2]) + 1


def get_line_numbers(text: str) -> Sequence[int]:
    """Return the number by which a line range refers to each line of `text`.

    A numbered file read uses its own numbers, as markers do. Its unnumbered lines share the previous line's number.
    """
    numbers = parse_file_line_numbers(text)
    if not numbers:
        return range(1, text.count("\n") + 2)
    first_number = next(filter(None, numbers))
    return list(accumulate(numbers, lambda previous, number: number or previous, initial=first_number))[1:]


def parse_file_line_numbers(text: str) -> list[int]:
    """Return the number that prefixes each line of `text` (0 for none), or [] unless most lines have one."""
    sample = sample_evenly(split_lines(text), _SAMPLE_LINE_COUNT)
    for prefix in (LINE_PREFIX_BY_TOOL["Read"], OPENCODE_LINE_PREFIX):
        if not any(map(prefix.match, sample)):
            continue
        numbers = split_line_numbers(text, prefix).numbers
        if numbers.count(0) * 2 < len(numbers):
            return numbers
    return []
