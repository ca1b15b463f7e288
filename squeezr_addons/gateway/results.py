"""Compression of tool results.

`ResultCompressor` decides whether a result may be compressed, and stores its originals. `compress_response` keeps the
text and `structuredContent` consistent, since clients differ in which they read. `TieredCompressor` handles one text.
"""

import asyncio
import logging
import os
import pathlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from squeezr_addons import rawjson
from squeezr_addons.accounting.models import Origin
from squeezr_addons.compression import intent, lossless, validation
from squeezr_addons.compression.lossy import documents, html_pages, pipeline
from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.compression.lossy.query_selection import (
    JsonChunks,
    Ranker,
    SelectionPlan,
    SelectionQuery,
    add_plan_warning,
    extract_query,
    has_query_terms,
    iter_json_strings,
    render_first_page,
    select_text,
)
from squeezr_addons.compression.markers import format_marker, has_markers, is_marker
from squeezr_addons.compression.secrets import has_credential
from squeezr_addons.compression.text_scan import Deadline, DeadlineExceededError, count_tokens, extract_terms
from squeezr_addons.compression.tool_calls import CallInfo, classify_call
from squeezr_addons.config.loader import SettingsCache
from squeezr_addons.config.schema import GatewaySettings, Settings
from squeezr_addons.conversation import expand
from squeezr_addons.conversation.heuristics import compute_threshold
from squeezr_addons.gateway.catalog import CatalogEntry
from squeezr_addons.gateway.jsonrpc import Message, as_list, as_object, get_raw_items
from squeezr_addons.rawjson import Fragment, Json, Path
from squeezr_addons.services import resolve_policy
from squeezr_addons.store.store import Store

if TYPE_CHECKING:
    from squeezr_addons.ai.compressor import Compressor

type CompressedResponse = tuple[Message, dict[str, int]]
"""A response, and the tokens saved by each technique."""

MAX_RANKED_CHARACTERS = 2 << 20
"""A longer text is only paginated."""

_SELECTION_BUDGET_RATIO = 0.8
_STRUCTURED_CONTENT_KEY = "structuredContent"

# Claude Code saves a longer result to a file, and shows the model only that file's path and a preview.
_CLAUDE_CODE_CLIENT_NAME = "claude-code"
_CLAUDE_CODE_MAX_INLINE_LENGTH = 50_000
_CLAUDE_CODE_LIMIT_KEY = "anthropic/maxResultSizeChars"

logger = logging.getLogger(__name__)


