"""`leaderboard`, `compare`, `report` and `codabench`."""

from pathlib import Path
from typing import Any

import click

import relightbench
from relightbench.cli import options
from relightbench.io.text_tables import escape_unprintable, format_number, format_text_table

_DEFAULT_PATHS = (Path("submissions"),)
_PRINTED_GAP_COUNT = 5
_entry_options = options.combine_options(
    options.track,
    options.submission_scoring,
    click.option("--cache/--no-cache", default=True, help="Reuse scores of images seen before."),
    click.option("--seed", type=click.IntRange(0), default=0, help="The seed of the resampling."),
)
_aggregates_option = click.option(
    "--aggregates-only/--no-aggregates-only",
    default=None,
    help="Show no image, label or per-item value [default: on for a private split].",
)


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH)
@click.option("--out", type=options.PATH, help="Write leaderboard.csv, .md and .tex here.")
@click.option("--published", is_flag=True, help="Show the papers' tables instead.")
@click.option("--normalised", "--normalized", is_flag=True, help="With --published: normalise MPS.")
@_aggregates_option
@_entry_options
def leaderboard(
    paths: tuple[Path, ...], published: bool, normalised: bool, **keywords: Any
) -> None:
    """Rank results, runs, directories and zips [default: submissions/]."""
    from relightbench.ranking.published import load_published_leaderboard
    from relightbench.report.formats import format_leaderboard_text, write_tables

    if (published and paths) or (normalised and not published):
        raise click.UsageError("--published takes no paths, and --normalised goes only with it.")
    if published:
        board = load_published_leaderboard(keywords["track"], normalised, keywords["benchmark"])
        if keywords["out"]:
            write_tables(board, keywords["out"], writer="published")
    else:
        keywords = options.drop_default_options(keywords)
        board = relightbench.leaderboard(paths or _DEFAULT_PATHS, progress=True, **keywords)
    click.echo(format_leaderboard_text(board))


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH)
@click.option("--out", type=options.PATH, default="report.html", show_default=True)
@_aggregates_option
@_entry_options
def report(paths: tuple[Path, ...], out: Path, **keywords: Any) -> None:
    """Write a leaderboard as one offline page, with figures for papers."""
    from relightbench.report.html.page import get_figure_directory

    keywords = options.drop_default_options(keywords)
    relightbench.leaderboard(paths or _DEFAULT_PATHS, report=out, progress=True, **keywords)
    click.echo(f"{out}\n{get_figure_directory(out)}")


@click.command()
@click.argument("first", type=options.PATH)
@click.argument("second", type=options.PATH)
@_entry_options
def compare(**keywords: Any) -> None:
    """Test the paired difference between two results, runs or submissions."""
    from relightbench.cli.output import SYNTHETIC_NOTICE

    comparison = relightbench.compare(progress=True, **options.drop_default_options(keywords))
    first = comparison.first
    second = comparison.second
    if first.synthetic:
        click.echo(SYNTHETIC_NOTICE)
    score_rows = [
        [
            first.metric_specs[key].heading,
            format_number(first.scores[key]),
            format_number(second.scores[key]),
            f"{difference.mean:+.4f}",
            " to ".join(map(format_number, difference.interval or ())),
            _format_p_value(difference.p_value),
        ]
        for key, difference in comparison.differences.items()
    ]
    headings = [first.name, second.name, "Difference"]
    click.echo(format_text_table(["Score", *headings, "95% interval", "p"], score_rows) + "\n")
    gap_rows = [
        [name, format_number(left), format_number(right), f"{left - right:+.4f}"]
        for name, left, right in comparison.items[:_PRINTED_GAP_COUNT]
    ]
    if gap_rows:
        subject = f"Largest gaps in {score_rows[0][0]}"
        click.echo(format_text_table([subject, *headings], gap_rows) + "\n")
    for line in (*comparison.notes, first.signature):
        click.echo(escape_unprintable(line))


def _format_p_value(p_value: float | None) -> str:
    if p_value is not None and p_value < 0.001:
        return "< 0.001"
    return format_number(p_value, 3)


@click.command()
@click.argument("input_directory", metavar="INPUT", type=options.PATH)
@click.argument("output_directory", metavar="OUTPUT", type=options.PATH)
@options.track
@options.metrics
@options.skip_split_check
def codabench(input_directory: Path, output_directory: Path, **keywords: Any) -> None:
    """Score INPUT/res against INPUT/ref, as a Codabench scoring program."""
    from relightbench.scoring.codabench import score_for_codabench

    scores, remarks = score_for_codabench(input_directory, output_directory, **keywords)
    lines = [*(f"{key}: {value:.6f}" for key, value in scores.items()), *remarks]
    click.echo("\n".join(map(escape_unprintable, lines)))
