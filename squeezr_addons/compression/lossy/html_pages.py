"""Finds the HTML page in a tool's output, and replaces it by Markdown if that passes validation."""

import re

from squeezr_addons.compression import validation
from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.compression.markers import MARKER_PREFIX

MAX_HTML_LENGTH = 1 << 20
_MIN_MARKDOWN_LENGTH = 100
_HTML_START = re.compile(
    r"\ufeff?\s*+(?:<\?xml[^>]*+>\s*+)?(?:<!--.{0,500}?-->\s*+)?<(?:!doctype html|html)\b", re.I | re.S
)
# Matches the page's end tag, or a whole comment or script, in which that tag is only text.
_END_TAG_OR_RAW_TEXT = re.compile(
    r"<(?:(?P<end_tag>/html\s*+>)|!(?=--).*?(?:-->|(?P<open_comment>\Z))"
    r"|script\b.*?(?:</script\s*+>|(?P<open_script>\Z)))",
    re.I | re.S,
)
_UP_TO_LAST_END_TAG = re.compile(r".*</[\w-]++>", re.S)


def is_html(text: str) -> bool:
    return bool(_HTML_START.match(text))


def convert_html_to_markdown(text: str, context: RuleContext) -> str | None:
    """Return `text` with the page at its start as validated Markdown. The text after the page is kept verbatim.

    Return None if there is no such page, it has almost nothing but markup, or Markdown would misrepresent it.
    """
    if len(text) > MAX_HTML_LENGTH or not is_html(text):
        return None
    from squeezr_addons.compression.lossy.html_markdown import render_markdown

    page_end, is_complete = _find_page_end(text)
    markdown = render_markdown(text[:page_end], context.deadline)
    if not markdown or len(markdown) <= _MIN_MARKDOWN_LENGTH or MARKER_PREFIX in markdown:
        return None
    marker = context.format_marker(f"{page_end} characters of HTML as Markdown; tags, scripts and styles omitted")
    rewrite = f"{marker}\n{markdown}\n{text[page_end:].removeprefix('\n')}".rstrip("\n")
    # Markdown never has the lines of a complete page verbatim, so only its truncation notices are required.
    # Without an end tag, any line may be the error of the program that fetched the page.
    required_text = "\n".join(validation.get_protected_lines(text).truncations.values()) if is_complete else text
    return None if validation.find_violation(required_text, rewrite) else rewrite


def _find_page_end(text: str) -> tuple[int, bool]:
    """Return the offset at which the first page in `text` ends, and whether `</html>` ends it.

    An incomplete page ends at its last end tag before any unclosed comment or script.
    """
    search_end = len(text)
    for match in _END_TAG_OR_RAW_TEXT.finditer(text):
        if match.lastgroup == "end_tag":
            return match.end(), True
        if match.lastgroup:
            search_end = match.start()
    page = _UP_TO_LAST_END_TAG.match(text, 0, search_end)
    return page.end() if page else 0, False
