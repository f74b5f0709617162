"""Resizes batches of images to a network's working size, and its outputs back."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_OPENCV_MODES = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_RATIO_OFFSET = 0.05  # added to numerator and denominator, so that black has a finite ratio


def interpolate_images(images: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """Interpolate as `torch.nn.functional.interpolate` does.

    Without gradients on a CPU it calls OpenCV, which is over five times as fast.

    Args:
        images: N x C x H x W floats.
        size: The new height and width.
        mode: `bilinear` or `bicubic`.
    """
    # An exported or traced model cannot hold a call to OpenCV.
    if (
        torch.is_grad_enabled()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or torch.compiler.is_compiling()
        or not images.is_cpu
        or images.dtype != torch.float32
        or images.shape[1] != 3
    ):
        return functional.interpolate(images, size, mode=mode)
    height, width = size
    # Unlike torch, NumPy requests huge pages, so a large output causes few page faults.
    outputs = torch.from_numpy(np.empty((len(images), height, width, 3), np.float32))
    for image, output in zip(images.detach().permute(0, 2, 3, 1), outputs, strict=True):
        cv2.resize(
            image.numpy(), (width, height), output.numpy(), interpolation=_OPENCV_MODES[mode]
        )
    return outputs.permute(0, 3, 1, 2)


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Downsample by averaging over areas, or upsample bilinearly.

    Args:
        images: N x C x H x W floats.
        size: The new height and width.

    Returns:
        The resized images, or `images` itself if it already has that size.
    """
    if tuple(images.shape[-2:]) == tuple(size):
        return images
    if size[1] >= images.shape[-1]:
        return interpolate_images(images, size, "bilinear")
    # The MPS backend averages only between sizes that divide.
    inputs = images.cpu() if images.is_mps else images
    return functional.interpolate(inputs, size, mode="area").to(images.device)


def upsample_by_ratio(relit: Tensor, source: Tensor) -> Tensor:
    """Upsample the ratio of a small output to its input, and apply it to the full-size input.

    The ratio is smoother than the image, so the detail of `source` is preserved.

    Args:
        relit: N x 3 x h x w floats from 0 to 1.
        source: N x 3 x H x W floats from 0 to 1.

    Returns:
        N x 3 x H x W floats, not clamped.
    """
    small_source = resize_images(source, relit.shape[-2:])
    log_ratio = ((relit.clamp(0, 1) + _RATIO_OFFSET) / (small_source + _RATIO_OFFSET)).log()
    ratio = resize_images(log_ratio, source.shape[-2:]).exp_()
    return ratio.mul_(source + _RATIO_OFFSET).sub_(_RATIO_OFFSET)
