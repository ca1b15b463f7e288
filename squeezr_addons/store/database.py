"""The SQLite connection, which threads share under a lock, and its recovery from locked, read-only or corrupt files.

A store that cannot be written is still read, so that stored rewrites are still applied. A corrupt store is
renamed, never deleted, and its readable rows are copied into a new one.
"""

import logging
import os
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import ensure_private_file, is_writable_directory

FORMAT_VERSION = 2
BUSY_TIMEOUT_SECONDS = 1.5
_DISK_ERROR_CODES = ("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR")
_LOCKLESS_VFS = "win32-none" if os.name == "nt" else "unix-none"
NO_RECOVERY_SPACE = "rescuing it needs free space of twice its size"
_SPARE_BYTES = 1 << 20
_REOPEN_CHECK_SECONDS = 1.0

_shared_databases: "WeakValueDictionary[Path, Database]" = WeakValueDictionary()
_shared_lock = threading.Lock()

logger = logging.getLogger(__name__)


class StoreError(SqueezrError):
    """The store cannot be read or written."""


class _UpgradeError(sqlite3.OperationalError):
    """A store of format 1 could not be upgraded, so it must not be written."""


def get_shared_database(path: Path) -> "Database":
    """Return the process's only `Database` for `path`. Closing a second, read-only one would drop the first's locks."""
    with _shared_lock:
        return _shared_databases.get(path) or _shared_databases.setdefault(path, Database(path))


