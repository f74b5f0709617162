"""`predict`: applies a model to photos, directories and zips."""

import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from relightbench.data.benchmark import GUIDED, Task, get_task
from relightbench.data.cases import Case, Picture
from relightbench.data.truth import (
    create_depth_finder,
    exclude_guides,
    index_pictures,
    is_guide_file,
)
from relightbench.errors import RelightbenchError, format_truncated_list, require_minimum
from relightbench.io import images, storage
from relightbench.io.files import File, open_files
from relightbench.runner.inference.models.options import ModelOptions
from relightbench.runner.inference.models.resolution import Model, open_model_source
from relightbench.runner.inference.models.sources import LoadedModel, ModelSource
from relightbench.runner.inference.predictor import Predictor, write_readme
from relightbench.runner.inference.randomness import use_fixed_seed
from relightbench.runner.inference.split_scoring import list_prediction_notes
from relightbench.utils.resources import select_device


def predict(
    run: Model,
    inputs: storage.PathLike | Sequence[storage.PathLike],
    out: storage.PathLike,
    *,
    guide: storage.PathLike | None = None,
    direction: str | float | None = None,
    kelvin: float | None = None,
    track: int | None = None,
    weights: storage.PathLike | None = None,
    weights_key: str | None = None,
    arguments: Mapping[str, object] | None = None,
    value_range: Sequence[float] | None = None,
    output_key: int | str | None = None,
    size: int | None = None,
    multiple: int = 1,
    tile: int | None = None,
    preset: str = "paper",
    settings: Mapping[str, object] | None = None,
    method: str | None = None,
    trust_code: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: bool = False,
) -> None:
    """Apply a model to images, and write PNG files, or for an estimator `results.csv`.

    Each output keeps the ICC profile and the alpha channel of its input. The keywords that are not
    listed here are those of `relightbench.run`.

    Args:
        run: Any model that `relightbench.run` takes.
        inputs: Images, directories and zips.
        out: A new directory or `.zip`, or for one photo a `.png`.
        guide: One image for all inputs, or a directory or zip with an image named like each input.
            By default it is the `guide` directory among the inputs.
        direction: For a method that can be told the light: a compass point, or degrees from N.
        kelvin: For such a method, the colour temperature. What is left out stays as it is.
        track: The task, for a model that has none of its own; by default 1, or with guides 3.
        device: Where the model runs.
        progress: Whether to show a progress bar.

    Raises:
        RelightbenchError: `out` exists, an input, guide or depth file is missing or unreadable, an
            option has no effect, or the model fails.
    """
    out = Path(out)
    if not storage.is_empty_directory(out):
        raise RelightbenchError(f"{out} already exists; choose a new --out")
    require_minimum("seed", seed, 0)
    model_options = ModelOptions(
        weights=weights,
        weights_key=weights_key,
        arguments=dict(arguments or {}),
        value_range=value_range,
        output_key=output_key,
        size=size,
        multiple=multiple,
        tile=tile,
        preset=preset,
        settings=dict(settings or {}),
        method=method,
        trust_code=trust_code,
    )
    paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else list(map(Path, inputs))
    torch_device = torch.device(select_device(device))
    with use_fixed_seed(torch_device), ExitStack() as stack:
        source = open_model_source(run, model_options, stack)
        files = [file for path in paths for file in stack.enter_context(open_files(path))]
        cases = _create_cases(exclude_guides(files), is_nested=len(paths) == 1)
        guides = list(filter(is_guide_file, files))
        task = _select_task(source, track, has_guides=bool(guide or guides))
        if guide and not task.has_guide:
            raise RelightbenchError(f"{source.name} is for track {task.number}, which has no guide")
        _validate_output(out, task, len(cases))
        loaded = source.load_model(task, has_depth=any(case.depth for case in cases))
        has_target_light = direction is not None or kelvin is not None
        if has_target_light:
            loaded.model.set_target_light(None if direction is None else str(direction), kelvin)
        if task.has_guide and (guide or not has_target_light):
            cases = _attach_guides(cases, guides, guide, stack)
        if loaded.model.settings.depth:
            _require_depth(cases)
        if seed is None:
            seed = (source.repeated_run and source.repeated_run.seed) or loaded.default_seed
        notes = _write_output(loaded, cases, out, torch_device, seed, progress)
    if guides and (guide or not cases[0].guide):
        names = format_truncated_list([file.path for file in guides])
        notes.append(f"these are in a directory of guides, and were not used: {names}")
    for note in [*loaded.notes, *notes]:
        print(f"Note: {note}", file=sys.stderr)


