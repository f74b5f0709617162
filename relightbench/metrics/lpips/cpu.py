"""LPIPS on N x H x W x C NumPy arrays, without torch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.io.images import IntensityArray
from relightbench.metrics.jit import compile_kernel, flatten_rows
from relightbench.metrics.lpips.network import (
    EPSILON,
    LPIPS_NETWORKS,
    SCALE,
    SHIFT,
    Layer,
    Lpips,
    LpipsWeights,
)
from relightbench.metrics.lpips.winograd import Convolution, Floats, ScratchBuffers
from relightbench.metrics.pixelwise import convert_mask
from relightbench.metrics.signed import SIGNED_ZERO

# The network's input is (value - centre) * gain, with a centre and a gain for each channel.
_CENTRES = SIGNED_ZERO * (1 + np.array(SHIFT))
_GAINS = 1 / (SIGNED_ZERO * np.array(SCALE))


@compile_kernel
def _fold_image(
    image: IntensityArray, scaling: Floats, stride: int, padding: int, line: Floats, canvas: Floats
) -> None:
    """Scale an H x 3W `image` into `canvas`, moving each stride x stride cell into the channels.

    `line` is one padded row of zeros, and `scaling` holds the centres and gains of one row.
    """
    cell_size = 3 * stride
    for y in range(len(canvas) * stride):
        is_inside = 0 <= y - padding < len(image)
        for x in range(scaling.shape[1]):
            value = np.float32(image[y - padding, x]) if is_inside else scaling[0, x]
            line[np.uint64(3 * padding + x)] = (value - scaling[0, x]) * scaling[1, x]
        for x in range(canvas.shape[1]):
            for offset in range(cell_size):
                channel = np.uint64(y % stride * cell_size + offset)
                canvas[y // stride, x, channel] = line[np.uint64(x * cell_size + offset)]


@compile_kernel
def _max_pool(maps: Floats, size: int, padding: int, line: Floats, canvas: Floats) -> None:
    """Max-pool H x WC `maps` into `canvas`, with a stride of 2 and a `size` of 2 or 3."""
    channels = canvas.shape[2]
    for y in range((len(maps) - size) // 2 + 1):
        for x in range(len(line)):
            value = maps[2 * y, x] if maps[2 * y, x] > maps[2 * y + 1, x] else maps[2 * y + 1, x]
            last = maps[2 * y + size - 1, x]
            line[x] = value if value > last else last
        for x in range((len(line) // channels - size) // 2 + 1):
            for channel in range(channels):
                first = line[np.uint64(2 * x * channels + channel)]
                second = line[np.uint64((2 * x + 1) * channels + channel)]
                last = line[np.uint64((2 * x + size - 1) * channels + channel)]
                value = first if first > second else second
                canvas[y + padding, x + padding, channel] = value if value > last else last


@compile_kernel
def _compute_distances(
    first: Floats, second: Floats, head: Floats, distances: NDArray[np.float64]
) -> None:
    """Compare each row of two positions x C arrays."""
    for position in range(len(first)):
        first_norm = second_norm = distance = np.float32(0)
        for channel in range(len(head)):
            first_norm += first[position, channel] * first[position, channel]
            second_norm += second[position, channel] * second[position, channel]
        first_norm = np.float32(math.sqrt(first_norm) + EPSILON)
        second_norm = np.float32(math.sqrt(second_norm) + EPSILON)
        for channel in range(len(head)):
            # Products with reciprocals would be fused, and equal vectors would not give 0.
            gap = first[position, channel] / first_norm - second[position, channel] / second_norm
            distance += head[channel] * gap * gap
        distances[position] = distance


def _fill_canvas_from_images(images: IntensityArray, layer: Layer, canvas: Floats) -> None:
    if canvas.shape[3] > 3 * layer.stride**2:  # The convolution added channels.
        canvas.fill(0)
    line = np.zeros(3 * layer.stride * canvas.shape[2], np.float32)
    width = min(images.shape[2], len(line) // 3 - layer.padding)
    scaling = np.tile(np.array([_CENTRES, _GAINS], np.float32), width)
    for image, image_canvas in zip(images, canvas, strict=True):
        _fold_image(flatten_rows(image), scaling, layer.stride, layer.padding, line, image_canvas)


def _fill_canvas_from_maps(
    maps: Floats, layer: Layer, height: int, width: int, canvas: Floats
) -> None:
    """Write the pooled `maps`, which are `height` x `width`, inside a border of zeros."""
    start = layer.padding
    bottom = start + height
    right = start + width
    canvas[:, :start] = canvas[:, bottom:] = canvas[:, :, :start] = canvas[:, :, right:] = 0
    if not layer.pool_size:
        canvas[:, start:bottom, start:right] = maps
        return
    line = np.empty(maps[0, 0].size, np.float32)
    for image_maps, image_canvas in zip(maps, canvas, strict=True):
        _max_pool(
            image_maps.reshape(len(image_maps), -1), layer.pool_size, start, line, image_canvas
        )


def _fold_filters(weight: Floats, stride: int) -> Floats:
    """Return the stride-1 filters that act on folded cells as `weight` does on pixels."""
    if stride == 1:
        return weight
    out_channels, in_channels, size, _ = weight.shape
    cell_count = math.ceil(size / stride)
    padding = (0, -size % stride)
    padded = np.pad(weight, [(0, 0), (0, 0), padding, padding])
    cells = padded.reshape(out_channels, in_channels, cell_count, stride, cell_count, stride)
    return cells.transpose(0, 3, 5, 1, 2, 4).reshape(out_channels, -1, cell_count, cell_count)


@lru_cache(maxsize=2)
def _get_convolutions(weights: LpipsWeights) -> dict[Layer, Convolution]:
    """Return each layer's convolution. Instances share them, since filters are large."""
    return {
        layer: Convolution(
            _fold_filters(weights.arrays[f"features.{layer.index}.weight"], layer.stride),
            weights.arrays[f"features.{layer.index}.bias"],
        )
        for layer in LPIPS_NETWORKS[weights.network].layers
    }


