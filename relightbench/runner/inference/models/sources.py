"""The kinds of model that `run` and `predict` accept, and how each is built."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from relightbench.benchmarks.registry import find_installed_benchmark, get_track_benchmark_name
from relightbench.data.benchmark import TASKS, Task
from relightbench.errors import RelightbenchError
from relightbench.runner.api import Baseline, Settings
from relightbench.runner.inference.errors import explain_model_errors
from relightbench.runner.inference.models.adapter import UNIT_RANGE, ModelAdapter, accepts_depth
from relightbench.runner.inference.models.networks import find_networks
from relightbench.runner.inference.models.options import ModelOptions
from relightbench.runner.inference.models.overrides import reject_ineffective_overrides
from relightbench.runner.requirements import get_preset_settings
from relightbench.runner.runs.config import RunConfig
from relightbench.runner.runs.description import describe_training
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.runs.provenance import (
    hash_model_code,
    hash_state_dict,
    require_recorded_code,
)
from relightbench.runner.runs.weights import StateDict, WeightsMismatchError, load_weights
from relightbench.runner.runs.weights_search import (
    LoadedWeights,
    load_baseline_weights,
    load_module_weights,
    search_checkpoint,
)
from relightbench.runner.settings import ANY_SIZE, apply_overrides

SPANDREL = "spandrel"

_WEIGHTS_OPTIONS = ("weights", "weights_key")
_CALL_OPTIONS = ("value_range", "output_key")
# What a run that scores a training run's weights repeats of its description.
_INHERITED_KEYS = (
    *("method", "changed", "training_set", "training_fraction"),
    *("seed", "budget", "extra_data", "preset"),
)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A model that is ready to predict.

    Attributes:
        model: The method.
        name: Its name, without the options that were changed.
        origin: The class or function whose source file identifies its code.
        training: What is known of its training, for `Result.training`.
        notes: Sentences for the user.
    """

    model: Baseline
    name: str
    origin: object
    training: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def default_seed(self) -> int:
        """The seed of predictions if the user gives none, as in the run that trained the model."""
        return int(self.training.get("seed", 0))

    def add_weights_record(self, path: Path, weights: LoadedWeights[Any]) -> "LoadedModel":
        """Return a copy that records which weights were taken from the file `path`."""
        training = self.training | {"weights": path.name}
        if weights.key or weights.note:
            training["weights_key"] = weights.key
        return replace(self, training=training, notes=[weights.note] if weights.note else [])


class ModelSource(ABC):
    """A model before its task is known.

    Attributes:
        name: What messages call it.
        options: How to build and call it.
        reference: The text that selects it on the command line; None for an object in memory.
        tracks: The tasks that it can do.
        default_track: The task of `predict` if the user names none.
        default_benchmark: The benchmark of `run` if the user names none.
        run_paths: The directories of the runs that it is loaded from.
        weights_source: The run or the file that its weights are read from, if any.
        repeated_run: The config of the earlier `run` that it repeats, if any.
    """

    tracks = frozenset(TASKS)
    default_track: int | None = None
    default_benchmark: str | None = None
    repeated_run: RunConfig | None = None

    def __init__(self, name: str, options: ModelOptions, reference: str | None) -> None:
        self.name = name
        self.options = options
        self.reference = reference
        self.weights_source = options.weights_path
        self.run_paths: list[Path] = []

    def use_run_defaults(self, directory: RunDirectory, config: RunConfig) -> None:
        """Default to the task of a run, and to its benchmark if that is installed."""
        self.run_paths.append(directory.path)
        self.default_track = config.track
        is_installed = find_installed_benchmark(config.benchmark)
        self.default_benchmark = config.benchmark if is_installed else None

    @abstractmethod
    def _build_model(self, task: Task, has_depth: bool) -> LoadedModel: ...

    def load_model(self, task: Task, has_depth: bool) -> LoadedModel:
        """Build the model with its weights, on the CPU unless its own code says otherwise.

        Args:
            task: One of `tracks`.
            has_depth: Whether the cases come with depth.

        Raises:
            RelightbenchError: The weights do not fit, an option has no effect, the model's code
                fails, or it is not the model of `repeated_run`.
        """
        with explain_model_errors(f"building {self.name} failed"):
            loaded = self._build_model(task, has_depth)
        model = loaded.model
        reject_ineffective_overrides(model, self.options.overrides)
        if self.options.multiple > 1:
            if task.estimates_light:
                raise RelightbenchError("--multiple has no effect on an estimator; give --size")
            model.size_multiple = math.lcm(model.size_multiple, self.options.multiple)  # type: ignore[misc]
        if self.repeated_run:
            self._require_same_model(loaded, self.repeated_run)
        return loaded

    def _require_same_model(self, loaded: LoadedModel, config: RunConfig) -> None:
        require_recorded_code("that run", config.code, self.hash_code(loaded))
        if hash_state_dict(loaded.model.state_dict()) != config.weights:
            raise RelightbenchError(
                f"the weights of {self.name} are not those that the run scored; give its file with "
                f"--weights, or name {self.reference} as the model to score these"
            )

    def hash_code(self, loaded: LoadedModel) -> dict[str, str]:
        """Return the hashes of the source files of `loaded`, for `RunConfig.code`."""
        return hash_model_code(loaded.origin, loaded.model)

    def _adapt_model(self, model: Callable[..., Any], task: Task, has_depth: bool) -> ModelAdapter:
        """Wrap an outside model. Unless the user asks, nothing but bicubic upsampling is added."""
        depth = has_depth and accepts_depth(model, task)
        settings = Settings(inference_size=ANY_SIZE, enlargement="bicubic", depth=depth)
        if unknown := sorted(self.options.overrides.keys() - vars(settings).keys()):
            raise RelightbenchError(
                f"{unknown[0]} is not a setting; to pass it to your build function, give --arg "
                f"{unknown[0]}=VALUE"
            )
        return ModelAdapter(
            model,
            apply_overrides(settings, self.options.overrides),
            task.number,
            value_range=self.options.value_range or UNIT_RANGE,
            output_key=self.options.output_key,
        )


