"""The kinds of reversible edit. Their tags and encoded field names are stored in `changes.json`."""

import hashlib
import json
import re
import shlex
from bisect import bisect_left
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from squeezr_addons.config.loader import USER_FILE, validate_values
from squeezr_addons.config.schema import Settings
from squeezr_addons.edits import formats
from squeezr_addons.edits.files import decode_text, encode_text_like, read_file_bytes, read_file_text, replace_file
from squeezr_addons.edits.formats import KeyPath
from squeezr_addons.errors import SqueezrError
from squeezr_addons.rawjson import get_nested_value
from squeezr_addons.system import run_program, try_run_program

_COMMAND_TIMEOUT_SECONDS = 300  # the command may prompt for a password
_WINDOWS_ENVIRONMENT_KEY = r"HKCU\Environment"


class UndoData(Struct, omit_defaults=True):
    previous: Any = None
    """The state before the edit, in a format that the edit's class defines."""
    digest: str = ""
    """The SHA-256 of the file after the edit. While it matches, `splice` restores the original bytes."""
    splice: tuple[int, int, bytes] = (0, 0, b"")


class Edit(Struct, frozen=True, tag=True):
    @property
    def target(self) -> str:
        """The path of the edited file, or the program that applies the edit."""
        raise NotImplementedError

    @property
    def summary(self) -> str:
        """A description for the user."""
        raise NotImplementedError

    @property
    def undo_summary(self) -> str:
        """A description of `undo_edit` for the user."""
        raise NotImplementedError

    def is_applied(self) -> bool | None:
        """Return whether the edit is in effect, or None if only the journal knows."""
        return None

    def prepare_edit(self) -> tuple[UndoData, Callable[[], object]]:
        """Return the undo data and a function that applies the edit. Nothing is modified until that is called."""
        raise NotImplementedError

    def undo_edit(self, undo_data: UndoData) -> None:
        """Revert the edit, preserving whatever the user has modified since."""
        raise NotImplementedError


class FileEdit(Edit, frozen=True):
    path: str

    @property
    def target(self) -> str:
        return self.path

    def is_applied_to(self, text: str) -> bool:
        raise NotImplementedError

    def apply_text_edit(self, text: str) -> tuple[str, Any]:
        """Return the edited text and the `previous` argument for `revert_text_edit`."""
        raise NotImplementedError

    def revert_text_edit(self, text: str, previous: Any) -> str:
        raise NotImplementedError

    def is_applied(self) -> bool:
        return self.is_applied_to(read_file_text(Path(self.path)))

    def prepare_edit(self) -> tuple[UndoData, Callable[[], object]]:
        path = Path(self.path)
        original = read_file_bytes(path)
        text, previous = self.apply_text_edit(decode_text(original))
        edited = encode_text_like(original, text)

        def write_file() -> None:
            if read_file_bytes(path) != original:  # a running client may save its settings at any time
                raise ValueError("another program has just changed it; run this again")
            replace_file(path, edited)

        return UndoData(previous, _compute_digest(edited), _compute_splice(edited, original)), write_file

    def undo_edit(self, undo_data: UndoData) -> None:
        path = Path(self.path)
        data = read_file_bytes(path)
        if _compute_digest(data) == undo_data.digest:
            start, end, replacement = undo_data.splice
            replace_file(path, data[:start] + replacement + data[end:])
            return
        text = decode_text(data)
        if self.is_applied_to(text):
            replace_file(path, encode_text_like(data, self.revert_text_edit(text, undo_data.previous)))


