"""Lays out the cells of an HTML table as Markdown rows, each cell in the column that a browser gives it."""

import re
from collections.abc import Mapping

_MAX_COLUMN_COUNT = 1000
_MAX_ROWSPAN = 65534
_INTEGER = re.compile(r"\s*+([-+]?[0-9]{1,9})(?![0-9])")


class UnsupportedMarkupError(Exception):
    """Markdown would misrepresent the page."""


class Table:
    """The current row of a table, and the cells of earlier rows that extend into it."""

    def __init__(self) -> None:
        self.has_open_cell = False
        self._cells: list[str] = []
        self._pending_column_count = 0
        """The further columns that the last cell spans. They are written only if another cell follows."""
        self._row_index = 0
        self._span_end_rows: dict[int, int] = {}
        """For each column with a rowspan, the index of the first row after it."""

    def add_cell(self, text: str, attributes: Mapping[str, str]) -> None:
        """Append a cell to the current row, after a placeholder for each column that another cell spans."""
        self._fill_spanned_columns()
        column = len(self._cells)
        colspan = max(parse_integer(attributes.get("colspan", ""), 1), 1)
        rowspan = parse_integer(attributes.get("rowspan", ""), 1)
        if column + colspan > _MAX_COLUMN_COUNT:
            raise UnsupportedMarkupError(f"a row has {column + colspan} columns; the limit is {_MAX_COLUMN_COUNT}")
        if colspan > 1:
            text += f" (colspan {colspan})"
        if rowspan > 1 or rowspan == 0:  # 0 extends to the end of the row group
            text += f" (rowspan {rowspan})"
            end_row = self._row_index + (rowspan or _MAX_ROWSPAN)
            self._span_end_rows.update(dict.fromkeys(range(column, column + colspan), end_row))
        if self._cells and "\n" in self._cells[-1]:  # the row continues on a new line
            text = f"(column {column + 1}) {text}"
        self._cells.append(text)
        self._pending_column_count = colspan - 1

    def take_row(self, *, is_explicit: bool) -> str:
        """Return the current row and start the next. Without a `tr` element (`is_explicit`), a row needs a cell."""
        if not (self._cells or is_explicit):
            return ""
        last_column = max(self._span_end_rows, default=-1)
        while len(self._cells) + self._pending_column_count <= last_column:
            self._fill_spanned_columns()
            if len(self._cells) <= last_column:
                self._cells.append("")
        row = f"| {' | '.join(self._cells)} |" if self._cells else ""
        self._cells = []
        self._pending_column_count = 0
        self._row_index += 1
        self._span_end_rows = {column: end for column, end in self._span_end_rows.items() if end > self._row_index}
        return row

    def end_row_group(self) -> None:
        """Discard the rowspans, which never extend beyond a `thead`, `tbody` or `tfoot`."""
        self._span_end_rows.clear()

    def _fill_spanned_columns(self) -> None:
        self._cells += ["←"] * self._pending_column_count
        self._pending_column_count = 0
        while len(self._cells) in self._span_end_rows:
            self._cells.append("↑")


def parse_integer(text: str, default: int) -> int:
    """Return the integer at the start of the attribute value `text`, or `default` if there is none."""
    match = _INTEGER.match(text)
    return int(match[1]) if match else default
