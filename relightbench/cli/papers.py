"""`table` and `figure`."""

from typing import Any

import click

import relightbench
from relightbench.cli import options
from relightbench.io.text_tables import escape_unprintable

_entry_options = options.combine_options(
    click.argument("entries", nargs=-1, metavar="[LABEL=PATH]..."),
    options.track,
    options.submission_scoring,
)


@click.command()
@click.option(
    "--columns",
    help="Scores, diagnostics, parameters, flops, macs, memory or time, separated by commas.",
)
@click.option("--out", type=options.PATH, help="A .tex, .md or .csv file.")
@click.option("--published", is_flag=True, help="Add the rows published on the same splits.")
@click.option("--cite", type=options.PATH, help="Add the rows of this CSV file, as quoted.")
@click.option("--ablation", is_flag=True, help="Add a column for each setting that differs.")
@click.option("--raw-labels", is_flag=True, help="Write labels and cited names as LaTeX.")
@click.option("--label", metavar="KEY", help="The table's LaTeX label, such as tab:main.")
@_entry_options
def table(**keywords: Any) -> None:
    """Make a paper's table from runs, results or submissions [default: runs/].

    Repeat a label to put its results on several benchmarks in one row.
    """
    click.echo(relightbench.table(progress=True, **options.drop_default_options(keywords)))


@click.command()
@click.option(
    "--out", type=options.PATH, default="figure.pdf", show_default=True, help="A .pdf or .png file."
)
@click.option(
    "--items",
    default="4",
    show_default=True,
    help="The number of cases, or their names separated by commas.",
)
@click.option(
    "--zoom",
    is_flag=False,
    flag_value="auto",
    metavar="[LEFT,TOP,SIDE]",
    help="Enlarge this box, or else a well-lit one where the entries differ most.",
)
@_entry_options
def figure(**keywords: Any) -> None:
    """Show entries side by side with the input and the ground truth [default: runs/]."""
    caption = relightbench.figure(progress=True, **options.drop_default_options(keywords))
    click.echo(escape_unprintable(caption))
