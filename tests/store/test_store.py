import sqlite3

import pytest

from squeezr_addons.conversation.engine import Engine
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import STORE_FILE, Store
from tests.support.chat import Chat, extract_original_id, make_policy, make_source_lines
from tests.support.model import is_extension_of
from tests.support.stored_data import read_stored_bytes
from tests.support.stores import open_separate_store

DAY = 86_400


def start_conversation(engine, name):
    chat = Chat(engine=engine, first_prompt=name)
    chat.read_file("a.py", make_source_lines(40, name))
    return chat, extract_original_id(chat.read_file("a.py", make_source_lines(40, name)))


def test_retention_counts_from_last_use(home):
    now = [1e9]
    store = Store(home, lambda: now[0])
    active_chat, active_id = start_conversation(Engine(store), "used")
    _, idle_id = start_conversation(Engine(store), "idle")
    active_chat.policy = make_policy(bypass=True)
    for day in range(1, 91):
        now[0] += DAY
        store.retention.delete_expired(30)
        assert (store.originals.get_text(idle_id) is not None) == (day <= 30)
        if day % 30 == 0:
            active_chat.engine = Engine(store)
            active_chat.add_user_turn()
    assert store.originals.get_text(active_id)
    assert all(map(is_extension_of, active_chat.sent[1:], active_chat.sent))


def test_clock_jump_expires_nothing(home):
    now = [1e9]
    store = Store(home, lambda: now[0])
    _, original_id = start_conversation(Engine(store), "live")
    for jump_days in (4000, -4000):
        now[0] += jump_days * DAY
        store.retention.delete_expired(30)
    assert store.originals.get_text(original_id)


def test_purge_leaves_no_text_in_files(home):
    chat, original_id = start_conversation(Engine(Store(home)), "confidential")
    stored_value = chat.engine.store.database.fetch_value("SELECT text FROM originals WHERE id = ?", original_id)
    assert stored_value[:64] in read_stored_bytes(home)
    open_separate_store(home).retention.purge_conversations()
    assert b"confidential" not in read_stored_bytes(home)
    assert stored_value[:64] not in read_stored_bytes(home)
    assert chat.engine.store.originals.get_text(original_id) is None
    assert "[squeezr: " not in str(chat.send_request()["messages"][:3])


def test_files_are_private_and_ids_are_keyed(home):
    store = Store(home)
    store.originals.put_texts({"1": "text"})
    assert {path.stat().st_mode & 0o777 for path in home.iterdir()} == {0o600}
    assert home.stat().st_mode & 0o777 == 0o700
    reopened = open_separate_store(home)
    assert store.originals.compute_id("text") == reopened.originals.compute_id("text")
    assert reopened.originals.compute_id("text") != Store(None).originals.compute_id("text")


def test_newer_format_is_rejected_and_unchanged(home):
    Store(home).database.close()
    connection = sqlite3.connect(home / STORE_FILE)
    connection.execute("PRAGMA user_version = 99")
    connection.close()
    before = (home / STORE_FILE).read_bytes()
    with pytest.raises(StoreError, match="format 99"):
        Store(home)
    assert (home / STORE_FILE).read_bytes() == before


def test_original_is_compressed_and_uncompressed_row_still_reads(home):
    store = Store(home)
    text = "a line with a lone surrogate \ud800\n" * 100
    store.database.execute_statement("INSERT INTO originals VALUES ('1', 0, ?)", text.encode("utf-8", "surrogatepass"))
    store.originals.put_texts({"1": text, "2": text})
    assert [store.originals.get_text("1"), store.originals.get_text("2")] == [text, text]
    assert store.database.fetch_value("SELECT length(text) FROM originals WHERE id = '2'") < len(text) / 10
