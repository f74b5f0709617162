"""Formats rows as CSV or terminal text, without letting user text act as a formula or an escape."""

import csv
import io
import math
from collections.abc import Mapping, Sequence

COLUMN_SEPARATOR = "  "
FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_unprintable(text: str) -> str:
    """Replace line breaks, terminal escapes and bidirectional marks in `text` by "?".

    Unicode spaces become plain spaces.
    """
    if text.isprintable():
        return text
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() and character > "\x85" else "?"


def format_number(value: float | None, decimals: int = 4) -> str:
    """Format `value` with `decimals` digits and no negative zero; None and NaN give ""."""
    return "" if value is None or math.isnan(value) else f"{value:z.{decimals}f}"


def _escape_formula(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = escape_unprintable(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Format `rows` as CSV, with a column for each key of any row.

    A string that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    buffer = io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.DictWriter(buffer, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _escape_formula(value) for key, value in row.items()} for row in rows)
    return buffer.getvalue()


def format_text_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` in columns under `headings` and a rule."""
    lines = [[escape_unprintable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(COLUMN_SEPARATOR.join(map(str.ljust, line, widths)).rstrip() for line in lines)
