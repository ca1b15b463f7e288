"""Splits, edits and joins JSON as bytes, so that unedited values stay byte for byte the same."""

import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

type Json = Any
type Fragment = bytes | msgspec.Raw
type Path = tuple[str | int, ...]
type Edit = tuple[Path, Fragment | None]

MAX_DEPTH = 256

# Python's limit for converting a string to an integer.
_MAX_INTEGER_DIGITS = 4300
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
# msgspec rejects lone surrogates, so their escapes are masked while it splits.
_SURROGATE_MASKS = [(escape, b"\\/" + secrets.token_hex(12).encode()) for escape in (b"\\ud", b"\\uD")]


class TooDeepError(Exception):
    def __init__(self) -> None:
        super().__init__(f"the JSON is nested more than {MAX_DEPTH} levels deep")


def decode_json(raw: Fragment | str) -> Json:
    """Return the value of `raw`, for reading only: numbers may be rounded, so never forward the result."""
    try:
        return msgspec.json.decode(raw)
    except ValueError:
        return json.loads(raw if isinstance(raw, str) else bytes(raw), parse_int=_parse_integer)


def get_nested_value(value: Json, *keys: str) -> Json:
    """Return the value at the path `keys` in nested dictionaries, or None if there is none."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def encode_json(value: Json, *, sort_keys: bool = False) -> bytes:
    try:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
    except UnicodeEncodeError:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
        return text.encode("utf-8", "backslashreplace")


def split_object(raw: Fragment) -> dict[str, Fragment]:
    """Return the members of an object with their values unparsed. Raise ValueError if `raw` is not an object."""
    try:
        return _OBJECT_DECODER.decode(raw)  # type: ignore[return-value]
    except msgspec.DecodeError:
        masked = _OBJECT_DECODER.decode(_mask_surrogates(raw))
        return {_unmask_key(key): _unmask_surrogates(value) for key, value in masked.items()}


def split_array(raw: Fragment) -> list[Fragment]:
    """Return the unparsed elements of an array. Raise ValueError if `raw` is not an array."""
    try:
        return _ARRAY_DECODER.decode(raw)  # type: ignore[return-value]
    except msgspec.DecodeError:
        return [_unmask_surrogates(value) for value in _ARRAY_DECODER.decode(_mask_surrogates(raw))]


def join_object(values: Mapping[str, Fragment]) -> bytes:
    parts: list[Fragment] = [b"{"]
    separator = b""
    for key, value in values.items():
        parts += (separator, encode_json(key), b":", value)
        separator = b","
    parts.append(b"}")
    return b"".join(parts)


def join_array(values: Iterable[Fragment]) -> bytes:
    parts = list(values) or [b""]
    # Adding the brackets after the join would copy the whole array again.
    parts[0] = b"".join((b"[", parts[0]))
    parts[-1] = b"".join((parts[-1], b"]"))
    return b",".join(parts)


def apply_edits(raw: Fragment, edits: Sequence[Edit]) -> Fragment:
    """Return `raw` with each edit's value set at its path. A value of None removes an object's member."""
    edits_by_key: dict[str | int, list[Edit]] = {}
    for path, value in edits:
        if not path:
            return value or b"null"
        edits_by_key.setdefault(path[0], []).append((path[1:], value))
    if not edits_by_key:
        return raw

    first_path, _ = edits[0]
    is_object = isinstance(first_path[0], str)
    children: Any = split_object(raw) if is_object else split_array(raw)
    for key, child_edits in edits_by_key.items():
        if child_edits == [((), None)]:
            del children[key]
        elif is_object:
            children[key] = apply_edits(children.get(key, b"{}"), child_edits)
        else:
            children[key] = apply_edits(children[key], child_edits)
    return join_object(children) if is_object else join_array(children)


def check_depth(value: Json, depth: int) -> None:
    """Raise TooDeepError if `value`, which is inside `depth` containers, is nested deeper than MAX_DEPTH."""
    level = [value]
    while True:
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        depth += 1
        if depth > MAX_DEPTH:
            raise TooDeepError
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]


def _parse_integer(digits: str) -> int | str:
    if len(digits) < _MAX_INTEGER_DIGITS:
        return int(digits)
    return digits


def _mask_surrogates(raw: Fragment) -> bytes:
    data = bytes(raw)
    for escape, mask in _SURROGATE_MASKS:
        data = data.replace(escape, mask)
    return data


def _unmask_surrogates(raw: Fragment) -> bytes:
    data = bytes(raw)
    for escape, mask in _SURROGATE_MASKS:
        data = data.replace(mask, escape)
    return data


def _unmask_key(key: str) -> Json:
    """Return the original of an object key that was decoded from masked JSON."""
    masked = encode_json(key).replace(b"/", b"\\/")
    return decode_json(_unmask_surrogates(masked))
