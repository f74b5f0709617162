"""Stride-1 convolution with ReLU in float32, by Winograd's algorithm (Lavin and Gray, 2016).

A 10 x 10 input tile gives 8 x 8 outputs of a 3 x 3 filter with under a fifth of the
multiplications, or 6 x 6 outputs of a 5 x 5 filter with a ninth. An image's result is bit-identical
in any batch: the tile size depends only on the map size, and `multiply_matrices` treats rows alike.
"""

import math
import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relightbench.metrics.jit import CACHE_LINE_BYTES, allocate_aligned, compile_kernel
from relightbench.metrics.lpips.matmul import (
    BLOCK_HEIGHT,
    FLOAT_BYTES,
    PANEL_WIDTH,
    multiply_matrices,
)

Floats = NDArray[np.float32]

# Rounding errors grow quickly with the tile, and least for points paired with their reciprocals.
_POINTS = np.array([0, 1.25, -1.25, 0.5, -0.5, 2, -2, 0.8, -0.8])  # and infinity
# Each size in use holds its own transformed filters, 100 MB for AlexNet at size 10.
_SMALL_TILE_SIZE = 7
_LARGE_TILE_SIZES = (9, 10)
# Reading the filters costs about as much, per image of a batch, as applying them to two tiles.
_FILTER_COST_IN_TILES = 2
_MAX_REUSED_VALUES = 8_000_000
# A chunk of tiles shares one pass over the filters. Narrow layers, whose filters are small, gain
# more from small chunks that stay in the L2 cache.
_IN_CHANNELS_PER_CHUNK_TILE = 3
_MIN_CHUNK_SIZE = 24


class ScratchBuffers(threading.local):
    """Each thread's reusable arrays. Newly allocated memory costs a page fault per page."""

    def get_array(self, name: str, *shape: int) -> Floats:
        """Return an uninitialised array, valid until this thread next requests `name`."""
        size = math.prod(shape)
        if size > _MAX_REUSED_VALUES:
            return allocate_aligned(shape, np.float32)
        if len(getattr(self, name, ())) < size:
            setattr(self, name, allocate_aligned((size,), np.float32))
        array: Floats = getattr(self, name)[:size].reshape(shape)
        return array


_scratch = ScratchBuffers()


@compile_kernel
def _multiply(
    left: tuple[int, int], right: tuple[int, int], product: tuple[int, int], shape: tuple[int, ...]
) -> None:
    multiply_matrices(left, right, product, shape, (0, 0))


