"""`run` and `predict`."""

import json
from typing import Any

import click

import relightbench
from relightbench.cli import options

_PYTHON_LITERALS = {"True": True, "False": False, "None": None}


def parse_assignments(
    context: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, str]:
    """Return the values of a repeated `KEY=VALUE` option by key; a click callback."""
    if malformed := [text for text in assignments if "=" not in text]:
        raise click.BadParameter(f"{malformed[0]!r} is not KEY=VALUE")
    pairs = (text.split("=", 1) for text in assignments)
    return {key.strip(): value.strip() for key, value in pairs}


def _parse_arguments(
    context: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, Any]:
    values = parse_assignments(context, option, assignments)
    return {key: _parse_literal(text) for key, text in values.items()}


def _parse_literal(text: str) -> Any:
    """Return the value of a JSON or Python literal, and any other text as it is."""
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return _PYTHON_LITERALS.get(text, text)


def _parse_range(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[float] | None:
    return [click.FLOAT(part, option, context) for part in text.split(",")] if text else None


_model_options = options.combine_options(
    click.option("--weights", type=options.PATH, help="A checkpoint to load into the model."),
    click.option("--weights-key", metavar="KEY", help="Which of its state dicts [default: EMA]."),
    click.option(
        "--arg",
        "arguments",
        multiple=True,
        callback=_parse_arguments,
        metavar="KEY=VALUE",
        help="A keyword argument for the build function.",
    ),
    click.option(
        "--value-range",
        callback=_parse_range,
        metavar="MIN,MAX",
        help="The model's values of black and white [default: 0,1].",
    ),
    click.option(
        "--output-key", metavar="KEY", help="The index or key of the image in the model's output."
    ),
    click.option(
        "--size", type=click.IntRange(32), help="Run at this longer side, and upsample the output."
    ),
    click.option(
        "--multiple", type=click.IntRange(1), default=1, help="Pad the sides to a multiple of this."
    ),
    click.option(
        "--tile", type=click.IntRange(32), help="Predict in overlapping tiles of this side."
    ),
    options.create_choice_option("--preset", ("paper", "quick"), "The settings of a baseline."),
    click.option(
        "--set",
        "settings",
        multiple=True,
        callback=parse_assignments,
        metavar="KEY=VALUE",
        help="Change a setting, such as enlargement=ratio.",
    ),
    click.option("--method", help="module:name, for a run whose code is not installed."),
    click.option("--trust-code", is_flag=True, help="Import the copy of the code in such a run."),
    click.option(
        "--seed",
        type=click.IntRange(0),
        help="Seeds every device for each case [default: the training seed, or 0].",
    ),
)


@click.command()
@click.argument("model")
@options.track
@_model_options
@click.option("--seeds", type=click.IntRange(1), help="Repeat with so many seeds.")
@click.option("--limit", type=click.IntRange(1), help="Score a fixed subset of so many cases.")
@click.option("--out", type=options.PATH, help="The run's directory [default: a new one in runs/].")
@click.option("--name", help="What tables call it [default: the model and what was changed].")
@click.option("--overwrite", is_flag=True, help="Replace the run that is in --out.")
@options.submission_scoring
def run(**keywords: Any) -> None:
    """Predict a split and score it. The same command resumes.

    MODEL is module:build for a function that returns your model, or a run's directory, or spandrel
    or a baseline's name with --weights.
    """
    from relightbench.cli.output import print_runs

    try:
        results = relightbench.run(progress=True, **keywords)
    except KeyboardInterrupt:
        click.echo("Interrupted. The same command resumes.", err=True)
        raise SystemExit(130) from None
    print_runs(results if isinstance(results, list) else [results])


@click.command()
@click.argument("model")
@click.argument("inputs", nargs=-1, required=True, type=options.PATH)
@click.option("--out", type=options.PATH, required=True, help="A new directory, .zip or .png.")
@click.option(
    "--guide", type=options.PATH, help="One image, or a directory with one named like each input."
)
@click.option("--direction", help="For gain-field: a compass point, or degrees clockwise from N.")
@click.option("--kelvin", type=float, help="For gain-field: the light's colour temperature.")
@click.option(
    "--track", type=options.TRACK, help="The task [default: the run's, else 1, or 3 with guides]."
)
@_model_options
@options.device
def predict(model: str, **keywords: Any) -> None:
    """Apply a model to photos, directories or zips.

    MODEL is anything that `run` takes, such as a run's directory or gain-field.
    """
    relightbench.predict(model, progress=True, **keywords)
    click.echo(keywords["out"])
