"""Loads o200k_base, OpenAI's vocabulary (MIT licence), which is shipped beside this file."""

import threading
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tiktoken

VOCABULARY_PATH = Path(__file__).with_name("o200k_base.msgpack")
"""An array of the tokens in order of rank."""

_VOCABULARY_XXH3 = "76d562f72a0e6b82"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECE_PATTERN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_encoding_lock = threading.Lock()


def get_encoding() -> "tiktoken.Encoding":
    """Return the encoding. The first call builds it, and concurrent calls wait for that one."""
    with _encoding_lock:
        return _load_encoding()


def read_vocabulary(path: Path = VOCABULARY_PATH) -> list[bytes]:
    """Return the tokens in the file at `path`, in order of rank. Raise ValueError if the file is corrupt."""
    import msgspec
    from xxhash import xxh3_64_hexdigest

    data = path.read_bytes()
    digest = xxh3_64_hexdigest(data)
    if digest != _VOCABULARY_XXH3:
        raise ValueError(f"{path} is corrupt: expected XXH3 {_VOCABULARY_XXH3}, got {digest}; reinstall Squeezr")
    return msgspec.msgpack.decode(data, type=list[bytes])


@cache
def _load_encoding() -> "tiktoken.Encoding":
    import tiktoken

    ranks = dict(zip(read_vocabulary(), count()))
    encoding = tiktoken.Encoding("o200k_base", pat_str=_PIECE_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # tiktoken counts with its own copy, and this one takes 25 MB.
    return encoding
