"""Compresses one new tool result, and selects the other blocks that are passed to the AI layer.

Each text gets the lossless rules, or a lossy rewrite if that is clearly smaller. The AI layer is neither
imported nor called while it is disabled.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from squeezr_addons.compression import intent, lossless, markers, text_scan
from squeezr_addons.compression.lossless import Candidate
from squeezr_addons.compression.lossy import pipeline
from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.compression.lossy.pipeline import LossyResult
from squeezr_addons.compression.markers import has_markers, parse_file_line_numbers
from squeezr_addons.compression.secrets import has_credential
from squeezr_addons.compression.text_scan import Deadline, DeadlineExceededError
from squeezr_addons.compression.tool_calls import UNKNOWN_CALL, CallInfo
from squeezr_addons.compression.wrappers import ESCAPING_TOOLS, UnwrappedOutput, extract_refusal_message, unwrap_output
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation import expand, heuristics, image_references
from squeezr_addons.conversation.heuristics import RecentActivity, get_verbatim_reason
from squeezr_addons.conversation.line_index import LineIndex
from squeezr_addons.conversation.models import Policy, Rewrite
from squeezr_addons.conversation.references import BackReferenceFinder
from squeezr_addons.protocols.models import Block, BlockKind, Request
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import ID_DIGITS

if TYPE_CHECKING:
    from squeezr_addons.ai.compressor import Compressor

_MIN_TEXT_LENGTH = 40
# The token count of a long text is estimated from samples, so its saving must exceed this share.
_SAMPLING_MARGIN = 0.05
# An omitted range may cost an expand call, so a lossy rewrite must save more than a few tokens.
_MIN_LOSSY_SAVED_TOKENS = 20
_MIN_LOSSY_SAVED_SHARE = 0.03
_LOSSY_TIMEOUT_SECONDS = 2.5
_LOSSY_TIMEOUT_SECONDS_PER_CHARACTER = 1e-6
# If the lossy rules reduce a large text to less than this share, the lossless rules are not worth their run time.
_SKIP_LOSSLESS_SHARE = 0.05
_LARGE_TEXT_LENGTH = 1 << 17
_PLACEHOLDER = "\0body\0"
_ORIGINAL_ID = re.compile(rf"\b\d{{{ID_DIGITS}}}\b")
_MAX_HEADER_LENGTH = 100

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ResultContext:
    """The settings and the conversation state that a tool result's rewrite depends on."""

    settings: Settings
    compute_id: Callable[[str], str]
    line_index: LineIndex
    """The index of all blocks before the result."""
    can_reference: bool = True
    can_expand: bool = True
    """True if the model can call the expand tool. Otherwise only lossless rules apply."""
    model: str = ""
    context_window: int = 0
    preamble_length: int = 0
    ai: "Compressor | None" = None


@dataclass(slots=True)
class RewriteDecision:
    """A rewrite with the originals that it needs, by id, or the reason that there is no rewrite."""

    rewrite: Rewrite | None = None
    reason: str = ""
    originals: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class CompressedText:
    """The rewrite of one of a tool result's texts."""

    text: str
    original_id: str
    original: str
    tokens_before: int
    saved_tokens: dict[str, int]
    targets: set[str]
    is_lossy: bool


@dataclass(slots=True)
class _Alternative:
    """The outcome of one way to compress a text: lossless rules, lossy rules or the AI layer."""

    candidate: Candidate
    targets: set[str] = field(default_factory=set)
    is_lossy: bool = False


def decide_rewrite(result: Block, call: CallInfo, context: ResultContext) -> RewriteDecision:
    """Return the decision for `result`, the output of `call`. A rule's timeout or exception leaves it unchanged."""
    try:
        skip_reason = _get_skip_reason(result, call, context)
        if skip_reason:
            return RewriteDecision(reason=skip_reason)
        decision = _compress_texts(result, call, context)
        if not context.can_reference:
            return decision
        rewrite, image_originals = image_references.add_image_references(
            decision.rewrite, result, call.tool, context.line_index, context.compute_id
        )
        if not rewrite:
            return decision
        return RewriteDecision(rewrite, originals=decision.originals | image_originals)
    except DeadlineExceededError:
        return RewriteDecision(reason="time limit")
    except Exception:  # a bug in a rule must affect only this block's saving
        logger.exception("a rule failed on a result of tool %r, which is forwarded unchanged", call.tool)
        return RewriteDecision(reason="rule failed")


