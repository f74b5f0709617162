"""Applies a gain field and a change of the light color to images of any size."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from relightbench.benchmarks.vidit import apply_tone_curve, invert_tone_curve
from relightbench_baselines.common.layers import concat_channels, resize_features

_MAX_LOG_GAIN = 2.5
_FILL_DECAY = 12  # The fill is weighted by exp(-_FILL_DECAY x brightness).
_BAND_PIXEL_COUNT = 2**16  # so that the tensors of a band stay in the CPU cache
_GRAIN_SIZE = 256


def compute_coefficients(field: Tensor, image: Tensor) -> Tensor:
    """Convert the N x 12 x h x w output of the decoder for `image` to N x 9 x h x w coefficients.

    Each color channel has a gain, an offset, and a fill for pixels too dark for a gain to change.
    """
    gain, offset, fill = (part[:, :1] + 0.3 * part[:, 1:] for part in field.chunk(3, 1))
    # The best estimate of the color in a shadow is the mean color of the image.
    tint = image.mean((2, 3), keepdim=True) + 0.01
    log_gain = _MAX_LOG_GAIN * (gain / _MAX_LOG_GAIN).tanh()
    tinted_fill = 0.3 * fill * tint / tint.mean(1, keepdim=True)
    return concat_channels(log_gain.exp(), 0.1 * offset, tinted_fill)


def _compute_fill_weight(image: Tensor) -> Tensor:
    red, green, blue = image.chunk(3, 1)
    return (red + green + blue).mul_(-_FILL_DECAY / 3).exp_()


def apply_coefficients(coefficients: Tensor, image: Tensor) -> Tensor:
    """Apply N x 9 x H x W `coefficients` to an N x 3 x H x W `image`, without clamping.

    The fill is weighted pixel by pixel, so the edges of shadows stay sharp.
    """
    gain, offset, fill = coefficients.chunk(3, 1)
    return torch.addcmul(torch.addcmul(offset, gain, image), fill, _compute_fill_weight(image))


def _change_light_color(image: Tensor, color_gains: Tensor) -> Tensor:
    result: Tensor = apply_tone_curve(invert_tone_curve(image) * color_gains[..., None, None])
    return result


@cache
def _get_grain() -> Tensor:
    """Return fixed noise at four scales, with a standard deviation of 1."""
    generator = torch.Generator().manual_seed(0)
    octaves = []
    for level, weight in enumerate((6, 7, 6, 4)):
        noise = torch.randn(1, 1, _GRAIN_SIZE >> level, _GRAIN_SIZE >> level, generator=generator)
        octaves.append(weight * resize_features(noise, (_GRAIN_SIZE, _GRAIN_SIZE), "bicubic"))
    total = torch.stack(octaves).sum(0)
    return total / total.std()


def _measure_contrast(image: Tensor) -> Tensor:
    """Return the high-frequency contrast of the center of each image, as N x 1 x 1 x 1."""
    top, left = (max(0, side // 2 - _GRAIN_SIZE) for side in image.shape[-2:])
    center = image[..., top : top + 2 * _GRAIN_SIZE, left : left + 2 * _GRAIN_SIZE]
    gray = center.mean(1, keepdim=True)
    blurred = functional.avg_pool2d(gray, (9, 1), 1, (4, 0), count_include_pad=False)
    blurred = functional.avg_pool2d(blurred, (1, 9), 1, (0, 4), count_include_pad=False)
    deviation = (gray - blurred).abs().sum((2, 3), keepdim=True)
    return deviation / (gray.sum((2, 3), keepdim=True) + 1e-6)


class _BandedField:
    """Coefficients that are upsampled to the size of an image one band of rows at a time."""

    def __init__(self, coefficients: Tensor, image: Tensor, texture: Tensor | float) -> None:
        height, width = image.shape[-2:]
        field_height = coefficients.shape[-2]
        self._coefficients = resize_features(coefficients, (field_height, width)).contiguous()
        self._rows = torch.arange(height, device=image.device)
        self._field_rows = ((self._rows + 0.5) * field_height / height - 0.5).clamp(
            0, field_height - 1
        )
        self._grain_strength = texture * _measure_contrast(image)
        self._grain = _get_grain().to(image.device).tile(-(-width // _GRAIN_SIZE))[..., :width]

    def apply_to_band(self, band: Tensor, rows: slice) -> Tensor:
        field_rows = self._field_rows[rows]
        above = self._coefficients.index_select(2, field_rows.floor().long())
        below = self._coefficients.index_select(2, field_rows.ceil().long())
        relit = apply_coefficients(above.lerp_(below, field_rows.frac()[:, None]), band).clamp_(
            0, 1
        )
        # A filled shadow has no texture, so it gets grain with the contrast of the image.
        grain = self._grain_strength * self._grain.index_select(2, self._rows[rows] % _GRAIN_SIZE)
        brightening = (relit - band).clamp_(min=0)
        return relit.addcmul(brightening, grain * _compute_fill_weight(band)).clamp_(0, 1)


def apply_field(
    image: Tensor, coefficients: Tensor | None, color_gains: Tensor | None, texture: Tensor | float
) -> Tensor:
    """Relight an image in bands of rows, which bounds memory and is faster for large images.

    Args:
        image: N x 3 x H x W values in [0, 1].
        coefficients: N x 9 x h x w from `compute_coefficients`, or None to keep the direction.
        color_gains: N x 3 factors on linear RGB, or None to keep the light color.
        texture: The strength of the grain in filled shadows: one number, or N x 1 x 1 x 1.

    Returns:
        N x 3 x H x W values in [0, 1].
    """
    height, width = image.shape[-2:]
    result = torch.empty_like(image)
    field = None if coefficients is None else _BandedField(coefficients, image, texture)
    band_height = max(1, _BAND_PIXEL_COUNT // width)
    for top in range(0, height, band_height):
        rows = slice(top, top + band_height)
        band = image[..., rows, :].contiguous()
        if field:
            band = field.apply_to_band(band, rows)
        result[..., rows, :] = (
            band if color_gains is None else _change_light_color(band, color_gains)
        )
    return result
