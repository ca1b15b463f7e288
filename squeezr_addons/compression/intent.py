"""Decides whether a tool result may be a file, and whether its call requested exactly these lines.

Any program or tool may print a file. Output is therefore a possible file unless the call or the text is evidence
that it is a program's report.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from squeezr_addons.compression import validation
from squeezr_addons.compression.formatters.apply import format_output
from squeezr_addons.compression.formatters.catalog import find_formatters, strip_launchers
from squeezr_addons.compression.shell import Stage, classify_output, is_log_file
from squeezr_addons.compression.text_scan import sample_evenly
from squeezr_addons.compression.tool_calls import CallInfo, split_tool_name
from squeezr_addons.config.schema import Formatter

_SAMPLE_LINE_COUNT = 200
_MAX_LINE_LENGTH = 200
_MAX_ARGUMENT_LENGTH = 1000
_CODE_SAMPLE_LENGTH = 20_000
_MIN_NOISE_RATIO = 0.1
_MIN_CODE_RATIO = 0.25

_DATABASE_CLIENTS = r"psql|mysql|mariadb|sqlite3?|duckdb|sqlcmd|sqlplus|clickhouse[\w-]*|mongosh?|redis-cli|cqlsh|bq"
# Commands that print a report of their own, besides those that have a formatter.
_REPORT_COMMAND = re.compile(
    r"(?:cd|pushd|popd|echo|printf|pwd|true|false|test|\[|for|set|unset|export|source|\.|sleep|wait|exit|mkdir|rm|cp|mv"
    r"|touch|chmod|ln|kill|which|date|seq|wc|stat|fd|lsof|ss|netstat|journalctl|dmesg|get-childitem"
    rf"|{_DATABASE_CLIENTS}|git (?:log|reflog|shortlog|branch|tag|remote|ls-\w+|rev-\w+|worktree|reset|restore|rm|mv)"
    r"|gh (?:api|pr|issue|run|search|workflow list|\w+ list)|aws \S+ (?:ls|(?:describe|list)-\S+)"
    r"|(?:docker|podman|kubectl|oc|docker-compose)(?: compose)? (?:logs|ps|inspect|events|top|stats)"
    r"|(?:npm|pnpm|yarn|bun|just|mise|task)(?: run)? (?:test|build|lint|check|typecheck)(?:[:-]\S*)?)(?: |$)"
)
# Uses of a known program that run arbitrary code or write a payload to stdout.
_PAYLOAD_COMMAND = re.compile(
    r"(?:cargo|bazel|bazelisk) run|mix (?!compile|test|deps)|(?:gcc|g\+\+|cc|c\+\+|clang|clang\+\+) .*-E"
    r"|(?:find|fd) .*-(?:exec\S*|x|X) |(?:echo|printf) .*`|(?:source|\.) (?!.*(?:activate|env|rc\b|profile))"
    r"|prettier (?!.*-(?:-check|-write|-list-different|[cwl])\b)|(?:kubectl|oc) .*(?:jsonpath|template)"
    r"|(?:g?make|gradlew?) (?:.* )?(?:print|show|cat|dump)|.* --(?:print|show|dump)-?[cC]onfig"
    r"|(?!cd |echo |printf |git ).* (?:-|/dev/stdout|/dev/fd/1)(?: |$)"
)
_DOWNLOAD_PROGRAMS = frozenset({"curl", "wget"})
_SCRIPT_RUNNERS = frozenset({"npm", "pnpm", "yarn", "bun", "just", "mise", "task", "make", "node", "sh", "bash", "go"})
_LIMITING_PROGRAMS = frozenset({"head", "tail"})
_FILTERING_PROGRAMS = _LIMITING_PROGRAMS | {"grep", "egrep", "fgrep", "zgrep", "rg", "awk", "sed", "jq", "yq", "cut"}
_FILTERING_PROGRAMS |= {"sort", "uniq", "select-string", "findstr", "where-object", "select-object"}
_REPORT_TOOL_WORDS = frozenset(
    {"glob", "ls", "list", "tree", "search", "grep", "find", "query", "sql", "logs", "status", "browser", "snapshot"}
)
_REPORT_ARGUMENT = re.compile(r"^(?:q|query|sql|statement|search|prompt|pattern|filter|keywords?|url)$", re.IGNORECASE)

_SOURCE_EXTENSIONS = (
    r"py|[cm]?[jt]sx?|go|rs|java|kt|rb|php|swift|c|h|cc|cpp|hpp|cs|sh|sql|toml|ya?ml|tf|s?css|vue|proto"
    r"|jsonl?|xml|md|rst|txt|[ct]sv|ini|cfg|conf|env|patch|diff|lock"
)
# A URL that ends in .html is a web page.
_FILE_NAME = re.compile(
    rf"https?://[^/]+/[^?#]*\.(?:{_SOURCE_EXTENSIONS})(?:[?#].*)?|(?!https?://)\S+\.(?:{_SOURCE_EXTENSIONS}|html?)",
    re.IGNORECASE,
)
_CODE_LINE = re.compile(
    r"[+-]?\s*+(?:(?:def|class|func|fn|function|import|return|const|let|var|elif|raise|#include)\b|[\w.\[\]]+ [:+]?= "
    r"|(?:if|for|while|else|try|except)\b.*:\s*$|[\w.]+\(.*[(),]\s*$|.*(?:;|\) \{)\s*$)"
)
_LOG_LINE = re.compile(
    r"(?!\s).{0,60}?\d\d:\d\d:\d\d(?![\d.:Z+-]*+[,;\t|\"])"
    r".{0,60}?(?:\b(?:TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR)\b|\blevel=|\"(?:GET|POST|PUT|DELETE) /)"
)
_COLOR_ESCAPE = re.compile(r"\x1b\[[\d;]*[mK]")

_DATABASE_CLIENT = re.compile(_DATABASE_CLIENTS)
_QUERY = re.compile(r"\s*(?:select|with|match)\b.*\b(?:from|return)\b", re.IGNORECASE | re.DOTALL)
_FILTER_OPTION = re.compile(r"--(?:jq|query|grep|filter|search|selector|field-selector|tail|limit|max-count)(?:=|$)")
_VERBOSE_OPTION = re.compile(
    r"-[a-z]{0,2}v+[a-z]{0,2}$|-r[AP]$|-fd$|--(?:verbos\w+|debug|info|log-?level|progress|testdox)\b"
    r"|(?:--\w+=)?(?:verbose|documentation)$"
)
# A dry run's only result is the list of steps that a real run reports as progress.
_DRY_RUN_COMMAND = re.compile(
    r".* --(?:dry-?run|just-print|recon|simulate)\b|(?:g?make|ninja|rsync|git \w+) (?:.* )?-[a-zA-Z]*n[a-zA-Z]*(?: |$)"
)
_TEST_COMMAND = re.compile(r"test|jest|mocha|spec\b|phpunit|pest|bats|prove|tox|cypress")
_TEST_SELECTOR = re.compile(
    r"-(?:[ktgeR]|(?:test\.)?run|Dtest)(?:=|$)|--(?:tests?|test-?name-?pattern|grep|\w*filter|example)(?:=|$)"
    r"|[^-].*(?:::|[._](?:test|spec)\.\w+(?::\d+)?$)|(?:.*/)?test_\w+\.py$|\w[\w.]*\.test_\w+$",
    re.IGNORECASE,
)


def mark_if_possible_file(call: CallInfo, text: str, custom_formatters: Sequence[Formatter] = ()) -> CallInfo:
    """Return `call`, or a copy with `may_be_file` set if its output `text` is not evidently a program's report."""
    if call.output_type.has_file_content or _is_report(call, text, custom_formatters):
        return call
    return mark_as_possible_file(call)