class Database:
    """A thread-safe connection to the file at `path`, or to memory if it is None. Failures raise StoreError."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._is_open = False
        self._checkpointed_change_count = -1
        self._commit_callbacks: list[Callable[[], object]] = []
        with self._translate_errors():
            self._open_handle()

    @property
    def is_placeholder(self) -> bool:
        self.fetch_value("SELECT 1")  # reopens the file if it has become readable
        return self._handle.is_placeholder

    @property
    def _connection(self) -> sqlite3.Connection:
        return self._handle.connection

    def fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        return self._run_with_recovery(lambda: self._connection.execute(sql, parameters).fetchall())

    def fetch_value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None if there are no rows."""
        rows = self.fetch_rows(sql, *parameters)
        return rows[0][0] if rows else None

    def execute_statement(self, sql: str, *parameters: object) -> int:
        """Run a statement, and return the number of rows that it changed."""
        return self.execute_many(sql, [parameters])

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> int:
        """Run a statement once for each of `rows`, and return the number of rows that it changed."""
        parameter_rows = list(rows)
        if not parameter_rows:
            return 0
        return self._run_with_recovery(lambda: self._connection.executemany(sql, parameter_rows).rowcount)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Commit on exit, or roll back on an exception. A nested call joins the outer transaction."""
        with self._lock:
            if self._is_in_transaction():
                yield
                return
            self.fetch_rows("BEGIN IMMEDIATE")
            if self._is_waiting_disabled:
                self._set_busy_timeout(BUSY_TIMEOUT_SECONDS)
            try:
                yield
                self.fetch_rows("COMMIT")
                for callback in self._commit_callbacks:
                    callback()
            finally:
                self._commit_callbacks.clear()
                if self._is_in_transaction():
                    self._connection.rollback()

    def call_after_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` if the current transaction is committed, or now if there is none."""
        with self._lock:
            if self._is_in_transaction():
                self._commit_callbacks.append(callback)
            else:
                callback()

    def get_meta(self, name: str) -> Any:
        return self.fetch_value("SELECT value FROM meta WHERE name = ?", name)

    def set_meta(self, name: str, value: object) -> None:
        self.execute_statement("INSERT OR REPLACE INTO meta VALUES (?, ?)", name, value)

    def checkpoint_wal(self) -> None:
        """Copy the write-ahead log into the file without blocking other connections.

        This also raises the automatic checkpoint limit, so that commits do not wait for the disk.
        """
        change_count = self.fetch_value("SELECT total_changes()")
        if self.path and not self._handle.read_only_reason and self._checkpointed_change_count != change_count:
            self._checkpointed_change_count = change_count
            self.fetch_rows("PRAGMA wal_autocheckpoint = 16000")
            with (
                self._translate_errors(),
                closing(sqlite3.connect(f"{self.path.as_uri()}?mode=rw", uri=True)) as connection,
            ):
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        """Close the connection. The next statement opens it again."""
        with self._lock:
            self._is_open = False
            self._connection.close()

    def _run_with_recovery[T](self, action: Callable[[], T]) -> T:
        """Return the result of `action`. Outside a transaction, retry it once after recovering from corruption."""
        with self._lock:
            was_in_transaction = self._is_in_transaction()
            try:
                if not was_in_transaction:
                    self._reopen_if_stale()
                return action()
            except (sqlite3.Error, OSError) as error:
                with self._translate_errors():
                    if not (self._is_open and self._try_recover_store(error)) or was_in_transaction:
                        raise
                    return action()

    def _try_recover_store(self, error: Exception) -> bool:
        """Update the connection's state after `error`, and return True if a corrupt store was recovered."""
        if has_error_code(error, "SQLITE_BUSY"):
            self._set_busy_timeout(0)  # fail without waiting until a write succeeds again
        if has_error_code(error, "SQLITE_READONLY"):
            self._handle.has_rejected_write = True
            if self._handle.read_only_reason:
                raise sqlite3.OperationalError(self._handle.read_only_reason) from error
        # A reader without locks can mistake another process's write for corruption.
        if self._handle.read_only_reason or not (self.path and is_corruption(error)):
            return False
        if not has_recovery_space(self.path):
            raise sqlite3.DatabaseError(f"{error}; {NO_RECOVERY_SPACE}") from error
        self.close()
        recover_store(self.path, self._handle.inode)
        self._open_handle()
        return True

    def _open_handle(self, *, was_read_only: bool = False) -> None:
        # A read-only store is reopened every second, so its upgrade must not wait for a lock each time.
        self._handle = ConnectionHandle(self.path, should_wait=not was_read_only)
        reason = self._handle.read_only_reason
        if reason and not was_read_only:
            logger.warning("cannot write the store %s: %s. Nothing new is rewritten meanwhile.", self.path, reason)
        self._is_open = True
        self._is_waiting_disabled = False
        self._checkpointed_change_count = -1
        self._next_check_time = time.monotonic() + _REOPEN_CHECK_SECONDS

    def _reopen_if_stale(self) -> None:
        if self._is_open and (self._handle.is_outdated() or (self._is_check_due() and self._handle.is_superseded())):
            self.close()  # before reopening, since closing it afterwards would drop the new connection's locks
        if not self._is_open:
            self._open_handle(was_read_only=bool(self._handle.read_only_reason))

    def _is_check_due(self) -> bool:
        """Return True at most once in _REOPEN_CHECK_SECONDS."""
        now = time.monotonic()
        if now <= self._next_check_time:
            return False
        self._next_check_time = now + _REOPEN_CHECK_SECONDS
        return True

    def _is_in_transaction(self) -> bool:
        return self._is_open and self._connection.in_transaction

    def _set_busy_timeout(self, timeout_seconds: float) -> None:
        self._is_waiting_disabled = not timeout_seconds
        self._connection.execute(f"PRAGMA busy_timeout = {int(1000 * timeout_seconds)}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use the store {self.path}: {error}") from error


