"""A conversation continues after each kind of store failure."""

import json
import sqlite3
import threading
import time

import pytest

from squeezr_addons.store.database import list_corrupt_stores
from squeezr_addons.store.store import STORE_FILE, Store
from squeezr_addons.store.tables import Route
from tests.support.chat import Chat, make_source_lines, number_lines
from tests.support.model import is_extension_of, sign_request
from tests.support.proxy import Proxy, wait_until
from tests.support.stores import corrupt_store, open_separate_store


@pytest.fixture
def chat(chat):
    """A chat with stored rewrites. The teardown asserts that none was lost."""
    for name in "aab":
        chat.read_file(f"{name}.py", make_source_lines(300, name))
    chat.add_user_turn()
    yield chat
    chat.add_user_turn()
    chat.restart_engine()
    assert sign_request(chat.send_request())[1]
    assert all(map(is_extension_of, chat.sent[1:], chat.sent))


def is_read_sent_raw(chat, name):
    return chat.read_file(f"{name}.py", make_source_lines(300, name)) == number_lines(make_source_lines(300, name))


def test_full_disk_pauses_new_rewrites(chat):
    database = chat.engine.store.database
    database.fetch_rows(f"PRAGMA max_page_count = {database.fetch_value('PRAGMA page_count')}")
    assert is_read_sent_raw(chat, "c")
    assert is_read_sent_raw(chat, "d")
    database.fetch_rows("PRAGMA max_page_count = 1000000")
    assert not is_read_sent_raw(chat, "e")


def test_locked_store_is_waited_for_only_once(chat, home):
    other_connection = sqlite3.connect(home / STORE_FILE, isolation_level=None)
    other_connection.execute("BEGIN IMMEDIATE")
    assert is_read_sent_raw(chat, "c")
    assert is_read_sent_raw(chat, "d")
    assert chat.engine.store.database.fetch_value("PRAGMA busy_timeout") == 0
    other_connection.execute("COMMIT")
    assert not is_read_sent_raw(chat, "e")


def test_status_clears_problem_when_store_is_writable_again(home):
    def get_problems():
        return json.loads(proxy.run_cli("status", "--json").stdout)["problems"]

    database = Store(home).database
    database.fetch_rows("BEGIN IMMEDIATE")
    with Proxy(home) as proxy:
        assert "locked" in wait_until(get_problems)[0]
        database.fetch_rows("COMMIT")
        wait_until(lambda: not get_problems())


def test_read_only_home_pauses_new_rewrites(chat, monkeypatch, caplog):
    def raise_open_error(path):
        raise PermissionError(13, "Read-only file system")

    chat.engine.store.database.close()
    with monkeypatch.context() as patch:
        patch.setattr("squeezr_addons.store.database.ensure_private_file", raise_open_error)
        for name in "cd":  # the second process lacks what the first could not write
            chat.restart_engine()
            assert is_read_sent_raw(chat, name)
            chat.add_user_turn()
        assert is_read_sent_raw(chat, "f")
        assert sign_request(chat.sent[-1])[1]
    assert "Read-only file system" in caplog.text
    chat.engine.store.database.close()
    assert not is_read_sent_raw(chat, "e")


def test_unreadable_store_changes_history_only_once(home, monkeypatch):
    def raise_open_error(path):
        sqlite3.connect(home / "no such directory" / STORE_FILE)

    chat = Chat(home)
    assert not is_read_sent_raw(chat, "a")
    chat.add_user_turn()
    with monkeypatch.context() as patch:
        patch.setattr("squeezr_addons.store.database.ensure_private_file", raise_open_error)
        patch.setattr("squeezr_addons.store.database.open_read_only_connection", raise_open_error)
        chat.restart_engine()
        first_raw_index = len(chat.sent)
        assert is_read_sent_raw(chat, "b")
        chat.add_user_turn()
    chat.engine.store.database.close()
    assert not is_read_sent_raw(chat, "c")
    chat.restart_engine()
    assert not is_read_sent_raw(chat, "d")
    assert all(map(is_extension_of, chat.sent[first_raw_index + 1 :], chat.sent[first_raw_index:]))


@pytest.mark.parametrize("table", ["turns", "entries_known_as", "sqlite_autoindex_entries_1"])
def test_corrupt_store_is_renamed_and_recovered(chat, home, caplog, table):
    store = chat.engine.store
    route = store.routes.add_route(Route(client="mine"), is_persistent=True)
    corrupt_store(store, table)
    before = (home / STORE_FILE).read_bytes()
    chat.restart_engine()
    assert not is_read_sent_raw(chat, "c")
    (corrupt_path,) = list_corrupt_stores(home / STORE_FILE)
    assert corrupt_path.stat().st_size >= len(before)
    assert str(corrupt_path) in caplog.text
    assert chat.engine.store.routes.get_route(route.id) == route


def test_non_database_file_is_renamed(home):
    corrupt_store(Store(home))
    before = (home / STORE_FILE).read_bytes()
    assert Store(home).overrides.update_overrides(bypass=True).bypass
    assert [path.read_bytes() for path in list_corrupt_stores(home / STORE_FILE)] == [before]


def test_missing_entry_loses_no_rewrite(chat):
    chat.engine.store.database.execute_statement("DELETE FROM entries WHERE rowid = 2")
    chat.restart_engine()
    assert not is_read_sent_raw(chat, "c")


def test_concurrent_processes_send_identical_requests(chat):
    chat.add_tool_call("Read", {"file_path": "a.py"}, number_lines(make_source_lines(300, "a")))
    forks = [chat.fork_conversation() for _ in range(4)]
    for index, fork in enumerate(forks):
        fork.restart_engine()
        fork.policy = type(chat.policy)(bypass=index % 2 == 1)
    threads = [threading.Thread(target=fork.send_request) for fork in forks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [fork.sent for fork in forks] == [[chat.send_request()]] * 4


def test_process_reopens_replaced_store(home):
    reader = Store(home)
    for path in list(home.iterdir()):
        path.rename(path.with_name(f"old-{path.name}"))
    open_separate_store(home).originals.put_texts({"1": "new"})
    assert wait_until(lambda: reader.originals.get_text("1")) == "new"


def test_deleting_expired_rows_shrinks_the_file(home):
    now = [time.time()]
    store = Store(home, lambda: now[0])
    store.originals.put_texts({str(n): "x" * 100_000 for n in range(50)})
    for _ in range(5):
        now[0] += 7 * 86_400
        store.retention.delete_expired(30)
    store.database.close()
    assert (home / STORE_FILE).stat().st_size < 500_000
