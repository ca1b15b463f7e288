"""Rules for document formats: accessibility snapshots, diffs, source outlines, and embedded binary data."""

import re
from functools import partial
from itertools import groupby

from squeezr_addons.compression import markers, text_scan, validation
from squeezr_addons.compression.lossy.excerpt import Describer, Excerpt, RuleContext
from squeezr_addons.compression.markers import format_count
from squeezr_addons.compression.validation import Hunk

# Accessibility snapshots
_MIN_SNAPSHOT_REFS = 10
_SNAPSHOT_NODE = re.compile(r"( *)- ")
_SNAPSHOT_WRAPPER = re.compile(r" *- (?:generic|img|list|listitem|rowgroup|paragraph|group) \[ref=\w+\]:?\r?")
_CURSOR_ATTRIBUTE = re.compile(
    r"^( *- '?(?:link|button|tab|menuitem|option|checkbox|radio|switch)\b.*) \[cursor=pointer\]"
)

# Diffs
_CONTEXT_LINES = 2
_CONTEXT_OPTION = re.compile(r"\s(?:-U ?\d|--unified|-W\b|--function-context)")
_WORD_DIFF_DELIMITERS = (("[-", "-]"), ("{+", "+}"))
_DIFF_FILE_HEADER = re.compile(
    r"^(diff --git a/(\S+) b/\2\n(?:(?:new|deleted) file mode \d+\n)?)index \w+\.\.\w+(?: \d+)?\n"
    r"--- (?:a/\2|/dev/null)\n\+\+\+ (?:b/\2|/dev/null)\n",
    re.MULTILINE,
)

# Outlines
DEFINITION_PATTERN = re.compile(
    r"\s*+(?:(?:export|default|pub(?:\(\w+\))?|public|private|protected|internal|static"
    r"|abstract|final|async|unsafe) )*+"
    r"(?:(?:def|defp|defmodule|class|func|fn|fun|function|struct|enum|trait|impl|interface|type|module|record)[ <(*]+\w"
    r"|(?<=export )(?:const|let|var) |(?:(?<=public )|(?<=private )|(?<=protected ))[\w<>\[\], ]{1,80}\()"
    r"|(?:const|var) \w+|#{1,4} \w"
)
_OUTLINE_THRESHOLD_FACTOR = 30
_MIN_OUTLINE_LENGTH = 6000
_OUTLINE_HEAD_LINES = 25
_MIN_DEFINITIONS = 5
_FULL_BODY_RATIO = 0.2

# Base64 and binary data
_MIN_BASE64_LENGTH = 400
_BASE64_PREFIX_LENGTH = 16
_SECRET_NAME_WINDOW = 60
_BINARY_RATIO = 0.2
_BASE64 = re.compile(rf"(?<![\w+/-])[\w+/-]{{{_MIN_BASE64_LENGTH},}}+={{0,2}}", re.ASCII)
_WRAPPED_BASE64_LINE = re.compile(r"[A-Za-z0-9+/]{60,128}={0,2}\r?")
_UNPRINTABLE_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd\udc80-\udcff]")


def compress_snapshot(text: str, context: RuleContext) -> str | None:
    """Return a browser's accessibility snapshot without its unnamed wrappers, or None if it has none.

    Every element that has a name, text or state, or is clickable, keeps its ref and its position in the tree.
    """
    if text.count(" [ref=") < _MIN_SNAPSHOT_REFS:
        return None
    lines = text.split("\n")
    depths = [len(match[1]) if match else None for match in map(_SNAPSHOT_NODE.match, lines)]
    output: list[str] = []
    ancestors: list[tuple[int, bool]] = []  # (depth, is_kept)
    for index, (line, depth) in enumerate(zip(lines, depths, strict=True)):
        if depth is None:
            output.append(line)
            continue
        while ancestors and ancestors[-1][0] >= depth:
            ancestors.pop()
        is_wrapper = _SNAPSHOT_WRAPPER.fullmatch(line) is not None
        # A wrapper with several children is what separates one row or card from the next.
        is_kept = not is_wrapper or _has_several_children(depths, index)
        if is_kept:
            indentation = " " * sum(is_ancestor_kept for _, is_ancestor_kept in ancestors)
            if is_wrapper and " generic " in line:
                output.append(indentation + "- group:")
            else:
                output.append(indentation + _CURSOR_ATTRIBUTE.sub(r"\1", line[depth:]))
        ancestors.append((depth, is_kept))
    if len(output) == len(lines):
        return None
    size = format_count(len(lines) - len(output), "line")
    marker = context.format_marker(f"{size} of unnamed wrappers and icons omitted, and the refs of unnamed groups")
    return "\n".join([marker, *output])


