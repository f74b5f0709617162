"""NRUNet, following the YorkU entry's released code."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench import RelightbenchError
from relightbench.benchmarks.vidit import KELVINS
from relightbench.runner.api import (
    Pixels,
    Relighter,
    Samples,
    Settings,
    Stage,
    TrainingImages,
    Update,
    resize_images,
)
from relightbench.runner.samples import Pairs, Triples
from relightbench_baselines.common.augmentations import RandomCrop, jitter_white_balance
from relightbench_baselines.common.channels_last import InstanceNorm
from relightbench_baselines.common.colour import (
    convert_rgb_to_grey,
)
from relightbench_baselines.common.layers import (
    NormFactory,
    Sequential,
    TensorModule,
    concat_channels,
    create_double_conv,
    create_output_conv,
    resize_features,
)
from relightbench_baselines.common.losses import create_l1_loss
from relightbench_baselines.common.schedules import create_halving_schedule

_FIXED_GUIDE_COUNT = 6


def _create_encoder(widths: Sequence[int], image_count: int, norm: NormFactory) -> nn.ModuleList:
    """Return levels that, after the first, take the features of `image_count` encoders."""
    levels = nn.ModuleList([create_double_conv(3, widths[0], norm)])
    for in_channels, out_channels in pairwise(widths):
        levels.append(create_double_conv(image_count * in_channels, out_channels, norm))
    return levels


class MultiEncoderUNet(TensorModule):
    """A U-Net with an encoder for each image; the first also takes the others' features."""

    def __init__(self, width: int, image_count: int, norm: NormFactory) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 2, 4, 8, 8)]
        self.main = _create_encoder(widths, image_count, norm)
        self.others = nn.ModuleList(
            _create_encoder(widths, 1, norm) for _ in range(image_count - 1)
        )
        self.merge = Sequential()
        if image_count > 1:
            self.merge = create_double_conv(image_count * widths[-1], widths[-1], norm)
        self.decoder = nn.ModuleList(
            create_double_conv(2 * channels, out_channels, hidden_channels=channels)
            for channels, out_channels in pairwise([*widths[3::-1], width])
        )
        self.head = Sequential(create_output_conv(width, kernel_size=1))

    def forward(self, features: Tensor, *others: Tensor) -> Tensor:
        skips = []
        for index, level in enumerate(self.main):
            if index:
                features = functional.max_pool2d(concat_channels(features, *others), 2)
                others = tuple(functional.max_pool2d(other, 2) for other in others)
            features = level(features)
            skips.append(features)
            others = tuple(
                encoder.get_submodule(str(index))(other)
                for encoder, other in zip(self.others, others, strict=True)
            )
        features = self.merge(concat_channels(skips.pop(), *others))
        for level, skip in zip(self.decoder, reversed(skips), strict=True):
            upsampled = resize_features(features, skip, align_corners=True)
            features = level(concat_channels(skip, upsampled))
        return self.head(features)


def _apply_box_filter(image: Tensor) -> Tensor:
    return functional.avg_pool2d(image, 3, stride=1, padding=1, count_include_pad=False)


def upsample_with_guided_filter(prediction: Tensor, source: Tensor) -> Tensor:
    """Fit `prediction` as a local linear function of the source's luma (He and Sun, 2015).

    Args:
        prediction: N x 3 x h x w.
        source: N x 3 x H x W from 0 to 1, and larger.

    Returns:
        That function of the full-size luma, N x 3 x H x W.
    """
    luma = convert_rgb_to_grey(source)
    guide = resize_images(luma, prediction.shape[-2:])
    guide_mean = _apply_box_filter(guide)
    prediction_mean = _apply_box_filter(prediction)
    covariance = _apply_box_filter(guide * prediction) - guide_mean * prediction_mean
    slope = covariance / (_apply_box_filter(guide * guide) - guide_mean**2 + 1e-4)
    offset = prediction_mean - slope * guide_mean
    return resize_features(slope, source) * luma + resize_features(offset, source)


def _compute_mean_image(images: list[Pixels]) -> Pixels:
    return np.asarray(np.rint(np.mean(images, axis=0)), np.uint8)


@dataclass(frozen=True)
class NrunetSettings(Settings):
    ensemble: bool = True
    keep_black: bool = True  # pixels that are black in the input stay black

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sources != "all":
            raise RelightbenchError(
                "nrunet learns from each scene under many lights, so it needs sources=all "
                f"and cannot train on pairs alone; got sources={self.sources}"
            )


