"""The supported model backends: their selection, API keys, and request and response formats."""

import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.config.schema import Settings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols.models import Usage, require_type
from squeezr_addons.protocols.usage import (
    UsageParser,
    parse_anthropic_usage,
    parse_chat_usage,
    parse_gemini_usage,
    parse_ollama_usage,
)
from squeezr_addons.system import write_private_file

DEFAULT = "default"
LOCAL = "local"
ZEST = "zest"
PROVIDERS = {"haiku": "anthropic", "gpt-mini": "openai", "gemini-flash": "gemini"}

_MODEL_LIST_TIMEOUT_SECONDS = 1
_MODEL_LIST_TTL_SECONDS = 60

# The OAuth and session tokens of Claude, ChatGPT and Google subscriptions.
_SUBSCRIPTION_TOKEN_PREFIXES = ("sk-ant-oat", "sk-ant-ort", "sk-ant-sid", "eyJ", "ya29.")
_KEY_PATTERN = re.compile(r"[!-~]{1,1000}")
# Models that reason by default and accept `reasoning_effort: "none"`. Some others, such as gpt-6.1-sol, reject it.
_OPTIONAL_REASONING_MODEL = re.compile(r"gpt-6-luna(?:-\d{4}-\d\d-\d\d)?")


class NoBackendError(SqueezrError):
    """The configured backend is disabled or has no usable API key."""


@dataclass(frozen=True, slots=True)
class NetworkConfig:
    """The network route of the request being compressed. Calls to cloud backends use the same route."""

    upstream_host: str = ""
    proxy_url: str = ""
    proxy_authorization: str = field(default="", repr=False)
    ca_file: Path | None = None


DIRECT_NETWORK = NetworkConfig()


@dataclass(frozen=True, slots=True)
class Backend:
    name: str
    model: str
    url: str
    key: str = field(default="", repr=False)
    network: NetworkConfig = DIRECT_NETWORK

    @property
    def is_local(self) -> bool:
        return self.name == LOCAL


@dataclass(frozen=True, slots=True)
class BackendRequest:
    system: str
    turns: tuple[str, ...]
    """Alternating user and assistant messages, starting with the user's."""
    max_tokens: int
    context_tokens: int
    schema: dict[str, Any] | None = None
    """The JSON schema of the response. Small local models follow a format only if decoding is constrained to it."""

    def build_messages(self) -> list[dict[str, str]]:
        roles = ("user", "assistant")
        return [{"role": roles[index % 2], "content": text} for index, text in enumerate(self.turns)]

    def estimate_max_usage(self) -> Usage:
        """Return the estimated usage if the response has `max_tokens` tokens."""
        input_tokens = sum(map(count_tokens, (self.system, *self.turns)))
        return Usage(input_tokens, output=self.max_tokens)


class BackendResponse(NamedTuple):
    text: str
    is_complete: bool
    """False if the response was truncated or filtered."""


class HttpRequest(NamedTuple):
    path: str
    headers: dict[str, str]
    body: dict[str, Any]


class BackendApi(NamedTuple):
    """The wire format of one backend.

    The parsers may raise on a malformed body. Usage is read separately, since a response without text is still billed.
    """

    build_request: Callable[[Backend, BackendRequest], HttpRequest]
    parse_response: Callable[[Any], BackendResponse]
    parse_usage: UsageParser
    usage_key: str | None
    """The member of the response body that holds the token counts, or None if they are at its top level."""

    def read_usage(self, body: Any) -> Usage | None:
        """Return the usage in the response `body`, or None if it is unknown."""
        return self.parse_usage(body.get(self.usage_key) if self.usage_key else body)


