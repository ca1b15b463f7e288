"""One access class for each table of the store. The layers above encode and decode the row bodies."""

import hmac
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from itertools import batched, zip_longest
from types import ModuleType
from typing import Any, Literal, NamedTuple

import msgspec

from squeezr_addons import rawjson
from squeezr_addons.config.schema import Mode, Settings
from squeezr_addons.store.database import Database, StoreError, encode_text
from squeezr_addons.store.retention import Retention

ID_DIGITS = 15
_MAX_KEYS_PER_QUERY = 128
_MIN_COMPRESSED_BYTES = 512
_ZSTD_LEVEL = 1
# No UTF-8 text starts with these bytes.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_RESPONSE_KEY = b"\xff" * 16

type TurnState = Literal["sent", "refused", "answered", "signed"]
"""A request's outcome. "signed" is a response with signed thinking, and "answered" one without."""


def compress_value(data: bytes) -> bytes:
    """Return `data`, which is UTF-8, as it is stored: a Zstandard frame unless it is short."""
    if len(data) < _MIN_COMPRESSED_BYTES:
        return data
    return bytes(_import_zstd().compress(data, _ZSTD_LEVEL))


def decompress_value(value: bytes) -> bytes:
    """Return the data of a stored `value`. Raise StoreError if it is corrupt. Format 1 compressed no value."""
    if value[: len(_ZSTD_MAGIC)] != _ZSTD_MAGIC:
        return value
    zstd = _import_zstd()
    try:
        return bytes(zstd.decompress(value))
    except zstd.ZstdError as error:
        raise StoreError(f"a stored value of {len(value)} bytes is corrupt: {error}") from error


def _import_zstd() -> ModuleType:
    """Return the Zstandard module. It is imported on first use, since `status` loads this module."""
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


class _ExpiringTable:
    """A table whose rows record the day of their last use."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._database = database
        self._retention = retention

    def _fetch_by_keys(self, sql: str, keys: Iterable[bytes], *parameters: object) -> list[Any]:
        """Return the rows of `sql`, which ends in the name of a column, that have one of `keys` in that column."""
        rows = []
        for batch in batched(keys, _MAX_KEYS_PER_QUERY):
            placeholders = ",".join("?" * len(batch))
            rows += self._database.fetch_rows(f"{sql} IN ({placeholders})", *parameters, *batch)
        return rows


class Overrides(msgspec.Struct, frozen=True, omit_defaults=True):
    """Settings that a command or the dashboard changes, and that persist across restarts."""

    bypass: bool = False
    native_compact: bool = False
    mode: Mode | None = None
    """Overrides `compression.mode` of the user's config file."""
    ai: bool | None = None
    """Overrides `compression.ai_compression`."""

    def is_ai_enabled(self, settings: Settings) -> bool:
        return settings.compression.ai_compression if self.ai is None else self.ai


class OverrideTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_overrides(self) -> Overrides:
        return msgspec.json.decode(self._database.get_meta("switches") or b"{}", type=Overrides)

    def update_overrides(self, **values: Any) -> Overrides:
        """Set the fields in `values`, and return all overrides."""
        with self._database.begin_transaction():
            overrides = msgspec.convert(msgspec.structs.asdict(self.get_overrides()) | values, Overrides)
            self._database.set_meta("switches", msgspec.json.encode(overrides))
        return overrides


class AiResponseTable(_ExpiringTable):
    """Cached model responses, so that the same text is paid for once. They are retained like conversation text."""

    def get_response(self, key: bytes) -> bytes | None:
        body: bytes | None = self._database.fetch_value("SELECT body FROM answers WHERE key = ?", key)
        return body

    def put_response(self, key: bytes, body: bytes, max_rows: int) -> None:
        """Store `body` under `key`, and delete the oldest rows in excess of `max_rows`."""
        with self._database.begin_transaction():
            self._database.execute_statement(
                "INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", key, self._retention.get_current_day(), body
            )
            self._database.execute_statement(
                "DELETE FROM answers WHERE rowid <= (SELECT max(rowid) FROM answers) - ?", max_rows
            )


