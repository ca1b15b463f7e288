"""Classifies a tool call of any client by what it reads, writes and prints.

A Codex script is one call that makes several. Its JavaScript is parsed, never run.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from squeezr_addons.compression import markers
from squeezr_addons.compression.secrets import MASK, mask_credentials
from squeezr_addons.compression.shell import (
    REMOTE_FILE,
    OutputType,
    Pipeline,
    classify_output,
    is_log_file,
    is_single_file,
    parse_pipelines,
)
from squeezr_addons.lru_cache import LruCache

SHORT_PATH_PARTS = 2
_MAX_LABEL_LENGTH = 60
_CACHE_CHARACTERS = 1 << 18

_PATH_KEYS = ("file_path", "filePath", "absolute_path", "notebook_path", "target_file", "filename", "file", "path")
_OTHER_PATH_KEY = re.compile(r"(?:path|file_?name)$", re.IGNORECASE)
_COMMAND_KEYS = ("command", "cmd", "chars")
_WRITTEN_TEXT_KEYS = ("content", "file_text", "new_string", "newString", "new_str", "new_source", "new_text")
_RANGE_KEYS = ("offset", "limit", "head_limit", "start_line", "end_line", "view_range")
_CONTEXT_KEYS = ("-A", "-B", "-C", "context", "before", "after")
_IDENTIFIER_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_EDIT_WORDS = frozenset({"edit", "multiedit", "write", "replace", "patch"})
_SEARCH_WORDS = frozenset({"grep", "search", "ripgrep"})
_LIST_WORDS = frozenset({"glob", "ls", "list", "tree"})
_READ_WORDS = frozenset({"read", "view", "open", "cat", "file", "files", "content", "contents", "source", "blob"})
_PATCHED_FILE = re.compile(r"^\*\*\* (?:Update|Add) File: (.+)$", re.MULTILINE)
_SKIP_COMMENT = re.compile(r"#\s*squeezr:\s?skip\b", re.IGNORECASE)

_EXPAND_TOOL = "squeezr_expand"
_SHELL_TOOL = "exec_command"
_SCRIPT_TOKEN = re.compile(
    r"""//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|`(?:[^`\\]|\\.)*+`?|[\w$]+|\S""",
    re.DOTALL,
)
_STRING_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_ESCAPED_CHARACTERS = {"n": "\n", "t": "\t", "r": "\r", "\n": ""}
_REORDERING_TOKENS = frozenset({"reverse", "sort", "toSorted", "toReversed", "race", "any", "then", "filter", "if"})
_MAX_ARGUMENT_TOKENS = 200

type _ParsedCommand = tuple[list[Pipeline], OutputType, str]

_parsed_commands: LruCache[str, _ParsedCommand] = LruCache(_CACHE_CHARACTERS)


@dataclass(slots=True)
class ScriptStep:
    """One tool call in a script."""

    tool: str
    arguments: dict[str, object] = field(default_factory=dict)
    """The arguments that are literals. The script computes the others at run time."""


@dataclass(slots=True)
class Script:
    steps: list[ScriptStep]
    has_ordered_output: bool
    """If the script prints as many texts as it has steps, each text is the output of the step at its index."""
    has_load_call: bool
    """The script may print a value that an earlier script stored."""


@dataclass(slots=True)
class CallInfo:
    """The classification of one tool call."""

    tool: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    command: str = ""
    pipelines: list[Pipeline] = field(default_factory=list)
    output_type: OutputType = field(default_factory=OutputType)
    line_number_prefix: re.Pattern[str] | None = None
    """Matches the line numbers that the tool adds. Any other numbers are file content."""
    label: str = "tool result"
    """The name of the result in a back-reference."""
    path_parts: tuple[str, ...] = ()
    """The components of the path that the labels name."""
    edited_paths: list[str] = field(default_factory=list)
    written_text: str = ""
    """Text in the call's own arguments, such as the content of a written file."""
    written_label: str = ""
    script: Script | None = None

    @property
    def is_exact(self) -> bool:
        """True if the result may contain lines of files, in which even terminal escapes are content."""
        output_type = self.output_type
        return (
            output_type.has_file_content
            or output_type.may_be_file
            or output_type.has_diff
            or output_type.has_search_results
        )

    @property
    def has_range(self) -> bool:
        return any(self.arguments.get(key) for key in _RANGE_KEYS)

    @property
    def is_full_read(self) -> bool:
        programs = {stage.program for pipeline in self.pipelines for stage in pipeline}
        return self.output_type.has_file_content and not self.has_range and programs <= {"cat", "nl", "cd"}

    @property
    def has_skip_comment(self) -> bool:
        return bool(_SKIP_COMMENT.search(self.command))


