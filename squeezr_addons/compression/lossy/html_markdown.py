"""Converts an HTML page to Markdown that has all of the page's text. libxml2 parses it, and no tree is built."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from lxml import etree

from squeezr_addons.compression.lossy.html_tables import Table, UnsupportedMarkupError, parse_integer
from squeezr_addons.compression.text_scan import Deadline

_MAX_DEPTH = 256
_REPEATED_SPACES = re.compile("  +")
_REPEATED_LINE_BREAKS = re.compile("\r[ \r]*")
_REPEATED_BLANK_LINES = re.compile("\n\n\n+")
_NEWLINES = re.compile("\n+")
_EMPTY_LINE_START = re.compile("\n(?=\n)")
_BACKTICKS = re.compile("`+")
_HIDDEN_STYLE = re.compile(r"display\s*+:\s*+none|visibility\s*+:\s*+hidden", re.I)
_PREFORMATTED_STYLE = re.compile(r"white-space\s*+:\s*+(?:pre|break-spaces)", re.I)
# Matches the two characters on each side of an element boundary, joined by NUL, if one number continues across it.
_SPLIT_NUMBER = re.compile(r"\d\0[.,]\d|(?:\d[.,]|[-+\u2212$€£])\0\d")
# Stands for a space that must not be collapsed. The parser replaces any NUL in the page.
_FIXED_SPACE = "\0"
# Stands for a line break that merges with an adjacent one. The parser converts carriage returns to newlines.
_LINE_BREAK = "\r"
# Fills an empty line that must not be collapsed. No surrogate reaches the writer.
_FIXED_EMPTY_LINE = "\ud800"
# Appended to the page as a comment. An unclosed attribute value or raw text element prevents its parsing.
_END_COMMENT = "end of input"
_FENCE = "```"

_NON_CONTENT_TAGS = frozenset({"script", "style", "template", "rp"})
_LABELED_TAGS = frozenset({"svg", "input", "iframe", "embed", "object", "progress", "meter"})
_LABEL_ATTRIBUTES = ("aria-label", "title", "datetime")
_VALUE_ATTRIBUTES = ("name", "value", "max", "placeholder", "src", "data")
_STATE_ATTRIBUTES = ("checked", "selected", "disabled")
_CONTROL_TAGS = frozenset({"option", "optgroup", "select", "button"})
_CODE_TAGS = frozenset({"code", "kbd", "samp"})
_PREFORMATTED_TAGS = frozenset({"pre", "textarea", "xmp", "listing", "plaintext"})
_LIST_TAGS = frozenset({"ol", "ul", "menu", "dir"})
_ROW_GROUP_TAGS = frozenset({"thead", "tbody", "tfoot"})
_STRUCTURE_TAGS = _LIST_TAGS | _ROW_GROUP_TAGS | {"li", "table", "tr", "td", "th"}
_BLOCK_TAGS = frozenset(
    re.findall(
        r"\w+",
        "address article aside body caption center dd details dialog div dl dt fieldset figcaption figure footer form "
        "header hgroup legend main nav noscript p search section summary title",
    )
)
_HEADING_TAGS = frozenset(f"h{level}" for level in range(1, 7))
# Style sheets usually separate adjacent elements with one of these tags.
_SEPARATED_TAGS = frozenset({"a", "span", "time", "data", "output", "small"})
# Without delimiters, the text of these elements would merge into another value or lose its meaning.
_VALUE_DELIMITERS = {
    "sup": ("^(", ")"),
    "sub": ("_(", ")"),
    "rt": ("(", ")"),
    "option": (" [", "] "),
    "button": (" [", "] "),
    "label": (" ", " "),
    "q": ('"', '"'),
    "ins": ("<ins>", "</ins>"),
    **dict.fromkeys(("del", "s", "strike"), ("~~", "~~")),
}
_EMPHASIS_DELIMITERS = {"b": "**", "strong": "**", "i": "*", "em": "*"}


def render_markdown(page: str, deadline: Deadline) -> str | None:
    """Return `page` as Markdown, or None if it is so malformed or deeply nested that text could move or be lost."""
    writer = _MarkdownWriter(deadline)
    parser = etree.HTMLParser(target=writer, encoding="utf-8")  # type: ignore[call-overload]
    try:
        etree.fromstring(f"{page}<!--{_END_COMMENT}-->".encode(errors="replace"), parser)
    except UnsupportedMarkupError:
        return None
    # Unlike a browser, libxml2 closes `pre` at a table or list in it, and the indentation there would be lost.
    has_closed_pre = any(error.message.strip().endswith("end tag : pre") for error in parser.error_log)
    if has_closed_pre or parser.error_log.filter_from_fatals() or writer.last_comment != _END_COMMENT:
        return None
    return writer.get_markdown()


@dataclass(slots=True)
class _List:
    next_number: int | None
    """None if the items have no known numbers."""
    step: int = 1
    has_open_item: bool = False

    def take_bullet(self, item_attributes: Mapping[str, str]) -> str:
        """Return the bullet of the next item, and advance `next_number`."""
        if self.next_number is None:
            return "-"
        number = parse_integer(item_attributes.get("value", ""), self.next_number)
        self.next_number = number + self.step
        return f"{number}."


class _Context(NamedTuple):
    """How an element's content is written. Its children inherit it."""

    is_omitted: bool = False
    is_code: bool = False
    is_preformatted: bool = False
    is_svg: bool = False
    is_math: bool = False


