"""Prints planned edits of other programs' settings, asks for confirmation, and applies them."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from squeezr_addons.cli.output import exit_on_problems, print_lines
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import get_home_directory

if TYPE_CHECKING:
    from squeezr_addons.clients.base import Changes
    from squeezr_addons.edits.journal import AnyEdit, Journal

type ChangesByOwner = Mapping[str, Changes]


def require_confirmation(question: str = "Go ahead?") -> None:
    """Return if the user answers `question` with yes, and otherwise end the command with status 1."""
    try:
        is_confirmed = typer.confirm(question)
    except typer.Abort:
        if sys.stdin.isatty():
            raise
        raise SqueezrError("standard input has no answer, so nothing was changed. Add --yes to go ahead") from None
    if not is_confirmed:
        raise typer.Abort


def apply_changes(
    requested: ChangesByOwner, *, dry_run: bool, yes: bool = True, undo_command: str = "", notes: Sequence[str] = ()
) -> None:
    """Print the plan for `requested` and `notes`, and apply it unless `dry_run` is set. Ask first unless `yes` is set.

    Exits with status 1 if an edit fails.
    """
    from squeezr_addons.edits.journal import Journal

    journal = Journal(get_home_directory())
    has_changes = print_plan(journal, requested)
    print_lines(*notes)
    if not dry_run:
        if has_changes and not yes:
            require_confirmation()
        for owner, edits in requested.items():
            journal.sync_edits(owner, edits)
    print_preserved_paths(journal)
    if has_changes and not dry_run and not journal.errors:
        print_lines("Done. Restart any tool that is open.")
        if undo_command:
            print_lines(f"`{undo_command}` undoes it.")
    exit_on_problems(journal.errors)


def print_plan(journal: "Journal", requested: ChangesByOwner) -> bool:
    """Print the edits to undo and to apply so that `journal` matches `requested`. Return True if there are any."""
    requested_edits = [edit for edits in requested.values() for edit in edits]
    obsolete_edits = [
        entry.edit
        for entry in journal.list_entries()
        if entry.owners <= requested.keys() and entry.edit not in requested_edits
    ]
    pending_edits = journal.list_pending_edits(requested_edits)
    # An entry that replaces an obsolete one with the same marker looks applied until that is undone.
    obsolete_locations = set(map(_get_location, obsolete_edits))
    pending_edits += [edit for edit in requested_edits if _get_location(edit) in obsolete_locations]
    print_edits(obsolete_edits, is_undo=True)
    print_edits(pending_edits)
    if not obsolete_edits and not pending_edits:
        print_lines("No setting needs to change.")
    return bool(obsolete_edits or pending_edits)


def _get_location(edit: "AnyEdit") -> object:
    """Return what identifies the setting that `edit` changes, whatever its value."""
    from squeezr_addons.edits.operations import AddItem, SetKey

    if isinstance(edit, AddItem | SetKey):
        return edit.path, edit.keys, edit.marker
    return edit


def print_edits(edits: Sequence["AnyEdit"], *, is_undo: bool = False) -> None:
    """Print what applying or undoing `edits` does, grouping the targets whose edits have the same summaries."""
    if edits:
        print_lines("To undo:" if is_undo else "To do:")
    targets_by_summaries: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for target in dict.fromkeys(edit.target for edit in edits):
        target_edits = [edit for edit in edits if edit.target == target]
        summaries = tuple(dict.fromkeys(edit.undo_summary if is_undo else edit.summary for edit in target_edits))
        targets_by_summaries[summaries].append(target)
    for summaries, targets in targets_by_summaries.items():
        print_lines(*(f"  {_abbreviate_home(target)}" for target in targets))
        print_lines(*(f"    {line}" for summary in summaries for line in summary.splitlines()))


def print_preserved_paths(journal: "Journal") -> None:
    for path in journal.modified_paths:
        print_lines(f"{_abbreviate_home(path)} stays, since you have changed it.")


def _abbreviate_home(target: str) -> str:
    """Return `target` with a leading home directory replaced by `~`."""
    path = Path(target)
    if path.is_relative_to(Path.home()):
        return f"~/{path.relative_to(Path.home()).as_posix()}"
    return target
