"""I-ResNet, following the YorkU entry's released code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from relightbench.benchmarks.vidit import convert_class_to_kelvin
from relightbench.runner.api import (
    Stage,
    TrainingImages,
)
from relightbench.runner.samples import Labelled
from relightbench_baselines.common.augmentations import (
    RandomShift,
    jitter_white_balance,
)
from relightbench_baselines.common.classifiers import (
    CLASS_COUNTS,
    CLASSIFIER_QUICK_OVERRIDES,
    Classifier,
    Ensemble,
    FoldSettings,
)
from relightbench_baselines.common.layers import (
    resize_features,
)


def compute_uv_histogram(image: Tensor, bin_count: int) -> Tensor:
    """Compute the histogram of each channel's log-ratios to the other two, from -3.2 to 3.2.

    Args:
        image: N x 3 x H x W from 0 to 1. A pixel is weighted by its norm, and ignored if any of
            its channels is 0.
        bin_count: The number of bins along each axis.

    Returns:
        N x 3 x `bin_count` x `bin_count`: 100 times the square root of each bin's fraction.
    """
    pixels = image.flatten(2)
    weights = torch.linalg.vector_norm(pixels, dim=1) * (pixels > 0).all(1)
    red, green, blue = pixels.clamp(min=1e-6).log().unbind(1)
    log_ratios = torch.stack(
        [red - green, green - red, blue - red, red - blue, green - blue, blue - green], -1
    )
    bins = ((log_ratios + 3.2) * bin_count / 6.4).round().long().unflatten(-1, (2, 3))
    is_inside = ((bins >= 0) & (bins < bin_count)).all(2)
    u, v = bins.clamp(0, bin_count - 1).unbind(2)
    image_indices = torch.arange(len(image), device=image.device)[:, None, None]
    indices = (image_indices, u * bin_count + v, torch.arange(3, device=image.device))
    # Unlike scatter_add, index_put_ is deterministic on CUDA in every mode.
    histogram = pixels.new_zeros(len(image), bin_count**2, 3)
    histogram.index_put_(indices, weights[..., None] * is_inside, accumulate=True)
    fractions = histogram / histogram.sum(1, keepdim=True).clamp(min=1e-12)
    return (fractions.sqrt() * 100).view(-1, bin_count, bin_count, 3).permute(0, 3, 1, 2)


class _Member(Classifier):
    """Classifies the temperature from a histogram, or the direction from a resized image."""

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        side = image.shape[-1] * 224 // 256
        if self.name == "temperature":
            return super().forward(compute_uv_histogram(image, side))
        return super().forward(resize_features(image, (side, side)))


@dataclass(frozen=True)
class IResNetSettings(FoldSettings):
    adam: bool = False  # as the report says; the released code uses SGD


class IResNet(Ensemble):
    """ResNet-18 ensembles: on the image for direction, on RGB-uv histograms for temperature."""

    defaults = IResNetSettings(size=256, batch_size=14, folds=10, models=10)
    quick = CLASSIFIER_QUICK_OVERRIDES | {"models": 1, "adam": True}
    settings: IResNetSettings

    def __init__(self, settings: IResNetSettings, track: int) -> None:
        members = [
            _Member(settings.backbone, [task])
            for _ in range(settings.models)
            for task in CLASS_COUNTS
        ]
        super().__init__(settings, track, members)

    def estimate(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the members' majority direction and their mean temperature."""
        probabilities = self.compute_probabilities(image)
        votes = functional.one_hot(probabilities["direction"].argmax(2), CLASS_COUNTS["direction"])
        temperature = probabilities["temperature"].argmax(2).float().mean(0)
        return 45 * votes.sum(0).argmax(1), convert_class_to_kelvin(temperature)

    def _create_sgd(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.SGD(parameters, self.settings.learning_rate, momentum=0.9, fused=True)

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        optimizer = self.adam() if self.settings.adam else self._create_sgd
        stages = []
        for index, member in enumerate(self.members):
            fold_index = index // len(CLASS_COUNTS)
            subset, _ = data.fold(fold_index, self.settings.folds)
            if member.name == "direction":
                samples = Labelled(
                    subset, self.settings, jitter_white_balance, RandomShift(50 / 224)
                )
            else:
                samples = Labelled(subset, self.settings)
            update = member.create_update(optimizer)
            stages.append(self.stage(f"{member.name} {fold_index}", samples, update))
        return stages
