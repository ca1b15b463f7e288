"""The state that a gateway keeps between calls: configuration, response cache, circuit breaker and usage records."""

import asyncio
import difflib
import logging
import re
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from squeezr_addons.accounting.models import EXPANDS_TECHNIQUE, Origin
from squeezr_addons.accounting.usage_store import UsageStore
from squeezr_addons.compression.lossy.query_selection import Ranker
from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.config.loader import (
    ConfigError,
    SettingsCache,
    load_settings,
    read_text,
    read_toml,
    validate_values,
)
from squeezr_addons.config.schema import GatewaySettings, Settings
from squeezr_addons.conversation.expand import EXPAND_TOOL
from squeezr_addons.gateway.approval_queue import ApprovalQueue
from squeezr_addons.gateway.jsonrpc import Message
from squeezr_addons.gateway.policy import CallPolicy
from squeezr_addons.gateway.results import ResultCompressor, get_model_visible_text
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import Store

_MAX_CACHE_BYTES = 64 << 20
_FLUSH_DELAY_SECONDS = 0.5
_MIN_ERROR_SIMILARITY = 0.85
_COMPARED_EDGE_CHARACTERS = 4000
_MAX_QUOTED_CHARACTERS = 300

# The `[gateway]` setting for each key of a config.yaml in MCE's layout.
_YAML_KEYS = {
    "proxy.port": "port",
    "upstream_servers": "servers",
    "token_limits.safe_limit": "safe_limit",
    "token_limits.squeeze_trigger": "squeeze_trigger",
    "token_limits.absolute_max": "absolute_max",
    "squeeze.layer1_pruner": "prune",
    "squeeze.layer2_semantic": "select",
    "squeeze.layer3_synthesizer": "summarise",
    "cache.enabled": "cache",
    "cache.tools": "cache_tools",
    "cache.max_entries": "cache_entries",
    "cache.ttl_seconds": "cache_seconds",
    "policy.blocked_commands": "blocked_commands",
    "policy.blocked_network": "blocked_network",
    "policy.hitl_commands": "approval_commands",
    "circuit_breaker.window_size": "breaker_window",
    "circuit_breaker.failure_threshold": "breaker_failures",
    "synthesizer.model": "summary_model",
    "synthesizer.ollama_url": "summary_url",
    "synthesizer.max_summary_tokens": "summary_tokens",
    "embeddings.model_name": "embedding_model",
    "logging.level": "log_level",
    "logging.show_tokens": "log_tokens",
}
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")

logger = logging.getLogger(__name__)


class GatewayServices:
    """The objects that all sessions of one gateway share."""

    def __init__(self, config: GatewaySettings, home: Path) -> None:
        self.config = config
        self.store = Store(home)
        self.settings = SettingsCache(home)
        self.call_policy = CallPolicy(config)
        self.approval_queue = ApprovalQueue(home)
        self.cache = ResponseCache(config)
        self.ranker = Ranker(config)
        self.result_compressor = ResultCompressor(config, self.store, self.settings, self.ranker)
        self.usage_tracker = UsageTracker(config, self.store)
        self.needs_handshake = False
        """True once some server is known not to support the stateless protocol."""


def load_gateway_config(home: Path, config_path: Path | None = None) -> GatewaySettings:
    """Return the gateway's settings from the user's squeezr.toml, overridden by the TOML or YAML file `config_path`."""
    config = load_settings(home).gateway
    if config_path:
        is_yaml = config_path.suffix.lower() in (".yaml", ".yml")
        values = _read_yaml_config(config_path) if is_yaml else read_toml(config_path)
        overrides = validate_values(values, Settings, str(config_path)).get("gateway", {})
        config = msgspec.structs.replace(config, **overrides)
    if not config.safe_limit <= config.squeeze_trigger <= config.absolute_max:
        raise ConfigError(
            "expected safe_limit <= squeeze_trigger <= absolute_max;"
            f" they are {config.safe_limit}, {config.squeeze_trigger} and {config.absolute_max}"
        )
    for name, server_count in Counter(server.name for server in config.servers).items():
        if server_count > 1:
            raise ConfigError(f"{server_count} servers have the name {name!r}")
    return config


