"""Groups records into conversations, and labels the blocks of a request for the user."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from squeezr_addons.accounting.models import BlockLabel, Origin, Record, Totals, add_values, compute_totals
from squeezr_addons.accounting.usage_store import build_facets, truncate_name
from squeezr_addons.conversation.models import decode_struct, encode_struct
from squeezr_addons.errors import SqueezrError
from squeezr_addons.pricing import Rates
from squeezr_addons.prompt_cache import get_write_rate
from squeezr_addons.protocols.models import BlockKind
from squeezr_addons.store.store import Store

if TYPE_CHECKING:
    from squeezr_addons.conversation.turn import Turn

_MAX_LABEL_LENGTH = 200
# A credential that starts within a label is detected only if its end is scanned too.
_MAX_SCANNED_LENGTH = 4000
_SUBJECT_ARGUMENTS = ("pattern", "query", "url", "file_path", "filePath", "path", "dir_path", "skill", "description")
_RECENT_CONVERSATION_COUNT = 20


class Conversation(Struct, omit_defaults=True):
    """The totals of one conversation, and the state after its last successful call."""

    id: str
    origin: Origin
    started_at: float
    first_record_id: int
    last_record_id: int = 0
    last_at: float = 0.0
    totals: Totals = field(default_factory=Totals)
    model: str = ""
    prompt_tokens: int = 0
    switch_key: str = ""
    """The key of the compaction switch in hex: `History.get_switch_key`, once there is one."""
    last_prefix_hash: str = ""
    cache_ttl_seconds: int | None = None
    warm_usd: float | None = None
    """The input cost of the next message while the cache lasts."""
    cold_usd: float | None = None
    """The same after the cache has expired, unless a compaction lowers it."""

    def add_record(self, record: Record) -> None:
        self.totals = add_values(self.totals, compute_totals(record))
        self.last_record_id = record.id
        if not record.has_failed:
            self.origin = record.origin
            self.last_at = record.timestamp
            self.model = record.model
            self.prompt_tokens = record.tokens_after
            self.last_prefix_hash = record.position.last_prefix_hash
            self.cache_ttl_seconds = record.position.cache_ttl_seconds


def update_conversation(store: Store, record: Record, switch_key: bytes, rates: Rates | None) -> None:
    """Add the stored `record` to its conversation. `rates` is None if the call has no price."""
    if not record.conversation:
        return
    conversation = _load_or_create_conversation(store, record)
    conversation.add_record(record)
    if not record.has_failed:
        previous_key = bytes.fromhex(conversation.switch_key)
        if previous_key and switch_key != previous_key:
            is_off = store.conversations.is_compaction_off(previous_key)
            if is_off != store.conversations.is_compaction_off(switch_key):
                store.conversations.set_compaction_off(switch_key, is_off=is_off)
        conversation.switch_key = switch_key.hex()
        conversation.warm_usd = None
        conversation.cold_usd = None
        if rates:
            usage = record.usage
            ttl_seconds = conversation.cache_ttl_seconds
            write_rate = get_write_rate(rates, ttl_seconds) if ttl_seconds else rates.input
            read_rate = rates.input if ttl_seconds == 0 else rates.read
            conversation.warm_usd = usage.prompt_tokens * read_rate + usage.output * write_rate
            conversation.cold_usd = (usage.prompt_tokens + usage.output) * write_rate
    _save_conversation(store, conversation)


def index_old_records(store: Store) -> None:
    """Add the records of store format 1 to the search table and to conversations. The records are not changed."""
    with store.database.begin_transaction():
        for record_id, lookup_key, body in store.search.list_unindexed_records():
            record = decode_struct(body, Record)
            record.id = record_id
            record.conversation = (lookup_key or b"").hex()
            store.search.put_facets(record_id, build_facets(record, ()))
            if record.conversation:
                conversation = _load_or_create_conversation(store, record)
                conversation.add_record(record)
                conversation.switch_key = record.conversation
                _save_conversation(store, conversation)


def load_conversation(store: Store, conversation_id: str) -> Conversation | None:
    body = store.conversations.get_conversation(conversation_id)
    return decode_struct(body, Conversation) if body else None


def list_conversations(store: Store, limit: int, before: int | None = None) -> list[Conversation]:
    """Return up to `limit` conversations whose last record id is less than `before`, latest first."""
    return [decode_struct(body, Conversation) for body in store.conversations.list_latest_rows(limit, before)]


def list_subagents(store: Store, conversation: Conversation) -> list[Conversation]:
    """Return the subagents of the same session that started while `conversation` was its newest main one."""
    if conversation.origin.is_subagent:
        return []
    members = _list_session_conversations(store, conversation.origin.session)
    parents = [member for member in members if not member.origin.is_subagent]

    def find_parent_id(subagent: Conversation) -> str:
        # A session also has one-call conversations, such as for its title, which start no subagent.
        earlier = [parent for parent in parents if parent.first_record_id < subagent.first_record_id] or parents
        return max(earlier, key=lambda parent: (parent.totals.requests > 1, parent.first_record_id)).id

    return [member for member in members if member.origin.is_subagent and find_parent_id(member) == conversation.id]


def find_current_conversation(store: Store, session: str = "") -> Conversation | None:
    """Return the latest main conversation of `session`, or of any session if it is empty."""
    candidates = (
        _list_session_conversations(store, session)
        if session
        else list_conversations(store, _RECENT_CONVERSATION_COUNT)
    )
    cached = (member for member in candidates if member.cache_ttl_seconds != 0 and not member.origin.is_subagent)
    return next(cached, None)


def get_cache_seconds_left(store: Store, conversation: Conversation) -> float | None:
    """Return the time until the cache of `conversation` expires, keepalives included, or None without a known TTL."""
    if not conversation.cache_ttl_seconds:
        return None
    idle_time = store.last_request_times.get_idle_time(bytes.fromhex(conversation.last_prefix_hash))
    idle_seconds = idle_time.seconds if idle_time else store.clock() - conversation.last_at
    return max(0.0, conversation.cache_ttl_seconds - max(0.0, idle_seconds))


def is_compaction_enabled(store: Store, conversation: Conversation) -> bool:
    return not store.conversations.is_compaction_off(bytes.fromhex(conversation.switch_key))


def set_compaction_enabled(store: Store, conversation: Conversation, *, is_enabled: bool) -> None:
    """Allow or stop new compactions of `conversation`. Stored ones are still applied."""
    if not conversation.switch_key:
        raise SqueezrError(f"conversation {conversation.id} has had no successful call, so it has no switch yet")
    store.conversations.set_compaction_off(bytes.fromhex(conversation.switch_key), is_off=not is_enabled)


def label_blocks(turn: "Turn", record: Record) -> list[BlockLabel]:
    """Return a label for each new tool result of `turn`, and for the prompt if it starts a conversation."""
    from squeezr_addons.accounting.session_notes import is_user_prompt  # the status line loads this module

    history = turn.history
    labels = []
    if record.is_first_call:
        prompts = [block.texts[0] for block in history.blocks if is_user_prompt(block)]
        labels += [BlockLabel("", _format_label(text)) for text in prompts[:1]]
    for index in range(history.last_turn_start, len(history.blocks)):
        block = history.blocks[index]
        if block.kind is not BlockKind.RESULT:
            continue
        earlier_blocks = (history.blocks[earlier_index] for earlier_index in reversed(range(index)))
        calls = (call for call in earlier_blocks if call.kind is BlockKind.CALL and call.call_id == block.call_id)
        call = next(calls, block)
        label = label_call(call.name, call.arguments)
        label.prefix_hash = history.prefix_hashes[index].hex()
        rewrite = history.rewrites[index]
        if rewrite:
            pairs = enumerate(zip(block.texts, rewrite.texts, strict=False))
            label.unchanged_parts = tuple(part for part, (received, sent) in pairs if received == sent)
        labels.append(label)
    return labels


def label_call(tool: str, arguments: Mapping[str, Any]) -> BlockLabel:
    """Return a label with the command of a call, or else with what it reads, edits or searches."""
    from squeezr_addons.compression.tool_calls import classify_call_or_script

    call = classify_call_or_script(tool, arguments)
    subjects = [arguments[key] for key in _SUBJECT_ARGUMENTS if isinstance(arguments.get(key), str)]
    text = call.command or " ".join(subjects or call.edited_paths)
    if not text and call.script:
        text = " ".join(map(str, arguments.values()))
    return BlockLabel(truncate_name(tool), _format_label(text))


def _format_label(text: str) -> str:
    from squeezr_addons.compression.secrets import mask_credentials

    return " ".join(mask_credentials(text[:_MAX_SCANNED_LENGTH])[:_MAX_LABEL_LENGTH].split())


def _list_session_conversations(store: Store, session: str) -> list[Conversation]:
    return [decode_struct(body, Conversation) for body in store.conversations.list_by_session(session)]


def _load_or_create_conversation(store: Store, record: Record) -> Conversation:
    conversation = load_conversation(store, record.conversation)
    return conversation or Conversation(record.conversation, record.origin, record.timestamp, record.id)


def _save_conversation(store: Store, conversation: Conversation) -> None:
    origin = conversation.origin
    body = encode_struct(conversation)
    store.conversations.put_conversation(
        conversation.id, origin.session, conversation.last_record_id, body, is_subagent=origin.is_subagent
    )
