"""Rewrites the text that the client adds to a request: tool definitions, system blocks and skill texts.

A definition's rewrite is frozen when the definition first appears, but the client may change the list of
definitions. The user's own words never change.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from xxhash import xxh3_128_digest

from squeezr_addons.compression import stubs, text_scan
from squeezr_addons.compression.markers import format_marker, has_markers
from squeezr_addons.compression.secrets import has_credential, mask_credentials
from squeezr_addons.config.schema import CompressionSettings
from squeezr_addons.conversation import expand, tool_results
from squeezr_addons.conversation.models import (
    DefinitionRewrites,
    History,
    Policy,
    Rewrite,
    decode_struct,
    encode_struct,
)
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.protocols.models import Block, BlockKind, Request, compute_identity
from squeezr_addons.store.store import Store

_NO_REWRITES = DefinitionRewrites()
_MAX_CACHED_PLANS = 64
_MCP_PREFIX = re.compile(r"mcp__?")

_DUPLICATE_BLOCKS_TECHNIQUE = "duplicate blocks"
_MIN_DUPLICATE_LENGTH = 200
_QUOTE_LENGTH = 60
_SKILL_TEXT = re.compile(
    r"\s*(?:Base directory for this skill:|<skill\b|<system-reminder>.{0,300}?\b(?:skill|plugin))", re.S
)
_PARAGRAPH_START = re.compile(r"(?<=\n\n)|(?<=\n)(?=- |<skill\b)")
# The parsers give every system-role message this identity, so no rewrite can be tied to such a message's text.
_SYSTEM_MESSAGE_IDENTITY = compute_identity("system")


@dataclass(slots=True)
class DefinitionPlan:
    """The definition rewrites of one request."""

    id: bytes
    """The hash of the encoded `current`."""
    current: DefinitionRewrites
    accepted: DefinitionRewrites
    """The rewrites that the provider has accepted in earlier requests."""
    originals: dict[str, str] = field(default_factory=dict)
    is_after_rejection: bool = False
    """The plan was stored for this request when the provider rejected it."""

    @property
    def has_new_rewrites(self) -> bool:
        """True if the plan changes something that the provider has not accepted yet."""
        if self.current.should_add_expand_tool != self.accepted.should_add_expand_tool:
            return True
        return any(rewrite and key not in self.accepted.rewrites for key, rewrite in self.current.rewrites.items())

    def get_rewrites(self, request: Request) -> list[Rewrite | None]:
        """Return the rewrite of each block of `request.preamble`."""
        return [self.current.rewrites.get(block.identity.hex()) for block in request.preamble]

    def should_add_expand_tool(self, request: Request) -> bool:
        tool_names = [block.name for block in request.preamble if block.kind is BlockKind.TOOL]
        return self.current.should_add_expand_tool and bool(tool_names) and expand.EXPAND_TOOL.name not in tool_names

    def can_expand(self, request: Request) -> bool:
        """Return True if `request` is forwarded with an expand tool, either the client's or an added one."""
        if self.should_add_expand_tool(request):
            return True
        return any(expand.is_expand_tool(block.name) for block in request.preamble)

    def withdraw_new_rewrites(self) -> "DefinitionPlan":
        """Return a plan in which each definition that the provider has not accepted yet stays unchanged."""
        if not self.has_new_rewrites:
            return self
        rewrites = dict.fromkeys(self.current.rewrites) | self.accepted.rewrites
        return _build_plan(DefinitionRewrites(rewrites, self.accepted.should_add_expand_tool), self.accepted)


@dataclass(slots=True)
class NewDefinitions:
    """The preamble blocks of one request that its stored plan does not cover."""

    blocks: list[Block]
    is_first_request: bool
    can_edit: bool
    """False if the blocks must be forwarded unchanged."""
    blocked_tools: set[str] = field(default_factory=set)
    """The names of the tools to remove, as the MCP filter decided."""


