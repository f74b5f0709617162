"""Resolves and validates everything about a run before any of it starts."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any

from torch import nn

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import Split
from relightbench.data.overlap import compute_pixel_hashes
from relightbench.data.root import BenchmarkData, open_benchmark_data
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.runner.api import Baseline
from relightbench.runner.registry import is_built_in
from relightbench.runner.requirements import get_preset_settings, prepare_split, require_task
from relightbench.runner.runs.checkpoints import MODEL_PREFIX
from relightbench.runner.runs.config import RunConfig
from relightbench.runner.runs.provenance import hash_initial_model
from relightbench.runner.runs.weights import get_weights_label
from relightbench.runner.settings import MIN_SIDE, Settings, apply_overrides
from relightbench.runner.training.distributed import DeviceConfig
from relightbench.runner.training.trainer import Callback, collect_modules
from relightbench.runner.training_images import TrainingImages
from relightbench.scoring.evaluation import compute_signature
from relightbench.scoring.options import ScoringOptions
from relightbench.utils.hashing import hash_strings

_MAX_WATCHED_SCENE_COUNT = 16
_DATA_DEPENDENT_SETTINGS = ("size", "patch_size", "sources", "mirror", "flips")


@dataclass(frozen=True, kw_only=True)
class TrainingArguments:
    """The options of `train_baseline` that are the same for every method and seed."""

    preset: str
    overrides: dict[str, object]
    budget: float  # seconds, or 0
    budget_label: str  # as the user wrote it, or ""
    stage_steps: list[int]  # empty for the recipe's own
    init: str
    weights_key: str | None
    watch_interval: int
    uses_tensorboard: bool
    device_config: DeviceConfig
    compiled: bool
    deterministic: bool
    overwrite: bool
    callbacks: tuple[Callback, ...]

    def list_overrides(self) -> list[str]:
        """Return the `key=value` texts that distinguish the run's name from a default run's."""
        values = {
            **dict(sorted(self.overrides.items())),
            "budget": self.budget_label,
            "stage-steps": "+".join(map(str, self.stage_steps)),
            "init": get_weights_label(Path(self.init)),
            "watch": self.watch_interval or "",
        }
        return [f"{key}={value}" for key, value in values.items() if value != ""]


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The scenes that a run trains on."""

    scenes: Scenes
    watched_scenes: Scenes | None  # held out of `scenes` for `--watch`
    native_size: int  # the median shorter side
    is_square: bool
    name: str
    is_official: bool  # whether these are the benchmark's own training scenes
    fraction: float | None  # of the benchmark's full training split, if that has a fixed size

    def list_notes(self) -> list[str]:
        excluded = {
            "lack an image": self.scenes.missing_images,
            "the scored split shows too": self.scenes.overlapping_scenes,
        }
        return [
            f"scenes that {cause} are left out of training: {format_truncated_list(names, 20)}"
            for cause, names in excluded.items()
            if names
        ]


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """One method's resolved run, which all of its seeds share."""

    model_class: type[Baseline]
    settings: Settings
    split: Split
    options: ScoringOptions
    config: RunConfig
    data: TrainingData | None  # None if the method is not trainable

    def create_model(self) -> Baseline:
        return self.model_class(self.settings, self.config.track)

    def create_images(self) -> TrainingImages | None:
        if not self.data:
            return None
        code = self.config.code
        return TrainingImages(
            self.data.scenes,
            size=self.settings.training_side,
            native_size=max(self.settings.training_side, self.data.native_size),
            code_suffix=f"-{hash_strings(code.values())[:8]}" if code else "",
            is_cropped=bool(self.settings.patch_size),
        )

    def hash_training_images(self) -> frozenset[str]:
        pictures = self.data.scenes.list_pictures() if self.data else []
        return frozenset().union(*compute_pixel_hashes(pictures, self.options.progress).values())


def create_plan(
    method: str,
    model_class: type[Baseline],
    arguments: TrainingArguments,
    options: ScoringOptions,
    stored: RunConfig | None,
) -> TrainingPlan:
    """Return the plan of a run. `stored` is the config of the run that it would continue."""
    if options.truth or options.split == "train":
        raise RelightbenchError(
            "a training run is scored on a split of its data root other than train"
        )
    benchmark = options.benchmark
    root = open_benchmark_data(benchmark, options.data, options.progress)
    preset = _resolve_preset(method, model_class, arguments.preset, benchmark, stored)
    settings = apply_overrides(preset, arguments.overrides)
    if settings.depth and not (model_class.uses_depth and benchmark.has_depth):
        raise RelightbenchError(
            "depth=true needs a method that uses depth, on a benchmark that has it"
        )
    if not benchmark.alternative_tasks:  # Otherwise the task depends on the data.
        require_task(method, model_class.tracks, benchmark)
        if model_class.is_trainable:
            root.load_scenes()  # Report missing training data before downloading the split.
    split = root.load_split(options.split)
    options = replace(options, benchmark=benchmark.select_task(split.cases))
    require_task(method, model_class.tracks, options.benchmark)
    remedy = f"Run\n  {root.get_repair_command(split.name)}"
    split, options = prepare_split(split, options, settings.depth, remedy)

    data = None
    if model_class.is_trainable:
        data = _select_training_data(root, split, is_watched=bool(arguments.watch_interval))
        settings = _fit_settings(settings, data, model_class.size_multiple, arguments.overrides)
    config = RunConfig(
        method=method,
        track=options.benchmark.task.number,
        benchmark=benchmark.name,
        settings=asdict(settings),
        signature=compute_signature(split, options),
        metrics=list(options.metrics),
        preset=arguments.preset,
        changed=_find_changed_settings(preset, settings, arguments.overrides),
        watch=bool(arguments.watch_interval),
        training_files=_hash_file_names(data.scenes) if data else "",
        training_content=data.scenes.compute_fingerprint() if data else "",
        held_out=_list_held_out_scenes(root, data.scenes) if data else [],
        training_fraction=data.fraction if data else None,
        hardware=asdict(arguments.device_config),
        extra_data=False,
        compiled=arguments.compiled,
        deterministic=arguments.deterministic,
        budget=arguments.budget,
        asked_steps=arguments.stage_steps,
    )
    plan = TrainingPlan(
        model_class=model_class,
        settings=settings,
        split=split,
        options=options,
        config=config,
        data=data,
    )
    return plan if is_built_in(method) else _record_user_code(plan)


