"""Separates a tool's output from the header and footer that a client adds. Rules change only the output."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from squeezr_addons import rawjson
from squeezr_addons.compression import markers

ESCAPING_TOOLS = (
    "shell",
    "shell_command",
    "local_shell",
    "container.exec",
    "apply_patch",
    "exec",
    "exec_command",
    "write_stdin",
    "wait",
    "read_files",
    "run_commands",
)
"""The tools of Codex and Cline, which may return their output as a JSON string."""

# Codex puts this before a script's text if it has cut out the middle.
_TRUNCATION_NOTICE = r"(?:Warning: truncated output \(original token count: \d+\)\n)?Total output lines: \d+\n\n"
_WRAPPER_HEADER = re.compile(
    r"(?:Command|Chunk ID|Exit code|Wall time): (?s:.{0,20000}?)\nOutput:\n"  # Codex
    r'|\{(?=.{0,500}"(?:metadata|wall_time_seconds)":).{0,2000}\}\nOutput:\n'  # Codex's JSON, once unescaped
    rf'|{_TRUNCATION_NOTICE}\{{(?=.{{0,500}}"wall_time_seconds":).{{0,2000}}\}}\nOutput:\n'  # the same, truncated
    r'|\{"query":.{0,20000}"success":(?:true|false)\}\nOutput:\n'  # Cline's JSON, once unescaped
    r"|Script (?:completed|failed)\nWall time .*\nOutput:\n"  # a Codex script with one text
    r"|I ran this command:\n\n(?s:.{0,20000}?)\n\nAnd got this output:\n\n"  # Aider
    r"|\n?IMPORTANT: The file content has been truncated\.\n(?:.*\n){0,8}?--- FILE CONTENT .*\n"  # Gemini CLI
    r"|<returncode>-?\d+</returncode>\n<output>\n"  # mini-swe-agent
    r"|Exit code \d+\n"  # Claude Code
)
_JSON_WRAPPER = re.compile(r'\{"output":"|\{.{0,500}?"wall_time_seconds":')
_TRUNCATED_JSON_WRAPPER = re.compile(rf"{_TRUNCATION_NOTICE}(?=\{{)")
# The cut may split an escape sequence. Group 1 is a complete one, and group 2 the backslash of an incomplete one.
_JSON_ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|(\\)')
_GEMINI_HEADER = re.compile(
    r"<untrusted_context>\n(?:Output: )?|(?:Command: (?s:.{0,20000}?)\nDirectory: .*\n)?Output: "
    r"|Directory: .*\nOutput \(stdout and stderr combined\): "  # Qwen Code
)
_GEMINI_FOOTER = re.compile(
    r"(?:(?:\n(?:Error|Execution Error|Exit Code|Signal|Background PIDs): .*){0,4}\nProcess Group PGID: .*)?"
    r"(?:\n</untrusted_context>\s*)?\Z"
)
_MAX_FOOTER_LENGTH = 1000
_OPENCODE_HEADER = re.compile(r"<path>.*</path>\n<type>file</type>\n<content>\n")
_EXIT_CODE = re.compile(
    r"(?:^Exit code:? |^Process exited with code |<returncode>|\"exit_code\":"
    r'|"error":"Command exited with code )(-?\d{1,9})',
    re.MULTILINE,
)
_REMINDER = "\n<system-reminder>"
_REFUSAL = re.compile(r".{0,200}? The tool use was rejected\b.{0,300}? (?=[Tt]he user said:\n)")


@dataclass(frozen=True, slots=True)
class UnwrappedOutput:
    body: str
    original: str
    """What expand returns: the whole text, or only the body if the wrapper escapes it."""
    wrap_body: Callable[[str], str]
    exit_code: int | None = None
    line_number_prefix: re.Pattern[str] | None = None
    is_escaped: bool = False
    """The body arrived as a JSON string. `wrap_body` puts it below the other fields, as plain text."""


def unwrap_output(text: str, *, can_be_truncated: bool = True) -> UnwrappedOutput:
    """Split the tool result `text` into its body and its wrapper, which may be empty.

    Without `can_be_truncated`, a JSON wrapper that the client has truncated counts as part of the body.
    """
    unwrapped = _unwrap_json_output(text) or _unwrap_cline_output(text) or _unwrap_gemini_output(text)
    if not unwrapped and can_be_truncated:
        unwrapped = _unwrap_truncated_json_output(text)
    if unwrapped:
        return unwrapped

    opencode_match = _OPENCODE_HEADER.match(text)
    header_match = opencode_match or _WRAPPER_HEADER.match(text)
    start = header_match.end() if header_match else 0
    end = _find_reminders_start(text, start)
    if end is None:
        end = len(text)
        if header_match and text.endswith("</output>"):
            end -= len("</output>")
    header = text[:start]
    footer = text[max(start, end) :]
    return UnwrappedOutput(
        body=text[start:end],
        original=text,
        wrap_body=lambda body: header + body + footer,
        exit_code=_parse_header_exit_code(header),
        line_number_prefix=markers.OPENCODE_LINE_PREFIX if opencode_match else None,
    )


def extract_refusal_message(text: str) -> str:
    """Return what the user typed when refusing a call, or "". Claude Code sends it as that call's result."""
    refusal = _REFUSAL.match(text)
    if not refusal:
        return ""
    return text[refusal.end() :]


