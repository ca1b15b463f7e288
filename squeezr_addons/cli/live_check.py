"""`squeezr doctor --live`: sends a synthetic conversation through the engine to a provider, with the user's API key."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from squeezr_addons import __version__, rawjson
from squeezr_addons.addons.context import NoUpstreamError
from squeezr_addons.addons.routing import resolve_destination
from squeezr_addons.addons.upstream_proxy import find_upstream_proxy
from squeezr_addons.ai.client import select_proxy
from squeezr_addons.cli.formatting import format_usd
from squeezr_addons.clients.base import Invocation, resolve_upstreams
from squeezr_addons.clients.registry import create_generic_client
from squeezr_addons.config.loader import load_settings
from squeezr_addons.config.schema import (
    CompactionSettings,
    CompressionSettings,
    PromptCacheSettings,
    Settings,
)
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.expand import EXPAND_TOOL
from squeezr_addons.conversation.models import Policy
from squeezr_addons.errors import SqueezrError
from squeezr_addons.pricing import get_rates
from squeezr_addons.protocols import anthropic, openai_responses
from squeezr_addons.protocols.models import Api, BlockKind, ModelResponse, get_error_message
from squeezr_addons.protocols.registry import PARSE_ERRORS, is_subscription
from squeezr_addons.rawjson import Json
from squeezr_addons.store.store import Store, open_existing_store
from squeezr_addons.store.tables import Route
from squeezr_addons.tls.authority import get_upstream_bundle_path
from squeezr_addons.tls.context import create_client_context

_PROMPTS = (
    "Which of these files has the largest sum of tolerances? Think it over, then answer in one line without tools.",
    "What is 17 times 23? Answer in one line without tools.",
    "And that plus 9? Answer in one line without tools.",
)
_FILE_COUNT = 3
_FILE_LINE_COUNT = 60
# The system prompt alone exceeds the 1,024 tokens below which providers do not cache.
_SYSTEM_LINE_COUNT = 100
_MAX_OUTPUT_TOKENS = 2000
_MIN_BYTES_PER_TOKEN = 2
# The engine compacts sooner in a small context window, which keeps the conversation cheap.
_CONTEXT_WINDOW_TOKENS = 4000
_EXPIRY_SECONDS = 2 * 24 * 3600
_WAIT_MARGIN_SECONDS = 30
_TIMEOUT_SECONDS = 120
_MAX_ERROR_LENGTH = 300
_READ_SCHEMA = {"type": "object", "properties": {"file_path": {"type": "string"}}, "required": ["file_path"]}
_TOOLS = (
    ("Read", "Returns a file's lines.", _READ_SCHEMA),
    (EXPAND_TOOL.name, EXPAND_TOOL.description, EXPAND_TOOL.schema),
)


@dataclass(frozen=True, slots=True)
class _Provider:
    name: str
    key_variable: str
    default_model: str
    """A model that binds its thinking to the preceding history, and has a long TTL."""
    api: Api
    path: str
    build_headers: Callable[[str], dict[str, str]]
    build_body: Callable[[str, list[Json]], Json]
    """Takes the system prompt and the history."""
    encode_read: Callable[[str, Json, str], list[Json]]
    """Takes a call's id, arguments and result."""


@dataclass(frozen=True, slots=True)
class LiveTarget:
    provider: _Provider
    model: str
    url: str
    headers: dict[str, str] = field(repr=False)
    settings: Settings = field(repr=False)
    ca_bundle_path: Path

    def describe_cost(self) -> str:
        """Return a line that names the host, the key's variable and the maximum cost of the check."""
        provider = self.provider
        host = urlsplit(self.url).hostname
        line = f"{len(_PROMPTS)} requests to {self.model} at {host}, with {provider.key_variable}"
        rates = get_rates(self.model, self.settings.prices)
        if rates is None:
            return f"{line}: the price is unknown."
        body = rawjson.encode_json(provider.build_body(_build_system_prompt(), _build_history(provider)))
        prompt_tokens = len(body) / _MIN_BYTES_PER_TOKEN + _MAX_OUTPUT_TOKENS
        cost_usd = len(_PROMPTS) * (rates.write_long * prompt_tokens + rates.output * _MAX_OUTPUT_TOKENS)
        return f"{line}: at most about {format_usd(cost_usd)}."


class _RequestError(Exception):
    pass


