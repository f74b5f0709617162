"""Converts the grid of a paper's table to columns for the renderer, or to CSV records."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from relightbench.ranking.types import Record
from relightbench.report.paper.caption import format_dimensions, has_one_counting_size
from relightbench.report.paper.citations import SETTING_PREFIX, SOURCE_PREFIX
from relightbench.report.paper.costs import COST_SPECS
from relightbench.report.paper.grid import Grid, Row, Value
from relightbench.report.paper.labels import format_setting
from relightbench.report.tables import Cell, Column

_MARKS = {1: "best", 2: "second"}
_MAX_REPEATED_REMARK_LENGTH = 24


def factor_out_remarks(grid: Grid) -> tuple[Grid, str]:
    """Remove the remarks that all local rows share, if repeating them would take several lines.

    Returns:
        The grid without them, and a title that states them; otherwise `grid` and "".
    """
    local_rows = [row for row in grid.rows if not row.section]
    shared = _find_common_remarks(
        [remarks for row in local_rows for remarks in row.remarks.values()]
    )
    if len(local_rows) < 2 or len(", ".join(shared)) <= _MAX_REPEATED_REMARK_LENGTH:
        return grid, ""
    rows = list(grid.rows)
    for row_index, row in enumerate(local_rows):
        distinct = {
            index: [remark for remark in remarks if remark not in shared]
            for index, remarks in row.remarks.items()
        }
        rows[row_index] = replace(row, remarks=distinct)
    return replace(grid, rows=rows), f"All runs: {', '.join(shared)}"


def build_columns(grid: Grid, raw_labels: bool) -> list[Column]:
    """Return the names, the ablated settings, each benchmark's columns, and the shared costs."""
    names = [
        Cell(
            row.name,
            annotation=_format_remarks(grid, row),
            is_raw_latex=raw_labels and row.is_typed,
        )
        for row in grid.rows
    ]
    columns = [Column("Method", names)]
    for key in grid.setting_keys:
        cells = [_build_setting_cell(grid.get_setting(row, key)) for row in grid.rows]
        columns.append(Column(key, cells, numeric=True))
    shows_size = not has_one_counting_size(grid)
    has_groups = len(grid.groups) > 1
    shared_keys = [key for key in grid.groups[0].specs if has_groups and _is_shared_cost(grid, key)]
    for index, group in enumerate(grid.groups):
        for key, spec in group.specs.items():
            if key not in shared_keys:
                cells = [_build_cell(row.values.get((index, key)), shows_size) for row in grid.rows]
                heading = group.heading if has_groups else ""
                columns.append(
                    Column(spec.heading, cells, spec.direction, numeric=True, group=heading)
                )
    for key in shared_keys:
        values = (next(iter(_get_distinct_values(row, key)), None) for row in grid.rows)
        cells = [_build_cell(value, shows_size) for value in values]
        columns.append(Column(COST_SPECS[key].spec.heading, cells, numeric=True))
    return columns


def build_sections(grid: Grid, raw_labels: bool) -> dict[int, Cell]:
    """Return the title above the first row of each quoted source, by row index."""
    shown_keys = {key for group in grid.groups for key in group.specs}
    sections = {}
    for index, row in enumerate(grid.rows):
        if (section := row.section) and section is not grid.rows[index - 1].section:
            is_unknown = section.has_unknown_variants and shown_keys & {"ssim", "lpips", "mps"}
            title = SOURCE_PREFIX + section.source
            sections[index] = Cell(
                f"{title} (metric variants unknown)" if is_unknown else title,
                is_raw_latex=raw_labels and section.is_typed,
            )
    return sections


def build_records(grid: Grid) -> list[Record]:
    """Return a record for each row and benchmark, in a form that `--cite` reads."""
    records = []
    for row in grid.rows:
        for index, remarks in sorted(row.remarks.items()):
            group = grid.groups[index]
            entry = row.entries.get(index)
            record: Record = {"method": row.name, "seeds": entry and (len(entry.seeds) or 1)}
            for key in grid.setting_keys:
                settings = map(format_setting, grid.get_setting(row, key))
                record[SETTING_PREFIX + key] = "/".join(settings)
            for key in group.specs:
                if value := row.values.get((index, key)):
                    record |= _build_value_fields(key, value)
            source = SOURCE_PREFIX + row.section.source if row.section else group.table.signature
            record |= {
                "source": source,
                "benchmark": group.identifier,
                "remarks": ", ".join(remarks),
            }
            records.append(record)
    return records


def _build_value_fields(key: str, value: Value) -> Record:
    numbers = {key: value.text, f"{key}_deviation": value.deviation, f"{key}_gap": value.gap}
    # A Decimal keeps trailing zeros, and unlike a string it is not escaped as a formula.
    fields: Record = {
        column: float(text) if "inf" in text else Decimal(text)
        for column, text in numbers.items()
        if text
    }
    if key in COST_SPECS:
        fields[f"{key}_unit"] = COST_SPECS[key].unit
    if value.size:
        fields[f"{key}_size"] = "{}x{}".format(*value.size)
    if mark := _MARKS.get(value.rank):
        fields[f"{key}_mark"] = f"{mark}, not significantly" if value.is_insignificant else mark
    return fields


def _find_common_remarks(remark_lists: Sequence[Sequence[str]]) -> list[str]:
    return [remark for remark in remark_lists[0] if all(remark in other for other in remark_lists)]


def _format_remarks(grid: Grid, row: Row) -> str:
    """Join the remarks of `row`, naming the benchmarks of those that do not hold on all."""
    common = _find_common_remarks(list(row.remarks.values()))
    parts = [", ".join(common)] if common else []
    for index, remarks in sorted(row.remarks.items()):
        if specific := [remark for remark in remarks if remark not in common]:
            parts.append(f"on {grid.groups[index].heading}: {', '.join(specific)}")
    return f"({'; '.join(parts)})" if parts else ""


def _get_distinct_values(row: Row, key: str) -> set[Value]:
    return {value for (_, column), value in row.values.items() if column == key}


def _is_shared_cost(grid: Grid, key: str) -> bool:
    """Return whether `key` is a cost that is the same on every benchmark, in each row."""
    return key in COST_SPECS and all(len(_get_distinct_values(row, key)) <= 1 for row in grid.rows)


def _build_setting_cell(values: Sequence[object]) -> Cell:
    if len(values) == 1 and isinstance(values[0], bool):
        return Cell("✓" if values[0] else "")
    return Cell("/".join(map(format_setting, values)) or "-")


def _build_cell(value: Value | None, shows_size: bool) -> Cell:
    if value is None:
        return Cell("-")
    annotations = [
        f"±{value.deviation}" if value.deviation else "",
        f"({value.gap})" if value.gap else "",
        f"@{format_dimensions(value.size)}" if value.size and shows_size else "",
    ]
    return Cell(
        value.text.replace("inf", "∞"),
        best=value.rank == 1,
        second=value.rank == 2,
        has_dagger=value.is_insignificant,
        annotation=" ".join(filter(None, annotations)),
    )
