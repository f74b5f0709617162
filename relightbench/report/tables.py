"""Renders columns of cells as terminal text, Markdown or LaTeX. Every table goes through here."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from relightbench.io.text_tables import COLUMN_SEPARATOR, escape_unprintable, format_text_table
from relightbench.report.markup import escape_latex, escape_markdown

LATEX_REQUIREMENTS = (
    r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a wide table shrinks to fit."
)
_ARROWS = {0: "", 1: " ↑", -1: " ↓"}
# In characters: a longer text column wraps, and a longer annotated name takes several lines.
_MAX_TEXT_WIDTH = 40
_MAX_ANNOTATED_WIDTH = 32


@dataclass(frozen=True)
class Cell:
    """Plain text, which each format escapes, and how to emphasise it."""

    text: str
    best: bool = False  # bold
    order: float | None = None  # the sort key in a numeric column
    is_reference: bool = False  # on a name, whose whole row is then marked
    second: bool = False  # underlined
    has_dagger: bool = False
    annotation: str = ""  # follows the text, in smaller type where the format has one
    is_raw_latex: bool = False  # whether `text` goes into LaTeX unescaped


@dataclass(frozen=True)
class Column:
    """A heading and one cell for each row."""

    heading: str
    cells: list[Cell]
    direction: int = 0  # 1 where higher is better, -1 where lower is
    numeric: bool = False
    group: str = ""  # a heading above adjacent columns

    @property
    def label(self) -> str:
        """The heading, with an arrow for the direction."""
        return self.heading + _ARROWS[self.direction]


# Maps the index of a row to the title of the section that starts with it.
Sections = Mapping[int, Cell]


def transpose_columns(columns: Sequence[Column]) -> list[tuple[Cell, ...]]:
    """Return the cells of `columns` row by row."""
    return list(zip(*(column.cells for column in columns), strict=True))


def estimate_width(columns: Sequence[Column]) -> int:
    """Estimate the width of the LaTeX table in characters; annotations are set smaller."""

    def estimate_cell_width(cell: Cell) -> int:
        text = re.sub(r"\\cite\w*{.*?}", "[00]", cell.text) if cell.is_raw_latex else cell.text
        annotated_width = min(len(text) + len(cell.annotation), _MAX_ANNOTATED_WIDTH)
        return max(len(text), (len(text) + 3 * annotated_width) // 4)

    return sum(
        max(len(column.label), *map(estimate_cell_width, column.cells)) + 1 for column in columns
    )


def render_text(columns: Sequence[Column], sections: Sections | None = None) -> str:
    """Render aligned plain text. It shows daggers and annotations, and no emphasis."""
    rows = []
    for title, cells in _iter_rows(columns, sections):
        if title:
            rows.append(_pad_row(f"{title.text}:", columns))
        rows.append([_append_marks(cell.text, cell) for cell in cells])
    labels = [column.label for column in columns]
    if not any(column.group for column in columns):
        return format_text_table(labels, rows)
    widths = [max(map(len, texts)) for texts in zip(labels, *rows, strict=True)]
    spans = []
    for group, members in groupby(range(len(columns)), lambda index: columns[index].group):
        *indices, last = members
        leading_width = sum(widths[index] + len(COLUMN_SEPARATOR) for index in indices)
        labels[last] = labels[last].ljust(max(widths[last], len(group) - leading_width))
        spans.append(escape_unprintable(group).ljust(leading_width + len(labels[last])))
    return f"{COLUMN_SEPARATOR.join(spans).rstrip()}\n{format_text_table(labels, rows)}"


def render_markdown(columns: Sequence[Column], sections: Sections | None = None) -> str:
    """Render a GitHub-flavoured Markdown table."""
    rows = [
        [escape_markdown(_get_full_label(column)) for column in columns],
        ["--:" if column.numeric else "---" for column in columns],
    ]
    for title, cells in _iter_rows(columns, sections):
        if title:
            rows.append(_pad_row(f"*{escape_markdown(title.text)}*", columns))
        rows.append(list(map(_render_markdown_cell, cells)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def render_latex(
    columns: Sequence[Column],
    sections: Sections | None = None,
    *,
    caption: str,
    notes: Sequence[str] = (),
    label: str | None = None,
    is_wide: bool = False,
    numeric_alignment: str = "r",
) -> str:
    """Render a booktabs float.

    Args:
        columns: The columns.
        sections: The titles to insert above some rows.
        caption: Plain text.
        notes: Plain text to set below the table, a line each.
        label: The argument of `\\label`, which is not escaped.
        is_wide: Whether to span both columns of a two-column page.
        numeric_alignment: The `tabular` column type of numeric columns.
    """
    environment = "table*" if is_wide else "table"
    alignment = "".join(
        numeric_alignment if column.numeric else _get_text_alignment(column) for column in columns
    )
    label_command = rf"\label{{{label}}}" if label else ""
    lines = [
        rf"\begin{{{environment}}}[t]",
        r"\centering\sloppy",
        rf"\caption{{{escape_latex(caption)}}}{label_command}\smallskip",
        rf"\small\setlength{{\tabcolsep}}{{{5 if is_wide else 3}pt}}",
        rf"\sbox0{{\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        r"\toprule",
        *_render_latex_groups(columns),
        _join_latex_cells([escape_latex(column.label) for column in columns]),
        r"\midrule",
    ]
    for title, cells in _iter_rows(columns, sections):
        if title:
            heading = _render_latex_title(title, estimate_width(columns))
            if lines[-1] != r"\midrule":
                lines.append(r"\midrule")
            lines.append(rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{{heading}}} \\")
        lines.append(_join_latex_cells(list(map(_render_latex_cell, cells, columns))))
    lines += [
        r"\bottomrule",
        r"\end{tabular}}",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"\usebox0",
    ]
    if notes:
        lines.append(r"\par\smallskip\raggedright\scriptsize")
        lines += [rf"{escape_latex(note)}\par" for note in notes]
    return "\n".join([*lines, rf"\end{{{environment}}}", ""])


def _iter_rows(
    columns: Sequence[Column], sections: Sections | None
) -> Iterator[tuple[Cell | None, tuple[Cell, ...]]]:
    for index, cells in enumerate(transpose_columns(columns)):
        yield (sections or {}).get(index), cells


def _pad_row(text: str, columns: Sequence[Column]) -> list[str]:
    return [text, *("" for _ in columns[1:])]


def _get_full_label(column: Column) -> str:
    return f"{column.group}: {column.label}" if column.group else column.label


def _append_marks(text: str, cell: Cell, annotation: str | None = None) -> str:
    dagger = "†" if cell.has_dagger else ""
    return f"{text}{dagger} {annotation or cell.annotation}".rstrip()


def _render_markdown_cell(cell: Cell) -> str:
    text = escape_markdown(cell.text)
    if cell.best:
        text = f"**{text}**"
    elif cell.second:
        text = f"<u>{text}</u>"
    return _append_marks(text, cell, escape_markdown(cell.annotation))


def _get_text_alignment(column: Column) -> str:
    width = max(0 if cell.is_raw_latex else len(cell.text) for cell in column.cells)
    return "l" if width < _MAX_TEXT_WIDTH else r"p{0.35\textwidth}"


def _join_latex_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _render_latex_groups(columns: Sequence[Column]) -> list[str]:
    """Return the row of group headings and the rules below them, or nothing without groups."""
    cells = []
    rules = []
    start = 1
    for group, members in groupby(column.group for column in columns):
        count = len(list(members))
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(group)}}}")
        if group:
            rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
        start += count
    return [_join_latex_cells(cells), "".join(rules)] if rules else []


def _escape_latex_text(cell: Cell) -> str:
    # The braces keep a leading [ or * from being read as an argument of the preceding \\.
    return f"{{{cell.text}}}" if cell.is_raw_latex else escape_latex(cell.text)


def _escape_latex_number(text: str) -> str:
    """Escape `text`, with a minus sign in place of each hyphen before a digit."""
    parts = re.split(r"(?<![\w.])-(?=\d)", text)
    return "$-$".join(map(escape_latex, parts))


def _render_latex_cell(cell: Cell, column: Column) -> str:
    text = _escape_latex_number(cell.text) if column.numeric else _escape_latex_text(cell)
    if cell.best:
        text = rf"\textbf{{{text}}}"
    elif cell.second:
        text = rf"\underline{{{text}}}"
    if cell.has_dagger:
        text += escape_latex("†")
    if not cell.annotation:
        return text
    if column.numeric:
        return rf"{text}{{\scriptsize\,{_escape_latex_number(cell.annotation)}}}"
    if len(cell.text) + len(cell.annotation) <= _MAX_ANNOTATED_WIDTH:
        return rf"{text} {{\scriptsize {escape_latex(cell.annotation)}}}"
    lines = textwrap.wrap(cell.annotation, _MAX_ANNOTATED_WIDTH, break_on_hyphens=False)
    return _stack_latex_lines([text, *(rf"\scriptsize {escape_latex(line)}" for line in lines)])


def _render_latex_title(title: Cell, table_width: int) -> str:
    """Render a section's title, wrapped so that it does not widen the table."""
    lines = [_escape_latex_text(title)]
    if not title.is_raw_latex:
        width = max(table_width, _MAX_TEXT_WIDTH)
        lines = list(map(escape_latex, textwrap.wrap(title.text, width, break_on_hyphens=False)))
    return _stack_latex_lines([rf"\footnotesize\emph{{{line}}}" for line in lines])


def _stack_latex_lines(lines: Sequence[str]) -> str:
    if len(lines) == 1:
        return lines[0]
    stacked = r"\\[-2pt]".join(lines)
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{stacked}\end{{tabular}}"
