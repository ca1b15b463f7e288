"""Samples JSON: omits the typical items of long arrays. Every other item stays whole."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from squeezr_addons.compression import text_scan, validation
from squeezr_addons.compression.lossy.excerpt import (
    RuleContext,
    find_categories,
    find_numeric_outliers,
    format_label_counts,
)
from squeezr_addons.compression.text_scan import count_items

_MIN_ARRAY_ITEMS = 20
_HEAD_ITEMS = 5
_TAIL_ITEMS = 2
_MAX_RELEVANT_ITEMS = 10
_RARE_RATIO = 0.1
# Each long array is encoded in full to measure it, so deeply nested items would be encoded many times.
_MAX_NESTED_ARRAYS = 4
_MAX_LABEL_LENGTH = 40
_ENCODER = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.encode()))

type _Columns = dict[str, dict[int, Any]]
"""For each path within an array's items, the values by item index."""


class _RawNumber(str):
    """A JSON number as it was written, so that it is encoded unchanged."""

    __slots__ = ()


def compress_json(text: str, context: RuleContext) -> str | None:
    """Return the compressed JSON, or None if `text` is not one JSON object or array. Kept values are unchanged."""
    if text.lstrip("\ufeff \t\r\n")[:1] not in ("{", "["):
        return None
    compressor = _JsonCompressor(context)
    try:
        value = json.loads(
            text.lstrip("\ufeff"),
            parse_int=_RawNumber,
            parse_float=_RawNumber,
            parse_constant=_RawNumber,
            object_pairs_hook=_build_object,
        )
        rewrite = _encode_json(compressor.compress_value(value))
    except (ValueError, RecursionError):
        return None
    return rewrite


class _JsonCompressor:
    def __init__(self, context: RuleContext) -> None:
        self._context = context
        self._long_array_depth = 0

    def compress_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return self._compress_array(value)
        if isinstance(value, dict):
            return {key: self.compress_value(item) for key, item in value.items()}
        return value

    def _compress_array(self, items: list[Any]) -> list[Any]:
        self._context.deadline.raise_if_expired()
        outer_depth = self._long_array_depth
        selection = None
        if len(items) >= _MIN_ARRAY_ITEMS:
            self._long_array_depth += 1
            if outer_depth < _MAX_NESTED_ARRAYS:
                selection = _select_items(items, self._context)
        kept_indexes, labels = selection or (range(len(items)), {})
        output: list[Any] = []
        for is_kept, group in groupby(range(len(items)), kept_indexes.__contains__):
            indexes = list(group)
            if is_kept or len(indexes) == 1:
                output += [self.compress_value(items[index]) for index in indexes]
            else:
                output.append(self._format_range_marker(indexes, len(items), labels))
        self._long_array_depth = outer_depth
        return output

    def _format_range_marker(self, indexes: list[int], item_count: int, labels: dict[int, list[str]]) -> str:
        size = f"items {indexes[0] + 1}-{indexes[-1] + 1} of {item_count} omitted"
        row_labels = [labels.get(index, []) for index in indexes]
        counts = format_label_counts(row_labels, labels.get(indexes[0] - 1, []), "item")
        return self._context.format_marker(", ".join([size, *counts]))