_CONTEXT_CHANGES = {
    **{tag: {"is_omitted": True} for tag in _NON_CONTENT_TAGS},
    **{tag: {"is_code": True} for tag in _CODE_TAGS},
    **{tag: {"is_code": True, "is_preformatted": True} for tag in _PREFORMATTED_TAGS},
    "svg": {"is_svg": True},
    "math": {"is_math": True},
}


@cache
def _derive_context(parent_context: _Context, tag: str) -> _Context:
    return parent_context._replace(**_CONTEXT_CHANGES[tag])


class _MarkdownWriter:
    """An lxml parser target, which replaces the text of each element by its Markdown when the element ends."""

    def __init__(self, deadline: Deadline) -> None:
        self.last_comment = ""
        self._deadline = deadline
        self._parts: list[str] = []
        self._context = _Context()
        self._open_elements: list[tuple[Mapping[str, str], int, _Context, str]] = []
        """For each open element: its attributes, its index in `_parts`, its parent's context and the text before it."""
        self._lists = [_List(None)]
        self._tables = [Table()]
        """The open tables, after one that represents the page and never gets a cell."""
        self._previous_tag = ""
        """The tag of the element that just ended, if no text has followed it."""
        self._previous_text = ""
        """The last text, if only inline tags have followed it."""
        self._needs_separator = False
        self._icon_class = ""
        """The class of the last element without text in the current table cell."""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        if len(self._open_elements) >= _MAX_DEPTH:
            raise UnsupportedMarkupError(f"the page is nested more than {_MAX_DEPTH} levels deep")
        attributes = attributes or {}  # lxml's own empty mapping is slow
        context = self._context
        if context.is_svg:
            if tag != "tspan" or attributes.keys() & {"x", "y", "dx", "dy"}:
                self._parts.append(" ")
        elif tag in _STRUCTURE_TAGS:
            self._previous_text = ""
            if not (context.is_omitted or context.is_math):
                self._start_structure(tag, attributes)
        elif tag in _SEPARATED_TAGS and self._previous_tag in _SEPARATED_TAGS and not context.is_code:
            self._needs_separator = True
        elif tag == self._previous_tag == "code" and context.is_preformatted and "\n" in self._parts[-1]:
            self._parts.append("\n")  # separates two listings in one block
        elif tag in _BLOCK_TAGS or tag == "br":
            self._previous_text = ""
        self._previous_tag = ""
        self._open_elements.append((attributes, len(self._parts), context, self._previous_text))
        if tag in _CONTEXT_CHANGES and "shadowrootmode" not in attributes:  # a shadow root's template is rendered
            self._context = _derive_context(context, tag)
        if "style" in attributes and _PREFORMATTED_STYLE.search(attributes["style"]):
            self._context = self._context._replace(is_preformatted=True)

    def data(self, text: str) -> None:
        context = self._context
        if context.is_omitted:
            return
        if self._needs_separator and not _SPLIT_NUMBER.search(f"{self._previous_text[-2:]}\0{text[:2]}"):
            self._parts.append(" ")
        self._needs_separator = False
        self._previous_tag = ""
        self._previous_text = text
        if context.is_preformatted:
            self._parts.append(_fill_empty_lines(text.replace(" ", _FIXED_SPACE)))
        elif context.is_code and "\n" not in text:
            self._parts.append(text.replace("  ", _FIXED_SPACE * 2))
        else:
            self._parts.append(text.replace("\n", " ").replace("\t", " "))

    def comment(self, text: str) -> None:
        self.last_comment = text

    def end(self, tag: str) -> None:
        is_omitted = self._context.is_omitted
        attributes, start, self._context, preceding_text = self._open_elements.pop()
        if is_omitted:
            return
        content = "".join(self._parts[start:])
        if self._context.is_math:  # the structure of a formula is part of its value
            content = f"<{tag}>{content}</{tag}>"
        elif not self._context.is_svg:
            if attributes:
                content = self._apply_attributes(tag, attributes, content)
            if tag != "span":  # the most frequent tag, which has no Markdown
                content = self._format_element(tag, attributes, content, preceding_text)
        self._parts[start:] = [content]
        self._previous_tag = tag
        self._needs_separator = False

    def close(self) -> None:
        """Do nothing. lxml requires this method, and calls it after an error too."""

    def get_markdown(self) -> str:
        return _collapse_whitespace("".join(self._parts)).replace(_FIXED_SPACE, " ").replace(_FIXED_EMPTY_LINE, "")

    def _start_structure(self, tag: str, attributes: Mapping[str, str]) -> None:
        """Start a part of a list or table. Raise UnsupportedMarkupError if libxml2 gives it an invalid parent."""
        table = self._tables[-1]
        if tag in _LIST_TAGS:
            self._lists.append(_create_list(tag, attributes))
        elif tag == "table":
            self._tables.append(Table())
        elif self._lists[-1].has_open_item if tag == "li" else table.has_open_cell:
            raise UnsupportedMarkupError(f"<{tag}> starts inside an unclosed list item or table cell")
        elif tag == "li":
            self._lists[-1].has_open_item = True
        elif len(self._tables) == 1:
            raise UnsupportedMarkupError(f"<{tag}> is outside any table")
        elif tag in ("td", "th"):
            table.has_open_cell = True
            self._icon_class = ""
        else:
            self._parts.append(_format_line(table.take_row(is_explicit=False)))

    def _apply_attributes(self, tag: str, attributes: Mapping[str, str], content: str) -> str:
        """Return `content` with the labels and states in `attributes`."""
        if tag in _LABELED_TAGS or tag == "img":
            return content
        if tag == "math":
            return attributes.get("alttext") or content
        if tag in _CONTROL_TAGS:
            content = _label_control(tag, attributes, content)
        if not content and tag != "tr":
            self._icon_class = attributes.get("class") or self._icon_class
            if not attributes.keys().isdisjoint(_LABEL_ATTRIBUTES):
                content = _describe_element(tag, attributes, "")
        if _is_hidden(attributes):
            is_multiline = "\n" in content.strip() or _LINE_BREAK in content
            padding = _LINE_BREAK if is_multiline else ""
            return _add_delimiters(content, f"[hidden: {padding}", f"{padding}]")
        return content

    def _format_element(self, tag: str, attributes: Mapping[str, str], content: str, preceding_text: str) -> str:
        if tag in _STRUCTURE_TAGS:
            return self._format_structure(tag, attributes, content)
        if tag in _VALUE_DELIMITERS:
            return _add_delimiters(content, *_VALUE_DELIMITERS[tag])
        if tag in _LABELED_TAGS:
            return _describe_element(tag, attributes, content, has_class=self._tables[-1].has_open_cell)
        if tag == "br":
            return "\n"
        if tag == "img":
            return _format_image(attributes)
        if self._context.is_code:
            is_line = tag in _BLOCK_TAGS or tag in _HEADING_TAGS or tag in ("pre", "hr", "blockquote")
            return content.removesuffix("\n") + "\n" if is_line else content
        if tag in _BLOCK_TAGS:
            return f"\n\n{content}\n\n"
        if tag == "a":
            return _format_link(content, attributes.get("href", ""), attributes.get("title", ""))
        if tag in _EMPHASIS_DELIMITERS:
            return _format_emphasis(content, _EMPHASIS_DELIMITERS[tag], preceding_text)
        if tag in _CODE_TAGS:
            return _format_inline_code(content)
        if tag in _HEADING_TAGS:
            return _add_delimiters(content, f"\n\n{'#' * int(tag[1])} ", "\n\n")
        if tag in _PREFORMATTED_TAGS and content:
            return _format_code_block(content)
        match tag:
            case "blockquote":
                self._deadline.raise_if_expired()
                return f"\n\n> {_prefix_later_lines(content, '> ')}\n\n"
            case "hr":
                return "\n\n---\n\n"
            case "video" | "audio" | "source":
                return _format_link(content.strip() or tag, attributes.get("src", ""), "")
        return content

    def _format_structure(self, tag: str, attributes: Mapping[str, str], content: str) -> str:
        """Return the Markdown of a part of a list or table. A cell's text is returned with its row."""
        self._deadline.raise_if_expired()
        if tag in _LIST_TAGS:
            self._lists.pop()
            is_direct_child = len(self._lists) > 1 and not self._lists[-1].has_open_item
            return _format_list(tag, attributes, content, is_indented=is_direct_child)
        if tag == "li":
            self._lists[-1].has_open_item = False
            bullet = self._lists[-1].take_bullet(attributes)
            return _format_line(f"{bullet} {_prefix_later_lines(content, _FIXED_SPACE * (len(bullet) + 1))}")
        table = self._tables[-1]
        if tag in ("td", "th"):
            table.has_open_cell = False
            icon = f'[class="{self._icon_class}"]' if self._icon_class and self._previous_tag else ""
            table.add_cell(_format_cell(content) or icon, attributes)
            return ""
        row = table.take_row(is_explicit=tag == "tr")
        if row and _is_hidden(attributes):
            row += " (hidden row)"
        content = content.strip(" \n") + _format_line(row)
        if tag in _ROW_GROUP_TAGS:
            table.end_row_group()
        elif tag == "table":
            self._tables.pop()
            return f"\n\n{content}\n\n"
        return content


