"""A method's settings, its presets, and `key=value` overrides."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from relightbench.errors import RelightbenchError

ANY_SIZE = 2**16  # an `inference_size` that leaves every image at its own size
MIN_SIDE = 32  # of any image that a network gets
PRESETS = ("paper", "quick")
QUICK_OVERRIDES = {
    "size": 64,
    "inference_size": 0,
    "batch_size": 8,
    "learning_rate": 2e-3,
    "steps": 800,
    "cosine": True,
    "enlargement": "ratio",
    "patch_size": 0,
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MINIMUMS = {"size": MIN_SIDE, "width": 2, "batch_size": 1, "epochs": 1, "accumulation_steps": 1}


@dataclass(frozen=True)
class Settings:
    """The settings of every method. Subclasses add fields of type bool, int, float or str.

    Raises:
        RelightbenchError: If a value is out of range.
    """

    size: int = 512  # the side of training images; smaller data is never upsampled
    inference_size: int = 0  # images up to this side are not resized; 0 resizes all to `size`
    width: int = 32  # channels of the first layer
    batch_size: int = 6
    learning_rate: float = 1e-4
    epochs: int = 20  # of each stage
    steps: int = 0  # of each stage; overrides `epochs` unless it is 0
    cosine: bool = False  # a warm-up and cosine decay, in place of the method's schedule
    sources: str = "all"  # on track 1: inputs under "all" lights, or only under that of "track1"
    mirror: bool = True  # horizontal flips, with the light's label flipped too
    flips: bool = False  # all flips and quarter turns, which invalidate the light's direction
    pretrained: bool = True  # False initialises backbones randomly
    enlargement: str = "bicubic"  # or "ratio": how an output is upsampled to its input's size
    depth: bool = False  # set where the method and the benchmark both have depth
    short_side: bool = False  # `size` is an image's shorter side; set for non-square images
    ema_decay: float = 0.0  # of a moving average of the weights, which is saved; 0 disables it
    clip_norm: float = 0.0  # the maximum gradient norm of each update; 0 disables clipping
    accumulation_steps: int = 1  # batches for each optimiser step
    patch_size: int = 0  # train on random crops of this side at native resolution; 0 uses `size`
    tile: int = 0  # predict in overlapping square tiles of this side; 0 predicts whole images

    @property
    def training_side(self) -> int:
        """The side of the images in a training batch."""
        return self.patch_size or self.size

    def get_implied_overrides(self, changes: Mapping[str, object]) -> dict[str, Any]:
        """Return the further overrides that `changes` imply, unless they are set explicitly."""
        implied: dict[str, Any] = {}
        if "epochs" in changes:  # A preset's steps would override them.
            implied["steps"] = 0
        if patch_size := changes.get("patch_size"):
            implied |= {"inference_size": ANY_SIZE, "tile": patch_size}
        elif self.patch_size and ("size" in changes or "patch_size" in changes):
            implied |= {"patch_size": 0, "inference_size": 0, "tile": 0}
        return implied

    def __post_init__(self) -> None:
        if self.sources not in ("all", "track1"):
            raise RelightbenchError(f"sources must be all or track1, got {self.sources!r}")
        if self.enlargement not in ("ratio", "bicubic"):
            raise RelightbenchError(
                f"enlargement must be ratio or bicubic, got {self.enlargement!r}"
            )
        if self.ema_decay >= 1:
            raise RelightbenchError(f"ema_decay must be < 1, got {self.ema_decay}")
        for key, side in {"patch_size": self.patch_size, "tile": self.tile}.items():
            if 0 < side < MIN_SIDE:
                raise RelightbenchError(f"{key} must be 0 or >= {MIN_SIDE}, got {side}")
        for key, value in asdict(self).items():
            minimum = _MINIMUMS.get(key, 0)
            if isinstance(value, int | float) and not minimum <= value < math.inf:
                raise RelightbenchError(f"{key} must be finite and >= {minimum}, got {value}")


def apply_overrides(settings: Settings, overrides: Mapping[str, object]) -> Settings:
    """Return `settings` with `overrides`, and those that they imply.

    Args:
        settings: The settings to start from.
        overrides: New values by field name. Text is converted to the field's type.

    Raises:
        RelightbenchError: If a key is unknown, or a value has the wrong type or range.
    """
    current = asdict(settings)
    converted: dict[str, Any] = {}
    for key, value in overrides.items():
        if key not in current:
            raise RelightbenchError(
                f"this method has no setting {key}; its settings are {', '.join(current)}"
            )
        value_type = type(current[key])
        try:
            text = str(value)
            converted[key] = _BOOLEANS[text.lower()] if value_type is bool else value_type(text)
        except (KeyError, ValueError):
            raise RelightbenchError(
                f"{key} takes a value of type {value_type.__name__}, got {value!r}"
            ) from None
    return replace(settings, **(settings.get_implied_overrides(converted) | converted))
