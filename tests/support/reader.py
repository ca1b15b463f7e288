"""Restores lossless rewrites as a model must: from the request as it is sent, without the store."""

import json
import re
from collections import defaultdict

from squeezr_addons.compression.tool_calls import classify_call
from tests.support.model import flatten_request

_BACK_REFERENCE = re.compile(r"\[squeezr: (?:lines (?P<first>\d+)-\d+ are|same as) (?P<ranges>.*); id \d+\]")
_SOURCE_RANGE = re.compile(
    r"(?:lines (?P<start>\d+)-(?P<end>\d+)|the (?P<count>\d+) lines) “(?P<first>[^”]*)” to “(?P<last>[^”]*)” of "
    r"(?:(?P<same>the same text)|this result|(?P<side>the new code in )?"
    r"the (?:earlier|(?P<nth>\d+)\w\w) (?P<label>.*?))"
    r"(?: and other files, in its section for .*?)?"
    r"(?:, as (?P<sign>added|removed|context) lines)?(?:, then |$)"
)
_REPEAT = re.compile(r"\[squeezr: the line above, (\d+) more times; id \d+\]")
_PREFIX = re.compile(r"\[squeezr: down to @@ end, each line's first … is “(.*)”; id \d+\]")
_SIGNS = {None: "", "added": "+", "removed": "-", "context": " "}


def restore_results(request):
    """Return each result of `request` with its back-references resolved and its lines numbered in Read's format."""
    calls = {}
    sources = defaultdict(list)
    restored = []
    for _, block in flatten_request(request):
        if block.get("type") == "tool_use":
            call = calls[block["id"]] = classify_call(block["name"], block["input"])
            if call.written_text:
                sources[call.written_label].append(dict(enumerate(call.written_text.split("\n"), 1)))
        elif block.get("type") == "tool_result":
            call = calls[block["tool_use_id"]]
            text, own_lines = resolve_references(
                block["content"][0]["text"], sources, has_line_numbers=bool(call.line_number_prefix)
            )
            sources[call.label].append(own_lines)
            restored.append(text)
    return restored


def resolve_references(text, sources, has_line_numbers=False):
    """Return `text` with its back-references resolved, and its own lines by line number or position."""
    output_lines = []
    own_lines = {}
    number = 0
    for position, line in enumerate(text.split("\n"), 1):
        if number_marker := re.fullmatch(r"@@ line (\d+)", line):
            number = int(number_marker[1])
        elif line == "@@ end" and number:
            number = 0
        elif reference := _BACK_REFERENCE.fullmatch(line):
            number = int(reference["first"] or 0)
            for source_line in iter_referenced_lines(reference["ranges"], sources, own_lines):
                output_lines.append(f"{number}\t{source_line}" if number else source_line)
                number += bool(number)
        elif number:
            own_lines[number] = line
            output_lines.append(f"{number}\t{line}")
            number += 1
        else:
            prefix = has_line_numbers and re.match(r"(\d+)\t", line)
            own_lines.setdefault(int(prefix[1]) if prefix else position, line[prefix.end() :] if prefix else line)
            output_lines.append(line)
    return "\n".join(output_lines), own_lines


def iter_referenced_lines(ranges, sources, own_lines):
    """Yield the lines that `ranges`, the text of one back-reference after its subject, describes."""
    source = None
    for source_range in _SOURCE_RANGE.finditer(ranges):
        label = source_range["label"]
        if label:
            assert source_range["nth"] or len(sources[label]) == 1
            source = sources[label][int(source_range["nth"] or 1) - 1]
            if source_range["side"] or label.startswith("patch"):
                source = {key: line[1:] for key, line in source.items() if line.startswith(("+", " "))}
        elif not source_range["same"]:
            source = own_lines
        for line in find_source_lines(source_range, source):
            yield _SIGNS[source_range["sign"]] + line


def find_source_lines(source_range, source):
    """Return the lines of `source_range`: by their displayed numbers, or else by its quotes alone, without counting."""
    if source_range["start"]:
        lines = [source[number] for number in range(int(source_range["start"]), int(source_range["end"]) + 1)]
        assert is_quote_of(source_range["first"], lines[0])
        assert is_quote_of(source_range["last"], lines[-1])
    else:
        texts = list(source.values())
        readings = set()
        for start in (index for index, text in enumerate(texts) if is_quote_of(source_range["first"], text)):
            last = next(i for i in range(start + 1, len(texts)) if is_quote_of(source_range["last"], texts[i]))
            readings.add(tuple(texts[start : last + 1]))
        [lines] = readings
        assert len(lines) == int(source_range["count"])
    assert len(lines) > 1
    assert not any(line.startswith("[squeezr: ") for line in lines), "a back-reference points to a marker"
    return lines


def is_quote_of(quote, line):
    head, ellipsis, tail = quote.partition("…")
    line = line.strip()
    return line.startswith(head) and line.endswith(tail) if ellipsis else line == quote


def ungroup_lines(text):
    """Return `text` with grouped search results, path lists, log prefixes and repeated lines expanded."""
    output_lines = []
    directory = ""
    file = None
    prefix = ""
    for line in text.split("\n"):
        if prefix_marker := _PREFIX.fullmatch(line):
            prefix = prefix_marker[1]
        elif prefix and line != "@@ end":
            output_lines.append(line.replace("…", prefix, 1))
        elif line == "@@ end":
            prefix = ""
            directory = ""
            file = None
        elif line.startswith("@@ under "):
            directory = line.removeprefix("@@ under ")
        elif line.startswith("@@ file "):
            file = directory + line.removeprefix("@@ file ")
        elif repeat := _REPEAT.fullmatch(line):
            output_lines += output_lines[-1:] * int(repeat[1])
        elif file and (numbered := re.match(r"\d+([:-])", line)):
            output_lines.append(file + numbered[1] + line)
        elif file:
            output_lines.append(file + line if line.startswith(":") else line)
        elif names := re.fullmatch(r"([^\s:]*)\{(\S*,\S*)\}", line):
            output_lines += [directory + names[1] + name for name in names[2].split(",")]
        else:
            output_lines.append(line and directory + line)
    return "\n".join(output_lines)


def parse_tabulated_json(text):
    def restore_records(value):
        return [dict(zip(value["@keys"], row, strict=True)) for row in value["@rows"]] if "@keys" in value else value

    if text.startswith("[squeezr: "):
        text = text.partition("\n")[2]
    return json.loads(text, object_hook=restore_records)
