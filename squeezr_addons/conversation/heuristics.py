"""Heuristics that adapt a tool result's compression to the conversation before it.

They set the size threshold, detect calls that the model repeats because output was omitted, and find the
referenced files that are already in context.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from squeezr_addons.compression import text_scan, validation
from squeezr_addons.compression.lossy.excerpt import RuleContext, get_base_name
from squeezr_addons.compression.markers import MARKER_PREFIX, split_line_numbers
from squeezr_addons.compression.tool_calls import CallInfo
from squeezr_addons.compression.validation import has_failure_or_exit_status
from squeezr_addons.compression.wrappers import unwrap_output
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation import expand
from squeezr_addons.conversation.line_index import IndexedBlock, LineIndex
from squeezr_addons.protocols.models import Block, BlockKind

CHARACTERS_PER_TOKEN = 4

# Context windows in tokens, by model name. The first match applies.
_CONTEXT_WINDOWS = [
    (re.compile(r"\[1m\]|gemini-|gpt-4\.1"), 1_000_000),
    (re.compile(r"claude-(?:fable|mythos|haiku-[5-9]|(?:opus|sonnet)-(?:4[-.][6-9]\b|[5-9]))"), 1_000_000),
    (re.compile(r"claude-|\bo[134]\b"), 200_000),
    (re.compile(r"gpt-[56]"), 272_000),
    (re.compile(r"gpt-4o|gpt-4-turbo"), 128_000),
]
# Pairs of minimum context usage and threshold, for a `compression.threshold` of _BASE_THRESHOLD.
_THRESHOLD_STEPS = ((0.9, 150), (0.75, 400), (0.5, 800), (0.0, 1500))
_BASE_THRESHOLD = 800
_THRESHOLD_FACTOR_BY_MODE = {"soft": 4.0, "aggressive": 400 / 1500, "critical": 150 / 1500}
_MIN_THRESHOLD = 100
_MAX_DOUBLINGS = 6

_MAX_RECENT_RESULTS = 60
_RERUN_WINDOW = 3
_MAX_QUERY_LENGTH = 2000
_MAX_TASK_TEXTS = 2
_ADDED_BY_CLIENT = re.compile(r"\s*(?:<[\w -]+>|# AGENTS\.md)")

_EDIT_LOOKBACK_BLOCKS = 40
_REREAD_WINDOW = 4
_MAX_TRIVIAL_LINE_LENGTH = 12

_MAX_NOTE_PATHS = 8
_MAX_SEARCHED_LINES = 2000
_FILE_PATH = re.compile(r"(?<![\w./\\@-])[\w./\\@-]+\.[A-Za-z]{1,5}\b")
_IMPORT = re.compile(
    r"""(?:\bfrom|\bimport|\brequire(?:_relative)?|#include)[ (]*["']([^"']+)["']"""
    r"|^\s*(?:from|import|(?:pub )?(?:use|mod)) ([\w.:]+)"
)
_PATH_ROOT = re.compile(r"^(?:[.@~]*/|crate/|super/|self/)+")


def estimate_context_usage(model: str, prompt_length: int, stated_window: int = 0) -> float:
    """Return the share of the context window that `prompt_length` characters use, or 0 if the window is unknown."""
    window = stated_window or next((size for pattern, size in _CONTEXT_WINDOWS if pattern.search(model.lower())), 0)
    if not window:
        return 0.0
    usage = prompt_length / CHARACTERS_PER_TOKEN / window
    if usage > 1:  # the actual window must be larger than the one in the table
        return 0.0
    return usage