def find_live_targets(home: Path, models: Sequence[str]) -> list[LiveTarget]:
    """Return a target for each provider with a key in the environment, at the base URL that its SDK would use.

    Each of `models` replaces its provider's default. Raise SqueezrError if there is no key, or one cannot be used.
    """
    settings = load_settings(home)
    invocation = Invocation(["squeezr"], os.environ, Path.cwd())
    client = create_generic_client("squeezr")
    upstreams = resolve_upstreams(client, invocation, open_existing_store(home).routes, settings.proxy.port)
    targets = []
    for provider in _PROVIDERS:
        key = os.environ.get(provider.key_variable, "").strip()
        if not key:
            continue
        if not (key.isascii() and key.isprintable()):
            raise SqueezrError(f"{provider.key_variable} has characters that no API key has")
        headers = provider.build_headers(key) | {"content-type": "application/json"}
        headers["user-agent"] = f"squeezr/{__version__}"
        if is_subscription(headers):
            raise SqueezrError(f"{provider.key_variable} is a subscription token, and --live needs an API key")
        try:
            destination = resolve_destination(provider.path, headers, Route(upstreams=upstreams), "", settings)
        except NoUpstreamError as error:
            raise SqueezrError(f"{provider.key_variable}: {error}") from None
        url = destination.base_url.rstrip("/") + destination.path
        own_models = (model for model in models if ("claude" in model) == (provider.api is anthropic.API))
        model = next(own_models, provider.default_model)
        targets.append(LiveTarget(provider, model, url, headers, settings, get_upstream_bundle_path(home)))
    if not targets:
        variables = " or ".join(provider.key_variable for provider in _PROVIDERS)
        raise SqueezrError(f"--live needs an API key in {variables}")
    return targets


def run_live_checks(target: LiveTarget, sleep: Callable[[float], None] | None = None) -> dict[str, list[str]]:
    """Send the conversation to `target`, and return the problems by check name.

    With `sleep`, the last request is sent after the default TTL has passed, and must still be read from the cache.
    """
    conversation = _Conversation(target)
    compaction_problems = []
    try:
        conversation.send_prompt(_PROMPTS[0])
        conversation.clock_offset_seconds += _EXPIRY_SECONDS  # the engine compacts after an expiry
        compacted_response = conversation.send_prompt(_PROMPTS[1], should_compact=True)
        if sleep and conversation.default_ttl_seconds:
            sleep(conversation.default_ttl_seconds + _WAIT_MARGIN_SECONDS)
        last_response = conversation.send_prompt(_PROMPTS[2])
        ttl_problems = _check_ttl(conversation, compacted_response, last_response)
    except _RequestError as error:
        compaction_problems = [str(error)]
        ttl_problems = ["The TTL was not checked, because a request failed."]
    name = target.provider.name
    return {f"{name}: compacted history": compaction_problems, f"{name}: cache TTL": ttl_problems}


def _check_ttl(conversation: "_Conversation", first: ModelResponse, second: ModelResponse) -> list[str]:
    remedy = "Run `squeezr config prompt_cache.ttl client`."
    if not conversation.has_long_ttl:
        return ["The TTL was not checked, because this model has no long TTL. Name another with --model."]
    if not first.usage.cache_write_long:
        return [f"The long TTL was requested, and the usage shows no cache write with it. {remedy}"]
    written_tokens = first.usage.cache_read + first.usage.cache_write_long
    read_tokens = second.usage.cache_read
    if read_tokens < 0.9 * written_tokens:  # providers round cached prefixes down
        return [f"{written_tokens:,} tokens were cached with the long TTL, and {read_tokens:,} were read. {remedy}"]
    return []


class _Conversation:
    """A client's history, and an engine with an in-memory store."""

    def __init__(self, target: LiveTarget) -> None:
        self.clock_offset_seconds = 0
        self.default_ttl_seconds = 0
        self.has_long_ttl = False
        self._target = target
        self._system_prompt = _build_system_prompt()
        self._history = _build_history(target.provider)
        self._engine = Engine(Store(None, lambda: time.time() + self.clock_offset_seconds))

    def send_prompt(self, prompt: str, *, should_compact: bool = False) -> ModelResponse:
        """Add `prompt` and the provider's response to the history. Raise _RequestError if the provider refuses."""
        provider = self._target.provider
        self._history.append({"role": "user", "content": prompt})
        fields = provider.build_body(self._system_prompt, self._history) | {"model": self._target.model}
        body = rawjson.encode_json(fields)
        request = provider.api.parse_request(body)
        request.context_window = _CONTEXT_WINDOW_TOKENS
        settings = Settings(
            CompressionSettings(compress_conversation=should_compact, keep_recent=0),
            compaction=CompactionSettings(keep_tokens=0),
            prompt_cache=PromptCacheSettings(ttl="1h"),
            prices=self._target.settings.prices,
        )
        turn = self._engine.prepare_turn(request, Policy(settings))
        if turn is None or (should_compact and not turn.history.new_compaction):
            raise _RequestError("The engine did not compact the conversation. Run `squeezr update --force`.")
        self.has_long_ttl = turn.cache.has_long_ttl
        self.default_ttl_seconds = turn.cache.client_ttl_seconds or 0
        try:
            response = _post_request(self._target, turn.render_body() or body)
        except _RequestError as error:
            if turn.history.compaction is None:
                raise _RequestError(f"The request before the compaction failed: {error}") from None
            raise _RequestError(f"A request with the compacted history failed: {error}") from None
        turn.record_response_blocks(response.blocks)
        turn.record_completion(response)
        self._history += response.items
        return response


