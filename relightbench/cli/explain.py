"""The command `explain`."""

from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from relightbench.cli import options
from relightbench.io.text_tables import escape_unprintable

if TYPE_CHECKING:
    from relightbench.scoring.explain.search import Candidate, Explanation

_MAX_PRINTED_MATCHES = 8


def _format_candidate(candidate: "Candidate", expected: Decimal) -> str:
    decimals = max(0, -int(expected.as_tuple().exponent)) + 2
    convention = candidate.convention
    text = f"{convention.metric} {candidate.value:.{decimals}f}: {convention.description}"
    suffix = " (a known mistake)" if convention.is_mistake else ""
    return f"{text}; {candidate.geometry}{suffix}"


def _print_matches(explanation: "Explanation") -> None:
    matches = explanation.matches
    click.echo(f"Conventions that reproduce every value: {len(matches)}")
    for number, match in enumerate(matches[:_MAX_PRINTED_MATCHES], 1):
        lines = [
            _format_candidate(candidate, explanation.expected[name])
            for name, candidate in match.candidates.items()
        ]
        if match.options:
            lines.append(f"evaluate gives these with: {match.options}")
        lines.append(match.signature or "No signature: do not compare these values with others.")
        click.echo(f"\n{number}. " + "\n   ".join(lines))
    if len(matches) > _MAX_PRINTED_MATCHES:
        omitted_count = len(matches) - _MAX_PRINTED_MATCHES
        click.echo(f"\n{omitted_count} more are omitted. More digits or metrics narrow the list.")


def _print_closest(explanation: "Explanation") -> None:
    from relightbench.scoring.explain.search import is_reproduced

    click.echo("No convention reproduces every value. The closest are:")
    for name, candidates in explanation.closest.items():
        expected = explanation.expected[name]
        click.echo(f"\nFor {name}={expected}")
        for candidate in candidates:
            label = "fits   " if is_reproduced(candidate.value, expected) else "differs"
            click.echo(f"  {label} {_format_candidate(candidate, expected)}")
    click.echo("\nThe paper may have scored other cases, another model, or unrounded outputs.")


@click.command()
@click.argument("predictions", type=options.PATH)
@click.option(
    "--expect",
    required=True,
    metavar="VALUES",
    help="Published psnr, rmse, ssim or lpips, with all printed digits: ssim=0.822,psnr=22.12.",
)
@options.track
@options.create_scoring_options("truth", "data", "split", "match", "jobs")
@click.option("--lpips-weights", type=options.PATH, help="AlexNet's weights [default: downloaded].")
@click.option("--vgg-weights", type=options.PATH, help="VGG-16's weights [default: downloaded].")
def explain(predictions: Path, **keywords: Any) -> None:
    """Find the scoring conventions that reproduce a paper's numbers.

    The exit status is 1 if none reproduces all of them.
    """
    from relightbench.scoring.explain import search

    explanation = search.explain(predictions, progress=True, **keywords)
    for note in explanation.notes:
        click.echo(escape_unprintable(f"note: {note}"), err=True)
    if not explanation.matches:
        _print_closest(explanation)
        click.get_current_context().exit(1)
    _print_matches(explanation)