class _SettingsEdit(FileEdit, frozen=True):
    """An edit of the value at `keys` in a JSON or TOML file."""

    keys: tuple[str, ...]
    value: Any
    marker: str = msgspec.field(default="", name="mark")
    """A value that contains this text counts as ours, even if a client has added fields to it."""

    def _is_own_value(self, value: Any) -> bool:
        return bool(value == self.value or (self.marker and self.marker in json.dumps(value, default=str)))

    def _count_existing_keys(self, settings: Any) -> int:
        """Return the length of the longest prefix of `keys` that exists in `settings`."""
        for depth, key in enumerate(self.keys):
            if not isinstance(settings, dict):
                raise ValueError(f"{'.'.join(self.keys[:depth])} must be a table, got {type(settings).__name__}")
            if key not in settings:
                return depth
            settings = settings[key]
        return len(self.keys)

    def _set_value(self, text: str, value: Any) -> str:
        """Return `text` with `value` at `keys`, creating the missing parent tables."""
        depth = min(self._count_existing_keys(_parse_settings(self.path, text)) + 1, len(self.keys))
        for key in reversed(self.keys[depth:]):
            value = {key: value}
        return self._insert_value(text, self.keys[:depth], value)

    def _insert_value(self, text: str, keys: KeyPath, value: Any) -> str:
        """Return `text` with `value` at `keys`. The parent must exist; if it is a list, `value` is appended."""
        expected = _parse_settings(self.path, text)
        parent = formats.get_parent_container(expected, keys)
        if isinstance(parent, list):
            parent.append(value)
        else:
            parent[keys[-1]] = value
        edited = _get_format(self.path).set_value(text, keys, value)
        self._verify_text(edited, expected)
        return edited

    def _delete_value(self, text: str, keys: KeyPath) -> str:
        expected = _parse_settings(self.path, text)
        del formats.get_parent_container(expected, keys)[keys[-1]]
        edited = _get_format(self.path).delete_value(text, keys)
        self._verify_text(edited, expected)
        return edited

    def _verify_text(self, text: str, expected: Any) -> None:
        """Raise `ValueError` unless `text` parses to `expected`."""
        if _drop_empty_tables(_parse_settings(self.path, text)) != _drop_empty_tables(expected):
            raise ValueError(f"{'.'.join(self.keys)} cannot be edited without changing other settings")

    def _prune_empty_containers(self, text: str, depth: int) -> str:
        """Return `text` without the containers below `depth`, which the edit created, if they are empty again."""
        for length in range(len(self.keys), depth, -1):
            if get_nested_value(_parse_settings(self.path, text), *self.keys[:length]) in ({}, []):
                text = self._delete_value(text, self.keys[:length])
        return text


class SetKey(_SettingsEdit, frozen=True):
    """Sets the key at `keys` to `value`."""

    @property
    def summary(self) -> str:
        if isinstance(self.value, str):
            return f"set {'.'.join(self.keys)} to {self.value}"
        return f"set {'.'.join(self.keys)}"

    @property
    def undo_summary(self) -> str:
        return f"remove Squeezr's value of {'.'.join(self.keys)}"

    def is_applied_to(self, text: str) -> bool:
        return self._is_own_value(get_nested_value(_parse_settings(self.path, text), *self.keys))

    def apply_text_edit(self, text: str) -> tuple[str, Any]:
        settings = _parse_settings(self.path, text)
        previous = [self._count_existing_keys(settings), get_nested_value(settings, *self.keys)]
        return self._set_value(text, self.value), previous

    def revert_text_edit(self, text: str, previous: Any) -> str:
        depth, previous_value = previous
        if depth == len(self.keys):
            return self._set_value(text, previous_value)
        return self._prune_empty_containers(self._delete_value(text, self.keys), depth)


class AddItem(_SettingsEdit, frozen=True):
    """Appends `value` to the list at `keys`."""

    @property
    def summary(self) -> str:
        return f"add {self.marker or self.value} to {'.'.join(self.keys)}"

    @property
    def undo_summary(self) -> str:
        return f"remove {self.marker or self.value} from {'.'.join(self.keys)}"

    def is_applied_to(self, text: str) -> bool:
        return any(map(self._is_own_value, self._get_items(text)))

    def apply_text_edit(self, text: str) -> tuple[str, Any]:
        depth = self._count_existing_keys(_parse_settings(self.path, text))
        if depth < len(self.keys):
            return self._set_value(text, [self.value]), depth
        index = len(self._get_items(text))
        return self._insert_value(text, (*self.keys, index), self.value), depth

    def revert_text_edit(self, text: str, previous: Any) -> str:
        index = [self._is_own_value(item) for item in self._get_items(text)].index(True)
        return self._prune_empty_containers(self._delete_value(text, (*self.keys, index)), depth=previous)

    def _get_items(self, text: str) -> list[Any]:
        settings = _parse_settings(self.path, text)
        if self._count_existing_keys(settings) < len(self.keys):
            return []
        items = get_nested_value(settings, *self.keys)
        if not isinstance(items, list):
            raise ValueError(f"{'.'.join(self.keys)} must be a list, got {type(items).__name__}")
        return items


