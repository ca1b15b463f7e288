"""Selects the chunks of a text or JSON result that are relevant to the query of its tool call.

Kept chunks stay in order, and each omitted range gets a marker. The weaker the best match, the more is kept.
"""

import logging
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from squeezr_addons import rawjson
from squeezr_addons.compression import text_scan, validation
from squeezr_addons.compression.lossy.excerpt import Excerpt, RuleContext
from squeezr_addons.compression.lossy.records import split_records
from squeezr_addons.compression.markers import MARKER_PREFIX, format_marker, get_line_numbers
from squeezr_addons.config.schema import GatewaySettings
from squeezr_addons.rawjson import Fragment, Json, Path

if TYPE_CHECKING:
    from squeezr_addons.compression.lossy.embeddings import Embedder

# Queries and ranking
QUERY_KEY = re.compile(r"quer(?:y|ies)|^q$|question|search|prompt|pattern|keyword|terms?$|topic|grep|focus", re.I)
_ACTION_KEY = re.compile(r"command|cmd|script|sql|code|content|body|path|file|url|uri", re.I)
_PROGRAM = re.compile(
    r"\s*(?:(?i:select|with|match)\b.*\b(?i:from|return)\b|(?:query|mutation)?[^{]{0,80}\{)", re.DOTALL
)
_IDENTIFIER = re.compile(r"\b(?=[^\W\d]*+\d)\w{2,40}\b|\b[A-Z]{2}\b")
_WORD_SUFFIX = re.compile(r"(?<=\w{3})(?:ations?|ions?|ments?|ings?|ie[sd]|e[sd]|ers?|ly|(?<!s)s|e|y)$")
_MAX_QUERY_LENGTH = 1000
_MAX_EMBEDDED_CHUNKS = 1000
_SEMANTIC_WEIGHT = 0.6
_STRONG_MATCH_RATIO = 0.75
_NEIGHBOUR_WEIGHT = 0.5

# Chunks and token budgets
MAX_CHUNK_LENGTH = 600
_MIN_CHUNK_LENGTH = 60
_MAX_RECORD_LENGTH = 2000
_MARKDOWN_HEADING = re.compile(r"^#{1,6} ", re.MULTILINE)
MARKER_TOKENS = 22
_WEAK_MATCH_WARNING = ", and as nothing matches the query well, the answer may be in a gap"
_WEAK_MATCH_BUDGET_RATIO = 0.5
_SEMANTIC_BUDGET_FACTOR = 2
_PAGE_FILL_RATIO = 0.95

# JSON
NOTE_KEY = "_squeezr"
_MAX_UNSPLIT_BYTES = 900
_MAX_SMALL_FIELD_BYTES = 200
_MAX_RECORD_FIELDS = 40
_MAX_NOTE_TARGETS = 4
_MAX_SELECTION_ATTEMPTS = 4
_MAX_NOTE_LENGTH = 600
_JSON_PUNCTUATION = re.compile(r'\\[nrt]|["{}\[\]]')

logger = logging.getLogger(__name__)


def extract_query(arguments: Mapping[str, Json], *, is_nested: bool = False) -> str:
    """Return the search text in `arguments`. URLs, ids and programs are skipped: they only say what to fetch."""
    parts = []
    for key, value in arguments.items():
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, dict):
                parts.append(extract_query(item, is_nested=True))
            elif isinstance(item, str) and not _PROGRAM.match(item[:_MAX_QUERY_LENGTH]):
                is_phrase = item.count(" ") >= 2 and len(item) < _MAX_QUERY_LENGTH and not _ACTION_KEY.search(key)
                if (is_phrase and not is_nested) or QUERY_KEY.search(key):
                    parts.append(item)
    return " ".join(parts).strip()[:_MAX_QUERY_LENGTH]


def has_query_terms(query: str) -> bool:
    return bool(_stem_text(query))


def _stem_text(text: str) -> str:
    """Return the stems of `text`. Identifiers are included, since an order or build id is often the whole query."""
    stems = map(_stem_term, text_scan.extract_terms(text))
    identifiers = (f"id{word.lower()}" for word in _IDENTIFIER.findall(text))
    return " ".join([*stems, *identifiers])


@lru_cache(maxsize=1 << 16)
def _stem_term(term: str) -> str:
    return _WORD_SUFFIX.sub("", term, count=1)


