"""Zest, Squeezr's own model: logistic regressions that estimate whether an agent will need a text again."""

import math
import re
import string
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import msgspec

WEIGHTS_PATH = Path(__file__).with_name("zest.json")

_MIN_NAME_LENGTH = 6
_WORD_BYTES = (string.ascii_letters + string.digits + "_").encode()
_SEPARATOR_TABLE = bytes(byte if byte in _WORD_BYTES else ord(" ") for byte in range(256))
# An identifier or a hash has an underscore, a digit beside a letter, or a capital after a lowercase letter.
_NAME_SIGN = re.compile(rb"_|[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")


class LinearModel(msgspec.Struct, frozen=True):
    intercept: float
    weights: dict[str, float]
    """By feature name, in the order of the feature rows."""

    def predict_probabilities(self, rows: Iterable[Sequence[float]]) -> list[float]:
        weights = list(self.weights.values())
        logits = (self.intercept + math.sumprod(weights, row) for row in rows)
        return [0.5 + 0.5 * math.tanh(logit / 2) for logit in logits]


@cache
def load_models() -> dict[str, LinearModel]:
    """Return the shipped models by task."""
    return msgspec.json.decode(WEIGHTS_PATH.read_bytes(), type=dict[str, LinearModel])


def split_words(text: str) -> set[bytes]:
    """Return the distinct runs of ASCII letters, digits and underscores in `text`."""
    return set(mask_separators(text.encode("ascii", "replace")).split())


def mask_separators(data: bytes) -> bytes:
    """Return `data` with a space for each byte that is not an ASCII letter, a digit or an underscore."""
    return data.translate(_SEPARATOR_TABLE)


def select_names(words: Iterable[bytes]) -> set[bytes]:
    """Return the `words` that look like identifiers or hashes, which a model cannot guess."""
    return {word for word in words if len(word) >= _MIN_NAME_LENGTH and _NAME_SIGN.search(word)}
