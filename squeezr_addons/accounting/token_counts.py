"""Counts the tokens of a request and those that its rewrites save, and calibrates the counts against a provider's."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from squeezr_addons import rawjson
from squeezr_addons.accounting.models import EXPANDS_TECHNIQUE, Record
from squeezr_addons.accounting.usage_store import UNKNOWN_NAME, truncate_name
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.compression.tokenizer import get_encoding
from squeezr_addons.conversation.expand import EXPAND_TOOL, is_expand_tool
from squeezr_addons.conversation.models import History, Rewrite
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols.models import Block, BlockKind
from squeezr_addons.store.database import Database, StoreError

EXPAND_TOOL_TECHNIQUE = "expand tool"
EXPAND_TOOL_TOKENS = 75
"""The size of the expand tool's definition."""
EXPAND_CALL_TOKENS = 60
"""The size of one call of the expand tool."""
BLOCK_OVERHEAD_TOKENS = 10
"""What a provider adds to the text of each block."""

_SAMPLE_COUNT = 4
_SAMPLE_LENGTH = 200
_CALIBRATION_META_KEY = "token ratios"
_CONTEXT_CATEGORIES = {
    BlockKind.PROMPT: "user",
    BlockKind.ASSISTANT_TEXT: "assistant",
    BlockKind.CALL: "tool calls",
    BlockKind.TOOL: "tool descriptions",
    BlockKind.SYSTEM: "system",
}
_MAX_CALIBRATED_MODELS = 64
_MIN_SAMPLE_TOKENS = 300
_MIN_COUNTED_RATIO = 0.9
_MIN_SCALE = 0.5
_MAX_SCALE = 2.5


@dataclass(slots=True)
class TokenCounts:
    """The size and the savings of a range of blocks, in local token counts."""

    tokens_by_category: dict[str, int] = field(default_factory=dict)
    """Tokens as sent."""
    saved_tokens: dict[tuple[str, str], int] = field(default_factory=dict)
    """Keyed by technique and tool."""
    expand_count: int = 0

    @property
    def token_count(self) -> int:
        return sum(self.tokens_by_category.values())

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(
            _add_counts(self.tokens_by_category, other.tokens_by_category),
            _add_counts(self.saved_tokens, other.saved_tokens),
            self.expand_count + other.expand_count,
        )

    def add_block_size(self, block: Block, rewrite: Rewrite | None, tool: str = "") -> None:
        category = _get_category(block, rewrite, tool)
        if category:
            block_tokens = estimate_block_tokens(block, rewrite)
            self.tokens_by_category[category] = self.tokens_by_category.get(category, 0) + block_tokens

    def add_block_savings(self, block: Block, rewrite: Rewrite | None, tool: str = "") -> None:
        if rewrite:
            for technique, tokens in rewrite.saved_tokens.items():
                self.add_saving(technique, tool or _get_category(block, None, tool), tokens)

    def add_saving(self, technique: str, tool: str, tokens: int) -> None:
        self.saved_tokens[technique, tool] = self.saved_tokens.get((technique, tool), 0) + tokens


class RequestTokenCounts(NamedTuple):
    preamble: TokenCounts
    old: TokenCounts
    """The history that was also in the previous request."""
    new: TokenCounts


class TokenCalibrator:
    """Estimates the ratio of each model's token counts to the local ones.

    A whole prompt is no usable sample, since it has schemas, images and thinking that are not counted locally. But if
    a call adds only results that were counted, the provider's prompt grows by just those and the preceding response.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._has_unsaved_samples = False

    @cached_property
    def _samples(self) -> dict[str, list[int]]:
        """The provider's and the local token count of all samples, by model, with the latest model last."""
        samples: dict[str, list[int]] = {}
        with suppress(StoreError):
            samples = rawjson.decode_json(self._database.get_meta(_CALIBRATION_META_KEY) or b"{}")
        return samples

    def save_samples(self) -> None:
        """Store the samples if they have changed, so that the ratios survive a restart."""
        if self._has_unsaved_samples:
            self._database.set_meta(_CALIBRATION_META_KEY, rawjson.encode_json(self._samples))
            self._has_unsaved_samples = False

    def get_scale(self, model: str) -> float:
        """Return the number of `model` tokens per local token, or 1 if there is no sample."""
        provider_tokens, local_tokens = self._samples.get(model) or (1, 1)
        return provider_tokens / local_tokens

    def add_sample(self, history: History, record: Record, parent: Record) -> None:
        """Use the growth of the prompt from `parent` to `record` as a sample, if it qualifies."""
        start = history.last_turn_start
        new_blocks = history.blocks[start:]
        # A new prompt can make the provider drop earlier thinking.
        if record.model != parent.model or any(block.kind is not BlockKind.RESULT for block in new_blocks):
            return
        local_tokens = 0
        counted_tokens = 0
        for block, rewrite in zip(new_blocks, history.rewrites[start:], strict=True):
            block_tokens = estimate_block_tokens(block, rewrite)
            local_tokens += block_tokens
            if rewrite and rewrite.tokens_before:
                counted_tokens += block_tokens
        if counted_tokens < max(_MIN_SAMPLE_TOKENS, local_tokens * _MIN_COUNTED_RATIO):
            return
        prompt_growth = record.usage.prompt_tokens - parent.usage.prompt_tokens
        provider_tokens = prompt_growth - parent.usage.output - BLOCK_OVERHEAD_TOKENS * len(new_blocks)
        if _MIN_SCALE <= provider_tokens / local_tokens <= _MAX_SCALE:
            provider_total, local_total = self._samples.pop(record.model, None) or (0, 0)
            self._samples[record.model] = [provider_total + provider_tokens, local_total + local_tokens]
            self._has_unsaved_samples = True
            if len(self._samples) > _MAX_CALIBRATED_MODELS:
                del self._samples[next(iter(self._samples))]


