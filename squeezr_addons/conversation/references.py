"""Replaces lines that the conversation already contains by back-references.

A back-reference names the call, and quotes the first and last line of the range, so that the model finds the range
without counting lines. It states line numbers only if the source shows them.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from squeezr_addons.compression.lossless import Candidate
from squeezr_addons.compression.markers import (
    END_MARKER,
    MARKER_PREFIX,
    NumberedLines,
    OmittedRange,
    format_marker,
    format_quote,
    is_quotable,
)
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.compression.tool_calls import CallInfo
from squeezr_addons.compression.validation import has_failure_or_exit_status
from squeezr_addons.conversation.line_index import (
    DIFF_SIDE_NOTE,
    UNMATCHABLE_LINE,
    LineIndex,
    ReferenceSource,
    compute_run_keys,
)

# A marker costs about as many tokens as this many characters of code, so a shorter run is never replaced.
MIN_RUN_LENGTH = 160
# A file that refers to its own lines is harder to read, so such a back-reference must save more.
_MIN_SELF_REFERENCE_LENGTH_IN_FILE = 400
# From this many characters on, a run costs more than any marker, and its tokens are not counted.
_MAX_COUNTED_RUN_LENGTH = 1000
_MIN_SAVED_TOKENS = 10
_MAX_RECENT_CANDIDATES = 6
_MAX_FINAL_LINE_LENGTH = 320
_MIN_QUOTED_LENGTH = 6
_QUOTE_HEAD_LENGTH = 28
_QUOTE_TAIL_LENGTH = 16
_MAX_TRIMMED_LINES = 40
_MAX_QUOTE_OCCURRENCES = 8
_MAX_HEADING_DISTANCE = 200
_SUFFIX_BY_SIGN = {"": "", "+": ", as added lines", "-": ", as removed lines", " ": ", as context lines"}
# A file of search results, a hunk, or a rule that starts a record or section, such as `-[ RECORD 2 ]---`.
_SECTION_HEADING = re.compile(r"@@ |-\[ |([-=*_#])\1\1|#+ |\[[^]]+\]$|commit [0-9a-f]{7}")
# The heading of unindented lines up to the next blank line, such as a directory in `ls -R`.
_PARAGRAPH_HEADING = re.compile(r"\S.*:$|==> .* <==$")
_FILE_HEADINGS = ("diff --git ", "+++ ", "rename to ")
_PATCH_HEADINGS = ("*** Update File: ", "*** Add File: ")
_DIFF_SIGNS = ("+", "-", " ")
# Equals no line of any source, not even UNMATCHABLE_LINE.
_NO_LINE = "\n\n"


@dataclass(slots=True)
class ComparableLines:
    """A new text's lines, prepared for comparison with sources."""

    texts: list[str]
    numbers: list[int]
    signs: list[str]
    """The first column of each line of a diff, which `texts` excludes."""
    keys: list[int]

    @classmethod
    def from_text(cls, texts: list[str], numbers: list[int]) -> "ComparableLines":
        return cls(texts, numbers, [""] * len(texts), compute_run_keys(texts))

    @classmethod
    def from_diff(cls, lines: list[str], numbers: list[int]) -> "ComparableLines":
        texts = [line[1:] if line.startswith(_DIFF_SIGNS) else _NO_LINE for line in lines]
        return cls(texts, numbers, [line[:1] for line in lines], compute_run_keys(texts))


@dataclass(frozen=True, slots=True)
class RunMatch:
    """A run of `length` lines that equals the lines of `source` from `source_index` on."""

    source: ReferenceSource
    source_index: int
    length: int
    sign: str


@dataclass(frozen=True, slots=True)
class BackReference:
    """The lines from index `start` up to `end`, which equal those of `source` from `source_index` on."""

    start: int
    end: int
    source: ReferenceSource
    source_index: int
    sign: str


class QuoteIndex:
    """Finds the lines of `source` by their quote. `source` may grow between calls."""

    def __init__(self, source: ReferenceSource) -> None:
        self._lines = source.lines
        self._indexes_by_quote: defaultdict[str, list[int]] = defaultdict(list)
        self._indexed_count = 0

    def is_valid_start(self, start: int, end: int) -> bool:
        """Return True if every line with the quote of line `start` begins the same lines, up to `end`."""
        indexes = self._find_occurrences(start)
        if len(indexes) > _MAX_QUOTE_OCCURRENCES:
            return False
        lines = self._lines
        return all(index == start or lines[index : index + end - start] == lines[start:end] for index in indexes)

    def is_valid_end(self, start: int, last: int) -> bool:
        """Return True if line `last` is the first line after `start` that has its quote."""
        indexes = self._find_occurrences(last)
        return indexes[bisect_right(indexes, start)] == last

    def _find_occurrences(self, index: int) -> list[int]:
        for new_index in range(self._indexed_count, len(self._lines)):
            self._indexes_by_quote[_abbreviate_line(self._lines[new_index])].append(new_index)
        self._indexed_count = len(self._lines)
        return self._indexes_by_quote[_abbreviate_line(self._lines[index])]


