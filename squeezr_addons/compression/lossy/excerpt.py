"""What the lossy rules share: their context, line omission, and the analysis that describes omitted lines."""

import math
import os.path
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, combinations, groupby, product, zip_longest

from squeezr_addons.compression.markers import MARKER_PREFIX, format_count, format_marker
from squeezr_addons.compression.text_scan import Deadline, Keywords, count_items
from squeezr_addons.compression.validation import get_protected_lines, has_error_word

LOW_PRESSURE_THRESHOLD = 1500
MIN_SAMPLING_LIMIT = 12_000
"""Except in the aggressive modes, a shorter text loses only noise, whatever the context usage."""
PATH_PATTERN = re.compile(r"[\w.@~/+\[\]()$-]+")

_SAMPLING_LIMIT_FACTOR = 3
# An omitted range must be clearly longer than its marker, which has about as many tokens as 120 characters of output.
_MIN_OMITTED_LENGTH = 200
_LINES_AFTER_FAILURE = 12
_MAX_REPORTED_LABELS = 6
_MARKER_KEYWORDS = Keywords(MARKER_PREFIX)

# Column analysis. A category is one of the few distinct values of a column, such as a status.
_MAX_ROW_LENGTH = 400
_MAX_COLUMNS = 16
_MAJORITY_RATIO = 0.75
_RARE_RATIO = 0.1
_OUTLIER_FACTOR = 3
_MAX_SORTED_VALUES = 20_000
_MAX_CATEGORIES = 8
_MIN_CATEGORY_COUNT = 3
_SEPARATORS = "\t|,;"
_TOKEN = re.compile(r"\w+|[^\w\s]+")
_SMALL_NUMBER = re.compile(r"-?\d\d?(?:\.\d+)?")
# Excludes times, dates and table borders.
_CATEGORY_VALUE = re.compile(r"(?!.*\d[:/-]\d\d[:/-]\d)(?=.*[\w\u25a0-\U0010ffff]).{1,40}")

type Describer = Callable[[range], str]
"""Returns a description of the omitted lines at the given indexes, for their marker."""


@dataclass(frozen=True, slots=True)
class RuleContext:
    """The inputs of a lossy rule other than the text."""

    original_id: str
    threshold: int = LOW_PRESSURE_THRESHOLD
    """The minimum length of a text to compress. The rules' other sizes are multiples of it."""
    query_terms: frozenset[str] = frozenset()
    """The search terms of the tool call and the task."""
    active_files: frozenset[str] = frozenset()
    """The base names of the files that the conversation recently read or edited."""
    first_line: int | None = 1
    """The number that expand gives the text's first line, or None if the lines no longer match the original's."""
    exit_code: int | None = None
    line_number_prefix: re.Pattern[str] | None = None
    is_aggressive: bool = False
    deadline: Deadline = field(default_factory=Deadline)

    @property
    def sampling_limit(self) -> int:
        """The minimum length of a text from which a rule may omit anything other than noise."""
        limit = _SAMPLING_LIMIT_FACTOR * self.threshold
        return limit if self.is_aggressive else max(limit, MIN_SAMPLING_LIMIT)

    def format_marker(self, description: str) -> str:
        return format_marker(description, self.original_id)

    def is_active_file(self, path: str) -> bool:
        return get_base_name(path) in self.active_files

    def drop_line_numbers(self) -> "RuleContext":
        """Return a copy whose markers give no line numbers."""
        return replace(self, first_line=None)