def _post_request(target: LiveTarget, body: bytes) -> ModelResponse:
    """Return the response to `body`. Raise _RequestError unless it is an answer that kept all thinking."""
    ca_file = target.ca_bundle_path if target.ca_bundle_path.exists() else None
    proxy = find_upstream_proxy(target.settings.proxy)
    response = target.provider.api.create_response()
    try:
        http_response = httpx2.post(
            target.url,
            content=body,
            headers=target.headers,
            timeout=_TIMEOUT_SECONDS,
            verify=create_client_context(ca_file),
            proxy=select_proxy(target.url, proxy.origin, proxy.authorization) if proxy else None,
            trust_env=False,  # HTTPS_PROXY may point to Squeezr itself
        )
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise _RequestError(f"{type(error).__name__} at {urlsplit(target.url).hostname}") from None
    status = http_response.status_code
    try:
        event = rawjson.decode_json(http_response.content)
        if status >= 300:
            raise _RequestError(f"HTTP {status}, {_mask_key(get_error_message(event), target)}")
        response.read_event(event)
    except PARSE_ERRORS:
        raise _RequestError(f"HTTP {status}, with a body that is not a model response") from None
    if event.get("input_transformations"):
        raise _RequestError("the provider reports `input_transformations`, so it did not accept all thinking")
    if not response.blocks or response.blocks[-1].kind is not BlockKind.ASSISTANT_TEXT:
        raise _RequestError("the response does not end with an answer")
    return response


def _mask_key(message: str, target: LiveTarget) -> str:
    key = os.environ[target.provider.key_variable].strip()
    return message.replace(key, "[key]")[:_MAX_ERROR_LENGTH]


def _build_system_prompt() -> str:
    """Return a system prompt that no earlier check has cached."""
    lines = [f"Sensor {number} is sampled every {number * 3} seconds." for number in range(_SYSTEM_LINE_COUNT)]
    return "\n".join([f"You review sensor code. This is review {secrets.token_hex(8)}.", *lines])


def _build_history(provider: _Provider) -> list[Json]:
    history: list[Json] = [{"role": "user", "content": "Read the sensor files."}]
    for index in range(_FILE_COUNT):
        numbers = range(1, _FILE_LINE_COUNT + 1)
        lines = [f"{n}\tlimit_{index}_{n} = measure(samples[{n}], tolerance={n * (index + 2)})" for n in numbers]
        history += provider.encode_read(f"call_{index}", {"file_path": f"sensor_{index}.py"}, "\n".join(lines))
    return [*history, {"role": "assistant", "content": "I have read them."}]


def _build_anthropic_headers(key: str) -> dict[str, str]:
    return {
        "x-api-key": key,
        "anthropic-version": "2023-06-01",
        "anthropic-beta": "thinking-binding-controls-2026-08-01",
    }


def _build_anthropic_body(system_prompt: str, history: list[Json]) -> Json:
    return {
        "max_tokens": _MAX_OUTPUT_TOKENS,
        "system": system_prompt,
        "tools": [{"name": name, "description": text, "input_schema": schema} for name, text, schema in _TOOLS],
        "tool_choice": {"type": "none"},
        # By default, older accounts are not told about thinking that follows a changed prefix.
        "thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}},
        "cache_control": {"type": "ephemeral"},
        "messages": history,
    }


def _encode_anthropic_read(call_id: str, arguments: Json, result: str) -> list[Json]:
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "Read", "input": arguments}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
    ]


def _build_openai_body(system_prompt: str, history: list[Json]) -> Json:
    return {
        "max_output_tokens": _MAX_OUTPUT_TOKENS,
        "store": False,
        "reasoning": {"effort": "low"},
        "tools": [
            {"type": "function", "name": name, "description": text, "parameters": schema, "strict": False}
            for name, text, schema in _TOOLS
        ],
        "tool_choice": "none",
        "input": [{"role": "developer", "content": system_prompt}, *history],
    }


def _encode_openai_read(call_id: str, arguments: Json, result: str) -> list[Json]:
    encoded_arguments = rawjson.encode_json(arguments).decode()
    return [
        {"type": "function_call", "call_id": call_id, "name": "Read", "arguments": encoded_arguments},
        {"type": "function_call_output", "call_id": call_id, "output": result},
    ]


_PROVIDERS = (
    _Provider(
        name="Anthropic",
        key_variable="ANTHROPIC_API_KEY",
        default_model="claude-sonnet-5-5",
        api=anthropic.API,
        path="/v1/messages",
        build_headers=_build_anthropic_headers,
        build_body=_build_anthropic_body,
        encode_read=_encode_anthropic_read,
    ),
    _Provider(
        name="OpenAI",
        key_variable="OPENAI_API_KEY",
        default_model="gpt-6.2-sol",
        api=openai_responses.API,
        path="/v1/responses",
        build_headers=lambda key: {"authorization": f"Bearer {key}"},
        build_body=_build_openai_body,
        encode_read=_encode_openai_read,
    ),
)
