"""NAFNet, Retinexformer and Uformer: spandrel's restoration networks, with our recipes."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from spandrel.architectures import NAFNet as spandrel_nafnet
from spandrel.architectures import RetinexFormer as spandrel_retinexformer
from spandrel.architectures import Uformer as spandrel_uformer
from torch import Tensor, nn
from torch.nn import functional

from relightbench import RelightbenchError
from relightbench.runner.api import (
    Batch,
    Losses,
    Relighter,
    Settings,
    Stage,
    TrainingImages,
    Update,
)
from relightbench.runner.samples import create_relighting_samples
from relightbench_baselines.common.layers import (
    concat_channels,
    create_conv,
    create_output_conv,
    initialise_to_zero,
)
from relightbench_baselines.common.losses import compute_l1_loss
from relightbench_baselines.common.optim import create_adamw_factory

_LEVEL_COUNT = 4  # downsampling steps of NAFNet and Uformer
_PSNR_FLOOR = 1e-4  # the MSE at 40 dB
_CHARBONNIER_EPSILON = 1e-3


class _Restorer(Relighter):
    """A network that adds a correction to its input. A guide is concatenated to the input."""

    tracks = frozenset({1, 3})
    is_published = False  # No paper gives these networks a recipe for relighting.
    betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    weight_decay: ClassVar[float] = 0
    network: Any

    @property
    def in_channels(self) -> int:
        return 6 if self.task.has_guide else 3

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        return self._run_network(source if guide is None else concat_channels(source, guide))

    def _run_network(self, images: Tensor) -> Tensor:
        output: Tensor = self.network(images)
        return output[:, :3]

    def _compare_images(self, prediction: Tensor, target: Tensor) -> Losses:
        raise NotImplementedError

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        prediction = self.relight(batch["source"], batch.get("guide"))
        return self._compare_images(prediction, batch["target"])

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        optimizer = create_adamw_factory(self.settings.learning_rate, self.betas, self.weight_decay)
        update = Update("network", (self,), self._compute_losses, optimizer)
        samples = create_relighting_samples(self.track, data, self.settings)
        return [self.stage("relight", samples, update)]


class ChannelLayerNorm(nn.LayerNorm):
    """Layer normalisation over the channels of N x C x H x W features."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class NafnetSettings(Settings):
    blocks: int = 28  # of the coarsest encoder level; every other level has one


class NAFNet(_Restorer):
    """Nonlinear Activation Free Network (2022), trained with a PSNR loss."""

    size_multiple = 2**_LEVEL_COUNT
    defaults = NafnetSettings(
        size=256, batch_size=8, learning_rate=1e-3, steps=200_000, cosine=True, enlargement="ratio"
    )
    quick = {"width": 8, "blocks": 2, "steps": 500}
    betas = (0.9, 0.9)

    def __init__(self, settings: NafnetSettings, track: int) -> None:
        super().__init__(settings, track)
        self.network = spandrel_nafnet.NAFNet(
            img_channel=self.in_channels,
            width=settings.width,
            enc_blk_nums=[1, 1, 1, settings.blocks],
            middle_blk_num=1,
            dec_blk_nums=[1] * _LEVEL_COUNT,
        )
        self.network.ending = initialise_to_zero(
            create_output_conv(settings.width, self.in_channels)
        )
        # spandrel's layer has the same parameters, but a backward pass that cannot be compiled.
        for name, layer in list(self.network.named_modules()):
            if name.endswith((".norm1", ".norm2")):
                self.network.set_submodule(name, ChannelLayerNorm(len(layer.weight), layer.eps))

    def _compare_images(self, prediction: Tensor, target: Tensor) -> Losses:
        """Return the mean of 40 dB minus PSNR, which levels off at 0 for an exact prediction.

        Without the floor, a pair whose source equals its target would dominate the gradient.
        """
        errors = (prediction - target).square().mean((1, 2, 3))
        return {"psnr": 10 * (1 + errors / _PSNR_FLOOR).log10().mean()}