def _create_list(tag: str, attributes: Mapping[str, str]) -> _List:
    is_reversed = "reversed" in attributes
    if tag != "ol" or (is_reversed and "start" not in attributes):
        return _List(None)
    return _List(parse_integer(attributes.get("start", ""), 1), step=-1 if is_reversed else 1)


def _format_list(tag: str, attributes: Mapping[str, str], content: str, *, is_indented: bool) -> str:
    """Return a list, after a note if a browser numbers it in a way that its bullets do not show."""
    if tag == "ol" and attributes.get("type", "1") != "1":
        content = f"(list type {attributes['type']}){_LINE_BREAK}{content}"
    if tag == "ol" and "reversed" in attributes:
        content = f"(reversed list){_LINE_BREAK}{content}"
    return _format_line(_indent_lines(content)) if is_indented else f"\n\n{content}\n\n"


def _format_cell(content: str) -> str:
    """Return a cell's text on one line, or on indented lines of its own if it has a code block or a table."""
    text = _collapse_whitespace(content)
    if _FENCE in text or (text.endswith(" |") and text.startswith("| ")) or "\n| " in text:
        return f"\n{_indent_lines(text)}\n"
    return _NEWLINES.sub("<br>", text).replace("|", "\\|")


def _format_line(text: str) -> str:
    return f"{_LINE_BREAK}{text}{_LINE_BREAK}" if text else ""


