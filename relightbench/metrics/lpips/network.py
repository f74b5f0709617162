"""The LPIPS networks, and the definition of the metric over any array library."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Applied to each channel of an image from -1 to 1.
SHIFT = (-0.030, -0.088, -0.188)
SCALE = (0.458, 0.448, 0.450)
EPSILON = 1e-10

BAND_PIXELS = 6_000_000  # Larger images are processed in bands of rows, to bound memory.
_BAND_OVERLAP = 112  # rows: a multiple of the deepest stride, and over half the receptive field
_DEEPEST_STRIDE = 16


@dataclass(frozen=True)
class Layer:
    """An optional stride-2 max-pool, then a convolution and ReLU."""

    index: int  # in torchvision's `features`
    in_channels: int
    out_channels: int
    kernel_size: int = 3
    stride: int = 1
    padding: int = 1
    pool_size: int = 0  # 0 for no max-pool
    is_compared: bool = True


@dataclass(frozen=True)
class Network:
    """A backbone's layers and requirements."""

    layers: tuple[Layer, ...]
    min_side: int
    bytes_per_pixel: int  # that one worker holds while it compares two images


def _generate_vgg_layers() -> Iterator[Layer]:
    index = 0
    in_channels = 3
    for block, (width, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]):
        for position in range(depth):
            pool_size = 2 if block > 0 and position == 0 else 0
            yield Layer(
                index, in_channels, width, pool_size=pool_size, is_compared=position == depth - 1
            )
            index += 2
            in_channels = width
        index += 1


_ALEX_LAYERS = (
    Layer(0, 3, 64, kernel_size=11, stride=4, padding=2),
    Layer(3, 64, 192, kernel_size=5, padding=2, pool_size=3),
    Layer(6, 192, 384, pool_size=3),
    Layer(8, 384, 256),
    Layer(10, 256, 256),
)
LPIPS_NETWORKS = {
    "alex": Network(_ALEX_LAYERS, min_side=31, bytes_per_pixel=160),
    "vgg": Network(tuple(_generate_vgg_layers()), min_side=16, bytes_per_pixel=1600),
}


@dataclass(frozen=True, eq=False)
class LpipsWeights:
    """`features.N.weight` and `features.N.bias` of each layer, and `head.N` of those compared."""

    network: str
    arrays: dict[str, NDArray[np.float32]]
    unofficial_tag: str = ""  # identifies weights that are not the published ones

    @property
    def label(self) -> str:
        """The value of the signature's `lpips` field."""
        suffix = f"-stand-in-{self.unofficial_tag}" if self.unofficial_tag else ""
        return f"{self.network}-0.1{suffix}"


class Lpips[Maps](ABC):
    """LPIPS of N x H x W x 3 images from 0 to 255, with optional N x H x W bool masks.

    With masks, both images are set to mid-grey (0 on a scale from -1 to 1) outside the mask, and
    each layer's distances are upsampled bilinearly and averaged inside it.
    """

    def __init__(self, weights: LpipsWeights) -> None:
        self.layers = LPIPS_NETWORKS[weights.network].layers
        self.compared_layers = [layer for layer in self.layers if layer.is_compared]

    @abstractmethod
    def _apply_masks(self, images: Maps, masks: Maps) -> Maps:
        """Return `images` with mid-grey where `masks` is False."""

    @abstractmethod
    def _apply_layer(self, maps: Maps, layer: Layer, is_retained: bool) -> Maps:
        """Apply `layer`. The first receives the images, which it shifts and scales.

        Unless `is_retained`, the next call may overwrite the result.
        """

    @abstractmethod
    def _compare_features(self, first: Maps, second: Maps, layer: Layer) -> Maps:
        """Return the N x h x w head-weighted squared distances between unit feature vectors."""

    @abstractmethod
    def _concatenate_rows(self, bands: list[Maps]) -> Maps:
        """Join N x h x w maps along h."""

    @abstractmethod
    def _average_distances(self, distances: Maps, masks: Maps | None) -> Any:
        """Return the N means of N x h x w `distances`, upsampled and inside `masks` if given."""

    def _generate_features(
        self, images: Maps, masks: Maps | None, is_retained: bool
    ) -> Iterator[Maps]:
        maps = images if masks is None else self._apply_masks(images, masks)
        for layer in self.layers:
            maps = self._apply_layer(maps, layer, is_retained and layer.is_compared)
            if layer.is_compared:
                yield maps

    def _compute_distance_maps(
        self, predictions: Maps, target_features: list[Maps], masks: Maps | None
    ) -> list[Maps]:
        features = self._generate_features(predictions, masks, is_retained=False)
        layers = zip(features, target_features, self.compared_layers, strict=True)
        return [self._compare_features(first, second, layer) for first, second, layer in layers]

    def extract_target_features(self, targets: Maps, masks: Maps | None = None) -> list[Maps]:
        """Return each compared layer's features, valid until this thread's next such call."""
        return list(self._generate_features(targets, masks, is_retained=True))

    def compute_distance(
        self, predictions: Maps, target_features: list[Maps], masks: Maps | None = None
    ) -> Any:
        """Return N distances, given the result of `extract_target_features` for the same masks."""
        distance_maps = self._compute_distance_maps(predictions, target_features, masks)
        return sum(self._average_distances(distances, masks) for distances in distance_maps)

    def compare_images(self, predictions: Any, targets: Any, masks: Any = None) -> Any:
        """Return N distances. Images over `BAND_PIXELS` are processed in overlapping bands."""
        _, height, width, _ = targets.shape
        if height * width <= BAND_PIXELS:
            features = self.extract_target_features(targets, masks)
            return self.compute_distance(predictions, features, masks)
        max_height = BAND_PIXELS // width // _DEEPEST_STRIDE * _DEEPEST_STRIDE
        band_height = max(_BAND_OVERLAP, max_height - 2 * _BAND_OVERLAP)
        bands: dict[Layer, list[Maps]] = {layer: [] for layer in self.compared_layers}
        for top in range(0, height, band_height):
            start = max(0, top - _BAND_OVERLAP)
            rows = slice(start, top + band_height + _BAND_OVERLAP)
            band_masks = None if masks is None else masks[:, rows]
            features = self.extract_target_features(targets[:, rows], band_masks)
            maps: Any = self._compute_distance_maps(predictions[:, rows], features, band_masks)
            for layer, distances in zip(self.compared_layers, maps, strict=True):
                stride = self._get_total_stride(layer)
                first_row = (top - start) // stride
                bands[layer].append(distances[:, first_row : first_row + band_height // stride])
        distance_maps = map(self._concatenate_rows, bands.values())
        return sum(self._average_distances(distances, masks) for distances in distance_maps)

    def _get_total_stride(self, last_layer: Layer) -> int:
        return math.prod(
            layer.stride * (2 if layer.pool_size else 1)
            for layer in self.layers
            if layer.index <= last_layer.index
        )