def _parse_header_exit_code(header: str) -> int | None:
    """Return the last exit code that `header` states, or None."""
    exit_codes = _EXIT_CODE.findall(header)
    return int(exit_codes[-1]) if exit_codes else None


def _find_reminders_start(text: str, start: int) -> int | None:
    """Return the offset of the trailing system reminders after `start`, or None if there are none.

    Claude Code appends any number of them, and one can contain a message that the user typed during the call.
    """
    reminders_start = None
    end = len(text.rstrip())
    while text.endswith("</system-reminder>", start, end):
        end = text.rfind(_REMINDER, start, end)
        if end < 0:
            break
        while text.endswith("\n", start, end):
            end -= 1
        reminders_start = end
    return reminders_start


def _unwrap_gemini_output(text: str) -> UnwrappedOutput | None:
    """Unwrap a Gemini CLI or Qwen Code result, whose status lines follow the output."""
    header = _GEMINI_HEADER.match(text)
    if not header:
        return None
    footer = _GEMINI_FOOTER.search(text, max(header.end(), len(text) - _MAX_FOOTER_LENGTH))
    if not footer or not footer[0]:
        return None
    return UnwrappedOutput(
        body=text[header.end() : footer.start()],
        original=text,
        wrap_body=lambda body: header[0] + body + footer[0],
        exit_code=_parse_gemini_exit_code(footer[0]),
    )


def _parse_gemini_exit_code(footer: str) -> int | None:
    """Return the exit code that `footer` implies. Gemini CLI states one only for a failure."""
    match = re.search(r"\nExit Code: (-?\d{1,9})", footer)
    if match:
        return int(match[1])
    if "\nProcess Group PGID: " in footer and not re.search(r"\n(?:Signal|Error): ", footer):
        return 0
    return None


def _unwrap_cline_output(text: str) -> UnwrappedOutput | None:
    """Unwrap Cline's array of results, if it has exactly one."""
    if not text.startswith('[{"query":'):
        return None
    try:
        (fields,) = rawjson.decode_json(text.encode())
        output = fields.pop("result")
        header = json.dumps(fields, ensure_ascii=False, separators=(",", ":")) + "\nOutput:\n"
    except (ValueError, LookupError, RecursionError):
        return None
    if not (isinstance(output, str) and _WRAPPER_HEADER.fullmatch(header)):
        return None
    return UnwrappedOutput(
        body=output,
        original=output,
        wrap_body=lambda body: header + body,
        exit_code=_parse_header_exit_code(header),
        is_escaped=True,
    )


def _unwrap_truncated_json_output(text: str) -> UnwrappedOutput | None:
    """Unwrap Codex's result object after a truncation notice, if the cut is inside its output string."""
    notice = _TRUNCATED_JSON_WRAPPER.match(text)
    if not notice:
        return None
    repaired_json = _JSON_ESCAPE.sub(lambda match: match[1] or match[2] * 2, text[notice.end() :])
    unwrapped = _unwrap_json_output(repaired_json)
    if not unwrapped:
        return None
    header = notice[0] + unwrapped.wrap_body("")
    if not _WRAPPER_HEADER.fullmatch(header):
        return None
    return replace(unwrapped, wrap_body=lambda body: header + body)


def _unwrap_json_output(text: str) -> UnwrappedOutput | None:
    """Unwrap Codex's result object, at the top level or as a member of an object that a script printed."""
    if not _JSON_WRAPPER.match(text):
        return None
    try:
        raw = text.encode()
        outer = rawjson.decode_json(raw)
        objects = [((), outer), *(((key,), value) for key, value in outer.items() if isinstance(value, dict))]
        path, fields = next(entry for entry in objects if {"wall_time_seconds", "metadata"} & entry[1].keys())
        output = fields["output"]
        exit_code = fields["metadata"]["exit_code"] if "metadata" in fields else fields.get("exit_code")
        header = bytes(rawjson.apply_edits(raw, [((*path, "output"), None)])).decode() + "\nOutput:\n"
    except (ValueError, LookupError, TypeError, RecursionError, StopIteration):
        return None
    # The rewrite is unwrapped again later, so its header must be recognizable.
    if not (isinstance(output, str) and _WRAPPER_HEADER.fullmatch(header)):
        return None
    return UnwrappedOutput(
        body=output,
        original=output,
        wrap_body=lambda body: header + body,
        exit_code=exit_code if isinstance(exit_code, int) else None,
        is_escaped=True,
    )
