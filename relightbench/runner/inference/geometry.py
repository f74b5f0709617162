"""Fits images of any size to a network: resizing, padding, tiling and upsampling."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from relightbench.runner.api import Baseline, Estimator, Relighter
from relightbench.runner.resizing import resize_images
from relightbench.runner.settings import MIN_SIDE

_TILE_OVERLAP_FRACTION = 0.25


def get_working_size(model: Baseline, size: Sequence[int]) -> tuple[int, int]:
    """Return the height and width to which an image of height and width `size` is resized."""
    settings = model.settings
    height, width = size
    if model.task.estimates_light:
        fits = max(size) <= settings.inference_size
        return (height, width) if fits else (settings.size, settings.size)
    side = min(size) if settings.short_side else max(size)
    scale = (min(side, settings.inference_size) or settings.size) / side
    return max(1, round(height * scale)), max(1, round(width * scale))


def get_padded_size(model: Baseline, size: Sequence[int]) -> tuple[int, int]:
    """Return the smallest height and width, from `size` upwards, that the network accepts."""
    height, width = size
    if model.task.makes_images:
        multiple = model.size_multiple
        height, width = (math.ceil(max(side, MIN_SIDE) / multiple) * multiple for side in size)
    return height, width


def estimate_batch(model: Estimator, images: Tensor) -> Tensor:
    """Estimate the light of N x 3 x H x W images.

    Returns:
        N x 2 doubles on the CPU: the angle in degrees, and the temperature in kelvin.
    """
    estimates = model.estimate(resize_images(images, get_working_size(model, images.shape[-2:])))
    columns = [torch.as_tensor(values).cpu().double().reshape(len(images)) for values in estimates]
    return torch.stack(columns, 1)


def relight_batch(
    model: Relighter, source: Tensor, guide: Tensor | None, depth: Tensor | None = None
) -> Tensor:
    """Relight images at the model's working size, whole or in tiles, and upsample the output.

    Args:
        model: The method.
        source: N x 3 x H x W floats from 0 to 1.
        guide: The same, of any size, for a guided task.
        depth: N x 1 floats from 0 to 1, of any size, if the model uses depth.

    Returns:
        N x 3 x H x W floats, not clamped.
    """
    size = get_working_size(model, source.shape[-2:])
    resized = resize_images(source, size)
    depth = None if depth is None else resize_images(depth, size)
    tile = model.settings.tile
    if tile and max(size) > tile:
        relit = _relight_tiles(model, resized, guide, depth, tile)
    else:
        relit = _relight_padded(model, resized, guide, depth)
    return model.enlarge(relit, source)


def _relight_padded(
    model: Relighter, source: Tensor, guide: Tensor | None, depth: Tensor | None
) -> Tensor:
    height, width = source.shape[-2:]
    padded_height, padded_width = get_padded_size(model, (height, width))
    padding = (0, padded_width - width, 0, padded_height - height)

    def pad(images: Tensor) -> Tensor:
        return functional.pad(images, padding, "replicate") if any(padding) else images

    guide = None if guide is None else pad(resize_images(guide, (height, width)))
    keywords = {} if depth is None else {"depth": pad(depth)}
    return model.relight(pad(source), guide, **keywords)[..., :height, :width]


def _relight_tiles(
    model: Relighter, source: Tensor, guide: Tensor | None, depth: Tensor | None, tile: int
) -> Tensor:
    """Blend overlapping tiles. Each gets the whole guide, or a crop of it if training did."""
    height, width = source.shape[-2:]
    rows = _list_tile_spans(height, tile, source.device)
    columns = _list_tile_spans(width, tile, source.device)
    crops_guide = bool(model.settings.patch_size)
    if guide is not None:
        guide_size = (height, width) if crops_guide else (min(height, tile), min(width, tile))
        guide = resize_images(guide, guide_size)
    output = torch.zeros_like(source)
    for (row, row_weights), (column, column_weights) in itertools.product(rows, columns):
        region = (..., row, column)
        tile_depth = None if depth is None else depth[region].clone()
        tile_guide = guide[region].clone() if guide is not None and crops_guide else guide
        relit = _relight_padded(model, source[region].clone(), tile_guide, tile_depth)
        output[region].addcmul_(relit.float(), row_weights[:, None] * column_weights)
    return output


def _list_tile_spans(length: int, tile: int, device: torch.device) -> list[tuple[slice, Tensor]]:
    """Cover one axis with evenly spaced spans, whose blending weights sum to 1 at every pixel."""
    if length <= tile:
        return [(slice(0, length), torch.ones(length, device=device))]
    overlap = round(tile * _TILE_OVERLAP_FRACTION)
    gap_count = math.ceil((length - tile) / (tile - overlap))
    starts = [round(index * (length - tile) / gap_count) for index in range(gap_count + 1)]
    spans = [slice(start, start + tile) for start in starts]
    # The ramp is squared, so that the pixels nearest to a tile's padded border count least.
    positions = torch.arange(tile, device=device) + 0.5
    ramp = (torch.minimum(positions, tile - positions) / overlap).clamp(max=1).square()
    totals = torch.zeros(length, device=device)
    for span in spans:
        totals[span] += ramp
    return [(span, ramp / totals[span]) for span in spans]
