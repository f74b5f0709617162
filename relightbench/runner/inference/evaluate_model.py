"""`run`: predicts a split with a finished model, scores it, and writes a run directory."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack, overload

import torch

from relightbench.data.cases import Split
from relightbench.data.root import open_benchmark_data
from relightbench.errors import RelightbenchError, require_minimum
from relightbench.io import storage
from relightbench.io.files import File, FileError
from relightbench.runner.api import Baseline
from relightbench.runner.inference.case_selection import check_training_overlap, select_subset
from relightbench.runner.inference.models.options import ModelOptions
from relightbench.runner.inference.models.resolution import Model, open_model_source
from relightbench.runner.inference.models.sources import LoadedModel, ModelSource
from relightbench.runner.inference.prediction_run import PredictionRun
from relightbench.runner.inference.randomness import use_fixed_seed
from relightbench.runner.requirements import prepare_split, require_task
from relightbench.runner.runs.config import RunConfig
from relightbench.runner.runs.directory import RunDirectory, format_run_name, get_default_directory
from relightbench.runner.runs.provenance import hash_state_dict
from relightbench.scoring.evaluation import compute_signature, open_split
from relightbench.scoring.options import ScoringKeywords, ScoringOptions, reject_unknown_keywords
from relightbench.scoring.results import Result
from relightbench.utils.hashing import hash_bytes, hash_strings
from relightbench.utils.parallel import map_in_threads
from relightbench.utils.resources import select_device


@overload
def run(model: Model, *, seeds: None = None, **keywords: Any) -> Result: ...
@overload
def run(model: Model, *, seeds: int, **keywords: Any) -> list[Result]: ...
def run(  # type: ignore[misc]
    model: Model,
    *,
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
    seeds: int | None = None,
    limit: int | None = None,
    out: storage.PathLike | None = None,
    name: str | None = None,
    overwrite: bool = False,
    **options: Unpack[ScoringKeywords],
) -> Result | list[Result]:
    """Predict a split with a model, and score the saved files. The same call again resumes.

    Args:
        model: A module, function or exported program; `module:build` for a function that returns
            one; a baseline's name or `spandrel`, with `weights`; or the directory of a run. It
            takes and returns N x 3 x H x W RGB floats from 0 to 1.
        weights: A checkpoint to load into the model. No code in it is run.
        weights_key: The dotted key of the weights in it, if several sets fit.
        arguments: Keyword arguments for the function of `module:build`.
        value_range: The model's values of black and white, such as `(-1, 1)`.
        output_key: The index, key or attribute of the prediction in the model's output.
        size: Run the model at this longer side, and upsample its output.
        multiple: Pad the sides to a multiple of this.
        tile: Predict larger images in overlapping tiles of this side.
        preset: For a baseline, `paper` or `quick`.
        settings: Overrides of a method's settings, as for `--set`.
        method: The `module:Class` or `module:build` of a run whose code is not installed.
        trust_code: Whether to import the copy of the code that such a run holds.
        seed: Seeds all devices for each case; by default the training seed, or 0.
        seeds: The number of seeds, from `seed` or 0. With several, each has a subdirectory `seedN`.
        limit: Score a fixed subset of this many cases, spread over the scenes.
        out: The run's directory; by default a new one in `runs/`.
        name: The name in tables; by default the model and its overrides.
        overwrite: Whether to replace another run in `out`.
        **options: The keywords of `evaluate`.

    Returns:
        The `Result`, with its `cost` and `folder`. If `seeds` is given, a list of one for each.

    Raises:
        RelightbenchError: An option is invalid or has no effect, the weights do not fit, the model
            fails, it was trained on the scored images, or `out` holds another run.
        TypeError: A keyword is unknown.
    """
    reject_unknown_keywords("run", options)
    require_minimum("seed", seed, 0)
    require_minimum("seeds", seeds, 1)
    require_minimum("limit", limit, 1)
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
    device = torch.device(select_device(options.get("device", "auto")))
    with use_fixed_seed(device), ExitStack() as stack:
        source = open_model_source(model, model_options, stack)
        scoring = ScoringOptions.from_keywords(options, source.default_benchmark)
        split = open_split(scoring, stack)
        scoring = replace(scoring, benchmark=scoring.benchmark.select_task(split.cases))
        require_task(source.name, source.tracks, scoring.benchmark)
        limit = limit if limit and limit < len(split.cases) else None
        split = select_subset(split, limit) if limit else split
        weights_source = source.weights_source
        notes = check_training_overlap(weights_source, split, scoring) if weights_source else []
        loaded = source.load_model(scoring.benchmark.task, scoring.benchmark.has_depth)
        loaded = replace(loaded, notes=[*loaded.notes, *notes])
        remedy = _get_input_remedy(split, scoring)
        split, scoring = prepare_split(split, scoring, loaded.model.settings.depth, remedy)

        label = name or format_run_name(loaded.name, source.options.list_name_parts())
        config = _create_config(source, loaded, split, scoring, device)
        if seed is None and seeds is None and source.repeated_run:
            seed = source.repeated_run.seed
        seed_values: Sequence[int | None] = [seed] if seeds is None else _list_seeds(seed, seeds)
        path = Path(out or _get_default_path(label, config, seed_values, source))
        _protect_model_files(path, source)
        has_subdirectories = len(seed_values) > 1
        if has_subdirectories and RunDirectory(path).has_config:
            raise RelightbenchError(f"{path} holds a single run; choose another --out")
        runs = [
            PredictionRun(
                loaded=loaded,
                split=split,
                options=scoring,
                device=device,
                directory=RunDirectory(path / f"seed{value}" if has_subdirectories else path),
                config=replace(config, seed=loaded.default_seed if value is None else value),
                name=f"{label}-seed{value}" if has_subdirectories else label,
                training=_describe_model(source, loaded, label, seed=value, limit=limit),
                overwrite=overwrite,
            )
            for value in seed_values
        ]
        results = _execute_runs(runs)
    return results[0] if seeds is None else results


def _list_seeds(first_seed: int | None, count: int) -> range:
    return range(first_seed or 0, (first_seed or 0) + count)


def _get_input_remedy(split: Split, options: ScoringOptions) -> str:
    if options.truth:
        return "Give the inputs with --inputs."
    data = open_benchmark_data(options.benchmark, options.data)
    return f"Run\n  {data.get_repair_command(split.name)}"


def _create_config(
    source: ModelSource,
    loaded: LoadedModel,
    split: Split,
    options: ScoringOptions,
    device: torch.device,
) -> RunConfig:
    model = loaded.model
    return RunConfig(
        method=loaded.name,
        track=model.track,
        benchmark=options.benchmark.name,
        settings=asdict(model.settings),
        signature=compute_signature(split, options),
        metrics=list(options.metrics),
        code=source.hash_code(loaded),
        weights=hash_state_dict(model.state_dict()),
        multiple=model.size_multiple,
        inputs=_hash_inputs(split, model),
        call=source.options.describe_call()
        | {"device": device.type},  # Each has its own generator.
        model=source.reference,
        model_options=source.options.to_json(),
    )


def _hash_inputs(split: Split, model: Baseline) -> str:
    """Hash the files that `model` reads. The signature covers only the ground truth."""
    roles = [*model.task.inputs, "depth"] if model.settings.depth else model.task.inputs
    files: list[File] = [getattr(case, role).file for case in split.cases for role in roles]

    def hash_file(file: File) -> str:
        try:
            return hash_bytes(file.read())
        except FileError as error:
            raise RelightbenchError(f"{file.path} {error}") from error

    distinct = list(dict.fromkeys(files))
    hashes = dict(zip(distinct, map_in_threads(hash_file, distinct), strict=True))
    return hash_strings(hashes[file] for file in files)[:16]


def _describe_model(
    source: ModelSource, loaded: LoadedModel, label: str, seed: int | None, limit: int | None
) -> dict[str, Any]:
    """Return the start of `Result.training`."""
    options = source.options
    training = {"method": loaded.name, "extra_data": None} | loaded.training
    training |= {
        "name": label,
        "settings": asdict(loaded.model.settings),
        "changed": loaded.training.get("changed", {}) | options.overrides,
    }
    recorded = options.to_json()
    training |= {
        key: recorded[key] for key in ("arguments", "value_range", "output_key") if key in recorded
    }
    optional = {"inference_seed": seed, "limit": limit}
    return training | {key: value for key, value in optional.items() if value is not None}


def _get_default_path(
    label: str, config: RunConfig, seeds: Sequence[int | None], source: ModelSource
) -> Path:
    """Return a path that differs for each config, so that a variant needs no `--out`."""
    digest = hash_strings([json.dumps(config.to_json(), sort_keys=True)])[:6]
    path = get_default_directory(label, config.benchmark)
    parts = [path.name, digest]
    if seeds[0] is not None:
        parts.append("seeds" if len(seeds) > 1 else f"seed{seeds[0]}")
    if source.repeated_run:
        parts.append("repeat")
    return path.with_name("-".join(parts))


def _protect_model_files(path: Path, source: ModelSource) -> None:
    """Reject an output directory that holds what the model is loaded from."""
    directories = [directory.resolve() for directory in source.run_paths]
    if weights_path := source.options.weights_path:
        directories.append(weights_path.resolve().parent)
    if path.resolve() in directories:
        raise RelightbenchError(f"{path} holds the weights to be scored; choose another --out")


def _execute_runs(runs: Sequence[PredictionRun]) -> list[Result]:
    """Execute each seed, except those that finished before the command was interrupted."""
    for prediction_run in runs:
        prediction_run.check_claim()
    is_finished = [item.is_finished and not item.is_interrupted for item in runs]
    interrupted = [index for index, item in enumerate(runs) if item.is_interrupted]
    if runs[0].is_identified and not runs[0].overwrite and not all(is_finished):
        kept_count = len(runs)
    else:  # Only an interruption shows that finished seeds are those of this very command.
        kept_count = min(interrupted, default=0)
    return [
        item.load_result() if is_finished[index] and index < kept_count else item.execute()
        for index, item in enumerate(runs)
    ]