class DefinitionPlanner:
    """Creates, stores and caches definition plans."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rewrites_by_id: LruCache[bytes, DefinitionRewrites] = LruCache(_MAX_CACHED_PLANS)
        self._saved_versions: LruCache[bytes, tuple[int, int]] = LruCache(_MAX_CACHED_PLANS)
        """The store's day and generation when each plan was last saved."""
        self._unsaved_plans: dict[bytes, DefinitionPlan] = {}
        """The plans that the store does not have yet, by the key of the pending row."""

    def load_plan(self, request: Request, history: History, policy: Policy) -> tuple[DefinitionPlan, NewDefinitions]:
        """Return the conversation's stored rewrites, and the definitions of `request` that they do not cover."""
        is_first_request = history.last_turn_start == 0
        client_digest = compute_client_digest(request, policy)
        plan, is_last_response_proxied = self._load_accepted_plan(history, client_digest)
        accepted = plan.current
        rejected_plan = self._load_rejected_plan(compute_rejection_key(history, client_digest))
        # Two conversations can have the same first request, so that one is decided again.
        turn = None if is_first_request else self._store.turns.get_turn(history.last_prefix_hash)
        if rejected_plan:
            plan = DefinitionPlan(rejected_plan.id, rejected_plan.current, accepted, is_after_rejection=True)
            is_first_request = False
        elif turn and _is_extension(self._load_rewrites(turn.definitions_id), accepted):
            plan = DefinitionPlan(turn.definitions_id, self._load_rewrites(turn.definitions_id), accepted)
        plan = _restore_referenced_tools(plan, request, history)
        new_blocks = [block for block in request.preamble if block.identity.hex() not in plan.current.rewrites]
        can_edit = (is_first_request or is_last_response_proxied) and policy.can_edit_beyond_results
        return plan, NewDefinitions(new_blocks, is_first_request, can_edit)

    def extend_plan(
        self, plan: DefinitionPlan, new: NewDefinitions, request: Request, policy: Policy
    ) -> DefinitionPlan:
        """Return `plan` extended by a decision for each of the `new` definitions."""
        if not new.blocks:
            return plan
        should_add_expand_tool = plan.current.should_add_expand_tool or (
            new.is_first_request
            and new.can_edit
            and policy.can_handle_unknown_tool
            and request.can_add_tool
            and not plan.can_expand(request)
        )
        rewrites: dict[str, Rewrite | None] = dict.fromkeys(block.identity.hex() for block in new.blocks)
        originals: dict[str, str] = {}
        if new.can_edit:
            can_expand = should_add_expand_tool or plan.can_expand(request)
            rewrites, originals = self._rewrite_blocks(new, request, policy, can_expand=can_expand)
        plan = _build_plan(DefinitionRewrites(plan.current.rewrites | rewrites, should_add_expand_tool), plan.accepted)
        plan.originals = originals
        return plan

    def save_plan(self, plan: DefinitionPlan) -> None:
        """Store `plan` and its originals, unless that was already done today and no rows were removed since."""
        version = (self._store.retention.get_current_day(), self._store.retention.get_generation())
        if self._saved_versions.get(plan.id) != version or self._store.turns.get_definitions(plan.id) is None:
            self._store.originals.put_texts(plan.originals)
            rewrites = filter(None, plan.current.rewrites.values())
            self._store.originals.refresh_retention(
                original_id for rewrite in rewrites for original_id in rewrite.original_ids
            )
            self._store.turns.put_definitions(plan.id, encode_struct(plan.current))
            self._saved_versions.put(plan.id, version)
        self._rewrites_by_id.put(plan.id, plan.current)

    def hold_unsaved_plan(self, key: bytes, plan: DefinitionPlan) -> None:
        """Make `plan` available under `key`, a response key or a rejection key, until its row has been written."""
        self._unsaved_plans[key] = plan

    def release_unsaved_plan(self, key: bytes) -> None:
        self._unsaved_plans.pop(key, None)

    def _load_accepted_plan(self, history: History, client_digest: bytes) -> tuple[DefinitionPlan, bool]:
        """Return the plan of the last proxied response's request, and whether no later response exists."""
        definitions_id = None
        end = history.last_turn_start
        if end:
            # Unlike a log entry, this key is never shared with a conversation that has other tools.
            key = history.signatures_by_response.get(end - 1) or history.blocks[end - 1].identity + client_digest
            unsaved_plan = self._unsaved_plans.get(key + history.previous_request_hash)
            if unsaved_plan:
                return DefinitionPlan(unsaved_plan.id, unsaved_plan.current, unsaved_plan.current), True
            definitions_id = self._store.turns.find_definitions_id(key, history.previous_request_hash)
        is_last_response = True
        if definitions_id is None:
            definitions_id, is_last_response = _find_inherited_definitions(history)
        rewrites = self._load_rewrites(definitions_id)
        return DefinitionPlan(definitions_id, rewrites, rewrites), is_last_response

    def _load_rejected_plan(self, rejection_key: bytes) -> DefinitionPlan | None:
        unsaved_plan = self._unsaved_plans.get(rejection_key)
        if unsaved_plan:
            return unsaved_plan
        turn = self._store.turns.get_turn(rejection_key)
        if turn is None or turn.state != "refused":
            return None
        return DefinitionPlan(turn.definitions_id, self._load_rewrites(turn.definitions_id), _NO_REWRITES)

    def _load_rewrites(self, definitions_id: bytes) -> DefinitionRewrites:
        rewrites = self._rewrites_by_id.get(definitions_id)
        if rewrites is None:
            body = self._store.turns.get_definitions(definitions_id)
            rewrites = decode_struct(body, DefinitionRewrites) if body else _NO_REWRITES
            self._rewrites_by_id.put(definitions_id, rewrites)
        return rewrites

    def _rewrite_blocks(
        self, new: NewDefinitions, request: Request, policy: Policy, *, can_expand: bool
    ) -> tuple[dict[str, Rewrite | None], dict[str, str]]:
        """Return the rewrites of the `new` definitions by identity in hex, and their originals by id."""
        compression = policy.settings.compression
        first_system = next((block.identity for block in request.preamble if block.kind is BlockKind.SYSTEM), b"")
        rewrites: dict[str, Rewrite | None] = {}
        originals: dict[str, str] = {}
        for block in new.blocks:
            rewrite = None
            if block.kind is BlockKind.TOOL and block.name in new.blocked_tools:
                rewrite = _build_removal_rewrite(block)
            elif block.kind is BlockKind.TOOL and block.texts and can_expand:
                rewrite = self._build_description_rewrite(block.texts[0], compression)
            elif (
                block.kind is BlockKind.SYSTEM and block.identity != first_system and compression.compress_system_prompt
            ):
                rewrite = deduplicate_paragraphs(block.texts[0], self._store.originals.compute_id(block.texts[0]))
            rewrites[block.identity.hex()] = rewrite
            if rewrite:
                originals.update(zip(rewrite.original_ids, block.texts, strict=False))
        if can_expand and policy.ai:
            for block in new.blocks:
                rewrite = tool_results.build_system_rewrite(block, request, policy, originals)
                if rewrite:
                    rewrites[block.identity.hex()] = rewrite
        for block in new.blocks:
            rewrite = rewrites[block.identity.hex()]
            if rewrite and not rewrite.is_removed and any(map(has_credential, block.texts)):
                rewrites[block.identity.hex()] = None
                originals = {key: text for key, text in originals.items() if key not in rewrite.original_ids}
        return rewrites, originals

    def _build_description_rewrite(self, text: str, compression: CompressionSettings) -> Rewrite | None:
        if compression.mode == "lossless" or not (compression.tool_desc_compress and compression.tool_desc_expand):
            return None
        original_id = self._store.originals.compute_id(text)
        compressed = stubs.compress_description(text, original_id)
        if compressed is None:
            return None
        return _build_text_rewrite(text, compressed, original_id, "tool descriptions", is_lossy=True)