def _read_yaml_config(path: Path) -> dict[str, Any]:
    """Return the settings in the YAML file `path`, in the layout of squeezr.toml."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        document = YAML(typ="safe").load(read_text(path))
    except MarkedYAMLError as error:
        # `str(error)` quotes the line, which may contain an API key.
        raise ConfigError(f"{path}: {error.problem} at line {error.problem_mark.line + 1}") from None
    except (YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path}: expected sections such as upstream_servers")

    values = _flatten_sections(document or {})
    host = values.pop("proxy.host", _LOOPBACK_HOSTS[0])
    if host not in _LOOPBACK_HOSTS:
        raise ConfigError(f"{path}: proxy.host is {host!r}, and the gateway listens only on 127.0.0.1")
    unknown_keys = sorted(values.keys() - _YAML_KEYS.keys())
    if unknown_keys:
        if any(key.startswith(f"{unknown_keys[0]}.") for key in _YAML_KEYS):
            raise ConfigError(f"{path}: {unknown_keys[0]} must be a section with indented `key: value` lines")
        closest_key = difflib.get_close_matches(unknown_keys[0], _YAML_KEYS, n=1, cutoff=0)[0]
        raise ConfigError(f"{path}: unknown key {unknown_keys[0]}; did you mean {closest_key}?")
    return {"gateway": {_YAML_KEYS[key]: value for key, value in values.items()}}


def _flatten_sections(document: dict[Any, Any]) -> dict[str, Any]:
    """Return the non-null values of `document` under lowercase keys of the form "section.key"."""
    values: dict[str, Any] = {}
    for section, body in document.items():
        if isinstance(body, dict):
            section_values = {f"{section}.{key}": value for key, value in body.items()}
        else:
            section_values = {str(section): body}
        values |= {key.lower(): value for key, value in section_values.items() if value is not None}
    return values


class _CachedResponse(NamedTuple):
    expiry_time: float
    response: Message


class ResponseCache:
    """Caches a response only if the user or the server allows it, since a file can change without any tool call."""

    def __init__(self, config: GatewaySettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._clock = clock
        # A response takes at least one slot, so both the number of entries and their total size are bounded.
        self._bytes_per_slot = _MAX_CACHE_BYTES // config.cache_entries + 1
        self._responses: LruCache[Hashable, _CachedResponse] = LruCache(config.cache_entries)
        self._generation = 0
        self._active_mutation_count = 0

    def matches_cache_tools(self, *names: str) -> bool:
        """Return True if a pattern of the `cache_tools` setting matches any of `names`."""
        return any(fnmatchcase(name, pattern) for name in names for pattern in self._config.cache_tools)

    def invalidate_all_responses(self) -> None:
        self._generation += 1
        self._responses.clear()

    @contextmanager
    def track_mutation(self) -> Iterator[None]:
        """Invalidate every response that is fetched before or during the block."""
        self.invalidate_all_responses()
        self._active_mutation_count += 1
        try:
            yield
        finally:
            self._active_mutation_count -= 1
            self.invalidate_all_responses()

    async def get_or_fetch_response(
        self, key: Hashable, fetch_response: Callable[[], Awaitable[Message]], *, use_configured_ttl: bool = False
    ) -> Message:
        """Return the cached response for `key`, or call `fetch_response` and cache its result.

        The TTL is the `cache_seconds` setting. Unless `use_configured_ttl`, it is capped by the response's own TTL.
        """
        start_time = self._clock()
        start_generation = self._generation
        cached = self._responses.get(key)
        if cached and start_time < cached.expiry_time:
            return _reduce_ttl(cached.response, cached.expiry_time - start_time)

        response = await fetch_response()
        ttl_seconds = self._config.cache_seconds
        if not use_configured_ttl:
            ttl_seconds = min(ttl_seconds, response.ttl_ms / 1000)
        is_current = start_generation == self._generation and not self._active_mutation_count
        if ttl_seconds > 0 and self._config.cache and is_current and _is_cacheable(response):
            slot_count = len(response.fields["result"]) // self._bytes_per_slot + 1
            self._responses.put(key, _CachedResponse(start_time + ttl_seconds, response), slot_count)
        return response


def _is_cacheable(response: Message) -> bool:
    """Return True if `response` is a final, successful result."""
    result = response.result
    if response.error or result.get("isError") or "task" in result:
        return False
    return result.get("resultType") in (None, "complete")


def _reduce_ttl(response: Message, remaining_seconds: float) -> Message:
    """Return `response` with its TTL capped at `remaining_seconds`, so that a caching client does not restart it."""
    if not response.ttl_ms:
        return response
    ttl_ms = min(response.ttl_ms, int(remaining_seconds * 1000))
    return response.with_edits((("result", "ttlMs"), b"%d" % ttl_ms))


class _Failure(NamedTuple):
    tool_name: str
    call_key: bytes
    error_words: frozenset[str]
    error_text: str


class CircuitBreaker:
    """Stops a loop of calls that keep failing with similar errors. Each session has its own."""

    def __init__(self, config: GatewaySettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._clock = clock
        self._window: deque[_Failure | None] = deque(maxlen=max(config.breaker_window, config.breaker_failures))
        """The outcomes of the latest calls. None is a success or a cleared failure."""
        self._blocked_failures: list[_Failure] = []
        self._blocked_until = 0.0

    def get_rejection_message(self, call_key: bytes) -> str:
        """Return a message for the model if `call_key` is blocked, and otherwise "".

        Only the exact calls that failed are blocked, since other arguments may fix the error.
        """
        if self._blocked_failures and self._clock() >= self._blocked_until:
            self._clear_failures(self._blocked_failures[0].tool_name)
        for failure in self._blocked_failures:
            if failure.call_key == call_key:
                notice = self._format_notice("this call was not sent")
                return f"{notice}\n{failure.error_text[:_MAX_QUOTED_CHARACTERS]}"
        return ""

    def record_failure(self, tool_name: str, call_key: bytes, error_text: str) -> str:
        """Record a failed call. Return a notice for the model if it trips the breaker, and otherwise ""."""
        compared_text = f"{error_text[:_COMPARED_EDGE_CHARACTERS]} {error_text[-_COMPARED_EDGE_CHARACTERS:]}"
        error_words = frozenset(re.findall(r"\w+", compared_text.lower()))
        self._window.append(_Failure(tool_name, call_key, error_words, error_text))
        similar_failures = [
            failure
            for failure in self._window
            if failure and failure.tool_name == tool_name and _has_similar_words(failure.error_words, error_words)
        ]
        if len(similar_failures) < self._config.breaker_failures:
            return ""
        self._blocked_failures = similar_failures
        self._blocked_until = self._clock() + self._config.breaker_seconds
        return self._format_notice("no progress is being made")

    def record_success(self, tool_name: str, *, is_mutating: bool) -> None:
        """Clear the failures of `tool_name`, or of all tools if the call `is_mutating`."""
        self._window.append(None)
        self._clear_failures(None if is_mutating else tool_name)

    def _clear_failures(self, tool_name: str | None) -> None:
        """Clear the failures of `tool_name`, or of all tools if it is None."""

        def should_keep_failure(failure: _Failure) -> bool:
            return tool_name not in (None, failure.tool_name)

        self._blocked_failures = [failure for failure in self._blocked_failures if should_keep_failure(failure)]
        outcomes = [failure if failure and should_keep_failure(failure) else None for failure in self._window]
        self._window = deque(outcomes, self._window.maxlen)

    def _format_notice(self, consequence: str) -> str:
        tool_name = self._blocked_failures[0].tool_name
        return (
            f"{MARKER_PREFIX}loop breaker: {tool_name} failed {len(self._blocked_failures)} times with the same error,"
            f" and {consequence}. The same arguments are held for {self._config.breaker_seconds:g} seconds, or until a"
            " call changes something; other arguments go through]"
        )


def _has_similar_words(left: frozenset[str], right: frozenset[str]) -> bool:
    """Return True if the Jaccard similarity of the two word sets is at least `_MIN_ERROR_SIMILARITY`."""
    return left == right or len(left & right) / len(left | right) >= _MIN_ERROR_SIMILARITY


class _TrackedResponse(NamedTuple):
    client_name: str
    tool_name: str
    response: Message
    saved_tokens: Mapping[str, int]


class UsageTracker:
    """Records token usage by client. Tokens are counted and written in batches in a thread, so calls do not wait."""

    def __init__(self, config: GatewaySettings, store: Store) -> None:
        self._config = config
        self._usage_store = UsageStore(store)
        self._database = store.database
        self._pending_responses: list[_TrackedResponse] = []
        self._timer: asyncio.TimerHandle | None = None

    def track_response(
        self, client_name: str, tool_name: str, response: Message, saved_tokens: Mapping[str, int]
    ) -> None:
        self._pending_responses.append(_TrackedResponse(client_name, tool_name, response, saved_tokens))
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_DELAY_SECONDS, self.flush_pending_writes)

    def flush_pending_writes(self) -> asyncio.Future[None]:
        batch = self._pending_responses
        self._pending_responses = []
        self._timer = None
        return asyncio.get_running_loop().run_in_executor(None, self._write_batch, batch)

    def _write_batch(self, batch: list[_TrackedResponse]) -> None:
        token_counts = [count_tokens(get_model_visible_text(tracked.response)) for tracked in batch]
        try:
            with self._database.begin_transaction():
                for tracked, token_count in zip(batch, token_counts, strict=True):
                    self._write_record(tracked, token_count)
        except StoreError as error:
            # A lost usage record must not fail a call.
            logger.error("%s", error)

    def _write_record(self, tracked: _TrackedResponse, tokens_after: int) -> None:
        client_name, tool_name, _, saved_tokens = tracked
        is_expand = tool_name == EXPAND_TOOL.name
        if is_expand:
            saved_tokens = {EXPANDS_TECHNIQUE: -tokens_after}
        tokens_before = tokens_after + sum(saved_tokens.values())
        self._usage_store.record_result(
            "gateway", Origin(client_name), tool_name, tokens_before, saved_tokens, expands=int(is_expand)
        )
        if self._config.log_tokens:
            logger.info("%r called %r: %d tokens, sent as %d", client_name, tool_name, tokens_before, tokens_after)
