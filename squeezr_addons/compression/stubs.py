"""Builds the short replacements for tool descriptions, old tool results and old assistant text."""

import re
from collections import Counter
from dataclasses import dataclass, field

from squeezr_addons.compression import text_scan
from squeezr_addons.compression.markers import format_count, format_marker, has_markers

ELLIPSIS = "…"

_MIN_OMITTED_LENGTH = 400
_RULE = re.compile(
    r"\b(?:must|never|only|do not|(?<!you )don['’]t|always|cannot|required|avoid|important"
    r"|not supported|will (?:fail|error))\b|\bfirst(?=[.;]| —)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)(?<!\d\.) +(?=[A-Z`(*\"])|(?<=[。！？])")
_DEPENDS_ON_PREVIOUS = re.compile(r"(?:Instead|Otherwise|Then|Unless|Except|But|That|It|They|The exception)\b")
_QUALIFIES_PREVIOUS = re.compile(r"(?:Instead|Otherwise|Unless|Except|The exception)\b")
_COMMENT = re.compile(r"^ +// .*", re.MULTILINE)  # A comment in a code example.
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d+[.)]) ")
_HEADING = re.compile(r"#+ ")
# A description that matches is the model's only reference for what it can call, or for the input syntax.
_API_REFERENCE = re.compile(
    r"^\s*(?:declare |(?:export )?(?:interface|type|namespace) \w+ *[={<]|(?:Args|Arguments|Parameters):\s*$|:param "
    r"|\*\*\* Begin Patch)",
    re.MULTILINE,
)

_CODE_SPAN = re.compile(r"`([^`\n]{3,60})`")
_FIRST_SENTENCE_END = re.compile(r"(?<=[.!?:])\s|\n")
_MAX_LINE_LENGTH = 240
_KEYWORD_COUNT = 10


@dataclass(slots=True)
class _Paragraph:
    """A paragraph, a list item or a heading."""

    text: str
    parent: "_Paragraph | None" = None
    sentences: list[str] = field(default_factory=list)
    kept_indexes: set[int] = field(default_factory=set)

    @property
    def depth(self) -> int:
        if _HEADING.match(self.text):
            return -1
        return len(self.text) - len(self.text.lstrip()) + bool(_LIST_ITEM.match(self.text))


def compress_description(description: str, original_id: str) -> str | None:
    """Return the first paragraph of a tool's `description`, and each sentence that states a rule with its context.

    Return None if `description` must stay whole, or too little would be omitted.
    """
    if has_markers(description) or _API_REFERENCE.search(description):
        return None
    first_paragraph, *remainder = re.split(r"\r?\n[ \t]*\r?\n", description.strip(), maxsplit=1)
    if not remainder or not _is_english(remainder[0]):
        return None

    paragraphs = _parse_paragraphs(remainder[0])
    _select_rule_sentences(paragraphs, is_in_leading_list=first_paragraph.rstrip().endswith(":"))
    omitted_length = sum(
        len(sentence)
        for paragraph in paragraphs
        for index, sentence in enumerate(paragraph.sentences)
        if index not in paragraph.kept_indexes
    )
    if omitted_length < _MIN_OMITTED_LENGTH:
        return None

    lines = [first_paragraph]
    for line in map(_format_paragraph, paragraphs):
        if line != ELLIPSIS or not lines[-1].endswith(ELLIPSIS):
            lines.append(line)
    lines.append(format_marker(f"{omitted_length} characters of this description omitted, at {ELLIPSIS}", original_id))
    return "\n".join(lines)


def _is_english(text: str) -> bool:
    """Return True if `text` is in English, the only language in which rules are recognized."""
    return len(re.findall(r"\b(?:the|to|of|and|is|for|you|with)\b", text)) * 200 > len(text)


