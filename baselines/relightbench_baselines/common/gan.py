"""Patch discriminators, and the pair of updates that trains a generator against them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relightbench.runner.api import Batch, Losses, OptimizerFactory, Update
from relightbench_baselines.common.channels_last import InstanceNorm
from relightbench_baselines.common.colour import to_signed, to_unsigned
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    concat_channels,
    initialise_convolutions,
)
from relightbench_baselines.common.losses import compute_l1_loss

SHADOW_LEVEL = 15 / 255
GAN_BETAS = (0.5, 0.999)


def initialise_normal(network: nn.Module) -> None:
    """Draw the convolution weights of `network` from N(0, 0.02²), as pix2pixHD does."""
    initialise_convolutions(network, lambda weight: nn.init.normal_(weight, 0, 0.02))


def extract_shadows(image: Tensor) -> Tensor:
    """Clamp the brightness at `SHADOW_LEVEL`, and stretch the remaining range.

    Args:
        image: N x 3 x H x W, from -1 to 1.

    Returns:
        N x 1 x H x W, from -1 for black to 1 for `SHADOW_LEVEL` and above.
    """
    brightness = to_unsigned(image).mean(1, keepdim=True)
    return to_signed(brightness.clamp(max=SHADOW_LEVEL) / SHADOW_LEVEL)


class Discriminator(TensorModule):
    """The 70 x 70 patch discriminator with a least-squares loss, on images from -1 to 1.

    Args:
        width: Channels of the first layer.
        condition_channels: Total channels of the conditions, which are concatenated to the image.
        only_shadows: Whether the image first passes through `extract_shadows`.
    """

    def __init__(self, width: int, condition_channels: int = 3, only_shadows: bool = False) -> None:
        super().__init__()
        self.only_shadows = only_shadows
        in_channels = condition_channels + (1 if only_shadows else 3)
        self.layers = Sequential(
            nn.Conv2d(in_channels, width, 4, stride=2, padding=2), nn.LeakyReLU(0.2, inplace=True)
        )
        for stride in (2, 2, 1):
            conv = nn.Conv2d(width, 2 * width, 4, stride=stride, padding=2)
            width *= 2
            self.layers.extend([conv, InstanceNorm(width), nn.LeakyReLU(0.2, inplace=True)])
        self.layers.append(nn.Conv2d(width, 1, 4, padding=2))
        initialise_normal(self)

    def forward(self, image: Tensor, *conditions: Tensor) -> Tensor:
        if self.only_shadows:
            image = extract_shadows(image)
        return self.layers(concat_channels(*conditions, image)).float()

    def compute_generator_loss(self, fake: Tensor, *conditions: Tensor) -> Tensor:
        """Return the mean squared distance of the scores of `fake` from 1."""
        return (self(fake, *conditions) - 1).square().mean()

    def compute_discriminator_loss(self, real: Tensor, fake: Tensor, *conditions: Tensor) -> Tensor:
        """Return the mean squared distance of the scores from 1 for `real` and 0 for `fake`."""
        repeated_conditions = (torch.cat([condition, condition]) for condition in conditions)
        scores = self(torch.cat([real, fake.float()]), *repeated_conditions)
        real_scores, fake_scores = scores.chunk(2)
        return ((real_scores - 1).square().mean() + fake_scores.square().mean()) / 2


def create_adversarial_updates(
    generator: TensorModule,
    discriminators: Sequence[Discriminator],
    l1_weight: float,
    optimizer: OptimizerFactory,
) -> tuple[Update, Update]:
    """Return the generator's update and the discriminators', which share one forward pass.

    Args:
        generator: Maps a source to a prediction, both from -1 to 1.
        discriminators: Conditional on the source; at most one global and one for shadows.
        l1_weight: The weight of the L1 loss; each adversarial loss has weight 1.
        optimizer: Creates the optimiser of each update.
    """
    by_name = {"shadow" if module.only_shadows else "global": module for module in discriminators}

    def compute_generator_losses(batch: Batch, memo: Batch) -> Losses:
        source = to_signed(batch["source"])
        fake = generator(source)
        memo["fake"] = fake.detach()
        adversarial = {
            name: discriminator.compute_generator_loss(fake, source)
            for name, discriminator in by_name.items()
        }
        return {"l1": l1_weight * compute_l1_loss(fake, to_signed(batch["target"]))} | adversarial

    def compute_discriminator_losses(batch: Batch, memo: Batch) -> Losses:
        real = to_signed(batch["target"])
        source = to_signed(batch["source"])
        return {
            name: discriminator.compute_discriminator_loss(real, memo["fake"], source)
            for name, discriminator in by_name.items()
        }

    return (
        Update("generator", (generator,), compute_generator_losses, optimizer),
        Update("discriminator", tuple(discriminators), compute_discriminator_losses, optimizer),
    )