def _create_cases(files: Sequence[File], is_nested: bool) -> list[Case]:
    find_depth = create_depth_finder(files)
    pictures = index_pictures(files, "the input", is_nested)
    return [Case(name, input=item, depth=find_depth(item)) for name, item in pictures.items()]


def _select_task(source: ModelSource, track: int | None, has_guides: bool) -> Task:
    if track is None:
        is_guided = has_guides and GUIDED.number in source.tracks
        track = source.default_track or (GUIDED.number if is_guided else min(source.tracks))
    task = get_task(track)
    if track not in source.tracks:
        tracks = " or ".join(map(str, sorted(source.tracks)))
        raise RelightbenchError(f"{source.name} is for track {tracks}, got track={track}")
    return task


def _is_image(out: Path) -> bool:
    return out.suffix.lower() in images.SUFFIXES


def _validate_output(out: Path, task: Task, case_count: int) -> None:
    if _is_image(out) and (out.suffix.lower() != ".png" or case_count > 1 or task.estimates_light):
        raise RelightbenchError(
            f"--out is {out}, but it can name an image only if that is a .png and one photo is "
            "relit; give a directory or a .zip"
        )


def _require_depth(cases: Sequence[Case]) -> None:
    if missing := [case.name for case in cases if not case.depth]:
        raise RelightbenchError(
            f"this model uses depth, and {format_truncated_list(missing)} have no .npy file of "
            "their name"
        )


def _attach_guides(
    cases: Sequence[Case], files: Sequence[File], guide: storage.PathLike | None, stack: ExitStack
) -> list[Case]:
    """Only a guide that is named as a file serves every input. A directory must match by name."""
    if guide and Path(guide).is_file() and _is_image(Path(guide)):
        return [replace(case, guide=Picture.at(guide)) for case in cases]
    if guide:
        files = stack.enter_context(open_files(Path(guide)))
    elif not files:
        raise RelightbenchError(
            "say which light you want: with --guide, an image or a directory of images, or for "
            "gain-field with --direction or --kelvin"
        )
    pictures = index_pictures(files, "the guide", nested=True)
    guides = {name.casefold(): picture for name, picture in pictures.items()}
    if missing := [case.name for case in cases if case.name.casefold() not in guides]:
        raise RelightbenchError(
            f"no guide is named like {format_truncated_list(missing)}; to use one image for all "
            "inputs, give that file as --guide"
        )
    return [replace(case, guide=guides[case.name.casefold()]) for case in cases]


def _write_output(
    loaded: LoadedModel,
    cases: Sequence[Case],
    out: Path,
    device: torch.device,
    seed: int,
    progress: bool,
) -> list[str]:
    """Publish `out` atomically, unless it has appeared meanwhile, and return notes."""
    is_image = _is_image(out)
    with (
        storage.stage_output(out.resolve(), overwrite=False) as staged_path,
        storage.reserve_temporary_path(staged_path.parent) as directory,
    ):
        predictor = Predictor(loaded.model, device, seed=seed, keeps_metadata=True)
        summary = predictor.write_predictions(
            cases, directory, timed=not is_image, counted=False, progress=progress and not is_image
        )
        if is_image:
            (directory / f"{cases[0].name}.png").replace(staged_path)
            return list_prediction_notes(summary)
        method = loaded.training.get("method", loaded.name)
        extra_data = loaded.training.get("extra_data")
        write_readme(directory, method, summary.cost["seconds"], device, extra_data)
        if out.suffix.lower() == ".zip":
            with zipfile.ZipFile(staged_path, "w") as archive:
                for path in sorted(filter(Path.is_file, directory.rglob("*"))):
                    archive.write(path, path.relative_to(directory))
        else:
            directory.replace(staged_path)
    return list_prediction_notes(summary)
