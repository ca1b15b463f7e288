"""Compresses long search results: keeps the highest-ranked hits, and states where the others are."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, islice

from squeezr_addons.compression import lossless, text_scan, validation
from squeezr_addons.compression.lossy.documents import DEFINITION_PATTERN
from squeezr_addons.compression.lossy.excerpt import RuleContext, describe_paths
from squeezr_addons.compression.markers import END_MARKER, format_count
from squeezr_addons.compression.shell import OutputType

# Shares of `RuleContext.sampling_limit`.
_BUDGET_RATIO = 2 / 3
_DEFINITION_BUDGET_RATIO = 4 / 3

_MAX_LINE_NUMBERS = 120
_MARKER_CHARACTERS = 90
_LONG_LINE_LENGTH = 2000
_MAX_SNIPPETS = 5
_MAX_RARE_FORM_COUNT = 5
_RARE_RATIO = 0.1
_MATCH_CONTEXT_LENGTH = 100
_MAX_LITERALS = 50
_MAX_CANDIDATES = 1500
_LINE_NUMBER = re.compile(r"(?:L| *Line )?(\d{1,9}):")  # includes the formats of Gemini CLI and OpenCode
_CONTEXT_LINE = re.compile(r"\nL\d+-")
_ESCAPE = re.compile(r"\\[a-zA-Z]")
_TEST_PATH = re.compile(r"(?:^|[/_.-])(?:tests?|specs?|e2e|fixtures?|testdata|mocks?)(?:[/_.-]|$)")
_THIRD_PARTY_PATH = re.compile(r"(?:^|/)(?:node_modules|vendor|dist|build|target|site-packages|\.[\w-]{2,})/")
_LITERAL = re.compile(r"\w[\w -]{0,60}\w")
_WORD = re.compile(r"\w+")


@dataclass(slots=True)
class _Hit:
    file: str
    line_number: str
    prefix: str
    text: str
    is_kept: bool = False
    is_protected: bool = False


def compress_search_results(
    text: str, output_type: OutputType, context: RuleContext, *, is_bounded: bool
) -> str | None:
    """Return the search results with hits omitted or truncated, or None if all are kept.

    If `is_bounded`, the call limited its own output, so only very long lines are truncated.
    """
    if _CONTEXT_LINE.search("\n" + text):
        return None
    protected_lines = validation.get_protected_lines(text)
    lines = protected_lines.lines
    literals = _extract_literals(output_type)
    line_hits = [
        _parse_hit(file, remainder if file else line)
        for line, (file, remainder) in zip(lines, lossless.parse_search_results(lines), strict=True)
    ]
    if output_type.has_other_output:
        # Compiler messages look like hits too, so a hit must contain a search literal.
        line_hits = [hit if hit and any(word in hit.text.lower() for word in literals) else None for hit in line_hits]
    for hit in filter(None, (line_hits[index] for index in protected_lines.candidate_indexes)):
        hit.is_protected = _is_protected(hit.text)
    hits = [hit for hit in line_hits if hit]
    text_length = sum(len(hit.text) for hit in hits)
    long_hits = [hit for hit in hits if len(hit.text) >= _LONG_LINE_LENGTH and not hit.is_protected]
    for hit in long_hits:
        _truncate_hit(hit, literals, context)
    if is_bounded or sum(len(hit.text) for hit in hits) < context.sampling_limit:
        for hit in hits:
            hit.is_kept = True
    else:
        _select_hits(hits, literals, context)
    if text_length == sum(len(hit.text) for hit in hits) and all(hit.is_kept for hit in hits):
        return None
    return _render_results(lines, line_hits, context)


def _extract_literals(output_type: OutputType) -> list[str]:
    """Return the literal words of the search patterns, in lower case."""
    patterns = _ESCAPE.sub("|", "|".join(output_type.search_patterns))
    return [word.lower() for word in _LITERAL.findall(patterns)][:_MAX_LITERALS]


def _parse_hit(file: str, remainder: str) -> _Hit | None:
    """Return the hit for a line whose text after the file name is `remainder`, or None if it is not a hit."""
    match = _LINE_NUMBER.match(remainder)
    if match:
        return _Hit(file, match[1], match[0], remainder[match.end() :])
    if file and remainder.startswith(":") and remainder[1:].strip():
        return _Hit(file, "", ":", remainder[1:])
    return None


def _is_protected(text: str) -> bool:
    return (
        bool(validation.find_failure_in_code(f":{text}"))
        or validation.has_secret(text)
        or bool(validation.find_truncation_notice(text))
    )


def _truncate_hit(hit: _Hit, literals: list[str], context: RuleContext) -> None:
    """Reduce `hit.text` to the characters around the occurrences of `literals`. With none, it stays whole."""
    text = hit.text
    spans: list[list[int]] = []
    omitted_count = 0
    for match in re.finditer("|".join(map(re.escape, literals)) or "(?!)", text, re.IGNORECASE):
        start = max(0, match.start() - _MATCH_CONTEXT_LENGTH)
        if spans and start <= spans[-1][1] < spans[-1][0] + _LONG_LINE_LENGTH:
            spans[-1][1] = match.end() + _MATCH_CONTEXT_LENGTH
        elif len(spans) < _MAX_SNIPPETS:
            spans.append([max(start, spans[-1][1]) if spans else start, match.end() + _MATCH_CONTEXT_LENGTH])
        elif match.end() > spans[-1][1]:
            omitted_count += 1
    if not spans or 2 * sum(end - start for start, end in spans) > len(text):
        return
    description = f"cut from {len(text)} characters"
    if omitted_count:
        description += f", with {format_count(omitted_count, 'more occurrence')} of the searched words"
    snippets = "…".join(text[start:end] for start, end in spans)
    prefix = "…" if spans[0][0] else ""
    suffix = "…" if spans[-1][1] < len(text) else ""
    hit.text = f"{prefix}{snippets}{suffix} {context.format_marker(description)}"
    hit.is_protected = _is_protected(hit.text)


def _protect_rare_hits(hits: list[_Hit]) -> None:
    """If nearly all `hits` have the same few syntactic forms, protect the others: one read among many assignments."""
    forms = [_WORD.sub("w", hit.text[:_LONG_LINE_LENGTH].strip()) for hit in hits]
    counts = Counter(forms)
    rare_hits = [hit for hit, form in zip(hits, forms, strict=True) if counts[form] <= _MAX_RARE_FORM_COUNT]
    if len(rare_hits) <= _RARE_RATIO * len(hits):
        for hit in rare_hits:
            hit.is_protected = True


def _group_by_file(hits: list[_Hit]) -> list[list[_Hit]]:
    return [list(group) for _, group in groupby(hits, lambda hit: hit.file)]


def _select_hits(hits: list[_Hit], literals: list[str], context: RuleContext) -> None:
    """Set `is_kept` on the protected hits, and on the highest-ranked ones that fit the budget."""
    _protect_rare_hits(hits)
    groups = _group_by_file(hits)
    candidates = hits if len(hits) <= _MAX_CANDIDATES else _limit_candidates(groups)
    kept_length = 0
    for hit, is_definition in _rank_hits(candidates, literals, context):
        budget_ratio = _DEFINITION_BUDGET_RATIO if is_definition else _BUDGET_RATIO
        if kept_length < context.sampling_limit * budget_ratio or hit.is_protected:
            hit.is_kept = True
            kept_length += len(hit.text)
    # A file's remaining hits are kept if they are shorter than the marker that would replace them.
    for group in groups:
        omitted = [hit for hit in group if not hit.is_kept]
        if len(omitted) < len(group) and sum(len(hit.text.strip()) for hit in omitted) < _MARKER_CHARACTERS:
            for hit in omitted:
                hit.is_kept = True


def _limit_candidates(groups: list[list[_Hit]]) -> list[_Hit]:
    """Return each file's first hits, first definitions and protected hits. Only about 100 are kept in the end."""
    quota = _MAX_CANDIDATES // len(groups) // 2 + 1
    candidates: list[_Hit] = []
    for group in groups:
        later_hits = group[quota:]
        definitions = (hit for hit in later_hits if not hit.is_protected and DEFINITION_PATTERN.match(hit.text))
        candidates += group[:quota]
        candidates += islice(definitions, quota)
        candidates += [hit for hit in later_hits if hit.is_protected]
    return candidates


