"""The access classes of the tables that hold usage records and what is derived from them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from squeezr_addons.store.database import Database, encode_text
from squeezr_addons.store.retention import Retention

MAX_RECORDS = 100_000
_SHORT_ROLLUP_DAYS = 400
_LAST_ID_QUERY = (
    "SELECT max(coalesce((SELECT max(id) FROM records), 0),"
    " coalesce((SELECT value FROM meta WHERE name = 'rolled up'), 0))"
)
_STATISTICS_TABLES = (
    "records",
    "rollups",
    "record_facets",
    "record_labels",
    "conversations",
    "definition_sets",
    "definition_usage",
)


class RecordTable:
    """The latest usage records, and the rollups that outlive them."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._database = database
        self._retention = retention

    def add_record(self, body: bytes, conversation: bytes | None = None) -> int:
        """Store a record and return its id. An id is never used twice, even after `delete_statistics`."""
        sql = f"INSERT INTO records VALUES (({_LAST_ID_QUERY}) + 1, ?, ?) RETURNING id"
        return int(self._database.fetch_value(sql, conversation, body))

    def get_record(self, record_id: int) -> bytes | None:
        body: bytes | None = self._database.fetch_value("SELECT body FROM records WHERE id = ?", record_id)
        return body

    def list_latest_rows(self, limit: int, before: int | None = None) -> list[tuple[int, bytes]]:
        """Return the id and body of up to `limit` records with ids less than `before`, newest first."""
        sql = "SELECT id, body FROM records WHERE id < ? ORDER BY id DESC LIMIT ?"
        return self._database.fetch_rows(sql, 1 << 62 if before is None else before, limit)

    def get_last_record(self, conversation: bytes) -> bytes | None:
        sql = "SELECT body FROM records WHERE conversation = ? ORDER BY id DESC LIMIT 1"
        body: bytes | None = self._database.fetch_value(sql, conversation)
        return body

    def list_preceding_records(self, record_id: int) -> list[tuple[int, bytes]]:
        """Return the id and body of the records that precede `record_id` in its conversation, newest first."""
        sql = (
            "SELECT id, body FROM records"
            " WHERE conversation = (SELECT conversation FROM records WHERE id = ?1) AND id < ?1 ORDER BY id DESC"
        )
        return self._database.fetch_rows(sql, record_id)

    def read_snapshot(self, buckets: Iterable[str]) -> tuple[dict[str, bytes], list[bytes]]:
        """Return the rollups of `buckets` and the records that are not rolled up yet, from one consistent read."""
        names = list(buckets)
        rows = self._database.fetch_rows(
            f"SELECT bucket, body FROM rollups WHERE bucket IN ({', '.join('?' * len(names))})"
            " UNION ALL SELECT NULL, body FROM records"
            " WHERE id > coalesce((SELECT value FROM meta WHERE name = 'rolled up'), 0)",
            *names,
        )
        rollups = {name: body for name, body in rows if name}
        records = [body for name, body in rows if not name]
        return rollups, records

    def get_rollup(self, bucket: str) -> bytes | None:
        body: bytes | None = self._database.fetch_value("SELECT body FROM rollups WHERE bucket = ?", bucket)
        return body

    def get_first_bucket(self, kind: str) -> str | None:
        bucket: str | None = self._database.fetch_value(
            "SELECT min(bucket) FROM rollups WHERE bucket GLOB ?", f"{kind} *"
        )
        return bucket

    def save_rollups(self, rollups: Mapping[str, bytes]) -> None:
        """Store `rollups`, which must include every record so far, and delete old records and expired rollups."""
        today = self._retention.get_current_day()
        last_id = self._database.fetch_value(_LAST_ID_QUERY)
        # The rollups of days, months and the grand total never expire.
        rows = [(name, today if name.startswith(("hour ", "route ")) else None, body) for name, body in rollups.items()]
        self._database.execute_many("INSERT OR REPLACE INTO rollups VALUES (?, ?, ?)", rows)
        self._database.set_meta("rolled up", last_id)
        for table in ("records", "record_facets", "record_labels"):
            self._database.execute_statement(f"DELETE FROM {table} WHERE id <= ?", last_id - MAX_RECORDS)
        self._database.execute_statement("DELETE FROM conversations WHERE last_record <= ?", last_id - MAX_RECORDS)
        self._database.execute_statement("DELETE FROM rollups WHERE used < ?", today - _SHORT_ROLLUP_DAYS)

    def delete_rollup(self, bucket: str) -> None:
        self._database.execute_statement("DELETE FROM rollups WHERE bucket = ?", bucket)

    def delete_statistics(self) -> None:
        with self._database.begin_transaction():
            self._database.set_meta("rolled up", self._database.fetch_value(_LAST_ID_QUERY))
            for table in _STATISTICS_TABLES:
                self._database.execute_statement(f"DELETE FROM {table}")