def _select_items(items: list[Any], context: RuleContext) -> tuple[set[int], dict[int, list[str]]] | None:
    """Return the indexes of the items to keep and the labels that markers count, or None if the array is small."""
    texts = list(map(_encode_json, items))
    total_length = sum(map(len, texts))
    if total_length <= context.sampling_limit:
        return None
    scores = text_scan.score_chunks(texts, context.query_terms)
    median_score = sorted(scores)[len(scores) // 2]
    relevant_indexes = [index for index, score in enumerate(scores) if score > 2 * median_score + 0.5]
    relevant_indexes.sort(key=lambda index: -scores[index])
    head_count = max(_HEAD_ITEMS, context.threshold * len(items) // total_length)
    columns = _build_columns(items)
    kept_indexes = {
        *range(head_count),
        *range(len(items) - _TAIL_ITEMS, len(items)),
        *relevant_indexes[:_MAX_RELEVANT_ITEMS],
        *_find_outlier_items(items, columns),
    }
    for index in validation.ProtectedLines("\n".join(texts)).candidate_indexes:
        if validation.find_failure(texts[index]) or validation.has_secret(texts[index]):
            kept_indexes.add(index)
    return kept_indexes, _build_item_labels(items, columns)


def _find_outlier_items(items: list[Any], columns: _Columns) -> Iterator[int]:
    """Yield the indexes of the items with a field that few have or few lack, a rare value, or a numeric outlier."""
    max_rare_count = max(1, _RARE_RATIO * len(items))
    for column in columns.values():
        if len(column) <= max_rare_count:
            yield from column
            continue
        if len(items) - len(column) <= max_rare_count:
            yield from (index for index in range(len(items)) if index not in column)
        yield from _find_categorical_outliers(column, max_rare_count)
        yield from _find_numeric_outliers(column, max_rare_count)


def _find_categorical_outliers(column: dict[int, Any], max_rare_count: float) -> Iterator[int]:
    """Yield the items with a rare value. If there are few values, also one item for each, and those with errors."""
    counts = count_items(column.values())
    if sum(count for count in counts.values() if count > max_rare_count) * 4 > len(column) * 3:
        yield from (index for index, value in column.items() if counts[value] <= max_rare_count)
    if len(counts) > max_rare_count:
        return
    yield from {value: index for index, value in column.items()}.values()
    error_values = {
        value
        for value, count in counts.items()
        if count * 2 <= len(column) and isinstance(value, str) and validation.has_error_word(value)
    }
    if error_values:
        yield from (index for index, value in column.items() if value in error_values)


def _find_numeric_outliers(column: dict[int, Any], max_rare_count: float) -> Iterator[int]:
    """Yield the items with a numeric outlier, and the few non-numeric items of a numeric column."""
    numbers = {index: value for index, value in column.items() if isinstance(value, _RawNumber)}
    if len(numbers) > max_rare_count:
        indexes = list(numbers)
        yield from (indexes[row] for row in find_numeric_outliers(list(numbers.values())))
    if 0 < len(column) - len(numbers) <= max_rare_count:
        yield from column.keys() - numbers.keys()


def _build_item_labels(items: list[Any], columns: _Columns) -> dict[int, list[str]]:
    """Return labels by item index for differences too frequent to be outliers: optional fields and categories."""
    labels: defaultdict[int, list[str]] = defaultdict(list)
    for path, column in columns.items():
        name = path.lstrip(".")[-_MAX_LABEL_LENGTH:]
        category_labels = _build_category_labels(name, column)
        if category_labels:
            for index, value in column.items():
                if value in category_labels:
                    labels[index].append(category_labels[value])
        if name and len(column) <= (1 - _RARE_RATIO) * len(items):
            for index in column:
                labels[index].append(name)
    return {index: list(dict.fromkeys(item_labels)) for index, item_labels in labels.items()}


def _build_category_labels(name: str, column: dict[int, Any]) -> dict[Any, str]:
    """Return a `name=value` label for each value of `column` that is a category."""
    counts = count_items(column.values())
    categories = find_categories(Counter({_format_value(value): count for value, count in counts.items()}))
    if not categories:
        return {}
    labels = {}
    for value in counts:
        text = _format_value(value)
        if text in categories:
            labels[value] = f"{name}={text[:_MAX_LABEL_LENGTH]}".removeprefix("=")
    return labels


def _format_value(value: Any) -> str:
    if isinstance(value, frozenset):
        return "+".join(sorted(map(_format_value, value)))
    return value if isinstance(value, str) else _encode_json(value)


def _build_columns(items: list[Any]) -> _Columns:
    """Return the leaf values of `items` by path.

    An item that is an array is a row, with one column for each position. The elements of a more deeply nested array
    share one column, as a set of values.
    """
    columns: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for index, item in enumerate(items):
        row = item
        if type(item) is list:
            row = {f"[{cell_index}]": cell for cell_index, cell in enumerate(item)}
        repeated_leaves: dict[str, set[Any]] = {}
        for path, value in _list_leaves(row, "", []):
            first_value = columns[path].setdefault(index, value)
            if first_value != value:
                repeated_leaves.setdefault(path, {first_value}).add(value)
        for path, values in repeated_leaves.items():
            columns[path][index] = frozenset(values)
    return columns


def _list_leaves(value: Any, path: str, leaves: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Append the path and value of each leaf of `value` to `leaves`, and return it. A container is a leaf too."""
    if type(value) is list:
        leaves.append((path, "[…]" if value else "[]"))
        for item in value:
            _list_leaves(item, f"{path}[]", leaves)
    elif type(value) is dict:
        leaves.append((path, "{…}" if value else "{}"))
        for key, item in value.items():
            _list_leaves(item, f"{path}.{key}", leaves)
    else:
        leaves.append((path, value))
    return leaves


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"object has duplicate keys: {len(pairs)} members, {len(fields)} distinct keys")
    return fields


def _encode_json(value: Any) -> str:
    return _ENCODER.encode(value).decode()