def _fill_empty_lines(text: str) -> str:
    return _EMPTY_LINE_START.sub(f"\n{_FIXED_EMPTY_LINE}", text) if "\n\n" in text else text


def _collapse_whitespace(text: str) -> str:
    text = _REPEATED_LINE_BREAKS.sub("\n", text)
    text = _REPEATED_SPACES.sub(" ", text).replace(" \n", "\n").replace("\n ", "\n")
    return _REPEATED_BLANK_LINES.sub("\n\n", text).strip(" \n")


def _prefix_later_lines(content: str, prefix: str) -> str:
    """Return `content` with `prefix` before each line but the first. Blank lines stay only beside code."""
    content = _collapse_whitespace(content)
    if _FENCE not in content:
        content = content.replace("\n\n", "\n")
    return content.replace("\n", f"\n{prefix}")


def _indent_lines(content: str) -> str:
    indentation = _FIXED_SPACE * 2
    return indentation + _prefix_later_lines(content, indentation)


def _add_delimiters(content: str, opening: str, closing: str) -> str:
    """Return `content` with `opening` and `closing` inside the whitespace around it. A blank one gets neither."""
    text = content.strip(" \n")
    if not text:
        return content
    leading_space, _, trailing_space = content.partition(text)
    return f"{leading_space}{opening}{text}{closing}{trailing_space}"


