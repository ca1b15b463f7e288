"""Zest's line model: the chance that an agent goes on to use each line of a command's output."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from math import log1p

from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.compression.zest import load_models, mask_separators, select_names

MAX_RARE_LINE_COUNT = 3
"""A word is *rare* if at most this many lines of the output have it."""

_MAX_EXAMINED_LENGTH = 300
_DIGITS = b"0123456789"
_FAILURE_WORDS = frozenset(b"error errors fail failed failure panic fatal exception warning warn undefined".split())


def score_lines(lines: Sequence[str], context: RuleContext) -> list[float]:
    """Return the chance that each of `lines` is used later, given the active files of `context`."""
    return load_models()["lines"].predict_probabilities(zip(*compute_features(lines, context).values(), strict=True))


def rank_lines(probabilities: Sequence[float], token_counts: Sequence[float]) -> list[int]:
    """Return the line indexes by descending probability per token. Ties keep their order."""
    densities = [probability / tokens for probability, tokens in zip(probabilities, token_counts, strict=True)]
    return sorted(range(len(densities)), key=densities.__getitem__, reverse=True)


def select_within_budget(ranking: Iterable[int], token_counts: Sequence[float], max_tokens: float) -> set[int]:
    """Return the indexes of `ranking` that fit in `max_tokens`, taken in order."""
    selected = set()
    for index in ranking:
        if token_counts[index] <= max_tokens:
            selected.add(index)
            max_tokens -= token_counts[index]
    return selected


def compute_features(lines: Sequence[str], context: RuleContext) -> dict[str, Sequence[float]]:
    """Return one column of values for each feature, by name. Counts and sizes are `log1p` values."""
    prefixes = [line[:_MAX_EXAMINED_LENGTH].encode("ascii", "replace") for line in lines]
    line_words = [set(mask_separators(prefix).split()) for prefix in prefixes]
    line_counts = Counter(chain.from_iterable(line_words))
    rare_words = {word for word, count in line_counts.items() if count <= MAX_RARE_LINE_COUNT and not word.isdigit()}
    rare_names = select_names(rare_words)
    file_stems = {name.partition(".")[0].encode("ascii", "replace") for name in context.active_files}
    failure_words = {word for word in line_counts if word.lower() in _FAILURE_WORDS}
    templates = [prefix.translate(None, _DIGITS) for prefix in prefixes]
    rare_name_counts = _count_matches(line_words, rare_names)
    distances = [log1p(index) for index in range(len(lines))]
    return {
        "line_count": [log1p(len(lines))] * len(lines),
        "distance_from_start": distances,
        "distance_from_end": distances[::-1],
        "length": list(map(log1p, map(len, prefixes))),
        "words": list(map(log1p, map(len, line_words))),
        "digit_share": [
            1 - (len(text) + 1) / (len(prefix) + 1) for text, prefix in zip(templates, prefixes, strict=True)
        ],
        "is_indented": [line.startswith((" ", "\t")) for line in lines],
        "has_slash": ["/" in line for line in lines],
        "has_failure_word": [not failure_words.isdisjoint(words) for words in line_words],
        "has_active_file": [not file_stems.isdisjoint(words) for words in line_words],
        "lines_with_same_template": _count_occurrences(templates),
        "lines_with_same_start": _count_occurrences([template.lstrip()[:8] for template in templates]),
        "rare_words": _count_matches(line_words, rare_words),
        "rare_names": rare_name_counts,
        "has_rare_name": list(map(bool, rare_name_counts)),
    }


def _count_matches(line_words: list[set[bytes]], selected_words: set[bytes]) -> list[float]:
    """Return for each line `log1p` of the number of its words that are among `selected_words`."""
    return list(map(log1p, map(len, map(selected_words.intersection, line_words))))


def _count_occurrences(keys: list[bytes]) -> list[float]:
    """Return for each of `keys` `log1p` of the number of times that it occurs."""
    return list(map(log1p, map(Counter(keys).__getitem__, keys)))