class ConnectionHandle:
    """One open connection. It is read-only if the file at `path` cannot be written."""

    def __init__(self, path: Path | None, *, should_wait: bool) -> None:
        self._path = path
        self.read_only_reason = ""
        """The reason that the connection is read-only, or "" if it is writable."""
        self.is_placeholder = False
        """True if the file cannot be read either, and the connection is to an empty in-memory store."""
        self.has_rejected_write = False
        self._file_stats: list[tuple[int, int]] = []
        self.connection = self._open_connection(path, should_wait=should_wait) if path else open_connection(None)
        self.inode = self._get_current_inode()

    def is_outdated(self) -> bool:
        """Return True if the files changed under a read-only connection, which has no locks and misses such writes."""
        return bool(self.read_only_reason) and self._stat_files() != self._file_stats

    def is_superseded(self) -> bool:
        """Return True if the store has become writable again, or if another process has replaced the file."""
        was_unwritable = self.read_only_reason or self.has_rejected_write
        if self._path and was_unwritable and is_writable_directory(self._path.parent):
            return True
        return self._get_current_inode() not in (self.inode, None)

    def _open_connection(self, path: Path, *, should_wait: bool) -> sqlite3.Connection:
        try:
            return open_connection(path, should_wait=should_wait)
        except _UpgradeError as error:
            self.read_only_reason = str(error)
        except (sqlite3.Error, OSError) as error:
            if is_corruption(error) and has_recovery_space(path):
                recover_store(path, path.stat().st_ino)
                return open_connection(path)
            if not (is_corruption(error) or is_disk_error(error)):
                raise
            self.read_only_reason = f"{error}; {NO_RECOVERY_SPACE}" if is_corruption(error) else str(error)
        return self._open_for_reading(path)

    def _open_for_reading(self, path: Path) -> sqlite3.Connection:
        self._file_stats = self._stat_files()
        try:
            connection = open_read_only_connection(path)
        except sqlite3.Error as error:
            if not (is_corruption(error) or is_disk_error(error)):
                raise
            connection = open_connection(None)
            self.is_placeholder = True
        connection.execute("PRAGMA query_only = ON")
        return connection

    def _stat_files(self) -> list[tuple[int, int]]:
        """Return the modification time and size of the database file and of its write-ahead log."""
        stats = []
        for suffix in ("", "-wal"):
            with suppress(OSError):
                stat = os.stat(f"{self._path}{suffix}")
                stats.append((stat.st_mtime_ns, stat.st_size))
        return stats

    def _get_current_inode(self) -> int | None:
        return os.stat(self._path).st_ino if self._path and os.path.exists(self._path) else None


def has_error_code(error: Exception, *codes: str) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(codes)


def is_corruption(error: Exception) -> bool:
    return has_error_code(error, "SQLITE_CORRUPT", "SQLITE_NOTADB")


def is_disk_error(error: Exception) -> bool:
    return isinstance(error, OSError) or has_error_code(error, *_DISK_ERROR_CODES)


def open_connection(path: Path | None, *, should_wait: bool = True) -> sqlite3.Connection:
    """Return a writable connection to `path`, or to memory if it is None. The store then has FORMAT_VERSION.

    With `should_wait`, an upgrade waits for another process's lock.
    """
    if path is None:
        return _prepare_connection(_connect_to_uri(":memory:"), _upgrade_schema)
    ensure_private_file(path)
    for suffix in ("-wal", "-shm"):  # if created while the database file was read-only, they would stay read-only
        with suppress(OSError):
            shutil.copymode(path, f"{path}{suffix}")
    upgrade_schema = partial(_upgrade_schema, should_wait=should_wait)
    return _prepare_connection(_connect_to_uri(path.absolute().as_uri()), upgrade_schema)


def open_read_only_connection(path: Path) -> sqlite3.Connection:
    """Return a connection that needs no disk space and takes no locks.

    Closing it drops any locks that this process holds on the file.
    """
    uri = path.absolute().as_uri()
    wal_path = f"{path}-wal"
    if not (os.path.isfile(wal_path) and os.path.getsize(wal_path)):
        return _prepare_connection(_connect_to_uri(f"{uri}?immutable=1"), _create_empty_tables)
    # After a kill, the newest commits are only in the write-ahead log, which `immutable` ignores. Exclusive locking
    # mode indexes the log in memory: the shared index needs disk space, and `readonly_shm` fails while other
    # processes try to create that index.
    connection = _connect_to_uri(f"{uri}?mode=ro&vfs={_LOCKLESS_VFS}")
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)  # or it would delete a log that others use
    return _prepare_connection(connection, _create_empty_tables)


