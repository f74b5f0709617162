"""Times training steps, to convert a time budget to steps or to estimate a run's duration."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from lightning_fabric import Fabric
from torch import nn
from torch.nn import functional

from relightbench.errors import RelightbenchError
from relightbench.runner.api import Stage
from relightbench.runner.batches import Batch, draw_batch, move_batch
from relightbench.runner.torch_utils import time_call
from relightbench.runner.training.dataloader import iterate_batches
from relightbench.runner.training.step import StepExecutor, StepOptions

SECONDS_PER_DAY = 86_400
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": SECONDS_PER_DAY}
_TRIAL_FRACTION = 0.04
_MIN_TRIAL_SECONDS = 1.0
_MAX_TRIAL_SECONDS = 60.0
_WARM_UP_STEPS = 3  # These select kernels, allocate memory and capture any CUDA graph.
_PROBE_SIDE = 128


def parse_duration(duration: str | float) -> float:
    """Return the seconds of a number, or of text such as 90s, 10m or 1h30m."""
    text = duration.lower().replace(" ", "") if isinstance(duration, str) else f"{duration}s"
    pattern = r"(\d+\.?\d*)([smhd])"
    seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(pattern, text))
    if not re.fullmatch(f"({pattern})+", text) or not seconds:
        raise RelightbenchError(
            f"budget must be a time with its unit, such as 90s, 10m or 1h30m, got {duration!r}"
        )
    return seconds


def count_pixels(stages: Sequence[Stage], side: int) -> int:
    """Return the number of source pixels that all steps process."""
    return sum(stage.steps * stage.samples_per_step for stage in stages) * side**2


def _time_steps(executor: StepExecutor, batches: Iterator[Batch], count: int) -> float:
    def run_steps() -> None:
        for batch in islice(batches, count):
            executor.run_step(batch, 0)

    fabric = executor.fabric
    return fabric.broadcast(time_call(run_steps, fabric.device)[1] / count)


def _measure_step_seconds(executor: StepExecutor, trial_seconds: float) -> float:
    """Return the duration of a step, including its fraction of the validations."""
    stage = executor.stage
    fabric = executor.fabric
    with closing(iterate_batches(replace(stage, steps=2**31), 0, fabric, 0)) as batches:
        _time_steps(executor, batches, _WARM_UP_STEPS)
        count = max(2, round(trial_seconds / _time_steps(executor, batches, 2)))
        seconds = _time_steps(executor, batches, count)
    if stopping := stage.early_stopping:
        _, validation_seconds = time_call(
            lambda: executor.compute_validation_loss(stopping.samples), fabric.device
        )
        seconds += fabric.broadcast(validation_seconds) / stopping.interval
    return seconds


def fit_steps_to_budget(
    fabric: Fabric, modules: nn.Module, stages: Sequence[Stage], budget: float, options: StepOptions
) -> list[int]:
    """Return each stage's steps, in the recipe's proportions, for `budget` seconds in all.

    The trial steps count against the budget, and their changes to `modules` are undone.
    """
    start = time.perf_counter()
    initial_weights = deepcopy(modules.state_dict())
    trial_seconds = max(_TRIAL_FRACTION * budget, min(_MIN_TRIAL_SECONDS, budget / 5))
    trial_seconds = min(trial_seconds, _MAX_TRIAL_SECONDS) / len(stages)
    recipe_seconds = sum(
        stage.steps
        * _measure_step_seconds(StepExecutor(fabric, modules, stage, options), trial_seconds)
        for stage in stages
    )
    modules.load_state_dict(initial_weights)
    remaining = budget - fabric.broadcast(time.perf_counter() - start)
    return [max(1, round(stage.steps * remaining / recipe_seconds)) for stage in stages]


def estimate_cpu_seconds(modules: nn.Module, stages: Sequence[Stage], uses_bf16: bool) -> float:
    """Return a rough duration of all stages, extrapolated from one small sample for each."""
    cpu = torch.device("cpu")
    total = 0.0
    for stage in stages:
        modules.eval().requires_grad_(False)  # In eval mode, the probe changes no statistics.
        nn.ModuleList(part for update in stage.updates for part in update.trains).requires_grad_()
        batch = move_batch(draw_batch(stage.samples, [0]), cpu)
        side = max(values.shape[-1] for values in batch.values())
        probe_side = min(side, _PROBE_SIDE)
        for key, values in batch.items():
            batch[key] = functional.interpolate(values, probe_side) if values.ndim == 4 else values
        seconds = min(
            time_call(partial(_backpropagate_losses, stage, batch, uses_bf16), cpu)[1]
            for _ in range(3)
        )
        total += seconds * (side / probe_side) ** 2 * stage.samples_per_step * stage.steps
        modules.zero_grad()
    return total


def _backpropagate_losses(stage: Stage, batch: Batch, uses_bf16: bool) -> None:
    memo: Batch = {}
    for update in stage.updates:
        with torch.autocast("cpu", torch.bfloat16, enabled=uses_bf16):
            losses = update.loss(batch, memo)
        torch.stack(list(losses.values())).sum().backward()
