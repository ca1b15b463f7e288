from unittest.mock import patch

from squeezr_addons.store import database
from squeezr_addons.store.store import STORE_FILE, Store


def open_separate_store(*arguments):
    """Return a Store with its own connection, as another process would have."""
    with patch.object(database, "_shared_databases", {}):
        return Store(*arguments)


def corrupt_store(store, table=None):
    """Close `store`, and overwrite the root page of the table or index `table`, or else the file's header."""
    page = store.database.fetch_value("SELECT rootpage FROM sqlite_schema WHERE name = ?", table) if table else 1
    store.database.close()
    with (store.home / STORE_FILE).open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 200)