def compress_standalone_output(
    text: str, call: CallInfo, store: Store, policy: Policy, *, is_error: bool = False
) -> str:
    """Return `text`, the output of `call`, compressed without a conversation."""
    rewrite = build_standalone_rewrite(text, call, store, policy, is_error=is_error)
    return rewrite.texts[0] if rewrite else text


def build_standalone_rewrite(
    text: str, call: CallInfo, store: Store, policy: Policy, *, is_error: bool = False
) -> Rewrite | None:
    """Return the rewrite of `text` without a conversation, after saving its original in `store`."""
    if policy.pause_reason:
        return None
    block = Block(BlockKind.RESULT, b"", texts=(text,), is_error=is_error)
    decision = decide_rewrite(block, call, ResultContext(policy.settings, store.originals.compute_id, LineIndex()))
    store.originals.put_texts(decision.originals)
    return decision.rewrite


def _get_skip_reason(result: Block, call: CallInfo, context: ResultContext) -> str:
    """Return the reason that `result` must stay unchanged, or "" if it may be rewritten."""
    if call is UNKNOWN_CALL:
        return "call unknown"
    if expand.is_expand_call(call):
        return "expanded"
    if call.has_skip_comment or call.tool.lower() in map(str.lower, context.settings.compression.skip_tools):
        return "skipped"
    if any(map(extract_refusal_message, result.texts)):
        return "the user's words"
    if any(map(has_credential, result.texts)):  # a rewrite is stored, and so is its original
        return "holds a credential"
    return get_verbatim_reason(result, call, context.line_index.blocks)


def _compress_texts(result: Block, call: CallInfo, context: ResultContext) -> RewriteDecision:
    deadline = Deadline()
    parts = [compress_result_text(text, call, context, deadline, is_error=result.is_error) for text in result.texts]
    changed_parts = [part for part in parts if part]
    if not changed_parts:
        return RewriteDecision(reason="no gain")
    saved_tokens: Counter[str] = Counter()
    for part in changed_parts:
        saved_tokens.update(part.saved_tokens)
    originals = {part.original_id: part.original for part in changed_parts}
    rewrite = Rewrite(
        texts=tuple(part.text if part else text for part, text in zip(parts, result.texts, strict=True)),
        original_ids=tuple(originals),
        targets=tuple(sorted({target for part in changed_parts for target in part.targets})),
        is_lossy=any(part.is_lossy for part in changed_parts),
        tool=call.tool,
        tokens_before=sum(part.tokens_before for part in changed_parts),
        saved_tokens=dict(saved_tokens),
    )
    return RewriteDecision(rewrite, originals=originals)


def compress_result_text(
    text: str, call: CallInfo, context: ResultContext, deadline: Deadline, *, is_error: bool
) -> CompressedText | None:
    """Return the rewrite of `text`, one text of a tool result, or None if no rewrite saves tokens."""
    unwrapped = unwrap_output(text)
    if unwrapped.is_escaped and call.output_type.has_file_content and call.tool not in ESCAPING_TOOLS:
        return None  # a file whose content only resembles a client's JSON wrapper
    if len(unwrapped.body) < _MIN_TEXT_LENGTH or has_markers(unwrapped.body):
        return None
    call = _mark_if_possible_file(call, unwrapped.body, context)
    candidate = Candidate(unwrapped.body, context.compute_id(unwrapped.original), deadline)
    if unwrapped.is_escaped:
        candidate.savings["unescaping"] = max(1, len(text) - len(unwrapped.wrap_body(unwrapped.body)))
    lossless.remove_terminal_noise(candidate, call)
    if has_markers(candidate.text):
        return None

    rule_context = _create_rule_context(candidate, unwrapped, call, context.settings, is_error=is_error)
    best = _choose_alternative(candidate, unwrapped, rule_context, call, context)
    if not best:
        return None
    if compress_result_with_ai(candidate, best.candidate.text, rule_context, call, context):
        best = _Alternative(candidate, is_lossy=True)
    if not best.candidate.savings:
        return None
    return _build_compressed_text(text, unwrapped, best, call, context)


