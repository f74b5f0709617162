"""Describes a training run for `Result.training`, which tables read."""

from typing import Any

from relightbench.runner.api import Baseline
from relightbench.runner.pretrained import Pretrained
from relightbench.runner.registry import is_built_in
from relightbench.runner.runs.config import RunConfig

_COPIED_FIELDS = (
    "method",
    "name",
    "changed",
    "training_set",
    "training_fraction",
    "seed",
    "hardware",
    "settings",
    "budget",
    "stage_steps",
    "extended_from",
    "code",
    "init",
)


def describe_training(config: RunConfig, model: Baseline) -> dict[str, Any]:
    """Return `Result.training` for `model`, which the run `config` trained."""
    record = config.to_json()
    return {key: record[key] for key in _COPIED_FIELDS if key in record} | {
        "preset": _get_preset_label(config, model),
        "extra_data": uses_extra_data(config, model),
        "stand_in_backbones": not model.settings.pretrained,
    }


def uses_extra_data(config: RunConfig, model: Baseline) -> bool:
    """Whether `model` has pretrained backbones, or saw data other than the benchmark's."""
    has_backbone = any(isinstance(module, Pretrained) for module in model.modules())
    return bool(config.extra_data) or (model.settings.pretrained and has_backbone)


def _get_preset_label(config: RunConfig, model: Baseline) -> str:
    """Only the unmodified recipe of a published method is labelled `paper`."""
    if config.preset != "paper":
        return str(config.preset)
    if not (is_built_in(config.method) and model.is_published and list(model.parameters())):
        return "default"
    modifications = (
        config.changed,
        config.budget,
        config.init,
        config.watch,
        config.asked_steps,
        config.extended_from,
    )
    return "modified paper" if any(modifications) else "paper"