def compute_client_digest(request: Request, policy: Policy) -> bytes:
    """Return a hash of the session and the tools of `request`, in which requests with the same history may differ."""
    identities = [block.identity for block in request.preamble if block.kind is not BlockKind.SYSTEM]
    return xxh3_128_digest(b"".join([*identities, policy.session_id.encode(errors="replace")]))


def compute_rejection_key(history: History, client_digest: bytes) -> bytes:
    """Return the key of the turn row that holds the plan for the retry of a rejected request."""
    return history.last_prefix_hash + client_digest


def _is_extension(rewrites: DefinitionRewrites, accepted: DefinitionRewrites) -> bool:
    """Return True if `rewrites` only adds to `accepted`. Otherwise it is another conversation's."""
    if rewrites is accepted:
        return True
    if rewrites.should_add_expand_tool != accepted.should_add_expand_tool:
        return False
    return all(
        key in rewrites.rewrites and bool(rewrites.rewrites[key]) == bool(rewrite)
        for key, rewrite in accepted.rewrites.items()
    )


def _build_plan(current: DefinitionRewrites, accepted: DefinitionRewrites) -> DefinitionPlan:
    return DefinitionPlan(xxh3_128_digest(encode_struct(current)), current, accepted)


def _find_inherited_definitions(history: History) -> tuple[bytes, bool]:
    """Return the definitions id of the last proxied response, or b"", and whether no later response exists."""
    is_last_response = True
    for index in reversed(range(history.last_turn_start)):
        entry = history.states[index].entry
        if entry.is_reset:
            break
        if entry.definitions_id is not None:
            return bytes.fromhex(entry.definitions_id), is_last_response
        if not history.blocks[index].is_from_model:
            is_last_response = False
    return b"", False


