"""WDRN, after the description of the CET_CVLab and CET_SP entries."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench.runner.api import (
    Batch,
    Losses,
    Relighter,
    Settings,
    Stage,
    TrainingImages,
    Update,
    filter_separable,
)
from relightbench.runner.samples import Pairs
from relightbench_baselines.common.colour import convert_rgb_to_grey
from relightbench_baselines.common.layers import (
    Sequential,
    append_norm_relu,
    concat_channels,
    create_conv,
    create_double_conv,
    create_output_conv,
    initialise_convolutions,
    initialise_to_zero,
)
from relightbench_baselines.common.losses import compute_l1_loss, compute_ssim_loss
from relightbench_baselines.common.schedules import create_halving_schedule

_GAUSSIAN = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
_GRAY_LOSS_TAPS = tuple((_GAUSSIAN / _GAUSSIAN.sum()).tolist())


def _apply_haar_butterfly(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> tuple[Tensor, ...]:
    """Map the four pixels of a 2 x 2 cell to its four bands. The map is its own inverse."""
    top_sum, top_difference = (a + b) / 2, (a - b) / 2
    bottom_sum, bottom_difference = (c + d) / 2, (c - d) / 2
    return (
        top_sum + bottom_sum,
        top_difference + bottom_difference,
        top_sum - bottom_sum,
        top_difference - bottom_difference,
    )


def apply_wavelet_transform(features: Tensor) -> Tensor:
    """Return the N x 4C x H/2 x W/2 orthonormal Haar bands of N x C x H x W `features`."""
    corners = functional.pixel_unshuffle(features, 2).unflatten(1, (-1, 4)).unbind(2)
    return concat_channels(*_apply_haar_butterfly(*corners))


def invert_wavelet_transform(bands: Tensor) -> Tensor:
    """Invert `apply_wavelet_transform`."""
    # Apple's GPUs have no kernel for channel_shuffle.
    corners = [
        corner.permute(0, 2, 3, 1) for corner in _apply_haar_butterfly(*bands.chunk(4, dim=1))
    ]
    return functional.pixel_shuffle(torch.stack(corners, -1).flatten(3).permute(0, 3, 1, 2), 2)


@dataclass(frozen=True)
class WdrnSettings(Settings):
    gray_loss: bool = False  # CET_SP used it; CET_CVLab, which was ranked first, did not
    ssim_weight: float = 1.0


class WDRN(Relighter):
    """Wavelet Decomposed RelightNet, the winner of track 1."""

    tracks = frozenset({1})
    size_multiple = 8
    defaults = WdrnSettings(batch_size=10, epochs=200, sources="track1")
    quick = {"width": 8}
    settings: WdrnSettings

    def __init__(self, settings: WdrnSettings, track: int) -> None:
        super().__init__(settings, track)
        width = settings.width
        widths = [width, 2 * width, 4 * width]
        self.top = Sequential(
            append_norm_relu(create_conv(3, width)), create_double_conv(width, width)
        )
        self.down = nn.ModuleList(
            Sequential(
                append_norm_relu(create_conv(4 * channels, 2 * channels)),
                create_double_conv(2 * channels, 2 * channels),
            )
            for channels in widths
        )
        self.up = nn.ModuleList(
            Sequential(
                create_double_conv(2 * channels, 2 * channels),
                append_norm_relu(create_conv(2 * channels, 4 * channels)),
            )
            for channels in reversed(widths)
        )
        self.end = Sequential(create_double_conv(width, width), create_output_conv(width))
        initialise_convolutions(self, nn.init.kaiming_normal_, bias=0)
        initialise_to_zero(self.end[-1])

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        features = self.top(source)
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(apply_wavelet_transform(features))
        for up in self.up:
            features = invert_wavelet_transform(up(features)) + skips.pop()
        return source + self.end(features)

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        prediction = self.relight(batch["source"], None)
        target = batch["target"]
        losses = {
            "l1": compute_l1_loss(prediction, target),
            "ssim": self.settings.ssim_weight * compute_ssim_loss(prediction, target),
        }
        if self.settings.gray_loss:
            difference = convert_rgb_to_grey(prediction - target)
            losses["gray"] = filter_separable(difference, _GRAY_LOSS_TAPS).abs().mean()
        return losses

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        update = Update("wdrn", (self,), self._compute_losses, self.adam())
        samples = Pairs(data, self.settings)
        return [self.stage("relight", samples, update, schedule=create_halving_schedule(1))]