@dataclass(frozen=True)
class RetinexformerSettings(Settings):
    blocks: int = 2  # of the two coarser levels; the finest has one

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 4:
            raise RelightbenchError(f"width must be a multiple of 4, got {self.width}")
        if self.blocks < 1:
            raise RelightbenchError(f"blocks must be >= 1, got {self.blocks}")


class Retinexformer(_Restorer):
    """One-stage Retinex-based transformer (2023), trained with L1."""

    size_multiple = 4
    defaults = RetinexformerSettings(
        size=256,
        width=40,
        batch_size=8,
        learning_rate=2e-4,
        steps=150_000,
        cosine=True,
        enlargement="ratio",
    )
    quick = {"width": 8, "blocks": 1, "batch_size": 4, "steps": 500}

    def __init__(self, settings: RetinexformerSettings, track: int) -> None:
        super().__init__(settings, track)
        width = settings.width
        self.network = spandrel_retinexformer.RetinexFormer(
            in_channels=self.in_channels,
            out_channels=self.in_channels,
            n_feat=width,
            stage=1,
            num_blocks=[1, settings.blocks, settings.blocks],
        )
        (body,) = self.network.body
        body.denoiser.mapping = initialise_to_zero(
            create_output_conv(width, self.in_channels, bias=False)
        )
        # spandrel fixes the estimator at three channels and their mean.
        body.estimator.conv1 = create_conv(self.in_channels + 1, width, 1)
        body.estimator.conv2 = create_output_conv(width, self.in_channels, 1)

    def _compare_images(self, prediction: Tensor, target: Tensor) -> Losses:
        return {"l1": compute_l1_loss(prediction, target)}


@dataclass(frozen=True)
class UformerSettings(Settings):
    blocks: int = 2  # of each level; every second block shifts its windows
    window_size: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.window_size <= 8:
            raise RelightbenchError(f"window_size must be from 2 to 8, got {self.window_size}")
        if self.blocks < 1:
            raise RelightbenchError(f"blocks must be >= 1, got {self.blocks}")


class Uformer(_Restorer):
    """U-shaped transformer with window attention (2022), trained with the Charbonnier loss."""

    size_multiple = 2**_LEVEL_COUNT
    defaults = UformerSettings(
        size=256, batch_size=8, learning_rate=2e-4, steps=150_000, cosine=True, enlargement="ratio"
    )
    quick = {"width": 8, "blocks": 1, "window_size": 4, "batch_size": 4, "steps": 500}
    weight_decay = 0.02
    settings: UformerSettings

    def __init__(self, settings: UformerSettings, track: int) -> None:
        super().__init__(settings, track)
        # The constructor reads tensor values, which the meta device does not hold.
        with torch.device("cpu"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid")
            self.network = spandrel_uformer.Uformer(
                dd_in=self.in_channels,
                embed_dim=settings.width,
                depths=[settings.blocks] * (2 * _LEVEL_COUNT + 1),
                win_size=settings.window_size,
            )
        self.network.output_proj.proj[0] = initialise_to_zero(
            create_output_conv(2 * settings.width)
        )

    def _run_network(self, images: Tensor) -> Tensor:
        """Pad to the square of whole windows that the network needs, run it, and crop."""
        height, width = images.shape[-2:]
        side = max(height, width)
        side += -side % (self.size_multiple * self.settings.window_size)
        padded = functional.pad(images, (0, side - width, 0, side - height), "replicate")
        # spandrel creates its shift masks on the default device, and a CUDA graph cannot capture
        # their upload. The compiler cannot trace a device context.
        with nullcontext() if torch.compiler.is_compiling() else torch.device(images.device):
            output: Tensor = self.network(padded)[..., :height, :width]
        # spandrel adds the input only if it has three channels.
        return images[:, :3] + output if self.task.has_guide else output

    def _compare_images(self, prediction: Tensor, target: Tensor) -> Losses:
        squares = (prediction - target).square()
        return {"charbonnier": (squares + _CHARBONNIER_EPSILON**2).sqrt().mean()}