@compile_kernel
def _convolve_tiles(
    canvas: tuple[int, ...],
    output: tuple[int, ...],
    operands: tuple[int, ...],
    buffers: tuple[int, ...],
    sizes: tuple[int, ...],
    start: int,
    stop: int,
) -> None:
    """Compute the tiles from `start` to `stop`, which are numbered in row-major order over a batch.

    Args:
        canvas: The padded input's address, and its image, row and pixel strides in bytes.
        output: The same for the output.
        operands: The addresses of B', the transformed filters, A' and the bias.
        buffers: The address of one tile's intermediate values, and the address and tile stride
            of the transformed inputs and then of their products.
        sizes: The tile size, the output step, the output height and width, and the channel counts.
    """
    source, source_image_stride, source_row_stride, in_bytes = canvas
    target, target_image_stride, target_row_stride, out_bytes = output
    input_transform, filters, output_transform, bias = operands
    partial, tiles, tile_stride, products, product_stride = buffers
    size, step, height, width, in_channels, out_channels = sizes
    tiles_down = (height + step - 1) // step
    tiles_across = (width + step - 1) // step
    transform_stride = size * FLOAT_BYTES

    for tile in range(start, stop):  # B' d B
        y = tile // tiles_across % tiles_down * step
        x = tile % tiles_across * step
        image = source + tile // (tiles_across * tiles_down) * source_image_stride
        multiply_matrices(
            (input_transform, transform_stride),
            (image + y * source_row_stride + x * in_bytes, source_row_stride),
            (partial, size * in_bytes),
            (size, size, size * in_channels),
            (0, 0),
        )
        for row in range(size):
            first = tiles + (tile - start) * tile_stride + row * size * in_bytes
            multiply_matrices(
                (input_transform, transform_stride),
                (partial + row * size * in_bytes, in_bytes),
                (first, in_bytes),
                (size, size, in_channels),
                (0, 0),
            )

    panel_bytes = PANEL_WIDTH * FLOAT_BYTES
    panel_count = out_channels // PANEL_WIDTH
    prefetch_step = panel_bytes // ((stop - start) // BLOCK_HEIGHT + 1) + 1
    for panel in range(size * size * panel_count):  # one product for each position in a tile
        position = panel // panel_count
        column_offset = panel % panel_count * panel_bytes
        multiply_matrices(
            (tiles + position * in_bytes, tile_stride),
            (filters + panel * in_channels * panel_bytes, panel_bytes),
            (products + position * out_bytes + column_offset, product_stride),
            (stop - start, in_channels, PANEL_WIDTH),
            (0, prefetch_step),
        )

    for tile in range(start, stop):  # ReLU(A' m A + bias)
        y = tile // tiles_across % tiles_down * step
        x = tile % tiles_across * step
        image = target + tile // (tiles_across * tiles_down) * target_image_stride
        row_count = step if y + step < height else height - y
        column_count = step if x + step < width else width - x
        for column in range(size):
            first = products + (tile - start) * product_stride + column * out_bytes
            multiply_matrices(
                (output_transform, transform_stride),
                (first, size * out_bytes),
                (partial + column * out_bytes, size * out_bytes),
                (row_count, size, out_channels),
                (0, 0),
            )
        for row in range(row_count):
            multiply_matrices(
                (output_transform, transform_stride),
                (partial + row * size * out_bytes, out_bytes),
                (image + (y + row) * target_row_stride + x * out_bytes, out_bytes),
                (column_count, size, out_channels),
                (bias, 0),
            )


def _build_evaluation_matrix(tile_size: int, term_count: int) -> NDArray[np.float64]:
    """Return the matrix that evaluates a polynomial of `term_count` terms at a tile's points."""
    finite = np.vander(_POINTS[: tile_size - 1], term_count, increasing=True)
    return np.vstack([finite, np.eye(term_count)[-1]])


def _describe_matrix(matrix: Floats) -> tuple[int, int]:
    return matrix.ctypes.data, matrix.strides[0]


@dataclass(frozen=True)
class _Transforms:
    inputs: Floats  # B'
    filters: Floats  # G g G', as positions x panels x in_channels x PANEL_WIDTH
    outputs: Floats  # A'


def _build_transforms(weight: Floats, tile_size: int) -> _Transforms:
    out_channels, in_channels, kernel_size, _ = weight.shape
    inverse = np.linalg.inv(_build_evaluation_matrix(tile_size, tile_size)).T
    # Rescaling each row of B' suits float32; G takes the inverse scale.
    scales = np.array([[min(abs(row[abs(row) > 1e-9]))] for row in inverse])
    one_axis = _build_evaluation_matrix(tile_size, kernel_size) * scales
    both_axes = np.kron(one_axis, one_axis).astype(np.float32)
    panels = weight.reshape(-1, PANEL_WIDTH, in_channels, kernel_size**2)
    taps = np.ascontiguousarray(panels.transpose(3, 0, 2, 1)).reshape(kernel_size**2, -1)
    filters = allocate_aligned((tile_size**2, out_channels * in_channels), np.float32)
    left, right, product = map(_describe_matrix, (both_axes, taps, filters))
    _multiply(left, right, product, (len(filters), *taps.shape))
    outputs = _build_evaluation_matrix(tile_size, tile_size - kernel_size + 1).T
    return _Transforms(
        inputs=(inverse / scales).round(12).astype(np.float32, order="C"),
        filters=filters,
        outputs=outputs.astype(np.float32, order="C"),
    )


