"""`train_baseline`: trains methods, with one or more seeds each, and scores them."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import torch

from relightbench.benchmarks.registry import get_track_benchmark_name
from relightbench.errors import RelightbenchError, format_truncated_list, require_minimum
from relightbench.io import storage
from relightbench.runner.inference.case_selection import list_trained_cases
from relightbench.runner.registry import find_baseline
from relightbench.runner.runs.config import RunConfig
from relightbench.runner.runs.directory import RunDirectory, format_run_name, get_default_directory
from relightbench.runner.runs.provenance import hash_state_dict
from relightbench.runner.runs.weights import StateDict
from relightbench.runner.runs.weights_search import find_initial_weights
from relightbench.runner.torch_utils import enable_determinism
from relightbench.runner.training.budget import parse_duration
from relightbench.runner.training.cpu_tuning import tune_cpu_training
from relightbench.runner.training.distributed import DeviceConfig, report_failed_ranks
from relightbench.runner.training.plan import TrainingArguments, TrainingPlan, create_plan
from relightbench.runner.training.run import OVERWRITE_MARKER, TrainingRun
from relightbench.runner.training.trainer import Callback
from relightbench.scoring.options import ScoringKeywords, ScoringOptions, reject_unknown_keywords
from relightbench.scoring.results import Result


def train_baseline(
    method: str | Sequence[str],
    *,
    preset: str = "paper",
    settings: Mapping[str, object] | None = None,
    out: storage.PathLike | None = None,
    name: str | None = None,
    seed: int = 0,
    seeds: int = 1,
    budget: str | float | None = None,
    steps: Sequence[int] = (),
    init: storage.PathLike | None = None,
    weights_key: str | None = None,
    watch: int = 0,
    log: str | None = None,
    devices: int = 1,
    nodes: int = 1,
    precision: str = "auto",
    compiled: bool = False,
    deterministic: bool = True,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[ScoringKeywords],
) -> list[Result]:
    """Train a method, predict a split and score it. The same call again resumes.

    Args:
        method: An installed method's name or `module:Class`, or several. Of several, each gets a
            subdirectory of `out`, and one that fails gives a result with `problems`.
        preset: `paper` or `quick`.
        settings: Overrides of the preset, as for `--set`.
        out: The run's directory; by default a new one in `runs/`.
        name: The name in tables; by default the method and its overrides.
        seed: The first seed.
        seeds: The number of seeds. With several, each has a subdirectory `seedN`.
        budget: The training time, in seconds or as text such as `10m`.
        steps: The length of each stage.
        init: A run or a weights file to start from.
        weights_key: Which state dict of that file; by default the EMA weights, if it has any.
        watch: Hold some training scenes out, and score them at this interval of steps.
        log: `tensorboard`, to log there too.
        devices: The number of devices on each node.
        nodes: The number of nodes.
        precision: `auto`, `fp32` or `bf16`.
        compiled: Whether to use `torch.compile`.
        deterministic: Whether to use only deterministic kernels, which exact resuming needs.
        overwrite: Whether to replace a run in `out`.
        callbacks: Their hooks are called during training.
        **options: The keywords of `evaluate`.

    Returns:
        A result for each method and seed. With several processes, only rank 0 gets results.

    Raises:
        RelightbenchError: If an argument or the data is invalid, `out` holds another run, or
            the loss is not finite.
    """
    reject_unknown_keywords("train_baseline", options)
    require_minimum("seed", seed, 0)
    require_minimum("seeds", seeds, 1)
    require_minimum("watch", watch, 0)
    require_minimum("steps", min(steps, default=None), 1)
    if budget and steps:
        raise RelightbenchError("give either --budget or --steps")
    if weights_key and not (init and Path(init).is_file()):
        raise RelightbenchError(f"--weights-key {weights_key} needs a checkpoint file as --init")
    if log not in (None, "tensorboard"):
        raise RelightbenchError(f"log must be tensorboard or None, got {log!r}")
    arguments = TrainingArguments(
        preset=preset,
        overrides=dict(settings or {}),
        budget=parse_duration(budget) if budget else 0,
        budget_label=f"{budget}s" if budget and not isinstance(budget, str) else str(budget or ""),
        stage_steps=list(steps),
        init=str(init or ""),
        weights_key=weights_key,
        watch_interval=watch,
        uses_tensorboard=bool(log),
        device_config=DeviceConfig.from_options(
            options.get("device", "auto"), devices, nodes, precision
        ),
        compiled=compiled,
        deterministic=deterministic,
        overwrite=overwrite,
        callbacks=tuple(callbacks),
    )
    seed_range = range(seed, seed + seeds)
    if isinstance(method, str):
        results = _train_method(method, arguments, options, seed_range, out, name)
    elif name or len(set(method)) < len(method):
        raise RelightbenchError("give each method once, and --name only with a single method")
    else:
        results = _train_methods(method, arguments, options, seed_range, out)
    for result in results:
        if result.folder:
            storage.remove_path(result.folder / OVERWRITE_MARKER)
    return results


def _train_methods(
    methods: Sequence[str],
    arguments: TrainingArguments,
    keywords: ScoringKeywords,
    seeds: range,
    out: storage.PathLike | None,
) -> list[Result]:
    for method in methods:
        find_baseline(method)  # Report a misspelt name before any training.
    results = []
    for method in methods:
        directory = Path(out) / get_default_directory(method).name if out else None
        try:
            results += _train_method(method, arguments, keywords, seeds, directory, name=None)
        except Exception as error:  # The other methods run after any failure.
            reason = str(error) if isinstance(error, RelightbenchError) else repr(error)
            results.append(Result(method, track=0, problems=[" ".join(reason.split())]))
    return results


def _train_method(
    method: str,
    arguments: TrainingArguments,
    keywords: ScoringKeywords,
    seeds: range,
    out: storage.PathLike | None,
    name: str | None,
) -> list[Result]:
    model_class = find_baseline(method)
    default_benchmark = get_track_benchmark_name(min(model_class.tracks))
    options = ScoringOptions.from_keywords(keywords, default_benchmark)
    path = Path(out or _get_default_path(method, arguments, options.benchmark.name, seeds, name))
    if len(seeds) > 1 and RunDirectory(path).has_config:
        raise RelightbenchError(f"{path} holds a single run; choose another --out")
    directories = [RunDirectory(path / f"seed{seed}" if len(seeds) > 1 else path) for seed in seeds]
    stored = None if arguments.overwrite else directories[0].read_saved_config()
    plan = create_plan(method, model_class, arguments, options, stored)
    initial = _read_initial_weights(plan, arguments, stored)
    label = name or format_run_name(method, arguments.list_overrides())
    config = replace(
        plan.config,
        name=label,
        init=initial.digest,
        started_from=initial.description,
        extra_data=initial.uses_extra_data or plan.config.extra_data,
    )
    runs = [
        TrainingRun(replace(plan, config=config), arguments, directory, seed, initial.weights)
        for seed, directory in zip(seeds, directories, strict=True)
    ]
    results = []
    is_cpu = arguments.device_config.device == "cpu"
    with (
        enable_determinism(arguments.deterministic),
        tune_cpu_training() if is_cpu else nullcontext(),
    ):
        fabric = arguments.device_config.launch_processes()
        with report_failed_ranks(fabric):
            for run in runs:
                run_name = f"{label}-seed{run.seed}" if len(seeds) > 1 else label
                # Seeds differ in nothing else, so they share the steps that fit a budget.
                first_steps = None if run is runs[0] else directories[0].read_config().stage_steps
                if result := run.execute(fabric, run_name, budget_steps=first_steps or []):
                    results.append(result)
    return results


def _get_default_path(
    method: str, arguments: TrainingArguments, benchmark: str, seeds: range, name: str | None
) -> Path:
    """Return a path that includes every override, so that an ablation needs no `--out`."""
    overrides = [] if name else arguments.list_overrides()
    seed = f"seed{seeds[0]}" if len(seeds) == 1 and seeds[0] else ""
    return get_default_directory(name or method, benchmark, arguments.preset, *overrides, seed)


@dataclass(frozen=True, kw_only=True)
class _InitialWeights:
    """The weights of `--init`, and what the config records about them."""

    weights: StateDict | None = None
    digest: str = ""
    description: str | None = None
    uses_extra_data: bool = False


def _read_initial_weights(
    plan: TrainingPlan, arguments: TrainingArguments, stored: RunConfig | None
) -> _InitialWeights:
    if not (init := arguments.init):
        return _InitialWeights()
    source = RunDirectory.locate(init)
    if not source.path.exists() and stored and stored.init:  # Its checkpoint has replaced them.
        return _InitialWeights(
            digest=stored.init,
            description=stored.started_from,
            uses_extra_data=bool(stored.extra_data),
        )
    if names := list_trained_cases(init, plan.split, plan.options):
        raise RelightbenchError(
            f"--init {init} was trained on the images of {len(names)} cases of the scored split "
            f"{plan.split.name}: {format_truncated_list(names)}. Use a run that held them out."
        )
    if source.path.is_dir():
        config = source.read_config()
        weights, _ = source.read_latest_weights()
        description = f"a run on {config.training_set or 'unknown data'}"
        uses_extra_data = config.extra_data is not False
    else:
        with torch.random.fork_rng(devices=[]):
            loaded = find_initial_weights(source.path, plan.create_model(), arguments.weights_key)
        if loaded.note and plan.options.progress:
            print(f"Note: {loaded.note}", file=sys.stderr)
        weights = loaded.value
        description = source.path.name
        uses_extra_data = True
    return _InitialWeights(
        weights=weights,
        digest=hash_state_dict(weights),
        description=description,
        uses_extra_data=uses_extra_data,
    )
