"""Sets and deletes single values in JSONC (JSON with comments and trailing commas) and TOML, keeping all other text."""

import json
import re
import tomllib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tomlkit

type KeyPath = Sequence[str | int]

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])", re.DOTALL)
_TOKEN_START = re.compile(r"[^\s,:]")
_INDENT = re.compile(r"[ \t]*")
_DECODER = json.JSONDecoder()


class SettingsFormat(NamedTuple):
    parse: Callable[[str], Any]
    set_value: Callable[[str, KeyPath, Any], str]
    delete_value: Callable[[str, KeyPath], str]


class _Entry(NamedTuple):
    """The key or index of an object member or array item, and its offsets in the text."""

    key: str | int
    start: int
    value_start: int
    end: int


class _Container:
    """The entries of the JSONC object or array at `keys`. `start` and `end` are the offsets of its brackets."""

    def __init__(self, text: str, keys: KeyPath) -> None:
        self._uncommented_text = _mask_matches(_COMMENT, text)
        self._strict_text = _mask_matches(_TRAILING_COMMA, self._uncommented_text)
        self._parse_entries(self._find_next_token(0))
        for key in keys:
            self._parse_entries(self.entries[self.find_index(key)].value_start)

    def find_index(self, key: str | int) -> int:
        """Return the index of the last entry with `key`, or -1 if there is none."""
        return max((index for index, entry in enumerate(self.entries) if entry.key == key), default=-1)

    def find_comma_after(self, entry: _Entry) -> int:
        """Return the offset of the comma after `entry`, or -1 if there is none."""
        return self._uncommented_text.find(",", entry.end, self._find_next_token(entry.end))

    def _parse_entries(self, start: int) -> None:
        self.start = start
        self.entries: list[_Entry] = []
        is_object = self._strict_text[start] == "{"
        offset = self._find_next_token(start + 1)
        while self._strict_text[offset] not in "}]":
            if is_object:
                key, key_end = _DECODER.raw_decode(self._strict_text, offset)
                value_start = self._find_next_token(key_end)
            else:
                key = len(self.entries)
                value_start = offset
            _, value_end = _DECODER.raw_decode(self._strict_text, value_start)
            self.entries.append(_Entry(key, offset, value_start, value_end))
            offset = self._find_next_token(value_end)
        self.end = offset

    def _find_next_token(self, offset: int) -> int:
        match = _TOKEN_START.search(self._strict_text, offset)
        assert match
        return match.start()


def get_parent_container(document: Any, keys: KeyPath) -> Any:
    """Return the table or list in `document` that the last of `keys` refers into."""
    for key in keys[:-1]:
        document = document[key]
    return document


def parse_jsonc(text: str) -> Any:
    strict_text = _mask_matches(_TRAILING_COMMA, _mask_matches(_COMMENT, text))
    return json.loads(strict_text.rstrip() or "{}")


def set_jsonc_value(text: str, keys: KeyPath, value: Any) -> str:
    """Return `text` with the value at `keys` replaced, or appended to its container, which must exist."""
    if not _mask_matches(_COMMENT, text).strip():
        if text and not text.endswith("\n"):
            text += "\n"
        text += "{}\n"
    container = _Container(text, keys[:-1])
    index = container.find_index(keys[-1])
    if index < 0:
        return _append_entry(text, container, keys[-1], value)
    entry = container.entries[index]
    formatted_value = _format_value(value, text, _get_line_indent(text, entry.start))
    return text[: entry.value_start] + formatted_value + text[entry.end :]


