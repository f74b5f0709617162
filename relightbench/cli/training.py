"""`baselines` and `train-baseline`."""

import json
from typing import Any

import click

import relightbench
from relightbench.cli import options
from relightbench.cli.inference import parse_assignments
from relightbench.io.text_tables import format_text_table


@click.command()
@options.create_choice_option(
    "--format", ("table", "json"), "What stdout holds; JSON includes the presets.", "output_format"
)
def baselines(output_format: str) -> None:
    """List the installed methods."""
    from dataclasses import asdict

    from relightbench.runner.registry import find_baseline, list_baselines
    from relightbench.runner.requirements import get_preset_settings
    from relightbench.runner.settings import PRESETS

    records: list[dict[str, Any]] = []
    for name in list_baselines():
        model_class = find_baseline(name)
        presets = {preset: asdict(get_preset_settings(model_class, preset)) for preset in PRESETS}
        summary = (model_class.__doc__ or "").strip().partition("\n")[0]
        records.append(
            {
                "name": name,
                "tracks": sorted(model_class.tracks),
                "summary": summary,
                "presets": presets,
            }
        )
    if output_format == "json":
        click.echo(json.dumps(records, indent=1))
    else:
        rows = [
            [record["name"], ", ".join(map(str, record["tracks"])), record["summary"]]
            for record in records
        ]
        click.echo(format_text_table(["Name", "Tracks", "Method"], rows))


def _parse_steps(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    return [click.INT(count, option, context) for count in text.split(",")] if text else []


@click.command("train-baseline")
@click.argument("methods", nargs=-1, required=True)
@options.track
@options.data
@options.split
@options.create_choice_option(
    "--preset", ("paper", "quick"), "The published recipe, or a small one for a CPU."
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    callback=parse_assignments,
    metavar="KEY=VALUE",
    help="Change a setting.",
)
@click.option("--out", type=options.PATH, help="The run's directory [default: a new one in runs/].")
@click.option("--name", help="What tables call it [default: the method and what was changed].")
@click.option("--overwrite", is_flag=True, help="Replace the run that is in --out.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option(
    "--seeds", type=click.IntRange(1), default=1, help="Repeat with this number of seeds."
)
@click.option("--budget", metavar="TIME", help="Train for this long, such as 90s, 10m or 1h30m.")
@click.option(
    "--steps",
    callback=_parse_steps,
    metavar="N,N",
    help="Each stage's steps, to repeat a --budget run.",
)
@click.option("--init", metavar="RUN_OR_FILE", help="Start from these weights.")
@click.option("--weights-key", metavar="KEY", help="Which state dict of that file [default: EMA].")
@click.option(
    "--watch",
    type=click.IntRange(0),
    default=0,
    metavar="STEPS",
    help="Hold some training scenes out, and score them at this interval.",
)
@click.option("--log", type=click.Choice(["tensorboard"]), help="Also log there.")
@click.option("--devices", type=click.IntRange(1), default=1, help="Devices on each machine.")
@click.option("--nodes", type=click.IntRange(1), default=1, help="Machines.")
@options.create_choice_option(
    "--precision", ("auto", "fp32", "bf16"), "auto is bf16 where the hardware has it."
)
@click.option(
    "--compile", "compiled", is_flag=True, help="Use torch.compile and CUDA graphs, for long runs."
)
@click.option(
    "--deterministic/--no-deterministic",
    default=True,
    help="Without it a GPU may be faster, but a resumed run is not exact.",
)
@options.metrics
def train_baseline(methods: tuple[str, ...], **arguments: Any) -> None:
    """Train methods, each a name or module:Class, and score them. The same command resumes."""
    from relightbench.cli.output import print_runs

    try:
        results = relightbench.train_baseline(
            methods if len(methods) > 1 else methods[0], progress=True, **arguments
        )
    except KeyboardInterrupt:
        click.echo("Interrupted. The same command resumes.", err=True)
        raise SystemExit(130) from None
    print_runs(results)
