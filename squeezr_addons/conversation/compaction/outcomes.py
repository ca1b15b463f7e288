"""The outcome of one tool call, in one line of an index."""

import json
import re

from squeezr_addons.compression.lossless import collapse_redraws, parse_search_results, strip_escapes
from squeezr_addons.compression.markers import format_count
from squeezr_addons.compression.secrets import mask_credentials
from squeezr_addons.compression.validation import get_protected_lines, has_totals
from squeezr_addons.conversation.compaction.retention import ToolCall

_MAX_WHOLE_OUTPUT_LENGTH = 240
_MAX_QUOTE_LENGTH = 160
_MAX_QUOTED_FAILURES = 3
_MAX_QUOTED_CAUSES = 2
_MAX_REQUIREMENTS_LENGTH = 700
_MAX_QUOTED_FACTS = 3
_MAX_NAMED_FILES = 4
_MAX_EXAMINED_MATCHES = 12
# Only the start and the end of a long output are examined.
_EXAMINED_LENGTH = 3000
_CLOSING_LINE_COUNT = 8

_GO_PACKAGE_PASSED = re.compile(r"ok +\t\S+\t")
_GO_NO_TESTS = re.compile(r"\? +\t\S+\t\[no test files\]|PASS$")
_FAILED_VERDICT = re.compile(
    r"(?:--- )?FAIL\b|test result: FAILED|FAILED (?:\(|\S+::)|BUILD FAIL|error: could not compile"
    r"|(?:=+ |Tests?(?: Suites| Files)?:? +)?(?:\d+ \w+, )*[1-9]\d* (?:failed|failing)\b(?! (?!in \d)[a-z])"
)
# Programs after which a pipe still ends with the verdict that the first program printed.
_VERDICT_PRESERVING_FILTERS = frozenset({"tail", "tee", "cat"})
# Lines that later calls depend on: a new commit, a push, a created URL, a background task and a saved output.
_FACT = re.compile(
    r"\[[^\s\]]+(?: \(root-commit\))? [0-9a-f]{7,}\] "
    r"|\s*[+*!]? ?(?:[0-9a-f]{7,}\.\.+[0-9a-f]{7,}|\[new branch\]) .* -> "
    r"|https://\S+/(?:pull|issues|merge_requests)/\d+\S*$|Switched to |Successfully rebased|HEAD is now at |CONFLICT "
)
# Each alternative starts with a literal, which lets the search skip most positions.
_BACKGROUND_TASK = re.compile(
    r"Process running with session ID \S+|Script running with cell ID \S+|\"session_id\": ?\d+|Background PIDs: \d.*"
    r"|running in background (?:with ID: |\(ID: )\w+|moved to the background (?:with ID: |\(ID: )\w+"
    r"|Task ID: \w+|\(task \w+|Output is being written to: \S*[^\s.]|Transcript dir: \S*[^\s.]"
    r"|Full output saved to: \S*[^\s.]|full output saved to: \S*[^\s.]"
)
_SOURCE_MESSAGE = re.compile(r"\s*[\w./-]+\.\w+:\d+(?::\d+)?: \S")
# An issue or a pull request often holds the task's requirements.
_REQUIREMENTS_COMMAND = re.compile(r"\b(?:gh|glab) (?:issue|pr|mr) view\b(?![^|;&\n]*--json (?![\w,]*body))")
_CHANGED_FILE = re.compile(r"^diff --git a/.* b/(.*)$", re.MULTILINE)
_CWD_NOTICE = "Shell cwd was reset to "
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
# How a client that cannot flag an error reports that a read or an edit failed.
_FAILURE_REPORT = re.compile(
    r"error\b|failed\b|could not |cannot |unable to |file (?:not found|does not exist)|ENOENT|\w+ verification failed",
    re.IGNORECASE,
)
_EDIT_SUCCESS = re.compile(
    r"(?<![\w/.-])success(?:ful(?:ly)?)?(?![\w/-]|\.\w)|has been updated|^\{\}$|^$", re.IGNORECASE
)
_TOOL_ERROR_TAG = re.compile(r"</?tool_use_error>")