class ResultCompressor:
    def __init__(self, config: GatewaySettings, store: Store, settings: SettingsCache, ranker: Ranker) -> None:
        self._config = config
        self._store = store
        self._settings = settings
        self._ranker = ranker

    def expand_original(self, arguments: Mapping[str, Json]) -> str:
        """Return the result of calling the expand tool with `arguments`."""
        if self._config.summarise:
            from squeezr_addons.ai.rate_limits import record_ai_expand

            record_ai_expand(self._store, str(arguments.get("id")))
        return expand.build_expand_result(self._store.originals, arguments)

    async def compress_result(
        self, response: Message, entry: CatalogEntry, arguments: Mapping[str, Json], client_name: str
    ) -> CompressedResponse:
        """Return the compressed `response` and its savings. The originals that it refers to are stored first."""
        # A token is at least one byte, so a small result needs no token count.
        if len(response.fields.get("result", b"")) <= self._config.safe_limit:
            return response, {}
        try:
            return await asyncio.to_thread(self._compress_and_store_result, response, entry, arguments, client_name)
        except Exception:
            # A bug in a rule must cost only this result's saving.
            logger.exception("compressing a result of %r failed; it is sent unchanged", entry.name)
            return response, {}

    def _compress_and_store_result(
        self, response: Message, entry: CatalogEntry, arguments: Mapping[str, Json], client_name: str
    ) -> CompressedResponse:
        settings = self._settings.get_settings(pathlib.Path.cwd())
        policy = resolve_policy(settings, self._store.overrides.get_overrides(), os.environ, self._store)
        settings = policy.settings
        call = classify_call(entry.upstream_name, arguments)
        if policy.pause_reason or _is_exempt(entry, call, settings):
            return response, {}
        visible_text = get_model_visible_text(response)
        if _is_replaced_by_preview(visible_text, entry, client_name):
            return response, {}
        if _has_credential(response):  # the original of a rewrite is stored
            return response, {}

        compressor = TieredCompressor(
            self._config,
            settings,
            call,
            self._ranker,
            self._store.originals.compute_id,
            ai_compressor=self._create_ai_compressor(settings, client_name),
        )
        compressed = compress_response(response, entry.definition.get("outputSchema"), compressor)
        if compressed is response:
            return response, {}
        self._store.originals.put_texts(_find_referenced_originals(compressed, compressor.originals))

        # The compressor counts savings per text. The largest is adjusted so that the sum matches what the model reads.
        saved_tokens = dict(compressor.saved_tokens) or {"relevance": 0}
        total_saved = count_tokens(visible_text) - count_tokens(get_model_visible_text(compressed))
        main_technique = max(saved_tokens, key=saved_tokens.__getitem__)
        saved_tokens[main_technique] += total_saved - sum(saved_tokens.values())
        return compressed, saved_tokens

    def _create_ai_compressor(self, settings: Settings, client_name: str) -> "Compressor | None":
        config = self._config
        if not config.summarise:
            return None
        from squeezr_addons.accounting.ai_costs import create_gateway_compressor

        origin = Origin(client_name)
        return create_gateway_compressor(self._store, settings, origin, config.summary_model, config.summary_url)


def _is_exempt(entry: CatalogEntry, call: CallInfo, settings: Settings) -> bool:
    """Return True if the tool is in `skip_tools`, or `call` opts out of compression or expands an original."""
    skipped_names = {name.lower() for name in settings.compression.skip_tools}
    if entry.name.lower() in skipped_names or entry.upstream_name.lower() in skipped_names:
        return True
    return call.has_skip_comment or expand.is_expand_call(call)


def _has_credential(response: Message) -> bool:
    """Return True if a text or the structured content of `response` has a credential."""
    contents = [as_object(content) for content in as_list(response.result.get("content"))]
    texts = [str(as_object(content.get("resource") or content).get("text", "")) for content in contents]
    structured_content = response.result.get("structuredContent")
    texts += [text for _, text in iter_json_strings(structured_content)]
    texts.append(rawjson.encode_json(structured_content).decode())
    return has_credential("\n".join(texts))


def _is_replaced_by_preview(text: str, entry: CatalogEntry, client_name: str) -> bool:
    """Return True if the client would send only a preview of `text`. Any rewrite would then be larger than that."""
    if client_name != _CLAUDE_CODE_CLIENT_NAME:
        return False
    limit = as_object(entry.definition.get("_meta")).get(_CLAUDE_CODE_LIMIT_KEY)
    return len(text) > (limit if isinstance(limit, int) else _CLAUDE_CODE_MAX_INLINE_LENGTH)


def _find_referenced_originals(response: Message, originals: Mapping[str, str]) -> dict[str, str]:
    """Return the `originals` that markers in `response` refer to. An original may itself refer to an earlier one."""
    reachable_texts = [response.encode_line().decode()]
    referenced = {}
    for original_id, original in reversed(list(originals.items())):
        if any(original_id in text for text in reachable_texts):
            referenced[original_id] = original
            reachable_texts.append(original)
    return referenced