def _rank_hits(hits: list[_Hit], literals: list[str], context: RuleContext) -> list[tuple[_Hit, bool]]:
    """Return (hit, is_definition) pairs, best first.

    Definitions rank higher. Each further hit with the same file, search literal or text ranks lower.
    """
    relevances = text_scan.score_chunks([f"{hit.file} {hit.text}" for hit in hits], context.query_terms)
    max_relevance = max(relevances) or 1
    context.deadline.raise_if_expired()
    definition_flags = [DEFINITION_PATTERN.match(hit.text) is not None for hit in hits]
    file_weights = {file: _get_file_weight(file, context) for file in {hit.file for hit in hits}}
    scores = [
        (1 + relevance / max_relevance) * (4 if is_definition else 1) * file_weights[hit.file]
        for hit, relevance, is_definition in zip(hits, relevances, definition_flags, strict=True)
    ]
    file_counts: Counter[str] = Counter()
    literal_counts: Counter[str] = Counter()
    text_counts: Counter[str] = Counter()
    for index in sorted(range(len(hits)), key=lambda index: -scores[index]):
        file = hits[index].file
        text = hits[index].text.strip().lower()
        literal = min((word for word in literals if word in text), key=literal_counts.__getitem__, default="")
        if text_counts[text]:
            definition_flags[index] = False
        literal_bonus = 1 + 2 / (1 + literal_counts[literal])
        scores[index] *= literal_bonus / (1 + file_counts[file]) ** 0.4 / (1 + 3 * text_counts[text])
        file_counts[file] += 1
        literal_counts[literal] += 1
        text_counts[text] += 1
    order = sorted(range(len(hits)), key=lambda index: -scores[index])
    return [(hits[index], definition_flags[index]) for index in order]


