"""Conversions of N x 3 x H x W images between value ranges and colour spaces."""

import numpy as np
import torch
from torch import Tensor

# Linear sRGB to XYZ, divided by the D65 white point.
_RGB_TO_XYZ = np.array([
    [0.412453, 0.357580, 0.180423],
    [0.212671, 0.715160, 0.072169],
    [0.019334, 0.119193, 0.950227],
]) / np.array([[0.95047], [1.0], [1.08883]])  # fmt: skip
_RGB_TO_XYZ_ROWS = _RGB_TO_XYZ.tolist()
_XYZ_TO_RGB_ROWS = np.linalg.inv(_RGB_TO_XYZ).tolist()
_DELTA = 6 / 29  # CIELAB's cube root is linear below this output


def to_signed(image: Tensor) -> Tensor:
    """Map [0, 1] to [-1, 1]."""
    return 2 * image - 1


def to_unsigned(image: Tensor) -> Tensor:
    """Map [-1, 1] to [0, 1], in float32."""
    return (image.float() + 1) / 2


def convert_rgb_to_grey(image: Tensor) -> Tensor:
    """Return the N x 1 x H x W luma of ITU-R BT.601, in float32."""
    red, green, blue = image.float().split(1, dim=1)
    luma: Tensor = 0.299 * red + 0.587 * green + 0.114 * blue
    return luma


def _apply_colour_matrix(rows: list[list[float]], image: Tensor) -> Tensor:
    # Scalars need no upload to the device, and autocast would round a matrix product to bf16.
    first, second, third = image.unbind(1)
    return torch.stack([first * row[0] + second * row[1] + third * row[2] for row in rows], 1)


def convert_rgb_to_lab(image: Tensor) -> Tensor:
    """Convert sRGB from 0 to 1 to CIELAB (D65), with L divided by 100, and a and b by 128."""
    # The clamps keep the branch that `where` does not select from giving infinite gradients.
    linear = torch.where(
        image > 0.04045, ((image.clamp(min=0) + 0.055) / 1.055) ** 2.4, image / 12.92
    )
    xyz = _apply_colour_matrix(_RGB_TO_XYZ_ROWS, linear)
    roots = xyz.clamp(min=_DELTA**3) ** (1 / 3)
    x, y, z = torch.where(xyz > _DELTA**3, roots, xyz / (3 * _DELTA**2) + 4 / 29).unbind(1)
    lab = torch.stack([1.16 * y - 0.16, (x - y) * 500 / 128, (y - z) * 200 / 128], -1)
    return lab.permute(0, 3, 1, 2)


def convert_lab_to_rgb(image: Tensor) -> Tensor:
    """Invert `convert_rgb_to_lab`, without clamping the result."""
    lightness, a, b = image.float().unbind(1)
    y = (lightness + 0.16) / 1.16
    roots = torch.stack([y + a * 128 / 500, y, y - b * 128 / 200], 1)
    xyz = torch.where(roots > _DELTA, roots**3, 3 * _DELTA**2 * (roots - 4 / 29))
    linear = _apply_colour_matrix(_XYZ_TO_RGB_ROWS, xyz)
    encoded = 1.055 * linear.clamp(min=0.0031308) ** (1 / 2.4) - 0.055
    return torch.where(linear > 0.0031308, encoded, 12.92 * linear)