class CallableSource(ModelSource):
    """A module, function or exported program, or a function that builds one.

    Args:
        target: The model, or if `is_factory` the function or class that returns it.
    """

    def __init__(
        self, target: Any, options: ModelOptions, reference: str | None, is_factory: bool
    ) -> None:
        name = reference or getattr(target, "__name__", type(target).__name__)
        super().__init__(name, options, reference)
        used_options = [*_WEIGHTS_OPTIONS, *_CALL_OPTIONS, *(["arguments"] if is_factory else [])]
        options.reject_unused(name, *used_options)
        self._target = target
        self._is_factory = is_factory
        if isinstance(target, Baseline):
            self.tracks = frozenset({target.track})

    def hash_code(self, loaded: LoadedModel) -> dict[str, str]:
        return hash_model_code(loaded.origin, loaded.model, self.reference)

    def _build_model(self, task: Task, has_depth: bool) -> LoadedModel:
        target = self._call_factory() if self._is_factory else self._target
        if isinstance(target, torch.export.ExportedProgram):
            target = target.module()
        if not callable(target):
            raise RelightbenchError(
                f"{self.name} must return a torch.nn.Module or a function, and returned a "
                f"{type(target).__name__}"
            )
        if isinstance(target, Baseline):
            model = self._copy_baseline(target, task)
        else:
            model = self._adapt_model(target, task, has_depth)
        loaded = LoadedModel(model=model, name=self.name, origin=self._target)
        if not (path := self.options.weights_path):
            return loaded
        networks = [target] if isinstance(target, nn.Module) else find_networks(target)
        if len(networks) != 1:
            raise RelightbenchError(
                f"--weights needs one torch.nn.Module to load them into, and {self.name} is a "
                f"function that uses {len(networks)}; load them in your own code"
            )
        weights = load_module_weights(path, networks[0], self.options.weights_key)
        return loaded.add_weights_record(path, weights)

    def _call_factory(self) -> Any:
        arguments = self.options.arguments
        try:
            signature = inspect.signature(self._target)
            signature.bind(**arguments)
        except ValueError:  # A built-in callable has no signature.
            pass
        except TypeError as error:
            raise RelightbenchError(
                f"{self.name} must return the model when called with the values of --arg, but "
                f"{error}; its parameters are {', '.join(signature.parameters) or 'none'}"
            ) from None
        return self._target(**arguments)

    def _copy_baseline(self, baseline: Baseline, task: Task) -> Baseline:
        """Return a shallow copy with its own settings, so that the caller's stay as they are."""
        self.options.reject_unused(self.name, *_WEIGHTS_OPTIONS, "arguments")
        if baseline.track != task.number:
            raise RelightbenchError(f"{self.name} is for track {baseline.track}, not {task.number}")
        model = copy.copy(baseline)
        model.settings = apply_overrides(baseline.settings, self.options.overrides)
        return model