class CpuLpips(Lpips[NDArray[Any]]):
    """LPIPS by compiled kernels. An image's distance is bit-identical in any batch."""

    def __init__(self, weights: LpipsWeights) -> None:
        super().__init__(weights)
        self._arrays = weights.arrays
        self._convolutions = _get_convolutions(weights)
        # Not shared: a custom metric may call `lpips` while a target's features are in use.
        self._buffers = ScratchBuffers()

    def _apply_masks(self, images: NDArray[Any], masks: NDArray[Any]) -> NDArray[Any]:
        masked = images.astype(np.float32)
        masked[~masks] = SIGNED_ZERO
        return masked

    def _apply_layer(self, maps: NDArray[Any], layer: Layer, is_retained: bool) -> Floats:
        in_height, in_width = (
            (side - layer.pool_size) // 2 + 1 if layer.pool_size else side
            for side in maps.shape[1:3]
        )
        height, width = (
            (side + 2 * layer.padding - layer.kernel_size) // layer.stride + 1
            for side in (in_height, in_width)
        )
        convolution = self._convolutions[layer]
        canvas = convolution.get_canvas(len(maps), height, width)
        if layer.index == 0:
            _fill_canvas_from_images(maps, layer, canvas)
        else:
            _fill_canvas_from_maps(maps, layer, in_height, in_width, canvas)
        buffer_name = f"retained_{layer.index}" if is_retained else "temporary"
        output = self._buffers.get_array(buffer_name, len(maps), height, width, layer.out_channels)
        return convolution.apply(canvas, output)

    def _compare_features(
        self, first: NDArray[Any], second: NDArray[Any], layer: Layer
    ) -> NDArray[Any]:
        head = self._arrays[f"head.{layer.index}"]
        distances = np.empty(first.shape[:3])
        rows = (-1, len(head))
        for first_maps, second_maps, plane in zip(first, second, distances, strict=True):
            _compute_distances(
                first_maps.reshape(rows), second_maps.reshape(rows), head, plane.ravel()
            )
        return distances

    def select_features(self, features: list[NDArray[Any]], indices: Sequence[int]) -> list[Any]:
        """Return the target features of the images at `indices`, without copying them."""
        return [[maps[index] for index in indices] for maps in features]

    def _concatenate_rows(self, bands: list[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate(bands, axis=1)

    def _average_distances(self, distances: NDArray[Any], masks: NDArray[Any] | None) -> Any:
        if masks is None:
            return distances.reshape(len(distances), -1).mean(axis=1)
        upsampled = (
            cv2.resize(plane.astype(np.float32), masks.shape[:0:-1]) for plane in distances
        )
        pairs = zip(upsampled, masks, strict=True)
        return np.array([cv2.mean(plane, convert_mask(mask))[0] for plane, mask in pairs])
