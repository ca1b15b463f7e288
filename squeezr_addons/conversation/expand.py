"""The expand tool, which returns a stored original in pages: whole, by line range or by pattern."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import regex

from squeezr_addons.compression.markers import IMAGE_MARKER, MARKER_PREFIX, get_line_numbers
from squeezr_addons.compression.tool_calls import CallInfo
from squeezr_addons.conversation.models import Rewrite
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols.models import ToolDefinition
from squeezr_addons.store.tables import OriginalTable

EXPAND_TOOL = ToolDefinition(
    "squeezr_expand",
    "Original text behind a [squeezr: …] marker. lines: as 10-40. pattern: regex.",
    {
        "type": "object",
        "properties": {
            "id": {"type": "string"},
            "lines": {"type": "string"},
            "pattern": {"type": "string"},
            "page": {"type": "integer"},
        },
        "required": ["id"],
    },
)

# Lower than the clients' own length limits for a tool result. The MCP server uses shorter pages for Cline.
MAX_PAGE_LENGTH = 24_000
_PATTERN_TIMEOUT_SECONDS = 2.0
_IMAGE_URL = re.compile(re.escape(IMAGE_MARKER) + r"data:([^;,]*)[^,]*,")
_EXPAND_COMMAND = re.compile(r"\bsqueezr\s+expand\b")
# An original's id, or an index's id and the number of a call or of a range of calls.
_ORIGINAL_ID = re.compile(r"(\d{1,40})(?:/([-\d]{1,20}))?")
_MAX_MATCH_LENGTH = 300
_LINE_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:([-:,])\s*(\d{1,9})?)?\s*")


class ExpandError(SqueezrError):
    """An expand call has invalid arguments. The message is sent to the model."""


def is_expand_tool(tool: str) -> bool:
    """Return True if `tool` is the name of the expand tool, with or without a client's MCP prefix."""
    return tool.endswith(EXPAND_TOOL.name)


def is_expand_call(call: CallInfo) -> bool:
    """Return True if `call` uses the expand tool or runs `squeezr expand`."""
    return is_expand_tool(call.tool) or bool(_EXPAND_COMMAND.search(call.command))


def build_expand_result(
    originals: OriginalTable, arguments: Mapping[str, Any], page_length: int = MAX_PAGE_LENGTH
) -> str:
    """Return the tool result of an expand call. Its first line names the original and page, or gives the error."""
    original_id = str(arguments.get("id", "")).strip()
    page = arguments.get("page") or 1
    try:
        if get_original_image(originals, arguments):
            raise ExpandError(f"original {original_id} is an image; the call that made it shows it when repeated")
        text = select_original_lines(originals, original_id, arguments.get("lines"), arguments.get("pattern"))
        pages = split_pages(text, page_length)
        if not (str(page).isdecimal() and 1 <= int(str(page)[:9]) <= len(pages)):
            raise ExpandError(f"page must be from 1 to {len(pages)}, got {page!r:.40}")
    except ExpandError as error:
        return f"{MARKER_PREFIX}{error}]"
    page_note = f", page {page} of {len(pages)}" if len(pages) > 1 else ""
    return f"{MARKER_PREFIX}original {original_id}{page_note}]\n{pages[int(page) - 1]}"