def _has_several_children(depths: list[int | None], parent_index: int) -> bool:
    parent_depth = depths[parent_index] or 0
    child_depth = None
    for index in range(parent_index + 1, len(depths)):
        depth = depths[index]
        if depth is None or depth <= parent_depth:
            break
        if depth == child_depth:
            return True
        child_depth = child_depth or depth
    return False


def compress_diff(text: str, command: str, context: RuleContext) -> str:
    """Return a unified diff without distant context lines and redundant file headers.

    Every file name, hunk header and changed line is kept, except in the lock files and build artifacts of a diff above
    the sampling limit that `command` does not name. Context that `command` requests is kept too.
    """
    excerpt = Excerpt(text, context)
    lines = excerpt.lines
    margin = len(lines) if _CONTEXT_OPTION.search(command) else _CONTEXT_LINES
    is_long = len(text) >= context.sampling_limit
    required = excerpt.failures.keys() | excerpt.secrets
    for path, group in groupby(validation.find_hunks(lines), lambda hunk: hunk.file):
        hunks = [hunk for hunk in group if _is_unified_diff(lines[hunk.start + 1 : hunk.end])]
        if not hunks:
            continue
        can_omit_changes = is_long and validation.is_generated_file(path) and path.rpartition("/")[2] not in command
        if can_omit_changes and sum(map(len, lines[hunks[0].start : hunks[-1].end])) > context.threshold:
            indexes = [index for hunk in hunks for index in range(hunk.start, hunk.end)]
            describer: Describer = partial(_describe_changes, lines)
        else:
            indexes = [index for hunk in hunks for index in _find_distant_context(lines, hunk, margin)]
            describer = _describe_context
        excerpt.omit_lines((index for index in indexes if index not in required), describer)
    return _strip_file_headers(excerpt.render_text(), context)


def _strip_file_headers(diff: str, context: RuleContext) -> str:
    stripped, file_count = _DIFF_FILE_HEADER.subn(r"\1", diff)
    if file_count <= 1:
        return diff
    marker = context.format_marker(f"the index, --- and +++ lines of {format_count(file_count, 'file')} omitted")
    return f"{marker}\n{stripped}"


def _is_unified_diff(hunk_lines: list[str]) -> bool:
    """Return False for a word diff: it has no +/- column, so its changed lines can look like context."""
    context_lines = [line for line in hunk_lines if line[:1] not in ("+", "-")]
    if len(context_lines) == len(hunk_lines):
        return False
    return not any(end in line.partition(start)[2] for line in context_lines for start, end in _WORD_DIFF_DELIMITERS)


def _find_distant_context(lines: list[str], hunk: Hunk, margin: int) -> list[int]:
    """Return the indexes of the context lines of `hunk` that are more than `margin` lines from any change."""
    distant_indexes: list[int] = []
    for is_context, group in groupby(range(hunk.start + 1, hunk.end), lambda index: lines[index][:1] in (" ", "")):
        if not is_context:
            continue
        indexes = list(group)
        start = margin if indexes[0] > hunk.start + 1 else 0
        end = max(0, len(indexes) - margin) if indexes[-1] < hunk.end - 1 else len(indexes)
        distant_indexes += indexes[start:end]
    return distant_indexes


def _describe_context(indexes: range) -> str:
    return "all unchanged"


def _describe_changes(lines: list[str], indexes: range) -> str:
    signs = [lines[index][:1] for index in indexes]
    return f"changes to this file: {signs.count('+')} added and {signs.count('-')} removed"