def _format_emphasis(content: str, delimiter: str, preceding_text: str) -> str:
    """Return `content` between delimiters, unless they could be read as operators, as in `2*n*`."""
    previous_character = "" if content.startswith(" ") else preceding_text[-1:]
    if previous_character.isalnum() or previous_character == "*" or content.strip() == "*":
        return content
    return _add_delimiters(content, delimiter, delimiter)


def _create_code_delimiter(content: str, min_length: int) -> str:
    """Return at least `min_length` backticks, and more than any sequence of them in `content`."""
    return "`" * max([min_length, *(len(backticks) + 1 for backticks in _BACKTICKS.findall(content))])


def _format_inline_code(content: str) -> str:
    if "\n" in content.strip("\n"):
        return _format_code_block(content)
    if "`" not in content:
        return _add_delimiters(content, "`", "`")
    delimiter = _create_code_delimiter(content, 1)
    return _add_delimiters(content, f"{delimiter} ", f" {delimiter}")


def _format_code_block(content: str) -> str:
    fence = _create_code_delimiter(content, len(_FENCE))
    code = _fill_empty_lines(content.strip(f"\n{_FIXED_EMPTY_LINE}"))
    return f"\n\n{fence}\n{code}\n{fence}\n\n"


def _format_link(content: str, url: str, title: str) -> str:
    if not url or url == content or url.startswith("data:"):
        return content
    if title == content:
        title = ""
    return _add_delimiters(content, "[", f']({url} "{title}")' if title else f"]({url})")


def _format_image(attributes: Mapping[str, str]) -> str:
    url = attributes.get("src", "")
    label = attributes.get("alt") or attributes.get("aria-label") or attributes.get("title", "")
    return f"![{label}]({'' if url.startswith('data:') else url})"


def _is_hidden(attributes: Mapping[str, str]) -> bool:
    return "hidden" in attributes or ("style" in attributes and bool(_HIDDEN_STYLE.search(attributes["style"])))


def _label_control(tag: str, attributes: Mapping[str, str], content: str) -> str:
    """Return the `content` of a button or a part of a selection list, after its name and states."""
    label = attributes.get("name" if tag == "select" else "label", "")
    if tag == "option" and not content.strip():
        content, label = label or attributes.get("value", ""), ""
    prefix = " ".join(filter(None, [label, *(name for name in _STATE_ATTRIBUTES if name in attributes)]))
    return f" {prefix}: {content}" if prefix else content


def _describe_element(tag: str, attributes: Mapping[str, str], content: str, *, has_class: bool = False) -> str:
    """Return the text that represents an icon, a frame or a form field. `has_class` names an unlabeled one by class."""
    words = list(dict.fromkeys([*(attributes.get(name, "").strip() for name in _LABEL_ATTRIBUTES), content.strip()]))
    if tag in _LABELED_TAGS:
        for name in _VALUE_ATTRIBUTES:
            value = attributes.get(name)
            if value and not value.startswith("data:"):
                words.append(f'{name}="{value.replace(" ", _FIXED_SPACE)}"')
        words += [name for name in _STATE_ATTRIBUTES if name in attributes]
    if has_class and not any(words):
        words = [tag, attributes.get("class", "")]
    if tag in _LABELED_TAGS and (attributes.get("type") == "hidden" or _is_hidden(attributes)):
        words.insert(0, "hidden:" if any(words) else f"hidden: {tag}")
    return f" [{' '.join(filter(None, words)) or tag}] "
