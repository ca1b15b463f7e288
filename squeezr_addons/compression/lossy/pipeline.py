"""The policy of the modes: which lossy rules may apply to a tool result.

Below `RuleContext.sampling_limit`, only noise is removed, and none that the call requested. From that limit, output
is sampled by whole records, unless the call filtered it. Only the aggressive modes omit lines of a possible file.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from squeezr_addons.compression import intent, lossless, validation
from squeezr_addons.compression.formatters.apply import format_output
from squeezr_addons.compression.lossy import documents, html_pages, json_data, logs, sampling, search_results
from squeezr_addons.compression.lossy.excerpt import MIN_SAMPLING_LIMIT, RuleContext
from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.compression.tool_calls import CallInfo
from squeezr_addons.config.schema import Settings

_MIN_TEXT_LENGTH = 100
_AGGRESSIVE_MODES = ("aggressive", "critical")
# A formatter identifies routine lines positively, so it applies to shorter texts than the other rules do.
_FORMATTER_THRESHOLD_RATIO = 0.2
# Tools that return reports, instructions or the user's answers, which must be read in full.
_MESSAGE_TOOL = re.compile(r"^task$|agent|skill|question|plan|todo|^wait$|message$", re.IGNORECASE)
_URL_HOST = re.compile(r"https?://(?:[^\s/@]*@)?([\w.-]*)", re.IGNORECASE)
_PUBLIC_HOST = re.compile(
    r".+\.(?!(?:local|localhost|localdomain|test|internal|lan|home|svc)$)[a-z]{2,}", re.IGNORECASE
)

type Candidates = Iterator[tuple[str, str | None]]
"""Pairs of a technique name and its rewrite, which is None if the rule does not apply."""


@dataclass(frozen=True, slots=True)
class LossyResult:
    technique: str
    text: str


def can_compress_lossy(text: str, call: CallInfo, settings: Settings) -> bool:
    """Return True if `text` passes the cheap checks, which need no conversation state."""
    mode = settings.compression.mode
    if mode == "lossless" or len(text) < _MIN_TEXT_LENGTH or call.edited_paths or _MESSAGE_TOOL.search(call.tool):
        return False
    output_type = call.output_type
    if output_type.has_search_context:
        return False
    # A read tool has its own pagination, so all of its output was requested, even from a log file.
    is_read = output_type.has_file_content or output_type.may_be_file or bool(output_type.files and not call.command)
    return mode in _AGGRESSIVE_MODES or not is_read


def compress_lossy(text: str, call: CallInfo, context: RuleContext, settings: Settings) -> LossyResult | None:
    """Return the first candidate for the result of `call` that is shorter than `text` and valid, or None."""
    if len(text) < context.threshold * _FORMATTER_THRESHOLD_RATIO or not can_compress_lossy(text, call, settings):
        return None
    # This reference keeps the analysis cached for the rules and the validation.
    protected_lines = validation.get_protected_lines(text)
    if MARKER_PREFIX in text or protected_lines.is_migration:
        return None
    context = apply_mode(context, settings)
    output_type = call.output_type
    if output_type.has_file_content or output_type.has_diff or output_type.has_search_results:
        return _find_valid_candidate(text, _iter_file_candidates(text, call, context), is_source_code=True)
    if output_type.may_be_file and len(text) < MIN_SAMPLING_LIMIT:
        return None
    result = _find_valid_candidate(text, _iter_output_candidates(text, call, context, settings))
    if settings.compression.abbreviations and len(text) >= context.threshold:
        base = result or LossyResult("abbreviations", text)
        candidate = (base.technique, logs.abbreviate_phrases(base.text, context))
        return _find_valid_candidate(base.text, iter([candidate])) or result
    return result


def apply_mode(context: RuleContext, settings: Settings) -> RuleContext:
    """Return `context` with the sampling limit of the mode in `settings`."""
    return replace(context, is_aggressive=settings.compression.mode in _AGGRESSIVE_MODES)


def is_private_page(call: CallInfo) -> bool:
    """Return True if `call` may fetch from the developer's own server, whose markup is under test."""
    hosts = _URL_HOST.findall(f"{call.command} {call.arguments.get('url', '')}")
    if not hosts:
        return bool(call.command)
    return not all(map(_PUBLIC_HOST.fullmatch, hosts))