class Convolution:
    """A convolution without padding, followed by ReLU, on N x H x W x C float32 maps.

    Args:
        weight: out_channels x in_channels x k x k, with `out_channels` a multiple of 32.
        bias: One value for each output channel.

    Attributes:
        in_channels: The canvas's channel count, at least `PANEL_WIDTH`. Added channels must be 0.
    """

    def __init__(self, weight: Floats, bias: Floats) -> None:
        missing_channels = max(0, PANEL_WIDTH - weight.shape[1])
        if missing_channels:
            weight = np.pad(weight, [(0, 0), (0, missing_channels), (0, 0), (0, 0)])
        self.weight = weight
        self.bias = np.ascontiguousarray(bias, np.float32)
        self.out_channels, self.in_channels, self.kernel_size, _ = weight.shape
        self.transforms: dict[int, _Transforms] = {}
        self._lock = threading.Lock()

    def _select_step(self, height: int, width: int) -> int:
        """Return the outputs along a tile's side. A small map wastes most of a large tile."""
        overlap: int = self.kernel_size - 1

        def estimate_cost(step: int) -> int:
            tile_count = math.ceil(height / step) * math.ceil(width / step)
            return (step + overlap) ** 2 * (tile_count + _FILTER_COST_IN_TILES)

        tile_sizes = [overlap + 1, _SMALL_TILE_SIZE]
        # The rounding errors of large tiles need enough outputs to average out.
        if min(height, width) > max(_LARGE_TILE_SIZES):
            tile_sizes += _LARGE_TILE_SIZES
        return min((size - overlap for size in tile_sizes), key=estimate_cost)

    def get_canvas(self, image_count: int, height: int, width: int) -> Floats:
        """Return an uninitialised input of whole tiles, for an output of `height` x `width`."""
        step = self._select_step(height, width)
        sides = (math.ceil(side / step) * step + self.kernel_size - 1 for side in (height, width))
        return _scratch.get_array("canvas", image_count, *sides, self.in_channels)

    def apply(self, canvas: Floats, output: Floats) -> Floats:
        """Fill and return the contiguous N x H x W x C `output`, from a `get_canvas` array."""
        image_count, height, width, _ = output.shape
        step = self._select_step(height, width)
        size = step + self.kernel_size - 1
        with self._lock:
            if size not in self.transforms:
                self.transforms[size] = _build_transforms(self.weight, size)
        transforms = self.transforms[size]
        operands = (transforms.inputs, transforms.filters, transforms.outputs, self.bias)
        tile_count = image_count * math.ceil(height / step) * math.ceil(width / step)
        max_chunk_size = max(_MIN_CHUNK_SIZE, self.in_channels // _IN_CHANNELS_PER_CHUNK_TILE)
        chunk_count = math.ceil(tile_count / max_chunk_size)
        chunk_size = BLOCK_HEIGHT * math.ceil(tile_count / chunk_count / BLOCK_HEIGHT)
        partial = _scratch.get_array("partial", size**2 * max(self.in_channels, self.out_channels))
        # The padding keeps the rows of a matrix product from sharing one cache set.
        padding = CACHE_LINE_BYTES // FLOAT_BYTES
        tiles = _scratch.get_array("tiles", chunk_size, size**2 * self.in_channels + padding)
        products = _scratch.get_array("products", chunk_size, size**2 * self.out_channels + padding)
        arguments = (
            (canvas.ctypes.data, *canvas.strides[:3]),
            (output.ctypes.data, *output.strides[:3]),
            tuple(operand.ctypes.data for operand in operands),
            (partial.ctypes.data, *_describe_matrix(tiles), *_describe_matrix(products)),
            (size, step, height, width, self.in_channels, self.out_channels),
        )
        for start in range(0, tile_count, chunk_size):
            _convolve_tiles(*arguments, start, min(start + chunk_size, tile_count))
        return output
