"""The undo log of every edit that Squeezr has made outside its home directory, with the owners of each.

An edit is logged before it is applied, so that it can be undone after a crash. Edits are undone in reverse order,
which restores a file byte for byte unless something else has modified it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from squeezr_addons.edits.files import is_nonempty_file, read_file_bytes
from squeezr_addons.edits.operations import (
    AddItem,
    AddTextBlock,
    CreateFile,
    FileEdit,
    RunCommand,
    SetKey,
    SetSessionVariable,
    UndoData,
)
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import acquire_file_lock, write_private_file

JOURNAL_FILE = "changes.json"
EDIT_ERRORS = (OSError, ValueError, SqueezrError)
_EMPTY_CONTENTS = re.compile(rb"\s*(\{\s*\}\s*)?")

type AnyEdit = SetKey | AddItem | AddTextBlock | CreateFile | RunCommand | SetSessionVariable


class JournalEntry(msgspec.Struct):
    edit: AnyEdit = msgspec.field(name="change")
    undo_data: UndoData = msgspec.field(name="receipt")
    owners: set[str]


class _JournalFile(msgspec.Struct):
    entries: list[JournalEntry] = msgspec.field(default=[], name="records")
    created_paths: set[str] = msgspec.field(default=set(), name="created")
    """The files and directories that did not exist before an edit."""


class Journal:
    """Applies and undoes edits. An edit that fails is skipped and reported in `errors`."""

    def __init__(self, home: Path) -> None:
        self._path = home / JOURNAL_FILE
        self._contents = self._read_file()
        self.errors: list[str] = []
        self.modified_paths: list[str] = []
        """Files that Squeezr created and that an undo did not delete, because the user has modified them."""

    def list_entries(self, owner_filter: Callable[[str], bool] = bool) -> list[JournalEntry]:
        """Return the entries with an owner that passes `owner_filter`."""
        return [entry for entry in self._contents.entries if any(map(owner_filter, entry.owners))]

    def list_pending_edits(self, edits: Iterable[AnyEdit]) -> list[AnyEdit]:
        """Return those of `edits` that are not applied yet and can be."""
        pending_edits = []
        for edit in edits:
            try:
                if self._is_applied(edit):
                    continue
                if not any(entry.edit.target == edit.target for entry in self._contents.entries):
                    edit.prepare_edit()  # raises if the edit cannot be applied
            except EDIT_ERRORS as error:
                self._add_error(edit, error)
            else:
                pending_edits.append(edit)
        return pending_edits

    def sync_edits(self, owner: str, edits: Sequence[AnyEdit]) -> None:
        """Make `edits` the only edits of `owner`: release its other ones, and apply those that are missing."""
        with self._open_transaction():
            self._release_edits(lambda name, edit: name == owner and edit not in edits)
            for edit in edits:
                try:
                    self._apply_edit(owner, edit)
                except EDIT_ERRORS as error:
                    self._add_error(edit, error)

    def undo_edits(self, owner_filter: Callable[[str], bool] = bool) -> None:
        """Remove the owners that pass `owner_filter`, and undo each edit that has no owner left."""
        if self._path.exists():
            with self._open_transaction():
                self._release_edits(lambda name, _: owner_filter(name))

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        """Lock and reload the journal, which another process may have changed since it was read. Save it on exit."""
        with acquire_file_lock(self._path.with_suffix(".lock")):
            self._contents = self._read_file()
            yield
            self._remove_empty_paths()
            self._write_file()

    def _find_entry(self, edit: AnyEdit) -> JournalEntry | None:
        return next((entry for entry in self._contents.entries if entry.edit == edit), None)

    def _is_applied(self, edit: AnyEdit) -> bool:
        is_logged = self._find_entry(edit) is not None
        if isinstance(edit, AddTextBlock) and not is_logged:
            return edit.is_applied_verbatim()  # a block with other lines has an outdated port or route
        is_applied = edit.is_applied()
        if is_applied is None:
            return is_logged
        return is_applied

    def _apply_edit(self, owner: str, edit: AnyEdit) -> None:
        entry = self._find_entry(edit)
        if self._is_applied(edit):
            if entry:  # without an entry, the user made this edit, and it must never be undone
                entry.owners.add(owner)
            return
        undo_data, commit_edit = edit.prepare_edit()
        if isinstance(edit, FileEdit):
            target = Path(edit.path).resolve()
            self._contents.created_paths |= {str(path) for path in (target, *target.parents) if not path.exists()}
        entries = self._contents.entries
        owners = {owner}
        if entry:
            owners |= entry.owners
            entries.remove(entry)
        entries.append(JournalEntry(edit, undo_data, owners))
        self._write_file()
        try:
            commit_edit()
        except EDIT_ERRORS:
            entries.pop()
            raise

    def _release_edits(self, should_release: Callable[[str, AnyEdit], bool]) -> None:
        """Remove each owner for which `should_release(owner, edit)` is true, and undo the edits that have none left."""
        for entry in self._contents.entries[::-1]:
            edit = entry.edit
            remaining_owners = {owner for owner in entry.owners if not should_release(owner, edit)}
            if remaining_owners:
                entry.owners = remaining_owners
                continue
            try:
                edit.undo_edit(entry.undo_data)
            except EDIT_ERRORS as error:
                self._add_error(edit, error)
                continue
            self._contents.entries.remove(entry)
            if isinstance(edit, CreateFile) and is_nonempty_file(Path(edit.path)):
                self.modified_paths.append(edit.path)

    def _remove_empty_paths(self) -> None:
        """Delete the files and directories that edits created, if they are empty again."""
        for name in sorted(self._contents.created_paths, reverse=True):
            path = Path(name)
            with suppress(*EDIT_ERRORS):
                if path.is_dir():
                    path.rmdir()
                elif _EMPTY_CONTENTS.fullmatch(read_file_bytes(path)):
                    path.unlink()
            if not path.exists():
                self._contents.created_paths.remove(name)

    def _read_file(self) -> _JournalFile:
        try:
            return msgspec.json.decode(read_file_bytes(self._path) or b"{}", type=_JournalFile)
        except EDIT_ERRORS as error:
            raise SqueezrError(f"{self._path}, the journal of Squeezr's edits, is corrupt: {error}") from None

    def _write_file(self) -> None:
        if self._contents.entries:
            write_private_file(self._path, msgspec.json.format(msgspec.json.encode(self._contents)).decode())
        else:
            self._path.unlink(missing_ok=True)

    def _add_error(self, edit: AnyEdit, error: Exception) -> None:
        message = f"{edit.target} is left as it is: {error}"
        if message not in self.errors:
            self.errors.append(message)
