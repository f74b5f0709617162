"""The Illumination-Aware Network (Zhu et al., 2022) as released. Its depth encoder is optional."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from relightbench.runner.api import (
    Batch,
    EarlyStopping,
    Losses,
    Relighter,
    Settings,
    Stage,
    TrainingImages,
    Update,
)
from relightbench.runner.samples import Pairs
from relightbench_baselines.common.colour import convert_rgb_to_grey, to_signed, to_unsigned
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    Upsample,
    append_coordinates,
    append_norm_relu,
    compute_normals,
    concat_channels,
    create_bottleneck_mlp,
    create_conv,
    create_double_conv,
    create_output_conv,
    initialise_convolutions,
    resize_features,
)
from relightbench_baselines.common.losses import compute_l1_loss, compute_ssim_loss

_DOWNSAMPLING_FACTORS = (4, 2, 1)
_SSIM_WINDOW_SIZE = 11


class IlluminationAware(TensorModule):
    """Three dilated convolutions, gated by each channel's mean and standard deviation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            create_conv(width, width, dilation=dilation) for dilation in (1, 2, 3)
        )
        self.by_mean = create_bottleneck_mlp(3 * width, 16)
        self.by_spread = create_bottleneck_mlp(3 * width, 16)
        self.fuse = Sequential(nn.ReLU(), create_conv(3 * width, width))

    def forward(self, features: Tensor) -> Tensor:
        branches = concat_channels(*(branch(features) for branch in self.branches))
        mean = branches.mean((2, 3), keepdim=True)
        std = ((branches - mean).square().mean((2, 3)) + 1e-6).sqrt()
        gate = (self.by_mean(mean.flatten(1)).sigmoid() + self.by_spread(std).sigmoid()) / 2
        return features + self.fuse(branches * gate[..., None, None])


class _GeometryEncoder(nn.Module):
    """Maps depth to features of coordinates, normals and depth, at scales from 1 to 1/16."""

    __call__: Callable[..., list[Tensor]]

    def __init__(self, width: int) -> None:
        super().__init__()
        first_convs = [create_conv(6, width)]
        first_convs += [create_conv(width, width, 4, stride=2) for _ in range(4)]
        self.steps = nn.ModuleList(
            Sequential(append_norm_relu(conv), create_conv(width, width)) for conv in first_convs
        )

    def forward(self, depth: Tensor) -> list[Tensor]:
        # The released code takes differences with a spacing of 2, on depth from 0 to 65,536.
        normals = compute_normals(depth, 2**16 / 2)
        features = append_coordinates(concat_channels(normals, to_signed(depth)))
        outputs = []
        for step in self.steps:
            features = step(features)
            if step is not self.steps[-1]:
                features = features.relu()
            outputs.append(features)
        return outputs


def _create_upsampling_block(width: int) -> Sequential:
    return Sequential(
        append_norm_relu(create_conv(width, width)),
        Upsample("bilinear", align_corners=True),
        append_norm_relu(create_conv(width, width)),
        create_conv(width, width),
    )