UNKNOWN_CALL = CallInfo(output_type=OutputType(has_file_content=True))


def classify_call(tool: str, arguments: Mapping[str, Any]) -> CallInfo:
    """Classify a call from the words in the name `tool` and from its `arguments`."""
    words = split_tool_name(tool)
    file_requests = _get_file_requests(arguments) if words & _READ_WORDS and not words & _EDIT_WORDS else []
    if len(file_requests) == 1:
        arguments = {**file_requests[0], **arguments}
    call = CallInfo(tool, arguments, label=f"{tool} result")
    path = get_first_string(arguments, (*_PATH_KEYS, *filter(_OTHER_PATH_KEY.search, arguments)))
    command = _get_command(arguments)
    patch = _find_patch(command, arguments)
    if patch:
        _classify_patch(call, patch)
    elif path and (words & _EDIT_WORDS or "editor" in words or "file_text" in arguments) and command != "view":
        _classify_edit(call, path)
    elif command and not (path and command == "view"):
        _classify_command(call, command)
    elif words & _SEARCH_WORDS and "web" not in words and (path or "pattern" in arguments or "codebase" in words):
        _classify_search(call, path)
    elif not words & _LIST_WORDS and (path or words & _READ_WORDS or {"paths", "uri"} & arguments.keys()):
        _classify_read(call, path, words)
        if len(file_requests) > 1:
            call.output_type.files = [request["path"] for request in file_requests]
    else:
        _classify_other_tool(call)
    paths = call.edited_paths or call.output_type.files or [""]
    call.path_parts = _split_path(paths[0])
    return call


def split_tool_name(tool: str) -> set[str]:
    """Return the lower-case words of the name `tool`, without its MCP server's prefix."""
    return split_identifier(tool.rpartition("__")[2])


def split_identifier(name: str) -> set[str]:
    """Return the lower-case words of the identifier `name`, in snake case or camel case."""
    return {word.lower() for word in _IDENTIFIER_WORD.findall(name)}


def _classify_patch(call: CallInfo, patch: str) -> None:
    call.edited_paths = _PATCHED_FILE.findall(patch)
    first_path = next(iter(call.edited_paths), "a file")
    call.written_text = patch
    call.written_label = f"patch to {_abbreviate_path(first_path)}"
    call.output_type.has_file_content = True


def _classify_edit(call: CallInfo, path: str) -> None:
    short_path = _abbreviate_path(path)
    call.edited_paths = [path]
    call.written_text = get_first_string(call.arguments, _WRITTEN_TEXT_KEYS)
    if "content" in call.arguments or "file_text" in call.arguments:
        call.written_label = f"write of {short_path}"
    else:
        call.written_label = f"edit's new text for {short_path}"
    call.label = f"{call.tool} result for {short_path}"
    call.output_type.has_file_content = True
    call.line_number_prefix = markers.LINE_PREFIX_BY_TOOL.get(call.tool)


def _classify_command(call: CallInfo, command: str) -> None:
    call.command = command
    call.pipelines, call.output_type, quoted_command = _parse_command(command)
    call.label = f"output of {quoted_command}"
    if call.output_type.has_line_numbers:
        call.line_number_prefix = markers.PADDED_LINE_PREFIX
        if len(call.pipelines) == len(call.output_type.files) == 1:
            call.label = f"read of {_abbreviate_path(call.output_type.files[0])}"
    if "<<" in command:
        call.written_text = command
        call.written_label = f"command {quoted_command}"


def _classify_search(call: CallInfo, path: str) -> None:
    arguments = call.arguments
    # By default, Claude Code's Grep lists only file names.
    has_lines = call.tool != "Grep" or arguments.get("output_mode", "files_with_matches") != "files_with_matches"
    call.output_type.has_search_results = has_lines
    call.output_type.has_search_context = any(key in _CONTEXT_KEYS for key in arguments)
    call.output_type.has_file_content = has_lines and arguments.get("-n") is False and is_single_file(path)
    call.output_type.search_patterns = [get_first_string(arguments, ("pattern", "query"))]
    call.label = f"{call.tool} for {_quote_command(str(arguments.get('pattern', path)))}"


def _classify_read(call: CallInfo, path: str, tool_words: set[str]) -> None:
    call.output_type.has_file_content = not is_log_file(path)
    call.line_number_prefix = markers.LINE_PREFIX_BY_TOOL.get(call.tool)
    if path:
        call.output_type.files = [path]
        if tool_words & _READ_WORDS:
            call.label = f"read of {_abbreviate_path(path)}"