class EntryRow(NamedTuple):
    prefix_hash: bytes
    result_key: bytes | None
    is_accepted: bool
    last_used_day: int
    body: bytes


def _decode_entry_row(row: Sequence[Any]) -> EntryRow:
    prefix_hash, result_key, is_accepted, last_used_day, body = row
    return EntryRow(prefix_hash, result_key, is_accepted, last_used_day, decompress_value(body))


class EntryTable(_ExpiringTable):
    """The rows of the rewrite log."""

    def get_row(self, prefix_hash: bytes) -> EntryRow | None:
        return next(iter(self.get_rows([prefix_hash])), None)

    def get_rows(self, prefix_hashes: Iterable[bytes]) -> list[EntryRow]:
        """Return the rows that exist for `prefix_hashes`, in any order."""
        return list(map(_decode_entry_row, self._fetch_by_keys("SELECT * FROM entries WHERE place", prefix_hashes)))

    def find_by_result_key(self, key: bytes) -> list[EntryRow]:
        """Return the latest rows of the tool result with `key`, after any prefix, newest first."""
        rows = self._database.fetch_rows("SELECT * FROM entries WHERE known_as = ? ORDER BY rowid DESC LIMIT 64", key)
        return list(map(_decode_entry_row, rows))

    def add_rows(self, rows: Sequence[EntryRow], *, replace: bool = False) -> bool:
        """Insert `rows`, and return True if all were written. Existing rows are kept unless `replace` is set."""
        sql = f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO entries VALUES (?, ?, ?, ?, ?)"
        compressed_rows = [row._replace(body=compress_value(row.body)) for row in rows]
        return self._database.execute_many(sql, compressed_rows) == len(rows)

    def mark_rows_accepted(self, prefix_hashes: Iterable[bytes]) -> None:
        self._database.execute_many(
            "UPDATE entries SET accepted = 1 WHERE place = ?", [(prefix_hash,) for prefix_hash in prefix_hashes]
        )

    def replace_unaccepted_rows(self, bodies: Iterable[tuple[bytes, bytes]]) -> None:
        """Store `bodies`, pairs of prefix hash and body, except in rows that have been accepted meanwhile."""
        rows = [(prefix_hash, compress_value(body)) for prefix_hash, body in bodies]
        if self._database.execute_many("UPDATE entries SET body = ?2 WHERE place = ?1 AND NOT accepted", rows):
            self._retention.increment_generation()

    def refresh_retention(self, prefix_hashes: Iterable[bytes]) -> None:
        today = self._retention.get_current_day()
        self._database.execute_many(
            "UPDATE entries SET used = ? WHERE place = ?", [(today, prefix_hash) for prefix_hash in prefix_hashes]
        )


class NoteTable(_ExpiringTable):
    """The state of each project's latest conversation. Notes expire and are purged as conversation text."""

    def put_note(self, project: bytes, body: bytes) -> None:
        self._database.execute_statement(
            "INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", project, self._retention.get_current_day(), body
        )

    def get_note(self, project: bytes) -> bytes | None:
        body: bytes | None = self._database.fetch_value("SELECT body FROM notes WHERE project = ?", project)
        return body