class SpandrelSource(ModelSource):
    """Any architecture that spandrel recognises from its weights."""

    tracks = frozenset({1})
    default_benchmark = get_track_benchmark_name(1)

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(SPANDREL, options, SPANDREL)
        options.reject_unused(SPANDREL, *_WEIGHTS_OPTIONS)
        if not options.weights:
            raise RelightbenchError(
                "spandrel detects the architecture from --weights FILE; give it"
            )

    def _build_model(self, task: Task, has_depth: bool) -> LoadedModel:
        import spandrel  # type: ignore[import-untyped,unused-ignore]

        path = self.options.weights_path
        assert path

        def load(state_dict: StateDict) -> Any:
            try:
                return spandrel.ModelLoader().load_from_state_dict(state_dict)
            except spandrel.UnsupportedModelError:
                problem = "spandrel knows no such architecture; give your own module:build instead"
                raise WeightsMismatchError(f"{path} cannot be run", [problem]) from None
            except (KeyError, RuntimeError) as cause:
                problem = f"they differ from the architecture that spandrel detects: {cause}"
                error = WeightsMismatchError(f"the weights of {path} cannot be run", [problem])
                error.match_count = 1
                raise error from cause

        weights = search_checkpoint(path, load, self.options.weights_key)
        descriptor = weights.value
        name = descriptor.architecture.name
        layout = (descriptor.scale, descriptor.input_channels, descriptor.output_channels)
        if layout != (1, 3, 3) or not isinstance(descriptor, spandrel.ImageModelDescriptor):
            raise RelightbenchError(
                f"{path} is a {name} for {descriptor.purpose} with scale {layout[0]}, from "
                f"{layout[1]} to {layout[2]} channels; relighting needs scale 1 and 3 channels"
            )
        model = self._adapt_model(descriptor, task, has_depth=False)
        loaded = LoadedModel(model=model, name=name, origin=spandrel.ModelLoader)
        return loaded.add_weights_record(path, weights)


class BaselineSource(ModelSource):
    """A method with the weights in a file, or one that needs no weights."""

    def __init__(self, name: str, model_class: type[Baseline], options: ModelOptions) -> None:
        super().__init__(name, options, name)
        options.reject_unused(name, *_WEIGHTS_OPTIONS, "preset")
        if model_class.is_trainable and not options.weights:
            raise RelightbenchError(
                f"{name} has no weights yet; give them with --weights FILE, or train it with "
                f"`relightbench train-baseline {name}`"
            )
        self._model_class = model_class
        self.tracks = model_class.tracks
        self.default_benchmark = get_track_benchmark_name(min(self.tracks))

    def _build_model(self, task: Task, has_depth: bool) -> LoadedModel:
        model_class = self._model_class
        overrides = self.options.overrides
        settings = get_preset_settings(model_class, self.options.preset)
        settings = replace(settings, depth=model_class.uses_depth and has_depth)
        if not (path := self.options.weights_path):
            model = model_class(apply_overrides(settings, overrides), task.number)
            training: dict[str, Any] = {"extra_data": False}
            return LoadedModel(model=model, name=self.name, origin=model_class, training=training)
        weights = load_baseline_weights(
            path,
            model_class,
            settings,
            task.number,
            overrides=overrides,
            key=self.options.weights_key,
        )
        training = {"training_set": f"unknown (the weights in {path.name})"}
        loaded = LoadedModel(
            model=weights.value, name=self.name, origin=model_class, training=training
        )
        return loaded.add_weights_record(path, weights)


class TrainedRunSource(ModelSource):
    """The weights of a training run: its final ones, or else its last checkpoint's.

    Args:
        reference: The run's path, or the name of the method that ships it.
        directory: The run.
        model_class: Its method.
    """

    def __init__(
        self,
        reference: str,
        directory: RunDirectory,
        model_class: type[Baseline],
        options: ModelOptions,
    ) -> None:
        self.is_shipped = directory.path == model_class.shipped_run
        super().__init__(
            reference if self.is_shipped else f"the run {directory}", options, reference
        )
        options.reject_unused(self.name, "method", "trust_code")
        self._directory = directory
        self.weights_source = directory.path
        self.config = directory.read_config()
        self._model_class = model_class
        self.tracks = frozenset({self.config.track})
        self.use_run_defaults(directory, self.config)
        if self.is_shipped:  # Unlike other weights, these serve each of their method's tasks.
            self.tracks = model_class.tracks
            self.default_benchmark = get_track_benchmark_name(min(self.tracks))

    def _build_model(self, task: Task, has_depth: bool) -> LoadedModel:
        config = self.config
        model_class = self._model_class
        state_dict, position = self._directory.read_latest_weights()
        settings = apply_overrides(model_class.defaults, config.settings)
        model = model_class(apply_overrides(settings, self.options.overrides), task.number)
        require_recorded_code(self.name, config.code, hash_model_code(model_class, model))
        load_weights(state_dict, model, self._directory)
        if self.is_shipped:
            training: dict[str, Any] = {
                "preset": "shipped",
                "extra_data": True,
                "training_set": f"extra data: {config.training_set}",
            }
            return LoadedModel(model=model, name=self.name, origin=model_class, training=training)
        description = describe_training(config, model)
        training = {key: description[key] for key in _INHERITED_KEYS if key in description}
        notes = []
        if position:
            training["preset"] += ", unfinished"
            notes.append(f"the run is unfinished, so this is its last checkpoint, from {position}")
        name = config.name or config.method
        return LoadedModel(
            model=model, name=name, origin=model_class, training=training, notes=notes
        )