class Excerpt:
    """A text from which rules omit lines. Kept lines stay in order, and each omitted range becomes one marker."""

    def __init__(self, text: str, context: RuleContext) -> None:
        self.context = context
        self._protected_lines = get_protected_lines(text)
        self.lines = self._protected_lines.lines
        self.omitted: dict[int, Describer] = {}
        self.line_labels: defaultdict[int, list[str]] = defaultdict(list)
        """Labels by line index. A marker reports how many of its omitted lines have each label."""

    @property
    def failures(self) -> dict[int, str]:
        return self._protected_lines.failures

    @property
    def secrets(self) -> set[int]:
        return self._protected_lines.secrets

    @property
    def first_failure_indexes(self) -> set[int]:
        """The first line with each distinct failure message."""
        first_indexes = {failure: index for index, failure in reversed(self.failures.items())}
        return set(first_indexes.values())

    @cached_property
    def verbatim_indexes(self) -> set[int]:
        """The lines with stack traces, secrets, markers of earlier rules, or the client's truncation notices."""
        protected_lines = self._protected_lines
        keyword_indexes = protected_lines.find_keyword_lines(_MARKER_KEYWORDS)
        marker_indexes = {index for index in keyword_indexes if self.lines[index].startswith(MARKER_PREFIX)}
        return protected_lines.traces | self.secrets | marker_indexes | protected_lines.truncations.keys()

    @cached_property
    def protected_indexes(self) -> set[int]:
        """The verbatim lines, totals, and failures with the surrounding lines that explain them."""
        indexes = self.verbatim_indexes.union(self._protected_lines.totals)
        for failure_index in self.failures:
            indexes.update((failure_index - 1, failure_index, failure_index + 1))
            for index in range(failure_index + 1, min(len(self.lines), failure_index + _LINES_AFTER_FAILURE)):
                if self.lines[index][:1].isalpha() and index > failure_index + 2:
                    break
                indexes.add(index)
        return indexes

    def omit_lines(self, indexes: Iterable[int], describer: Describer) -> None:
        """Mark `indexes` as omitted. `describer` gives the text of their markers."""
        self.omitted |= dict.fromkeys(indexes, describer)
        self.context.deadline.raise_if_expired()

    def add_label(self, index: int, label: str) -> None:
        if label not in self.line_labels[index]:
            self.line_labels[index].append(label)

    def render_text(self) -> str:
        """Return the text with a marker for each omitted range. Ranges too short to save tokens are kept."""
        output: list[str] = []
        for describer, group in groupby(range(len(self.lines)), self.omitted.get):
            group_indexes = list(group)
            indexes = range(group_indexes[0], group_indexes[-1] + 1)
            lines = self.lines[indexes.start : indexes.stop]
            if describer and _is_long_range(lines):
                output.append(self._format_range_marker(indexes, describer))
            else:
                output += lines
        return "\n".join(output)

    def _format_range_marker(self, indexes: range, describer: Describer) -> str:
        row_labels = [self.line_labels.get(index, []) for index in indexes]
        counts = format_label_counts(row_labels, self.line_labels.get(indexes[0] - 1, []), "line")
        return self.context.format_marker(", ".join([self._format_range_size(indexes), describer(indexes), *counts]))

    def _format_range_size(self, indexes: range) -> str:
        size = f"{format_count(len(indexes), 'line')} omitted"
        offset = self.context.first_line
        if offset is None:
            return size
        return f"{size} ({indexes[0] + offset}-{indexes[-1] + offset})"


def _is_long_range(lines: list[str]) -> bool:
    return sum(len(line.strip()) + 4 for line in lines[:_MIN_OMITTED_LENGTH]) >= _MIN_OMITTED_LENGTH


def get_base_name(path: str) -> str:
    return path.strip().replace("\\", "/").rpartition("/")[2]


def describe_paths(path_counts: Mapping[str, int], max_length: int) -> str:
    """Return a list of the paths with their counts in parentheses, in as much detail as `max_length` allows.

    It lists files if they fit, or else their directories, or else ever higher ancestors.
    """
    text = _format_file_list(path_counts)
    totals = Counter(path_counts)
    while len(text) > max_length:
        merged = _merge_deepest_paths(totals)
        text = _format_directory_list({directory: f" ({count})" for directory, count in merged.items()})
        if merged == totals:
            break
        totals = merged
    return text


def _merge_deepest_paths(path_counts: Counter[str]) -> Counter[str]:
    """Return `path_counts` with each file, and each of the deepest directories, merged into its parent."""
    max_depth = max(path.rstrip("/").count("/") for path in path_counts)
    merged: Counter[str] = Counter()
    for path, count in path_counts.items():
        if not path.endswith("/") or path.rstrip("/").count("/") == max_depth:
            merged[_get_parent_directory(path) or "./"] += count
        else:
            merged[path] += count
    return merged


def _get_parent_directory(path: str) -> str:
    return path[: path.rfind("/", 0, -1) + 1]


def _format_file_list(path_counts: Mapping[str, int]) -> str:
    names_by_directory: defaultdict[str, list[str]] = defaultdict(list)
    for path, count in path_counts.items():
        directory = _get_parent_directory(path)
        name = path[len(directory) :]
        names_by_directory[directory].append(f"{name} ({count})" if count > 1 else name)
    suffixes = {}
    for directory, names in names_by_directory.items():
        suffixes[directory] = names[0] if len(names) == 1 else "{" + ", ".join(names) + "}"
    return _format_directory_list(suffixes)


def _format_directory_list(suffixes: Mapping[str, str]) -> str:
    """Return each directory followed by its suffix. A long common root is stated only once."""
    common_prefix = os.path.commonprefix(list(suffixes))  # noqa: RUF071
    root = ""
    if len(suffixes) > 1 and len(common_prefix) > 10:
        root = common_prefix[: common_prefix.rfind("/") + 1]
    if not root:
        return ", ".join(directory + suffix for directory, suffix in suffixes.items())
    entries = ((directory[len(root) :] or "./") + suffix for directory, suffix in suffixes.items())
    return f"under {root}: {', '.join(entries)}"


def format_label_counts(row_labels: Sequence[Sequence[str]], preceding_labels: Sequence[str], noun: str) -> list[str]:
    """Return phrases that say how many omitted rows have each label, with error labels first.

    A label is skipped if every row has it and it is among `preceding_labels`, those of the row above the range.
    """
    counts = count_items(chain.from_iterable(row_labels))
    labels = [label for label, count in counts.items() if count < len(row_labels) or label not in preceding_labels]
    labels.sort(key=lambda label: not has_error_word(label))
    phrases = [f"{counts[label]} with `{label}`" for label in labels[:_MAX_REPORTED_LABELS]]
    unreported_labels = set(labels[_MAX_REPORTED_LABELS:])
    if unreported_labels:
        row_count = sum(not unreported_labels.isdisjoint(row) for row in row_labels)
        phrases.append(f"other differences in {format_count(row_count, noun)}")
    return phrases