class Ranker:
    """Scores chunks lexically, and also by embeddings once their model has loaded. No call waits for the model."""

    def __init__(self, config: GatewaySettings) -> None:
        self.embedder: Embedder | None = None
        self.loader_thread: threading.Thread | None = None
        if config.ranking == "auto" and all(map(find_spec, ("onnxruntime", "tokenizers"))):
            model = config.embedding_model
            self.loader_thread = threading.Thread(target=self._load_embedder, args=(model,), daemon=True)
            self.loader_thread.start()

    def score_chunks(self, chunks: Sequence[str], query: str) -> list[float]:
        """Return a score from 0 to 1 for each of `chunks`. All are 0 if nothing matches `query`."""
        scores = _normalize_scores(text_scan.score_chunks(list(map(_stem_text, chunks)), _stem_text(query)))
        if not (query and chunks and self.embedder):
            return scores
        indexes = sorted(range(len(chunks)), key=lambda index: -scores[index])[:_MAX_EMBEDDED_CHUNKS]
        similarities = self.embedder.compute_similarities([chunks[index] for index in indexes], query)
        median = sorted(similarities)[(len(similarities) - 1) // 2]
        semantic_scores = _normalize_scores([max(0, similarity - median) for similarity in similarities])
        combined_scores = [(1 - _SEMANTIC_WEIGHT) * score for score in scores]
        for index, semantic_score in zip(indexes, semantic_scores, strict=True):
            combined_scores[index] += _SEMANTIC_WEIGHT * semantic_score
        return combined_scores

    def _load_embedder(self, model: str) -> None:
        try:
            from squeezr_addons.compression.lossy.embeddings import Embedder

            self.embedder = Embedder(model)
        except Exception as error:  # the three libraries involved have no common exception type
            logger.warning("cannot load the model %s, so ranking is lexical: %s", model, error)


def _normalize_scores(scores: list[float]) -> list[float]:
    max_score = max(scores, default=0) or 1
    return [score / max_score for score in scores]


class SelectionPlan(NamedTuple):
    order: Sequence[int]
    """Chunk indexes, best first."""
    budget: int
    required: Collection[int] = ()
    warning: str = ""
    """Text to append to the first marker."""


@dataclass(frozen=True, slots=True)
class SelectionQuery:
    query: str
    ranker: Ranker
    budget: int
    page_tokens: int
    """The maximum number of tokens in a result."""

    def plan_selection(
        self, chunks: Sequence[str], search_texts: Sequence[str], required: Collection[int], neighbour_weight: float = 0
    ) -> SelectionPlan:
        """Return the order and the token budget for selecting `chunks`, each ranked by its entry in `search_texts`."""
        scores = self.ranker.score_chunks(search_texts, self.query)
        order = _sort_by_score(scores, neighbour_weight)
        required = _limit_required_chunks(chunks, required, self.budget)
        if _has_strong_match(search_texts, self.query):
            return SelectionPlan(order, self.budget, required)
        # The result uses other words than the query, so any chunk may be relevant unless it repeats a better one.
        matches = [index for index in order if scores[index]]
        candidates = _select_chunks(chunks, SelectionPlan(matches, int(self.budget * _WEAK_MATCH_BUDGET_RATIO)))
        candidates |= _find_novel_chunks(search_texts, order)
        required_tokens = sum(_compute_chunk_cost(chunks, index, ()) for index in required)
        extended_budget = self.page_tokens * _PAGE_FILL_RATIO - required_tokens
        if self.ranker.embedder:
            extended_budget = min(extended_budget, self.budget * _SEMANTIC_BUDGET_FACTOR)
        order = [index for index in order if index in candidates]
        return SelectionPlan(order, max(self.budget, int(extended_budget)), required, _WEAK_MATCH_WARNING)


def _sort_by_score(scores: Sequence[float], neighbour_weight: float) -> list[int]:
    """Return the indexes, best first, with ties in order. A chunk gains from its neighbours, as it may complete one."""
    smoothed_scores = [
        max(score, neighbour_weight * max(scores[max(0, index - 1) : index + 2])) for index, score in enumerate(scores)
    ]
    return sorted(range(len(scores)), key=lambda index: -smoothed_scores[index])


def _has_strong_match(chunks: Sequence[str], query: str) -> bool:
    """Return True if some chunk contains most of the terms of `query`."""
    terms = set(_stem_text(query).split())
    min_matches = _STRONG_MATCH_RATIO * len(terms)
    return any(len(terms.intersection(_stem_text(chunk).split())) >= min_matches for chunk in chunks)


def _find_novel_chunks(chunks: Sequence[str], order: Iterable[int]) -> set[int]:
    """Return the chunks with a word that none before them in `order` has. Numbers and ids do not count as words."""
    novel_indexes: set[int] = set()
    seen_words: set[str] = set()
    for index in order:
        words = set(filter(str.isalpha, text_scan.extract_terms(_IDENTIFIER.sub(" ", chunks[index]))))
        if not words <= seen_words:
            novel_indexes.add(index)
            seen_words |= words
    return novel_indexes


def _limit_required_chunks(chunks: Sequence[str], required: Iterable[int], budget: int) -> set[int]:
    """Return the first of `required`, up to twice `budget`. More would push relevant chunks off the first page."""
    indexes = sorted(required)
    totals = accumulate(_compute_chunk_cost(chunks, index, ()) for index in indexes)
    return {index for index, total in zip(indexes, totals, strict=True) if total <= 2 * budget}


def _select_chunks(chunks: Sequence[str], plan: SelectionPlan) -> set[int]:
    """Return the required chunks and the best that fit. The best always get at least half of the budget."""
    kept_indexes = set(plan.required)
    required_tokens = sum(_compute_chunk_cost(chunks, index, kept_indexes) for index in kept_indexes)
    remaining_tokens = max(plan.budget // 2, plan.budget - MARKER_TOKENS - required_tokens)
    for index in plan.order:
        if index not in kept_indexes:
            remaining_tokens -= _compute_chunk_cost(chunks, index, kept_indexes)
            if remaining_tokens < 0:
                break
            kept_indexes.add(index)
    return kept_indexes


def _compute_chunk_cost(chunks: Sequence[str], index: int, kept_indexes: Collection[int]) -> int:
    """Return the tokens that keeping a chunk adds. With no kept neighbour it adds a marker; with two it removes one."""
    kept_neighbour_count = (index - 1 in kept_indexes) + (index + 1 in kept_indexes)
    return text_scan.count_tokens(chunks[index]) + MARKER_TOKENS * (1 - kept_neighbour_count)


def add_plan_warning(rewrite: str, plan: SelectionPlan, original_id: str) -> str:
    marker_suffix = f"; id {original_id}]"
    return rewrite.replace(marker_suffix, plan.warning + marker_suffix, 1)


def select_text(text: str, query: SelectionQuery, context: RuleContext, *, is_prose: bool) -> str:
    """Return the chunks of `text` relevant to `query`. Unless `is_prose`, also failures, totals, traces and secrets."""
    chunks, heading_indexes = _split_into_record_chunks(text, is_prose=is_prose)
    required = {0, *(index for index, chunk in enumerate(chunks) if chunk.startswith(MARKER_PREFIX))}
    if not is_prose:
        required |= _find_protected_chunks(text, chunks, context)
    plan = query.plan_selection(chunks, _prefix_headings(chunks), required, _NEIGHBOUR_WEIGHT)
    kept_indexes = _select_chunks(chunks, plan)
    kept_indexes |= {heading_indexes[index] for index in kept_indexes}
    return add_plan_warning(render_chunks(chunks, kept_indexes, context.original_id), plan, context.original_id)


def _split_into_record_chunks(text: str, *, is_prose: bool) -> tuple[list[str], list[int]]:
    """Return the chunks of `text`, and the index of each one's heading chunk. A short record is one chunk."""
    lines = text.split("\n")
    records = split_records(lines)
    sections = [text]
    if not is_prose and len(records) < len(lines) - 1:
        sections = ["\n".join(lines[record.start : record.stop]) + "\n" for record in records]
        sections[-1] = sections[-1].removesuffix("\n")
    chunks: list[str] = []
    heading_indexes: list[int] = []
    for section in filter(None, sections):
        heading_index = len(chunks)
        for chunk in [section] if len(section) <= _MAX_RECORD_LENGTH else split_into_chunks(section):
            if _MARKDOWN_HEADING.search(chunk):
                heading_index = len(chunks)
            chunks.append(chunk)
            heading_indexes.append(heading_index)
    return chunks, heading_indexes


def render_first_page(text: str, budget: int, original_id: str) -> str:
    """Return the verbatim start of `text` and a marker for the rest, within `budget` tokens."""
    # No token is longer than 16 characters, except for runs of whitespace.
    chunks = split_into_chunks(text[: budget * 16])
    totals = accumulate(map(text_scan.count_tokens, chunks))
    chunk_count = sum(total <= budget - 2 * MARKER_TOKENS for total in totals)
    page = "".join(chunks[: max(1, min(chunk_count, len(chunks) - 1))])
    return render_chunks([page, text[len(page) :]], {0}, original_id)


def split_into_chunks(text: str) -> list[str]:
    """Return the lines of `text`, with short ones joined and long ones split. They concatenate to `text`."""
    chunks = [""]
    *lines, last_line = text.split("\n")
    for line in [*(f"{line}\n" for line in lines), last_line]:
        if len(line) < MAX_CHUNK_LENGTH and (len(chunks[-1]) < _MIN_CHUNK_LENGTH or not line.strip()):
            chunks[-1] += line
        else:
            chunks += text_scan.split_chunks(line, MAX_CHUNK_LENGTH)
    return [chunk for chunk in chunks if chunk]


def render_chunks(
    chunks: Sequence[str], kept_indexes: Collection[int], original_id: str, *, has_line_numbers: bool = True
) -> str:
    """Return the kept chunks, with a marker on its own line for each omitted range."""
    line_numbers = get_line_numbers("".join(chunks)) if has_line_numbers else ()
    output: list[str] = []
    line_index = 0
    for is_kept, group in groupby(range(len(chunks)), kept_indexes.__contains__):
        text = "".join(chunks[index] for index in group)
        if is_kept or len(text) < _MIN_CHUNK_LENGTH:
            output.append(text)
        else:
            is_at_line_start = not output or output[-1].endswith("\n")
            omitted_numbers = line_numbers[line_index : line_index + _count_lines(text)]
            extent = _describe_extent(text, omitted_numbers, is_at_line_start=is_at_line_start)
            if not is_at_line_start:
                output.append("\n")
            output.append(format_marker(f"{extent} omitted", original_id) + "\n")
        line_index += text.count("\n")
    return "".join(output)


def _count_lines(text: str) -> int:
    return text.count("\n", 0, -1) + 1


def _describe_extent(text: str, line_numbers: Sequence[int], *, is_at_line_start: bool) -> str:
    size = f"{len(text)} characters"
    if not line_numbers:
        return size
    first = min(line_numbers)
    last = max(line_numbers)
    if first == last:
        return f"{size} of line {first}"
    return f"lines {first}-{last}" if is_at_line_start else f"{size} of lines {first}-{last}"


def _prefix_headings(chunks: Sequence[str]) -> list[str]:
    """Return each chunk prefixed with the Markdown heading that it is under."""
    texts = []
    heading = ""
    for chunk in chunks:
        if chunk.startswith("#"):
            heading = chunk.partition("\n")[0]
        texts.append(chunk if chunk.startswith(heading) else f"{heading} {chunk}")
    return texts


def _find_protected_chunks(text: str, chunks: Sequence[str], context: RuleContext) -> set[int]:
    """Return the chunks with a verbatim line, the first occurrence of a failure, or the last totals."""
    excerpt = Excerpt(text, context)
    totals = [index for index, line in enumerate(excerpt.lines) if validation.has_totals(line)]
    protected_lines = {*excerpt.first_failure_indexes, *excerpt.verbatim_indexes, *totals[-1:]}
    protected_chunks = set()
    line_index = 0
    for index, chunk in enumerate(chunks):
        if not protected_lines.isdisjoint(range(line_index, line_index + _count_lines(chunk))):
            protected_chunks.add(index)
        line_index += chunk.count("\n")
    return protected_chunks


@dataclass(slots=True)
class _Node:
    raw: Fragment
    span: range = range(0)
    """The indexes of the chunks inside it. Empty for a record's small fields, which are kept with any of its chunks."""
    children: "dict[str | int, _Node]" = field(default_factory=dict)


class JsonChunks:
    """A JSON document as chunks. A selection keeps its structure and literal values. Raises ValueError if invalid."""

    def __init__(self, raw: Fragment, original_id: str) -> None:
        self.chunks: list[str] = []
        self._original_id = original_id
        self._root = self._split_value(msgspec.json.format(bytes(raw), indent=-1))

    def get_searchable_texts(self) -> list[str]:
        return [_JSON_PUNCTUATION.sub(" ", chunk) for chunk in self.chunks]

    def select_within_budget(self, plan: SelectionPlan) -> set[int]:
        """Return the chunks to keep. A chunk brings its record's other fields, so the rendered size is measured."""
        chunk_budget = plan.budget
        for _ in range(_MAX_SELECTION_ATTEMPTS):
            kept_indexes = _select_chunks(self.chunks, SelectionPlan(plan.order, chunk_budget))
            token_count = text_scan.count_tokens(self.render_with_markers(kept_indexes).decode())
            if token_count <= plan.budget:
                break
            chunk_budget = int(chunk_budget * 0.95 * plan.budget / token_count)
        return kept_indexes | {*plan.order[:1], *plan.required}

    def render_with_markers(self, kept_indexes: Collection[int]) -> bytes:
        return bytes(self._render_node(self._root, kept_indexes, (), None))

    def iter_candidates(self, kept_indexes: Collection[int]) -> Iterator[bytes]:
        """Yield renderings to try against a schema: markers in place, one marker in a new field, then in a string."""
        yield self.render_with_markers(kept_indexes)
        omissions: list[str] = []
        document = self._render_node(self._root, kept_indexes, (), omissions)
        description = "; ".join(omissions)
        if len(description) >= _MAX_NOTE_LENGTH:
            description = f"{len(omissions)} gaps, such as {omissions[0]}"
        marker = format_marker(description, self._original_id)
        if bytes(document).startswith(b"{"):
            yield bytes(rawjson.apply_edits(document, [((NOTE_KEY,), rawjson.encode_json(marker))]))
        # Prefer prose, then the least deeply nested string.
        strings = list(iter_json_strings(rawjson.decode_json(document)))
        strings.sort(key=lambda entry: (" " not in entry[1], len(entry[0])))
        for path, text in strings[:_MAX_NOTE_TARGETS]:
            yield bytes(rawjson.apply_edits(document, [(path, rawjson.encode_json(f"{text} {marker}"))]))

    def _split_value(self, raw: Fragment, label: str = "") -> _Node:
        start = len(self.chunks)
        node = _Node(raw)
        first_byte = bytes(memoryview(raw)[:1]) if len(raw) > _MAX_UNSPLIT_BYTES else b""
        if first_byte == b"[":
            node.children = {index: self._split_value(item) for index, item in enumerate(rawjson.split_array(raw))}
        elif first_byte == b"{":
            self._split_object(node)
        elif first_byte == b'"':
            self.chunks += split_into_chunks(rawjson.decode_json(raw))
        else:
            self.chunks.append(label + bytes(raw).decode())
        node.span = range(start, len(self.chunks))
        return node

    def _split_object(self, node: _Node) -> None:
        members = rawjson.split_object(node.raw)
        is_record = len(members) <= _MAX_RECORD_FIELDS
        small_fields = {key: raw for key, raw in members.items() if is_record and len(raw) <= _MAX_SMALL_FIELD_BYTES}
        if small_fields:
            self.chunks.append(rawjson.join_object(small_fields).decode())
        for key, raw in members.items():
            node.children[key] = _Node(raw) if key in small_fields else self._split_value(raw, label=f"{key}: ")

    def _render_node(
        self, node: _Node, kept_indexes: Collection[int], path: Path, omissions: list[str] | None
    ) -> Fragment:
        """Return the JSON of `node`. Omitted members get markers or, if given, are described in `omissions`."""
        if all(index in kept_indexes for index in node.span):
            return node.raw
        if not node.children:
            return self._render_leaf(node, kept_indexes)
        is_array = 0 in node.children
        is_record = not is_array and len(node.children) <= _MAX_RECORD_FIELDS
        children = list(node.children.items())
        kept_flags = [is_record or any(index in kept_indexes for index in child.span) for _, child in children]
        members: dict[str, Fragment] = {}
        for is_kept, group in groupby(range(len(children)), kept_flags.__getitem__):
            indexes = list(group)
            if is_kept:
                for key, child in children[indexes[0] : indexes[-1] + 1]:
                    members[str(key)] = self._render_node(child, kept_indexes, (*path, key), omissions)
                continue
            noun = "items" if is_array else "fields"
            description = f"{noun} {indexes[0] + 1}-{indexes[-1] + 1} of {len(children)} omitted"
            if omissions is None:
                marker = format_marker(description, self._original_id)
                members[f"{NOTE_KEY}{indexes[0] + 1}"] = rawjson.encode_json(marker)
            else:
                omissions.append(f"{description} from {'.'.join(map(str, path)) or 'the list'}")
        return rawjson.join_array(members.values()) if is_array else rawjson.join_object(members)

    def _render_leaf(self, node: _Node, kept_indexes: Collection[int]) -> Fragment:
        if len(node.span) == 1:
            return node.raw
        chunks = [self.chunks[index] for index in node.span]
        offsets = {index - node.span.start for index in node.span if index in kept_indexes}
        return rawjson.encode_json(render_chunks(chunks, offsets, self._original_id, has_line_numbers=False))


def iter_json_strings(value: Json, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Yield the path and the value of each string in `value`."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in members:
            yield from iter_json_strings(item, (*path, key))
