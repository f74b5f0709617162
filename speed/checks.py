"""What must hold for training and prediction on a device before its timings mean anything."""

import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import relightbench
from relightbench.io import storage
from relightbench.io.text_tables import format_text_table
from relightbench.runner.api import Batch
from relightbench.runner.registry import find_baseline, list_baselines
from relightbench.runner.training.trainer import Callback, Trainer
from speed.training import PROTOCOLS, create_stages, measure_in_process

_VIDIT_SCENE_COUNT = 300


class _Interrupt(Callback):
    def on_step_start(self, trainer: Trainer, batch: Batch) -> None:
        if trainer.state.stage == 0 and trainer.state.step == 5:
            signal.raise_signal(signal.SIGINT)


def resumes_exactly(method: str, directory: Path, **options: Any) -> bool:
    """Return whether an interrupted `quick` run ends with the weights of an uninterrupted one."""
    stage_length = {"steps": 100 if method == "cfrn" else 20}  # cfrn's first stage takes a fifth.
    options |= {"preset": "quick", "settings": stage_length | {"pretrained": False}}
    with suppress(KeyboardInterrupt):
        relightbench.train_baseline(
            method, out=directory / "a", callbacks=[_Interrupt()], **options
        )
    was_interrupted = (directory / "a/checkpoint.pt").exists()
    weights = set()
    for name in "ab":
        relightbench.train_baseline(method, out=directory / name, **options)
        weights.add((directory / name / "weights.safetensors").read_bytes())
    storage.remove_path(directory)
    return was_interrupted and len(weights) == 1


def repeats_with_a_seed(directory: Path, **options: Any) -> bool:
    """Return whether a stochastic model's predictions depend on the seed alone."""

    def add_noise(source: torch.Tensor) -> torch.Tensor:
        return source + 0.1 * torch.randn_like(source)

    hashes = [
        relightbench.run(
            add_noise, track=1, seed=seed, out=directory / name, **options
        ).predictions_hash
        for name, seed in [("a", 0), ("b", 0), ("c", 1)]
    ]
    return bool(hashes[0] == hashes[1] != hashes[2])


def list_trained_methods(data: Path) -> Iterator[str]:
    for method in list_baselines():
        if find_baseline(method).is_trainable and create_stages(method, data, {"width": 8})[1]:
            yield method


def describe_paper_recipe(method: str, data: Path) -> list[str]:
    """Return a table row with a `paper` preset's step time, duration and memory on CUDA."""
    default, plain = (
        measure_in_process(mode, method, data, "cuda") for mode in ("default", "plain-bf16")
    )
    _, stages, _ = create_stages(method, data, {}, _VIDIT_SCENE_COUNT)
    total_seconds = sum(
        stage.steps * seconds for stage, seconds in zip(stages, default["seconds"], strict=True)
    )
    return [
        method,
        ", ".join(f"{1000 * seconds:.0f}" for seconds in default["seconds"][:3]),
        f"{sum(plain['seconds']) / sum(default['seconds']):.1f}x",
        f"{total_seconds / 3600:.1f}",
        f"{default['peak_bytes'] / 1e9:.1f}",
    ]


def check_device(directory: Path, device: str) -> None:
    """Print each check's outcome, and exit with an error if one fails."""
    data = relightbench.render(directory / "small", scenes=14, validation=2, size=128).path
    options = {"data": data, "device": device, "metrics": "psnr"}
    methods = list(list_trained_methods(data))
    outcomes = {"run repeats with a seed": repeats_with_a_seed(directory / "run", **options)}
    for method in methods:
        outcomes[f"{method} resumes exactly"] = resumes_exactly(
            method, directory / method, **options
        )
    rows = [[check, "ok" if passed else "failed"] for check, passed in outcomes.items()]
    print(format_text_table([f"Check on {device}", "Outcome"], rows), end="\n\n", flush=True)
    if device == "cuda":
        size = PROTOCOLS[device].image_size
        data = relightbench.render(directory / "large", scenes=14, validation=2, size=size).path
        headings = ["Paper preset", "Step (ms)", "Against plain bf16", "Hours on VIDIT", "GB"]
        rows = [describe_paper_recipe(method, data) for method in methods]
        print(format_text_table(headings, rows), end="\n\n", flush=True)
    if not all(outcomes.values()):
        raise SystemExit("A check failed.")