def estimate_block_tokens(block: Block, rewrite: Rewrite | None) -> int:
    """Return the tokens of `block` as sent: exact if a rule has counted them, otherwise estimated from samples."""
    if rewrite and rewrite.tokens_before and not rewrite.is_compacted:
        return rewrite.tokens_before - sum(rewrite.saved_tokens.values())
    texts: Iterable[str] = rewrite.texts if rewrite else block.texts or map(str, block.arguments.values())
    return sum(map(estimate_text_tokens, texts))


def estimate_text_tokens(text: str) -> int:
    """Return the tokens of `text`, from evenly spaced samples. Counting all would outlast the rest of a record."""
    if len(text) <= _SAMPLE_COUNT * _SAMPLE_LENGTH:
        return len(get_encoding().encode_ordinary(text))
    starts = [len(text) * index // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT)]
    sample = "".join(text[start : start + _SAMPLE_LENGTH] for start in starts)
    return round(estimate_text_tokens(sample) * len(text) / len(sample))


def count_preamble_tokens(turn: Turn) -> TokenCounts:
    """Return the token counts of the tool definitions and system blocks. An added expand tool is a negative saving."""
    counts = TokenCounts()
    for block, rewrite in zip(turn.request.preamble, turn.definition_plan.get_rewrites(turn.request), strict=True):
        counts.add_block_size(block, rewrite)
        counts.add_block_savings(block, rewrite)
    if turn.definition_plan.should_add_expand_tool(turn.request):
        counts.add_saving(EXPAND_TOOL_TECHNIQUE, _CONTEXT_CATEGORIES[BlockKind.TOOL], -EXPAND_TOOL_TOKENS)
    return counts


def count_history_tokens(history: History, start: int, end: int, cleared_result_count: int = 0) -> TokenCounts:
    """Return the token counts of `history.blocks[start:end]`, without what compactions saved. Expanded text is a loss.

    The first `cleared_result_count` results are left out, since the server removed them.
    """
    counts = TokenCounts()
    tool_by_call_id = {}
    compactions = [history.states[anchor].entry.compaction for anchor in history.compaction_anchors]
    for index in range(start, end):
        block = history.blocks[index]
        entry = history.states[index].entry
        sent_rewrite = history.rewrites[index]
        # A compaction's saving is measured as a whole, against the blocks as they were sent before it.
        is_revised = any(compaction and index in compaction.rewrites for compaction in compactions)
        rewrite = entry.rewrite if is_revised else sent_rewrite
        tool = ""
        if block.kind is BlockKind.CALL:
            tool_by_call_id[block.call_id] = truncate_name(block.name)
        elif block.kind is BlockKind.RESULT:
            if cleared_result_count > 0:
                cleared_result_count -= 1
                continue
            tool = tool_by_call_id.get(block.call_id) or (rewrite and truncate_name(rewrite.tool)) or UNKNOWN_NAME
            if is_expand_tool(tool) or (rewrite and rewrite.is_expand_result) or entry.reason == "expanded":
                tool = EXPAND_TOOL.name
                expanded_tokens = sum(map(count_tokens, rewrite.texts if rewrite else block.texts))
                counts.expand_count += 1
                counts.add_saving(EXPANDS_TECHNIQUE, tool, -expanded_tokens - EXPAND_CALL_TOKENS)
        counts.add_block_savings(block, rewrite, tool)
        if not history.is_removed(index):
            counts.add_block_size(block, sent_rewrite, tool)
    return counts


def _get_category(block: Block, rewrite: Rewrite | None, tool: str) -> str:
    if rewrite and rewrite.index_id:
        return "compaction indexes"
    if block.kind is BlockKind.RESULT:
        return f"results of {tool}"
    return _CONTEXT_CATEGORIES.get(block.kind, "")


def _add_counts[K](left: dict[K, int], right: dict[K, int]) -> dict[K, int]:
    return left | {key: left.get(key, 0) + count for key, count in right.items()}
