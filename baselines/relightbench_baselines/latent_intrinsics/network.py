"""The encoder and decoder of Latent Intrinsics, on images from -1 to 1."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    Upsample,
    concat_channels,
    create_conv,
    create_output_conv,
    pool_globally,
)

WIDTH_FACTORS = (1, 2, 4, 4, 8, 16)
_BLOCK_COUNTS = (1, 2, 2, 4, 4, 4)
_CODE_SIZE = 16
_EMBEDDING_SIZE = 128


def _create_group_norm(channels: int) -> nn.GroupNorm:
    group_count = math.gcd(channels, max(1, min(32, channels // 4)))
    return nn.GroupNorm(group_count, channels, eps=1e-6)


class ResidualBlock(TensorModule):
    """A pre-activation residual block.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        dropout: The dropout probability before the second convolution.
        resample: Halves or doubles the size, before the first convolution and the skip.
        modulation: The largest relative change that the light's embedding makes to a channel.
            With 0, the block takes no embedding.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dropout: float,
        resample: nn.Module | None = None,
        modulation: float = 0,
    ) -> None:
        super().__init__()
        self.modulation = modulation
        self.resample = resample or nn.Identity()
        self.first_norm = _create_group_norm(in_channels)
        self.first_conv = create_conv(in_channels, out_channels)
        self.second_norm = _create_group_norm(out_channels)
        self.affine = nn.Linear(_EMBEDDING_SIZE, out_channels) if modulation else None
        self.dropout = nn.Dropout(dropout)
        self.second_conv = create_conv(out_channels, out_channels)
        nn.init.xavier_uniform_(self.second_conv.weight, gain=1e-5)
        nn.init.zeros_(self.second_conv.get_parameter("bias"))
        has_projection = resample is not None or in_channels != out_channels
        self.skip = create_conv(in_channels, out_channels, 1) if has_projection else nn.Identity()

    def forward(self, features: Tensor, embedding: Tensor | None = None) -> Tensor:
        hidden = self.resample(functional.silu(self.first_norm(features)))
        hidden = self.second_norm(self.first_conv(hidden))
        if self.affine is not None:
            # In bf16, 1 + 0.005 tanh(x) would take only three values.
            gains = 1 + self.modulation * self.affine(embedding).float().tanh()
            hidden = hidden * gains[..., None, None]
        hidden = self.second_conv(self.dropout(functional.silu(hidden)))
        output: Tensor = hidden + self.skip(self.resample(features))
        return output


class Attention(TensorModule):
    """Residual self-attention with one head."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _create_group_norm(channels)
        self.query_key_value = nn.Linear(channels, 3 * channels)
        self.projection = nn.Linear(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        tokens = self.norm(features).flatten(2).mT
        query, key, value = self.query_key_value(tokens).chunk(3, dim=2)
        weights = (query @ key.mT / math.sqrt(query.shape[2])).softmax(2)
        attended: Tensor = self.projection(weights @ value)
        return features + attended.mT.reshape(features.shape)


class Encoding(NamedTuple):
    intrinsics: list[Tensor]  # N x C x H x W unit vectors, from half size to a 32nd
    light_code: Tensor  # N x 16 unit vectors


class Encoder(nn.Module):
    """Splits an image into intrinsics and a light code."""

    __call__: Callable[..., Encoding]

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.levels = nn.ModuleList()
        channels = width
        for index, factor in enumerate(WIDTH_FACTORS):
            level = Sequential(
                ResidualBlock(channels, channels, dropout, nn.AvgPool2d(2))
                if index
                else create_conv(3, width)
            )
            for _ in range(_BLOCK_COUNTS[index]):
                level.append(ResidualBlock(channels, factor * width, dropout))
                channels = factor * width
            self.levels.append(level)
        self.light_head = Sequential(
            nn.Linear(channels, channels), nn.SiLU(), nn.Linear(channels, _CODE_SIZE)
        )

    def forward(self, image: Tensor) -> Encoding:
        features = self.levels[0](image)
        intrinsics = []
        for level in self.levels[1:]:
            features = level(features)
            intrinsics.append(functional.normalize(features.float(), dim=1))
        light_code = functional.normalize(self.light_head(pool_globally(features)).float(), dim=1)
        return Encoding(intrinsics, light_code)


def create_position_map(like: Tensor) -> Tensor:
    """Return sines and cosines of each row and column index, in the shape of `like`."""
    count, channels, height, width = like.shape
    frequencies = 10_000 ** (-4 / channels * torch.arange(channels // 4, device=like.device))
    rows, columns = (torch.arange(side, device=like.device) for side in (height, width))
    grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1)
    phases = (grid[..., None] * frequencies).flatten(2)
    return torch.cat([phases.sin(), phases.cos()], -1).repeat(count, 1, 1, 1).permute(0, 3, 1, 2)


class _DecoderLevel(TensorModule):
    def __init__(
        self, index: int, width: int, in_channels: int, dropout: float, modulation: float
    ) -> None:
        super().__init__()
        out_channels = WIDTH_FACTORS[index] * width
        intrinsic_channels = out_channels if index else 0
        upsample = Upsample("nearest") if index < len(WIDTH_FACTORS) - 1 else None
        self.opening = ResidualBlock(in_channels, in_channels, dropout, upsample, modulation)
        self.blocks = nn.ModuleList(
            ResidualBlock(channels + intrinsic_channels, out_channels, dropout, None, modulation)
            for channels in [in_channels] + [out_channels] * _BLOCK_COUNTS[index]
        )

    def forward(self, features: Tensor, intrinsics: Tensor | None, embedding: Tensor) -> Tensor:
        features = self.opening(features, embedding)
        if intrinsics is not None:
            intrinsics = (intrinsics * math.sqrt(intrinsics.shape[1])).to(features.dtype)
        for block in self.blocks:
            if intrinsics is not None:
                features = concat_channels(features, intrinsics)
            features = block(features, embedding)
        return features


class Decoder(TensorModule):
    """Renders intrinsics under a light code."""

    def __init__(self, width: int, dropout: float, modulation: float) -> None:
        super().__init__()
        self.embed_light = Sequential(
            nn.Linear(_CODE_SIZE, _EMBEDDING_SIZE),
            nn.SiLU(),
            nn.Linear(_EMBEDDING_SIZE, _EMBEDDING_SIZE),
        )
        channels = WIDTH_FACTORS[-1] * width
        self.first_block = ResidualBlock(channels, channels, dropout, None, modulation)
        self.attention = Attention(channels)
        self.levels = nn.ModuleList()
        for index in reversed(range(len(WIDTH_FACTORS))):
            self.levels.append(_DecoderLevel(index, width, channels, dropout, modulation))
            channels = WIDTH_FACTORS[index] * width
        self.head = Sequential(_create_group_norm(width), nn.SiLU(), create_output_conv(width))

    def forward(self, intrinsics: Sequence[Tensor], light_code: Tensor) -> Tensor:
        embedding = self.embed_light(math.sqrt(_CODE_SIZE) * light_code)
        features = self.attention(self.first_block(create_position_map(intrinsics[-1]), embedding))
        for level, level_intrinsics in zip(self.levels, [*reversed(intrinsics), None], strict=True):
            features = level(features, level_intrinsics, embedding)
        return self.head(features)