class SearchFilter(NamedTuple):
    """The conditions that a record must meet. An empty one matches all records."""

    terms: tuple[str, ...] = ()
    """Each must occur in the record's model, client, project, tools or labels, in any letter case."""
    projects: tuple[str, ...] | None = None
    conversation: str = ""
    tool: str = ""
    outcome: str = ""


class RecordFacets(NamedTuple):
    project: str
    conversation: str
    tools: Iterable[str]
    outcomes: Iterable[str]
    keywords: str


class SearchTable:
    """The searchable attributes of each record, in rows that are narrow enough to scan."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._database = database
        self._retention = retention

    def put_facets(self, record_id: int, facets: RecordFacets) -> None:
        self._database.execute_statement(
            "INSERT OR REPLACE INTO record_facets VALUES (?, ?, ?, ?, ?, ?)",
            record_id,
            encode_text(facets.project),
            facets.conversation,
            _encode_set(facets.tools),
            _encode_set(facets.outcomes),
            encode_text(facets.keywords.casefold()),
        )

    def put_labels(self, record_id: int, search_text: str, body: bytes) -> None:
        """Store the labels of a record's blocks. They expire and are purged as conversation text."""
        self._database.execute_statement(
            "INSERT OR REPLACE INTO record_labels VALUES (?, ?, ?, ?)",
            record_id,
            self._retention.get_current_day(),
            encode_text(search_text.casefold()),
            body,
        )

    def get_labels(self, record_id: int) -> bytes | None:
        body: bytes | None = self._database.fetch_value("SELECT body FROM record_labels WHERE id = ?", record_id)
        return body

    def list_tools(self) -> list[str]:
        """Return the name of each tool with a result in a stored record, sorted."""
        rows = self._database.fetch_rows("SELECT DISTINCT tools FROM record_facets")
        names = {name for (tools,) in rows for name in tools.split(b"\xff") if name}
        return sorted(name.decode("utf-8", "surrogatepass") for name in names)

    def list_unindexed_records(self) -> list[tuple[int, bytes | None, bytes]]:
        """Return the id, lookup key and body of each record without facets, as format 1 wrote them, oldest first."""
        return self._database.fetch_rows(
            "SELECT id, conversation, body FROM records"
            " WHERE id < coalesce((SELECT min(id) FROM record_facets), 1 << 62) ORDER BY id"
        )

    def find_records(self, search: SearchFilter, limit: int, before: int | None = None) -> list[tuple[int, bytes]]:
        """Return the id and body of up to `limit` matching records with ids less than `before`, newest first."""
        conditions = ["facets.id < ?"]
        parameters: list[object] = [before or 1 << 62]
        if search.projects is not None:
            conditions.append(f"project IN ({', '.join('?' * len(search.projects))})")
            parameters += map(encode_text, search.projects)
        if search.conversation:
            conditions.append("conversation = ?")
            parameters.append(search.conversation)
        for column, value in (("tools", search.tool), ("outcomes", search.outcome)):
            if value:
                conditions.append(f"instr({column}, ?)")
                parameters.append(_encode_set([value]))
        for term in search.terms:
            conditions.append("(instr(keywords, ?) OR instr(search_text, ?))")
            parameters += [encode_text(term.casefold())] * 2
        return self._database.fetch_rows(
            "SELECT id, body FROM records WHERE id IN"
            " (SELECT facets.id FROM record_facets AS facets LEFT JOIN record_labels USING (id)"
            f" WHERE {' AND '.join(conditions)} ORDER BY facets.id DESC LIMIT ?) ORDER BY id DESC",
            *parameters,
            limit,
        )