def _mark_if_possible_file(call: CallInfo, text: str, context: ResultContext) -> CallInfo:
    """Return `call`, marked if `text` may be a file. For a poll, the command that started the process decides."""
    origin_call = call
    if heuristics.is_poll(call):
        origin_call = RecentActivity(context.line_index.blocks).find_origin_call(call)
    marked_call = intent.mark_if_possible_file(origin_call, text, context.settings.formatters.custom)
    if origin_call is call:
        return marked_call
    is_file = marked_call.output_type.may_be_file or marked_call.output_type.has_file_content
    return intent.mark_as_possible_file(call) if is_file else call


def _create_rule_context(
    candidate: Candidate, unwrapped: UnwrappedOutput, call: CallInfo, settings: Settings, *, is_error: bool
) -> RuleContext:
    first_line = None
    if pipeline.can_compress_lossy(candidate.text, call, settings):
        first_line = _find_first_line_number(unwrapped, call)
    exit_code = unwrapped.exit_code
    if exit_code is None and is_error:
        exit_code = 1
    return RuleContext(
        candidate.original_id,
        first_line=first_line,
        exit_code=exit_code,
        line_number_prefix=unwrapped.line_number_prefix or call.line_number_prefix,
    )


def _build_compressed_text(
    text: str, unwrapped: UnwrappedOutput, best: _Alternative, call: CallInfo, context: ResultContext
) -> CompressedText | None:
    """Return `best` in the client's wrapper if it has fewer tokens than `text`, with a context note if that fits."""
    candidate = best.candidate
    bodies = [(candidate.text, best.targets)]
    if context.settings.compression.context_notes and context.can_reference:
        context_note, note_targets = heuristics.build_context_note(candidate.text, call, context.line_index)
        if context_note:
            bodies.insert(0, (f"{candidate.text}\n{context_note}", best.targets | note_targets))

    tokens_before = text_scan.count_tokens(text)
    is_count_estimated = len(text) > text_scan.MAX_EXACT_COUNT_LENGTH
    margin = tokens_before * _SAMPLING_MARGIN if is_count_estimated else 0
    for body, targets in bodies:
        sent_text = unwrapped.wrap_body(body)
        saved_count = tokens_before - text_scan.count_tokens(sent_text)
        if saved_count > margin:
            return CompressedText(
                text=sent_text,
                original_id=candidate.original_id,
                original=unwrapped.original,
                tokens_before=tokens_before,
                saved_tokens=_split_saved_tokens(saved_count, candidate.savings),
                targets=targets,
                is_lossy=best.is_lossy,
            )
    return None


def _choose_alternative(
    candidate: Candidate, unwrapped: UnwrappedOutput, rule_context: RuleContext, call: CallInfo, context: ResultContext
) -> _Alternative | None:
    """Return the lossy alternative if it is clearly smaller, or else the lossless one. `candidate` is not changed."""
    lossy = _apply_lossy_rules(candidate.copy(), rule_context, call, context)
    length = len(candidate.text)
    if (
        lossy
        and not rule_context.line_number_prefix
        and length > _LARGE_TEXT_LENGTH
        and len(lossy.candidate.text) < _SKIP_LOSSLESS_SHARE * length
    ):
        return lossy
    exact = _apply_lossless_rules(candidate.copy(), unwrapped, call, context)
    if exact and lossy and _is_clearly_smaller(lossy.candidate.text, exact.candidate.text):
        return lossy
    return exact


def _apply_lossless_rules(
    candidate: Candidate, unwrapped: UnwrappedOutput, call: CallInfo, context: ResultContext
) -> _Alternative | None:
    lossless.apply_grouping_rules(candidate, call)
    lines = markers.split_line_numbers(candidate.text, unwrapped.line_number_prefix or call.line_number_prefix)
    if any(lines.numbers):
        if has_markers("\n".join(lines.texts)):
            return None
        candidate.apply_rule("line numbers", lambda _: markers.format_sparse_lines(lines, []))
    return _Alternative(candidate, _apply_back_references(candidate, lines, call, context))


