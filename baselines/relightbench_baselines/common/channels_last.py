"""Replacements for torch layers that leave the channels-last layout or are nondeterministic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_SPATIAL_DIMS = (2, 3)


class InstanceNorm(nn.InstanceNorm2d):
    """Instance normalisation that keeps the channels-last layout in eager training on a CPU.

    There, converting the layout back costs more than the convolutions.
    """

    def forward(self, input: Tensor) -> Tensor:
        # Prediction uses the stock kernel, whose sums are more accurate on large images.
        if not input.is_cpu or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return super().forward(input)
        return torch.cat(
            [
                functional.batch_norm(image, None, None, self.weight, self.bias, training=True)
                for image in input.split(1)
            ]
        )


def _mirror(strip: Tensor, dim: int) -> Tensor:
    return strip if strip.shape[dim] == 1 else strip.flip(dim)


class _ReflectionPad(torch.autograd.Function):
    """Reflection padding from strided copies, in the dtype of the input under any autocast."""

    @staticmethod
    def forward(context: Any, features: Tensor, padding: int) -> Tensor:
        context.padding = padding
        count, channels, height, width = features.shape
        padded = features.new_empty(count, height + 2 * padding, width + 2 * padding, channels)
        padded = padded.permute(0, 3, 1, 2)
        columns = padded.narrow(3, padding, width)
        columns.narrow(2, padding, height).copy_(features)
        for dim, view in zip(_SPATIAL_DIMS, (columns, padded), strict=True):
            for border, source in _get_border_pairs(view, dim, padding):
                border.copy_(_mirror(source, dim))
        return padded

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        padding = context.padding
        gradient = gradient.clone(memory_format=torch.channels_last)
        for dim in _SPATIAL_DIMS:
            for border, source in _get_border_pairs(gradient, dim, padding):
                source.add_(_mirror(border, dim))
            gradient = gradient.narrow(dim, padding, gradient.shape[dim] - 2 * padding)
        return gradient, None


def _get_border_pairs(padded: Tensor, dim: int, padding: int) -> list[tuple[Tensor, Tensor]]:
    """Return views of both borders along `dim`, each with the strip that it mirrors."""
    return [
        (padded.narrow(dim, 0, padding), padded.narrow(dim, padding + 1, padding)),
        (padded.narrow(dim, -padding, padding), padded.narrow(dim, -2 * padding - 1, padding)),
    ]


class ReflectedConv(nn.Conv2d):
    """A convolution with `padding_mode="reflect"`, channels-last and deterministic in training."""

    def forward(self, input: Tensor) -> Tensor:
        padding = int(self.padding[0])
        # The compiler decomposes the stock operator into deterministic, fused indexing.
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            with torch.autocast(input.device.type, enabled=False):  # Autocast pads in float32.
                padded = functional.pad(input, (padding,) * 4, "reflect")
        else:
            padded = _ReflectionPad.apply(input, padding)
        return functional.conv2d(padded, self.weight, self.bias, self.stride, 0, self.dilation)


class BilinearResize(torch.autograd.Function):
    """Bilinear resizing whose backward pass is two matrix products.

    On CUDA, the stock backward pass is nondeterministic, and its deterministic form sorts indices.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
        context.input_size = features.shape[-2:]
        context.align_corners = align_corners
        resized: Tensor = torch.ops.aten.upsample_bilinear2d(features, size, align_corners)
        return resized

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        count, channels, *output_size = gradient.shape
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        row_weights, column_weights = (
            functional.interpolate(
                torch.eye(input_length, dtype=dtype, device=gradient.device)[None],
                output_length,
                mode="linear",
                align_corners=context.align_corners,
            ).to(gradient.dtype)
            for input_length, output_length in zip(context.input_size, output_size, strict=True)
        )
        rows = row_weights @ gradient.permute(0, 2, 3, 1).flatten(2)
        pixels = column_weights @ rows.view(-1, output_size[1], channels)
        return pixels.view(count, *context.input_size, channels).permute(0, 3, 1, 2), None, None
