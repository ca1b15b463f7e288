"""Rules whose output keeps all information except terminal noise. They preserve the order of lines."""

import os.path
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import batched, groupby, pairwise

import msgspec

from squeezr_addons import rawjson
from squeezr_addons.compression.markers import END_MARKER, format_count, format_marker, format_quote, is_quotable
from squeezr_addons.compression.text_scan import Deadline, split_lines
from squeezr_addons.compression.tool_calls import CallInfo
from squeezr_addons.compression.validation import has_failure_or_exit_status
from squeezr_addons.rawjson import Fragment

# An escape sequence that moves the cursor to the start of the line is equivalent to a carriage return.
_TO_LINE_START = re.compile(r"\x1b\[[01]?G")
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-9;:?<=>]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[()][A-B0-2]|[78=>])"
)
# Removing a cursor movement between two words would join them.
_CURSOR_MOVEMENT = re.compile(r"(?<=\S)\x1b\[[0-9;]*[A-HZdf]")
_PROGRESS_BAR = re.compile(r"\[[=#>. -]{5,}\].*\d|\d.*\[[=#>. -]{5,}\]|[█▏▎▍▌▋▊▉━░▒▓]{3}|%\|[ █-▏]|^\s*[⠀-⣿]")
_PROGRESS_COUNTER = re.compile(r"(?<![\d./])(\d{1,9})(?:(?:\.\d+)? ?%| ?/ ?(\d{1,9})(?![\d/]))")
_FIELD_SEPARATOR = re.compile(r"\t|[,;]\S")
_FIRST_WORD = re.compile(r"[^\W\d]{2,}(?: [^\W\d]+)*|$")
_SPINNER = re.compile(r"^[|/\\-] | [|/\\-]$")
_MIN_PROGRESS_STATES = 3
_MAX_PROGRESS_BAR_LENGTH = 500
_MIN_REPEAT_LENGTH = 100
_PADDING = " " * 20

_SEARCH_RESULT = re.compile(r"((?:[A-Za-z]:\\)?[\w.@~/\\(\[$][^\s:]{0,400}+):(\d+:)?")
_FILE_NAME_HINT = re.compile(r"/|\\|\.[A-Za-z]\w*$|file$")
_CONTEXT_SEPARATOR = re.compile(r"-(?=\d+-)")
_ROOT_DIRECTORY = re.compile(r"/[^\s:]*/")
_PATH = re.compile(r"[\w.@~/(\[$][^\s:{},\"'`]*+")
_MAX_PATH_LENGTH = 500
_NAMES_PER_LINE = 20
_DIRECTORY_HEADING = "@@ under "
_MAX_LOOKAHEAD_PATHS = 8
_LINE_OVERHEAD = 4

# Group 1 is the line number that a search has added, and group 2 the prefix.
_LOG_PREFIX = re.compile(r"(\d{1,9}[:-](?!\d\d-))?((?:[^\t]{1,200}\t){0,2}\d{4}-\d\d-\d\dT\d\d:\d\d:)(?=\d\d\.\d{6})")
_MIN_PREFIX_SAVED_LENGTH = 150

_TABLE_DESCRIPTION = 'arrays of objects are shown as "@keys" and "@rows", which the original does not have'
_MIN_TABLE_ROWS = 3
_MAX_TABLE_DEPTH = 6

type _Row = tuple[str, str]
"""A line split into the file or directory that it names ("" for none) and the remainder."""


@dataclass(slots=True)
class Candidate:
    """A text that rules rewrite in sequence."""

    text: str
    original_id: str
    deadline: Deadline
    savings: dict[str, int] = field(default_factory=dict)
    """The number of characters removed, by technique."""
    redraw_count: int = 0
    """The number of progress bar states that are removed from `text`, and that no marker states yet."""

    def copy(self) -> "Candidate":
        return replace(self, savings=dict(self.savings))

    def apply_rule(self, technique: str, rule: Callable[[str], str | None]) -> bool:
        """Replace the text by the output of `rule` if that is shorter, and return True if it was replaced."""
        text = rule(self.text)
        self.deadline.raise_if_expired()
        if text is None or len(text) >= len(self.text):
            return False
        self.savings[technique] = self.savings.get(technique, 0) + len(self.text) - len(text)
        self.text = text
        return True