def _resolve_preset(
    method: str,
    model_class: type[Baseline],
    preset: str,
    benchmark: Benchmark,
    stored: RunConfig | None,
) -> Settings:
    """Return the preset's settings. A stored run keeps those of the release that started it."""
    settings = replace(
        get_preset_settings(model_class, preset),
        depth=model_class.uses_depth and benchmark.has_depth,
    )
    if not stored or stored.preset != preset:
        return settings
    changed = stored.changed or {}
    overridden = changed.keys() | settings.get_implied_overrides(changed).keys()
    # The preset of a user's method is in its code, so a change of it must be detected.
    keys = stored.settings.keys() if is_built_in(method) else {"enlargement"}
    kept = {key: stored.settings[key] for key in keys - overridden}
    return apply_overrides(settings, asdict(settings) | kept)  # With every key, none is implied.


def _select_training_data(root: BenchmarkData, split: Split, is_watched: bool) -> TrainingData:
    if not (scenes := root.select_training_scenes(split)):
        raise RelightbenchError(
            f"every training scene is also in the split {split.name}, by its name or its pixels"
        )
    height, width, _ = scenes.first_picture.read().shape
    sizes = [(width, height)] if root.benchmark.size else _read_scene_sizes(scenes)
    name, is_official = root.describe_training_data(scenes)
    full_count = root.count_full_training_scenes()
    watched_scenes = None
    if is_watched:
        if len(scenes) < 4:
            raise RelightbenchError(
                f"--watch needs at least four training scenes, to hold two out; got {len(scenes)}"
            )
        count = min(_MAX_WATCHED_SCENE_COUNT, max(2, len(scenes) // 10))
        watched_scenes = scenes.exclude_scenes(list(scenes)[:-count])
        scenes = scenes.exclude_scenes(list(watched_scenes))
    return TrainingData(
        scenes=scenes,
        watched_scenes=watched_scenes,
        native_size=median_low(map(min, sizes)),
        is_square=all(width == height for width, height in sizes),
        name=name,
        is_official=is_official,
        fraction=min(1, len(scenes) / full_count) if full_count else None,
    )


def _read_scene_sizes(scenes: Scenes) -> list[tuple[int, int]]:
    """Read each scene's size from the headers. All its images but the guide must have that size."""
    sizes: list[tuple[int, int]] = []
    for name, scene in scenes.items():
        pictures = [picture for light, picture in scene.items() if light != "guide"]
        scene_sizes = {picture.read_stored_size() for picture in pictures}
        if len(scene_sizes) > 1 or (0, 0) in scene_sizes:
            raise RelightbenchError(
                f"the training images of {name} differ in size, or one is damaged"
            )
        sizes += scene_sizes
    return sizes


def _fit_settings(
    settings: Settings, data: TrainingData, size_multiple: int, overrides: Mapping[str, object]
) -> Settings:
    """Adapt the settings to the data. Of `overrides`, only the training side changes."""
    fitted: dict[str, Any] = {"short_side": not data.is_square}
    if data.scenes.is_paired:
        fitted |= {"sources": "track1", "mirror": False}
    if not data.scenes.lighting.allows_mirror:
        fitted |= {"mirror": False, "flips": False}
    side = size_multiple * max(
        math.ceil(MIN_SIDE / size_multiple),
        min(settings.training_side, data.native_size) // size_multiple,
    )
    if settings.patch_size and settings.tile == settings.patch_size:
        fitted["tile"] = side
    fitted = {key: value for key, value in fitted.items() if key not in overrides}
    fitted["patch_size" if settings.patch_size else "size"] = side
    return replace(settings, **fitted)


def _find_changed_settings(
    preset: Settings, settings: Settings, overrides: Mapping[str, object]
) -> dict[str, Any]:
    """Return what the user or the data changed, without what an override merely implies."""
    implied = preset.get_implied_overrides(overrides)
    keys = {*overrides, *(key for key in _DATA_DEPENDENT_SETTINGS if key not in implied)}
    return {
        key: value
        for key, value in asdict(settings).items()
        if key in keys and value != getattr(preset, key)
    }


def _hash_file_names(scenes: Scenes) -> str:
    files = (picture.file for picture in scenes.list_pictures())
    return hash_strings(sorted(f"{file.name} {file.size}" for file in files))[:16]


def _list_held_out_scenes(root: BenchmarkData, scenes: Scenes) -> list[str]:
    return [] if scenes.is_paired else [name for name in root.load_scenes() if name not in scenes]


def _record_user_code(plan: TrainingPlan) -> TrainingPlan:
    """Add hashes of the method's source files, and of any weights that its code loads."""

    def create_modules() -> nn.Module:
        model = plan.create_model()
        images = plan.create_images()
        return collect_modules(model, model.stages(images) if images else [])

    code, weights, has_trained_weights = hash_initial_model(plan.model_class, create_modules)
    config = replace(
        plan.config,
        code=code,
        starting_weights={key.removeprefix(MODEL_PREFIX): value for key, value in weights.items()},
        extra_data=has_trained_weights,
    )
    return replace(plan, config=config)
