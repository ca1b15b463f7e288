"""Plans a compaction of one request's history, and builds the rewrites and originals that make it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
from xxhash import xxh3_128_hexdigest

from squeezr_addons import rawjson
from squeezr_addons.compression.markers import IMAGE_MARKER, MARKER_PREFIX
from squeezr_addons.compression.secrets import MASK_NOTICE, has_credential, mask_credentials
from squeezr_addons.compression.stubs import build_assistant_text_stub
from squeezr_addons.compression.text_scan import Deadline, DeadlineExceededError
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation import expand
from squeezr_addons.conversation.call_usage import TokenEstimator, count_characters, load_model_calls
from squeezr_addons.conversation.compaction import retention, scoring, trigger
from squeezr_addons.conversation.compaction.index import IndexText, IndexWriter, format_index
from squeezr_addons.conversation.compaction.recovery import EarlierReads, compute_result_digests
from squeezr_addons.conversation.compaction.retention import ToolCall
from squeezr_addons.conversation.heuristics import CHARACTERS_PER_TOKEN
from squeezr_addons.conversation.line_index import LineIndex
from squeezr_addons.conversation.models import COMPACTION, Compaction, CompactionReason, History, Rewrite
from squeezr_addons.conversation.tool_results import ResultContext, compress_assistant_text, decide_rewrite
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols.models import BlockKind

STALE_TURN_COUNT = 40

_SELECTORS = {"recent": retention.select_recent_calls, "zest": scoring.select_likely_calls}
_TIMEOUT_SECONDS = 10.0
_KEEP_FACTOR_BY_MODE = {"soft": 2.0, "aggressive": 0.5, "critical": 0.25}
# A server with a small context window would drop messages before the usual limits were reached.
_MAX_WINDOW_SHARE = 0.25
_INDEX_CHARACTERS_PER_CALL = 170
# Longer text ahead of a call is an answer rather than a note, and keeps its position and its layout.
_MAX_NOTE_LENGTH = 1500
_MIN_STALE_ANSWER_LENGTH = 600

logger = logging.getLogger(__name__)

type ContextFactory = Callable[[LineIndex], ResultContext]


@dataclass(slots=True)
class _Plan:
    end: int
    reason: CompactionReason
    calls: list[ToolCall]
    """All calls that are still whole."""
    removed_calls: list[ToolCall]
    retained_calls: set[ToolCall]
    """The calls that stay for now, and that a later compaction may remove."""
    tokens_before: float
    thinking_tokens: float
    estimator: TokenEstimator


def compact_history(turn: Turn, create_context: ContextFactory) -> None:
    """Add a compaction to `turn.history` if one is allowed and cost-effective. A failure changes nothing."""
    try:
        plan = _plan_compaction(turn)
        if plan is None:
            return
        builder = _CompactionBuilder(turn, plan)
        compaction = builder.build_compaction(create_context)
        turn.build_whole_request()  # raises if a history that the server holds cannot be sent whole
    except DeadlineExceededError:
        logger.warning("a compaction exceeded %s s of CPU time, so the history is sent without it", _TIMEOUT_SECONDS)
    except Exception:  # a bug must cost only this compaction
        logger.exception("a compaction failed, so the history is sent without it")
    else:
        turn.history.add_compaction(compaction)
        turn.history.originals |= builder.originals


def estimate_compactable_share(turn: Turn, prompt_tokens: int) -> float:
    """Return roughly the share of `prompt_tokens` that the next request would compact if the cache expired first."""
    history = turn.history
    response_kinds = {block.kind for block in turn.response_blocks}
    has_thinking = history.signatures or BlockKind.THINKING in response_kinds
    if not trigger.is_compaction_enabled(turn) or (has_thinking and BlockKind.CALL in response_kinds):
        return 0.0
    end = history.find_turn_starts()[-1] if BlockKind.CALL in response_kinds else len(history.blocks)
    estimator = TokenEstimator(history, load_model_calls(history, turn.store.turns))
    tool_tokens = sum(
        estimator.count_block_tokens(index)
        for index, block in enumerate(history.blocks[:end])
        if block.kind in (BlockKind.CALL, BlockKind.RESULT) and not history.is_compacted(index)
    )
    removable_tokens = max(0.0, tool_tokens - _get_keep_tokens(turn.policy.settings))
    removable_tokens += sum(estimator.count_thinking_tokens(turn.request.preamble).values())
    return (
        min(1.0, removable_tokens / max(1, prompt_tokens)) if removable_tokens >= trigger.MIN_REMOVABLE_TOKENS else 0.0
    )


def _get_keep_tokens(settings: Settings) -> float:
    return settings.compaction.keep_tokens * _KEEP_FACTOR_BY_MODE.get(settings.compression.mode, 1)


def _plan_compaction(turn: Turn) -> _Plan | None:
    end = trigger.find_compaction_end(turn)
    if not end:
        return None
    history = turn.history
    settings = turn.policy.settings
    start = max((index + 1 for index, block in enumerate(history.blocks) if block.is_context_boundary), default=0)
    all_calls = retention.pair_tool_calls(history.blocks, start, end)
    model_calls = load_model_calls(history, turn.store.turns)
    if all_calls is None or any(call.usage and call.usage.has_rejected_compaction for call in model_calls):
        return None

    estimator = TokenEstimator(history, model_calls)
    calls = [call for call in all_calls if not history.is_compacted(call.index)]
    token_counts = {call: sum(map(estimator.count_block_tokens, call.block_indexes)) for call in calls}
    removable_tokens = estimator.count_thinking_tokens(turn.request.preamble)
    thinking_tokens = sum(removable_tokens.values())
    window_limit = _MAX_WINDOW_SHARE * turn.request.context_window or float("inf")
    min_tokens = min(trigger.MIN_REMOVABLE_TOKENS, window_limit)
    # Selecting the calls costs the most, and is of no use unless removing all of them is cost-effective.
    all_tokens = removable_tokens | {call.result_indexes[0]: tokens for call, tokens in token_counts.items()}
    if sum(all_tokens.values()) < min_tokens:
        return None
    if not trigger.find_compaction_reason(turn, model_calls, estimator, all_tokens):
        return None

    for call in retention.find_pinned_calls(calls, settings.compression.skip_tools):
        del token_counts[call]
    keep_tokens = min(_get_keep_tokens(settings), window_limit)
    select_calls = _SELECTORS[settings.compaction.retention]
    retained_calls = select_calls(history, token_counts, keep_tokens, settings.compression.keep_recent)
    removed_calls = [call for call in token_counts if call not in retained_calls]
    index_tokens = _INDEX_CHARACTERS_PER_CALL * estimator.tokens_per_character
    for call in removed_calls:
        removable_tokens[call.result_indexes[0]] = max(0.0, token_counts[call] - index_tokens)
    total_tokens = sum(removable_tokens.values())
    if total_tokens < min_tokens:
        return None

    reason = trigger.find_compaction_reason(turn, model_calls, estimator, removable_tokens)
    if reason is None:
        return None
    tokens_before = max(estimator.count_prompt_tokens(turn.request.preamble), total_tokens)
    return _Plan(end, reason, calls, removed_calls, retained_calls, tokens_before, thinking_tokens, estimator)


@dataclass(slots=True)
class _CallOriginal:
    text: str
    """The input and result of a call, as expand shows them."""
    images: dict[str, str]
    """The originals of its images, by id."""
    masked_call: ToolCall
    """What the index describes. A credential would no longer be detected once the index has cut or quoted it."""


class _CompactionBuilder:
    def __init__(self, turn: Turn, plan: _Plan) -> None:
        self.originals: dict[str, str] = {}
        self._turn = turn
        self._plan = plan
        self._compute_id = turn.store.originals.compute_id
        self._deadline = Deadline(_TIMEOUT_SECONDS)
        self._history: History = replace(turn.history, rewrites=list(turn.history.rewrites))
        """A copy that shows the history as it will be sent."""
        self._rewrites: dict[int, Rewrite | None] = {}
        self._note_indexes = {call: self._find_note_indexes(call) for call in plan.removed_calls}
        self._call_originals = {call: self._build_call_original(call) for call in plan.removed_calls}

    def build_compaction(self, create_context: ContextFactory) -> Compaction:
        history = self._history
        self._replace_runs()
        self._summarize_stale_answers()
        self._repair_kept_results(create_context)
        removed_length = sum(
            self._count_characters(index) - count_characters(history.blocks[index], rewrite)
            for index, rewrite in self._rewrites.items()
        )
        plan = self._plan
        removed_tokens = plan.thinking_tokens + removed_length * plan.estimator.tokens_per_character
        return Compaction(
            reason=plan.reason,
            end=plan.end,
            tokens_before=round(plan.tokens_before),
            tokens_after=round(max(0.0, plan.tokens_before - removed_tokens)),
            thinking_tokens=round(plan.thinking_tokens),
            rewrites=self._rewrites,
            breakpoint_index=self._find_breakpoint_index(),
            result_digests=compute_result_digests(history.blocks[: history.first_new_index + 1]),
        )

    def _replace_runs(self) -> None:
        """Replace each run of removed calls by one expand call, whose result is the index of the run."""
        history = self._history
        writer = IndexWriter(self._plan.calls)
        indexed_runs = []
        for run in self._iter_runs():
            self._deadline.raise_if_expired()
            notes = {
                self._call_originals[call].masked_call: [history.blocks[i].texts[0] for i in self._note_indexes[call]]
                for call in run
            }
            text = writer.write_index(list(notes), notes)
            run_length = sum(self._count_characters(index) for call in run for index in self._list_indexes(call))
            if len(text.body) + 2 * _INDEX_CHARACTERS_PER_CALL < run_length:
                indexed_runs.append((run, text))
        if not indexed_runs:
            return

        # The ids are keyed hashes of all that they stand for, so equal ids have equal originals.
        earlier_lines = expand.format_manifest(history.rewrites)
        content = rawjson.encode_json([earlier_lines, [(run[0].index, len(run), text) for run, text in indexed_runs]])
        seed = history.last_prefix_hash.hex() + xxh3_128_hexdigest(content)
        manifest_id = self._compute_id(seed)
        previous: IndexText | None = None
        for ordinal, (run, text) in enumerate(indexed_runs):
            index_id = self._compute_id(f"{seed} {ordinal}")
            self._replace_run(run, index_id, format_index(text, len(run), index_id, previous), manifest_id)
            previous = text
        self.originals[manifest_id] = expand.format_manifest(history.rewrites)

    def _iter_runs(self) -> Iterator[list[ToolCall]]:
        """Yield the removed calls in groups that no kept call or message separates."""
        history = self._history
        removed_note_indexes = {index for indexes in self._note_indexes.values() for index in indexes}
        run: list[ToolCall] = []
        for call in self._plan.removed_calls:
            first_index = min([call.index, *self._note_indexes[call]])
            between = range(run[-1].index + 1, first_index) if run else ()
            is_adjacent = all(history.blocks[i].kind is BlockKind.RESULT or history.is_removed(i) for i in between)
            # A response that keeps a later block needs a result after it, since not every API lets roles repeat.
            following = history.blocks[call.index + 1]
            is_response_kept = (
                following.is_from_model
                and following.kind is not BlockKind.CALL
                and call.index + 1 not in removed_note_indexes
            )
            if run and (is_response_kept or not is_adjacent):
                yield run
                run = []
            run.append(call)
        if run:
            yield run

    def _replace_run(self, run: Sequence[ToolCall], index_id: str, text: str, manifest_id: str) -> None:
        originals = {index_id: text, expand.get_manifest_key(index_id): manifest_id}
        for number, call in enumerate(run, 1):
            originals |= self._call_originals[call].images
            originals[expand.get_call_id(index_id, number)] = self._call_originals[call].text
        self.originals |= originals
        tool = self._turn.get_expand_tool_name()
        index_call = Rewrite((), index_id=index_id, tool=tool)
        index_result = Rewrite(
            (text,), (*originals, manifest_id), is_lossy=True, index_id=index_id, tool=tool, call_count=len(run)
        )
        replacements = {run[0].index: index_call, run[0].result_indexes[0]: index_result}
        for call in run:
            removal = Rewrite((), is_removed=True, tool=call.block.name)
            for index in self._list_indexes(call):
                self._set_rewrite(index, replacements.get(index, removal))

    def _build_call_original(self, call: ToolCall) -> _CallOriginal:
        self._deadline.raise_if_expired()
        images = {}
        lines = [f"tool: {call.block.name}"]
        for key, value in call.block.arguments.items():
            text = value if isinstance(value, str) else rawjson.encode_json(value).decode()
            lines.append(f"{key}:\n{text}" if "\n" in text else f"{key}: {text}")
        lines.append("result (error):" if call.is_error else "result:")
        lines += [result.header.rstrip() for result in call.results if result.header]
        lines += [output.wrap_body(output.body) for output in call.outputs]
        for image in (image for result in call.results for image in result.images):
            image_id = self._compute_id(IMAGE_MARKER + image.url)
            images[image_id] = IMAGE_MARKER + image.url
            lines.append(f"{MARKER_PREFIX}an image; id {image_id}]")
        text = "\n".join(lines)
        masked_text = mask_credentials(text)
        if masked_text == text:
            return _CallOriginal(text, images, call)
        return _CallOriginal(f"{MARKER_PREFIX}{MASK_NOTICE}]\n{masked_text}", images, retention.mask_tool_call(call))

    def _summarize_stale_answers(self) -> None:
        history = self._history
        policy = self._turn.policy
        turn_starts = history.find_turn_starts()
        is_allowed = policy.settings.compression.stale_turns and policy.can_edit_beyond_results
        if not is_allowed or len(turn_starts) <= STALE_TURN_COUNT:
            return
        for index, block in enumerate(history.blocks[: turn_starts[-STALE_TURN_COUNT - 1]]):
            if block.kind is not BlockKind.ASSISTANT_TEXT or history.rewrites[index]:
                continue
            text = block.texts[0]
            if len(text) >= _MIN_STALE_ANSWER_LENGTH and not has_credential(text):
                original_id = self._compute_id(text)
                self.originals[original_id] = text
                with self._deadline.pause_clock():
                    summary = compress_assistant_text(text, original_id, policy)
                summary = summary or build_assistant_text_stub(text, original_id)
                self._set_rewrite(index, Rewrite((summary,), (original_id,), is_lossy=True))

    def _repair_kept_results(self, create_context: ContextFactory) -> None:
        """Rewrite again each kept result that refers to removed text, by a back-reference or by a client's notice."""
        history = self._history
        line_index = LineIndex()
        context = create_context(line_index)
        earlier_reads = EarlierReads(history)
        for index, block in enumerate(history.blocks[: history.first_new_index]):
            rewrite = history.rewrites[index]
            if block.kind is not BlockKind.RESULT or history.is_compacted(index):
                continue
            if rewrite and rewrite.targets:
                self._deadline.raise_if_expired()
                line_index.index_blocks(history, index)
                if not all(map(line_index.has_source, rewrite.targets)):
                    decision = decide_rewrite(block, line_index.find_call(block), context)
                    self._rewrites[index] = history.rewrites[index] = decision.rewrite
                    self.originals |= decision.originals
            elif rewrite is None and retention.is_unchanged_notice(block):
                self._rewrites[index] = history.rewrites[index] = earlier_reads.restore_read(index)

    def _find_breakpoint_index(self) -> int | None:
        """Return the index of the last index result ahead of every call that a later compaction may remove."""
        history = self._history
        stable_end = min((call.index for call in self._plan.retained_calls), default=self._plan.end)
        rewrites = enumerate(history.rewrites[:stable_end])
        return max((index for index, rewrite in rewrites if rewrite and rewrite.call_count), default=None)

    def _find_note_indexes(self, call: ToolCall) -> range:
        """Return the indexes of the assistant's short texts directly ahead of `call`."""
        history = self._history
        start = call.index
        while start and history.blocks[start - 1].kind is BlockKind.ASSISTANT_TEXT and not history.rewrites[start - 1]:
            if len(history.blocks[start - 1].texts[0]) > _MAX_NOTE_LENGTH:
                break
            start -= 1
        return range(start, call.index)

    def _list_indexes(self, call: ToolCall) -> list[int]:
        return [*self._note_indexes[call], *call.block_indexes]

    def _count_characters(self, index: int) -> int:
        """Return the size of the block at `index` before this compaction."""
        return self._plan.estimator.block_lengths[index]

    def _set_rewrite(self, index: int, rewrite: Rewrite) -> None:
        """Replace the rewrite at `index`, and add what that saves to what the earlier rewrite saved."""
        previous = self._history.rewrites[index]
        saved_tokens = Counter(previous.saved_tokens if previous else {})
        sent_tokens = self._count_characters(index) // CHARACTERS_PER_TOKEN
        tokens_before = sent_tokens + saved_tokens.total()
        new_tokens = count_characters(self._history.blocks[index], rewrite) // CHARACTERS_PER_TOKEN
        saved_tokens[COMPACTION] += sent_tokens - new_tokens
        rewrite = msgspec.structs.replace(rewrite, tokens_before=tokens_before, saved_tokens=dict(saved_tokens))
        self._rewrites[index] = self._history.rewrites[index] = rewrite