def mark_as_possible_file(call: CallInfo) -> CallInfo:
    """Return a copy of `call` with `may_be_file` set. Its output may still report failures."""
    return replace(call, output_type=replace(call.output_type, may_be_file=True, has_other_output=True))


def _is_report(call: CallInfo, text: str, custom_formatters: Sequence[Formatter]) -> bool:
    if call.command:
        unknown_commands = list(_iter_unknown_commands(call, custom_formatters))
        # A known program has options that print code, so code needs evidence in the text too.
        if not unknown_commands and (call.is_exact or not _has_source_code(text[:_CODE_SAMPLE_LENGTH])):
            return True
        if any(words[0] not in _SCRIPT_RUNNERS and _has_file_name(words[1:]) for words in unknown_commands):
            return False
    elif call.is_exact or call.output_type.files:  # a search, or a read of a log file
        return True
    else:
        arguments = call.arguments
        values = [value for key, value in arguments.items() if key == "url" or not _REPORT_ARGUMENT.match(key)]
        if _has_file_name(values) or _has_source_code(text):
            return False
        if split_tool_name(call.tool) & _REPORT_TOOL_WORDS or any(map(_REPORT_ARGUMENT.match, arguments)):
            return True
    return _has_report_format(call, text, custom_formatters)


def _iter_unknown_commands(call: CallInfo, custom_formatters: Sequence[Formatter]) -> Iterator[list[str]]:
    """Yield the words of each stage of `call` that may print a file which the command does not show it reading."""
    for pipeline in call.pipelines:
        if pipeline[-1].is_redirected or pipeline[-1].program == "wc":
            continue
        for stage in pipeline:
            words = strip_launchers(stage.words)
            if not _is_known_stage(stage, words, custom_formatters):
                yield words


