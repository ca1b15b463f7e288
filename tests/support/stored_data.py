"""Reads all data of a home directory, for tests of what must never be stored."""

import sqlite3
import subprocess
from contextlib import closing

from squeezr_addons.store.tables import decompress_value


def read_stored_bytes(home):
    """Return the bytes of every file in `home`, and every database value, which may be compressed or span pages."""
    chunks = [path.read_bytes() for path in home.rglob("*") if path.is_file() and "squeezr.db" not in path.name]
    # Another process copies the database files, because closing one here would release this process's locks.
    database_paths = list(home.glob("squeezr.db*"))
    if database_paths:
        chunks.append(subprocess.run(["cat", *database_paths], capture_output=True, check=True).stdout)
        with closing(sqlite3.connect(home / "squeezr.db")) as connection:
            for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                values = [value for row in connection.execute(f"SELECT * FROM {table}") for value in row]
                chunks += [
                    decompress_value(value) if isinstance(value, bytes) else str(value).encode() for value in values
                ]
    return b"\n".join(chunks)