def _build_text_rewrite(
    text: str, compressed: str, original_id: str, technique: str, *, is_lossy: bool = False
) -> Rewrite | None:
    """Return a rewrite that replaces `text` by `compressed`, or None if that saves no tokens."""
    if compressed == text:
        return None
    tokens_before = text_scan.count_tokens(text)
    saved_count = tokens_before - text_scan.count_tokens(compressed)
    if saved_count <= 0:
        return None
    return Rewrite(
        (compressed,),
        (original_id,),
        is_lossy=is_lossy,
        tokens_before=tokens_before,
        saved_tokens={technique: saved_count},
    )


# The MCP server filter


def find_blocked_tools(request: Request, history: Sequence[Block], compression: CompressionSettings) -> set[str]:
    """Return the names of the tools to remove from `request`: those of blocked MCP servers that nothing uses."""
    if not (compression.mcp_block_servers or compression.mcp_allow_servers) or not request.can_add_tool:
        return set()
    tools = [block for block in request.preamble if block.kind is BlockKind.TOOL]
    called_tools = {block.name for block in history if block.kind is BlockKind.CALL}
    used_servers = {_get_server_name(name, compression) for name in called_tools}
    referenced_tools = find_referenced_tools(request, history)
    prompts = [text for block in history if block.kind is BlockKind.PROMPT for text in block.texts]
    blocked_tools = set()
    for tool in tools:
        server = _get_server_name(tool.name, compression)
        if not server or server in used_servers or not _is_server_blocked(server, compression):
            continue
        if tool.name in referenced_tools or expand.is_expand_tool(tool.name):
            continue
        if tool.cache_ttl_seconds:  # removing the tool would remove its cache marker
            continue
        if not any(tool.name in prompt for prompt in prompts):
            blocked_tools.add(tool.name)
    return blocked_tools if len(blocked_tools) < len(tools) else set()


def find_referenced_tools(request: Request, history: Sequence[Block]) -> set[str]:
    """Return the names of the tools that blocks refer to. The provider rejects a request that lacks one of them."""
    return {name for block in (*request.preamble, *history) for name in block.referenced_tools}


def _get_server_name(tool: str, compression: CompressionSettings) -> str:
    """Return the normalized name of the MCP server of `tool`, or "" if it has none.

    Claude Code names a tool `mcp__server__tool`, Gemini CLI `mcp_server_tool` and OpenCode `server_tool`.
    """
    prefix = _MCP_PREFIX.match(tool)
    name = tool[prefix.end() :] if prefix else tool
    if tool.startswith("mcp__"):
        return _normalize_server_name(name.partition("__")[0])
    normalized_name = _normalize_server_name(name)
    configured_servers = map(_normalize_server_name, (*compression.mcp_block_servers, *compression.mcp_allow_servers))
    matches = (server for server in configured_servers if normalized_name.startswith(f"{server}_"))
    longest_match = max(matches, key=len, default="")
    if longest_match or not prefix:
        return longest_match
    return _normalize_server_name(name.partition("_")[0])


def _is_server_blocked(server: str, compression: CompressionSettings) -> bool:
    if server in map(_normalize_server_name, compression.mcp_block_servers):
        return True
    allowed_servers = set(map(_normalize_server_name, compression.mcp_allow_servers))
    return bool(allowed_servers) and server not in allowed_servers


def _normalize_server_name(name: str) -> str:
    """Return `name` in lower case with "_" for punctuation. Clients replace characters that tool names cannot have."""
    return re.sub(r"\W", "_", name.lower())