class NRUNet(Relighter):
    """Norm-Relighting-U-Net: relights from the input and a uniformly lit estimate of it."""

    tracks = frozenset({1, 3})
    size_multiple = 16
    defaults = NrunetSettings(size=256, batch_size=8, epochs=150)
    quick = {"width": 8, "steps": 400}
    settings: NrunetSettings
    guides: Tensor

    def __init__(self, settings: NrunetSettings, track: int) -> None:
        super().__init__(settings, track)
        width = settings.width
        self.normaliser = MultiEncoderUNet(width, 1, InstanceNorm)
        self.first = MultiEncoderUNet(width, 3 if self.task.has_guide else 2, nn.BatchNorm2d)
        self.second = MultiEncoderUNet(width, 3, nn.BatchNorm2d) if settings.ensemble else None
        guide_count = _FIXED_GUIDE_COUNT if settings.ensemble and not self.task.has_guide else 0
        self.register_buffer("guides", torch.zeros(guide_count, 3, settings.size, settings.size))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Accept guides of another `size`; `relight` resizes them to its source."""
        guides = state_dict.get(prefix + "guides")
        if guides is not None and guides.shape[-2:] != self.guides.shape[-2:]:
            self.guides = self.guides.new_zeros(*self.guides.shape[:2], *guides.shape[-2:])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def fit(self, data: TrainingImages) -> None:
        """Store the first training scenes under the target light, as the ensemble's guides."""
        for index, guide in enumerate(self.guides):
            pixels = data.under(data.lighting.target)(index % len(data.scene_indices))
            image = torch.tensor(np.asarray(pixels)).permute(2, 0, 1) / 255
            guide.copy_(resize_images(image[None], guide.shape[-2:])[0])

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        inputs = source, self.normaliser(source)
        prediction = self.first(*inputs) if guide is None else self.first(*inputs, guide)
        if self.second is None:
            return prediction
        if guide is None:
            guides = resize_features(self.guides, source)[:, None].expand(-1, *source.shape)
        else:
            guides = guide[None]
        guided_predictions = torch.stack([self.second(*inputs, images) for images in guides])
        return (prediction + guided_predictions.mean(0)) / 2

    @property
    def upsampling_method(self) -> str:
        return "ratio" if self.settings.enlargement == "ratio" else "guided filter"

    def enlarge(self, relit: Tensor, source: Tensor) -> Tensor:
        if self.settings.enlargement == "ratio":
            return super().enlarge(relit, source)
        half_size = [(side + 1) // 2 for side in relit.shape[-2:]]
        upsampled = upsample_with_guided_filter(resize_images(relit, half_size), source)
        if self.settings.keep_black:
            return upsampled * (source.amax(1, keepdim=True) > 0)
        return upsampled

    def _create_stage(
        self, name: str, network: MultiEncoderUNet, samples: Samples, share: int = 1
    ) -> Stage:
        def run_network(source: Tensor, guide: Tensor | None) -> Tensor:
            inputs = [source]
            if network is not self.normaliser:
                inputs.append(self.normaliser(source))
            if guide is not None:
                inputs.append(guide)
            return network(*inputs)

        update = Update(name, (network,), create_l1_loss(run_network), self.adam(weight_decay=1e-5))
        return self.stage(name, samples, update, schedule=create_halving_schedule(2), share=share)

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        settings = self.settings
        # Lights without a temperature all have one colour.
        daylights = [
            light
            for light in data.get_all_lights()
            if getattr(light, "kelvin", KELVINS[-1]) == KELVINS[-1]
        ]
        uniformly_lit = data.derived("daylight-mean", daylights, _compute_mean_image)
        normaliser_samples = Pairs(data, settings, jitter_white_balance, target=uniformly_lit)
        first_samples: Samples
        if self.task.has_guide:
            first_samples = Triples(data, settings)
            large_images = data.with_size(2 * settings.training_side)
            second_samples = Triples(large_images, settings, RandomCrop(settings.training_side))
        else:
            base_values = {field.name: getattr(settings, field.name) for field in fields(Settings)}
            pair_settings = replace(Settings(**base_values), sources="track1")
            first_samples = Pairs(data, pair_settings, jitter_white_balance)
            second_samples = Triples(data, settings)
        # The entry's track 1 epoch held ten white-balance variants of each pair.
        share = 1 if self.task.has_guide or settings.steps else 10
        stages = [
            self._create_stage("normalise", self.normaliser, normaliser_samples),
            self._create_stage("relight", self.first, first_samples, share),
        ]
        if self.second:
            stages.append(self._create_stage("ensemble", self.second, second_samples))
        return stages
