"""The provider's usage for each earlier model call of a conversation, and token estimates derived from it."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from squeezr_addons import rawjson
from squeezr_addons.conversation.models import History, Rewrite, decode_struct
from squeezr_addons.protocols.models import Block, BlockKind, compute_identity
from squeezr_addons.store.tables import TurnTable

USAGE_KEY = compute_identity("usage")
"""The response key of the row that holds a `CallUsage`."""

_DEFAULT_TOKENS_PER_CHARACTER = 0.28
_MIN_TOKENS_PER_CHARACTER = 0.2
_MAX_TOKENS_PER_CHARACTER = 1.0
_MIN_SAMPLE_CHARACTERS = 3000
_BLOCK_OVERHEAD_CHARACTERS = 40
_IMAGE_CHARACTERS = 5000
_SIGNATURE_CHARACTERS_PER_TOKEN = 5


class CallUsage(Struct, frozen=True, omit_defaults=True):
    """What is stored about one answered request. It holds no conversation text."""

    started_at: float
    prompt_tokens: int = 0
    cache_read_tokens: int = 0
    output_tokens: int = 0
    has_rejected_compaction: bool = False
    """The provider refused this request with a new compaction, and accepted it without."""


class ModelCall(NamedTuple):
    """One response in a history: the blocks from `start` to before `end`."""

    start: int
    end: int
    usage: CallUsage | None


def load_model_calls(history: History, turns: TurnTable) -> list[ModelCall]:
    """Return each response in `history`, oldest first, with its usage if its request passed through Squeezr."""
    ranges = history.find_response_ranges()
    request_hashes = [history.prefix_hashes[start - 1] if start else b"" for start, _ in ranges]
    bodies = turns.get_response_data(USAGE_KEY, request_hashes, [history.get_response_key(end) for _, end in ranges])
    return [
        ModelCall(start, end, decode_struct(body, CallUsage) if body else None)
        for (start, end), body in zip(ranges, bodies, strict=True)
    ]


def count_characters(block: Block, rewrite: Rewrite | None) -> int:
    """Return the size of `block` as sent, with fixed amounts for its framing and its images."""
    if rewrite and rewrite.is_removed:
        return 0
    text_length = sum(map(len, rewrite.texts if rewrite else block.texts))
    if rewrite and rewrite.index_id:
        return text_length + _BLOCK_OVERHEAD_CHARACTERS
    for value in block.arguments.values():
        text_length += len(value if isinstance(value, str) else rawjson.encode_json(value))
    return text_length + _BLOCK_OVERHEAD_CHARACTERS + _IMAGE_CHARACTERS * len(block.images)


class TokenEstimator:
    """Estimates the provider's token count for parts of one history."""

    def __init__(self, history: History, model_calls: Sequence[ModelCall]) -> None:
        self._history = history
        self._model_calls = model_calls
        self.block_lengths = list(map(count_characters, history.blocks, history.rewrites))
        self.tokens_per_character = self._fit_tokens_per_character()

    def count_block_tokens(self, index: int) -> float:
        return self.block_lengths[index] * self.tokens_per_character

    def count_thinking_tokens(self, preamble: Sequence[Block]) -> dict[int, float]:
        """Return the tokens of the thinking that is still sent, by the index of the response's first block."""
        signature_lengths: dict[int, int] = {}
        for index, thinking in self._history.signatures:
            if index > self._history.compaction_end:
                signature_lengths[index] = signature_lengths.get(index, 0) + thinking.signature_length
        token_counts: dict[int, float] = {}
        for start, end, usage in self._model_calls:
            lengths = [signature_lengths[index] for index in range(start, end) if index in signature_lengths]
            if lengths and usage and usage.output_tokens:
                visible_tokens = sum(self.block_lengths[start:end]) * self.tokens_per_character
                token_counts[start] = max(0.0, usage.output_tokens - visible_tokens)
            elif lengths:
                token_counts[start] = sum(lengths) / _SIGNATURE_CHARACTERS_PER_TOKEN
        # Not every model is billed for the thinking of earlier turns. The last prompt shows how much of it is.
        billed_tokens = self._count_reported_tokens()
        total_tokens = sum(token_counts.values())
        if billed_tokens and total_tokens:
            share = min(1.0, max(0.0, billed_tokens - self._count_visible_tokens(preamble)) / total_tokens)
            token_counts = {index: tokens * share for index, tokens in token_counts.items()}
        return token_counts

    def count_prompt_tokens(self, preamble: Sequence[Block]) -> float:
        reported_tokens = self._count_reported_tokens()
        return reported_tokens or self._count_visible_tokens(preamble) + sum(
            self.count_thinking_tokens(preamble).values()
        )

    def _count_reported_tokens(self) -> float:
        """Return the last call's usage plus an estimate of the blocks since, or 0 if that usage is unknown."""
        usage = self._model_calls[-1].usage if self._model_calls else None
        if not usage or not usage.prompt_tokens:
            return 0
        new_tokens = sum(self.block_lengths[self._model_calls[-1].end :]) * self.tokens_per_character
        return usage.prompt_tokens + usage.output_tokens + new_tokens

    def _count_visible_tokens(self, preamble: Sequence[Block]) -> float:
        preamble_length = sum(count_characters(block, None) for block in preamble)
        return (preamble_length + sum(self.block_lengths)) * self.tokens_per_character

    def _fit_tokens_per_character(self) -> float:
        """Return the median ratio over the calls that added only tool results, by which the prompt then grew."""
        ratios = []
        for previous, current in pairwise(self._model_calls):
            if not (previous.usage and current.usage) or previous.start < self._history.compaction_anchor:
                continue
            added_blocks = self._history.blocks[previous.end : current.start]
            length = sum(self.block_lengths[previous.end : current.start])
            if length >= _MIN_SAMPLE_CHARACTERS and any(block.kind is BlockKind.RESULT for block in added_blocks):
                growth = current.usage.prompt_tokens - previous.usage.prompt_tokens - previous.usage.output_tokens
                ratios.append(growth / length)
        plausible = [ratio for ratio in ratios if _MIN_TOKENS_PER_CHARACTER <= ratio <= _MAX_TOKENS_PER_CHARACTER]
        return statistics.median(plausible) if plausible else _DEFAULT_TOKENS_PER_CHARACTER