def find_outlier_lines(lines: Sequence[str]) -> set[int]:
    """Return the indexes of the lines that lack a common word, or have a rare value or numeric outlier in a column.

    The test is statistical, so it works in any language and however the output words a failure.
    """
    lines = [line[:_MAX_ROW_LENGTH] for line in lines]
    line_words = [set(_TOKEN.findall(line)) for line in lines]
    word_counts = count_items(chain(*line_words))
    common_words = {word for word, count in word_counts.items() if count >= _MAJORITY_RATIO * len(lines)}
    outliers = {index for index, words in enumerate(line_words) if not common_words <= words}
    for table in _split_tables(lines):
        columns = list(_iter_columns(table))
        outliers.update(find_mismatched_rows(columns))
        for column in columns:
            outliers.update(_find_rare_values(column), find_numeric_outliers(column))
    return outliers


def find_numeric_outliers(column: Sequence[str]) -> list[int]:
    """Return the indexes of the values far outside the 10th to 90th percentile, or [] if one is not a number."""
    try:
        values = [float(value) for value in column]
    except ValueError:
        return []
    sample = sorted(values[:: len(values) // _MAX_SORTED_VALUES + 1])
    low = sample[len(sample) // 10]
    high = sample[len(sample) * 9 // 10 - 1]
    upper_limit = _OUTLIER_FACTOR * high if high > 0 else math.inf
    lower_limit = -math.inf
    if low >= 0:
        # Values that count up from near zero have no low outliers.
        lower_limit = low / _OUTLIER_FACTOR if high < _OUTLIER_FACTOR * low else 0
    return [index for index, value in enumerate(values) if not lower_limit <= value <= upper_limit]


def find_mismatched_rows(columns: Sequence[Sequence[str]]) -> Iterator[int]:
    """Yield the indexes of the rows that differ in two `columns` which are equal in nearly all other rows."""
    for left, right in combinations(columns[:_MAX_COLUMNS], 2):
        if left[0] == right[0] or left[-1] == right[-1]:
            indexes = [index for index, (first, second) in enumerate(zip(left, right, strict=True)) if first != second]
            if len(indexes) <= _RARE_RATIO * len(left):
                yield from indexes


def find_categories(counts: Counter[str]) -> list[str]:
    """Return the values that markers must count, if a few values fill the column. A majority value is left out."""
    most_common = counts.most_common(_MAX_CATEGORIES)
    if not most_common:
        return []
    total = counts.total()
    has_dominant_value = most_common[0][1] * 2 >= total
    if not has_dominant_value:
        if sum(count for _, count in most_common) < _MAJORITY_RATIO * total:
            return []
        if all(_SMALL_NUMBER.fullmatch(value) for value, _ in most_common):
            return []
    return [value for value, count in most_common if _MIN_CATEGORY_COUNT <= count < _MAJORITY_RATIO * total]


def find_line_categories(lines: Sequence[str], groups: Iterable[Sequence[int]]) -> list[list[str]]:
    """Return for each of `lines` its fields that are a category in some column of any of `groups`."""
    tables = _split_tables([line[:_MAX_ROW_LENGTH] for line in lines])
    categories: set[str] = set()
    for table, group in product(tables, groups):
        rows = [table[index] for index in group]
        last_column = [row[-1] for row in rows if row]
        for column in (*_iter_columns(rows), last_column):
            categories.update(filter(_CATEGORY_VALUE.fullmatch, find_categories(count_items(column))))
    return [
        [value for value in dict.fromkeys(chain(*line_rows)) if value in categories]
        for line_rows in zip(*tables, strict=True)
    ]


def _split_tables(lines: Sequence[str]) -> list[list[list[str]]]:
    """Return `lines` as a table split at whitespace and, if most lines share a separator, as one split at that."""
    tables = [[line.split() for line in lines]]
    for separator in _SEPARATORS:
        if sum(separator in line for line in lines) >= _MAJORITY_RATIO * len(lines):
            tables.append([[value.strip() for value in line.split(separator)] for line in lines])
            break
    return tables


def _iter_columns(rows: list[list[str]]) -> Iterator[tuple[str, ...]]:
    return zip_longest(*(row[:_MAX_COLUMNS] for row in rows), fillvalue="")


def _find_rare_values(column: Sequence[str]) -> Iterator[int]:
    """If a few values fill most of `column`, yield the index of each rare value and of the first of each other."""
    counts = count_items(column)
    max_rare_count = max(1, _RARE_RATIO * len(column))
    if sum(count for count in counts.values() if count > max_rare_count) >= _MAJORITY_RATIO * len(column):
        yield from (index for index, value in enumerate(column) if counts[value] <= max_rare_count)
        yield from (column.index(value) for value, count in counts.items() if count > max_rare_count)
