"""The text of an index: one line for each removed tool call, and the assistant's notes between them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from squeezr_addons import rawjson
from squeezr_addons.compression.lossy.excerpt import get_base_name
from squeezr_addons.compression.markers import MARKER_PREFIX, format_count
from squeezr_addons.compression.secrets import has_credential, mask_credentials
from squeezr_addons.compression.tool_calls import get_first_string
from squeezr_addons.conversation.compaction.outcomes import describe_outcome, quote_text, truncate_middle
from squeezr_addons.conversation.compaction.retention import ToolCall

_MAX_COMMAND_LENGTH = 150
_MAX_PATH_LENGTH = 90
_MAX_ARGUMENTS_LENGTH = 160
_MAX_SNIPPET_LENGTH = 80
_MAX_DEFINITION_NAMES = 5
_MAX_SCANNED_LENGTH = 20_000
_MIN_CALLS_FOR_NEW_ROOT = 3

_DEFINITION_NAME = re.compile(
    r"\n(?:[-+ ]|@@ )?+[ \t]*+(?:(?:export|default|pub(?:\(\w+\))?|public|private|protected|static|async) )*"
    r"(?:def|defp|class|func|fn|fun|function|struct|enum|trait|interface|type) (?:\([^()\n]*\) )?(\w+)\b(?! =)"
)
_LEADING_CD = re.compile(r"cd [\"']?([^\s\"';&]+)[\"']?(?: ?&& ?|; ?|\n)")
_DELETED_FILE = re.compile(r"\*(?<=^\*)\*\* (?:Delete File|Move to): .+$", re.MULTILINE)
OLD_TEXT_KEYS = ("old_string", "oldString", "old_str")
_DIRECTORY_KEYS = ("workdir", "cwd", "dir_path")
# Arguments that say nothing about what a call did.
_IGNORED_KEYS = frozenset({"timeout", "timeout_ms", "yield_time_ms", "max_output_tokens", "max_tokens", "workdir"})


class IndexText(NamedTuple):
    body: str
    root: str
    """The directory that the paths in `body` are relative to, or ""."""


def format_index(text: IndexText, call_count: int, index_id: str, previous: IndexText | None) -> str:
    """Return an index with its header. Only a compaction's first index, without `previous`, explains the format."""
    summary = f"{MARKER_PREFIX}index of {format_count(call_count, 'earlier tool call')}"
    has_new_root = text.root and (previous is None or previous.root != text.root)
    root_note = f" Paths from here on are relative to {quote_text(text.root)}." if has_new_root else ""
    if previous:
        header = f"{summary}; id {index_id}, and {index_id}/N for call N.{root_note}]"
    else:
        header = (
            f"{summary}, as of this point; id {index_id}. Expand id {index_id}/N for the input and result of call N,"
            f" or id {index_id} with a pattern to search all removed calls. To-do updates and empty polls have no line."
            f" Notes are your own words.{root_note} Read a file again before you edit it.]"
        )
    # By line, since the mask of a private key would otherwise extend over the following calls.
    index = f"{header}\n{text.body}".rstrip()
    return "\n".join(map(mask_credentials, index.split("\n"))) if has_credential(index) else index