def get_original_image(originals: OriginalTable, arguments: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the media type and base64 data of the original that `arguments` requests, or None if it is no image."""
    original_id = str(arguments.get("id", "")).strip()
    if not original_id.isdecimal():
        return None
    text = originals.get_text(original_id) or ""
    match = _IMAGE_URL.match(text)
    if not match:
        return None
    return match[1], text[match.end() :]


def select_original_lines(
    originals: OriginalTable, original_id: str, lines: object = None, pattern: object = None
) -> str:
    """Return the lines of an original that are in the range `lines` and match `pattern`, or raise ExpandError."""
    id_match = _ORIGINAL_ID.fullmatch(original_id)
    manifest_id = originals.get_text(get_manifest_key(id_match[1])) if id_match else None
    if not (id_match and manifest_id):
        return _select_lines(_load_original(originals, original_id), original_id, lines, pattern)
    index_id, call_range = id_match.groups()
    call_counts = _load_manifest(originals, manifest_id)
    if call_range:
        text = _join_calls(originals, index_id, call_range, call_counts[index_id])
        return _select_lines(text, original_id, lines, pattern)
    if lines:  # the lines of an index are numbered by their calls
        return _select_lines(
            _join_calls(originals, index_id, str(lines), call_counts[index_id]), index_id, None, pattern
        )
    return _search_calls(originals, call_counts, str(pattern)) if pattern else _load_original(originals, index_id)


def get_call_id(index_id: str, call_number: int) -> str:
    """Return the id of the original that has the input and result of one call in an index."""
    return f"{index_id}/{call_number}"


def get_manifest_key(index_id: str) -> str:
    """Return the key under which the id of an index's manifest is stored."""
    return f"{index_id}/manifest"


def format_manifest(rewrites: Iterable[Rewrite | None]) -> str:
    """Return the id and the call count of each index among `rewrites`, one index per line."""
    return "\n".join(
        f"{rewrite.index_id} {rewrite.call_count}" for rewrite in rewrites if rewrite and rewrite.call_count
    )


def split_pages(text: str, page_length: int = MAX_PAGE_LENGTH) -> list[str]:
    """Return pages of at most `page_length` that concatenate to `text`, split at line ends where possible."""
    pages = []
    start = 0
    while len(text) - start > page_length:
        limit = start + page_length
        newline_index = text.rfind("\n", start + page_length // 2, limit)
        end = newline_index + 1 if newline_index >= 0 else limit
        pages.append(text[start:end])
        start = end
    pages.append(text[start:])
    return pages


def _load_manifest(originals: OriginalTable, manifest_id: str) -> dict[str, int]:
    rows = map(str.split, _load_original(originals, manifest_id).splitlines())
    return {index_id: int(call_count) for index_id, call_count in rows}


def _join_calls(originals: OriginalTable, index_id: str, call_range: str, call_count: int) -> str:
    """Return the input and result of each call of an index in `call_range`."""
    first, last = _parse_line_range(call_range)
    if not 1 <= first <= min(last, call_count):
        raise ExpandError(f"index {index_id} has calls 1 to {call_count}, and no call {call_range[:40]}")
    numbers = range(first, int(min(last, call_count)) + 1)
    texts = [_load_original(originals, get_call_id(index_id, number)) for number in numbers]
    if len(texts) == 1:
        return texts[0]
    return "\n".join(f"{MARKER_PREFIX}call {number}]\n{text}" for number, text in zip(numbers, texts, strict=True))


def _search_calls(originals: OriginalTable, call_counts: Mapping[str, int], pattern: str) -> str:
    """Return the lines that match `pattern` in all calls of the given indexes, under the id of each call."""
    output_lines = []
    deadline = time.monotonic() + _PATTERN_TIMEOUT_SECONDS * 5
    for index_id, call_count in call_counts.items():
        for call_id in (get_call_id(index_id, number) for number in range(1, call_count + 1)):
            if time.monotonic() > deadline:
                raise ExpandError(f"pattern {pattern[:40]!r} takes too long to match")
            call_lines = _load_original(originals, call_id).split("\n")
            matches = _filter_lines(list(enumerate(call_lines)), pattern)
            if matches:
                title = " ".join(call_lines[:2])[: _MAX_MATCH_LENGTH // 2]
                output_lines.append(f"{MARKER_PREFIX}id {call_id}] {title}")
                output_lines += [_truncate_around_match(line, pattern) for _, line in matches]
    if not output_lines:
        raise ExpandError(f"no line matches in the {sum(call_counts.values())} calls removed up to this index")
    return "\n".join(output_lines)


def _truncate_around_match(line: str, pattern: str) -> str:
    match = regex.search(pattern, line) if len(line) > _MAX_MATCH_LENGTH else None
    if not match:
        return line
    start = max(0, match.start() - _MAX_MATCH_LENGTH // 3)
    return f"…{line[start : start + _MAX_MATCH_LENGTH]}…"


def _load_original(originals: OriginalTable, original_id: str) -> str:
    text = originals.get_text(original_id) if _ORIGINAL_ID.fullmatch(original_id) else None
    if text is None:
        raise ExpandError(
            f"nothing is stored under the id {original_id[:40]!r}, and that is final;"
            " the call that made the text can make it again"
        )
    return text


def _select_lines(text: str, original_id: str, lines: object, pattern: object) -> str:
    if not lines and not pattern:
        return text
    numbers = get_line_numbers(text)
    selected = list(zip(numbers, text.split("\n"), strict=True))
    if lines:
        first, last = _parse_line_range(str(lines))
        selected = [(number, line) for number, line in selected if first <= number <= last]
    if pattern:
        selected = _filter_lines(selected, str(pattern))
        if isinstance(numbers, range):  # the text has no line numbers of its own
            selected = [(number, f"{number}:{line}") for number, line in selected]
    if not selected:
        raise ExpandError(f"no such line among lines {min(numbers)}-{max(numbers)} of {original_id}")
    return "\n".join(line for _, line in selected)


def _parse_line_range(lines: str) -> tuple[int, float]:
    """Return the first and last line number of a range such as "10-40", "10-" or "10"."""
    match = _LINE_RANGE.fullmatch(lines)
    if not match:
        raise ExpandError(f"lines is {lines[:40]!r}; expected a range such as 10-40")
    first, separator, last = match.groups()
    if last:
        return int(first), int(last)
    if separator:
        return int(first), float("inf")
    return int(first), int(first)


def _filter_lines(lines: list[tuple[int, str]], pattern: str) -> list[tuple[int, str]]:
    try:
        search = regex.compile(pattern).search
        return [pair for pair in lines if search(pair[1], timeout=_PATTERN_TIMEOUT_SECONDS, concurrent=True)]
    except regex.error as error:
        raise ExpandError(f"pattern is not a regular expression: {error}") from None
    except TimeoutError:
        raise ExpandError(f"pattern {pattern[:40]!r} takes too long to match") from None
