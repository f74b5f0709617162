"""Rejects a `--set` that would rename a row and leave its predictions unchanged."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from relightbench.errors import RelightbenchError
from relightbench.runner.api import Baseline, Estimator, Relighter
from relightbench.runner.inference.geometry import get_padded_size
from relightbench.runner.inference.models.adapter import ModelAdapter
from relightbench.runner.settings import ANY_SIZE, Settings

_PROBE_SIDE = 64


def list_sizing_settings(model: Baseline) -> set[str]:
    """Return the settings that the predictor itself reads for `model`."""
    settings = model.settings
    names = {"inference_size", "depth"}
    is_resized = settings.inference_size < ANY_SIZE
    if settings.inference_size == 0 or (is_resized and model.task.estimates_light):
        names.add("size")
    if model.task.makes_images:
        names |= {"tile", "enlargement", "short_side"} if is_resized else {"tile"}
    return names


def reject_ineffective_overrides(model: Baseline, overrides: Mapping[str, object]) -> None:
    """Raise `RelightbenchError` if neither building `model` nor predicting reads an override."""
    read_names = list_sizing_settings(model)
    is_adapter = isinstance(model, ModelAdapter)
    if overrides.keys() - read_names and not is_adapter:
        read_names |= _record_read_settings(model)
    for key, value in overrides.items():
        typed_value = getattr(model.settings, key)
        if read_names.isdisjoint({key, *model.settings.get_implied_overrides({key: typed_value})}):
            raise RelightbenchError(
                f"the setting {key}={value} has no effect on this model's predictions; "
                + _get_advice(key, is_adapter)
            )


def _get_advice(key: str, is_adapter: bool) -> str:
    if key in ("size", "enlargement", "short_side"):
        return "it needs --size"
    return (
        f"to pass it to your build function, give --arg {key}=VALUE" if is_adapter else "remove it"
    )


def _record_read_settings(model: Baseline) -> set[str]:
    """Build another instance of the method, predict a small image, and return what it read."""
    names: set[str] = set()

    def get_attribute(settings: Settings, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(settings, name)

    settings_class = type(model.settings)
    members = {"__getattribute__": get_attribute}
    recording_class = type(settings_class.__name__, (settings_class,), members)
    settings = recording_class(**vars(model.settings))
    names.clear()  # Validation reads every field.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        probe = type(model)(settings, model.track).eval()
        side = max(_PROBE_SIDE, model.size_multiple)
        image = torch.rand(1, 3, *get_padded_size(model, (side, side)))
        with suppress(Exception):
            _predict_probe(probe, image, model.settings.depth)
            return names
    return set(vars(model.settings))  # The method needs other inputs, so nothing is known.


def _predict_probe(probe: Baseline, image: torch.Tensor, has_depth: bool) -> None:
    if probe.task.estimates_light:
        assert isinstance(probe, Estimator)
        probe.estimate(image)
        return
    assert isinstance(probe, Relighter)
    keywords = {"depth": image[:, :1]} if has_depth else {}
    relit = probe.relight(image, image if probe.task.has_guide else None, **keywords)
    if type(probe).enlarge is not Relighter.enlarge:
        probe.enlarge(relit, image.repeat(1, 1, 2, 2))
