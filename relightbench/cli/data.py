"""The `benchmarks` command, and the `data` group."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import relightbench
from relightbench.cli import options
from relightbench.io import storage
from relightbench.io.text_tables import escape_unprintable, format_text_table

if TYPE_CHECKING:
    from relightbench.data.root import BenchmarkData

_CACHE_NAMES = ("decoded", "resized", "lpips", "scores.sqlite")

_data_options = options.combine_options(options.benchmark, options.data)
_track_options = options.combine_options(
    click.option(
        "--track",
        "tracks",
        type=options.TRACK,
        multiple=True,
        help="Repeat for several [default: all of AIM 2020].",
    ),
    _data_options,
)


def _open_tracks(
    benchmark: str | None, data: Path | None, tracks: tuple[int, ...] = ()
) -> list["BenchmarkData"]:
    """Return the data of `benchmark`, or of `tracks`, or by default of all of AIM 2020."""
    from relightbench.benchmarks.registry import find_benchmark
    from relightbench.data.benchmark import TASKS
    from relightbench.data.root import open_benchmark_data

    selected = [
        find_benchmark(benchmark, track) for track in tracks or ([] if benchmark else TASKS)
    ]
    # The estimation track comes first, because the other training sets derive from its images.
    selected.sort(key=lambda track: track.task.makes_images)
    return [
        open_benchmark_data(track, data, progress=True)
        for track in selected or [find_benchmark(benchmark)]
    ]


def _open_data(benchmark: str | None, data: Path | None) -> "BenchmarkData":
    return _open_tracks(benchmark, data)[0]


def _describe_benchmark(data: "BenchmarkData") -> dict[str, str]:
    benchmark = data.benchmark
    tasks = (benchmark.task, *benchmark.alternative_tasks)
    alias = f" (also {benchmark.cli_option})" if benchmark.track else ""
    return {
        "title": benchmark.title + alias,
        "task": ", or ".join(task.description for task in tasks),
        "inputs": ", ".join(benchmark.inputs),
        "size": "{} x {}".format(*benchmark.size) if benchmark.size else "any",
        "splits": ", ".join(
            f"{split} (private truth)" if split in benchmark.private_splits else split
            for split in benchmark.splits
        ),
        "metrics": ", ".join(benchmark.metrics) if benchmark.task.makes_images else "loss",
        "licence": benchmark.licence,
        "citation": benchmark.citation or "none",
        "on disk": ", ".join(data.list_local_splits()) or "nothing",
    }


@click.command()
@options.create_choice_option("--format", ("text", "json"), "What stdout holds.", "output_format")
@options.data
def benchmarks(output_format: str, data: Path | None) -> None:
    """List the installed benchmarks, and what is on disk for each."""
    from relightbench.benchmarks.registry import list_benchmark_names

    records = [
        {"name": name} | _describe_benchmark(_open_data(name, data))
        for name in list_benchmark_names()
    ]
    if output_format == "json":
        click.echo(json.dumps(records, indent=1))
        return
    for record in records:
        click.echo(escape_unprintable(f"{record.pop('name')}: {record.pop('title')}"))
        for key, value in record.items():
            click.echo(f"  {key + ':':10}{escape_unprintable(value)}")
        click.echo()


@click.group()
def data() -> None:
    """Fetch, check, split, export and render data."""


@data.command("download")
@_track_options
@click.option(
    "--split",
    "splits",
    multiple=True,
    help="Repeat for several [default: the scored split and train].",
)
@click.option("--verify", is_flag=True, help="Decode the training images already here, too.")
def download_splits(splits: tuple[str, ...], verify: bool, **selection: Any) -> None:
    """Fetch the official archives that are missing or damaged, or say how to."""
    tracks = _open_tracks(**selection)
    for split in splits or (tracks[0].benchmark.splits[0], "train"):
        for track in tracks:
            for message in track.download_split(split, verify):
                click.echo(message)


@data.command("import")
@click.argument("sources", nargs=-1, required=True, type=options.PATH)
@click.option("--split", help="The split of all SOURCES, where their paths do not state it.")
@click.option("--role", type=click.Choice(["input", "truth"]), help="Likewise, their role.")
@_data_options
def import_sources(
    sources: tuple[Path, ...], split: str | None, role: str | None, **selection: Any
) -> None:
    """Copy official archives, or directories of them, into the data root."""
    benchmark_data = _open_data(**selection)
    for source in sources:
        if split or role:
            messages = benchmark_data.import_source_as(source, split, role)
        else:
            messages = benchmark_data.import_source(source)
        for message in messages:
            click.echo(message)


@data.command("status")
@click.option("--verify", is_flag=True, help="Decode every image, and check rendered frames.")
@_data_options
def print_status(verify: bool, **selection: Any) -> None:
    """Show what is there, missing or damaged, and how to repair it."""
    benchmark_data = _open_data(**selection)
    if verify:
        from relightbench.synthetic.verification import verify_data

        status = verify_data(benchmark_data, progress=True)
    else:
        status = benchmark_data.get_status()
    click.echo(f"{status.title}\n\n{format_text_table(status.headings, status.rows)}")
    caches = [storage.get_cache_directory() / name for name in _CACHE_NAMES]
    caches.append(benchmark_data.download_directory / "downloads")
    sizes = {path: storage.get_disk_usage(path) for path in caches}
    if rows := [[str(path), f"{size / 1e6:,.1f} MB"] for path, size in sizes.items() if size]:
        headings = ["Caches, which can be deleted between commands", "Size"]
        click.echo(f"\n{format_text_table(headings, rows)}")
    if status.repair_commands:
        click.echo("\n  ".join(["\nTo repair:", *dict.fromkeys(status.repair_commands)]))


@data.command("split")
@click.argument("name", type=options.PATH)
@click.option("--scenes", "scene_count", type=int, help="How many to hold out [default: 15%].")
@click.option("--seed", type=int, default=0, show_default=True)
@_data_options
def create_holdout(name: Path, scene_count: int | None, seed: int, **selection: Any) -> None:
    """Hold training scenes out, and save their cases as NAME.json."""
    path = name if name.suffix == ".json" else Path(f"{name}.json")
    click.echo(_open_data(**selection).create_holdout(path, scene_count, seed))


@data.command("export")
@click.argument("out", type=options.PATH)
@_track_options
@options.split
def export_split(out: Path, split: str | None, **selection: Any) -> None:
    """Write a split as images, with inputs apart from the ground truth."""
    from relightbench.data.export import export_splits

    splits = [(track, track.load_split(split)) for track in _open_tracks(**selection)]
    export_splits(splits, out, progress=True)
    click.echo(f"Hand out {out / 'entrants'}, and keep {out / 'organiser'}.")


@data.command("render")
@click.argument("directory", type=options.PATH)
@options.create_choice_option(
    "--family", ("outdoor", "rooms"), "outdoor has VIDIT's layout, and rooms Multi-Illumination's."
)
@click.option("--scenes", default=100, show_default=True, help="For training and validation.")
@click.option(
    "--validation", type=int, help="How many of them are for validation [default: a fifth]."
)
@click.option("--size", default=128, show_default=True, help="The image height in pixels.")
@click.option("--seed", default=0, show_default=True)
@click.option("--private", is_flag=True, help="Add a test split from a secret random seed.")
def render_scenes(directory: Path, **settings: Any) -> None:
    """Render synthetic scenes in the layout of a benchmark."""
    relightbench.render(directory, progress=True, **settings)
    benchmark = "--benchmark multi-illumination " if settings["family"] == "rooms" else ""
    click.echo(f"Synthetic scenes are ready. Use them with {benchmark}--data {directory}")
    if settings["private"]:
        click.echo(
            f"Keep {directory / 'private'} to yourself: it holds the test truth and its seed."
        )


@data.command("show")
@click.argument("scene")
@click.option("--out", type=options.PATH, help="The picture [default: SCENE-sheet.png].")
@_data_options
def show_scene(scene: str, out: Path | None, **selection: Any) -> None:
    """Draw a scene, given by its name or number, under all its lights."""
    from relightbench.io.contact_sheets import render_contact_sheet, save_contact_sheet

    grid = _open_data(**selection).get_scene_grid(scene)
    is_synthetic = bool(grid.rows[0][1][0].decode().mark)
    title = f"{grid.name} (synthetic)" if is_synthetic else grid.name
    rows = [(label, [picture.read() for picture in pictures]) for label, pictures in grid.rows]
    path = out or Path(f"{grid.name.replace('/', '-')}-sheet.png")
    save_contact_sheet(path, render_contact_sheet(title, grid.headings, rows))
    click.echo(path)
