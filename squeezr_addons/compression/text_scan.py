"""Scans text of any size at bounded cost: keyword search, BM25 ranking, token counts and CPU deadlines.

Long text is processed in chunks, because one call into C holds the GIL and so delays every other client's stream.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import batched

from squeezr_addons.compression.tokenizer import get_encoding

BLOCK_TIMEOUT_SECONDS = 5.0
CHUNK_SIZE = 1 << 17
_COUNT_BATCH_SIZE = 8192

_WORD = re.compile(r"[^\W\d]\w{2,60}")
_WORD_PART = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])")
# Compiled on first use: its character ranges are slow to compile, and `statusline` loads this module.
_CJK_BIGRAM = r"(?=([\u3040-\u30ff\u3400-\u9fff]{2}))"
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "the and for that this with from are was were not but you your have has can will let now then than what when "
        "which into also all any its our use out there their them they should would could need please how why",
    )
)
_BM25_K1 = 1.2
_BM25_B = 0.75
_LARGE_TEXT_LENGTH = 1 << 17

# Text is counted in slices: tiktoken is slow on long runs of one character, and panics on very long ones.
_SLICE_LENGTH = 4096
_MAX_SLICES = 32
MAX_EXACT_COUNT_LENGTH = _SLICE_LENGTH * _MAX_SLICES
_SAMPLE_LENGTH = 256
_SAMPLE_COUNT = 96


class DeadlineExceededError(Exception):
    pass


class Deadline:
    """A timeout that rules check between steps, on the thread that created it.

    It counts that thread's CPU time, so that neither system load nor other requests change a rewrite.
    """

    def __init__(self, timeout_seconds: float = BLOCK_TIMEOUT_SECONDS) -> None:
        # Reading the CPU time is a system call, and it cannot advance faster than the wall clock.
        self._earliest_expiry = time.perf_counter() + timeout_seconds
        self._expires_at = time.thread_time() + timeout_seconds

    def raise_if_expired(self) -> None:
        if time.perf_counter() >= self._earliest_expiry and time.thread_time() > self._expires_at:
            raise DeadlineExceededError

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude the time spent in the `with` block from the timeout."""
        remaining_seconds = self._expires_at - time.thread_time()
        try:
            yield
        finally:
            self._expires_at = time.thread_time() + remaining_seconds


def iter_chunks(text: str) -> Iterator[str]:
    """Yield runs of whole lines of about CHUNK_SIZE characters. Joined by newlines, they equal `text`."""
    start = 0
    while True:
        end = text.find("\n", start + CHUNK_SIZE)
        if end < 0:
            break
        yield text[start:end]
        start = end + 1
    yield text[start:]


def split_lines(text: str) -> list[str]:
    lines: list[str] = []
    for chunk in iter_chunks(text):
        lines += chunk.split("\n")
    return lines


def count_items[T](items: Iterable[T]) -> Counter[T]:
    counts: Counter[T] = Counter()
    for batch in batched(items, _COUNT_BATCH_SIZE):
        counts.update(batch)
    return counts