class TieredCompressor:
    """Compresses the texts of one call in tiers: pruning, relevance selection, an optional summary, and pagination.

    The caller must store `originals` before it sends any rewrite.
    """

    def __init__(
        self,
        config: GatewaySettings,
        settings: Settings,
        call: CallInfo,
        ranker: Ranker,
        compute_id: Callable[[str], str],
        *,
        ai_compressor: "Compressor | None" = None,
    ) -> None:
        self.originals: dict[str, str] = {}
        self.saved_tokens: Counter[str] = Counter()
        self._config = config
        self._call = call
        self._compute_id = compute_id
        self._settings = settings
        self._allow_lossy = settings.compression.mode != "lossless"
        threshold = compute_threshold(settings, context_usage=0, retry_count=0)
        self._context = pipeline.apply_mode(RuleContext("", threshold), settings)
        self._ai_compressor = ai_compressor
        can_select = self._allow_lossy and config.select and not intent.is_filtered_call(call)
        self._query = extract_query(call.arguments) if can_select else ""
        token_budget = int(config.squeeze_trigger * _SELECTION_BUDGET_RATIO)
        self._selection_query = SelectionQuery(self._query, ranker, token_budget, config.absolute_max)

    def compress_text(self, text: str) -> str:
        """Return `text` after the tiers that its token count calls for. File content is only paginated."""
        token_count = count_tokens(text)
        if token_count <= self._config.safe_limit:
            return text
        if self._requires_exact_text(text):
            return self.paginate_text(text)
        is_large = token_count > self._config.squeeze_trigger and self._is_above_sampling_limit(text)
        rewrite = text
        with suppress(DeadlineExceededError):
            selection = self._select_relevant_text(text) if is_large and has_query_terms(self._query) else ""
            if selection:
                rewrite = selection
            elif self._config.prune:
                rewrite = self._prune_text(text)
        if is_large:
            rewrite = self._summarize_text(rewrite, text)
        return self.paginate_text(rewrite)

    def paginate_text(self, text: str) -> str:
        """Return the first page of `text` if it has more than `absolute_max` tokens and the mode is not lossless."""
        if not self._allow_lossy or count_tokens(text) <= self._config.absolute_max:
            return text
        first_page = render_first_page(text, self._config.absolute_max, self._register_original(text))
        return self._accept_rewrite_if_smaller("paging", text, first_page)

    def iter_structured_candidates(self, raw_json: Fragment) -> Iterator[bytes]:
        """Yield smaller values with the shape of `raw_json`, best first, for the caller to check against a schema."""
        text = bytes(raw_json).decode()
        token_count = count_tokens(text)
        if not self._allow_lossy or token_count <= self._config.squeeze_trigger:
            return
        original_id = self._register_original(text)
        document = JsonChunks(raw_json, original_id)
        if has_query_terms(self._query) and self._is_above_sampling_limit(text) and not self._requires_exact_text(text):
            plan = self._plan_selection(document)
        elif token_count > self._config.absolute_max:
            plan = SelectionPlan(range(len(document.chunks)), self._config.absolute_max)
        else:
            return
        kept_indexes = document.select_within_budget(plan)
        if len(kept_indexes) < len(document.chunks):
            for candidate in document.iter_candidates(kept_indexes):
                yield add_plan_warning(candidate.decode(), plan, original_id).encode()

    def _requires_exact_text(self, text: str) -> bool:
        if len(text) > MAX_RANKED_CHARACTERS or has_markers(text):
            return True
        return intent.mark_if_possible_file(self._call, text, self._settings.formatters.custom).is_exact

    def _is_above_sampling_limit(self, text: str) -> bool:
        """Return True if `text` is long enough to sample. JSON is measured without its white space."""
        return len(lossless.minify_json(text) or text) >= self._context.sampling_limit

    def _prune_text(self, text: str) -> str:
        """Return `text` after the proxy's rules for the mode."""
        candidate = lossless.Candidate(text, self._register_original(text), Deadline())
        query_terms = frozenset(extract_terms(self._query))
        context = replace(self._context, original_id=candidate.original_id, query_terms=query_terms)
        lossless.remove_terminal_noise(candidate, self._call)
        result = pipeline.compress_lossy(candidate.text, self._call, context, self._settings)
        if result:
            candidate.apply_rule("content", lambda _: result.text)
        lossless.apply_grouping_rules(candidate, self._call)
        return self._accept_rewrite_if_smaller("pruning", text, candidate.text)

    def _select_relevant_text(self, text: str) -> str:
        """Return the chunks of `text` that match the query.

        Only markup and binary data are removed first: full pruning samples lists and logs, and could drop a match.
        """
        context = RuleContext(self._register_original(text))
        markdown = None
        readable_text = text
        if self._config.prune:
            if not pipeline.is_private_page(self._call):
                markdown = html_pages.convert_html_to_markdown(text, context)
            readable_text = markdown or documents.strip_blobs(text, context)
        if count_tokens(readable_text) <= self._config.squeeze_trigger:
            return self._accept_rewrite_if_smaller("pruning", text, readable_text)
        try:
            document = JsonChunks(readable_text.lstrip("\ufeff").encode(), context.original_id)
        except (ValueError, RecursionError):
            context = RuleContext(self._register_original(readable_text))
            selection = select_text(readable_text, self._selection_query, context, is_prose=bool(markdown))
        else:
            plan = self._plan_selection(document)
            selected_json = document.render_with_markers(document.select_within_budget(plan))
            selection = add_plan_warning(selected_json.decode(), plan, context.original_id)
        pruned_text = self._accept_rewrite_if_smaller("pruning", text, readable_text)
        return self._accept_rewrite_if_smaller("relevance", pruned_text, selection)

    def _summarize_text(self, rewrite: str, original: str) -> str:
        """Return an AI model's compression of `rewrite`, the earlier tiers' output for `original`, or `rewrite`."""
        if not (self._ai_compressor and self._allow_lossy):
            return rewrite
        passages = "\n".join(line for line in rewrite.split("\n") if not is_marker(line))
        context = RuleContext(self._register_original(passages), query_terms=frozenset(extract_terms(self._query)))
        outcome = self._ai_compressor.compress_text(
            passages, context, subject=self._call.label, summary_tokens=self._config.summary_tokens
        )
        summary = outcome.rewrite
        if not summary:
            return rewrite
        original_id = self._register_original(original)
        if passages != original:
            description = f"what follows covers only passages of a result of {len(original)} characters"
            summary = f"{format_marker(description, original_id)}\n{summary}"
        return self._accept_rewrite_if_smaller(self._ai_compressor.technique, rewrite, summary)

    def _plan_selection(self, document: JsonChunks) -> SelectionPlan:
        """Return a plan for `document` that keeps the first chunk with each distinct failure."""
        first_indexes: dict[str, int] = {}
        for index, chunk in enumerate(document.chunks):
            failure = validation.find_failure(chunk)
            if failure:
                first_indexes.setdefault(failure, index)
        required_indexes = set(first_indexes.values())
        return self._selection_query.plan_selection(document.chunks, document.get_searchable_texts(), required_indexes)

    def _register_original(self, text: str) -> str:
        """Add `text` to `originals`, and return its id."""
        original_id = self._compute_id(text)
        self.originals[original_id] = text
        return original_id

    def _accept_rewrite_if_smaller(self, technique: str, text: str, rewrite: str) -> str:
        """Return `rewrite` and credit the saving to `technique` if it has fewer tokens. Otherwise return `text`."""
        if rewrite == text:
            return text
        saved_count = count_tokens(text) - count_tokens(rewrite)
        if saved_count <= 0:
            return text
        self.saved_tokens[technique] += saved_count
        return rewrite