def build_outline(text: str, line_number_prefix: re.Pattern[str] | None, context: RuleContext) -> str | None:
    """Return a very large file read as its definition lines and the bodies relevant to the task, or None.

    Only the aggressive modes use this rule.
    """
    if len(text) < max(_MIN_OUTLINE_LENGTH, _OUTLINE_THRESHOLD_FACTOR * context.threshold):
        return None
    lines = markers.split_line_numbers(text, line_number_prefix).texts
    starts = [index for index, line in enumerate(lines) if DEFINITION_PATTERN.match(line[:200])]
    if len(starts) < _MIN_DEFINITIONS:
        return None
    ends = [*starts[1:], len(lines) - 1]
    bodies = [range(start + 1, end) for start, end in zip(starts, ends, strict=True)]
    definitions = ["\n".join(lines[body.start - 1 : body.stop]) for body in bodies]
    excerpt = Excerpt(text, context)
    required = excerpt.verbatim_indexes | excerpt.failures.keys()
    scores = text_scan.score_chunks(definitions, context.query_terms)
    budget = _FULL_BODY_RATIO * len(text)
    omitted: list[int] = []
    for score, body, definition in sorted(zip(scores, bodies, definitions, strict=True), key=lambda row: -row[0]):
        if score and len(definition) <= budget:
            budget -= len(definition)
        else:
            omitted += [index for index in body if index >= _OUTLINE_HEAD_LINES and index not in required]
    excerpt.omit_lines(omitted, lambda _: "as the file is shown in outline")
    return excerpt.render_text()


def strip_blobs(text: str, context: RuleContext) -> str:
    """Return `text` without base64 and binary data, which cost many tokens and which a model cannot read.

    Keys and certificates are kept.
    """
    if "-----BEGIN " in text:
        return text

    def replace_inline_blob(match: re.Match[str]) -> str:
        window = text[max(0, match.start() - _SECRET_NAME_WINDOW) : match.start() + _SECRET_NAME_WINDOW]
        if validation.has_named_secret(window) or not _is_base64(match[0]):
            return match[0]
        return _truncate_base64(match[0], context)

    output: list[str] = []
    lines = _BASE64.sub(replace_inline_blob, text).split("\n")
    for kind, group in groupby(lines, _classify_blob_line):
        block = "\n".join(group)
        if kind == "base64" and _is_wrapped_base64(block):
            block = _truncate_base64(block, context)
        elif kind == "binary" and len(block) >= _MIN_BASE64_LENGTH // 4:
            block = context.format_marker(f"{len(block)} characters of binary data omitted")
        output.append(block)
    return "\n".join(output)


def _truncate_base64(blob: str, context: RuleContext) -> str:
    marker = context.format_marker(f"{len(blob) - _BASE64_PREFIX_LENGTH} more characters of base64 omitted")
    return blob[:_BASE64_PREFIX_LENGTH] + marker


def _classify_blob_line(line: str) -> str:
    """Return "base64", "binary", or "" for ordinary text."""
    if _WRAPPED_BASE64_LINE.fullmatch(line):
        return "base64"
    sample = line[: validation.MAX_SCAN_LENGTH]
    # NUL is not counted, since UTF-16 text and NUL-separated names are still readable.
    unprintable = [character for character in _UNPRINTABLE_CHARACTER.findall(sample) if character != "\0"]
    if len(unprintable) > _BINARY_RATIO * len(sample) and min(unprintable) < " ":
        return "binary"
    return ""


def _is_wrapped_base64(block: str) -> bool:
    """Return True if the lines of `block` are base64. A list of paths has more slashes."""
    return len(block) >= _MIN_BASE64_LENGTH and _is_base64(block) and block.count("/") * 20 < len(block)


def _is_base64(text: str) -> bool:
    sample = text[: validation.MAX_SCAN_LENGTH]
    return all(re.search(pattern, sample) for pattern in ("[a-z]", "[A-Z]", "[0-9]")) and len(set(sample)) > 30
