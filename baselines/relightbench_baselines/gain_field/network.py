"""A U-Net that estimates the light and predicts a gain field at half its input resolution."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench_baselines.common.classifiers import CLASS_COUNTS
from relightbench_baselines.common.layers import (
    Residual,
    Sequential,
    TensorModule,
    append_coordinates,
    append_norm_relu,
    compute_normals,
    concat_channels,
    create_conv,
    create_output_conv,
    initialise_to_zero,
)

EMBEDDING_SIZE = 128
_FIELD_CHANNELS = 12


def _list_widths(width: int) -> list[int]:
    return [width * factor for factor in (1, 2, 4, 6, 8)]


def _create_residual(channels: int) -> Residual:
    return Residual(append_norm_relu(create_conv(channels, channels, bias=False), nn.BatchNorm2d))


class Encoding(NamedTuple):
    """The features of a batch of images."""

    levels: list[Tensor]  # feature maps, from the highest resolution to the lowest
    embedding: Tensor  # N x EMBEDDING_SIZE


class QuadrantPool(TensorModule):
    """`nn.AdaptiveAvgPool2d(2)`, whose own backward pass is nondeterministic on CUDA."""

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[-2:]
        kernel_size = ((height + 1) // 2, (width + 1) // 2)
        stride = (max(1, height // 2), max(1, width // 2))
        return functional.avg_pool2d(features, kernel_size, stride).expand(-1, -1, 2, 2)


class Encoder(nn.Module):
    """Encodes N x 3 x H x W images in [0, 1], whose sides are multiples of 32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = _list_widths(width)
        self.stem = append_norm_relu(create_conv(16, width, bias=False), nn.BatchNorm2d)
        self.down = nn.ModuleList(
            Sequential(
                append_norm_relu(create_conv(inputs, outputs, 3, 2, bias=False), nn.BatchNorm2d),
                _create_residual(outputs),
            )
            for inputs, outputs in pairwise(widths)
        )
        # A global mean would discard where the image is bright, which indicates the direction.
        self.summarise = Sequential(
            QuadrantPool(), nn.Flatten(), nn.Linear(4 * widths[-1], EMBEDDING_SIZE), nn.ReLU()
        )

    def forward(self, image: Tensor, depth_features: Tensor | None = None) -> Encoding:
        # Color enters at half resolution and brightness at full, each also as its logarithm.
        color = functional.avg_pool2d(image, 2)
        brightness = functional.pixel_unshuffle(image.mean(1, keepdim=True), 2)
        values = concat_channels(color, brightness)
        inputs = append_coordinates(concat_channels(3 * values - 1, (values + 0.01).log() / 2 + 1))
        features = self.stem(inputs.contiguous(memory_format=torch.channels_last))
        levels = [features if depth_features is None else features + depth_features]
        for block in self.down:
            levels.append(block(levels[-1]))
        return Encoding(levels, self.summarise(levels[-1]).float())


class DepthEncoder(TensorModule):
    """Initialised to output zero, so that weights trained without depth can be tuned with it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = Sequential(
            append_norm_relu(create_conv(4, width, 4, 2)),
            initialise_to_zero(create_conv(width, width)),
        )

    def forward(self, depth: Tensor) -> Tensor:
        normals = compute_normals(depth, 2 * depth.shape[-1])
        return self.layers(concat_channels(normals, 4 * depth.sqrt() - 2))


class LightHeads(nn.ModuleDict):
    """Maps an embedding to the logits of the direction and of the temperature."""

    def __init__(self) -> None:
        super().__init__(
            {aspect: nn.Linear(EMBEDDING_SIZE, count) for aspect, count in CLASS_COUNTS.items()}
        )

    def forward(self, embedding: Tensor) -> dict[str, Tensor]:
        return {aspect: layer(embedding).float() for aspect, layer in self.items()}


class RotationEncoder(TensorModule):
    """Embeds the N x 8 probabilities of the source direction and N target angles in degrees."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(CLASS_COUNTS["direction"] + 4, EMBEDDING_SIZE)

    def forward(self, probabilities: Tensor, degrees: Tensor) -> Tensor:
        angle = degrees.deg2rad()[:, None]
        harmonics = 2 * angle.sin(), 2 * angle.cos(), (2 * angle).sin(), (2 * angle).cos()
        embedding: Tensor = self.layer(concat_channels(2 * probabilities, *harmonics))
        return embedding


class Decoder(TensorModule):
    """Predicts the field. The embedding of the target light scales and shifts every level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = _list_widths(width)[::-1]
        self.own = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
        self.condition = Sequential(nn.ReLU(), nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE), nn.ReLU())
        self.modulations = nn.ModuleList(
            initialise_to_zero(nn.Linear(EMBEDDING_SIZE, 2 * channels)) for channels in widths
        )
        self.lifts = nn.ModuleList(
            create_conv(inputs, outputs, 1) for inputs, outputs in pairwise(widths)
        )
        self.mixes = nn.ModuleList(
            Sequential(create_conv(channels, channels, bias=False), nn.BatchNorm2d(channels))
            for channels in widths
        )
        self.refinements = nn.ModuleList([*map(_create_residual, widths[:-1]), nn.Identity()])
        self.head = Sequential(initialise_to_zero(create_output_conv(width, _FIELD_CHANNELS, 1)))

    def forward(self, encoding: Encoding, target_embedding: Tensor | float) -> Tensor:
        condition = self.condition(self.own(encoding.embedding) + target_embedding)
        features = encoding.levels[-1]
        for level, skip in enumerate(reversed(encoding.levels)):
            if level:
                projected = self.lifts[level - 1](features)
                features = skip + functional.interpolate(projected, scale_factor=2)
            scale, shift = self.modulations[level](condition)[..., None, None].chunk(2, 1)
            modulated = torch.addcmul(shift, self.mixes[level](features), 1 + scale)
            features = self.refinements[level](features + modulated.relu())
        return self.head(features)