def _find_valid_candidate(text: str, candidates: Candidates, *, is_source_code: bool = False) -> LossyResult | None:
    for technique, rewrite in candidates:
        if not rewrite or len(rewrite) >= len(text):
            continue
        is_validated = technique == "html"  # the conversion has its own validation
        if is_validated or not validation.find_violation(text, rewrite, is_source_code=is_source_code):
            return LossyResult(technique, rewrite)
    return None


def _iter_file_candidates(text: str, call: CallInfo, context: RuleContext) -> Candidates:
    """Yield the candidates for output that quotes files: a read, a diff or search results."""
    if len(text) < context.threshold:
        return
    output_type = call.output_type
    if output_type.has_file_content:
        if call.is_full_read and not any(map(context.is_active_file, output_type.files)):
            yield "outlines", documents.build_outline(text, context.line_number_prefix, context)
    elif output_type.has_diff:
        yield "diffs", documents.compress_diff(text, call.command, context)
    elif len(text) >= context.sampling_limit:
        is_bounded = intent.is_bounded_call(call)
        yield "search hits", search_results.compress_search_results(text, output_type, context, is_bounded=is_bounded)


def _iter_output_candidates(text: str, call: CallInfo, context: RuleContext, settings: Settings) -> Candidates:
    """Yield the candidates for a program's output: the formatter's first, then those for its content format."""
    is_long = len(text) >= context.sampling_limit
    if not is_long and intent.has_detail_option(call):
        return
    formatted = format_output(
        text, call, context.original_id, context.exit_code, settings.formatters.custom, can_sample=is_long
    )
    # What a formatter leaves of a failed run is its report, such as all that a failing test printed.
    is_failure_report = formatted is not None and bool(
        context.exit_code or validation.get_protected_lines(text).failures
    )
    if formatted and formatted != text:
        if len(formatted) >= context.sampling_limit and not is_failure_report:
            # Line numbers no longer match the original's, so further markers give only a line count.
            for _, rewrite in _iter_content_candidates(formatted, call, context.drop_line_numbers()):
                yield "formatters", rewrite
        yield "formatters", formatted
    if is_long and not is_failure_report:
        yield from _iter_content_candidates(text, call, context)


def _iter_content_candidates(text: str, call: CallInfo, context: RuleContext) -> Candidates:
    """Yield the candidates for the first format that `text` matches: HTML, JSON, snapshot, diff or records."""
    if intent.is_filtered_call(call):
        return
    if html_pages.is_html(text):
        if not is_private_page(call):
            yield "html", html_pages.convert_html_to_markdown(text, context)
        return
    compressed_json = json_data.compress_json(text, context)
    if compressed_json is not None:
        # A candidate without a marker omits nothing. Validation rejects it, and the lossless rules apply instead.
        yield "json", documents.strip_blobs(compressed_json, context)
        yield "json", compressed_json
        return
    snapshot = documents.compress_snapshot(text, context)
    if snapshot:
        yield "snapshots", snapshot
    elif validation.HUNK_HEADER.search(text):
        yield "diffs", documents.compress_diff(text, call.command, context)
    else:
        yield from _iter_record_candidates(text, context)


def _iter_record_candidates(text: str, context: RuleContext) -> Candidates:
    collapsed = logs.collapse_log_lines(text, context)
    # Git's untracked paths are changed files, but only their heading shows that.
    can_sample = len(collapsed) >= context.sampling_limit and "Untracked files:" not in text
    # Paths are measured as the lossless rules group them, since no path represents another.
    if can_sample and (context.is_aggressive or len(lossless.group_paths(collapsed)) >= context.sampling_limit):
        sampled = sampling.sample_records(text, context)
        if len(sampled) < len(collapsed):
            yield "relevance", documents.strip_blobs(sampled, context)
    yield "blobs" if collapsed == text else "logs", documents.strip_blobs(collapsed, context)
    yield "logs", collapsed
