"""Describes how a result was made, so that its row cannot pass for the published method.

`Result.training` may come from an upload, so a value of the wrong type counts as absent.
"""

from typing import Any

from relightbench.data.benchmark import get_task
from relightbench.scoring.results import Result
from relightbench.scoring.signature import Signature

_MAX_CLAMPED_FRACTION = 0.1
_CLAMPING_NOTE = "much of the model's output lay far outside"  # in results of 0.2


def get_training_mapping(result: Result, key: str) -> dict[str, Any]:
    """Return `result.training[key]`, such as the settings, or {} if there is no such mapping."""
    value = result.training.get(key)
    return value if isinstance(value, dict) else {}


def get_overrides(result: Result) -> dict[str, Any]:
    """Return the settings that differ from the preset, and the arguments of the model's builder."""
    return get_training_mapping(result, "changed") | get_training_mapping(result, "arguments")


def list_shortcuts(result: Result) -> list[str]:
    """Describe the options other than settings that weakened or shortened the training."""
    if result.training.get("training_set") == "none":
        return []
    shortcuts = []
    if budget := _get_training_number(result, "budget"):
        shortcuts.append(f"trained for {budget:g} s")
    if result.training.get("stand_in_backbones"):
        shortcuts.append("randomly initialised backbones")
    return shortcuts


def describe_recipe(result: Result) -> str:
    """Return the preset of `result` and every override of it."""
    preset = [str(result.training["preset"])] if result.training.get("preset") else []
    overrides = [f"{key}={value}" for key, value in get_overrides(result).items()]
    return ", ".join([*preset, *overrides, *list_shortcuts(result)])


def list_caveats(result: Result) -> list[str]:
    """Describe the inputs, data and post-processing that any table must show beside the scores."""
    training_fraction = _get_training_number(result, "training_fraction") or 1
    # Rounding down keeps 99.7% from reading as all of the data.
    training_percent = f"{int(100 * training_fraction + 1e-9) or '<1'}% of the training data"
    conditions = {
        "uses depth": get_training_mapping(result, "settings").get("depth"),
        training_percent: training_fraction < 1,
        "ratio upsampling": _uses_ratio_upsampling(result),
        "clamped outputs": _get_training_number(result, "clamped_fraction") > _MAX_CLAMPED_FRACTION
        or any(note.startswith(_CLAMPING_NOTE) for note in result.notes),
        "resized": Signature.parse(result.signature).is_resized,
    }
    return [caveat for caveat, applies in conditions.items() if applies]


def get_network_size(result: Result) -> tuple[int, int] | None:
    """Return the width and height at which the network ran and its FLOPs were counted, if known.

    Results of 0.2 do not store it, but for an image task it follows from their settings.
    """
    if size := result.cost.get("flops_size"):
        return size[0], size[1]
    settings = get_training_mapping(result, "settings")
    if not (result.cost.get("size") and "size" in settings and get_task(result.track).makes_images):
        return None
    width, height = result.cost["size"]
    side = min(width, height) if settings.get("short_side") else max(width, height)
    scale = (min(side, settings.get("inference_size", 0)) or settings["size"]) / side
    return max(1, round(width * scale)), max(1, round(height * scale))


def _uses_ratio_upsampling(result: Result) -> bool:
    if result.training.get("enlargement") != "ratio":
        return False
    if "flops_size" in result.cost or (network_size := get_network_size(result)) is None:
        return True
    # Results of 0.2 store the setting even where nothing was upsampled.
    return network_size != tuple(result.cost["size"])


def _get_training_number(result: Result, key: str) -> float:
    value = result.training.get(key)
    return value if isinstance(value, int | float) and 0 <= value < float("inf") else 0
