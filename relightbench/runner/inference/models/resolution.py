"""Decides which kind of model a name refers to, and what code may be imported for it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.runner.api import Baseline
from relightbench.runner.inference.errors import explain_model_errors
from relightbench.runner.inference.models.options import ModelOptions
from relightbench.runner.inference.models.sources import (
    SPANDREL,
    BaselineSource,
    CallableSource,
    ModelSource,
    SpandrelSource,
    TrainedRunSource,
)
from relightbench.runner.registry import (
    ENTRY_POINT_GROUP,
    find_baseline,
    is_built_in,
    list_baselines,
)
from relightbench.runner.runs.config import RunConfig
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.runs.environment import use_stored_source
from relightbench.utils.plugins import load_plugin

Model = storage.PathLike | Callable[..., Any]


def open_model_source(model: Model, options: ModelOptions, stack: ExitStack) -> ModelSource:
    """Return the source of `model`, without building it.

    Args:
        model: An object in memory, `module:build`, `spandrel`, a method's name, or a run.
        options: How to build and call it.
        stack: A run's copy of its code stays importable until this closes.

    Raises:
        RelightbenchError: `model` is unknown or cannot be imported, an option has no effect on it,
            or it is a run whose code the user has not named or trusted.
    """
    if not isinstance(model, str | os.PathLike):
        return CallableSource(model, options, reference=None, is_factory=False)
    reference = os.fspath(model)
    directory = RunDirectory(Path(reference))
    if not _is_run(reference, options):
        return _open_named_source(reference, options)
    if not directory.path.exists():
        raise RelightbenchError(
            f"{reference} is not the directory of a run, an installed baseline (see `relightbench "
            "baselines`), spandrel or module:build"
        )
    if directory.path.suffix == ".py":
        raise RelightbenchError(
            f"{reference} is a source file; give its module and the function that returns the "
            f"model, such as {directory.path.stem}:build"
        )
    if directory.path.is_file():
        raise RelightbenchError(
            f"{reference} is a file; name its architecture too, as in `relightbench run "
            f"my_model:build --weights {reference}`, or give spandrel or a baseline as the name"
        )
    config = directory.read_config()
    if config.is_training:
        return _open_training_run(directory, config, options, stack)
    return _open_prediction_run(directory, config, options, stack)


def _is_installed(name: str) -> bool:
    return name == SPANDREL or name in list_baselines()


def _is_run(reference: str, options: ModelOptions) -> bool:
    """Whether `reference` is meant as the path of a run, which it need not turn out to be."""
    if _is_installed(reference):
        return not options.weights and RunDirectory(Path(reference)).has_config
    return Path(reference).exists() or ":" not in reference


def _open_named_source(name: str, options: ModelOptions) -> ModelSource:
    if name == SPANDREL:
        return SpandrelSource(options)
    with explain_model_errors(f"importing {name} failed"):
        target = load_plugin(name, ENTRY_POINT_GROUP)
    if not (isinstance(target, type) and issubclass(target, Baseline)):
        is_model = isinstance(target, nn.Module | torch.export.ExportedProgram)
        if not (is_model or callable(target)):
            raise RelightbenchError(f"{name} is a {type(target).__name__}, and not a function")
        return CallableSource(target, options, reference=name, is_factory=not is_model)
    if target.shipped_run and not options.weights:
        return TrainedRunSource(name, RunDirectory(target.shipped_run), target, options)
    return BaselineSource(name, target, options)


def _authorise_import(
    directory: RunDirectory, recorded_name: str, options: ModelOptions, stack: ExitStack
) -> str:
    """Return the name to import for a run. Its directory alone must never choose that."""
    name = options.method or recorded_name
    # An entry point that is not installed here may be given as `module:Class`.
    if name != recorded_name and (":" in recorded_name or _is_installed(recorded_name)):
        raise RelightbenchError(
            f"{directory} is a run of {recorded_name}, and --method is {name}; to load its weights "
            f"into other code, give {name} with --weights {directory.weights_path}"
        )
    if options.trust_code and not (name == SPANDREL or is_built_in(name)):
        stack.enter_context(use_stored_source(directory))
    elif not options.method and not _is_installed(name):
        advice = (
            ", or --trust-code for the run's own copy" if directory.source_path.exists() else ""
        )
        raise RelightbenchError(
            f"{directory} needs the code of {name}; if you trust it, add --method {name}{advice}"
        )
    return name


def _open_training_run(
    directory: RunDirectory, config: RunConfig, options: ModelOptions, stack: ExitStack
) -> ModelSource:
    if options.weights:
        raise RelightbenchError("a run has its own weights; give --weights with a method's name")
    name = _authorise_import(directory, config.method, options, stack)
    with explain_model_errors(f"importing {name} failed"):
        model_class = find_baseline(name)
    return TrainedRunSource(str(directory), directory, model_class, options)


def _open_prediction_run(
    directory: RunDirectory, config: RunConfig, options: ModelOptions, stack: ExitStack
) -> ModelSource:
    """Rebuild the model that an earlier `run` scored, with the same options."""
    if not config.model:
        raise RelightbenchError(
            f"{directory} holds predictions, and no record of how to build their model; give the "
            "model itself"
        )
    options = options.merge_stored(config.model_options or {})
    if not _is_installed(config.model) and RunDirectory(Path(config.model)).has_config:
        training_run = RunDirectory(Path(config.model))
        source = _open_training_run(training_run, training_run.read_config(), options, stack)
    else:
        name = _authorise_import(directory, config.model, options, stack)
        source = _open_named_source(name, replace(options, method=None, trust_code=False))
    source.repeated_run = config
    source.use_run_defaults(directory, config)
    return source
