"""Zest's retention: each old call's chance of being needed again, and the calls that are worth keeping."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import log1p
from typing import NamedTuple

from squeezr_addons.compression.lossy.excerpt import get_base_name
from squeezr_addons.compression.zest import LinearModel, load_models, select_names, split_words
from squeezr_addons.conversation.compaction.retention import ToolCall, get_recent_turns_start, list_latest_messages
from squeezr_addons.conversation.models import History
from squeezr_addons.protocols.models import Block

# Costs are in uncached input tokens. A kept token is written once and read for about 70 calls, a fetched one for half
# as many. A miss costs a model call of about 5,000, and counts eight times, as the agent may not notice what it lacks.
_KEPT_TOKEN_COST = 5.0
_FETCHED_TOKEN_COST = 3.5
_MISS_COST = 40_000
# A call that is kept among removed ones makes a second index necessary.
_INDEX_SPLIT_TOKENS = 120
# Only the start of a long text is examined, so that the cost follows the number of calls.
_MAX_EXAMINED_LENGTH = 6000
_IMPORT_RANGE = 3000
# About as much of a command as an index shows.
_INDEXED_COMMAND_LENGTH = 100
_RECENT_CALL_COUNT = 30
_IMPORT_LINE = re.compile(r"^[\d\t →:]*(?:import|from|use|mod|require|#include)\b.*|^.*\brequire\(.*", re.MULTILINE)


class CallFeatures(NamedTuple):
    """Counts and sizes are `log1p` values. A name is *hidden* if no text that stays in any case has it."""

    size: float
    age_in_calls: float
    age_in_tokens: float
    age_in_turns: float
    is_in_last_turn: float
    is_read: float
    is_edit: float
    is_search: float
    is_diff: float
    is_error: float
    path_edits: float
    path_reads: float
    is_latest_read: float
    is_read_of_active_file: float
    """An *active* file is one that the last two turns edited."""
    is_edit_of_active_file: float
    is_path_in_latest_messages: float
    is_imported_by_active_file: float
    names_in_latest_messages: float
    hidden_names: float
    own_names: float
    """Hidden names for which this is the smallest call."""
    has_own_names: float
    own_repeated_names: float
    own_typed_names: float
    """Those that the model has typed in some call."""
    own_recent_names: float
    """Those that one of the latest calls has too."""
    own_recently_typed_names: float
    own_retyped_names: float
    """Those that the model has typed in several calls."""
    retyped_names: float


def select_likely_calls(
    history: History, token_counts: Mapping[ToolCall, float], keep_tokens: float, keep_recent: int
) -> set[ToolCall]:
    """Return the calls that Zest keeps. The parameters are those of `retention.select_recent_calls`."""
    probabilities = score_calls(load_models()["retention"], history, token_counts)
    return select_by_probability(probabilities, token_counts, keep_tokens, keep_recent)


def select_by_probability(
    probabilities: Mapping[ToolCall, float],
    token_counts: Mapping[ToolCall, float],
    keep_tokens: float,
    keep_recent: int,
) -> set[ToolCall]:
    """Return the calls whose expected cost of a miss exceeds that of carrying them, best first, up to `keep_tokens`."""
    retained = set(list(reversed(list(token_counts)))[:keep_recent])
    remaining_tokens = keep_tokens - sum(token_counts[call] for call in retained)
    cost_ratios = {}
    for call, tokens in token_counts.items():
        miss_cost = probabilities[call] * (_MISS_COST + _FETCHED_TOKEN_COST * tokens)
        cost_ratios[call] = miss_cost / (_KEPT_TOKEN_COST * (tokens + _INDEX_SPLIT_TOKENS))
    for call in sorted(cost_ratios, key=cost_ratios.__getitem__, reverse=True):
        if cost_ratios[call] > 1 and token_counts[call] <= remaining_tokens and call not in retained:
            retained.add(call)
            remaining_tokens -= token_counts[call]
    return retained


def score_calls(model: LinearModel, history: History, token_counts: Mapping[ToolCall, float]) -> dict[ToolCall, float]:
    """Return the chance that each call in `token_counts`, oldest first, is needed again if it is removed."""
    return dict(zip(token_counts, model.predict_probabilities(compute_features(history, token_counts)), strict=True))


def compute_features(history: History, token_counts: Mapping[ToolCall, float]) -> list[CallFeatures]:
    calls = list(token_counts)
    turn_starts = history.find_turn_starts()
    latest_messages = list_latest_messages(history.blocks, turn_starts)
    latest_words = split_words("\n".join(text for block in latest_messages for text in block.texts))
    latest_names = select_names(latest_words)
    paths = _PathUse(calls, get_recent_turns_start(turn_starts))
    names = _NameUse(history, token_counts)
    later_tokens = sum(token_counts.values())
    rows = []
    for position, call in enumerate(calls):
        output_type = call.info.output_type
        file_names = paths.file_names[call]
        stems = {file_name.partition(".")[0].encode("ascii", "replace") for file_name in file_names}
        own_names = names.own_names[call]
        hidden_names = names.hidden_names & names.names_by_call[call]
        age_in_turns = len(turn_starts) - bisect_right(turn_starts, call.index)
        is_active = not paths.active_file_names.isdisjoint(file_names)
        rows.append(
            CallFeatures(
                size=log1p(token_counts[call]),
                age_in_calls=log1p(len(calls) - position),
                age_in_tokens=log1p(max(0.0, later_tokens)),
                age_in_turns=log1p(age_in_turns),
                is_in_last_turn=age_in_turns <= 1,
                is_read=bool(call.read_paths),
                is_edit=bool(call.info.edited_paths),
                is_search=output_type.has_search_results,
                is_diff=output_type.has_diff,
                is_error=call.is_error,
                path_edits=log1p(max(map(paths.edit_counts.__getitem__, file_names), default=0)),
                path_reads=log1p(max(map(paths.read_counts.__getitem__, file_names), default=0)),
                is_latest_read=any(paths.latest_reads.get(file_name) is call for file_name in file_names),
                is_read_of_active_file=is_active and bool(call.read_paths),
                is_edit_of_active_file=is_active and bool(call.info.edited_paths),
                is_path_in_latest_messages=not latest_words.isdisjoint(stems),
                is_imported_by_active_file=not paths.imported_words.isdisjoint(stems),
                names_in_latest_messages=log1p(len(latest_names & names.names_by_call[call])),
                hidden_names=log1p(len(hidden_names)),
                own_names=log1p(len(own_names)),
                has_own_names=bool(own_names),
                own_repeated_names=log1p(len(own_names & names.repeated_names)),
                own_typed_names=log1p(len(own_names & names.typed_names)),
                own_recent_names=log1p(len(own_names & names.recent_names)),
                own_recently_typed_names=log1p(len(own_names & names.recently_typed_names)),
                own_retyped_names=log1p(len(own_names & names.retyped_names)),
                retyped_names=log1p(len(hidden_names & names.retyped_names)),
            )
        )
        later_tokens -= token_counts[call]
    return rows


def get_input_text(call: Block) -> str:
    return "\n".join(map(str, call.arguments.values()))


class _PathUse:
    """How the calls have used each file, by file name."""

    def __init__(self, calls: Sequence[ToolCall], recent_start: int) -> None:
        self.file_names = {call: {*map(get_base_name, call.read_paths + call.info.edited_paths)} for call in calls}
        self.edit_counts: Counter[str] = Counter()
        self.read_counts: Counter[str] = Counter()
        self.latest_reads: dict[str, ToolCall] = {}
        self.active_file_names: set[str] = set()
        for call in calls:
            for file_name in self.file_names[call]:
                if not call.info.edited_paths:
                    self.read_counts[file_name] += 1
                    self.latest_reads[file_name] = call
                    continue
                self.edit_counts[file_name] += 1
                if call.index >= recent_start:
                    self.active_file_names.add(file_name)
        active_reads = [self.latest_reads[name] for name in self.active_file_names if name in self.latest_reads]
        file_starts = "\n".join(text[:_IMPORT_RANGE] for call in active_reads for text in call.results[0].texts)
        self.imported_words = split_words("\n".join(_IMPORT_LINE.findall(file_starts)))


class _NameUse:
    """Which calls have the names that would be gone if all of the calls were removed."""

    def __init__(self, history: History, token_counts: Mapping[ToolCall, float]) -> None:
        self.names_by_call: dict[ToolCall, set[bytes]] = {}
        self.typed_names: set[bytes] = set()
        self.retyped_names: set[bytes] = set()
        self.repeated_names: set[bytes] = set()
        self.recent_names: set[bytes] = set()
        self.recently_typed_names: set[bytes] = set()
        seen_words: set[bytes] = set()
        all_names: set[bytes] = set()
        for age, call in enumerate(reversed(list(token_counts))):
            input_words = split_words(get_input_text(call.block)[:_MAX_EXAMINED_LENGTH])
            words = split_words(
                "\n".join(text for result in call.results for text in result.texts)[:_MAX_EXAMINED_LENGTH]
            )
            words |= input_words
            new_words = words - seen_words
            seen_words |= new_words
            names = words & all_names
            self.repeated_names |= names
            names |= select_names(new_words)
            all_names |= names
            input_names = input_words & names
            self.names_by_call[call] = names
            self.retyped_names |= input_names & self.typed_names
            self.typed_names |= input_names
            if age < _RECENT_CALL_COUNT:
                self.recent_names |= names
                self.recently_typed_names |= input_names
        self.hidden_names = all_names - split_words(_join_remaining_text(history, token_counts))
        unclaimed_names = set(self.hidden_names)
        self.own_names: dict[ToolCall, set[bytes]] = {}
        for call in sorted(token_counts, key=token_counts.__getitem__):
            self.own_names[call] = unclaimed_names & self.names_by_call[call]
            unclaimed_names -= self.own_names[call]


def _join_remaining_text(history: History, calls: Iterable[ToolCall]) -> str:
    """Return roughly the text that the model still sees if all of `calls` are removed."""
    texts = []
    removable_indexes = set()
    for call in calls:
        removable_indexes.update(call.block_indexes)
        texts += [call.info.command[:_INDEXED_COMMAND_LENGTH], *call.info.edited_paths, *call.info.output_type.files]
    for index, (block, rewrite) in enumerate(zip(history.blocks, history.rewrites, strict=True)):
        if index not in removable_indexes:
            texts += rewrite.texts if rewrite else block.texts
    return "\n".join(texts)