def remove_terminal_noise(candidate: Candidate, call: CallInfo) -> None:
    """Remove escape sequences, redraws and padding from `candidate`, unless `call` may print lines of files.

    `apply_grouping_rules` adds the marker for the redraws, because the rules in between skip a text that has one.
    """
    if call.is_exact:
        return
    candidate.apply_rule("terminal", strip_escapes)
    text, redraw_count = _remove_redraws(candidate.text)
    marker_length = len(_format_redraw_marker(redraw_count, candidate.original_id))
    if len(text) + marker_length < len(candidate.text) and candidate.apply_rule("terminal", lambda _: text):
        candidate.redraw_count = redraw_count
    candidate.apply_rule("terminal", strip_padding)


def apply_grouping_rules(candidate: Candidate, call: CallInfo) -> None:
    """Group the search results, JSON records, repeated lines and paths in `candidate`, unless it is a file read."""
    if not (call.output_type.has_file_content or call.line_number_prefix):
        _group_lines(candidate, call)
    if candidate.redraw_count:
        candidate.text = f"{_format_redraw_marker(candidate.redraw_count, candidate.original_id)}\n{candidate.text}"
        candidate.redraw_count = 0


def _group_lines(candidate: Candidate, call: CallInfo) -> None:
    original_id = candidate.original_id
    if call.output_type.has_search_results:
        _apply_marked_rule(candidate, "search", group_search_results, "hits grouped by file")
    if call.is_exact:
        return
    is_minified = candidate.apply_rule("json", minify_json)
    is_tabulated = _apply_marked_rule(candidate, "json", tabulate_json, _TABLE_DESCRIPTION)
    if not (is_minified or is_tabulated):
        candidate.apply_rule("repeats", lambda text: collapse_repeats(text, original_id))
        _apply_marked_rule(candidate, "paths", group_paths, "paths grouped by directory")
        candidate.apply_rule("prefixes", lambda text: factor_log_prefixes(text, original_id))


def _apply_marked_rule(
    candidate: Candidate, technique: str, rule: Callable[[str], str | None], description: str
) -> bool:
    """Apply `rule` under a marker with `description`, and return True if that made `candidate` shorter."""
    text = rule(candidate.text)
    if text is None:
        return False
    return candidate.apply_rule(technique, lambda _: f"{format_marker(description, candidate.original_id)}\n{text}")


def strip_escapes(text: str) -> str:
    if "\x1b" not in text:
        return text
    return _ESCAPE_SEQUENCE.sub("", _CURSOR_MOVEMENT.sub(" ", _TO_LINE_START.sub("\r", text)))


def strip_padding(text: str) -> str:
    """Remove the spaces that pad a captured screen to its right edge. A few trailing spaces may be data, and stay."""
    if f"{_PADDING}\n" not in text:
        return text
    return "\n".join(line.rstrip(" ") if line.endswith(_PADDING) else line for line in text.split("\n"))


def collapse_redraws(text: str) -> str:
    """Keep only the last state of each progress bar. Other text before a carriage return is data, and stays."""
    return _remove_redraws(text)[0]


def _format_redraw_marker(redraw_count: int, original_id: str) -> str:
    return format_marker(f"{format_count(redraw_count, 'progress update')} omitted", original_id)


