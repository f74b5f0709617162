"""The samples, augmentation and losses of the soft branch."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from relightbench import RelightbenchError
from relightbench.runner.api import Batch, Losses, Pixels, TrainingImages
from relightbench.runner.samples import Sample
from relightbench_baselines.common.layers import resize_features
from relightbench_baselines.gain_field.soft import FLASH_COUNT, SOFT_SIZE, SoftBranch

_ROOM_LIGHTS = (*(f"dir_{index}" for index in range(FLASH_COUNT)), "window_0", "window_1", "lamp")
_TARGET_REDUCTION = 4  # The gains are smooth, so they are supervised at a low resolution.
_OUTDOOR_PROBABILITY = 0.12
# The mean squared error of the details that the reduced images lack.
_ERROR_FLOOR = 1e-3

Layer = Callable[[int], Pixels]


def _read_room(directory: Path, size: int) -> list[Pixels]:
    images = []
    for name in _ROOM_LIGHTS:
        path = directory / f"{name}_mip2.jpg"
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
        if image is None:
            raise RelightbenchError(f"{path} is damaged; delete it and render the rooms again")
        width = round(size * image.shape[1] / image.shape[0])
        images.append(cv2.resize(image, (width, size), interpolation=cv2.INTER_AREA))
    return [np.asarray(image, np.uint8) for image in images]


class SoftSamples:
    """A `source` with its `flash` class, and small `targets` of its scene under every flash.

    A sample with `is_room` = 0 is an outdoor scene, which trains the gate alone.

    Args:
        data: The training images: Multi-Illumination, or with `rooms` scenes under VIDIT's lights.
        rooms: The directory of `data render --family rooms`, or an empty string.

    Raises:
        RelightbenchError: `data` and `rooms` are not one of those two combinations.
    """

    def __init__(self, data: TrainingImages, rooms: str) -> None:
        data = data.with_size(SOFT_SIZE)
        self._size = data.size
        self._targets: dict[int, Pixels] = {}
        self._outdoor_scenes = data.scene_indices
        self._outdoor_layers: list[Layer] = []
        self._layers: Sequence[Layer]
        self._scenes: Sequence[int]
        if not rooms and list(data.lights) == list(range(FLASH_COUNT)):
            self._layers = [data.under(light) for light in data.lights]
            self._scenes = data.scene_indices
            return
        if not rooms or not data.lighting.aspects:
            raise RelightbenchError(
                "soft=true needs --benchmark multi-illumination, or --track 3 with --set rooms=DIR"
            )
        directories = sorted(Path(rooms).expanduser().glob("train/room*"))
        if not directories:
            raise RelightbenchError(
                f"rooms={rooms} has no training rooms; fill it with `data render --family rooms`"
            )
        self._outdoor_layers = [data.under(light) for light in data.lights]
        self._scenes = range(len(directories))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(partial(_read_room, size=self._size), directories))
            self._layers = [layer.__getitem__ for layer in zip(*images, strict=True)]
            list(pool.map(self._get_targets, self._scenes))

    def __len__(self) -> int:
        return len(self._scenes) * len(self._layers)

    def draw(self, index: int, random: Generator) -> Sample:
        position, light = divmod(index, len(self._layers))
        scene = self._scenes[position]
        source, targets = self._layers[light](scene), self._get_targets(scene)
        left = round(random.triangular(0, 0.5, 1) * (targets.shape[1] - len(targets)))
        source_left = min(_TARGET_REDUCTION * left, source.shape[1] - self._size)
        sample = {
            "source": source[:, source_left : source_left + self._size],
            "targets": targets[:, left : left + len(targets)],
            "flash": min(light, FLASH_COUNT),  # FLASH_COUNT is a window or the lamp.
            "is_room": 1.0,
            "is_hard": 0.0,
        }
        if self._outdoor_layers and random.random() < _OUTDOOR_PROBABILITY:
            sample |= self._draw_outdoor(random)
        return sample

    def _get_targets(self, scene: int) -> Pixels:
        """Return the reduced images of `scene` under all flashes, concatenated as channels."""
        if scene not in self._targets:
            factor = 1 / _TARGET_REDUCTION
            reduced = [
                cv2.resize(layer(scene), None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
                for layer in self._layers[:FLASH_COUNT]
            ]
            self._targets[scene] = np.dstack(reduced)
        return self._targets[scene]

    def _draw_outdoor(self, random: Generator) -> Sample:
        """Return an outdoor scene, either under its hard light or with daylight added."""
        scene = self._outdoor_scenes[int(random.integers(len(self._outdoor_scenes)))]
        first, second = random.integers(len(self._outdoor_layers), size=2)
        source = self._outdoor_layers[first](scene)[: self._size, : self._size]
        is_hard = random.random() < 0.7
        if not is_hard:
            other = self._outdoor_layers[second](scene)[: self._size, : self._size]
            source = np.maximum(source, other)
            sky = (random.uniform(40, 230) * random.uniform([0.5, 0.7, 0.8], 1.1)).astype(np.uint8)
            source = np.where(source.max(axis=2, keepdims=True) < 25, sky, source)
        return {"source": source, "flash": FLASH_COUNT, "is_room": 0.0, "is_hard": float(is_hard)}


def _sample_uniform(like: Tensor, low: float, high: float, channel_count: int = 1) -> Tensor:
    return low + (high - low) * torch.rand(len(like), channel_count, 1, 1, device=like.device)


def _sample_bernoulli(like: Tensor, probability: float) -> Tensor:
    return _sample_uniform(like, 0, 1) < probability


def _blur(image: Tensor, factor: int) -> Tensor:
    return resize_features(functional.avg_pool2d(image, factor), image)


def _brighten_albedo(source: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Scale the reflectance of random regions, so that white is not mistaken for direct light.

    The factors are at least 1, because a clipped pixel cannot be darkened correctly.
    """
    other = source.roll(2, 0).mean(1, keepdim=True)
    regions = (12 * (other - other.mean((2, 3), keepdim=True))).sigmoid()
    factors = 1 + _sample_uniform(source, -0.3, 0.6).clamp(min=0) * regions
    factors = factors * _sample_uniform(source, 0.85, 1.2).clamp(min=1)
    reduced = functional.avg_pool2d(factors, source.shape[-1] // targets.shape[-1])
    return (source * factors).clamp(max=1), (targets * reduced[:, None]).clamp(max=1)


def _augment_appearance(image: Tensor) -> Tensor:
    """Vary the texture and the camera, which hardly changes the gains."""
    # The fine detail of another image acts as a texture, of which real rooms have more.
    other = image.roll(1, 0).transpose(2, 3).mean(1, keepdim=True)
    detail = (other - _blur(other, 6)) * _sample_uniform(image, -1.5, 3).clamp(min=0)
    gray = image.mean(1, keepdim=True)
    saturation = _sample_uniform(image, 0.6, 1.3) * _sample_bernoulli(image, 0.93)
    image = gray.lerp(image, saturation) * _sample_uniform(image, 0.97, 1.03, 3)
    image = image * (1 + detail * (1 - gray.square().square()))
    # Consumer cameras crush dark tones to black, which must not be mistaken for a hard shadow.
    black_level = _sample_uniform(image, 0, 0.3) * _sample_bernoulli(image, 0.12)
    black_level = black_level + _sample_uniform(image, -0.06, 0.03)
    image = ((image - black_level) / (1 - black_level)).clamp(0, 1)
    return image.lerp(_blur(image, 2), _sample_uniform(image, -0.3, 0.5)).clamp(0, 1)


def _mirror_randomly(batch: Batch, mirrored_flashes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the source, the N x FLASH_COUNT x 3 x h x w targets and the one-hot flash class."""
    source = batch["source"].contiguous()
    targets = batch["targets"].unflatten(1, (FLASH_COUNT, 3))
    flashes = (batch["flash"][:, None] == torch.arange(FLASH_COUNT, device=source.device)).float()
    is_mirrored = _sample_bernoulli(source, 0.5)
    return (
        source.flip(3).where(is_mirrored, source),
        targets.index_select(1, mirrored_flashes).flip(4).where(is_mirrored[..., None], targets),
        flashes.index_select(1, mirrored_flashes).where(is_mirrored[..., 0, 0], flashes),
    )


def compute_soft_losses(branch: SoftBranch, batch: Batch, memo: Batch) -> Losses:
    """Return the weighted losses of `branch` on a batch of `SoftSamples`."""
    device_type = batch["source"].device.type
    with torch.autocast(device_type, enabled=False):
        source, targets, flashes = _mirror_randomly(batch, branch.mirrored_flashes)
        source, targets = _brighten_albedo(source, targets)
        inputs = _augment_appearance(source)
    prediction = branch(resize_features(inputs, (SOFT_SIZE, SOFT_SIZE)))
    with torch.autocast(device_type, enabled=False):
        reduced = functional.avg_pool2d(source, source.shape[-1] // targets.shape[-1])
        gains = resize_features(prediction.log_gains.exp().flatten(1, 2), reduced)
        relit = (gains.unflatten(1, (FLASH_COUNT, 3)) * reduced[:, None]).clamp(max=1)
        # The logarithm makes this a mean of PSNRs, in which a needless change costs the most.
        errors = ((relit - targets).square().mean((2, 3, 4)) / _ERROR_FLOOR).log1p().mean(1)
        log_probabilities = prediction.flash_logits.log_softmax(1)
        gate_loss = functional.binary_cross_entropy_with_logits(
            prediction.hard_light_logits, 0.01 + 0.98 * batch["is_hard"].float()
        )
        return {
            "log_mse": (errors * batch["is_room"]).mean(),
            "flash": -0.15 * (flashes * log_probabilities).sum(1).mean(),
            "gate": 0.2 * gate_loss,
        }