class OriginalTable(_ExpiringTable):
    """The original text of each marker, by id."""

    def __init__(self, database: Database, retention: Retention) -> None:
        super().__init__(database, retention)
        self._secret: bytes = database.get_meta("secret")

    def compute_id(self, text: str) -> str:
        """Return an id for `text` that is keyed with the store's secret.

        Digits cost the fewest tokens, and an id of ID_DIGITS digits stays exact when it is parsed as a number.
        """
        min_id = 10 ** (ID_DIGITS - 1)
        digest = hmac.digest(self._secret, encode_text(text), "sha256")
        return str(min_id + int.from_bytes(digest) % (9 * min_id))

    def put_texts(self, texts: Mapping[str, str]) -> None:
        """Store `texts` by id. Raise StoreError if an id already belongs to a different text."""
        for original_id, text in texts.items():
            row = (original_id, self._retention.get_current_day(), compress_value(encode_text(text)))
            if self._database.execute_statement("INSERT OR IGNORE INTO originals VALUES (?, ?, ?)", *row):
                continue
            self.refresh_retention([original_id])
            if self.get_text(original_id) != text:
                raise StoreError(f"two different texts have the id {original_id}")

    def get_text(self, original_id: str) -> str | None:
        data: bytes | None = self._database.fetch_value("SELECT text FROM originals WHERE id = ?", original_id)
        return None if data is None else decompress_value(data).decode("utf-8", "surrogatepass")

    def refresh_retention(self, ids: Iterable[str]) -> None:
        today = self._retention.get_current_day()
        self._database.execute_many(
            "UPDATE originals SET used = ?1 WHERE id = ?2 AND used < ?1", [(today, original_id) for original_id in ids]
        )


class CloudEndpoint(msgspec.Struct, frozen=True):
    """Where a launch's client would have sent its requests for one cloud."""

    base_url: str = ""
    """The client's own base URL, if it had one."""
    location: str = ""
    """The AWS region or the Foundry resource."""


class SignerAddress(msgspec.Struct, frozen=True):
    """The loopback port on which a launch signs AWS requests, and the key that authenticates its connections."""

    port: int
    key: str


class Route(msgspec.Struct, frozen=True):
    """The client, project and upstreams of the requests that arrive at `/r/<id>/`."""

    id: str = ""
    client: str = ""
    project: str | None = None
    upstreams: dict[str, str] = {}
    """The client's original base URL, by provider."""
    variables: dict[str, str] = {}
    """The launch's own SQUEEZR_ variables, such as its mode."""
    has_ended: bool = msgspec.field(default=False, name="ended")
    """True if the client that was launched with this route has exited."""
    clouds: dict[str, CloudEndpoint] = {}
    """By cloud name."""
    signer: SignerAddress | None = None


class RouteTable(_ExpiringTable):
    """The routes that `/r/<id>/` paths refer to."""

    def add_route(self, route: Route, *, is_persistent: bool = False) -> Route:
        """Store and return `route` with a new id. Unless `is_persistent`, it expires like a conversation."""
        route = msgspec.structs.replace(route, id=secrets.token_hex(8))
        last_used_day = None if is_persistent else self._retention.get_current_day()
        self._database.execute_statement(
            "INSERT INTO routes VALUES (?, ?, ?)",
            route.id,
            last_used_day,
            rawjson.encode_json(msgspec.to_builtins(route)),
        )
        return route

    def get_route(self, route_id: str) -> Route | None:
        body = self._database.fetch_value("SELECT body FROM routes WHERE id = ?", route_id)
        return msgspec.convert(rawjson.decode_json(body), Route) if body else None

    def find_equivalent_route(self, route: Route) -> Route | None:
        """Return a stored route that equals `route` apart from `id` and `has_ended`."""
        for (route_id,) in self._database.fetch_rows("SELECT id FROM routes"):
            stored_route = self.get_route(route_id)
            if stored_route and msgspec.structs.replace(stored_route, id="", has_ended=False) == route:
                return stored_route
        return None

    def mark_route_ended(self, route: Route) -> None:
        body = rawjson.encode_json(msgspec.to_builtins(msgspec.structs.replace(route, has_ended=True)))
        self._database.execute_statement("UPDATE routes SET body = ? WHERE id = ?", body, route.id)

    def refresh_retention(self, route_id: str) -> None:
        self._database.execute_statement(
            "UPDATE routes SET used = ?1 WHERE id = ?2 AND used < ?1", self._retention.get_current_day(), route_id
        )


