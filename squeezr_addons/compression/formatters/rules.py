"""Finds the spans of lines that a formatter describes.

Most formatters need only their line patterns. PARSERS handle output in which hiding a line depends on distant lines.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from typing import Literal, NamedTuple

from squeezr_addons.compression.formatters.catalog import BuiltinFormatter, FormatterSelection, load_builtin_formatters
from squeezr_addons.compression.text_scan import Deadline
from squeezr_addons.config.schema import DropRule, Formatter

_CUSTOM_MATCH_TIMEOUT_SECONDS = 0.25
_NEVER_MATCHES = "(?!)"

_GO_TEST_SWITCH = re.compile(r"=== (?:RUN|PAUSE|CONT|NAME) +(\S+)$")
_GO_RESULT = re.compile(r" *--- (PASS|FAIL|SKIP): (\S+) \(")
_GO_PACKAGE_END = re.compile(r"(?:ok|FAIL) *\t|(?:PASS|FAIL)$")
_GTEST_PASSED = re.compile(r"\[       OK \] (?P<test>\S+?),? ")
_GTEST_STARTED = re.compile(r"\[ RUN      \] (?P<test>\S+)$")
_CTEST_PASSED = re.compile(r" *\d+/\d+ Test +#(?P<test>\d+): .*\.  +Passed +[\d.]+ sec$")
_CTEST_STARTED = re.compile(r" +Start +(?P<test>\d+): ")
_XCTEST_PASSED = re.compile(r"Test [Cc]ase '(?P<test>.*)' passed ")
_XCTEST_STARTED = re.compile(r"Test [Cc]ase '(?P<test>.*)' started")
_TREE_ENTRY = re.compile(r"((?:[│| \xa0][ \xa0]{2} )*)[├└|`][─-]{2} (.*)")
_DEPENDENCY_DIRECTORIES = frozenset({"node_modules", ".git", "__pycache__", ".venv"})
_WATCH_FRAME = re.compile(r"Refreshing (?:run|checks) status every ")

type MatchMethod = Literal["match", "search"]
type Matcher = Callable[[str], object]


class Span(NamedTuple):
    """A range of lines that is hidden whole or not at all."""

    start: int
    end: int
    label: str = ""
    """The marker's noun for the span. Empty for lines that only accompany other hidden lines."""
    has_name: bool = False
    """The first line contains a name, in which a word such as "error" is not a failure."""
    is_duplicate: bool = False
    """The same lines are visible elsewhere in the output."""


class FormatterMatcher:
    """Matches the patterns of one formatter against lines."""

    def __init__(self, formatter: Formatter, deadline: Deadline) -> None:
        self.formatter = formatter
        self._deadline = deadline
        self._compile_pattern = (
            _compile_trusted_pattern if isinstance(formatter, BuiltinFormatter) else _compile_with_timeout
        )

    def has_shape(self, lines: list[str]) -> bool:
        """Return True if one of `lines` matches the formatter's `shape` pattern."""
        self._deadline.raise_if_expired()
        return bool(self.formatter.shape) and any(map(self._compile_pattern(self.formatter.shape), lines))

    def find_kept_lines(self, lines: list[str]) -> Iterator[int]:
        """Yield the indexes of the lines that the formatter's `keep` rules cover."""
        for rule in self.formatter.keep:
            match_start = self._compile_pattern(rule.start)
            match_end = self._compile_pattern(rule.until or _NEVER_MATCHES)
            is_inside = False
            for index, line in enumerate(lines):
                is_inside = (is_inside and not match_end(line)) or bool(match_start(line))
                if is_inside:
                    yield index

    def find_spans(self, lines: list[str], command: str, selection: FormatterSelection) -> Iterator[Span]:
        """Yield the spans that the formatter's `drop` rules match in `lines`, the output of `command`."""
        for rule in self.formatter.drop:
            self._deadline.raise_if_expired()
            is_requested = rule.unless and self._compile_pattern(rule.unless, "search")(command)
            if is_requested or (rule.loose and selection.is_chained):
                continue
            if rule.after and not selection.can_sample and isinstance(self.formatter, BuiltinFormatter):
                continue
            spans = list(self._match_drop_rule(rule, lines))
            if rule.repeated:
                spans = list(_find_duplicates(spans, lines))
            if isinstance(self.formatter, BuiltinFormatter) and self.formatter.echoes_commands:
                spans = list(_find_repeated_options(spans, lines))
            yield from spans[rule.after :]

    def _match_drop_rule(self, rule: DropRule, lines: list[str]) -> Iterator[Span]:
        match_start = self._compile_pattern(rule.line)
        match_continuation = self._compile_pattern(rule.then or _NEVER_MATCHES)
        end = 0
        for index, line in enumerate(lines):
            if index >= end and match_start(line):
                end = index + 1
                while end < len(lines) and match_continuation(lines[end]):
                    end += 1
                if not rule.before or any(map(self._compile_pattern(rule.before), lines[end : end + 1])):
                    yield Span(index, end, rule.what, rule.named)


def compile_shapes() -> None:
    """Precompile every built-in `shape` pattern. The output of an unknown program is matched against all of them."""
    for formatter in load_builtin_formatters():
        _compile_trusted_pattern(formatter.shape)