def quote_text(text: str, max_length: int = _MAX_QUOTE_LENGTH) -> str:
    """Return `text` as one escaped line in quotes, so that it cannot pass for a line of the index."""
    return json.dumps(truncate_middle(text.strip(), max_length), ensure_ascii=False).translate(_LINE_SEPARATORS)


def truncate_middle(text: str, max_length: int) -> str:
    """Return `text` cut in the middle to `max_length`. It is masked first, as a cut credential is not detected."""
    if len(text) <= max_length:
        return text
    text = mask_credentials(text)
    tail_length = max_length // 3
    return text if len(text) <= max_length else f"{text[: max_length - tail_length]}…{text[-tail_length:]}"


def describe_outcome(call: ToolCall) -> str:
    """Return what `call` reported, or "" if its line needs no outcome."""
    body = "\n".join(output.body for output in call.outputs).strip()
    body = body.rpartition(_CWD_NOTICE)[0].strip() if _CWD_NOTICE in body[-_MAX_QUOTE_LENGTH:] else body
    exit_codes = [output.exit_code for output in call.outputs if output.exit_code]
    parts = [f"exit {exit_codes[-1]}"] if exit_codes else []
    if call.is_poll and not exit_codes and any(output.exit_code == 0 for output in call.outputs):
        parts.append("exit 0")
    info = call.info
    if call.is_error and not exit_codes:
        parts.append(f"error {quote_text(_TOOL_ERROR_TAG.sub('', body[:_EXAMINED_LENGTH]))}")
    elif info.edited_paths and not info.command:
        parts += _describe_edit_result(body, has_failed=bool(exit_codes))
    elif not (call.read_paths and not info.command):
        parts += _describe_output(call, body)
    elif len(body) <= _MAX_WHOLE_OUTPUT_LENGTH and _FAILURE_REPORT.match(body):
        parts.append(quote_text(body))
    parts += _find_background_tasks(call)
    return ", ".join(parts)


def _describe_edit_result(body: str, *, has_failed: bool) -> list[str]:
    """Return a quote of an edit's result unless it reports success. Not every client flags a failure."""
    first_line = body.partition("\n")[0]
    is_success = _EDIT_SUCCESS.search(first_line) and not (has_failed or _FAILURE_REPORT.match(first_line))
    return [] if is_success else [quote_text(body[:_EXAMINED_LENGTH])]