def _is_known_stage(stage: Stage, words: list[str], custom_formatters: Sequence[Formatter]) -> bool:
    command = " ".join(words)
    if words[0] in _DOWNLOAD_PROGRAMS:
        return not _has_file_name([word for word in words if "://" in word])
    if words[0] in _FILTERING_PROGRAMS or words[0] in ("cat", "tee", "tr", "nl"):
        return True  # `classify_output` has found the files that a filter reads.
    if _REPORT_COMMAND.match(command) or find_formatters(words, custom_formatters):
        return not _PAYLOAD_COMMAND.match(command[:_MAX_ARGUMENT_LENGTH])
    output_type = classify_output([[stage]], "")
    return output_type.has_diff or output_type.has_search_results


def _has_file_name(values: Sequence[object]) -> bool:
    names = (value for value in values if isinstance(value, str) and len(value) < _MAX_ARGUMENT_LENGTH)
    return any(_FILE_NAME.fullmatch(name) and not is_log_file(name) for name in names)


def _has_source_code(text: str) -> bool:
    """Return True if `text` has a diff or a migration, or is largely code, which may be escaped in JSON strings."""
    if text.lstrip("\ufeff \t\r\n").startswith("<"):  # A web page only quotes code.
        return False
    lines = text.replace("\\r", "").replace("\\t", " ").replace("\\n", "\n").split("\n")
    code_lines = (line for line in lines if len(line) < _MAX_LINE_LENGTH and _CODE_LINE.match(line))
    return sum(map(len, code_lines)) > _MIN_CODE_RATIO * len(text) or validation.has_diff_or_migration(text)


def _has_report_format(call: CallInfo, text: str, custom_formatters: Sequence[Formatter]) -> bool:
    """Return True if `text` has terminal colors, is mostly log lines or repeated messages, or has known noise."""
    if _COLOR_ESCAPE.search(text):
        return True
    lines = sample_evenly(text.strip().split("\n"), _SAMPLE_LINE_COUNT)
    if 2 * sum(_LOG_LINE.match(line) is not None for line in lines) > len(lines):
        return True
    if 2 * sum(line == next_line and " " in line.strip() for line, next_line in pairwise(lines)) > len(lines):
        return True
    formatted = format_output(text, call, "", None, custom_formatters, can_sample=False)
    return formatted is not None and len(formatted) <= (1 - _MIN_NOISE_RATIO) * len(text)


def is_filtered_call(call: CallInfo) -> bool:
    """Return True if `call` selects its output with a filter program, a filter option, a range or a query."""
    if call.has_range or _has_stage(call, _FILTERING_PROGRAMS):
        return True
    words = [word for pipeline in call.pipelines for stage in pipeline for word in stage.words]
    if any(_DATABASE_CLIENT.fullmatch(word) or _FILTER_OPTION.match(word) for word in words):
        return True
    values = (value for value in (*words, *call.arguments.values()) if isinstance(value, str))
    return "sql" in call.arguments or any(_QUERY.match(value[:_MAX_ARGUMENT_LENGTH]) for value in values)


def is_bounded_call(call: CallInfo) -> bool:
    """Return True if `call` limits the number of lines that it prints."""
    return call.has_range or _has_stage(call, _LIMITING_PROGRAMS)


def _has_stage(call: CallInfo, programs: frozenset[str]) -> bool:
    return any(stage.program in programs for pipeline in call.pipelines for stage in pipeline)


def has_detail_option(call: CallInfo) -> bool:
    """Return True if `call` requests lines that are otherwise noise: by a verbose flag, a dry run or a named test."""
    for first_stage, *_ in call.pipelines:
        words = strip_launchers(first_stage.words)
        if any(map(_VERBOSE_OPTION.match, words[1:])) or _DRY_RUN_COMMAND.match(" ".join(words)[:_MAX_ARGUMENT_LENGTH]):
            return True
        if _TEST_COMMAND.search(" ".join(words[:3])) and any(map(_TEST_SELECTOR.match, words[1:])):
            return True
        if words[:2] == ["cargo", "test"] and words[2:] and not words[2].startswith("-"):
            return True
    return False
