"""Parses the token counts that clients log in formats of their own, by the rules of `protocols.usage`.

These clients write a number for the cache reads even if the provider reports none, so that count is required.
"""

from squeezr_addons.protocols.models import Usage, require_type
from squeezr_addons.protocols.usage import (
    parse_count,
    parse_optional_count,
    return_none_if_invalid,
    split_prompt_tokens,
)
from squeezr_addons.rawjson import Json


@return_none_if_invalid
def parse_codex_usage(fields: dict[str, Json]) -> Usage:
    return split_prompt_tokens(
        parse_count(fields.get("input_tokens")),
        parse_count(fields.get("output_tokens")),
        read_tokens=parse_count(fields.get("cached_input_tokens")),
        write_tokens=parse_count(fields.get("cache_write_input_tokens", 0)),  # older versions do not log it
    )


@return_none_if_invalid
def parse_gemini_cli_usage(fields: dict[str, Json]) -> Usage:
    return split_prompt_tokens(
        parse_count(fields.get("input")) + parse_optional_count(fields, "tool"),
        parse_count(fields.get("output")) + parse_count(fields.get("thoughts", 0)),
        read_tokens=parse_count(fields.get("cached")),
    )


@return_none_if_invalid
def parse_opencode_usage(fields: dict[str, Json]) -> Usage:
    cache_fields = require_type(fields.get("cache"), dict)
    return Usage(
        uncached=parse_count(fields.get("input")),
        cache_read=parse_count(cache_fields.get("read")),
        cache_write=parse_count(cache_fields.get("write")),
        output=parse_count(fields.get("output")) + parse_count(fields.get("reasoning", 0)),
    )


@return_none_if_invalid
def parse_generic_usage(fields: dict[str, Json]) -> Usage:
    return Usage(uncached=parse_count(fields.get("prompt")), output=parse_count(fields.get("output")))
