"""Training speed: `train_baseline` against a plain PyTorch loop over the same networks and losses.

Each measurement is a process: python -m speed.training MODE METHOD DATA DEVICE
"""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import relightbench
from relightbench.io.text_tables import format_text_table
from relightbench.runner.api import Baseline, Batch, Stage, TrainingImages, draw_batch, move_batch
from relightbench.runner.registry import find_baseline
from relightbench.runner.settings import apply_overrides
from relightbench.runner.torch_utils import has_bf16
from relightbench.runner.training.trainer import Callback, Trainer, collect_modules
from relightbench.utils.resources import get_cpu_count
from relightbench_baselines.common.channels_last import InstanceNorm, ReflectedConv
from speed.processes import time_process

_WARM_UP_STEPS = 4
_STOCK_LAYERS: dict[type, Any] = {InstanceNorm: nn.InstanceNorm2d, ReflectedConv: nn.Conv2d}


@dataclass(frozen=True)
class Protocol:
    """What is timed on one type of device."""

    methods: tuple[str, ...]
    image_size: int
    timed_steps: int
    overrides: dict[str, object]


PROTOCOLS = {
    "cpu": Protocol(("drn", "unet", "pix2pix"), 256, 4, {"size": 256, "batch_size": 2}),
    "cuda": Protocol(
        ("drn", "unet", "pix2pix", "nafnet", "gain-field", "ian", "wdrn"), 1024, 20, {}
    ),
}


class _TimingFinishedError(Exception):
    """Ends training before its checkpoint, predictions and scores."""


class StepTimer(Callback):
    """Measures each stage's mean step time after its warm-up steps."""

    def __init__(self) -> None:
        self.stage_seconds: list[float] = []
        self._start = 0.0

    def record_step(self, step_count: int, stage: Stage, device: torch.device) -> None:
        if step_count not in (_WARM_UP_STEPS, stage.steps):
            return
        getattr(torch, device.type).synchronize()
        now = time.perf_counter()
        if step_count == stage.steps:
            self.stage_seconds.append((now - self._start) / (stage.steps - _WARM_UP_STEPS))
        self._start = now

    def on_step_end(self, trainer: Trainer) -> None:
        self.record_step(trainer.state.step, trainer.stage, trainer.fabric.device)
        if len(self.stage_seconds) == len(trainer.stages):
            raise _TimingFinishedError


class _BatchDataset(Dataset[Batch]):
    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def __len__(self) -> int:
        return self.stage.steps

    def __getitem__(self, index: int) -> Batch:
        size = self.stage.batch_size
        return draw_batch(self.stage.samples, range(index * size, (index + 1) * size))


def _train_plain_stage(
    model: Baseline, stage: Stage, device: torch.device, uses_bf16: bool, timer: StepTimer
) -> None:
    """Eager mode, stock layers, the default layout and Adam, and a `DataLoader` with workers."""
    modules = collect_modules(model, [stage]).to(device).requires_grad_(False).eval()
    for module in modules.modules():
        for custom_class, stock_class in _STOCK_LAYERS.items():
            if isinstance(module, custom_class):
                module.__class__ = stock_class
    trained = [nn.ModuleList(update.trains).requires_grad_().train() for update in stage.updates]
    optimizers = [torch.optim.Adam(group.parameters(), 1e-4) for group in trained]
    loader = DataLoader(
        _BatchDataset(stage),
        batch_size=None,
        num_workers=min(4, get_cpu_count()),
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",  # Samples hold closures, which cannot be pickled.
    )
    for step_count, host_batch in enumerate(loader, 1):
        batch = {key: values.contiguous() for key, values in move_batch(host_batch, device).items()}
        memo: Batch = {}
        for update, optimizer in zip(stage.updates, optimizers, strict=True):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16):
                losses = update.loss(batch, memo)
            torch.stack(list(losses.values())).sum().backward()
            optimizer.step()
        timer.record_step(step_count, stage, device)


def create_stages(
    method: str, data: Path, overrides: dict[str, object], scene_count: int = 0
) -> tuple[Baseline, Sequence[Stage], TrainingImages]:
    """Build a `paper` recipe. With `scene_count`, stages have the length for so many scenes."""
    model_class = find_baseline(method)
    settings = apply_overrides(model_class.defaults, overrides)
    scenes = relightbench.DataRoot(data).scenes()
    native_size = len(scenes.first_picture.read())
    side = min(settings.training_side, native_size)
    images = TrainingImages(scenes, side, native_size, is_cropped=bool(settings.patch_size))
    if scene_count:
        images.scene_indices = range(scene_count)
    model = model_class(settings, min(model_class.tracks))
    return model, model.stages(images), images


def measure_steps(mode: str, method: str, data: Path, device: str) -> dict[str, Any]:
    """Return each stage's seconds for a step, and the peak GPU memory in bytes.

    `mode` is `plain`, `plain-bf16`, or for `train_baseline` `default`, `fp32` or `compiled`.
    """
    protocol = PROTOCOLS[device]
    step_count = _WARM_UP_STEPS + protocol.timed_steps
    overrides = protocol.overrides | {"pretrained": False}
    model, stages, images = create_stages(method, data, overrides)
    timer = StepTimer()
    if mode.startswith("plain"):
        torch.backends.cudnn.benchmark = True
        images.cache_layers()
        for stage in stages:
            stage = replace(stage, steps=step_count)
            _train_plain_stage(model, stage, torch.device(device), mode == "plain-bf16", timer)
    else:
        with tempfile.TemporaryDirectory() as directory, suppress(_TimingFinishedError):
            relightbench.train_baseline(
                method,
                data=data,
                out=directory,
                settings=overrides,
                steps=[step_count] * len(stages),
                device=device,
                precision="fp32" if mode == "fp32" else "auto",
                compiled=mode == "compiled",
                metrics="psnr",
                callbacks=[timer],
            )
    peak_bytes = torch.cuda.max_memory_reserved() if device == "cuda" else None
    return {"seconds": timer.stage_seconds, "peak_bytes": peak_bytes}


def measure_in_process(mode: str, method: str, data: Path, device: str) -> dict[str, Any]:
    timing = time_process(sys.executable, "-m", "speed.training", mode, method, data, device)
    return dict(json.loads(timing.output))


def time_training(directory: Path, device: str, data: Path | None) -> None:
    """Print the mean step time of each mode, and its speed relative to `plain`."""
    protocol = PROTOCOLS[device]
    if device == "cuda":
        modes = ["plain", "plain-bf16", "default", "compiled"]
    else:
        modes = ["plain", "fp32", "default"] if has_bf16(device) else ["plain", "default"]
    if data is None:
        data = relightbench.render(
            directory, scenes=14, validation=2, size=protocol.image_size
        ).path
    rows = []
    for method in protocol.methods:
        seconds = [
            fmean(measure_in_process(mode, method, data, device)["seconds"]) for mode in modes
        ]
        rows.append([method, *(f"{1000 * s:.1f} ms, {seconds[0] / s:.1f}x" for s in seconds)])
    print(format_text_table(["Training step", *modes], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure_steps(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])))