def match_run(lines: ComparableLines, index: int, source: ReferenceSource, source_index: int) -> RunMatch:
    """Return the longest common run that starts at `index` in `lines` and at `source_index` in `source`.

    All lines of a run have the same diff sign, and consecutive numbers on both sides.
    """
    texts = lines.texts
    numbers = lines.numbers
    signs = lines.signs
    source_lines = source.lines
    positions = source.positions
    first_number = numbers[index]
    first_position = positions[source_index]
    sign = signs[index]
    max_length = min(len(texts) - index, len(source_lines) - source_index)
    length = 0
    while (
        length < max_length
        and texts[index + length] == source_lines[source_index + length]
        and positions[source_index + length] == first_position + length
        and numbers[index + length] == (first_number + length if first_number else 0)
        and signs[index + length] == sign
    ):
        length += 1
    return RunMatch(source, source_index, length, sign)


class BackReferenceFinder:
    """Finds the back-references of one new text."""

    def __init__(self, lines: NumberedLines, call: CallInfo, line_index: LineIndex, candidate: Candidate) -> None:
        self.omitted_ranges: list[OmittedRange] = []
        self.targets: set[str] = set()
        """The fingerprints of the sources that `omitted_ranges` point to."""
        self._lines = lines
        self._line_index = line_index
        self._candidate = candidate
        self._is_protected = _build_protection_check(lines, call)
        self._has_line_numbers = any(lines.numbers)
        # The part of this text that is already processed is a source too.
        is_numbered = self._has_line_numbers and _has_unique_numbers(lines.numbers)
        self._own_source = ReferenceSource("this result", [], [], is_numbered=is_numbered)
        self._own_run_starts: dict[int, int] = {}
        self._references: list[BackReference] = []
        self._quote_indexes: dict[ReferenceSource, QuoteIndex] = {}
        self._has_headings = not (call.output_type.has_file_content or self._has_line_numbers)
        self._has_indented_sections = not (call.output_type.has_diff or call.output_type.has_search_results)
        self._min_own_run_length = MIN_RUN_LENGTH
        if call.output_type.has_file_content:
            self._min_own_run_length = _MIN_SELF_REFERENCE_LENGTH_IN_FILE
        self._variants = [ComparableLines.from_text(lines.texts, lines.numbers)]
        if call.output_type.has_diff and not self._has_line_numbers:
            self._variants.append(ComparableLines.from_diff(lines.texts, lines.numbers))

    def find_references(self) -> None:
        """Fill `omitted_ranges` and `targets`."""
        end = 0  # the lines before it are kept or replaced
        for index in self._find_repeated_indexes():
            if index < end:
                continue
            self._keep_lines(end, index)
            end = index
            match = self._find_best_match(index)
            if not match:
                continue
            for reference in list(self._iter_references(index, match)):
                self._keep_lines(end, reference.start)
                self._add_reference(reference)
                end = reference.end
            self._keep_lines(end, index + match.length)
            end = index + match.length
        self._keep_lines(end, len(self._lines.texts))
        self.omitted_ranges = [self._build_omitted_range(group) for group in self._group_adjacent_references()]

    def _find_repeated_indexes(self) -> list[int]:
        """Return, in order, the lines whose run key is in the line index or earlier in this text."""
        own_keys = self._variants[0].keys
        line_count = len(own_keys)
        first_indexes = dict(zip(reversed(own_keys), reversed(range(line_count)), strict=True))
        indexes: set[int] = set()
        for variant in self._variants:
            indexed_keys = self._line_index.select_run_keys(variant.keys)
            indexes.update(
                index
                for index, key in enumerate(variant.keys)
                if key in indexed_keys or first_indexes.get(key, line_count) < index
            )
        return sorted(indexes)

    def _keep_lines(self, start: int, end: int) -> None:
        """Add the lines from `start` to `end`, which stay in the text, to the text's own source."""
        texts = self._lines.texts
        numbers = self._lines.numbers
        keys = self._variants[0].keys
        source = self._own_source
        for index in range(start, end):
            text = texts[index]
            number = numbers[index]
            is_unmatchable = (self._has_line_numbers and not number) or text.startswith((MARKER_PREFIX, "@@ under "))
            self._own_run_starts.setdefault(keys[index], len(source.lines))
            source.lines.append(UNMATCHABLE_LINE if is_unmatchable else text)
            source.positions.append(number or index + 1)

    def _find_best_match(self, index: int) -> RunMatch | None:
        """Return the longest run that starts at line `index`, if replacing it saves tokens."""
        matches = []
        for variant in self._variants:
            key = variant.keys[index]
            starts = self._line_index.find_run_starts(key)
            if starts:
                # The newest source usually has the file's current state, and the oldest the whole file.
                newest_starts = starts[-_MAX_RECENT_CANDIDATES:]
                oldest_starts = starts[:-_MAX_RECENT_CANDIDATES][:2]
                matches += [
                    match_run(variant, index, source, source_index)
                    for source, source_index in [*reversed(newest_starts), *oldest_starts]
                    if source.block_index >= self._line_index.context_start
                ]
            if key in self._own_run_starts:
                matches.append(match_run(variant, index, self._own_source, self._own_run_starts[key]))
        if not matches:
            return None
        self._candidate.deadline.raise_if_expired()
        matches.sort(key=lambda match: (match.length, match.source.is_numbered), reverse=True)
        for match in matches[:2]:
            if self._has_min_length(index, index + match.length, match.source):
                return match
        return None

    def _iter_references(self, start: int, match: RunMatch) -> Iterator[BackReference]:
        """Yield the back-references for `match`, a run from line `start` on, between the lines that must stay."""
        end = start + match.length
        offset = match.source_index - start
        for stop in self._find_kept_indexes(start, end):
            reference = None
            if self._has_min_length(start, stop, match.source):
                reference = self._trim_to_quotes(BackReference(start, stop, match.source, start + offset, match.sign))
            if reference and self._is_cost_effective(reference):
                yield reference
            start = stop + 1

    def _find_kept_indexes(self, start: int, end: int) -> list[int]:
        """Return, in order, the protected lines from `start` on, `end`, and the headings that these are under."""
        kept_indexes = []
        for stop in [*filter(self._is_protected, range(start, end)), end]:
            kept_indexes += sorted(self._iter_headings(start, stop))
            kept_indexes.append(stop)
            start = stop + 1
        return kept_indexes

    def _iter_headings(self, start: int, index: int) -> Iterator[int]:
        """Yield the lines from `start` on that are headings of line `index`, innermost first."""
        texts = self._lines.texts
        if not self._has_headings or index == len(texts) or not texts[index].strip():
            return
        if _SECTION_HEADING.match(texts[index]) or texts[index].startswith(_FILE_HEADINGS):
            return
        indentation = _get_indentation(texts[index]) if self._has_indented_sections else 0
        is_in_paragraph = self._has_indented_sections and not _PARAGRAPH_HEADING.match(texts[index])
        for earlier_index in reversed(range(max(start, index - _MAX_HEADING_DISTANCE), index)):
            text = texts[earlier_index]
            if _SECTION_HEADING.match(text):
                yield earlier_index
                return
            if not text.strip():
                is_in_paragraph = False
            elif is_in_paragraph and _PARAGRAPH_HEADING.match(text):
                is_in_paragraph = False
                indentation = 0
                yield earlier_index
            elif _get_indentation(text) < indentation:
                indentation = _get_indentation(text)
                yield earlier_index

    def _trim_to_quotes(self, reference: BackReference) -> BackReference | None:
        """Return `reference` narrowed to a first and a last line whose quotes identify it, or None if it has none."""
        source = reference.source
        offset = reference.source_index - reference.start
        source_end = reference.end + offset
        if source not in self._quote_indexes:
            self._quote_indexes[source] = QuoteIndex(source)
        quote_index = self._quote_indexes[source]
        for first in range(reference.source_index, source_end)[:_MAX_TRIMMED_LINES]:
            is_identified = source.is_numbered or quote_index.is_valid_start(first, source_end)
            if is_identified and _is_distinctive_line(source.lines[first]):
                break
        else:
            return None
        for last in range(source_end - 1, first, -1)[:_MAX_TRIMMED_LINES]:
            if _is_distinctive_line(source.lines[last]) and (
                source.is_numbered or quote_index.is_valid_end(first, last)
            ):
                return BackReference(first - offset, last + 1 - offset, source, first, reference.sign)
        return None

    def _has_min_length(self, start: int, end: int, source: ReferenceSource) -> bool:
        min_length = self._min_own_run_length if source is self._own_source else MIN_RUN_LENGTH
        return sum(len(text.strip()) + 4 for text in self._lines.texts[start:end]) >= min_length

    def _is_cost_effective(self, reference: BackReference) -> bool:
        text = "\n".join(self._lines.texts[reference.start : reference.end])
        if len(text) > _MAX_COUNTED_RUN_LENGTH:
            return True
        marker = self._build_omitted_range([reference]).marker
        return count_tokens(text) - count_tokens(marker) >= _MIN_SAVED_TOKENS

    def _add_reference(self, reference: BackReference) -> None:
        self._references.append(reference)
        self._own_source.lines.append(UNMATCHABLE_LINE)
        self._own_source.positions.append(0)
        if reference.source is not self._own_source:
            self.targets.add(reference.source.fingerprint)

    def _group_adjacent_references(self) -> list[list[BackReference]]:
        """Return the references in groups that replace consecutive lines, each of which gets one marker."""
        numbers = self._lines.numbers
        groups: list[list[BackReference]] = []
        previous_end = -1
        for reference in self._references:
            previous_number = numbers[reference.start - 1]
            expected_number = previous_number + 1 if previous_number else 0
            if reference.start == previous_end and numbers[reference.start] == expected_number:
                groups[-1].append(reference)
            else:
                groups.append([reference])
            previous_end = reference.end
        return groups

    def _build_omitted_range(self, references: list[BackReference]) -> OmittedRange:
        """Return the range and the marker for `references`, which are adjacent."""
        start = references[0].start
        end = references[-1].end
        numbers = self._lines.numbers
        subject = f"lines {numbers[start]}-{numbers[end - 1]} are" if numbers[start] else "same as"
        descriptions = []
        previous_source = None
        for reference in references:
            source = reference.source
            name = "the same text" if source is previous_source else self._get_source_name(source)
            name += self._describe_patch_section(reference)
            descriptions.append(f"{_describe_range(reference)} of {name}{_SUFFIX_BY_SIGN[reference.sign]}")
            previous_source = source
        marker = format_marker(f"{subject} {', then '.join(descriptions)}", self._candidate.original_id)
        return OmittedRange(start, end, marker)

    def _describe_patch_section(self, reference: BackReference) -> str:
        """Return a phrase with the range's file if the source patches several files. Its label names only the first."""
        if not reference.source.label.startswith("patch to "):
            return ""
        call = self._line_index.blocks[reference.source.block_index].call
        preceding_lines = call.written_text.split("\n")[: reference.source_index] if call else []
        paths = [line.partition(": ")[2].strip() for line in preceding_lines if line.startswith(_PATCH_HEADINGS)]
        if len(paths) < 2:
            return ""
        return f" and other files, in its section for {paths[-1]}"

    def _get_source_name(self, source: ReferenceSource) -> str:
        if source is self._own_source:
            return source.label
        name = self._line_index.get_source_name(source) + source.note.removesuffix(DIFF_SIDE_NOTE)
        # A patch has no other source, whereas a diff's lines are also referred to with their signs.
        if source.note.endswith(DIFF_SIDE_NOTE) and not source.label.startswith("patch"):
            return f"the new code in {name}"
        return name