def _remove_redraws(text: str) -> tuple[str, int]:
    """Return `text` without the overwritten states of progress bars, and the number of those states."""
    if text.count("\r") == text.count("\r\n"):
        return text, 0
    lines = text.split("\n")
    redraw_count = 0
    for index, line in enumerate(lines):
        if "\r" not in line[:-1]:
            continue
        states = [state for state in line.split("\r") if state.strip()]
        kept_states = list(_iter_kept_states(states, starts_with_return=line.startswith("\r")))
        redraw_count += len(states) - len(kept_states)
        lines[index] = "\r".join(kept_states) + ("\r" if line.endswith("\r") else "")
    return "\n".join(lines), redraw_count


def _iter_kept_states(states: list[str], *, starts_with_return: bool) -> Iterator[str]:
    """Yield the last of one line's `states`, and each earlier one that is not identified as progress."""
    remaining_count = len(states)
    for _, group in groupby(states, lambda state: next(_FIRST_WORD.finditer(state))[0]):
        run = list(group)
        is_animation = _is_spinner(run) or _is_counter(run, starts_with_return=starts_with_return)
        for position, state in enumerate(run, 1):
            remaining_count -= 1
            is_progress = (is_animation and position < len(run)) or _PROGRESS_BAR.search(
                state[:_MAX_PROGRESS_BAR_LENGTH]
            )
            if not (remaining_count and is_progress) or has_failure_or_exit_status(state):
                yield state


def _is_spinner(states: list[str]) -> bool:
    """Return True if `states` differ, and only in a spinner character."""
    return len(set(states)) > 1 and len({_SPINNER.sub("", state) for state in states}) == 1


def _is_counter(states: list[str], *, starts_with_return: bool) -> bool:
    """Return True if `states` count up to one total, as a percentage or a fraction.

    Records that end in a carriage return can do so too. Unlike them, a counter starts with one or reaches its total.
    """
    if len(states) < _MIN_PROGRESS_STATES or any(map(_FIELD_SEPARATOR.search, states)):
        return False
    matches = list(filter(None, map(_PROGRESS_COUNTER.search, states)))
    totals = {int(match[2] or 100) for match in matches}
    counts = [int(match[1]) for match in matches]
    if len(matches) < len(states) or len(totals) > 1 or any(left > right for left, right in pairwise(counts)):
        return False
    return starts_with_return or counts[0] < counts[-1] == totals.pop()


def factor_log_prefixes(text: str, original_id: str) -> str:
    """Replace the job, step, date and minute that consecutive lines of a CI or container log share by `…`."""
    if text.startswith("@@ ") or "\n@@ " in text:  # a diff, or lines that are already grouped
        return text
    output: list[str] = []
    for prefix, group in groupby(split_lines(text), _get_log_prefix):
        lines = list(group)
        is_cost_effective = len(prefix) * (len(lines) - 1) >= _MIN_PREFIX_SAVED_LENGTH
        if not is_cost_effective or not is_quotable(prefix) or has_failure_or_exit_status(prefix):
            output += lines
            continue
        description = f"down to {END_MARKER}, each line's first … is {format_quote(prefix)}"
        output.append(format_marker(description, original_id))
        output += [line.replace(prefix, "…", 1) for line in lines]
        output.append(END_MARKER)
    return "\n".join(output)


def _get_log_prefix(line: str) -> str:
    match = _LOG_PREFIX.match(line)
    return match[2] if match else ""


def collapse_repeats(text: str, original_id: str) -> str:
    """Replace each long run of identical lines by its first line and a marker with the count."""
    output: list[str] = []
    for line, group in groupby(text.split("\n")):
        run = list(group)
        repeat_count = len(run) - 1
        if repeat_count > 1 and repeat_count * (len(line.strip()) + 1) > _MIN_REPEAT_LENGTH:
            output.append(line)
            output.append(format_marker(f"the line above, {format_count(repeat_count, 'more time')}", original_id))
        else:
            output += run
    return "\n".join(output)


def group_search_results(text: str) -> str:
    """Name each file once: `path:12:text` becomes `12:text` under `@@ file path`."""
    lines = split_lines(text)
    return "\n".join(_rewrite_runs(lines, parse_search_results(lines), _format_search_results))