class AddTextBlock(FileEdit, frozen=True, tag="Block"):
    """Appends `lines` to a text file, between two delimiter comments that contain `name`."""

    name: str
    lines: tuple[str, ...]

    @property
    def summary(self) -> str:
        if self.path.endswith(".md"):
            return "add a block of rules"
        return "\n  ".join(("add", *self.lines))

    @property
    def undo_summary(self) -> str:
        return "remove Squeezr's block"

    def is_applied_to(self, text: str) -> bool:
        return bool(self._compile_pattern().search(text))

    def is_applied_verbatim(self) -> bool:
        """Return True if the file has the block, and the block contains all of `lines`."""
        match = self._compile_pattern().search(read_file_text(Path(self.path)))
        return match is not None and set(self.lines) <= set(match[1].splitlines())

    def apply_text_edit(self, text: str) -> tuple[str, Any]:
        begin, end = self._get_delimiters()
        if self.is_applied_to(text):
            raise ValueError(f"holds a block of another Squeezr; delete `{begin}` to `{end}` and run this again")
        if text and not text.endswith("\n"):
            text += "\n"
        return text + "".join(f"{line}\n" for line in (begin, *self.lines, end)), None

    def revert_text_edit(self, text: str, previous: Any) -> str:
        """Return `text` without the block, keeping the lines that the user added inside it."""

        def extract_user_lines(match: re.Match[str]) -> str:
            lines = match[1].splitlines(keepends=True)
            return "".join(line for line in lines if line.rstrip("\r\n") not in self.lines)

        return self._compile_pattern().sub(extract_user_lines, text)

    def _get_delimiters(self) -> tuple[str, str]:
        template = "<!-- {} -->" if self.path.endswith(".md") else "# {}"
        return template.format(f"{self.name}: begin"), template.format(f"{self.name}: end")

    def _compile_pattern(self) -> re.Pattern[str]:
        begin, end = map(re.escape, self._get_delimiters())
        return re.compile(rf"^{begin}\r?\n(.*?)^{end}\r?$\n?", re.MULTILINE | re.DOTALL)


class CreateFile(FileEdit, frozen=True, tag="OwnFile"):
    """Writes `text` to a file that is missing or empty."""

    text: str

    @property
    def summary(self) -> str:
        return "write this file"

    @property
    def undo_summary(self) -> str:
        return "remove this file"

    def is_applied_to(self, text: str) -> bool:
        return text == self.text

    def apply_text_edit(self, text: str) -> tuple[str, Any]:
        if text:
            raise ValueError("holds other text than Squeezr would write; move it away and run this again")
        return self.text, None

    def revert_text_edit(self, text: str, previous: Any) -> str:
        return ""


class RunCommand(Edit, frozen=True, tag="Command"):
    """An edit that an external program applies."""

    apply_command: tuple[str, ...] = msgspec.field(name="do")
    undo_command: tuple[str, ...] = msgspec.field(name="reverse")
    check_command: tuple[str, ...] = msgspec.field(default=(), name="test")
    """Exits with status 0 while the edit is in effect."""

    @property
    def target(self) -> str:
        return self.apply_command[0]

    @property
    def summary(self) -> str:
        return f"run {shlex.join(self.apply_command)}"

    @property
    def undo_summary(self) -> str:
        return f"run {shlex.join(self.undo_command)}"

    def is_applied(self) -> bool | None:
        if not self.check_command:
            return None
        return try_run_program(self.check_command)

    def prepare_edit(self) -> tuple[UndoData, Callable[[], object]]:
        return UndoData(), lambda: run_program(self.apply_command, _COMMAND_TIMEOUT_SECONDS)

    def undo_edit(self, undo_data: UndoData) -> None:
        if self.is_applied() is not False:
            run_program(self.undo_command, _COMMAND_TIMEOUT_SECONDS)


