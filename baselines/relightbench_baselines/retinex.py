"""Retinex-Net (Wei et al., 2018), as released, or adapted to relighting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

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
)
from relightbench.runner.samples import Pairs
from relightbench_baselines.common.augmentations import RandomCrop
from relightbench_baselines.common.colour import convert_rgb_to_grey
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    append_coordinates,
    append_norm_relu,
    concat_channels,
    create_conv,
    create_output_conv,
    initialise_convolutions,
    resize_features,
)
from relightbench_baselines.common.losses import compute_l1_loss

_PATCH_SIZE = 48


class DecomNet(nn.Module):
    """Maps an image to its reflectance (3 channels) and illumination (1), from 0 to 1."""

    __call__: Callable[..., tuple[Tensor, Tensor]]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = Sequential(
            create_conv(4, width, 9),
            *(append_norm_relu(create_conv(width, width)) for _ in range(5)),
            create_output_conv(width, 4),
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        output = self.layers(concat_channels(image.amax(1, keepdim=True), image)).float().sigmoid()
        return output[:, :3], output[:, 3:]


class EnhanceNet(TensorModule):
    """Maps reflectance and illumination to a new illumination."""

    def __init__(
        self, width: int, in_channels: int = 4, out_channels: int = 1, level_count: int = 3
    ) -> None:
        super().__init__()
        self.stem = create_conv(in_channels, width)
        self.down = nn.ModuleList(
            append_norm_relu(create_conv(width, width, stride=2)) for _ in range(level_count)
        )
        self.up = nn.ModuleList(
            append_norm_relu(create_conv(width, width)) for _ in range(level_count)
        )
        self.fuse = Sequential(
            create_conv(level_count * width, width, 1), create_output_conv(width, out_channels)
        )

    def forward(self, features: Tensor) -> Tensor:
        skips = [self.stem(features)]
        for down in self.down:
            skips.append(down(skips[-1]))
        decoded = [skips.pop()]
        for up, skip in zip(self.up, reversed(skips), strict=True):
            decoded.append(up(resize_features(decoded[-1], skip, "nearest")) + skip)
        upsampled = (resize_features(level, features, "nearest") for level in decoded[1:])
        return self.fuse(concat_channels(*upsampled)).float()


def compute_smoothness_loss(illumination: Tensor, reflectance: Tensor) -> Tensor:
    """Return the mean gradient of `illumination`, weighted down at the edges of `reflectance`."""
    terms = []
    for dim in (2, 3):
        edges = convert_rgb_to_grey(reflectance).diff(dim=dim).abs()
        weights = torch.exp(-10 * functional.avg_pool2d(edges, 3, stride=1, padding=1))
        terms.append((illumination.diff(dim=dim).abs() * weights).mean())
    return terms[0] + terms[1]


def _get_learning_rate_factor(progress: float) -> float:
    return 1 if progress < 0.2 else 0.1


@dataclass(frozen=True)
class RetinexSettings(Settings):
    relighting: bool = False  # coloured light, whole frames, coordinates, five levels, joint tuning

    def get_implied_overrides(self, overrides: Mapping[str, object]) -> dict[str, object]:
        implied = super().get_implied_overrides(overrides)
        if overrides.get("relighting"):
            implied |= {"inference_size": 0, "mirror": True, "flips": False}
        return implied


class RetinexNet(Relighter):
    """Reflectance times a new, one-channel illumination; a low-light method."""

    tracks = frozenset({1})
    defaults = RetinexSettings(
        size=1024,
        inference_size=1024,
        width=64,
        batch_size=16,
        learning_rate=1e-3,
        epochs=100,
        sources="track1",
        mirror=False,
        flips=True,
    )
    quick = {"width": 16, "steps": 500}
    settings: RetinexSettings

    def __init__(self, settings: RetinexSettings, track: int) -> None:
        super().__init__(settings, track)
        self.decompose = DecomNet(settings.width)
        if settings.relighting:
            self.enhance = EnhanceNet(settings.width, in_channels=6, out_channels=3, level_count=5)
        else:
            self.enhance = EnhanceNet(settings.width)
        initialise_convolutions(self, nn.init.xavier_uniform_, bias=0)

    def _predict_components(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reflectance of `source` and its new illumination."""
        reflectance, illumination = self.decompose(source)
        features = concat_channels(reflectance, illumination)
        if self.settings.relighting:
            features = append_coordinates(features)
        return reflectance, self.enhance(features)

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        reflectance, illumination = self._predict_components(source)
        return reflectance * illumination

    def _compute_decomposition_losses(self, batch: Batch, memo: Batch) -> Losses:
        source = batch["source"]
        target = batch["target"]
        source_reflectance, source_light = self.decompose(source)
        target_reflectance, target_light = self.decompose(target)

        def compute_reconstruction_loss(for_source: Tensor, for_target: Tensor) -> Tensor:
            source_loss = compute_l1_loss(for_source * source_light, source)
            return source_loss + compute_l1_loss(for_target * target_light, target)

        reconstruction = compute_reconstruction_loss(source_reflectance, target_reflectance)
        crossed = compute_reconstruction_loss(target_reflectance, source_reflectance)
        source_smoothness = compute_smoothness_loss(source_light, source_reflectance)
        target_smoothness = compute_smoothness_loss(target_light, target_reflectance)
        return {
            "reconstruction": reconstruction,
            "crossed": 0.001 * crossed,
            "smoothness": 0.1 * (source_smoothness + target_smoothness),
            "reflectance": 0.01 * compute_l1_loss(source_reflectance, target_reflectance),
        }

    def _compute_enhancement_losses(self, batch: Batch, memo: Batch) -> Losses:
        reflectance, illumination = self._predict_components(batch["source"])
        smoothness_weight = 0.1 if self.settings.relighting else 3
        return {
            "l1": compute_l1_loss(reflectance * illumination, batch["target"]),
            "smoothness": smoothness_weight * compute_smoothness_loss(illumination, reflectance),
        }

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        updates = [
            Update("decompose", (self.decompose,), self._compute_decomposition_losses, self.adam()),
            Update("enhance", (self.enhance,), self._compute_enhancement_losses, self.adam()),
        ]
        if self.settings.relighting:
            samples = Pairs(data, self.settings)
            updates.append(Update("joint", (self,), self._compute_enhancement_losses, self.adam()))
        else:
            samples = Pairs(data, self.settings, RandomCrop(_PATCH_SIZE))
        return [
            self.stage(update.name, samples, update, schedule=_get_learning_rate_factor)
            for update in updates
        ]
