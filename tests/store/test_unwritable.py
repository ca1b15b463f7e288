"""A store that cannot be written is still fully readable, and is not modified."""

import gc
import shutil
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import pytest

from squeezr_addons.service.self_test import check_store
from squeezr_addons.store import database
from squeezr_addons.store.database import StoreError, list_corrupt_stores
from squeezr_addons.store.store import STORE_FILE, Store, open_existing_store
from tests.support.proxy import wait_until
from tests.support.stores import corrupt_store, open_separate_store

TEXTS = {"old": "before the checkpoint", "new": "after it\n" * 9000}


def read_files(home):
    return {path.name: path.read_bytes() for path in home.iterdir()}


def open_unwritable_store(home, patch):
    def raise_disk_full(path):
        raise OSError(28, "No space left on device")

    patch.setattr(database, "ensure_private_file", raise_disk_full)
    patch.setattr(database, "is_writable_directory", lambda _: False)
    return open_separate_store(home)


def create_killed_store(home, checkpoint="none"):
    """Copy the files of an open store to `home`, which gives the state after `kill -9`."""
    live_home = home.with_name("live")
    store = Store(live_home)
    store.originals.put_texts({"old": TEXTS["old"]})
    if checkpoint == "earlier":
        store.database.checkpoint_wal()
    store.originals.put_texts({"new": TEXTS["new"]})
    shutil.copytree(live_home, home, ignore=shutil.ignore_patterns("*-shm"))
    store.database.close()
    if checkpoint == "interrupted":
        (home / STORE_FILE).write_bytes((live_home / STORE_FILE).read_bytes()[:4096])


def create_corrupt_store(home, table=None):
    store = Store(home)
    store.originals.put_texts(TEXTS)
    corrupt_store(store, table)


@pytest.mark.parametrize("checkpoint", ["none", "earlier", "interrupted"])
def test_reader_sees_commits_that_are_only_in_the_wal(home, monkeypatch, checkpoint):
    create_killed_store(home, checkpoint)
    before = read_files(home)
    store = open_unwritable_store(home, monkeypatch)
    assert {name: store.originals.get_text(name) for name in TEXTS} == TEXTS
    with pytest.raises(StoreError, match="No space left"):
        store.originals.put_texts({"later": "text"})
    store.database.checkpoint_wal()
    store.database.close()
    assert read_files(home) == before


def test_reader_sees_writes_of_another_process_immediately(home, monkeypatch):
    create_killed_store(home)
    writer = Store(home)
    reader = open_unwritable_store(home, monkeypatch)
    for number in range(3):
        assert reader.originals.get_text("new") == TEXTS["new"]
        writer.originals.put_texts({str(number): "x" * 50_000})
        writer.database.fetch_rows("PRAGMA wal_checkpoint(TRUNCATE)")
        assert reader.originals.get_text(str(number)) == "x" * 50_000


def test_reader_never_renames_corrupt_store(home, monkeypatch):
    create_corrupt_store(home, "entries")
    before = read_files(home)
    store = open_unwritable_store(home, monkeypatch)
    with pytest.raises(StoreError, match="malformed"):
        store.database.fetch_rows("SELECT * FROM entries")
    assert store.originals.get_text("new") == TEXTS["new"]
    assert read_files(home) == before


def test_recovery_waits_for_disk_space(home, monkeypatch):
    create_corrupt_store(home, "entries")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
        store = Store(home)
        with pytest.raises(StoreError, match=r"malformed.*needs free space"):
            store.database.fetch_rows("SELECT * FROM entries")
        assert store.originals.get_text("new") == TEXTS["new"]
        assert not list_corrupt_stores(home / STORE_FILE)
    assert store.database.fetch_rows("SELECT * FROM entries") == []
    assert store.originals.get_text("new") == TEXTS["new"]
    assert list_corrupt_stores(home / STORE_FILE)


def test_placeholder_replaces_non_database_file_until_disk_has_space(home, monkeypatch):
    create_corrupt_store(home)
    before = read_files(home)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
        store = Store(home)
        assert store.originals.get_text("new") is None
        assert read_files(home) == before
        with pytest.raises(StoreError, match=r"not a database.*needs free space"):
            store.overrides.update_overrides(bypass=True)
    wait_until(lambda: store.originals.get_text("new") or list_corrupt_stores(home / STORE_FILE))
    assert store.overrides.update_overrides(bypass=True).bypass


def test_failed_reopen_is_retried(home, monkeypatch):
    def raise_locked(path, **options):
        raise sqlite3.OperationalError("database is locked")

    create_killed_store(home)
    with monkeypatch.context() as patch:
        store = open_unwritable_store(home, patch)
        patch.setattr(database, "open_connection", raise_locked)
        (home / STORE_FILE).write_bytes((home / STORE_FILE).read_bytes() + bytes(4096))
        for _ in range(2):
            with pytest.raises(StoreError, match="locked"), store.database.begin_transaction():
                pass
    store.originals.put_texts({"later": "text"})
    assert store.originals.get_text("new") == TEXTS["new"]


def test_closing_second_store_keeps_process_locks(home, monkeypatch):
    create_killed_store(home)
    with monkeypatch.context() as patch:
        open_unwritable_store(home, patch).database.close()
        store = Store(home)
        second_store = open_existing_store(home)
    wait_until(lambda: not check_store(store))
    del second_store
    gc.collect()
    # A process that finds no lock but its own deletes the write-ahead log when it closes the store.
    script = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('SELECT * FROM meta'); c.close()"
    subprocess.run([sys.executable, "-c", script, home / STORE_FILE], check=True)
    assert (home / f"{STORE_FILE}-wal").exists()


def test_wal_created_while_read_only_gets_mode_of_database(home):
    create_killed_store(home)
    wal_path = home / f"{STORE_FILE}-wal"
    wal_path.chmod(0o400)
    store = Store(home)
    assert wal_path.stat().st_mode & 0o777 == 0o600
    assert not check_store(store)
