"""The metrics on tensors: differentiable, on any device, and with no host synchronisation.

Images are N x 3 x H x W floats from 0 to 255, and a mask is N x 1 x H x W bool. Each metric returns
N values in the precision of its arguments; scores need float64.
"""

import torch
from torch import Tensor

from relightbench.metrics.delta_e import LAB_THRESHOLD, RGB_TO_XYZ, compute_ciede2000, decode_srgb
from relightbench.metrics.signed import SIGNED_ZERO
from relightbench.metrics.ssim import SSIM_WINDOWS, compute_local_ssim


def convert_pixels_to_float(pixels: Tensor) -> Tensor:
    """Convert uint8 [N x] H x W x C to float32 [N x] C x H x W from 0 to 1.

    The result is on the same device, and in channels-last memory order.
    """
    return pixels.movedim(-1, -3).float().div_(255)


def average_spatially(maps: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the N x C means of N x C x H x W `maps`, over the pixels where `mask` is True."""
    if mask is None:
        return maps.mean((2, 3))
    return torch.where(mask, maps, 0).sum((2, 3)) / mask.sum((2, 3))


def compute_tensor_mse(prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean squared error."""
    return average_spatially((prediction - target).square(), mask).mean(1)


def compute_tensor_psnr(prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the peak signal-to-noise ratio in decibels."""
    return 10 * torch.log10(255**2 / compute_tensor_mse(prediction, target, mask))


def compute_tensor_rmse(prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the root mean squared error on a scale from 0 to 1."""
    return compute_tensor_mse(prediction, target, mask).sqrt() / 255


def compute_tensor_gain_psnr(
    prediction: Tensor, target: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return the PSNR after scaling each channel by its least-squares gain, and clipping."""
    energy = average_spatially(prediction.square(), mask)
    gain = average_spatially(prediction * target, mask) / torch.where(energy > 0, energy, 1)
    return compute_tensor_psnr((prediction * gain[..., None, None]).clamp(0, 255), target, mask)


def filter_separable(maps: Tensor, taps: tuple[float, ...]) -> Tensor:
    """Filter the last two axes of `maps` with `taps`, keeping whole windows only."""
    # Shifted sums, unlike convolutions, are unaffected by autocast and fast on a CPU in float64.
    for axis in (-2, -1):
        length = maps.shape[axis] - len(taps) + 1
        total = maps.narrow(axis, 0, length) * taps[0]
        for offset, tap in enumerate(taps[1:], 1):
            total.add_(maps.narrow(axis, offset, length), alpha=tap)
        maps = total
    return maps


def _pad_symmetric(images: Tensor, width: int) -> Tensor:
    """Mirror `width` rows and columns, repeating the edge, as SciPy's `reflect` mode does."""
    for axis in (2, 3):
        before = images.narrow(axis, 0, width).flip(axis)
        after = images.narrow(axis, images.shape[axis] - width, width).flip(axis)
        images = torch.cat([before, images, after], axis)
    return images


def _filter_moments(prediction: Tensor, target: Tensor, variant: str) -> list[Tensor]:
    """Return the local means of x + y, x - y and their squares."""
    total = prediction + target
    difference = prediction - target
    moments = torch.stack([total, difference, total**2, difference**2])
    return list(filter_separable(moments, SSIM_WINDOWS[variant].taps))


def compute_tensor_ssim(
    prediction: Tensor, target: Tensor, mask: Tensor | None = None, variant: str = "gaussian"
) -> Tensor:
    """Return the mean SSIM, with a mask as `relightbench.metrics.ssim.compute_ssim` defines."""
    window = SSIM_WINDOWS[variant]
    if mask is not None:
        prediction, target = (
            _pad_symmetric(torch.where(mask, images, 0), len(window.taps) // 2)
            for images in (prediction, target)
        )
    first, second, third, fourth = _filter_moments(prediction, target, variant)
    local: Tensor = compute_local_ssim(
        first, second, third, fourth, window.variance_correction, 0, 0
    )
    return local.mean((1, 2, 3)) if mask is None else average_spatially(local, mask).mean(1)


def compute_tensor_signed_scores(
    prediction: Tensor, target: Tensor, mask: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the four scores of `relightbench.metrics.signed.compute_signed_scores`."""
    mean_errors = average_spatially(prediction - target, mask)[..., None, None]
    signed_target = target - SIGNED_ZERO
    signed_prediction = prediction - SIGNED_ZERO
    scores = {}
    for prefix, images in (
        ("signed", signed_prediction),
        ("corrected", signed_prediction - mean_errors),
    ):
        scores[f"{prefix}_rmse"] = 2 * compute_tensor_rmse(images, signed_target, mask)
        scores[f"{prefix}_ssim"] = compute_tensor_ssim(images, signed_target, mask, "uniform")
    return scores


def _compress_xyz(images: Tensor) -> list[Tensor]:
    """Return CIELAB's f(X/Xn), f(Y/Yn) and f(Z/Zn), each N x 1 x H x W."""
    red, green, blue = decode_srgb(images, torch).split(1, dim=1)
    coordinates = (r * red + g * green + b * blue for r, g, b in RGB_TO_XYZ.tolist())
    return [
        torch.where(
            value > LAB_THRESHOLD,
            value.clamp(min=LAB_THRESHOLD) ** (1 / 3),
            7.787 * value + 16 / 116,
        )
        for value in coordinates
    ]


class _DifferentiableMath:
    """The functions that CIEDE2000 uses, with gradients of 0, not NaN, at grey or equality."""

    sin = staticmethod(torch.sin)
    cos = staticmethod(torch.cos)
    exp = staticmethod(torch.exp)

    @staticmethod
    def sqrt(values: Tensor) -> Tensor:
        is_zero = values == 0
        return values.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)

    @staticmethod
    def atan2(y: Tensor, x: Tensor) -> Tensor:
        return torch.atan2(y, x.masked_fill((x == 0) & (y == 0), 1))


def compute_tensor_delta_e(
    prediction: Tensor, target: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return the mean CIEDE2000 colour difference."""
    library = _DifferentiableMath if prediction.requires_grad or target.requires_grad else torch
    differences = compute_ciede2000(_compress_xyz(prediction), _compress_xyz(target), library)
    return average_spatially(differences, mask)[:, 0]
