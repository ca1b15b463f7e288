"""Identifies the API and the provider of a request from its path and the format of its credentials."""

import re
from collections.abc import Mapping

from squeezr_addons.protocols import anthropic, clouds, gemini, openai_chat, openai_responses
from squeezr_addons.protocols.models import Api, SchemaError

APIS = (
    anthropic.API,
    openai_chat.API,
    openai_responses.API,
    gemini.API,
    openai_chat.OLLAMA_CHAT_API,
    openai_chat.OLLAMA_GENERATE_API,
    clouds.BEDROCK_API,
    clouds.VERTEX_API,
)

PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError)
"""The exceptions that parsing raises for JSON that is malformed or does not match the API's schema."""

_JSON_TYPE_ERROR = re.compile(
    r"^'(?:NoneType|bool|int|float)' object is not (?:iterable|subscriptable)|^(?:list|string) indices|^unhashable"
)
_ANTHROPIC_PATHS = ("/v1/messages", "/messages", "/v1/complete", "/api/hello", "/api/claude_code", "/api/oauth")
_OPENAI_PATH_PATTERN = re.compile(r"(?:/v1)?/(?:chat/|responses|completions|embeddings|conversations)")
_GEMINI_PATH_PATTERN = re.compile(r"(?:/upload)?/v1(?:beta|alpha)/|/v1/models/[^/?]+:[a-z]\w+(?:\?|$)")
_OLLAMA_PATH_PATTERN = re.compile(
    r"/api/(?:chat|generate|embed|embeddings|tags|show|ps|version|status|pull|push|create|copy|delete|blobs)\b"
)
_OPENAI_USER_AGENTS = ("OpenAI/", "AsyncOpenAI/", "codex", "Codex")
_KEY_PATTERNS = {
    "anthropic": re.compile(r"sk-ant-"),
    # Many services use a bare `sk-` prefix. Older OpenAI keys contain "OpenAI" in base64.
    "openai": re.compile(r"sk-(?:proj|svcacct|admin|None)-|sk-[\w-]*T3BlbkFJ|ek_"),
    "gemini": re.compile(r"AIza|AQ\.|ya29\.|auth_tokens/"),
}
_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# The prefixes of Anthropic's and Google's OAuth access tokens.
_OAUTH_TOKEN_PREFIXES = ("sk-ant-oat", "ya29.")


def is_malformed_input(error: Exception) -> bool:
    """Return True if parsing raised `error` because of the JSON that it was given, and not because of a bug."""
    if isinstance(error, AttributeError):  # a value of another type where an object or a string is required
        is_json_value = isinstance(error.obj, dict | list | str | int | float | None)
        return is_json_value and error.name is not None and (hasattr(dict, error.name) or hasattr(str, error.name))
    if isinstance(error, KeyError):  # a required field is absent
        return all(isinstance(key, str) for key in error.args)
    if isinstance(error, TypeError):
        return isinstance(error, SchemaError) or bool(_JSON_TYPE_ERROR.search(str(error)))
    return isinstance(error, ValueError)


def find_api(path: str) -> Api | None:
    """Return the API for which `path` is a model call, or None."""
    path = path.partition("?")[0]
    return next((api for api in APIS if api.matches_path(path)), None)


def get_api_keys(headers: Mapping[str, str]) -> list[str]:
    """Return the keys and tokens in `headers`, without their authentication scheme."""
    split_values = (headers.get(name, "").split() for name in _KEY_HEADERS)
    return [words[-1] for words in split_values if words and words[-1].lower() != "bearer"]


def detect_provider(path: str, headers: Mapping[str, str]) -> str | None:
    """Return the name of the request's provider, or None if it is ambiguous: a key must never reach another one."""
    keys = get_api_keys(headers)
    user_agent = headers.get("user-agent", "")
    if _OLLAMA_PATH_PATTERN.match(path) or user_agent.startswith("ollama"):
        return "local"
    if "anthropic-version" in headers or any(key.startswith("sk-ant-") for key in keys):
        return "anthropic"
    if path.startswith("/v1internal"):
        return "code_assist"
    if _GEMINI_PATH_PATTERN.match(path) or "x-goog-api-key" in headers:
        return "gemini"
    if _OPENAI_PATH_PATTERN.match(path) or user_agent.startswith(_OPENAI_USER_AGENTS) or is_chatgpt_login(headers):
        return "openai"
    if path.startswith(_ANTHROPIC_PATHS) or "x-api-key" in headers:
        return "anthropic"
    if path.startswith("/v1/models"):
        return "openai"
    if not keys:
        return "anthropic"
    return None


def is_key_issued_by(provider: str, key: str) -> bool:
    """Return False if `key` is not in `provider`'s format. Many other services implement the same APIs."""
    return provider not in _KEY_PATTERNS or bool(_KEY_PATTERNS[provider].match(key))


def is_chatgpt_login(headers: Mapping[str, str]) -> bool:
    return "chatgpt-account-id" in headers


def is_subscription(headers: Mapping[str, str]) -> bool:
    """Return True if `headers` carry a subscription token rather than an API key."""
    has_oauth_token = any(key.startswith(_OAUTH_TOKEN_PREFIXES) for key in get_api_keys(headers))
    return has_oauth_token or "oauth-" in headers.get("anthropic-beta", "") or is_chatgpt_login(headers)