def _connect_to_uri(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


def _prepare_connection(
    connection: sqlite3.Connection, handle_format_1: Callable[[sqlite3.Connection], None]
) -> sqlite3.Connection:
    try:
        if not _get_format_version(connection):
            _create_schema(connection)
        version = _get_format_version(connection)
        if version == 1:
            handle_format_1(connection)
        elif version != FORMAT_VERSION:
            raise sqlite3.NotSupportedError(
                f"it has format {version}, and this Squeezr reads {FORMAT_VERSION}; update Squeezr"
            )
        # A commit then survives a crash of the process without waiting for the disk.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA journal_size_limit = 16777216")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _get_format_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _create_schema(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        if not _get_format_version(connection):  # another process may have created it meanwhile
            for statement in _read_statements("schema.sql") + _read_statements("usage_schema.sql"):
                connection.execute(statement)
            connection.execute("INSERT INTO meta VALUES ('secret', ?)", [secrets.token_bytes(32)])
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _upgrade_schema(connection: sqlite3.Connection, *, should_wait: bool = True) -> None:
    """Add the tables of format 2, or raise _UpgradeError.

    The new number stops release 0.1.0, which would ignore compactions and misread compressed values.
    """
    if not should_wait:
        connection.execute("PRAGMA busy_timeout = 0")
    try:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            for statement in _read_statements("usage_schema.sql"):
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    except sqlite3.OperationalError as error:
        raise _UpgradeError(f"its upgrade from format 1 to {FORMAT_VERSION} failed: {error}") from error
    connection.execute(f"PRAGMA busy_timeout = {int(1000 * BUSY_TIMEOUT_SECONDS)}")


def _create_empty_tables(connection: sqlite3.Connection) -> None:
    """Give a read-only connection to a store of format 1 temporary tables in place of those that it lacks."""
    for statement in _read_statements("usage_schema.sql"):
        connection.execute(statement.replace("CREATE TABLE", "CREATE TEMP TABLE"))


def _read_statements(file_name: str) -> list[str]:
    return Path(__file__).with_name(file_name).read_text(encoding="utf-8").split(";\n")


def has_recovery_space(path: Path) -> bool:
    """Return True if the disk has space for a recovery, which would otherwise replace the store by an empty one."""
    store_bytes = sum(file.stat().st_size for file in (path, Path(f"{path}-wal")) if file.exists())
    # The rows are written twice: to the log, and then to the file.
    return is_writable_directory(path.parent) and shutil.disk_usage(path.parent).free > 2 * store_bytes + _SPARE_BYTES


def list_corrupt_stores(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{path.stem}.damaged-*{path.suffix}"))


def recover_store(path: Path, inode: int | None) -> None:
    """Rename the corrupt file at `path`, if it still has `inode`, and copy its readable rows into a new store."""
    from filelock import FileLock

    with FileLock(ensure_private_file(path.with_suffix(".rescue.lock")), mode=0o600):
        if path.stat().st_ino != inode:  # another process has already recovered it
            return
        corrupt_path = path.with_stem(f"{path.stem}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{corrupt_path}{suffix}")
        with (
            closing(open_connection(path)) as destination,
            closing(sqlite3.connect(f"{corrupt_path.as_uri()}?mode=ro", uri=True)) as source,
        ):
            tables = [name for (name,) in destination.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
            destination.execute("BEGIN IMMEDIATE")
            with destination:
                row_count = sum(_copy_readable_rows(source, destination, table) for table in tables)
    logger.error("the store was corrupt. It is kept as %s, and %d rows were recovered from it", corrupt_path, row_count)


def _copy_readable_rows(source: sqlite3.Connection, destination: sqlite3.Connection, table: str) -> int:
    """Copy the rows of `table` from both ends up to the corrupt part, and return the number of rows written."""
    initial_change_count = destination.total_changes
    for order in ("", " ORDER BY rowid DESC"):
        with suppress(sqlite3.Error):
            for row in source.execute(f"SELECT * FROM {table}{order}"):
                destination.execute(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
            break
    return destination.total_changes - initial_change_count


def encode_text(text: str) -> bytes:
    """Return `text` as the bytes to store. Unlike a TEXT value, they can hold a lone surrogate."""
    return text.encode("utf-8", "surrogatepass")