def _describe_output(call: ToolCall, body: str) -> list[str]:
    output_type = call.info.output_type
    image_count = sum(len(result.images) for result in call.results)
    if image_count and not body:
        return [format_count(image_count, "image")]
    if not body or body.startswith("Script running with cell ID"):
        return ["no output"]
    is_content = bool(output_type.files) or output_type.has_diff or output_type.has_search_results
    # File content is full of words such as "error" that report nothing.
    has_reports = output_type.has_other_output or not is_content
    lines = _get_examined_lines(body, _EXAMINED_LENGTH if has_reports else _EXAMINED_LENGTH // 3)
    verdict = _find_go_verdict(call, body, lines) if has_reports else ""
    if verdict:
        return [verdict]
    parts = []
    if not is_content and any(map(_FAILED_VERDICT.match, lines)):
        parts.append("FAILED")
    if len(body) <= _MAX_WHOLE_OUTPUT_LENGTH:
        return [*parts, quote_text("\n".join(lines), _MAX_WHOLE_OUTPUT_LENGTH)]
    size = format_count(body.count("\n") + 1, "line")
    if _REQUIREMENTS_COMMAND.search(call.info.command, 0, _EXAMINED_LENGTH):
        return [*parts, size, quote_text("\n".join(lines), _MAX_REQUIREMENTS_LENGTH)]
    notable_lines = _find_notable_lines(lines) if has_reports else []
    parts += map(quote_text, notable_lines)
    changed_paths = _CHANGED_FILE.findall(body) if output_type.has_diff else []
    if changed_paths:
        return [*parts, f"{size}, with a diff of {_quote_paths(changed_paths)}"]
    passed_count = _count_passed_packages(body, lines) if has_reports else 0
    if passed_count:
        parts.append(f'"ok" for {format_count(passed_count, "package")}')
    if notable_lines or passed_count:
        return [*parts, f"among {size}"]
    if output_type.has_search_results and not output_type.has_file_content:
        return [*parts, f"{size}{_describe_matching_files(lines)}"]
    if not has_reports or not lines:
        return [*parts, size]
    if len(lines) == 1 or len(lines[0]) == 1:  # the first line of indented JSON says nothing
        return [*parts, size, quote_text(" ".join(map(str.strip, lines)))]
    return [*parts, f"{size}, from {quote_text(lines[0], 60)} to {quote_text(lines[-1], 90)}"]


def _get_examined_lines(body: str, length: int) -> list[str]:
    """Return the non-empty lines of `body`, or of its first and last `length` characters."""
    if len(body) > 2 * length:
        head = body[:length].rpartition("\n")[0] or mask_credentials(body)[:length]
        tail = body[-length:].partition("\n")[2]
        body = f"{head}\n{tail}"
    return [line.rstrip() for line in collapse_redraws(strip_escapes(body)).split("\n") if line.strip()]


def _find_go_verdict(call: ToolCall, body: str, lines: list[str]) -> str:
    """Return "ok" and the package count if the output is whole and holds nothing but passing Go packages."""
    filters = {stage.program for pipeline in call.info.pipelines for stage in pipeline[1:]}
    passed_count = _count_passed_packages(body, lines)
    if not passed_count or len(body) > 2 * _EXAMINED_LENGTH or not filters <= _VERDICT_PRESERVING_FILTERS:
        return ""
    if _find_background_tasks(call) or call.is_error or any(output.exit_code for output in call.outputs):
        return ""
    if passed_count + sum(1 for line in lines if _GO_NO_TESTS.match(line)) < len(lines):
        return ""
    return f"ok, {format_count(passed_count, 'package')}"


def _count_passed_packages(body: str, lines: list[str]) -> int:
    return sum(1 for line in lines if _GO_PACKAGE_PASSED.match(line)) if "ok " in body else 0


def _find_notable_lines(lines: list[str]) -> list[str]:
    """Return the first failures, the facts that later calls depend on and the closing totals, in output order."""
    failures = list(dict.fromkeys(lines[index] for index in get_protected_lines("\n".join(lines)).failures))
    # Test runners and compilers give a failure's cause on a line of its own, after a file name and line number.
    causes = list(filter(_SOURCE_MESSAGE.match, lines))[:_MAX_QUOTED_CAUSES] if failures else []
    facts = list(filter(_FACT.match, lines))
    totals = [line for line in lines[-_CLOSING_LINE_COUNT:] if has_totals(line)]
    notable = {*failures[:_MAX_QUOTED_FAILURES], *causes, *facts[:_MAX_QUOTED_FACTS], *totals[-2:]}
    return [line for line in dict.fromkeys(lines) if line in notable]


def _describe_matching_files(lines: list[str]) -> str:
    paths = [path for path, _ in parse_search_results(lines[:_MAX_EXAMINED_MATCHES]) if path]
    if not paths:
        return f", from {quote_text(lines[0], 100)}" if lines else ""
    return f", first in {_quote_paths(paths)}"


def _quote_paths(paths: list[str]) -> str:
    distinct_paths = list(dict.fromkeys(paths))
    suffix = " and others" if len(distinct_paths) > _MAX_NAMED_FILES else ""
    return quote_text(" ".join(distinct_paths[:_MAX_NAMED_FILES]), _MAX_WHOLE_OUTPUT_LENGTH) + suffix


def _find_background_tasks(call: ToolCall) -> list[str]:
    """Return quotes of the ids and output paths of what the call left running or saved."""
    texts = [text[: _EXAMINED_LENGTH // 4] for result in call.results for text in (result.header, *result.texts)]
    matches = (match for text in texts for match in _BACKGROUND_TASK.findall(text))
    # A script prints its result object, which has a session id while the process runs.
    notices = (match.replace('"session_id":', "still running as session ") for match in dict.fromkeys(matches))
    return [quote_text(notice, _EXAMINED_LENGTH) for notice in notices]
