"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from relightbench.scoring.options import OPTION_SPECS

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
TRACK = click.IntRange(1, 3)


def combine_options[F: Callable[..., Any]](*options: Callable[[F], F]) -> Callable[[F], F]:
    """Return one decorator that adds all of `options`, in order."""

    def add_options(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def drop_default_options(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` without the options that the user left at their defaults."""
    get_source = click.get_current_context().get_parameter_source
    return {
        key: value for key, value in values.items() if get_source(key) != ParameterSource.DEFAULT
    }


def create_choice_option(
    flag: str, choices: tuple[str, ...], description: str, *names: str
) -> Callable[[Command], Command]:
    """Return an option whose default is the first of `choices`."""
    return click.option(
        flag,
        *names,
        type=click.Choice(choices),
        default=choices[0],
        show_default=True,
        help=description,
    )


def _create_scoring_option(name: str) -> Callable[[Command], Command]:
    spec = OPTION_SPECS[name]
    flag = f"--{name.replace('_', '-')}"
    if spec.default is False:
        return click.option(flag, is_flag=True, help=spec.description)
    value_type: click.ParamType[Any] = PATH if spec.is_path else click.STRING
    if spec.choices:
        value_type = click.Choice(spec.choices)
    elif spec.minimum is not None:
        value_type = click.IntRange(spec.minimum)
    return click.option(
        flag,
        type=value_type,
        default=spec.default,
        show_default=True,
        metavar=spec.metavar,
        help=spec.description,
    )


def create_scoring_options(*names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the fields `names` of `ScoringOptions` as options."""
    return combine_options(*map(_create_scoring_option, names))


benchmark = click.option(
    "--benchmark", metavar="NAME", help="One that `relightbench benchmarks` lists, or module:NAME."
)
track = combine_options(
    click.option("--track", type=TRACK, help="AIM 2020's track 1, 2 or 3."), benchmark
)
truth = create_scoring_options("truth")
data = create_scoring_options("data")
split = create_scoring_options("split")
device = create_scoring_options("device")
match = create_scoring_options("match")
skip_split_check = create_scoring_options("skip_split_check")
metrics = combine_options(
    create_scoring_options("metrics", "ssim", "lpips_net"),
    create_scoring_options("lpips_weights", "dists_weights", "inception_weights"),
    create_scoring_options("masks", "crop_border", "device", "jobs"),
)
submission_scoring = combine_options(
    create_scoring_options("match", "truth", "data", "split", "inputs", "diagnostics"),
    metrics,
    create_scoring_options("resize", "skip_split_check"),
)