def sample_evenly[T](items: list[T], max_count: int) -> list[T]:
    """Return about `max_count` of `items`: a third from each end, and an even sample of the rest."""
    if len(items) <= max_count:
        return items
    third = max_count // 3
    return items[:third] + items[third : -third : len(items) // third] + items[-third:]


class Keywords:
    """Literal strings, one of which occurs in every match of some pattern.

    `words` separates them by "|". They must be in lower case and contain no digits.
    """

    def __init__(self, words: str) -> None:
        self.words = words.split("|")
        self._pattern = re.compile("|".join(map(re.escape, self.words)))

    def has_match(self, line: str) -> bool:
        return self._pattern.search(_fold_case(line)) is not None


class Prefilter:
    """Finds the lines of `text` that may match a pattern. A literal search is about 100 times faster than a regex."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    def find_keyword_lines(self, keywords: Keywords) -> list[int]:
        """Return the sorted indexes of the lines that contain one of `keywords`."""
        indexes: set[int] = set()
        for first_index, chunk in self._normalized_chunks:
            for word in keywords.words:
                offset = chunk.find(word)
                if offset >= 0:
                    indexes.update(_find_word_lines(word, chunk, offset, first_index))
        return sorted(indexes)

    def find_run_lines(self, alphabet: bytes, min_length: int, min_distinct: float) -> Iterator[int]:
        """Yield the line index of each run of `alphabet` with `min_length` characters, `min_distinct` different."""
        table = bytes(b"x"[0] if byte in alphabet else 0 for byte in range(256))
        shortest_run = b"x" * min_length
        line_index = 0
        for chunk in iter_chunks(self.text):
            data = chunk.encode(errors="replace") + b"\n"
            mask = data.translate(table)
            counted_offset = 0
            start = mask.find(shortest_run)
            while start >= 0:
                end = mask.find(0, start)
                if len(set(data[start:end][:CHUNK_SIZE])) >= min_distinct:
                    line_index += data.count(b"\n", counted_offset, start)
                    counted_offset = start
                    yield line_index
                start = mask.find(shortest_run, end)
            line_index += data.count(b"\n", counted_offset)

    @cached_property
    def _normalized_chunks(self) -> list[tuple[int, str]]:
        """The index of each chunk's first line, and the chunk case-folded and without digits."""
        chunks = []
        first_index = 0
        for chunk in iter_chunks(self.text):
            chunks.append((first_index, _remove_digits(_fold_case(chunk))))
            first_index += chunk.count("\n") + 1
        return chunks


def _find_word_lines(word: str, chunk: str, offset: int, line_index: int) -> Iterator[int]:
    """Yield the index of each line with `word`, which first occurs at `offset`. `chunk` starts at `line_index`."""
    counted_offset = 0
    while offset >= 0:
        line_index += chunk.count("\n", counted_offset, offset)
        yield line_index
        counted_offset = chunk.find("\n", offset)
        if counted_offset < 0:
            return
        offset = chunk.find(word, counted_offset)


def _remove_digits(text: str) -> str:
    """Return `text` without digits. They are a third of logs and data, which each keyword search would scan."""
    return text.encode(errors="replace").translate(None, b"0123456789").decode()


def _fold_case(text: str) -> str:
    """Case-fold `text`. Like re.IGNORECASE, treat the Turkish dotless and dotted i as "i"."""
    return text.casefold().replace("\u0131", "i").replace("\u0307", "")


def extract_terms(text: str) -> list[str]:
    """Return the lower-case search terms of `text`. `parseConfig` also gives `parse` and `config`."""
    words = _WORD.findall(text)
    parts = [part for word in words if "_" in word or not word[1:].islower() for part in _split_identifier(word)]
    terms = words + parts
    if not text.isascii():
        terms += re.findall(_CJK_BIGRAM, text)
    return [term for term in map(str.lower, terms) if term not in _STOP_WORDS]


def _extract_whole_words(text: str) -> list[str]:
    """Return the terms of `text` without splitting identifiers, which is several times faster."""
    if text.isascii():
        return _WORD.findall(text.lower())
    return extract_terms(text)


def _split_identifier(word: str) -> list[str]:
    return [part for part in _WORD_PART.findall(word) if part != word]


def split_chunks(text: str, max_length: int = 800) -> list[str]:
    """Split `text` into chunks of up to `max_length` characters. Concatenated, they equal `text`."""
    chunks = []
    start = 0
    while len(text) - start > max_length:
        end = _find_chunk_end(text, start + max_length // 2, start + max_length)
        chunks.append(text[start:end])
        start = end
    chunks.append(text[start:])
    return chunks


def _find_chunk_end(text: str, min_offset: int, max_offset: int) -> int:
    """Return the offset after the last blank line in the range, or else the last newline, or else the last space."""
    for separator in ("\n\n", "\n", " "):
        offset = text.rfind(separator, min_offset, max_offset)
        if offset >= 0:
            return offset + len(separator)
    return max_offset


def score_chunks(chunks: Sequence[str], query: str | Iterable[str]) -> list[float]:
    """Return each chunk's BM25 score for `query`, a text or its terms. A chunk with no query term scores 0."""
    query_terms = set(extract_terms(query) if isinstance(query, str) else query)
    scores = [0.0] * len(chunks)
    if not query_terms or not chunks:
        return scores

    total_length = sum(map(len, chunks))
    tokenize = extract_terms if total_length < _LARGE_TEXT_LENGTH else _extract_whole_words
    term_counts: dict[int, Counter[str]] = {}
    for index, chunk in enumerate(chunks):
        matches = list(filter(query_terms.__contains__, tokenize(chunk)))
        if matches:
            term_counts[index] = Counter(matches)

    chunk_counts = Counter(term for counts in term_counts.values() for term in counts)
    idf = {term: math.log(1 + (len(chunks) - count + 0.5) / (count + 0.5)) for term, count in chunk_counts.items()}
    average_length = max(1.0, total_length / len(chunks))
    for index, counts in term_counts.items():
        damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * len(chunks[index]) / average_length)
        scores[index] = sum(idf[term] * count * (_BM25_K1 + 1) / (count + damping) for term, count in counts.items())
    return scores


def count_tokens(text: str) -> int:
    """Return the o200k_base token count. Above MAX_EXACT_COUNT_LENGTH, estimate it from evenly spaced samples."""
    if len(text) <= MAX_EXACT_COUNT_LENGTH:
        return sum(
            _count_slice_tokens(text[start : start + _SLICE_LENGTH]) for start in range(0, len(text), _SLICE_LENGTH)
        )
    starts = (len(text) * index // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT))
    sample = "".join(text[start : start + _SAMPLE_LENGTH] for start in starts)
    return round(count_tokens(sample) * len(text) / len(sample))


# Cached because a rewrite is counted when it is compared with an alternative, and again when it is sent.
@lru_cache(maxsize=4 * _MAX_SLICES)
def _count_slice_tokens(text: str) -> int:
    return len(get_encoding().encode_ordinary(text))