def _classify_other_tool(call: CallInfo) -> None:
    """Take the longest multi-line argument as the written text, and a remote file's URL as a file read."""
    texts = [(value, key) for key, value in call.arguments.items() if isinstance(value, str) and "\n" in value]
    call.written_text, key = max(texts, key=lambda pair: len(pair[0]), default=("", ""))
    call.written_label = f"{call.tool} call's {_abbreviate_path(key)}"
    call.output_type.has_file_content = bool(REMOTE_FILE.search(get_first_string(call.arguments, ("url",))))


def _parse_command(command: str) -> _ParsedCommand:
    """Return the pipelines, output type and quoted label of `command`. The result is shared: never mutate it.

    It is cached because a command is parsed when the model sends it, when its result arrives and at each compaction.
    """
    parsed = _parsed_commands.get(command)
    if parsed is None:
        pipelines = parse_pipelines(command)
        parsed = (pipelines, classify_output(pipelines, command), _quote_command(command))
        _parsed_commands.put(command, parsed, len(command) + _MAX_LABEL_LENGTH)
    return parsed


def get_first_string(arguments: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    for key in keys:
        value = arguments.get(key)
        if isinstance(value, str):
            return value
    return ""


def _get_command(arguments: Mapping[str, Any]) -> str:
    match arguments.get("command"):
        case [str(), "-c" | "-lc", str(script)]:
            return script
        case list(words):
            return shlex.join(map(str, words))
    match arguments.get("commands"):
        case str(command):
            return command
        case list(commands):
            return "\n".join(map(_format_batch_command, commands))
    return get_first_string(arguments, _COMMAND_KEYS)


def _format_batch_command(entry: object) -> str:
    """Return the command line of one `entry` in Cline's `commands` argument."""
    match entry:
        case {"command": str(program), "args": list(words)}:
            return f"{program} {shlex.join(map(str, words))}"
        case {"command": str(command)}:
            return command
    return str(entry)


def _get_file_requests(arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the entries of Cline's `files` argument, each with a `path` and possibly a line range."""
    entries = arguments.get("files")
    if not isinstance(entries, list):
        return []
    requests = [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]
    return [request for request in requests if isinstance(request.get("path"), str)]


def _find_patch(command: str, arguments: Mapping[str, Any]) -> str:
    for value in (command, *arguments.values()):
        if isinstance(value, str) and "*** Begin Patch" in value:
            return value
    return ""


def _split_path(path: str) -> tuple[str, ...]:
    return tuple(" ".join(path.split()).replace("\\", "/").removeprefix("./").split("/"))


def _abbreviate_path(path: str) -> str:
    return "/".join(_split_path(path)[-SHORT_PATH_PARTS:])


def _quote_command(command: str) -> str:
    """Return `command` on one line in backticks, with long paths and the middle of a long command elided."""
    command = mask_credentials(command).replace(MASK, "…")  # The label is stored in rewrites.
    line = " ".join(re.sub(r"(?<![^\s'\"])/(?:[^\s/]+/){2,}(?=[^\s/]+/)", "…/", command[:1000]).split())
    if len(line) > _MAX_LABEL_LENGTH:
        half = _MAX_LABEL_LENGTH // 2
        line = f"{line[:half]}…{line[-half:]}"
    return f"`{line}`"


def classify_call_or_script(tool: str, arguments: Mapping[str, Any]) -> CallInfo:
    """Like `classify_call`, but classify a script as the union of its steps: one read makes all its output exact."""
    name = tool.rpartition("__")[2]
    if name == "wait" and "cell_id" in arguments:  # More output of a script that is still running.
        return _mark_as_file_read(CallInfo(tool, arguments, label=f"{tool} result"))
    match tool, arguments:
        case "tool_call", {"name": str(deferred_tool), "arguments": dict(deferred_arguments)}:  # Qwen Code
            return classify_call(deferred_tool, deferred_arguments)
    source = arguments.get("input")
    if name != "exec" or not isinstance(source, str):
        return classify_call(tool, arguments)

    script = parse_script(source)
    calls = [_classify_step(step) for step in script.steps]
    script_call = replace(calls[0]) if len(calls) == 1 else _merge_calls(tool, calls)
    script_call.script = script
    if script.has_load_call:
        return _mark_as_file_read(script_call)
    return script_call


def find_source_call(call: CallInfo, part: tuple[int, int], texts: Sequence[str]) -> CallInfo:
    """Return the script step that printed `texts`, or `call` itself if the step cannot be determined.

    `part` is the index of this part of the script's output, and the number of parts.
    """
    script = call.script
    if script is None:
        return call
    part_index, part_count = part
    is_aligned = script.has_ordered_output and part_count == len(script.steps) > 0 and not script.has_load_call
    if is_aligned:
        step = script.steps[part_index]
    elif len(script.steps) == 1:
        step = script.steps[0]
    else:
        return call
    if step.tool.endswith(_EXPAND_TOOL) and any(map(_is_script_error, texts)):
        return classify_call(step.tool, step.arguments)  # The engine answers this failed expand call.
    if is_aligned:
        return _classify_step(step)
    return call


def _is_script_error(text: str) -> bool:
    return text.startswith("Script error:") or '"isError":true' in text


def _classify_step(step: ScriptStep) -> CallInfo:
    if step.tool.endswith(_EXPAND_TOOL):
        # The script may print any part of the response, so treat it like `squeezr expand` in a shell.
        return classify_call(_SHELL_TOOL, {"cmd": f"squeezr expand {step.arguments.get('id', '')}"})
    call = classify_call(step.tool, step.arguments)
    if not step.arguments or (step.tool == _SHELL_TOOL and not call.command):
        return _mark_as_file_read(call)
    return call


def _merge_calls(tool: str, calls: list[CallInfo]) -> CallInfo:
    merged = classify_call(tool, {"cmd": "\n".join(call.command for call in calls if call.command)})
    merged.edited_paths = [path for call in calls for path in call.edited_paths]
    first_write = next((call for call in calls if call.written_text), None)
    if first_write:
        merged.written_text = first_write.written_text
        merged.written_label = first_write.written_label
    if not calls or any(call.is_exact and not call.command for call in calls):
        return _mark_as_file_read(merged)
    return merged


def _mark_as_file_read(call: CallInfo) -> CallInfo:
    """Return a copy of `call` whose output counts as file content: the safe default for unknown output."""
    return replace(call, output_type=replace(call.output_type, has_file_content=True))


def parse_script(source: str) -> Script:
    """Return the `tools.name(...)` calls in the JavaScript `source`, and how its `text(...)` calls print them."""
    tokens = [token for token in _SCRIPT_TOKEN.findall(source) if not token.startswith(("//", "/*"))]
    constants = {
        name: value for name, operator, value in zip(tokens, tokens[1:], tokens[2:], strict=False) if operator == "="
    }
    steps = []
    events = []
    for index, token in enumerate(tokens):
        if token == "tools" and tokens[index + 1 : index + 4 : 2] == [".", "("]:
            arguments = _parse_arguments(tokens[index + 4 : index + _MAX_ARGUMENT_TOKENS], constants)
            steps.append(ScriptStep(tokens[index + 2], arguments))
            events.append(token)
        elif token == "text" and tokens[index - 1 : index] != ["."]:
            events.append(token)
    is_alternating = len(events) == 2 * len(steps) and all(first != second for first, second in pairwise(events))
    has_one_print_loop = events == ["tools"] * len(steps) + ["text"]
    has_ordered_output = (is_alternating or has_one_print_loop) and _REORDERING_TOKENS.isdisjoint(tokens)
    return Script(steps, has_ordered_output, has_load_call="load" in tokens)


def _parse_arguments(tokens: list[str], constants: dict[str, str]) -> dict[str, object]:
    """Return the literal arguments in `tokens`, which start after a call's opening parenthesis."""
    arguments: dict[str, object] = {}
    if tokens[1:2] == [")"]:  # A single free-text argument. For a patch, it is often a constant.
        value = _parse_literal(constants.get(tokens[0], tokens[0]))
        if value is not None:
            arguments["input"] = value
        return arguments

    depth = 0
    for index, token in enumerate(tokens):
        if token in ("{", "[", "("):
            depth += 1
        elif token in ("}", "]", ")"):
            depth -= 1
        if depth <= 0:
            break
        if depth == 1 and token == ":" and tokens[index + 2 : index + 3] in ([","], ["}"]):
            value = _parse_literal(tokens[index + 1])
            if value is not None:
                arguments[tokens[index - 1].strip("\"'")] = value
    return arguments


def _parse_literal(token: str) -> str | int | None:
    if token.isdecimal() and len(token) < 20:
        return int(token)
    if token[0] not in "\"'`" or (token[0] == "`" and "${" in token):
        return None
    return _STRING_ESCAPE.sub(_decode_escape, token[1:-1])


def _decode_escape(match: re.Match[str]) -> str:
    character = match[3]
    if character:
        return _ESCAPED_CHARACTERS.get(character, character)
    return chr(int(match[1] or match[2], 16))