def compute_threshold(settings: Settings, context_usage: float, retry_count: int) -> int:
    """Return the size threshold of the lossy rules, in characters.

    `retry_count` is the number of recent expand calls and reruns. Every second one doubles the threshold.
    """
    compression = settings.compression
    step = _BASE_THRESHOLD
    if settings.adaptive.enabled:
        step = next(threshold for min_usage, threshold in _THRESHOLD_STEPS if context_usage >= min_usage)
    threshold = compression.threshold * step / _BASE_THRESHOLD * _THRESHOLD_FACTOR_BY_MODE.get(compression.mode, 1)
    return max(_MIN_THRESHOLD, round(threshold)) << min(retry_count // 2, _MAX_DOUBLINGS)


class RecentActivity:
    """The input of the lossy rules from the conversation: its topic, and the model's reaction to omitted output."""

    def __init__(self, blocks: Sequence[IndexedBlock]) -> None:
        self._blocks = blocks
        results = (
            (indexed, indexed.call)
            for indexed in reversed(blocks)
            if indexed.block.kind is BlockKind.RESULT and indexed.call
        )
        self._recent_results = list(islice(results, _MAX_RECENT_RESULTS))
        """Pairs of tool result and call, newest first. A result's age is its index in this list."""

    def count_characters(self) -> int:
        """Return the approximate length of the conversation as it is sent."""
        return self._blocks[-1].cumulative_length if self._blocks else 0

    def count_retries(self) -> int:
        """Return the number of recent calls that are expand calls or reruns."""
        lossy_ages = [age for age, (result, _) in enumerate(self._recent_results) if _has_lossy_rewrite(result)]
        possible_rerun_ages = {age - distance for age in lossy_ages for distance in range(1, _RERUN_WINDOW + 1)}
        return sum(
            expand.is_expand_call(call) or (age in possible_rerun_ages and self.is_rerun(call, age + 1))
            for age, (_, call) in enumerate(self._recent_results)
        )

    def is_rerun(self, call: CallInfo, min_age: int = 0) -> bool:
        """Return True if `call` repeats a call that just had a lossy result, with no edit in between.

        The model then needs the omitted output. Results newer than `min_age` are ignored.
        """
        for result, earlier_call in self._recent_results[min_age : min_age + _RERUN_WINDOW]:
            if earlier_call.edited_paths or is_poll(call):
                break
            if _is_same_call(call, earlier_call):
                return _has_lossy_rewrite(result)
        return False

    def find_origin_call(self, call: CallInfo) -> CallInfo:
        """Return the call that started the process whose output `call` polls, or else `call` itself."""
        if not is_poll(call):
            return call
        session_id = re.escape(str(call.arguments["session_id"]))
        notice = re.compile(rf'Process running with session ID {session_id}\n|"session_id":{session_id}[,}}]')
        for result, earlier_call in self._recent_results:
            is_command = earlier_call.command and not is_poll(earlier_call)
            if is_command and any(map(notice.search, result.block.texts)):
                return earlier_call
        return call

    def build_rule_context(self, rule_context: RuleContext, call: CallInfo) -> RuleContext:
        """Return `rule_context` with the query terms and active files for the result of `call`."""
        query_texts = [value[:_MAX_QUERY_LENGTH] for value in call.arguments.values() if isinstance(value, str)]
        query_texts += self._iter_task_texts(BlockKind.PROMPT)
        query_texts += self._iter_task_texts(BlockKind.ASSISTANT_TEXT)
        query_terms = frozenset(text_scan.extract_terms("\n".join(query_texts)))
        active_files = frozenset(
            get_base_name(path)
            for _, earlier_call in self._recent_results
            for path in (*earlier_call.edited_paths, *earlier_call.output_type.files)
        )
        return replace(rule_context, query_terms=query_terms, active_files=active_files)

    def _iter_task_texts(self, kind: BlockKind) -> Iterator[str]:
        """Return the start of the newest texts of `kind`, except those that the client added."""
        blocks = (indexed.block for indexed in reversed(self._blocks) if indexed.block.kind is kind)
        texts = (text for block in blocks for text in block.texts if not _ADDED_BY_CLIENT.match(text))
        return islice((text[:_MAX_QUERY_LENGTH] for text in texts), _MAX_TASK_TEXTS)


def _has_lossy_rewrite(indexed: IndexedBlock) -> bool:
    return indexed.rewrite is not None and indexed.rewrite.is_lossy


def is_poll(call: CallInfo) -> bool:
    """Return True if `call` fetches more output of a running command."""
    return "session_id" in call.arguments and not call.command


def _is_same_call(call: CallInfo, other: CallInfo) -> bool:
    if call.tool != other.tool or call.command != other.command:
        return False
    if is_poll(call):
        return bool(call.arguments["session_id"] == other.arguments.get("session_id"))
    return bool(call.command) or call.arguments == other.arguments


def get_verbatim_reason(result: Block, call: CallInfo, earlier_blocks: Sequence[IndexedBlock]) -> str:
    """Return the reason that the model needs the file read `result` exactly as the tool returned it, or ""."""
    if not (call.output_type.has_file_content or call.output_type.has_search_context) or call.edited_paths:
        return ""
    file_names = _get_base_names(call.output_type.files)
    recent_blocks = reversed(earlier_blocks[-_EDIT_LOOKBACK_BLOCKS:])
    recent_results = [indexed for indexed in recent_blocks if indexed.block.kind is BlockKind.RESULT]
    for age, earlier in enumerate(recent_results):
        assert earlier.call
        if earlier.call.edited_paths:
            if file_names and not file_names & _get_base_names(earlier.call.edited_paths):
                continue
            if _is_failed_result(earlier.block):
                return "follows a failed edit"
            if file_names:
                return ""
        elif file_names & _get_base_names(earlier.call.output_type.files) or earlier.call.label == call.label:
            if age < _REREAD_WINDOW and _is_reread_of_references(result, call, earlier):
                return "repeats a read answered by pointers"
            if len(file_names) < 2:
                return ""
    return ""


def _get_base_names(paths: list[str]) -> set[str]:
    return set(map(get_base_name, paths))


def _is_failed_result(result: Block) -> bool:
    """Return True if `result` reports a failure. Not every client sets `is_error`, so its text is checked too."""
    if result.is_error or not result.texts:
        return result.is_error
    unwrapped = unwrap_output(result.texts[0])
    if unwrapped.exit_code is not None:
        return unwrapped.exit_code != 0
    body_prefix = unwrapped.body[:80].partition("/")[0]
    return has_failure_or_exit_status(body_prefix) or "not found" in body_prefix or "not find" in body_prefix


def _is_reread_of_references(result: Block, call: CallInfo, earlier: IndexedBlock) -> bool:
    """Return True if `result` mostly overlaps the lines that back-references replaced in `earlier`."""
    if not (earlier.rewrite and earlier.rewrite.saved_tokens.get("pointers") and earlier.call):
        return False
    if result.texts == earlier.block.texts:
        return True
    earlier_lines = _get_distinctive_lines(earlier.block, earlier.call)
    replaced_lines = earlier_lines.difference(*(source.lines for source in earlier.sources))
    requested_lines = _get_distinctive_lines(result, call)
    return 2 * len(replaced_lines & requested_lines) > min(len(replaced_lines), len(requested_lines))


def _get_distinctive_lines(result: Block, call: CallInfo) -> set[str]:
    distinctive_lines: set[str] = set()
    for unwrapped in map(unwrap_output, result.texts):
        lines = split_line_numbers(unwrapped.body, unwrapped.line_number_prefix or call.line_number_prefix)
        distinctive_lines.update(line for line in lines.texts if len(line) > _MAX_TRIVIAL_LINE_LENGTH)
    return distinctive_lines


def build_context_note(text: str, call: CallInfo, line_index: LineIndex) -> tuple[str, set[str]]:
    """Return an `[in context]` line for `text`, or "", and the fingerprints of the file reads that it lists.

    It lists the files that an import or an error in `text` names and that the request already shows in full.
    """
    lines = [line[: validation.MAX_SCAN_LENGTH] for line in text.split("\n", _MAX_SEARCHED_LINES)]
    if call.output_type.has_file_content:
        mentioned_paths = set(_iter_imported_paths(lines))
    else:
        mentioned_paths = set(_iter_failure_paths(lines))
    if not mentioned_paths:
        return "", set()

    fingerprints_by_path = _find_current_reads(mentioned_paths, call, line_index)
    paths = list(fingerprints_by_path)[:_MAX_NOTE_PATHS]
    if not paths:
        return "", set()
    short_paths = ", ".join("/".join(path.split("/")[-2:]) for path in paths)
    fingerprints = {fingerprint for path in paths for fingerprint in fingerprints_by_path[path]}
    return f"{MARKER_PREFIX}[in context] {short_paths}]", fingerprints


def _find_current_reads(mentioned_paths: set[str], call: CallInfo, line_index: LineIndex) -> dict[str, set[str]]:
    """Return the fingerprints of the latest full read of each mentioned file that was not edited since, by path."""
    fingerprints_by_path: dict[str, set[str]] = {}
    stale_names = _get_base_names(call.output_type.files)
    for indexed in reversed(line_index.blocks[line_index.context_start :]):
        if indexed.call is None:
            continue
        stale_names.update(map(get_base_name, indexed.call.edited_paths))
        is_complete = indexed.block.texts and not indexed.block.is_error and not _has_lossy_rewrite(indexed)
        if not (is_complete and _is_full_file_read(indexed.call)):
            continue
        path = indexed.call.output_type.files[0].replace("\\", "/")
        if get_base_name(path) in stale_names:
            continue
        spellings = (f"/{path}", f"/{path}".rpartition(".")[0])  # with and without the extension
        if any(spelling.endswith(f"/{mentioned}") for mentioned in mentioned_paths for spelling in spellings):
            fingerprints_by_path.setdefault(path, {source.fingerprint for source in indexed.sources})
    return fingerprints_by_path


def _is_full_file_read(call: CallInfo) -> bool:
    return call.output_type.has_file_content and len(call.output_type.files) == 1 and call.is_full_read


def _iter_failure_paths(lines: list[str]) -> Iterator[str]:
    """Yield the file paths in failure lines, in the line after each, and in stack traces."""
    failure_indexes = {index for index, line in enumerate(lines) if validation.find_failure(line)}
    next_indexes = {index + 1 for index in failure_indexes if index + 1 < len(lines)}
    for index in failure_indexes | next_indexes | validation.find_trace_lines(lines):
        for path in _FILE_PATH.findall(lines[index]):
            yield _PATH_ROOT.sub("", path.replace("\\", "/"))


def _iter_imported_paths(lines: list[str]) -> Iterator[str]:
    """Yield the relative paths that the import statements in `lines` may refer to."""
    for line in lines:
        match = _IMPORT.search(line)
        if not match:
            continue
        quoted_path, dotted_name = match.groups()
        if quoted_path:
            paths = [_PATH_ROOT.sub("", re.sub(r"\.[cm]?js$", "", quoted_path))]
        else:
            path = _PATH_ROOT.sub("", re.sub(r"\.|::", "/", dotted_name))
            # The last part of a dotted name may be a member of the module.
            paths = [path, path.rpartition("/")[0]]
        yield from filter(None, paths)