def _get_file_weight(file: str, context: RuleContext) -> float:
    if context.is_active_file(file):
        return 1.5
    if _THIRD_PARTY_PATH.search(file) or validation.is_generated_file(file):
        return 0.3
    if _TEST_PATH.search(file):
        return 0.7
    return 1


def _render_results(lines: list[str], line_hits: list[_Hit | None], context: RuleContext) -> str:
    """Return a summary marker, then the kept hits and the lines that are not hits, in their original order."""
    hit_count = sum(hit is not None for hit in line_hits)
    omitted_count = sum(not hit.is_kept for hit in line_hits if hit)
    summary = "overlong lines are cut at …"
    if omitted_count:
        summary = f"{omitted_count} of {hit_count} hits omitted, as noted below"
    output = [context.format_marker(summary)]
    for are_hits, pairs in groupby(zip(lines, line_hits, strict=True), lambda pair: pair[1] is not None):
        if are_hits:
            hits = [hit for _, hit in pairs if hit]
            output += _render_hits(hits, context, should_list_lines=omitted_count <= _MAX_LINE_NUMBERS)
        else:
            output += [line for line, _ in pairs]
    return "\n".join(output)


def _render_hits(hits: list[_Hit], context: RuleContext, *, should_list_lines: bool) -> list[str]:
    """Return the lines for consecutive `hits`, by file. One final marker lists the files with no kept hit."""
    visible_groups = []
    omitted_counts: Counter[str] = Counter()
    for group in _group_by_file(hits):
        file = group[0].file
        if file and not any(hit.is_kept for hit in group):
            omitted_counts[file] += len(group)
        else:
            visible_groups.append(group)
    output: list[str] = []
    headings = lossless.factor_directories([group[0].file for group in visible_groups])
    for (heading, name), group in zip(headings, visible_groups, strict=True):
        has_open_section = bool(output) and heading != END_MARKER
        if heading:
            output.append(heading)
        if group[0].file:
            output.append(f"@@ file {name}")
        elif has_open_section:
            output.append(END_MARKER)
        output += _render_file_hits(group, context, should_list_lines=should_list_lines)
    if omitted_counts:
        hit_count = format_count(omitted_counts.total(), "more hit")
        file_count = format_count(len(omitted_counts), "file")
        paths = describe_paths(omitted_counts, context.threshold)
        output.append(context.format_marker(f"{hit_count} in {file_count}: {paths}"))
    if hits[-1].file:
        output.append(END_MARKER)
    return output


def _render_file_hits(hits: list[_Hit], context: RuleContext, *, should_list_lines: bool) -> list[str]:
    output = [hit.prefix + hit.text for hit in hits if hit.is_kept]
    omitted = [hit for hit in hits if not hit.is_kept]
    if omitted:
        description = format_count(len(omitted), "more hit")
        if should_list_lines and omitted[0].line_number:
            description += ", at " + " ".join(hit.line_number for hit in omitted)
        output.append(context.format_marker(description))
    return output