class _Level(nn.Module):
    """An encoder-decoder. It returns a correction, and its decoder's features, coarsest first."""

    __call__: Callable[..., tuple[Tensor, list[Tensor]]]

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.full = create_double_conv(in_channels, width)
        self.halve = Sequential(
            append_norm_relu(create_conv(width, width, 4, stride=2)),
            append_norm_relu(create_conv(width, width)),
        )
        self.quarter = Sequential(
            append_norm_relu(create_conv(width, width, 4, stride=2)),
            create_conv(width, width),
            *(IlluminationAware(width) for _ in range(4)),
        )
        self.up_to_half = _create_upsampling_block(width)
        self.up_to_full = _create_upsampling_block(width)
        self.head = Sequential(
            nn.ReLU(), append_norm_relu(create_conv(width, width)), create_output_conv(width)
        )

    def forward(
        self, image: Tensor, coarser: list[Tensor], geometry: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """`coarser` is the previous level's decoder features. Both lists may be empty."""

        def add_coarser(features: Tensor, index: int) -> Tensor:
            if not coarser:
                return features
            return features + resize_features(coarser[index], features, align_corners=True)

        def add_geometry(features: Tensor, index: int) -> Tensor:
            return features + geometry[index] if geometry else features

        def encode_features(block: Any, features: Tensor, index: int) -> Tensor:
            """Run two convolutions, adding geometry between the second and its ReLU."""
            first_unit, (second_conv, _) = block
            return add_geometry(second_conv(first_unit(features)), index).relu()

        full = encode_features(self.full, image, 0)
        half = encode_features(self.halve, full, 1)
        downsample, conv, *blocks = self.quarter
        quarter = add_geometry(conv(downsample(half)), 2)
        for block in blocks:
            quarter = block(quarter)
        decoded_quarter = add_coarser(quarter, 0).relu()
        decoded_half = add_coarser(self.up_to_half(decoded_quarter), 1)
        decoded_full = add_coarser(self.up_to_full((decoded_half + half).relu()), 2)
        return self.head(decoded_full + full), [decoded_quarter, decoded_half, decoded_full]


class IAN(Relighter):
    """Illumination-Aware Network (2022), which uses depth where a benchmark has it."""

    tracks = frozenset({1})
    size_multiple = 16
    uses_depth = True
    defaults = Settings(size=1024, width=48, batch_size=5, steps=36_000, sources="track1")
    quick = {"width": 12, "steps": 500, "learning_rate": 1e-3}

    def __init__(self, settings: Settings, track: int) -> None:
        super().__init__(settings, track)
        self.levels = nn.ModuleList(_Level(channels, settings.width) for channels in (3, 6, 6))
        self.geometry = _GeometryEncoder(settings.width) if settings.depth else None
        initialise_convolutions(self, nn.init.xavier_normal_, bias=0.01)

    def _predict_pyramid(self, source: Tensor, depth: Tensor | None) -> list[Tensor]:
        """Return predictions from 0 to 1 at a quarter, half and the whole of the size."""
        outputs: list[Tensor] = []
        features: list[Tensor] = []
        geometry = self.geometry(depth) if self.geometry else []
        for factor, level in zip(_DOWNSAMPLING_FACTORS, self.levels, strict=True):
            size = [side // factor for side in source.shape[-2:]]
            image = resize_features(to_signed(source), size, align_corners=True)
            previous = [resize_features(outputs[-1], size, align_corners=True)] if outputs else []
            correction, features = level(
                concat_channels(image, *previous), features, geometry[factor // 2 :]
            )
            outputs.append(image + correction)
        return [to_unsigned(output) for output in outputs]

    def relight(self, source: Tensor, guide: Tensor | None, depth: Tensor | None = None) -> Tensor:
        return self._predict_pyramid(source, depth)[-1]

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        losses = {}
        predictions = self._predict_pyramid(batch["source"], batch.get("depth"))
        for factor, prediction in zip(_DOWNSAMPLING_FACTORS, predictions, strict=True):
            target = resize_features(batch["target"], prediction, "bicubic")
            losses[f"l1 1:{factor}"] = compute_l1_loss(to_signed(prediction), to_signed(target))
            if prediction.shape[-1] >= _SSIM_WINDOW_SIZE:
                losses[f"ssim 1:{factor}"] = compute_ssim_loss(
                    convert_rgb_to_grey(prediction), convert_rgb_to_grey(target)
                )
        return losses

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        samples, held_out = (Pairs(subset, self.settings) for subset in data.fold(0, 10))
        update = Update("ian", (self,), self._compute_losses, self.adam((0.9, 0.99)))
        stage = self.stage("relight", samples, update)
        return [replace(stage, early_stopping=EarlyStopping(held_out, interval=300))]