class IdleTime(NamedTuple):
    seconds: float
    """A lower bound on the time since the last request, even if the wall clock was changed."""
    ttl_seconds: int


def get_uptime() -> float:
    """Return the seconds of a monotonic clock that keeps running while the host is suspended."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    if sys.platform == "win32":
        return time.monotonic()
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class LastRequestTable(_ExpiringTable):
    """The time at which each request's cache entry was last used, which determines whether it has expired."""

    def __init__(
        self, database: Database, retention: Retention, clock: Callable[[], float], monotonic_clock: Callable[[], float]
    ) -> None:
        super().__init__(database, retention)
        self._clock = clock
        self._monotonic_clock = monotonic_clock
        self._unsaved_rows: dict[bytes, tuple[float, float, int]] = {}

    def defer_request(self, last_prefix_hash: bytes, ttl_seconds: int) -> Callable[[], None]:
        """Record a request in memory, and return the function that writes its row once the store is writable."""
        row = (self._clock(), self._monotonic_clock(), ttl_seconds)
        self._unsaved_rows[last_prefix_hash] = row
        return lambda: self._write_row(last_prefix_hash, row)

    def _write_row(self, last_prefix_hash: bytes, row: tuple[float, float, int]) -> None:
        sql = "INSERT OR REPLACE INTO touches VALUES (?, ?, ?, ?, ?)"
        self._database.execute_statement(sql, last_prefix_hash, *row, self._retention.get_current_day())
        self._database.call_after_commit(lambda: self._unsaved_rows.pop(last_prefix_hash, None))

    def record_cache_read(self, last_prefix_hash: bytes, response_key: bytes | None = None) -> None:
        """Record that a later request or a keepalive has read the cache entry, which restarts its TTL.

        With `response_key`, the rows of other conversations' responses to the same request stay as they are.
        """
        self._database.execute_statement(
            "UPDATE touches SET at = ?1, steady = ?2 WHERE root BETWEEN ?3 AND ?4 AND (?5 IS NULL OR root IN (?3, ?5))",
            self._clock(),
            self._monotonic_clock(),
            last_prefix_hash,
            last_prefix_hash + _MAX_RESPONSE_KEY,
            None if response_key is None else last_prefix_hash + response_key,
        )

    def get_idle_time(self, last_prefix_hash: bytes, response_key: bytes = b"") -> IdleTime | None:
        """Return the idle time of a request's cache entry, from the row of its response if there is one."""
        row = self._get_row(last_prefix_hash + response_key) or self._get_row(last_prefix_hash)
        if row is None:
            return None
        request_time, request_uptime, ttl_seconds = row
        uptime = self._monotonic_clock()
        # The monotonic clock restarts from zero at a reboot.
        monotonic_seconds = uptime - request_uptime if uptime >= request_uptime else uptime
        return IdleTime(min(self._clock() - request_time, monotonic_seconds), ttl_seconds)

    def _get_row(self, key: bytes) -> tuple[float, float, int] | None:
        rows = self._database.fetch_rows("SELECT at, steady, lifetime FROM touches WHERE root = ?", key)
        return self._unsaved_rows.get(key) or next(iter(rows), None)


class TurnRow(NamedTuple):
    definitions_id: bytes
    state: TurnState