def _find_duplicates(spans: list[Span], lines: list[str]) -> Iterator[Span]:
    seen_blocks = set()
    for span in spans:
        block = tuple(lines[span.start : span.end])
        if block in seen_blocks:
            yield span._replace(is_duplicate=True)
        seen_blocks.add(block)


def _find_repeated_options(spans: list[Span], lines: list[str]) -> Iterator[Span]:
    """Yield the `spans` whose command has no options, or the same options as an earlier one."""
    seen_options: set[tuple[str, ...]] = {()}
    for span in spans:
        options = tuple(word for word in lines[span.start].split() if word.startswith("-"))
        if options in seen_options:
            yield span
        seen_options.add(options)


@lru_cache(maxsize=1024)
def _compile_trusted_pattern(pattern: str, method: MatchMethod = "match") -> Matcher:
    compiled = re.compile(pattern)
    return compiled.match if method == "match" else compiled.search


@lru_cache(maxsize=256)
def _compile_with_timeout(pattern: str, method: MatchMethod = "match") -> Matcher:
    """Compile a user's `pattern` to a matcher that raises TimeoutError on catastrophic backtracking."""
    import regex

    return partial(getattr(regex.compile(pattern), method), timeout=_CUSTOM_MATCH_TIMEOUT_SECONDS)


def parse_go_test(lines: list[str], command: str) -> Iterator[Span]:
    """Yield the lines of passing tests. A test without a result stays visible, and so does what a test logged.

    A test's output precedes its result, and the output of parallel tests is interleaved.
    """
    package_ends = [index for index, line in enumerate(lines) if _GO_PACKAGE_END.match(line)]
    for start, end in pairwise([0, *package_ends, len(lines)]):
        yield from _parse_go_package(lines, range(start, end))


def _parse_go_package(lines: list[str], indexes: range) -> Iterator[Span]:
    # Test names, by the index of a result line or of a line that switches to that test's output.
    results: dict[int, str] = {}
    switches: dict[int, str] = {}
    non_passing_tests = set()
    for index in indexes:
        result = _GO_RESULT.match(lines[index])
        if result:
            results[index] = result[2]
            if result[1] != "PASS":
                non_passing_tests.add(result[2])
        switch = _GO_TEST_SWITCH.match(lines[index])
        if switch:
            switches[index] = switch[1]

    passing_tests = set(results.values()) - non_passing_tests
    for start, end in pairwise([*sorted(results | switches), indexes.stop]):
        if results.get(start) in passing_tests:
            yield Span(start, start + 1, "passing test", has_name=True)
        elif switches.get(start) in passing_tests and end == start + 1:
            yield Span(start, end, has_name=True)


def parse_gh_watch(lines: list[str], command: str) -> Iterator[Span]:
    """Yield the lines of every status report but the last. Without a terminal, `gh` prints each refresh in full."""
    starts = [index for index, line in enumerate(lines) if _WATCH_FRAME.match(line)]
    if not starts:
        return
    last_report = set(lines[starts[-1] :])
    for start, end in pairwise(starts):
        yield Span(start, start + 1, "earlier status report")
        for index in range(start + 1, end):
            is_duplicate = lines[index] in last_report
            if is_duplicate or not lines[index].lstrip().startswith("X "):
                yield Span(index, index + 1, is_duplicate=is_duplicate)


def parse_test_events(
    start_pattern: re.Pattern[str], pass_pattern: re.Pattern[str], lines: list[str], command: str
) -> Iterator[Span]:
    """Yield the start and result lines of passing tests. The start line of a test that hung or crashed stays."""
    start_indexes: dict[str, int] = {}
    for index, line in enumerate(lines):
        start_match = start_pattern.match(line)
        if start_match:
            start_indexes[start_match["test"]] = index
            continue
        pass_match = pass_pattern.match(line)
        if pass_match:
            start = start_indexes.pop(pass_match["test"], None)
            if start is not None:
                yield Span(start, start + 1, has_name=True)
            yield Span(index, index + 1, "passing test", has_name=True)


def parse_tree(lines: list[str], command: str) -> Iterator[Span]:
    """Yield the entries inside dependency and cache directories that `command` does not name."""
    hidden_directories = {name for name in _DEPENDENCY_DIRECTORIES if name not in command}
    directory_depth = None
    for index, entry in enumerate(map(_TREE_ENTRY.match, lines)):
        if entry and directory_depth is not None and len(entry[1]) > directory_depth:
            yield Span(index, index + 1, "inner path", has_name=True)
        elif entry and entry[2].rstrip("/") in hidden_directories:
            directory_depth = len(entry[1])
        else:
            directory_depth = None


PARSERS: dict[str, Callable[[list[str], str], Iterator[Span]]] = {
    "go_test": parse_go_test,
    "googletest": partial(parse_test_events, _GTEST_STARTED, _GTEST_PASSED),
    "ctest": partial(parse_test_events, _CTEST_STARTED, _CTEST_PASSED),
    "xctest": partial(parse_test_events, _XCTEST_STARTED, _XCTEST_PASSED),
    "gh_watch": parse_gh_watch,
    "tree": parse_tree,
}
