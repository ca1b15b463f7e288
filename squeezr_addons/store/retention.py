"""Expiry and deletion of stored rows.

Age is counted on the store's own calendar. It follows the real date, but advances by at most a week at a time,
so that a wrong clock cannot expire an active conversation.
"""

import time
from collections.abc import Callable

from squeezr_addons.store.database import Database

MAX_CALENDAR_STEP_DAYS = 7
_CONVERSATION_TABLES = (
    "entries",
    "turns",
    "replies",
    "choices",
    "originals",
    "touches",
    "notes",
    "answers",
    "record_labels",
)
_DELETE_BATCH_ROWS = 200
_SECONDS_PER_DAY = 86_400


class Retention:
    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self._database = database
        self._clock = clock
        self._cached_date_and_day = (-1, 0)
        self._page_size = database.fetch_value("PRAGMA page_size")

    def get_current_day(self) -> int:
        """Return today's number on the store's calendar, which advances when the real date has changed."""
        date = int(self._clock() // _SECONDS_PER_DAY)
        cached_date, day = self._cached_date_and_day
        if date != cached_date:
            with self._database.begin_transaction():
                elapsed_days = date - (self._database.get_meta("date") or date)
                day = (self._database.get_meta("day") or 0) + min(max(elapsed_days, 0), MAX_CALENDAR_STEP_DAYS)
                self._database.set_meta("date", date)
                self._database.set_meta("day", day)
            self._cached_date_and_day = (date, day)
        return day

    def get_generation(self) -> int:
        """Return a counter that increases when log entries are changed or deleted, to invalidate in-memory caches."""
        return self._database.get_meta("generation") or 0

    def increment_generation(self) -> None:
        self._database.set_meta("generation", self.get_generation() + 1)

    def get_size_mb(self) -> float:
        page_count = self._database.fetch_value("PRAGMA page_count") - self._database.fetch_value(
            "PRAGMA freelist_count"
        )
        return float(page_count * self._page_size / 1e6)

    def delete_expired(self, days: int) -> None:
        """Delete the rows that no request has used for `days` days, in batches that do not block other writers."""
        cutoff_day = self.get_current_day() - days
        for table in (*_CONVERSATION_TABLES, "routes"):
            key_column = {"turns": "tip", "routes": "id"}.get(table, "rowid")
            expired_rows = self._database.fetch_rows(f"SELECT {key_column} FROM {table} WHERE used < ?", cutoff_day)
            for start in range(0, len(expired_rows), _DELETE_BATCH_ROWS):
                with self._database.begin_transaction():
                    rows = [(row[0], cutoff_day) for row in expired_rows[start : start + _DELETE_BATCH_ROWS]]
                    self._database.execute_many(f"DELETE FROM {table} WHERE {key_column} = ? AND used < ?", rows)
                    self.increment_generation()
        self._database.fetch_rows("PRAGMA incremental_vacuum")

    def purge_conversations(self) -> None:
        """Delete all conversation text, including the copies in the file's free pages."""
        with self._database.begin_transaction():
            for table in _CONVERSATION_TABLES:
                self._database.execute_statement(f"DELETE FROM {table}")
            self.increment_generation()
        self._database.fetch_rows("VACUUM")
        self._database.fetch_rows("PRAGMA wal_checkpoint(TRUNCATE)")