class SetSessionVariable(Edit, frozen=True, tag="SessionVariable"):
    """Sets an environment variable for the programs that the desktop session starts."""

    program: Literal["launchctl", "setx"]
    name: str
    value: str

    @property
    def target(self) -> str:
        return self.program

    @property
    def summary(self) -> str:
        return f"set {self.name} to {self.value}"

    @property
    def undo_summary(self) -> str:
        return f"remove Squeezr's value of {self.name}"

    def is_applied(self) -> bool:
        return self._get_value() == self.value

    def prepare_edit(self) -> tuple[UndoData, Callable[[], object]]:
        return UndoData(self._get_value()), lambda: self._set_value(self.value)

    def undo_edit(self, undo_data: UndoData) -> None:
        if self.is_applied():
            self._set_value(undo_data.previous)

    def _get_value(self) -> str:
        try:
            if self.program == "launchctl":
                return run_program(["launchctl", "getenv", self.name]).strip()
            output = run_program(["reg", "query", _WINDOWS_ENVIRONMENT_KEY, "/v", self.name])
        except SqueezrError:  # both programs report an unset variable as a failure
            return ""
        return re.split(r"REG_(?:EXPAND_)?SZ", output, maxsplit=1)[-1].strip()

    def _set_value(self, value: str) -> None:
        """Set the variable, or unset it if `value` is empty."""
        if self.program == "launchctl" and value:
            run_program(["launchctl", "setenv", self.name, value])
        elif self.program == "launchctl":
            run_program(["launchctl", "unsetenv", self.name])
        elif value:
            run_program(["setx", self.name, value])
        else:
            run_program(["reg", "delete", _WINDOWS_ENVIRONMENT_KEY, "/v", self.name, "/f"])


def read_settings(path: Path) -> dict[str, Any]:
    """Return the parsed JSON or TOML file at `path`, or {} if it does not exist."""
    try:
        return dict(_parse_settings(str(path), read_file_text(path)))
    except (OSError, ValueError) as error:
        raise SqueezrError(f"{path}: {error}") from None


def set_config_values(home: Path, section: str, values: Mapping[str, Any]) -> None:
    """Write `values` to `section` of the user's squeezr.toml, keeping its comments. All are validated first."""
    path = home / USER_FILE
    ((section, validated_values),) = validate_values({section: values}, Settings, "the new value").items()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    for key, value in validated_values.items():
        settings = read_settings(path)
        section_key = _find_key_spelling(settings, section)
        keys = (section_key, _find_key_spelling(settings.get(section_key, {}), key))
        try:
            json_value = msgspec.json.decode(msgspec.json.encode(value))
            _, write_file = SetKey(str(path), keys, json_value).prepare_edit()
            write_file()
        except (OSError, ValueError) as error:
            raise SqueezrError(f"{path}: {error}") from None


def _find_key_spelling(table: Mapping[str, Any], name: str) -> str:
    """Return the key of `table` that equals `name` apart from case and hyphens, or else `name`."""
    return next((key for key in table if key.lower().replace("-", "_") == name), name)


def _get_format(path: str) -> formats.SettingsFormat:
    return formats.TOML if path.endswith(".toml") else formats.JSONC


def _parse_settings(path: str, text: str) -> Any:
    try:
        settings = _get_format(path).parse(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot be parsed: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"expected a JSON object, got {type(settings).__name__}")
    return settings


def _drop_empty_tables(value: Any) -> Any:
    """Return `value` without empty tables, recursively. In TOML, a parent table disappears with its last child."""
    if not isinstance(value, dict):
        return value
    children = {key: _drop_empty_tables(child) for key, child in value.items()}
    return {key: child for key, child in children.items() if child != {}}


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _compute_splice(edited: bytes, original: bytes) -> tuple[int, int, bytes]:
    """Return `(start, end, replacement)` such that replacing `edited[start:end]` gives `original`.

    Only the differing range is stored, since the rest of a settings file can contain API keys.
    """
    prefix_length = _get_common_prefix_length(edited, original)
    suffix_length = _get_common_prefix_length(edited[prefix_length:][::-1], original[prefix_length:][::-1])
    return prefix_length, len(edited) - suffix_length, original[prefix_length : len(original) - suffix_length]


def _get_common_prefix_length(left: bytes, right: bytes) -> int:
    lengths = range(1, min(len(left), len(right)) + 1)
    return bisect_left(lengths, True, key=lambda length: left[:length] != right[:length])