def _apply_back_references(
    candidate: Candidate, lines: markers.NumberedLines, call: CallInfo, context: ResultContext
) -> set[str]:
    """Replace repeated lines in `candidate` by back-references, and return the fingerprints of their sources."""
    if not context.can_reference:
        return set()
    finder = BackReferenceFinder(lines, call, context.line_index, candidate)
    finder.find_references()
    if not finder.omitted_ranges:
        return set()
    is_applied = candidate.apply_rule("pointers", lambda _: markers.format_sparse_lines(lines, finder.omitted_ranges))
    return finder.targets if is_applied else set()


def _apply_lossy_rules(
    candidate: Candidate, rule_context: RuleContext, call: CallInfo, context: ResultContext
) -> _Alternative | None:
    if not (context.can_expand and pipeline.can_compress_lossy(candidate.text, call, context.settings)):
        return None
    activity = RecentActivity(context.line_index.blocks)
    if activity.is_rerun(call):
        return None

    prompt_length = context.preamble_length + activity.count_characters() + len(candidate.text)
    context_usage = heuristics.estimate_context_usage(context.model, prompt_length, context.context_window)
    threshold = heuristics.compute_threshold(context.settings, context_usage, activity.count_retries())
    rule_context = replace(rule_context, threshold=threshold)
    if len(candidate.text) >= pipeline.apply_mode(rule_context, context.settings).sampling_limit:
        rule_context = activity.build_rule_context(rule_context, call)
    origin_call = activity.find_origin_call(call)
    if call.output_type.may_be_file:
        origin_call = intent.mark_as_possible_file(origin_call)

    try:
        with candidate.deadline.pause_clock():  # a timeout here must not prevent the lossless rewrite
            result = _run_lossy_pipeline(candidate.text, origin_call, rule_context, context)
        if result is None or not candidate.apply_rule(result.technique, lambda _: result.text):
            return None
        if not call.is_exact:
            lossless.apply_grouping_rules(candidate, call)
        lines = markers.split_line_numbers(candidate.text, None)
        targets = _apply_back_references(candidate, lines, call, context)
    except DeadlineExceededError:
        return None
    return _Alternative(candidate, targets, is_lossy=True)


def _run_lossy_pipeline(
    text: str, call: CallInfo, rule_context: RuleContext, context: ResultContext
) -> LossyResult | None:
    deadline = Deadline(_LOSSY_TIMEOUT_SECONDS + _LOSSY_TIMEOUT_SECONDS_PER_CHARACTER * len(text))
    return pipeline.compress_lossy(text, call, replace(rule_context, deadline=deadline), context.settings)


def _find_first_line_number(unwrapped: UnwrappedOutput, call: CallInfo) -> int | None:
    """Return the expand tool's number for the body's first line, or None if the body's numbers are not consecutive.

    The expand tool uses a text's own line numbers if most of its lines have one.
    """
    header_line_count = 0
    if not unwrapped.is_escaped:
        header = unwrapped.wrap_body(_PLACEHOLDER).partition(_PLACEHOLDER)[0]
        header_line_count = header.count("\n")
    numbers = parse_file_line_numbers(unwrapped.original)
    if not numbers:
        return header_line_count + 1

    body_line_count = unwrapped.body.rstrip().count("\n") + 1
    body_numbers = numbers[header_line_count : header_line_count + body_line_count]
    first_number = body_numbers[0]
    if not first_number:
        return None
    if call.output_type.has_file_content:  # a file read may end in unnumbered notes from the tool
        body_numbers = list(filter(None, body_numbers))
    if body_numbers != list(range(first_number, first_number + len(body_numbers))):
        return None
    return first_number


def _is_clearly_smaller(lossy_text: str, lossless_text: str) -> bool:
    lossless_tokens = text_scan.count_tokens(lossless_text)
    saved_count = lossless_tokens - text_scan.count_tokens(lossy_text)
    return saved_count >= max(_MIN_LOSSY_SAVED_TOKENS, _MIN_LOSSY_SAVED_SHARE * lossless_tokens)


