"""The geometry of the report's tables and interval plots."""

import math
from dataclasses import dataclass
from typing import Any

from matplotlib.ticker import MaxNLocator

from relightbench.io.text_tables import format_number
from relightbench.ranking.types import Table
from relightbench.report.columns import build_name_column
from relightbench.report.plotting.plots import format_axis_label, get_plotted_value
from relightbench.report.tables import Column

# Widths are in digits of the printed font. page.css sets that font, its padding and `.long-words`.
_A4_WIDTH = 100
_CELL_PADDING = 1.5
_MAX_WORD_WIDTH = 14
_NAME_HEADING = "Entry"


@dataclass(frozen=True)
class PageColumn:
    """A column with the CSS classes of its cells, and its width when its text wraps."""

    column: Column
    css_classes: str
    min_width: float


def split_columns(columns: list[Column]) -> list[list[PageColumn]]:
    """Split a table into tables that each fit the width of A4 and repeat the entries' names."""
    page_columns = [_measure_column(column) for column in columns]
    name_columns = [column for column in page_columns if column.column.heading == _NAME_HEADING][:1]
    groups: list[list[PageColumn]] = [[]]
    for page_column in page_columns:
        if sum(column.min_width for column in (*groups[-1], page_column)) > _A4_WIDTH:
            groups.append(list(name_columns))
        groups[-1].append(page_column)
    return groups


def _measure_column(column: Column) -> PageColumn:
    texts = [column.heading, "better" if column.direction else ""]
    texts += [cell.text for cell in column.cells]
    word_width = max((len(word) for text in texts for word in text.split()), default=0)
    is_name = column.heading == _NAME_HEADING
    has_long_words = is_name or word_width > _MAX_WORD_WIDTH
    css_classes = {"number": column.numeric, "name": is_name, "long-words": has_long_words}
    return PageColumn(
        column=column,
        css_classes=" ".join(name for name, applies in css_classes.items() if applies),
        min_width=(_MAX_WORD_WIDTH if has_long_words else word_width) + _CELL_PADDING,
    )


def layout_interval_plot(table: Table, metric: str) -> dict[str, Any] | None:
    """Return the ticks, and each entry's mean and interval, as percentages of the axis.

    The browser draws the plot, so that names appear in its own fonts. Returns None if no entry
    has a finite value of `metric`.
    """
    rows = []
    for entry, cell in zip(table.entries, build_name_column(table.entries).cells, strict=True):
        mean = get_plotted_value(table, entry, metric)
        if mean is not None and math.isfinite(mean):
            rows.append((cell, (mean, *entry.intervals.get(metric, (mean, mean)))))
    if not rows:
        return None
    values = [value for _, row_values in rows for value in row_values]
    margin = 0.5 if math.isclose(min(values), max(values), abs_tol=1e-9) else 0
    locator = MaxNLocator(nbins=5, steps=[1, 2, 5, 10])
    ticks = locator.tick_values(min(values) - margin, max(values) + margin)
    decimals = max(0, -math.floor(math.log10(ticks[1] - ticks[0]) + 1e-6))

    def convert_to_percent(value: float) -> float:
        return round(100 * float((value - ticks[0]) / (ticks[-1] - ticks[0])), 2)

    return {
        "title": format_axis_label(table, metric),
        "direction": table.columns[metric].direction,
        "rows": [(cell, *map(convert_to_percent, row_values)) for cell, row_values in rows],
        "ticks": [(convert_to_percent(tick), format_number(tick, decimals)) for tick in ticks],
        "omitted_count": len(table.entries) - len(rows),
    }