def _describe_range(reference: BackReference) -> str:
    """Return the size or the line numbers of the source range of `reference`, and its first and last line."""
    source = reference.source
    first = reference.source_index
    line_count = reference.end - reference.start
    last = first + line_count - 1
    quotes = " to ".join(format_quote(_abbreviate_line(source.lines[index])) for index in (first, last))
    if source.is_numbered:
        return f"lines {source.positions[first]}-{source.positions[last]} {quotes}"
    return f"the {line_count} lines {quotes}"


def _abbreviate_line(line: str) -> str:
    """Return `line` without surrounding white space, and with its middle elided if it is long."""
    line = line.strip()
    if len(line) <= _QUOTE_HEAD_LENGTH + _QUOTE_TAIL_LENGTH + _MIN_QUOTED_LENGTH:
        return line
    return f"{line[:_QUOTE_HEAD_LENGTH]}…{line[-_QUOTE_TAIL_LENGTH:]}"


def _is_distinctive_line(line: str) -> bool:
    """Return True if a quote of `line` is valid in a marker, and long enough to be recognized."""
    quote = _abbreviate_line(line)
    return len(quote) >= _MIN_QUOTED_LENGTH and is_quotable(quote)


def _get_indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def _build_protection_check(lines: NumberedLines, call: CallInfo) -> Callable[[int], bool]:
    """Return a predicate, by index, for lines that always stay: failures, the final line and a diff's file names."""
    texts = lines.texts
    is_program_output = not call.is_exact or call.output_type.has_other_output
    final_index = next((index for index in reversed(range(len(texts))) if texts[index].strip()), -1)

    def is_protected(index: int) -> bool:
        text = texts[index]
        if text == END_MARKER or (call.output_type.has_diff and text.startswith(_FILE_HEADINGS)):
            return True
        if not is_program_output or lines.numbers[index]:
            return False
        if index == final_index and len(text) < _MAX_FINAL_LINE_LENGTH:
            return True
        return has_failure_or_exit_status(text[:1000])

    return is_protected


def _has_unique_numbers(numbers: list[int]) -> bool:
    """Return True if no line number occurs twice. 0, which means no number, is ignored."""
    return len(set(numbers) - {0}) == len(numbers) - numbers.count(0)