class TurnTable(_ExpiringTable):
    """The forwarded requests, their definition rewrites, and the keys of their responses."""

    def get_turn(self, last_prefix_hash: bytes) -> TurnRow | None:
        rows = self._database.fetch_rows("SELECT choices, state FROM turns WHERE tip = ?", last_prefix_hash)
        return TurnRow(*rows[0]) if rows else None

    def put_turn(self, last_prefix_hash: bytes, definitions_id: bytes, state: TurnState) -> None:
        self._database.execute_statement(
            "INSERT OR REPLACE INTO turns VALUES (?, ?, ?, ?)",
            last_prefix_hash,
            definitions_id,
            state,
            self._retention.get_current_day(),
        )

    def add_response_keys(
        self, last_prefix_hash: bytes, definitions_id: bytes, keys_and_arguments: Iterable[tuple[bytes, bytes | None]]
    ) -> None:
        today = self._retention.get_current_day()
        rows = [
            (response_key, last_prefix_hash, definitions_id, today, arguments)
            for response_key, arguments in keys_and_arguments
        ]
        self._database.execute_many("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?, ?)", rows)

    def find_definitions_id(self, response_key: bytes, last_prefix_hash: bytes | None = None) -> bytes | None:
        """Return the definitions id of the request that the response with `response_key` answered.

        With `last_prefix_hash`, only the request that ends in that hash is considered.
        """
        definitions_id: bytes | None = self._database.fetch_value(
            "SELECT choices FROM replies WHERE mark = ?1 AND (?2 IS NULL OR tip = ?2) ORDER BY rowid DESC LIMIT 1",
            response_key,
            last_prefix_hash,
        )
        return definitions_id

    def find_call_arguments(self, response_key: bytes, last_prefix_hash: bytes) -> bytes | None:
        """Return the arguments stored with `response_key`, preferring the response to `last_prefix_hash`."""
        arguments: bytes | None = self._database.fetch_value(
            "SELECT arguments FROM replies WHERE mark = ? ORDER BY tip = ? DESC, rowid DESC LIMIT 1",
            response_key,
            last_prefix_hash,
        )
        return arguments

    def put_response_data(self, key: bytes, prefix_hash: bytes, data: bytes, response_key: bytes = b"") -> None:
        """Store `data` under `key` for the request that ends in `prefix_hash`.

        With `response_key`, also store it for that response, since several conversations can send the same request.
        """
        for row_key in {prefix_hash, prefix_hash + response_key}:
            self.add_response_keys(row_key, b"", [(key, data)])

    def get_response_data(
        self, key: bytes, prefix_hashes: Iterable[bytes], response_keys: Iterable[bytes] = ()
    ) -> list[bytes | None]:
        """Return the data under `key` for each request, preferring that of the response in `response_keys`."""
        sql = "SELECT tip, arguments FROM replies WHERE mark = ? AND tip"
        pairs = list(zip_longest(prefix_hashes, response_keys, fillvalue=b""))
        row_keys = {prefix_hash + response_key: prefix_hash for prefix_hash, response_key in pairs}
        data = dict(self._fetch_by_keys(sql, row_keys, key))
        fallback_keys = [
            row_keys[row_key] for row_key in row_keys if row_key not in data and row_keys[row_key] != row_key
        ]
        data.update(self._fetch_by_keys(sql, fallback_keys, key))
        return [data.get(prefix_hash + response_key, data.get(prefix_hash)) for prefix_hash, response_key in pairs]

    def list_prefix_hashes(self, key: bytes) -> list[bytes]:
        """Return the prefix hashes that have data under `key`, newest first."""
        rows = self._database.fetch_rows("SELECT tip FROM replies WHERE mark = ? ORDER BY rowid DESC", key)
        return [prefix_hash for (prefix_hash,) in rows]

    def get_definitions(self, definitions_id: bytes) -> bytes | None:
        body: bytes | None = self._database.fetch_value("SELECT body FROM choices WHERE id = ?", definitions_id)
        return body

    def put_definitions(self, definitions_id: bytes, body: bytes) -> None:
        self._database.execute_statement(
            "INSERT OR REPLACE INTO choices VALUES (?, ?, ?)", definitions_id, self._retention.get_current_day(), body
        )

    def refresh_definitions(self, ids: Iterable[bytes]) -> None:
        today = self._retention.get_current_day()
        self._database.execute_many(
            "UPDATE choices SET used = ?1 WHERE id = ?2 AND used < ?1",
            [(today, definitions_id) for definitions_id in ids],
        )