def group_paths(text: str) -> str:
    """Name each directory once: consecutive paths in it become `directory/{a,b}`."""
    lines = split_lines(text)
    rows = [_split_directory(line) if "/" in line and _PATH.fullmatch(line) else ("", line) for line in lines]
    return "\n".join(_rewrite_runs(lines, rows, _format_paths))


def _rewrite_runs(lines: list[str], rows: list[_Row], format_run: Callable[[list[_Row]], list[str]]) -> Iterator[str]:
    """Yield `lines`, with each run of `rows` that have a path replaced by `format_run(run)` if that is shorter."""
    end = 0
    for has_path, group in groupby(rows, lambda row: bool(row[0])):
        run = list(group)
        start = end
        end += len(run)
        old_lines = lines[start:end]
        if not has_path or len(run) == 1:
            yield from old_lines
            continue
        new_lines = format_run(run)
        is_last_run = lines[end : end + 2] in ([], [""])
        if not is_last_run and any(line.startswith("@@ ") for line in new_lines):
            new_lines.append(END_MARKER)
        yield from min(old_lines, new_lines, key=_estimate_size)


def _estimate_size(lines: list[str]) -> int:
    return sum(map(len, lines)) + _LINE_OVERHEAD * len(lines)


def parse_search_results(lines: list[str]) -> list[_Row]:
    """Split each match or context line of grep-style output into its file and the remainder."""
    matches = _match_search_results(lines)
    root = _find_root_directory(lines, matches)
    files = {match[1] for match in matches if match}
    rows: list[_Row] = []
    for line, match in zip(lines, matches, strict=True):
        if match:
            file = match[1]
            # Without a line number, the remainder keeps its colon.
            remainder = line[match.start(2) if match[2] else match.end(1) :]
        else:
            line = line.removeprefix(root)
            ends = (separator.start() for separator in _CONTEXT_SEPARATOR.finditer(line, 0, _MAX_PATH_LENGTH))
            file = next((line[:end] for end in ends if line[:end] in files), "")
            remainder = line[len(file) + 1 :]
        if file and not file.startswith("/"):
            file = root + file
        rows.append((file, remainder))
    for index in range(1, len(lines) - 1):
        if lines[index] == "--" and rows[index + 1][0]:
            rows[index] = (rows[index - 1][0], "--")
    return rows


def _match_search_results(lines: list[str]) -> list[re.Match[str] | None]:
    """Match each line as `path:` or `path:number:`. If any line has a number, lines without one do not match."""
    is_file = cache(_FILE_NAME_HINT.search)
    matches = [match if match and is_file(match[1]) else None for match in map(_SEARCH_RESULT.match, lines)]
    if any(match and match[2] for match in matches):
        return [match if match and match[2] else None for match in matches]
    return matches


def _find_root_directory(lines: list[str], matches: list[re.Match[str] | None]) -> str:
    """Return the directory that context lines have before the paths of `matches`, or "".

    Claude Code's Grep prints a relative path for a match, and an absolute path for its context.
    """
    nearest_match = next(filter(None, matches), None)
    for line, match in zip(lines, matches, strict=True):
        nearest_match = match or nearest_match
        if nearest_match and not match and line.startswith("/") and not nearest_match[1].startswith("/"):
            root, path, remainder = line[:_MAX_PATH_LENGTH].partition(nearest_match[1])
            if path and _ROOT_DIRECTORY.fullmatch(root) and _CONTEXT_SEPARATOR.match(remainder):
                return root
    return ""


def _split_directory(path: str) -> _Row:
    end = path.rfind("/", 0, -1) + 1
    return path[:end], path[end:]


