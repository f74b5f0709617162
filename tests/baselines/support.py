"""Tiny models and batches for tests of the built-in methods."""

import signal

import torch

from relightbench.runner.api import draw_batch, move_batch
from relightbench.runner.registry import find_baseline, list_baselines
from relightbench.runner.settings import apply_overrides
from relightbench.runner.training.trainer import Callback
from tests.support import TINY_SETTINGS

METHODS = [
    (name, track) for name in list_baselines() for track in sorted(find_baseline(name).tracks)
]
VARIANTS = [
    ("retinex-net", 1, {"relighting": True}),
    ("dmshn", 1, {"stacked": True}),
    ("wdrn", 1, {"gray_loss": True}),
    ("latent-intrinsics", 3, {"noise_fraction": 0.5, "dropout": 0.1, "steps": 6}),
    ("uformer", 1, {"blocks": 2}),  # The second block shifts its windows.
]
METHODS_AND_VARIANTS = [(name, track, {}) for name, track in METHODS] + VARIANTS
METHODS_WITHOUT_STAGES = {"constant", "copy", "random", "white-balance"}


class InterruptEachStage(Callback):
    """Sends SIGINT during the second step of each stage, and records every step."""

    def __init__(self):
        self.steps = []

    def on_step_start(self, trainer, batch):
        self.steps.append((trainer.stage.name, trainer.state.step))
        if trainer.state.step == 1:
            signal.raise_signal(signal.SIGINT)


def disable_loss_plots(monkeypatch):
    """Skip `losses.png`, which takes longer than the steps of a tiny run."""
    monkeypatch.setattr("relightbench.runner.training.callbacks.draw_losses", lambda *_: None)


def get_small_backbones(name):
    """Return the overrides that replace each backbone of method `name` by timm's smallest."""
    return {key: "test_resnet" for key in vars(find_baseline(name).defaults) if "backbone" in key}


def create_model(name, track, overrides=None):
    """Return method `name` under its `paper` preset, with `overrides`."""
    model_class = find_baseline(name)
    return model_class(apply_overrides(model_class.defaults, overrides or {}), track)


def create_tiny_model(name, track, overrides=None):
    tiny_overrides = {**find_baseline(name).quick, **TINY_SETTINGS, **get_small_backbones(name)}
    return create_model(name, track, tiny_overrides | (overrides or {}))


def create_batch(stage, batch_size=2, device="cpu"):
    return move_batch(draw_batch(stage.samples, range(batch_size)), torch.device(device))