class IndexWriter:
    """Writes the lines of one compaction's indexes, in order."""

    def __init__(self, calls: Sequence[ToolCall]) -> None:
        """`calls` are all of the calls that the compaction covers, those that it keeps included."""
        self._root = _find_root_directory(calls)
        self._last_edit_indexes: defaultdict[str, dict[str, int]] = defaultdict(dict)
        """By file name and path. A file may be named by an absolute and by a relative path."""
        for call in calls:
            for path in () if call.is_error else call.info.edited_paths:
                self._last_edit_indexes[get_base_name(path)][path.removeprefix("./")] = call.index

    def write_index(self, calls: Sequence[ToolCall], notes: Mapping[ToolCall, Sequence[str]]) -> IndexText:
        """Return the lines for one run of `calls`. `notes` has the assistant's text ahead of each call."""
        run_root = _find_root_directory(calls)
        if not f"{run_root}/".startswith(f"{self._root}/") and len(calls) >= _MIN_CALLS_FOR_NEW_ROOT:
            self._root = run_root or self._root
        body = "\n".join(self._iter_lines(calls, notes))
        return IndexText(body or "(only to-do updates or empty polls)", self._root)

    def _is_edited_later(self, path: str, call: ToolCall) -> bool:
        suffix = "/" + path.removeprefix("./").lstrip("/")
        return any(
            index > call.index and (f"/{edited_path}".endswith(suffix) or suffix.endswith(f"/{edited_path}"))
            for edited_path, index in self._last_edit_indexes[get_base_name(path)].items()
        )

    def _iter_lines(self, calls: Sequence[ToolCall], notes: Mapping[ToolCall, Sequence[str]]) -> Iterator[str]:
        outcomes = {call: describe_outcome(call) for call in calls}
        group_keys: dict[ToolCall, object] = {}
        note_count = 0
        for call in calls:
            note_count += bool(notes.get(call))
            is_plain_edit = call.info.edited_paths and not call.info.command and not outcomes[call]
            group_keys[call] = (note_count, call.info.edited_paths) if is_plain_edit else call
        number = 1
        for _, grouped_calls in groupby(calls, group_keys.get):
            group = list(grouped_calls)
            for note in notes.get(group[0], ()):
                yield f"note: {' '.join(note.split())}"
            label = str(number) if len(group) == 1 else f"{number}-{number + len(group) - 1}"
            number += len(group)
            outcome = outcomes[group[0]]
            if not _is_omitted(group[0]):
                yield f"{label} {self._describe_calls(group, outcome)}" + (f" -> {outcome}" if outcome else "")

    def _describe_calls(self, group: Sequence[ToolCall], outcome: str) -> str:
        call = group[0]
        info = call.info
        tool = _escape_line(info.tool[:_MAX_PATH_LENGTH])
        if info.command:
            description = self._describe_command(call)
        elif info.edited_paths:
            description = self._describe_edits(group, is_applied=not outcome)
        elif info.output_type.files:
            description = self._format_paths(info.output_type.files) + _describe_range(call)
        else:
            description = self._describe_arguments(info.arguments)
        stale_paths = [path for path in call.read_paths if self._is_edited_later(path, call)]
        if stale_paths and len(call.read_paths) > 1:
            description += f" ({_escape_line(', '.join(dict.fromkeys(map(get_base_name, stale_paths))))} edited below)"
        elif stale_paths:
            description += " (edited below)"
        return f"{tool} {description}".rstrip()

    def _describe_command(self, call: ToolCall) -> str:
        command = call.info.command.strip()
        leading_cd = _LEADING_CD.match(command)
        if leading_cd and self._is_root(leading_cd[1]):
            command = command[leading_cd.end() :]
        command = self._make_paths_relative(command)
        description = _escape_line(truncate_middle(command, _MAX_COMMAND_LENGTH))
        purpose = call.info.arguments.get("description")
        if len(command) > _MAX_COMMAND_LENGTH and isinstance(purpose, str):
            description = _escape_line(truncate_middle(command, _MAX_COMMAND_LENGTH * 2 // 3))
            description += f" ({quote_text(purpose, _MAX_SNIPPET_LENGTH)})"
        directory = _get_directory(call)
        if directory and not self._is_root(directory):
            description += f" (in {self._format_paths([directory])})"
        if call.info.edited_paths:
            description += f" (edits {self._format_paths(call.info.edited_paths)})"
        return description

    def _describe_edits(self, group: Sequence[ToolCall], *, is_applied: bool) -> str:
        info = group[0].info
        parts = [self._format_paths(info.edited_paths)]
        if not is_applied:
            return f"{parts[0]} (no success reported)"
        if len(group) > 1:
            parts.append(f"{len(group)} edits")
        elif info.written_label.startswith("write"):
            parts.append(format_count(len(info.written_text.splitlines()), "line"))
        texts = [text[:_MAX_SCANNED_LENGTH] for call in group for text in (_get_old_text(call), call.info.written_text)]
        parts += [quote_text(self._make_paths_relative(line)) for text in texts for line in _DELETED_FILE.findall(text)]
        names = list(dict.fromkeys(name for text in texts for name in _DEFINITION_NAME.findall(f"\n{text}")))
        if names:
            suffix = " and others" if len(names) > _MAX_DEFINITION_NAMES else ""
            parts.append(f"involving {', '.join(names[:_MAX_DEFINITION_NAMES])}{suffix}")
        else:
            parts += _quote_first_change(group[0])
        return ", ".join(parts)

    def _describe_arguments(self, arguments: Mapping[str, object]) -> str:
        shown = {key: value for key, value in arguments.items() if key not in _IGNORED_KEYS and value not in ("", None)}
        text = self._make_paths_relative(rawjson.encode_json(shown).decode()) if shown else ""
        return _escape_line(truncate_middle(text, _MAX_ARGUMENTS_LENGTH))

    def _format_paths(self, paths: Sequence[str]) -> str:
        relative_paths = dict.fromkeys(map(self._make_paths_relative, paths))
        return _escape_line(" ".join(truncate_middle(path, _MAX_PATH_LENGTH) for path in relative_paths))

    def _make_paths_relative(self, text: str) -> str:
        """Return `text` without the root at the start of each path below it. Inside a longer path, the root stays."""
        if not self._root or self._root not in text:
            return text
        return re.sub(rf"""(?<![^\s"'=(<>]){re.escape(self._root)}/(?=[\w.])""", "", text)

    def _is_root(self, directory: str) -> bool:
        directory = directory.rstrip("/")
        return bool(self._root) and (
            directory == self._root or (directory[:2] == "~/" and self._root.endswith(directory[1:]))
        )


def _escape_line(text: str) -> str:
    return "\\n".join(text.splitlines())


def _is_omitted(call: ToolCall) -> bool:
    """Return True for a to-do update, and for a poll that printed nothing while its process went on."""
    if call.is_error:
        return False
    is_silent = not any(output.body.strip() or output.exit_code is not None for output in call.outputs)
    return call.is_bookkeeping or (call.is_poll and is_silent)


def _describe_range(call: ToolCall) -> str:
    arguments = call.info.arguments
    offset = arguments.get("offset", arguments.get("start_line"))
    limit = arguments.get("limit")
    if not call.info.has_range:
        return ""
    first_line = max(1, offset) if isinstance(offset, int) else 1
    last_line = first_line + limit - 1 if isinstance(limit, int) else arguments.get("end_line")
    line_count = sum(output.body.count("\n") + 1 for output in call.outputs)
    if isinstance(last_line, int) and call.read_paths:  # the file may end earlier
        last_line = min(last_line, first_line + line_count - 1)
    return f" lines {first_line}-{last_line}" if isinstance(last_line, int) else " (part)"


def _get_old_text(call: ToolCall) -> str:
    return get_first_string(call.info.arguments, OLD_TEXT_KEYS)


def _quote_first_change(call: ToolCall) -> list[str]:
    """Return a quote of the first line that an edit adds or, failing that, of the first that it removes."""
    new_lines = call.info.written_text.split("\n")
    old_lines = _get_old_text(call).split("\n")
    if call.info.written_label.startswith("patch"):
        old_lines = [line[1:] for line in new_lines if line.startswith("-")]
        new_lines = [line[1:] for line in new_lines if line.startswith("+")]
    for verb, lines, other_lines in (("adds", new_lines, set(old_lines)), ("removes", old_lines, set(new_lines))):
        line = next((line for line in lines if line.strip() and line not in other_lines), None)
        if line is not None:
            return [f"first {verb} {quote_text(line, _MAX_SNIPPET_LENGTH)}"]
    return []


def _get_directory(call: ToolCall) -> str:
    return get_first_string(call.info.arguments, _DIRECTORY_KEYS)


def _find_root_directory(calls: Sequence[ToolCall]) -> str:
    """Return the directory that most of the commands ran in, or "" if none shows it.

    A command shows it by an argument or a leading `cd`, or by naming relatively a file that a call names absolutely.
    """
    successful_calls = [call for call in calls if not call.is_error]
    paths = {path for call in successful_calls for path in (*call.info.edited_paths, *call.info.output_type.files)}
    absolute_paths = {get_base_name(path): path for path in sorted(paths) if path.startswith("/")}
    directories: Counter[str] = Counter()
    for call in successful_calls:
        leading_cd = _LEADING_CD.match(call.info.command)
        directory = _get_directory(call) or (leading_cd[1] if leading_cd else "")
        directories[directory.rstrip("/")] += 1
        for word in () if directory else call.info.command[:_MAX_COMMAND_LENGTH].split():
            suffix = "/" + word.removeprefix("./")
            absolute_path = absolute_paths.get(get_base_name(word), "")
            if absolute_path.endswith(suffix):
                directories[absolute_path.removesuffix(suffix)] += 1
    for directory, _ in directories.most_common():
        if directory.startswith("/"):
            return directory
        for path in absolute_paths.values() if directory.startswith("~/") else ():
            home, separator, _ = path.partition(f"{directory[1:]}/")
            if separator:
                return home + directory[1:]
    return ""