def _split_saved_tokens(saved_count: int, removed_lengths: dict[str, int]) -> dict[str, int]:
    """Return `saved_count` divided among the techniques in proportion to the characters that each removed."""
    total_length = sum(removed_lengths.values())
    saved_tokens = {technique: saved_count * length // total_length for technique, length in removed_lengths.items()}
    main_technique = max(removed_lengths, key=removed_lengths.__getitem__)
    saved_tokens[main_technique] += saved_count - sum(saved_tokens.values())
    return saved_tokens


def compress_result_with_ai(
    candidate: Candidate, baseline: str, rule_context: RuleContext, call: CallInfo, context: ResultContext
) -> bool:
    """Apply a model's rewrite to `candidate` and return True, if it is clearly smaller than the rules' `baseline`."""
    if not (context.ai and context.can_expand and pipeline.can_compress_lossy(candidate.text, call, context.settings)):
        return False
    if rule_context.exit_code:  # any line of a failed command's output may show the cause
        return False
    if rule_context.line_number_prefix:
        return False
    rule_context = pipeline.apply_mode(rule_context, context.settings)
    if not rule_context.is_aggressive and len(candidate.text) < rule_context.sampling_limit:
        return False
    activity = RecentActivity(context.line_index.blocks)
    origin_call = activity.find_origin_call(call)
    if call.is_exact or origin_call.is_exact or intent.is_filtered_call(origin_call) or activity.is_rerun(call):
        return False
    rule_context = activity.build_rule_context(rule_context, call)
    with candidate.deadline.pause_clock():  # the model request has its own timeout, and must not use the rules' time
        outcome = context.ai.compress_text(candidate.text, rule_context, subject=origin_call.label, baseline=baseline)
    return candidate.apply_rule(context.ai.technique, lambda _: outcome.rewrite)


def compress_assistant_text(text: str, original_id: str, policy: Policy) -> str | None:
    """Return a model's rewrite of `text`, an old assistant message that is being compacted, if `policy` allows it."""
    if not (policy.ai and policy.settings.compression.compress_assistant_ai) or has_credential(text):
        return None
    subject = "assistant's own earlier reply"
    return policy.ai.compress_text(text, RuleContext(original_id), subject=subject, is_tool_result=False).rewrite


def build_system_rewrite(block: Block, request: Request, policy: Policy, originals: dict[str, str]) -> Rewrite | None:
    """Return a model's rewrite of the system block `block`, and add its original to `originals`.

    Return None for the first system block, and for a subscription even with `edit_subscription_requests`.
    """
    settings = policy.settings
    is_enabled = settings.ai.system_prompt and settings.compression.compress_system_prompt
    if not (policy.ai and is_enabled) or policy.subscription or settings.compression.mode == "lossless":
        return None
    if block.kind is not BlockKind.SYSTEM or len(block.texts) != 1 or has_credential(block.texts[0]):
        return None
    first_system_block = next(other for other in request.preamble if other.kind is BlockKind.SYSTEM)
    if block.identity == first_system_block.identity:
        return None

    text = block.texts[0]
    original_id = policy.ai.store.originals.compute_id(text)
    subject = "system prompt of a coding agent"
    outcome = policy.ai.compress_text(text, RuleContext(original_id), subject=subject, is_tool_result=False)
    if outcome.rewrite is None:
        return None
    originals[original_id] = text
    tokens_before = text_scan.count_tokens(text)
    saved_tokens = {policy.ai.technique: tokens_before - text_scan.count_tokens(outcome.rewrite)}
    return Rewrite(
        (outcome.rewrite,), (original_id,), is_lossy=True, tokens_before=tokens_before, saved_tokens=saved_tokens
    )


def record_expand_call(compressor: "Compressor", call: CallInfo, rewrite: Rewrite | None) -> None:
    """Report to `compressor` the ids that `call` expands, if it is an expand call.

    If the client dropped the call's arguments, the id is in the first line of `rewrite`, the proxy's result.
    """
    header = ""
    if rewrite and rewrite.is_expand_result:
        header = rewrite.texts[0][:_MAX_HEADER_LENGTH]
    if header or expand.is_expand_call(call):
        for original_id in _ORIGINAL_ID.findall(f"{call.arguments} {header}"):
            compressor.record_expand(original_id)