def compress_response(response: Message, schema: Json, compressor: TieredCompressor) -> Message:
    """Return `response` with its text and `structuredContent` compressed. The latter stays valid for `schema`."""
    texts = list(_get_text_blocks(response).values())
    text = "\n".join(texts)
    raw_value = rawjson.split_object(response.fields["result"]).get(_STRUCTURED_CONTENT_KEY)
    value = response.result.get(_STRUCTURED_CONTENT_KEY)
    if raw_value is None or value is None:
        return _replace_content(response, compressor.compress_text(text), compressor)

    new_value = None
    copy_paths = _find_text_copies(text, value)
    if copy_paths:
        # The value wraps the text, so either both get the rewrite or neither does.
        new_text = compressor.compress_text(text)
        if new_text != text:
            edits = [(path, rawjson.encode_json(new_text)) for path in copy_paths]
            new_value = _find_first_valid([rawjson.apply_edits(raw_value, edits)], schema)
        if not new_value:
            new_text = text
    else:
        new_value = _find_first_valid(compressor.iter_structured_candidates(raw_value), schema)
        if not _is_json_copy(texts, value):
            new_text = compressor.compress_text(text)
        elif new_value:
            new_text = bytes(new_value).decode()
        else:
            new_text = text

    response = _replace_content(response, new_text, compressor)
    if new_value:
        response = response.with_edits((("result", _STRUCTURED_CONTENT_KEY), new_value))
    return response


