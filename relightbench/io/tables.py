"""Reads delimited tables as people type them or spreadsheets save them."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from relightbench.io.files import File, FileError

TableRow = tuple[int, list[str]]  # line number, cells
_DELIMITERS = "\t;,| "
_MAX_TITLE_ROW_COUNT = 20


@dataclass(frozen=True)
class HeadedTable:
    """The rows below a header.

    Attributes:
        headings: The cells of the header, as written.
        columns: The name of each column, or "" for an ignored one.
        rows: Each row's line number, and its cells by column name, with "" for a missing cell.
    """

    headings: list[str]
    columns: list[str]
    rows: list[tuple[int, dict[str, str]]]


def read_table_candidates(file: File, max_bytes: int) -> Iterator[list[TableRow]]:
    """Yield the non-blank rows of `file`, once for each delimiter that occurs in it.

    Raises:
        FileError: `file` exceeds `max_bytes`, is not UTF-8, or cannot be parsed.
    """
    try:
        text = file.read(max_bytes).decode("utf-8-sig")
        for delimiter in (delimiter for delimiter in _DELIMITERS if delimiter in text):
            reader = csv.reader(
                io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
            )
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
            yield [(line_number, cells) for line_number, cells in rows if any(cells)]
    except UnicodeDecodeError:
        raise FileError('is not UTF-8; save it as "CSV UTF-8"') from None
    except csv.Error as error:
        raise FileError(f"cannot be read as a table ({error})") from error


def find_header(
    candidates: Iterable[list[TableRow]], parse_header: Callable[[list[str]], list[str] | None]
) -> HeadedTable | None:
    """Return the table below the first header in any candidate, or None if there is no header.

    Args:
        candidates: The output of `read_table_candidates`.
        parse_header: Maps a row's cells to column names, with "" for a column to ignore, or to
            None if the row is not a header.

    Raises:
        FileError: A column name is repeated, no row follows the header, or a row is wider than it.
    """
    for rows in candidates:
        for index, (_, headings) in enumerate(rows[:_MAX_TITLE_ROW_COUNT]):
            if columns := parse_header(headings):
                return _build_table(headings, columns, rows[index + 1 :])
    return None


def _build_table(headings: list[str], columns: list[str], rows: list[TableRow]) -> HeadedTable:
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise FileError(f"has two columns for the {repeated[0]}; keep one")
    if not rows:
        raise FileError("has a header and no rows")
    _validate_row_widths(rows, headings)
    indices = {name: index for index, name in enumerate(columns) if name}
    named_rows = [
        (line_number, {name: cells[i] if i < len(cells) else "" for name, i in indices.items()})
        for line_number, cells in rows
    ]
    return HeadedTable(headings, columns, named_rows)


def _validate_row_widths(rows: list[TableRow], headings: list[str]) -> None:
    """Raise `FileError` if any of `rows` has a value to the right of the last heading."""
    width = max(index for index, heading in enumerate(headings) if heading) + 1
    if line_numbers := [str(line_number) for line_number, cells in rows if any(cells[width:])]:
        raise FileError(
            f"has more cells than headings on line {', '.join(line_numbers[:9])}; with decimal "
            "commas, separate the cells by semicolons"
        )
