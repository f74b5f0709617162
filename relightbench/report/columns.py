"""Builds the columns of a leaderboard's table. A new column is added in `build_column_groups`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from relightbench.errors import format_truncated_list
from relightbench.io.text_tables import format_number
from relightbench.ranking.recipes import describe_recipe
from relightbench.ranking.types import Entry, Table
from relightbench.report.tables import Cell, Column
from relightbench.scoring.results import Result


def build_column_groups(table: Table) -> list[list[Column]]:
    """Return the scores, the diagnostics and the details of `table`, in groups that fit a page.

    Each group has the entries' names, and no column that is empty throughout.
    """
    entries = table.entries
    name_column = build_name_column(entries)
    ranking_column, *score_columns = (_build_score_column(table, key) for key in table.metrics)
    leading_count = 3 if len(score_columns) <= 3 else 2  # scores beside the ranking one
    rank_cells = [Cell(str(entry.rank or "-"), order=index) for index, entry in enumerate(entries)]
    leading_columns = [
        Column("Rank", rank_cells, numeric=True),
        name_column,
        ranking_column,
        build_interval_column(table, table.metrics[0], "95% interval"),
        Column("Possible ranks", list(map(_build_rank_range_cell, entries)), numeric=True),
        *score_columns[:leading_count],
        _build_text_column("Remarks", [", ".join(entry.remarks) for entry in entries]),
    ]
    other_groups = [
        _drop_empty_columns(score_columns[leading_count:]),
        _drop_empty_columns(_iter_diagnostic_columns(table)),
        _drop_empty_columns(_build_detail_columns(entries)),
    ]
    return [
        _drop_empty_columns(leading_columns),
        *([name_column, *columns] for columns in other_groups if columns),
    ]


def build_name_column(entries: Iterable[Entry]) -> Column:
    """Return the entries' names, with references marked."""
    cells = [
        Cell(f"{entry.result.name} (reference)", is_reference=True)
        if entry.role == "reference"
        else Cell(entry.result.name)
        for entry in entries
    ]
    return Column("Entry", cells)


def build_interval_column(table: Table, key: str, heading: str = "") -> Column:
    """Return the 95% intervals of the score or diagnostic `key`, sorted by their lower limit."""
    spec = table.columns[key]
    decimals = 4 if key in table.metrics else 3
    cells = []
    for entry in table.entries:
        limits = entry.intervals.get(key, ())
        text = " to ".join(format_number(limit, decimals) for limit in limits)
        cells.append(Cell(text, order=limits[0] if limits else None))
    return Column(heading or spec.heading, cells, spec.direction, numeric=True)


def build_interval_columns(table: Table) -> list[Column]:
    """Return the names and every interval column, or nothing if `table` has no intervals."""
    keys = (*table.metrics, *table.diagnostics)
    columns = _drop_empty_columns(build_interval_column(table, key) for key in keys)
    return [build_name_column(table.entries), *columns] if columns else []


def format_score(result: Result, key: str, aggregates_only: bool = False) -> str:
    """Format the score `key`.

    An infinite PSNR comes with the mean of the finite items, which may be a single item's value, so
    `aggregates_only` omits it.
    """
    finite = result.finite_psnr if key == "psnr" and not aggregates_only else None
    if finite and finite["count"]:
        return f"inf ({format_number(finite['mean'])} over the other {finite['count']})"
    return format_number(result.scores.get(key))


def format_diagnostic(summary: dict[str, Any]) -> str:
    """Format a value of `Result.diagnostics`."""
    if summary["mean"] is None:
        return "not applicable"
    text = format_number(summary["mean"], 3)
    return f"{text} ({summary['not_applicable']} n/a)" if summary["not_applicable"] else text


def format_size(size: Sequence[int] | None) -> str:
    """Format a width and a height, or "-" for None."""
    return f"{size[0]} x {size[1]}" if size else "-"


def _drop_empty_columns(columns: Iterable[Column]) -> list[Column]:
    return [
        column
        for column in columns
        if column.heading == "Rank" or any(cell.text not in ("", "-") for cell in column.cells)
    ]


def _build_text_column(heading: str, texts: Iterable[str]) -> Column:
    return Column(heading, list(map(Cell, texts)))


def _build_number_column(heading: str, values: Iterable[float | None], format_spec: str) -> Column:
    cells = [
        Cell("-" if value is None else format(value, format_spec), order=value) for value in values
    ]
    return Column(heading, cells, numeric=True)


def _build_rank_range_cell(entry: Entry) -> Cell:
    if entry.rank_range is None:
        return Cell("")
    best, worst = entry.rank_range
    return Cell(str(best) if best == worst else f"{best} to {worst}", order=best + worst)


def _build_score_column(table: Table, key: str) -> Column:
    cells = []
    for entry in table.entries:
        text = entry.printed_scores.get(key) or format_score(
            entry.result, key, table.aggregates_only
        )
        if (deviation := entry.compute_seed_deviation(key)) is not None:
            text += f" ± {format_number(deviation)}"
        if rank := entry.metric_ranks.get(key):
            text += f" ({rank})"
        cells.append(Cell(text, best=rank == 1, order=entry.result.scores.get(key)))
    spec = table.columns[key]
    return Column(spec.heading, cells, spec.direction, numeric=True)


def _iter_diagnostic_columns(table: Table) -> Iterator[Column]:
    summaries = list(map(table.get_diagnostics, table.entries))
    for key in table.diagnostics:
        cells = [
            Cell(format_diagnostic(summary[key]), order=summary[key]["mean"])
            if summary
            else Cell("")
            for summary in summaries
        ]
        yield Column(table.columns[key].heading, cells, table.columns[key].direction, numeric=True)


def _build_detail_columns(entries: Sequence[Entry]) -> list[Column]:
    results = [entry.result for entry in entries]
    training_sets = [result.training.get("training_set", "") for result in results]
    parameter_counts = [result.training.get("parameters") for result in results]
    runtimes = [result.runtime_seconds for result in results]
    duplicates = [format_truncated_list(entry.identical_to, 3) for entry in entries]
    return [
        _build_text_column("Preset", map(describe_recipe, results)),
        _build_text_column("Trained on", training_sets),
        _build_number_column("Parameters", parameter_counts, ","),
        _build_number_column("Seconds an image", runtimes, ".3g"),
        _build_text_column("Identical to", duplicates),
    ]
