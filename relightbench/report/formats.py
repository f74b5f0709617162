"""Formats a leaderboard as terminal text, CSV, Markdown and LaTeX, and writes those files."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from relightbench.errors import format_truncated_list
from relightbench.io.text_tables import escape_unprintable, format_csv
from relightbench.ranking.breakdowns import compute_breakdown, iter_confusion_records
from relightbench.ranking.types import TIE_RULE, Leaderboard
from relightbench.report.captions import format_legend, list_notes
from relightbench.report.columns import build_column_groups, build_interval_columns
from relightbench.report.markup import escape_markdown
from relightbench.report.outputs import replace_outputs
from relightbench.report.tables import (
    LATEX_REQUIREMENTS,
    Cell,
    Column,
    render_latex,
    render_markdown,
    render_text,
)
from relightbench.scoring.results import Result

_LATEX_ROWS_PER_FLOAT = 40


def format_problems(result: Result) -> str:
    """Return the first few problems of a rejected result, on one line."""
    return format_truncated_list([problem[:300] for problem in result.problems], 3)


def describe_skipped(board: Leaderboard) -> list[str]:
    """Return a sentence that names the skipped paths of `board`, if there are any."""
    return describe_skipped_paths(board.skipped)


def describe_skipped_paths(paths: list[str]) -> list[str]:
    """Return a sentence that names `paths` as skipped, if there are any."""
    return [f"Skipped, as they are not entries: {', '.join(paths)}."] if paths else []


def format_leaderboard_text(board: Leaderboard) -> str:
    """Format `board` for a terminal."""
    blocks = []
    for table in board.tables:
        footer = [
            *map(escape_unprintable, [*table.findings, *list_notes(table)]),
            textwrap.fill(escape_unprintable(format_legend(table)), 100),
            escape_unprintable(table.signature),
        ]
        blocks.append(escape_unprintable(table.title))
        blocks += map(render_text, build_column_groups(table))
        blocks.append("\n".join(filter(None, footer)))
    if board.failed:
        blocks.append(render_text(_build_failure_columns(board)))
    return "\n\n".join([*blocks, *map(escape_unprintable, describe_skipped(board))])


def format_leaderboard_csv(board: Leaderboard) -> str:
    """Format `board` as CSV, with unrounded values and a row for each rejected entry."""
    records = [record for table in board.tables for record in table.to_records()]
    unranked = dict.fromkeys(["rank", "rank_best", "rank_worst"])
    records += [
        unranked | {"name": result.name, "problems": format_problems(result)}
        for result in board.failed
    ]
    return format_csv(records)


def format_leaderboard_markdown(board: Leaderboard) -> str:
    """Format `board` as Markdown, with every score's interval."""
    blocks = []
    for table in board.tables:
        blocks.append(f"## {escape_markdown(table.title)}")
        blocks += map(render_markdown, build_column_groups(table))
        footer = [*table.findings, *list_notes(table), format_legend(table), table.signature]
        blocks += map(escape_markdown, filter(None, footer))
        if interval_columns := build_interval_columns(table):
            blocks += ["95% intervals:", render_markdown(interval_columns)]
    if board.failed:
        blocks.append(render_markdown(_build_failure_columns(board)))
    return "\n\n".join([*blocks, *map(escape_markdown, describe_skipped(board))]) + "\n"


def format_leaderboard_latex(board: Leaderboard) -> str:
    """Format `board` as LaTeX floats that span the page."""
    blocks = [LATEX_REQUIREMENTS]
    for table in board.tables:
        first_group, *other_groups = build_column_groups(table)
        blocks += _iter_latex_floats(first_group, f"{table.title}. {TIE_RULE} {table.signature}")
        for columns in other_groups:
            blocks += _iter_latex_floats(columns, f"{table.title}. More about each entry.")
    if board.failed:
        caption = "Entries that could not be scored."
        blocks += _iter_latex_floats(_build_failure_columns(board), caption)
    return "\n".join(blocks)


def write_tables(board: Leaderboard, output_directory: Path, writer: str = "leaderboard") -> None:
    """Write the tables of `board`, and its breakdowns and confusion matrices where it has any.

    Raises:
        RelightbenchError: If a file exists that `writer` did not write.
    """
    files = {
        "leaderboard.csv": format_leaderboard_csv(board),
        "leaderboard.md": format_leaderboard_markdown(board),
        "leaderboard.tex": format_leaderboard_latex(board),
    }
    record_sources = {"breakdown.csv": compute_breakdown, "confusion.csv": iter_confusion_records}
    for name, iter_records in record_sources.items():
        records = [
            {"signature": table.signature} | record
            for table in board.tables
            for record in iter_records(table)
        ]
        if records:
            files[name] = format_csv(records)
    replace_outputs(output_directory, writer, files)


def _build_failure_columns(board: Leaderboard) -> list[Column]:
    return [
        Column("Not ranked", [Cell(result.name) for result in board.failed]),
        Column("Reason", [Cell(format_problems(result)) for result in board.failed]),
    ]


def _iter_latex_floats(columns: list[Column], caption: str) -> Iterator[str]:
    """Split a long table into several floats, because a float cannot break across pages."""
    for start in range(0, len(columns[0].cells), _LATEX_ROWS_PER_FLOAT):
        rows = slice(start, start + _LATEX_ROWS_PER_FLOAT)
        yield render_latex(
            [replace(column, cells=column.cells[rows]) for column in columns],
            caption=f"{caption} Continued." if start else caption,
            is_wide=True,
        )
