"""Prints results on the terminal."""

import textwrap
from collections.abc import Sequence

import click

from relightbench.errors import ValidationError
from relightbench.io.text_tables import escape_unprintable, format_number, format_text_table
from relightbench.metrics.registry import DIAGNOSTIC_SPECS
from relightbench.ranking.recipes import get_network_size, list_caveats
from relightbench.ranking.seeds import merge_seeds
from relightbench.ranking.types import Entry
from relightbench.report.columns import format_diagnostic, format_score, format_size
from relightbench.scoring.results import Result

SYNTHETIC_NOTICE = "Synthetic scenes: these are not VIDIT scores."


def print_scores(results: Sequence[Result]) -> None:
    """Print a table of scores for each signature, so that only comparable ones stand together."""
    scored = [result for result in results if result.scores]
    for signature in dict.fromkeys(result.signature for result in scored):
        group = [result for result in scored if result.signature == signature]
        specs = group[0].metric_specs
        if group[0].synthetic:
            click.echo(SYNTHETIC_NOTICE)
        rows = [[result.name, *(format_score(result, key) for key in specs)] for result in group]
        headings = ["Submission", *(spec.heading for spec in specs.values())]
        if any(remarks := [", ".join(list_caveats(result)) for result in group]):
            headings.append("Remarks")
            rows = [[*row, remark] for row, remark in zip(rows, remarks, strict=True)]
        _print_table(headings, rows)
        diagnostic_specs = [DIAGNOSTIC_SPECS[key] for key in group[0].diagnostics]
        if diagnostic_specs:
            rows = [
                [result.name, *map(format_diagnostic, result.diagnostics.values())]
                for result in group
            ]
            _print_table(["Diagnostics", *(spec.heading for spec in diagnostic_specs)], rows)
        legend = " ".join(
            f"{spec.heading}: {spec.description}."
            for spec in (*specs.values(), *diagnostic_specs)
            if spec.description
        )
        click.echo(f"{textwrap.fill(legend, 100)}\n{escape_unprintable(signature)}\n")


def print_notes_and_problems(results: Sequence[Result]) -> None:
    """Print notes and problems to stderr, and exit with status 1 if any result has problems."""
    for result in results:
        for note in result.notes:
            click.echo(escape_unprintable(f"Note on {result.name}: {note}"), err=True)
    rejected = [result for result in results if result.problems]
    for result in rejected:
        subject = escape_unprintable(f"{result.name} is rejected")
        error = ValidationError(subject, map(escape_unprintable, result.problems))
        click.echo(f"Error: {error}", err=True)
    if rejected:
        raise SystemExit(1)


def print_runs(results: Sequence[Result]) -> None:
    """Print the scores, seed statistics, costs, directories, notes and problems of runs."""
    print_scores(results)
    scored = [result for result in results if result.scores]
    for entry in merge_seeds(list(map(Entry, scored))):
        if entry.seeds:
            _print_seed_statistics(entry)
    if costs := [(result.name, _format_costs(result)) for result in scored if result.cost]:
        rows = [[name, *cells.values()] for name, cells in costs]
        click.echo(format_text_table(["Cost of one image", *costs[0][1]], rows))
    for result in scored:
        click.echo(f"The run is in {result.folder}", err=True)
    print_notes_and_problems(results)


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    click.echo(format_text_table(headings, rows) + "\n")


def _print_seed_statistics(entry: Entry) -> None:
    result = entry.result
    rows = [
        [
            spec.heading,
            format_number(result.scores[key]),
            format_number(entry.compute_seed_deviation(key)),
        ]
        for key, spec in result.metric_specs.items()
    ]
    subject = f"{result.name}, over {len(entry.seeds)} seeds"
    _print_table([subject, "Mean", "Standard deviation"], rows)


def _format_costs(result: Result) -> dict[str, str]:
    """Return the text of each cost column; an unknown cost is "-"."""
    cost = result.cost

    def format_cost(key: str, format_spec: str, unit: float = 1) -> str:
        return "-" if cost.get(key) is None else format(cost[key] / unit, format_spec)

    return {
        "Parameters": format_cost("parameters", ",.0f"),
        "GFLOPs": format_cost("flops", ".4g", 1e9),
        "GMACs": format_cost("flops", ".4g", 2e9),
        "Counted at": format_size(get_network_size(result)),
        "Peak MB": format_cost("peak_bytes", ".4g", 1e6),
        "Seconds": format_cost("seconds", ".3g"),
        "Size": format_size(cost.get("size")),
        "Hardware": cost.get("hardware") or "-",
    }