def delete_jsonc_value(text: str, keys: KeyPath) -> str:
    """Return `text` without the entry at `keys`, its comma, and its line if that has nothing else."""
    container = _Container(text, keys[:-1])
    index = container.find_index(keys[-1])
    entry = container.entries[index]
    comma_offset = container.find_comma_after(entry)
    if comma_offset < 0 and index:
        comma_offset = container.find_comma_after(container.entries[index - 1])
    if comma_offset >= 0:
        # A placeholder keeps the offsets valid. Valid JSON contains no NUL.
        text = text[:comma_offset] + "\0" + text[comma_offset + 1 :]
    prefix = text[: entry.start].rstrip(" \t")
    suffix = text[entry.end :].removeprefix("\0")
    if prefix.endswith("\n"):
        prefix = prefix[:-1] if suffix.startswith("\n") else text[: entry.start]
    if len(container.entries) == 1 and len(prefix) == container.start + 1 and suffix.lstrip()[0] in "}]":
        suffix = suffix.lstrip()
    return (prefix + suffix).replace("\0", "")


def _append_entry(text: str, container: _Container, key: str | int, value: Any) -> str:
    """Return `text` with a new last entry in `container`, formatted like the existing ones."""
    offset = len(text[: container.end].rstrip())  # after any comment at the end of the container
    key_text = f"{json.dumps(key, ensure_ascii=False)}: " if isinstance(key, str) else ""
    if not container.entries:
        outer_indent = _get_line_indent(text, container.start)
        indent = outer_indent + _detect_indent_unit(text)
        entry_text = f"\n{indent}{key_text}{_format_value(value, text, indent)}"
        if "\n" not in text[offset : container.end]:
            entry_text += f"\n{outer_indent}"
        return text[:offset] + entry_text + text[offset:]
    first = container.entries[0]
    last = container.entries[-1]
    if "\n" in text[container.start : first.start] or "\n" in text[last.end : container.end]:
        indent = _get_line_indent(text, last.start)
        entry_text = f"\n{indent}{key_text}{_format_value(value, text, indent)}"
    else:
        entry_text = f" {key_text}{json.dumps(value, ensure_ascii=False)}"
    if container.find_comma_after(last) >= 0:
        return f"{text[:offset]}{entry_text},{text[offset:]}"
    return f"{text[: last.end]},{text[last.end : offset]}{entry_text}{text[offset:]}"


def _format_value(value: Any, text: str, indent: str) -> str:
    """Return `value` as JSON in the indentation style of `text`, for a line that starts with `indent`."""
    return json.dumps(value, indent=_detect_indent_unit(text), ensure_ascii=False).replace("\n", f"\n{indent}")


def _detect_indent_unit(text: str) -> str:
    match = re.search(r'\n([ \t]+)"', text)
    return match[1] if match else "  "


def _get_line_indent(text: str, offset: int) -> str:
    match = _INDENT.match(text, text.rfind("\n", 0, offset) + 1)
    assert match
    return match[0]


def _mask_matches(pattern: re.Pattern[str], text: str) -> str:
    """Return `text` with the matches of `pattern` outside strings replaced by spaces, which preserves offsets."""
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def set_toml_value(text: str, keys: KeyPath, value: Any) -> str:
    """Return `text` with `value` at `keys`. The parent table must exist."""
    document = tomlkit.parse(text)
    table = get_parent_container(document, keys)
    if len(keys) == 1 and keys[0] not in table and not isinstance(value, dict):
        # A new top-level key goes first, where it separates no comment from its table, but after a schema directive.
        offset = text.find("\n") + 1 if text.startswith("#:") else 0
        return text[:offset] + tomlkit.dumps({str(keys[0]): value}) + text[offset:]
    table[keys[-1]] = value
    return document.as_string()


def delete_toml_value(text: str, keys: KeyPath) -> str:
    document = tomlkit.parse(text)
    del get_parent_container(document, keys)[keys[-1]]
    edited = document.as_string()
    # Deleting the last table leaves the blank line that preceded it.
    if edited.endswith("\n\n") and not text.endswith("\n\n"):
        return edited[:-1]
    return edited


JSONC = SettingsFormat(parse_jsonc, set_jsonc_value, delete_jsonc_value)
TOML = SettingsFormat(tomllib.loads, set_toml_value, delete_toml_value)
