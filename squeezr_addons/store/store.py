"""The facade over all tables of one home directory's store."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from squeezr_addons.store.database import Database, StoreError, get_shared_database
from squeezr_addons.store.retention import Retention
from squeezr_addons.store.signature_backup import SignatureBackup
from squeezr_addons.store.tables import (
    AiResponseTable,
    EntryTable,
    LastRequestTable,
    NoteTable,
    OriginalTable,
    OverrideTable,
    RouteTable,
    TurnTable,
    get_uptime,
)
from squeezr_addons.store.usage_tables import ConversationTable, DefinitionUsageTable, RecordTable, SearchTable

if TYPE_CHECKING:
    from squeezr_addons.config.loader import SettingsCache

STORE_FILE = "squeezr.db"
_FIRST_CLEANUP_DELAY_SECONDS = 60
_CLEANUP_INTERVAL_SECONDS = 6 * 3600

logger = logging.getLogger(__name__)


class Store:
    """The tables of the store in `home`, or of an in-memory store if `home` is None."""

    def __init__(self, home: Path | None, clock: Callable[[], float] = time.time) -> None:
        self.home = home
        self.clock = clock
        self.database = get_shared_database(home / STORE_FILE) if home else Database(None)
        self.retention = Retention(self.database, clock)
        self.entries = EntryTable(self.database, self.retention)
        self.turns = TurnTable(self.database, self.retention)
        self.signature_backup = SignatureBackup(home)
        self.originals = OriginalTable(self.database, self.retention)
        self.routes = RouteTable(self.database, self.retention)
        self.overrides = OverrideTable(self.database)
        self.records = RecordTable(self.database, self.retention)
        self.search = SearchTable(self.database, self.retention)
        self.conversations = ConversationTable(self.database)
        self.definition_usage = DefinitionUsageTable(self.database)
        monotonic_clock = get_uptime if clock is time.time else clock
        self.last_request_times = LastRequestTable(self.database, self.retention, clock, monotonic_clock)
        self.notes = NoteTable(self.database, self.retention)
        self.ai_responses = AiResponseTable(self.database, self.retention)


def open_existing_store(home: Path) -> Store:
    """Return the store in `home`, or an empty in-memory one if there is none, so that no file is created."""
    return Store(home if (home / STORE_FILE).exists() else None)


async def run_cleanup_loop(retention: Retention, settings: "SettingsCache") -> None:
    """Delete expired rows periodically, until cancelled."""
    import asyncio  # slow to import, and `status` and the hook load this module

    await asyncio.sleep(_FIRST_CLEANUP_DELAY_SECONDS)
    while True:
        try:
            await asyncio.to_thread(retention.delete_expired, settings.get_settings().store.retention_days)
        except StoreError as error:
            logger.error("%s", error)
        await asyncio.sleep(_CLEANUP_INTERVAL_SECONDS)
