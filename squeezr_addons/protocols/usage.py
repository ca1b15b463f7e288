"""Parses the token counts that providers report and that clients log.

Each parser returns None if the usage is unknown: a required count is absent or null, or any count is invalid. The
remaining counts would understate the bill. An optional count is 0 if it is absent or null, as the APIs define it.
"""

from collections.abc import Callable
from functools import wraps

from squeezr_addons.protocols.models import SchemaError, Usage, require_type
from squeezr_addons.rawjson import Json

MAX_TOKEN_COUNT = 10**9

type UsageParser = Callable[[Json], Usage | None]


def return_none_if_invalid(parse_fields: Callable[[dict[str, Json]], Usage]) -> UsageParser:
    """Return `parse_fields` as a parser that takes any JSON value, and returns None for an invalid one."""

    @wraps(parse_fields)
    def parse_usage(fields: Json) -> Usage | None:
        try:
            return parse_fields(require_type(fields, dict))
        except (SchemaError, ValueError):
            return None

    return parse_usage


def parse_count(value: Json) -> int:
    """Return `value`, a number or a string of one, as a token count. Raise ValueError if it is not one."""
    number = float(value) if isinstance(value, str) else value
    if type(number) not in (int, float) or not 0 <= number <= MAX_TOKEN_COUNT:
        raise ValueError(f"a token count must be a number from 0 to {MAX_TOKEN_COUNT}, got {value!r}")
    return int(number)


def parse_optional_count(fields: Json, *path: str) -> int:
    """Return the token count at `path` in `fields`, or 0 if it or an object that contains it is absent or null."""
    for key in path:
        fields = None if fields is None else require_type(fields, dict).get(key)
    return 0 if fields is None else parse_count(fields)


def split_prompt_tokens(
    prompt_tokens: int, output_tokens: int, read_tokens: int, write_tokens: int = 0, long_write_tokens: int = 0
) -> Usage:
    """Return the usage in which `prompt_tokens` includes the cache counts, and `write_tokens` the long writes."""
    return Usage(
        uncached=max(0, prompt_tokens - read_tokens - write_tokens),
        cache_read=read_tokens,
        cache_write=max(0, write_tokens - long_write_tokens),
        cache_write_long=long_write_tokens,
        output=output_tokens,
    )


@return_none_if_invalid
def parse_anthropic_usage(fields: dict[str, Json]) -> Usage:
    long_write_tokens = parse_optional_count(fields, "cache_creation", "ephemeral_1h_input_tokens")
    short_write_tokens = parse_optional_count(fields, "cache_creation", "ephemeral_5m_input_tokens")
    write_tokens = parse_optional_count(fields, "cache_creation_input_tokens")
    return Usage(
        uncached=parse_count(fields.get("input_tokens")),
        cache_read=parse_optional_count(fields, "cache_read_input_tokens"),
        cache_write=max(0, write_tokens - long_write_tokens) if write_tokens else short_write_tokens,
        cache_write_long=long_write_tokens,
        output=parse_count(fields.get("output_tokens")),
    )


@return_none_if_invalid
def parse_chat_usage(fields: dict[str, Json]) -> Usage:
    return _parse_openai_usage(fields, "prompt_tokens", "completion_tokens")


@return_none_if_invalid
def parse_responses_usage(fields: dict[str, Json]) -> Usage:
    return _parse_openai_usage(fields, "input_tokens", "output_tokens")


@return_none_if_invalid
def parse_gemini_usage(fields: dict[str, Json]) -> Usage:
    prompt_tokens = parse_count(fields.get("promptTokenCount"))
    prompt_tokens += parse_optional_count(fields, "toolUsePromptTokenCount")
    output_tokens = parse_count(fields.get("candidatesTokenCount", 0))  # Gemini omits a count of 0
    output_tokens += parse_optional_count(fields, "thoughtsTokenCount")
    return split_prompt_tokens(prompt_tokens, output_tokens, parse_optional_count(fields, "cachedContentTokenCount"))


@return_none_if_invalid
def parse_ollama_usage(final_event: dict[str, Json]) -> Usage:
    output_tokens = parse_count(final_event.get("eval_count", 0))  # Ollama omits a count of 0
    return Usage(uncached=parse_count(final_event.get("prompt_eval_count")), output=output_tokens)


def _parse_openai_usage(fields: dict[str, Json], prompt_key: str, output_key: str) -> Usage:
    details = fields.get(f"{prompt_key}_details")
    return split_prompt_tokens(
        parse_count(fields.get(prompt_key)),
        parse_count(fields.get(output_key)),
        read_tokens=parse_optional_count(details, "cached_tokens"),
        write_tokens=parse_optional_count(details, "cache_write_tokens"),
        long_write_tokens=parse_optional_count(details, "cache_write_tokens_details", "ttl_12h_tokens"),
    )
