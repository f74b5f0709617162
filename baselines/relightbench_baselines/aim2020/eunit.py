"""EUnit, after the description of a withdrawn entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from relightbench.runner.api import (
    Batch,
    Losses,
    Relighter,
    Settings,
    Stage,
    TrainingImages,
    Update,
)
from relightbench.runner.samples import Pairs
from relightbench_baselines.common.channels_last import InstanceNorm
from relightbench_baselines.common.colour import (
    to_signed,
    to_unsigned,
)
from relightbench_baselines.common.gan import GAN_BETAS, Discriminator
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    append_norm_relu,
    concat_channels,
    create_conv,
    create_output_conv,
    resize_features,
)
from relightbench_baselines.common.losses import compute_l1_loss

_INFERENCE_SCALES = (1, 0.75)
# The name of each generated image, and the batch key of the image that it should match.
_REFERENCE_KEYS = {"source": "source", "target": "target", "relit": "target"}


class DilatedDense(TensorModule):
    """A residual dense block of six dilated convolutions, each adding `growth` channels."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            append_norm_relu(create_conv(channels + index * growth, growth, dilation=2))
            for index in range(6)
        )
        self.fuse = Sequential(create_conv(channels + 6 * growth, channels, 1))

    def forward(self, features: Tensor) -> Tensor:
        dense = features
        for layer in self.layers:
            dense = concat_channels(dense, layer(dense))
        return features + self.fuse(dense)


class _AutoEncoder(nn.Module):
    def __init__(self, width: int, block_count: int) -> None:
        super().__init__()
        self.encode = Sequential(
            append_norm_relu(create_conv(3, width, 7, reflect=True), InstanceNorm),
            append_norm_relu(create_conv(width, 2 * width, stride=2), InstanceNorm),
            append_norm_relu(create_conv(2 * width, 4 * width, stride=2), InstanceNorm),
            *(DilatedDense(4 * width, width // 2) for _ in range(block_count)),
        )
        create_transposed_conv = partial(nn.ConvTranspose2d, kernel_size=4, stride=2, padding=1)
        self.decode = Sequential(
            *(DilatedDense(4 * width, width // 2) for _ in range(block_count)),
            append_norm_relu(create_transposed_conv(4 * width, 2 * width), InstanceNorm),
            append_norm_relu(create_transposed_conv(2 * width, width), InstanceNorm),
            create_output_conv(width, kernel_size=7, reflect=True),
            nn.Tanh(),
        )


@dataclass(frozen=True)
class EunitSettings(Settings):
    blocks: int = 3
    discriminator_width: int = 64
    l1_weight: float = 10.0


class EUnit(Relighter):
    """An auto-encoder for each light; one's encoder and the other's decoder relight."""

    tracks = frozenset({1})
    size_multiple = 4
    defaults = EunitSettings(size=256, width=64, batch_size=4, epochs=200, sources="track1")
    quick = {"width": 8, "blocks": 1, "discriminator_width": 8, "l1_weight": 100, "steps": 600}
    settings: EunitSettings

    def __init__(self, settings: EunitSettings, track: int) -> None:
        super().__init__(settings, track)
        self.source = _AutoEncoder(settings.width, settings.blocks)
        self.target = _AutoEncoder(settings.width, settings.blocks)

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        predictions = []
        for scale in _INFERENCE_SCALES:
            size = [round(side * scale / 4) * 4 for side in source.shape[-2:]]
            code = self.source.encode(resize_features(to_signed(source), size))
            predictions.append(resize_features(self.target.decode(code), source))
        return to_unsigned(torch.stack(predictions).mean(0))

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        discriminators = {
            key: Discriminator(self.settings.discriminator_width, condition_channels=0)
            for key in ("source", "target")
        }

        def compute_generator_losses(batch: Batch, memo: Batch) -> Losses:
            source_code = self.source.encode(to_signed(batch["source"]))
            codes = torch.cat([self.target.encode(to_signed(batch["target"])), source_code])
            fakes = [self.source.decode(source_code), *self.target.decode(codes).chunk(2)]
            losses = {}
            for (name, key), fake in zip(_REFERENCE_KEYS.items(), fakes, strict=True):
                memo[name] = fake.detach()
                losses[name] = self.settings.l1_weight * compute_l1_loss(
                    fake, to_signed(batch[key])
                )
                losses[f"{name} adversarial"] = discriminators[key].compute_generator_loss(fake)
            return losses

        def compute_discriminator_losses(batch: Batch, memo: Batch) -> Losses:
            return {
                name: discriminators[key].compute_discriminator_loss(
                    to_signed(batch[key]), memo[name]
                )
                for name, key in _REFERENCE_KEYS.items()
            }

        optimizer = self.adam(GAN_BETAS)
        updates = (
            Update("generator", (self,), compute_generator_losses, optimizer),
            Update(
                "discriminator",
                tuple(discriminators.values()),
                compute_discriminator_losses,
                optimizer,
            ),
        )
        return [self.stage("relight", Pairs(data, self.settings), *updates)]