class ConversationTable:
    """The totals of each conversation, and the switches that turn its compaction off."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_conversation(self, conversation_id: str) -> bytes | None:
        body: bytes | None = self._database.fetch_value("SELECT body FROM conversations WHERE id = ?", conversation_id)
        return body

    def put_conversation(
        self, conversation_id: str, session: str, last_record_id: int, body: bytes, *, is_subagent: bool
    ) -> None:
        sql = "INSERT OR REPLACE INTO conversations VALUES (?, ?, ?, ?, ?)"
        self._database.execute_statement(sql, conversation_id, encode_text(session), is_subagent, last_record_id, body)

    def list_latest_rows(self, limit: int, before: int | None = None) -> list[bytes]:
        """Return conversations by their last record, newest first, without subagents whose session has a main agent."""
        rows = self._database.fetch_rows(
            "SELECT body FROM conversations AS own WHERE last_record < ? AND NOT (is_subagent AND length(session) AND"
            " EXISTS (SELECT 1 FROM conversations WHERE session = own.session AND NOT is_subagent))"
            " ORDER BY last_record DESC LIMIT ?",
            before or 1 << 62,
            limit,
        )
        return [body for (body,) in rows]

    def list_by_session(self, session: str) -> list[bytes]:
        sql = "SELECT body FROM conversations WHERE session = ? AND length(session) ORDER BY last_record DESC"
        return [body for (body,) in self._database.fetch_rows(sql, encode_text(session))]

    def is_compaction_off(self, switch_key: bytes) -> bool:
        return bool(self._database.get_meta(f"no compaction {switch_key.hex()}"))

    def set_compaction_off(self, switch_key: bytes, *, is_off: bool) -> None:
        """Store the switch apart from the statistics, which the user can reset."""
        self._database.set_meta(f"no compaction {switch_key.hex()}", is_off)


class DefinitionUsageRow(NamedTuple):
    client: str
    name: str
    first_day: int
    call_count: int
    usd_per_token: float
    body: bytes | None
    """The definition set that `name` is the digest of, or None if `name` is that of a definition that was used."""


class DefinitionUsageTable:
    """By day and client: how often each set of definitions was sent, and which definitions were used."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_usage(self, day: int, client: str, names: Iterable[str], usd_per_token: float = 0.0) -> None:
        self._database.execute_many(
            "INSERT INTO definition_usage VALUES (?, ?, ?, 1, ?) ON CONFLICT DO UPDATE"
            " SET call_count = call_count + 1, usd_per_token = usd_per_token + excluded.usd_per_token",
            [(day, client, encode_text(name), usd_per_token) for name in names],
        )

    def put_set(self, digest: str, body: bytes, min_day: int) -> None:
        """Store a set of definitions if it is new, and then delete the usage from before `min_day`."""
        sql = "INSERT OR IGNORE INTO definition_sets VALUES (?, ?)"
        if self._database.execute_statement(sql, encode_text(digest), body):
            self._database.execute_statement("DELETE FROM definition_usage WHERE day < ?", min_day)
            self._database.execute_statement(
                "DELETE FROM definition_sets WHERE digest NOT IN (SELECT name FROM definition_usage)"
            )

    def list_usage(self, min_day: int) -> list[DefinitionUsageRow]:
        rows = self._database.fetch_rows(
            "SELECT client, name, min(day), sum(call_count), sum(usd_per_token), body"
            " FROM definition_usage LEFT JOIN definition_sets ON digest = name WHERE day >= ? GROUP BY client, name",
            min_day,
        )
        return [
            DefinitionUsageRow(client, name.decode("utf-8", "surrogatepass"), *rest) for client, name, *rest in rows
        ]


def _encode_set(names: Iterable[str]) -> bytes:
    """Return `names` with a delimiter around each, so that a substring test is a membership test."""
    return b"\xff%b\xff" % b"\xff".join(map(encode_text, names))