def _build_removal_rewrite(tool: Block) -> Rewrite:
    """Return a rewrite that removes `tool`. Its saving counts the name and description, but not the schema."""
    token_count = text_scan.count_tokens(" ".join([tool.name, *tool.texts]))
    texts = tuple(map(mask_credentials, tool.texts))
    return Rewrite(texts, is_removed=True, tokens_before=token_count, saved_tokens={"mcp filter": token_count})


def _restore_referenced_tools(plan: DefinitionPlan, request: Request, history: History) -> DefinitionPlan:
    """Return `plan` without the removal of tools that `request` refers to. A cache miss is better than a rejection."""
    if not any(rewrite and rewrite.is_removed for rewrite in plan.current.rewrites.values()):
        return plan
    referenced_tools = find_referenced_tools(request, history.blocks)
    restored_identities = [
        tool.identity.hex()
        for tool, rewrite in zip(request.preamble, plan.get_rewrites(request), strict=True)
        if rewrite and rewrite.is_removed and tool.name in referenced_tools
    ]
    if not restored_identities:
        return plan
    rewrites = plan.current.rewrites | dict.fromkeys(restored_identities)
    return _build_plan(DefinitionRewrites(rewrites, plan.current.should_add_expand_tool), plan.accepted)


# Deduplication of system blocks and of skill and plugin texts


def deduplicate_paragraphs(text: str, original_id: str) -> Rewrite | None:
    """Return a rewrite of `text` in which markers replace repeated paragraphs and list items, if that saves tokens."""
    if has_markers(text):
        return None
    seen_bodies: set[str] = set()
    paragraphs: list[str] = []
    for paragraph in _PARAGRAPH_START.split(text):
        body = paragraph.strip()
        if len(body) >= _MIN_DUPLICATE_LENGTH and body in seen_bodies:
            paragraphs.append(paragraph.replace(body, _format_duplicate_marker(body, original_id)))
        else:
            paragraphs.append(paragraph)
        seen_bodies.add(body)
    return _build_text_rewrite(text, "".join(paragraphs), original_id, _DUPLICATE_BLOCKS_TECHNIQUE)


def deduplicate_skill_texts(
    history: History, start: int, compute_id: Callable[[str], str], *, can_reference: bool
) -> None:
    """Set the rewrites of the skill texts in `history` from index `start` on, which the provider has not received."""
    for index in range(start, len(history.blocks)):
        block = history.blocks[index]
        if not _is_skill_text(block):
            continue
        text = block.texts[0]
        original_id = compute_id(text)
        if can_reference and _has_earlier_copy(history, index):
            marker = _format_duplicate_marker(text, original_id)
            rewrite = _build_text_rewrite(text, marker, original_id, _DUPLICATE_BLOCKS_TECHNIQUE)
        else:
            rewrite = deduplicate_paragraphs(text, original_id)
        if rewrite and not has_credential(text):
            history.set_rewrite(index, rewrite)
            history.originals[original_id] = text


def _is_skill_text(block: Block) -> bool:
    """Return True if `block` contains only skill or plugin text that the client added."""
    if block.kind is not BlockKind.PROMPT or block.identity == _SYSTEM_MESSAGE_IDENTITY:
        return False
    if len(block.texts[0]) < _MIN_DUPLICATE_LENGTH:
        return False
    text = block.texts[0].strip()
    # The user's words may follow the client's closing tag in the same text.
    if text.partition("</system-reminder>")[2]:
        return False
    if text.startswith("<skill") and not text.endswith("</skill>"):
        return False
    return bool(_SKILL_TEXT.match(text))


def _has_earlier_copy(history: History, index: int) -> bool:
    """Return True if the prompt block at `index` also occurs earlier, after the last context boundary."""
    identity = history.blocks[index].identity
    for block in reversed(history.blocks[:index]):
        if block.is_context_boundary:
            break
        if block.kind is BlockKind.PROMPT and block.identity == identity:
            return True
    return False


def _format_duplicate_marker(text: str, original_id: str) -> str:
    one_line = " ".join(text.strip().removeprefix("<system-reminder>").split())
    head = one_line[: 2 * _QUOTE_LENGTH]
    tail = one_line[-_QUOTE_LENGTH:].removesuffix("</system-reminder>").strip()
    return format_marker(f"{len(text)} characters again, as above: `{head}…{tail}`", original_id)
