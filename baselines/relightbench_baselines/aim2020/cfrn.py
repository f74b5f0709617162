"""CFRN, after the description of the lyl entry."""

from collections.abc import Iterable, Sequence
from typing import Any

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
from relightbench.runner.samples import create_relighting_samples
from relightbench_baselines.common.layers import (
    Sequential,
    SqueezeExcite,
    append_coordinates,
    append_norm_relu,
    concat_channels,
    create_conv,
    create_output_conv,
    create_residual_block,
    initialise_to_zero,
    resize_features,
    tile_vectors,
)
from relightbench_baselines.common.losses import (
    compute_l1_loss,
)

_DOWNSAMPLING_FACTORS = (4, 2, 1)


class _CoarseLevel(nn.Module):
    def __init__(self, width: int, code_size: int) -> None:
        super().__init__()
        self.body = Sequential(
            create_conv(8 + code_size, width), *(create_residual_block(width) for _ in range(4))
        )
        self.head = Sequential(initialise_to_zero(create_output_conv(width)))


class _FineLevel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.shallow = append_norm_relu(create_conv(3, width))
        self.body = Sequential(
            create_conv(2 * width + 3, width, 1),
            *(create_residual_block(width, SqueezeExcite(width)) for _ in range(4)),
            initialise_to_zero(create_output_conv(width)),
        )


class CFRN(Relighter):
    """Coarse-to-Fine Relighting Net, with channel attention and a loss at each level."""

    tracks = frozenset({1, 3})
    size_multiple = 4
    defaults = Settings(size=256, width=64, batch_size=16, steps=20_000)
    quick = {"width": 16, "steps": 500}

    def __init__(self, settings: Settings, track: int) -> None:
        super().__init__(settings, track)
        width = settings.width
        code_size = width if self.task.has_guide else 0
        self.coarse = nn.ModuleList(_CoarseLevel(width, code_size) for _ in _DOWNSAMPLING_FACTORS)
        self.fine = nn.ModuleList(_FineLevel(width) for _ in _DOWNSAMPLING_FACTORS)
        if self.task.has_guide:
            units = (
                append_norm_relu(create_conv(channels, width, stride=2), nn.BatchNorm2d)
                for channels in (5, width, width, width)
            )
            self.guide_encoder = Sequential(*units)

    def _predict_pyramid(self, source: Tensor, guide: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """Return the coarse and the fine prediction at each scale, smallest first."""
        codes = []
        if guide is not None:
            codes.append(self.guide_encoder(append_coordinates(guide)).mean((2, 3)))
        outputs: list[tuple[Tensor, Tensor]] = []
        levels: Iterable[tuple[int, Any, Any]] = zip(
            _DOWNSAMPLING_FACTORS, self.coarse, self.fine, strict=True
        )
        for factor, coarse_level, fine_level in levels:
            image = functional.avg_pool2d(source, factor)
            previous = resize_features(outputs[-1][0], image) if outputs else image
            inputs = concat_channels(
                image, previous, *(tile_vectors(code, image) for code in codes)
            )
            features = coarse_level.body(append_coordinates(inputs))
            coarse = image + coarse_level.head(features)
            correction = fine_level.body(
                concat_channels(features, coarse, fine_level.shallow(image))
            )
            outputs.append((coarse, image + correction))
        return outputs

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        _, fine = self._predict_pyramid(source, guide)[-1]
        return fine

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        losses = {}
        predictions = self._predict_pyramid(batch["source"], batch.get("guide"))
        for factor, (coarse, fine) in zip(_DOWNSAMPLING_FACTORS, predictions, strict=True):
            target = functional.avg_pool2d(batch["target"], factor)
            losses[f"1:{factor}"] = compute_l1_loss(coarse, target) + compute_l1_loss(fine, target)
        return losses

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        samples = create_relighting_samples(self.track, data, self.settings)
        fine_update = Update("fine", (self.fine,), self._compute_losses, self.adam())
        whole_update = Update("whole", (self,), self._compute_losses, self.adam())
        return [
            self.stage("fine", samples, fine_update, share=0.2),
            self.stage("whole", samples, whole_update),
        ]
