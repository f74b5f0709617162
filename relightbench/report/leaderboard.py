"""`leaderboard`: collects and ranks entries, and writes the tables and the report."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from relightbench.errors import RelightbenchError, ValidationError
from relightbench.io.storage import PathLike
from relightbench.ranking.builder import build_leaderboard
from relightbench.ranking.entries import collect_entries
from relightbench.ranking.types import Leaderboard
from relightbench.report.formats import format_problems, write_tables
from relightbench.scoring.options import ScoringKeywords, reject_unknown_keywords


def leaderboard(
    paths: PathLike | Sequence[PathLike] = ("submissions",),
    *,
    out: PathLike | None = None,
    report: PathLike | None = None,
    aggregates_only: bool | None = None,
    seed: int = 0,
    **options: Unpack[ScoringKeywords],
) -> Leaderboard:
    """Rank results, runs and unscored submissions.

    Args:
        paths: Results, runs, submissions, or directories of them.
        out: The directory for the CSV, Markdown and LaTeX tables.
        report: The path of an HTML page.
        aggregates_only: Whether to keep every image, label and per-item value out of the output.
            None does so for private splits.
        seed: The seed of the resampling.
        **options: The options of `evaluate`.

    Returns:
        A table for each signature, the rejected results, and the skipped paths.

    Raises:
        RelightbenchError: If no entry can be ranked, or an output would replace a file that this
            function did not write.
    """
    reject_unknown_keywords("leaderboard", options)
    if out and Path(out).is_file():
        raise RelightbenchError(f"{out} is a file; --out takes a directory")
    if report and Path(report).is_dir():
        raise RelightbenchError(
            f"{report} is a directory; --out takes the page's path, such as "
            f"{Path(report) / 'report.html'}"
        )
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    with ExitStack() as stack:
        board = build_leaderboard(
            collect_entries(list(map(Path, paths)), options, stack, with_references=True),
            diagnostics=options.get("diagnostics", False) or bool(report),
            aggregates_only=aggregates_only,
            seed=seed,
        )
        if not board.tables:
            problems = (f"{result.name}: {format_problems(result)}" for result in board.failed)
            raise ValidationError("no entry could be ranked", problems)
        if out:
            write_tables(board, Path(out))
        if report:
            from relightbench.report.html.page import write_report  # It imports matplotlib.

            write_report(board, Path(report))
    return board