def select_backend(settings: Settings, home: Path | None, network: NetworkConfig = DIRECT_NETWORK) -> Backend:
    """Return the backend that `compression.backend` names, or raise NoBackendError if it cannot be used."""
    name: str = settings.compression.backend
    if name == "auto":
        name = _resolve_auto_backend(settings, home, network)
    if name == DEFAULT:
        name = LOCAL if _has_local_model(settings) else ZEST
    if name == ZEST:
        return Backend(ZEST, "built in", "")
    if name == LOCAL:
        if not settings.local.enabled:
            raise NoBackendError("the backend is local, but local.enabled is false")
        return Backend(LOCAL, settings.local.compression_model, settings.local.upstream_url)
    model = getattr(settings.ai, f"{PROVIDERS[name]}_model")
    key = _read_key(name, home)
    _validate_key(name, key)
    return Backend(name, model, _get_backend_url(name, settings), key, network)


def _has_local_model(settings: Settings) -> bool:
    """Return True if Ollama is enabled, responds in time and lists `local.compression_model`."""
    local = settings.local
    if not local.enabled:
        return False
    period = int(time.monotonic() // _MODEL_LIST_TTL_SECONDS)
    return _normalize_model_name(local.compression_model) in _list_local_models(local.upstream_url, period)


@lru_cache(maxsize=4)
def _list_local_models(url: str, period: int) -> frozenset[str]:
    """Return the models of the Ollama at `url`, or none on any failure. The result is cached for each `period`."""
    import httpx2  # `squeezr top` loads this module, and rarely needs an HTTP client

    future: Future[frozenset[str]] = Future()

    def fetch_models() -> None:
        try:
            response = httpx2.get(f"{url.rstrip('/')}/api/tags", timeout=_MODEL_LIST_TIMEOUT_SECONDS, trust_env=False)
            models = response.raise_for_status().json()["models"]
            future.set_result(frozenset(_normalize_model_name(model["name"]) for model in models))
        except Exception:  # whatever listens at `url`, if anything, is not a working Ollama
            future.set_result(frozenset())

    # Socket timeouts bound neither the DNS lookup nor a slowly streamed response, so the call runs in a thread.
    threading.Thread(target=fetch_models, daemon=True).start()
    try:
        return future.result(2 * _MODEL_LIST_TIMEOUT_SECONDS)
    except TimeoutError:
        return frozenset()


def _normalize_model_name(name: str) -> str:
    """Return `name` in lower case and without Ollama's default tag."""
    return name.lower().removesuffix(":latest")


def _resolve_auto_backend(settings: Settings, home: Path | None, network: NetworkConfig) -> str:
    """Return the name of a cloud backend with a key at the host that receives the text anyway, or else LOCAL."""
    for name in PROVIDERS:
        host = urlsplit(_get_backend_url(name, settings)).hostname
        if host == network.upstream_host and _read_key(name, home):
            return name
    return LOCAL


def _get_backend_url(name: str, settings: Settings) -> str:
    return str(getattr(settings.ai, f"{PROVIDERS[name]}_url"))


def save_key(name: str, home: Path, key: str) -> None:
    """Validate `key` and write it to the key file of backend `name`."""
    path = get_key_path(name, home)
    key = _strip_key(key)
    _validate_key(name, key)
    write_private_file(path, key)


def get_key_path(name: str, home: Path) -> Path:
    if name not in PROVIDERS:
        raise NoBackendError(f"backend {name!r} takes no key; expected one of {', '.join(PROVIDERS)}")
    return home / f"ai-{name}.key"


def _get_key_variable(name: str) -> str:
    return f"SQUEEZR_AI_{PROVIDERS[name].upper()}_KEY"


def _read_key(name: str, home: Path | None) -> str:
    """Return the key of backend `name` from its SQUEEZR_AI_* variable or its key file, or "".

    A client's key is never used, whether from its request or from a variable such as ANTHROPIC_API_KEY.
    """
    key = _strip_key(os.environ.get(_get_key_variable(name), ""))
    if key or home is None:
        return key
    path = get_key_path(name, home)
    if not path.is_file():
        return ""
    return _strip_key(path.read_text(encoding="utf-8", errors="replace"))


def _strip_key(key: str) -> str:
    return key.lstrip("\ufeff").strip()


def _validate_key(name: str, key: str) -> None:
    """Raise NoBackendError unless `key` can be an API key. The message never includes the key."""
    if not key:
        raise NoBackendError(f"{name} has no key; run `squeezr ai key {name}` or set {_get_key_variable(name)}")
    if key.startswith(_SUBSCRIPTION_TOKEN_PREFIXES):
        raise NoBackendError(f"the key for {name} is a subscription token; expected a separately billed API key")
    if not _KEY_PATTERN.fullmatch(key):
        raise NoBackendError(f"the key for {name} must be 1 to 1000 printable ASCII characters without spaces")


def _build_chat_messages(request: BackendRequest) -> list[dict[str, str]]:
    return [{"role": "system", "content": request.system}, *request.build_messages()]


def _build_ollama_request(backend: Backend, request: BackendRequest) -> HttpRequest:
    body: dict[str, Any] = {
        "model": backend.model,
        "messages": _build_chat_messages(request),
        "stream": False,
        "think": False,
        # num_ctx is the same for all calls, since Ollama reloads the model whenever it changes.
        "options": {"temperature": 0, "seed": 0, "num_predict": request.max_tokens, "num_ctx": request.context_tokens},
    }
    if request.schema:
        body["format"] = request.schema
    return HttpRequest("/api/chat", {}, body)


def _parse_ollama_response(body: Any) -> BackendResponse:
    text = require_type(body["message"]["content"], str)
    return BackendResponse(text, body.get("done_reason", "stop") == "stop")


def _build_anthropic_request(backend: Backend, request: BackendRequest) -> HttpRequest:
    body = {
        "model": backend.model,
        "max_tokens": request.max_tokens,
        "system": request.system,
        "messages": request.build_messages(),
    }
    headers = {"x-api-key": backend.key, "anthropic-version": "2023-06-01"}
    return HttpRequest("/v1/messages", headers, body)


def _parse_anthropic_response(body: Any) -> BackendResponse:
    text = "".join(block.get("text", "") for block in body["content"])
    return BackendResponse(text, body["stop_reason"] == "end_turn")


def _build_openai_request(backend: Backend, request: BackendRequest) -> HttpRequest:
    body = {
        "model": backend.model,
        "messages": _build_chat_messages(request),
        "max_completion_tokens": request.max_tokens,
    }
    if _OPTIONAL_REASONING_MODEL.fullmatch(backend.model):
        # Reasoning tokens count against max_completion_tokens, and would leave none for the response.
        body["reasoning_effort"] = "none"
    return HttpRequest("/v1/chat/completions", {"authorization": f"Bearer {backend.key}"}, body)


def _parse_openai_response(body: Any) -> BackendResponse:
    choice = body["choices"][0]
    text = require_type(choice["message"]["content"] or "", str)
    return BackendResponse(text, choice["finish_reason"] == "stop")


def _build_gemini_request(backend: Backend, request: BackendRequest) -> HttpRequest:
    roles = ("user", "model")
    body = {
        "systemInstruction": {"parts": [{"text": request.system}]},
        "contents": [{"role": roles[index % 2], "parts": [{"text": text}]} for index, text in enumerate(request.turns)],
        "generationConfig": {"maxOutputTokens": request.max_tokens},
    }
    return HttpRequest(f"/v1beta/models/{backend.model}:generateContent", {"x-goog-api-key": backend.key}, body)


def _parse_gemini_response(body: Any) -> BackendResponse:
    candidate = body["candidates"][0]
    parts = candidate.get("content", {}).get("parts", ())
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    return BackendResponse(text, candidate["finishReason"] == "STOP")


BACKEND_APIS = {
    LOCAL: BackendApi(_build_ollama_request, _parse_ollama_response, parse_ollama_usage, None),
    "haiku": BackendApi(_build_anthropic_request, _parse_anthropic_response, parse_anthropic_usage, "usage"),
    "gpt-mini": BackendApi(_build_openai_request, _parse_openai_response, parse_chat_usage, "usage"),
    "gemini-flash": BackendApi(_build_gemini_request, _parse_gemini_response, parse_gemini_usage, "usageMetadata"),
}