def factor_directories(paths: list[str]) -> Iterator[tuple[str, str]]:
    """For each path, yield the heading to print before it ("" for none), and the path relative to the last heading."""
    current_directory = ""
    for index, path in enumerate(paths):
        base_directory = current_directory if path.startswith(current_directory) else ""
        best_directory = base_directory
        best_saving = 0
        for count in range(2, min(_MAX_LOOKAHEAD_PATHS, len(paths) - index) + 1):
            prefix = os.path.commonprefix([path[:-1], *paths[index + 1 : index + count]])  # noqa: RUF071
            directory = prefix[: prefix.rfind("/") + 1]
            heading_cost = len(directory) + 2 * len(_DIRECTORY_HEADING)
            saving = (len(directory) - len(base_directory)) * count - heading_cost
            if saving > best_saving:
                best_directory = directory
                best_saving = saving
        if best_directory == current_directory:
            heading = ""
        elif best_directory:
            heading = _DIRECTORY_HEADING + best_directory
        else:
            heading = END_MARKER
        current_directory = best_directory
        yield heading, path[len(best_directory) :]


def _format_search_results(run: list[_Row]) -> list[str]:
    groups = [(file, [remainder for _, remainder in rows]) for file, rows in groupby(run, lambda row: row[0])]
    files = [file for file, _ in groups]
    output: list[str] = []
    for (heading, name), (_, lines) in zip(factor_directories(files), groups, strict=True):
        if heading:
            output.append(heading)
        output.append(f"@@ file {name}")
        output += lines
    return output


def _format_paths(run: list[_Row]) -> list[str]:
    lines: list[str] = []
    for directory, rows in groupby(run, lambda row: row[0]):
        for names in batched([name for _, name in rows], _NAMES_PER_LINE):
            if len(names) == 1:
                lines.append(directory + names[0])
            else:
                lines.append(directory + "{" + ",".join(names) + "}")
    prefixes = [line.partition("{")[0] + "{" if "{" in line else line for line in lines]
    output: list[str] = []
    for (heading, relative_prefix), prefix, line in zip(factor_directories(prefixes), prefixes, lines, strict=True):
        if heading:
            output.append(heading)
        output.append(relative_prefix + line[len(prefix) :])
    return output


def minify_json(text: str) -> str | None:
    """Return `text` without white space, or None if it is not one JSON object or array. Values keep their spelling."""
    if text.lstrip()[:1] not in ("{", "["):
        return None
    try:
        return msgspec.json.format(text.encode(), indent=-1).decode()
    except (ValueError, RecursionError):
        return None


def tabulate_json(text: str) -> str | None:
    """Return `text` minified and with its arrays of uniform objects as tables, or None if it has no such array."""
    minified = minify_json(text)
    if minified is None or '"@keys"' in minified:
        return None
    tabulated = bytes(_tabulate_arrays(minified.encode(), 0)).decode()
    return None if tabulated == minified else tabulated


def _tabulate_arrays(raw: Fragment, depth: int) -> Fragment:
    data = bytes(raw)
    if depth > _MAX_TABLE_DEPTH or data[0] not in b"[{" or b"},{" not in data:
        return data
    if data[0] in b"{":
        fields = rawjson.split_object(data)
        if rawjson.join_object(fields) != data:  # A key is duplicated or has a non-canonical escape.
            return data
        return rawjson.join_object({key: _tabulate_arrays(value, depth + 1) for key, value in fields.items()})
    items = rawjson.split_array(data)
    return _format_table(data, items) or rawjson.join_array(_tabulate_arrays(item, depth + 1) for item in items)


def _format_table(data: bytes, items: list[Fragment]) -> bytes | None:
    try:
        rows = msgspec.json.decode(data, type=list[dict[str, msgspec.Raw]])
    except ValueError:
        return None
    keys = list(rows[0])
    if len(items) < _MIN_TABLE_ROWS or not keys or any(list(row) != keys for row in rows):
        return None
    if msgspec.json.encode(rows) != data:
        return None
    body = b",\n".join(rawjson.join_array(row.values()) for row in rows)
    return b'{"@keys":%b,"@rows":[\n%b]}' % (rawjson.encode_json(keys), body)
