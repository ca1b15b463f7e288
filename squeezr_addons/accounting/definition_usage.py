"""Finds the MCP servers, tools and skills that requests carry and no model uses, and what they cost."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from squeezr_addons import rawjson
from squeezr_addons.accounting.models import Record
from squeezr_addons.accounting.usage_store import UNKNOWN_NAME, truncate_name
from squeezr_addons.conversation.expand import is_expand_tool
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.pricing import Rates
from squeezr_addons.protocols.models import Block, BlockKind
from squeezr_addons.store.store import Store

WINDOW_DAYS = 30

_SERVER = "MCP server"
_TOOL = "tool"
_SKILL = "skill"
_MIN_CALL_COUNT = 20
_SECONDS_PER_DAY = 86_400
_CHARACTERS_PER_TOKEN = 4
_MCP_TOOL_NAME = re.compile(r"mcp__(.+?)__|mcp_([^_]+)_")
_SKILL_LIST = re.compile(r"(?:skills are available for use[^\n]*|### Available skills)\n+((?:[^\n<#][^\n]*\n?)+)")
_SKILL_LIST_ITEM = re.compile(r"^- (\S+?)(?:: .*|$)(?:\n(?!- ).+)*", re.MULTILINE)
_SKILL_ELEMENT = re.compile(r"<skill>\s*<name>([^<]+)</name>.{0,4000}?</skill>", re.DOTALL)
_SKILL_INVOCATION = re.compile(r"<command-name>/?([^<\s]+)</command-name>|<skill>\s*<name>([^<]+)</name>\s*<path>")
_SKILL_PATH = re.compile(r"/([^/\s]+)/SKILL\.md")
_REMEDIES = {
    _SERVER: 'Add "{name}" to compression.mcp_block_servers, or remove the server from the client.',
    _TOOL: "Disable it in the client's tool settings.",
    _SKILL: "Move its directory out of the client's skills directory, or disable its plugin.",
}
_CLAUDE_CODE_REMEDIES = _REMEDIES | {
    _TOOL: 'Add "{name}" to permissions.deny in settings.json.',
    _SKILL: 'Add "{name}": "off" to skillOverrides in settings.json, or disable its plugin.',
}


class DefinitionSet(NamedTuple):
    digest: str
    body: bytes
    """A JSON object with the estimated tokens of each definition, by a key such as "tool:Read"."""


@dataclass(slots=True)
class UnusedDefinition:
    """The field names are JSON keys."""

    kind: str
    name: str
    client: str
    remedy: str
    tokens: int = 0
    calls: int = 0
    """The number of model calls that carried it."""
    monthly_usd: float | None = None
    """Projected from the days since the first record in the window. None if no call had a price."""


def measure_definitions(turn: Turn) -> DefinitionSet:
    """Return the tools and skills that `turn` sends. The tools of an MCP server count as one definition."""
    lengths: dict[str, int] = {}
    for block, rewrite in zip(turn.request.preamble, turn.definition_plan.get_rewrites(turn.request), strict=True):
        key = _get_tool_key(block.name)
        is_own_tool = is_expand_tool(block.name) or key == _format_key(_SERVER, "squeezr")
        if not block.definition_length or is_own_tool or (rewrite and rewrite.is_removed):
            continue
        saved_length = sum(map(len, block.texts)) - sum(map(len, rewrite.texts)) if rewrite else 0
        lengths[key] = lengths.get(key, 0) + block.definition_length - saved_length
    opening_blocks = takewhile(lambda block: not block.is_from_model, turn.history.blocks)
    for block in (*turn.request.preamble, *opening_blocks):
        if block.kind in (BlockKind.SYSTEM, BlockKind.PROMPT):
            lengths |= {_format_key(_SKILL, item[1]): len(item[0]) for item in _iter_skill_items(block)}
    body = rawjson.encode_json({key: length // _CHARACTERS_PER_TOKEN for key, length in lengths.items()})
    return DefinitionSet(xxh3_64_hexdigest(body), body)


def find_used_keys(turn: Turn, record: Record) -> set[str]:
    """Return the keys of the definitions that the new blocks and the response of `turn` use."""
    history = turn.history
    new_blocks = history.blocks[0 if record.is_first_call else history.last_turn_start :]
    return {key for block in (*new_blocks, *turn.response_blocks) for key in _iter_used_keys(block)}


def record_usage(
    store: Store, record: Record, definitions: DefinitionSet | None, used_keys: set[str], rates: Rates
) -> None:
    """Store that the call of `record` carried `definitions`, and used those of `used_keys`."""
    day = int(record.timestamp // _SECONDS_PER_DAY)
    client = record.origin.client or UNKNOWN_NAME
    store.definition_usage.add_usage(day, client, used_keys)
    if definitions:
        usage = record.usage
        usd_per_token = rates.read if usage.cache_read else rates.compute_uncached_rate(usage)
        store.definition_usage.add_usage(day, client, [definitions.digest], usd_per_token)
        store.definition_usage.put_set(definitions.digest, definitions.body, day - WINDOW_DAYS)


def list_unused_definitions(store: Store) -> list[UnusedDefinition]:
    """Return the definitions that were sent often and never used in the last WINDOW_DAYS days, costliest first."""
    today = int(store.clock() // _SECONDS_PER_DAY)
    rows = store.definition_usage.list_usage(today - WINDOW_DAYS + 1)
    used_keys = {(row.client, row.name) for row in rows if row.body is None}
    day_count = max([1, *(today - row.first_day + 1 for row in rows)])
    unused: dict[tuple[str, str], UnusedDefinition] = {}
    for row in rows:
        for key, tokens in rawjson.decode_json(row.body or b"{}").items():
            if (row.client, key) in used_keys:
                continue
            definition = unused.setdefault((row.client, key), _describe_definition(row.client, key))
            definition.tokens = max(definition.tokens, tokens)
            definition.calls += row.call_count
            if row.usd_per_token:
                monthly_usd = tokens * row.usd_per_token * WINDOW_DAYS / day_count
                definition.monthly_usd = (definition.monthly_usd or 0.0) + monthly_usd
    frequent = [definition for definition in unused.values() if definition.calls >= _MIN_CALL_COUNT]
    return sorted(frequent, key=lambda definition: (-(definition.monthly_usd or 0.0), -definition.tokens))


def _describe_definition(client: str, key: str) -> UnusedDefinition:
    kind, _, name = key.partition(":")
    remedies = _CLAUDE_CODE_REMEDIES if client == "Claude Code" else _REMEDIES
    return UnusedDefinition(kind, name, client, remedies[kind].format(name=name))


def _iter_skill_items(block: Block) -> Iterator[re.Match[str]]:
    """Yield a match for each entry of the skill lists in `block`. Group 1 is the skill's name."""
    for text in block.texts:
        for skill_list in _SKILL_LIST.finditer(text):
            yield from _SKILL_LIST_ITEM.finditer(skill_list[1])
        if "<available_skills>" in text:
            yield from _SKILL_ELEMENT.finditer(text)


def _iter_used_keys(block: Block) -> Iterator[str]:
    if block.kind is BlockKind.PROMPT and not block.is_instruction:
        for invocation in _SKILL_INVOCATION.finditer(block.texts[0]):
            yield _format_key(_SKILL, invocation[1] or invocation[2])
    elif block.kind is BlockKind.CALL:
        yield _get_tool_key(block.name)
        if block.name.lower().endswith(_SKILL):
            yield _format_key(_SKILL, str(block.arguments.get("skill") or block.arguments.get("name")))
        for value in block.arguments.values():
            if isinstance(value, str) and "/SKILL.md" in value:
                yield from (_format_key(_SKILL, name) for name in _SKILL_PATH.findall(value))


def _get_tool_key(tool: str) -> str:
    match = _MCP_TOOL_NAME.match(tool)
    if match:
        return _format_key(_SERVER, match[1] or match[2])
    return _format_key(_TOOL, tool)


def _format_key(kind: str, name: str) -> str:
    return f"{kind}:{truncate_name(name)}"