def get_model_visible_text(response: Message) -> str:
    """Return the text that a model reads: the longer of the text and `structuredContent`, which are equivalent."""
    blocks = map(as_object, as_list(response.result.get("content")))
    text = "\n".join(str(block.get("text") or as_object(block.get("resource")).get("text", "")) for block in blocks)
    value = response.result.get(_STRUCTURED_CONTENT_KEY)
    if value is None or _find_text_copies(text, value):
        return text
    return max(text, rawjson.encode_json(value).decode(), key=len)


def _get_text_blocks(response: Message) -> dict[int, str]:
    """Return the text of each text block that is meant for the model, by block index."""
    return {
        index: block["text"]
        for index, block in enumerate(map(as_object, as_list(response.result.get("content"))))
        if block.get("type") == "text"
        and isinstance(block.get("text"), str)
        and as_object(block.get("annotations")).get("audience") != ["user"]
    }


def _replace_content(response: Message, new_text: str, compressor: TieredCompressor) -> Message:
    """Return `response` with its text blocks replaced by `new_text`, at the index of the first.

    An embedded resource is a file, so it is only paginated.
    """
    texts = _get_text_blocks(response)
    original_blocks = dict(enumerate(get_raw_items(response, "content")))
    blocks = dict(original_blocks)
    if texts and new_text != "\n".join(texts.values()):
        first_index, *other_indexes = texts
        blocks[first_index] = rawjson.apply_edits(blocks[first_index], [(("text",), rawjson.encode_json(new_text))])
        for index in other_indexes:
            del blocks[index]
    for index, block in enumerate(as_list(response.result.get("content"))):
        resource_text = as_object(as_object(block).get("resource")).get("text")
        if not isinstance(resource_text, str):
            continue
        page = compressor.paginate_text(resource_text)
        if page != resource_text:
            blocks[index] = rawjson.apply_edits(blocks[index], [(("resource", "text"), rawjson.encode_json(page))])
    if blocks == original_blocks:
        return response
    return response.with_edits((("result", "content"), rawjson.join_array(blocks.values())))


def _find_text_copies(text: str, value: Json) -> list[Path]:
    """Return the paths of the copies of `text` in `value`, if they make up more than half of `value`."""
    paths = [path for path, string in iter_json_strings(value) if string == text]
    copied_bytes = len(paths) * len(rawjson.encode_json(text))
    return paths if 2 * copied_bytes > len(rawjson.encode_json(value)) else []


def _is_json_copy(texts: list[str], value: Json) -> bool:
    """Return True if `texts` are `value` as JSON. Some SDKs wrap a list in one field, and give each item a block."""
    parsed_texts = [_parse_json_or_text(text) for text in texts]
    unwrapped = value
    if isinstance(value, dict) and len(value) == 1:
        (unwrapped,) = value.values()
    return bool(texts) and (parsed_texts in ([value], [unwrapped], unwrapped) or texts == unwrapped)


def _parse_json_or_text(text: str) -> Json:
    try:
        return rawjson.decode_json(text)
    except (ValueError, RecursionError):
        return text


def _find_first_valid(candidates: Iterable[Fragment], schema: Json) -> Fragment | None:
    if schema is None:
        return next(iter(candidates), None)
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # The registry is empty, so that a `$ref` in a server's schema fetches nothing.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    return next((candidate for candidate in candidates if validator.is_valid(rawjson.decode_json(candidate))), None)
