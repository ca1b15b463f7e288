"""A store of format 1 is not written until its upgrade has succeeded."""

import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from squeezr_addons.service.self_test import check_store
from squeezr_addons.store import database
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import STORE_FILE, Store
from tests.support.proxy import wait_until

FORMAT_1_STORE = Path(__file__).parents[1] / "upgrade" / "format_1" / STORE_FILE
LONG_TEXT = "a line that is long enough to be compressed\n" * 100


@contextmanager
def hold_write_lock(path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_SECONDS", 0.05)
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def forbid_growth(path, monkeypatch):
    """Make SQLite report a full disk when a new connection needs another page."""
    connect_to_uri = database._connect_to_uri

    def connect_with_page_limit(uri):
        connection = connect_to_uri(uri)
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(database, "_connect_to_uri", connect_with_page_limit)
        yield


def fetch_row(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(sql).fetchone()


@pytest.mark.parametrize("inject_fault", [hold_write_lock, forbid_growth])
def test_store_is_read_only_until_it_is_upgraded(home, monkeypatch, inject_fault):
    home.mkdir(exist_ok=True)
    path = Path(shutil.copy(FORMAT_1_STORE, home))
    original_id, original = fetch_row(path, "SELECT id, text FROM originals")
    with inject_fault(path, monkeypatch):
        store = Store(home)
        assert store.originals.get_text(original_id) == original.decode()
        assert store.database.fetch_rows("SELECT * FROM conversations") == []
        with pytest.raises(StoreError, match="upgrade from format 1 to 2"):
            store.originals.put_texts({"new": LONG_TEXT})
    assert fetch_row(path, "PRAGMA user_version") == (1,)

    wait_until(lambda: not check_store(store))
    store.originals.put_texts({"new": LONG_TEXT})
    store.database.execute_statement("INSERT INTO definition_sets VALUES (x'01', x'02')")
    assert fetch_row(path, "PRAGMA user_version") == (2,)
    assert fetch_row(path, "SELECT count(*) FROM definition_sets") == (1,)