def _parse_paragraphs(text: str) -> list[_Paragraph]:
    """Split `text` into paragraphs, each linked to the heading or list introduction that it is under."""
    paragraphs: list[_Paragraph] = []
    is_wrapped = False
    for line in text.splitlines():
        if not line.strip():
            is_wrapped = False
            continue
        if is_wrapped and not (_LIST_ITEM.match(line) or _HEADING.match(line)):
            paragraphs[-1].text += "\n" + line
        else:
            paragraphs.append(_Paragraph(line))
        is_wrapped = not (line.rstrip().endswith((".", ":", "!", "?")) or _HEADING.match(line))

    ancestors: list[_Paragraph] = []
    for paragraph in paragraphs:
        paragraph.sentences = list(filter(None, _SENTENCE_END.split(paragraph.text.rstrip())))
        while ancestors and ancestors[-1].depth >= paragraph.depth:
            ancestors.pop()
        if ancestors:
            paragraph.parent = ancestors[-1]
        if paragraph.depth < 0 or paragraph.text.rstrip().endswith(":"):
            ancestors.append(paragraph)
    return paragraphs


def _select_rule_sentences(paragraphs: list[_Paragraph], *, is_in_leading_list: bool) -> None:
    """Set the `kept_indexes` of `paragraphs`. With `is_in_leading_list`, the leading list items stay whole."""
    rule_list_ids: set[int] = set()
    for paragraph in paragraphs:
        sentences = paragraph.sentences
        is_in_leading_list &= paragraph.depth > 0
        # The items of a list that a rule introduces are part of that rule.
        if is_in_leading_list or id(paragraph.parent) in rule_list_ids:
            paragraph.kept_indexes = set(range(len(sentences)))
        for index, sentence in enumerate(sentences):
            if not _is_rule(sentence):
                continue
            paragraph.kept_indexes.add(index)
            if index and _DEPENDS_ON_PREVIOUS.match(sentence):
                paragraph.kept_indexes.add(index - 1)
            if index + 1 < len(sentences) and _QUALIFIES_PREVIOUS.match(sentences[index + 1]):
                paragraph.kept_indexes.add(index + 1)
        if not paragraph.kept_indexes:
            continue
        if paragraph.depth >= 0 and sentences[-1].endswith(":"):
            paragraph.kept_indexes.add(len(sentences) - 1)
            rule_list_ids.add(id(paragraph))
        # The last sentence of each ancestor gives the subject of the rule.
        ancestor = paragraph.parent
        while ancestor:
            ancestor.kept_indexes.add(len(ancestor.sentences) - 1)
            ancestor = ancestor.parent


def _is_rule(sentence: str) -> bool:
    return bool(_RULE.search(_COMMENT.sub("", sentence)))


def _format_paragraph(paragraph: _Paragraph) -> str:
    """Return the kept sentences of `paragraph`, with an ellipsis for each run of omitted ones."""
    parts: list[str] = []
    for index, sentence in enumerate(paragraph.sentences):
        if index in paragraph.kept_indexes:
            parts.append(sentence)
        elif parts[-1:] != [ELLIPSIS]:
            parts.append(ELLIPSIS)
    text = " ".join(parts)
    bullet = _LIST_ITEM.match(paragraph.text)
    if bullet and paragraph.kept_indexes and 0 not in paragraph.kept_indexes:
        return bullet[0] + text
    return text


def build_assistant_text_stub(text: str, original_id: str) -> str:
    """Return the first sentence of `text`, and a marker with its most frequent code spans and terms."""
    first_sentence = _FIRST_SENTENCE_END.split(text.strip()[:_MAX_LINE_LENGTH], maxsplit=1)[0]
    span_counts = Counter(_CODE_SPAN.findall(text))
    term_counts = Counter(text_scan.extract_terms(_CODE_SPAN.sub(" ", text)))
    keywords = [span for span, _ in span_counts.most_common(_KEYWORD_COUNT // 2)]
    keywords += [term for term, _ in term_counts.most_common(_KEYWORD_COUNT - len(keywords))]
    description = f"old answer summarized, {format_count(len(text.split()), 'word')}, about: {', '.join(keywords)}"
    return f"{first_sentence}\n{format_marker(description, original_id)}"
