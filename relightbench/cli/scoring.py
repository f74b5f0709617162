"""The commands `evaluate` and `validate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import relightbench
from relightbench.cli import options
from relightbench.io.text_tables import escape_unprintable, format_csv

if TYPE_CHECKING:
    from relightbench.scoring.results import Result


@click.command()
@click.argument("predictions", nargs=-1, required=True, type=options.PATH)
@options.track
@options.submission_scoring
@options.create_choice_option(
    "--format", ("table", "csv", "json"), "What stdout holds.", "output_format"
)
@click.option("--out", type=options.PATH, help="Write DIR/<name>/result.json and items.csv.")
def evaluate(
    predictions: tuple[Path, ...], output_format: str, out: Path | None, **keywords: Any
) -> None:
    """Score submissions: directories or zips, or on track 2 tables."""
    from relightbench.cli.output import print_notes_and_problems, print_scores

    if out:
        out.mkdir(parents=True, exist_ok=True)  # An unwritable path fails before scoring.
    results = relightbench.evaluate(predictions, progress=True, **keywords)
    if out:
        names = [result.name for result in results]
        results = [result.save(out, avoid=names) for result in results]
    if output_format == "json":
        click.echo(json.dumps([result.to_json() for result in results], indent=1, allow_nan=False))
    elif output_format == "csv":
        click.echo(format_csv([_build_csv_row(result) for result in results]), nl=False)
    else:
        print_scores(results)
    print_notes_and_problems(results)


def _build_csv_row(result: "Result") -> dict[str, object]:
    return {
        "name": result.name,
        "track": result.track,
        "benchmark": result.benchmark,
        **result.scores,
        **{f"finite_psnr_{key}": value for key, value in (result.finite_psnr or {}).items()},
        **{key: summary["mean"] for key, summary in result.diagnostics.items()},
        "signature": result.signature,
        "problems": "; ".join(result.problems),
    }


@click.command()
@click.argument("predictions", type=options.PATH)
@options.track
@options.match
@click.option("--inputs", type=options.PATH, help="The inputs, which decide the names and sizes.")
@click.option("--split", help="The split whose names to expect [default: the one that fits best].")
@options.data
@options.skip_split_check
def validate(predictions: Path, **keywords: Any) -> None:
    """Check a submission without ground truth."""
    from relightbench.cli.output import print_notes_and_problems

    result = relightbench.validate(predictions, **keywords)
    print_notes_and_problems([result])
    click.echo(
        escape_unprintable(
            f"{result.name} is a valid {result.benchmark} submission for {result.split}."
        )
    )
