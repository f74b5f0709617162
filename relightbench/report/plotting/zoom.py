"""The square of an image that a figure's insets enlarge."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.errors import RelightbenchError
from relightbench.io import images

_BOXES_PER_SIDE = 5
_MIN_VISIBLE_LEVEL = 48
_MAX_VISIBLE_LEVEL = 250
_MIN_RELATIVE_VISIBILITY = 0.85
_FULL_CONTRAST = 12  # The standard deviation, in grey levels, at which a box counts as detailed.


class Box(NamedTuple):
    """A square, in pixels."""

    left: int
    top: int
    side: int


def parse_box(zoom: str | Sequence[int]) -> Box:
    """Return the box that "LEFT,TOP,SIDE" or three integers give."""
    try:
        left, top, side = map(int, zoom.split(",") if isinstance(zoom, str) else zoom)
    except ValueError:
        raise RelightbenchError(f"zoom must be LEFT,TOP,SIDE in pixels, got {zoom!r}") from None
    return Box(left, top, side)


def require_box_inside(box: Box, size: images.Size) -> None:
    """Raise `RelightbenchError` unless `box` is not empty and lies within an image of `size`."""
    left, top, side = box
    width, height = size
    if min(left, top, side - 1) < 0 or left + side > width or top + side > height:
        raise RelightbenchError(
            f"zoom={left},{top},{side} does not fit an image of {width} x {height}"
        )


def find_zoom_box(
    predictions: Sequence[images.Pixels], truth: images.Pixels, full_size: images.Size
) -> Box:
    """Return the box in which the predictions differ most, among those with visible content.

    A box qualifies if it has nearly as many pixels that are neither dark nor clipped in `truth` as
    the best box has. A flat box counts for less than a detailed one.

    Args:
        predictions: H x W x 3 uint8 images. A single one is compared with `truth`.
        truth: The H x W x 3 uint8 ground truth.
        full_size: The size from which these images were reduced. The box is in its pixels.
    """
    width, height = full_size
    compared = [*predictions, truth] if len(predictions) == 1 else predictions
    pixel_ranges = np.ptp(compared, axis=0).sum(axis=2)
    grey = cv2.cvtColor(truth, cv2.COLOR_RGB2GRAY).astype(np.float32)
    search_side = max(1, min(grey.shape) // _BOXES_PER_SIDE)

    def compute_box_means(values: NDArray[np.generic]) -> NDArray[np.float32]:
        """Return the mean of each box, indexed by its top-left pixel."""
        means = cv2.blur(values.astype(np.float32), (search_side, search_side), anchor=(0, 0))
        row_count, column_count = np.subtract(grey.shape, search_side - 1)
        return np.asarray(means[:row_count, :column_count], np.float32)

    # In an image that is dark throughout, the brightest part is the visible one.
    min_level = min(_MIN_VISIBLE_LEVEL, float(np.quantile(grey, 0.95)) / 2)
    is_pixel_visible = (grey > min_level) & (grey <= _MAX_VISIBLE_LEVEL)
    visibility = compute_box_means(is_pixel_visible)
    variance = compute_box_means(grey**2) - compute_box_means(grey) ** 2
    contrast = np.sqrt(variance.clip(1, _FULL_CONTRAST**2))
    difference = compute_box_means(np.where(is_pixel_visible, pixel_ranges, 0))
    is_box_visible = visibility >= _MIN_RELATIVE_VISIBILITY * visibility.max()
    scores = np.where(is_box_visible, difference * contrast, -1)
    top, left = divmod(int(scores.argmax()), scores.shape[1])

    scale = max(height, width) / max(grey.shape)
    side = max(1, min(height, width) // _BOXES_PER_SIDE)
    return Box(min(round(left * scale), width - side), min(round(top * scale), height - side), side)
