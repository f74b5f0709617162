"""DRNIR, after the description of the IPCV_IITM entry."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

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
from relightbench.runner.samples import Labelled, create_relighting_samples
from relightbench_baselines.common.backbones import RESNET18
from relightbench_baselines.common.classifiers import (
    Classifier,
)
from relightbench_baselines.common.colour import convert_lab_to_rgb, convert_rgb_to_lab
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    append_norm_relu,
    concat_channels,
    create_basic_block,
    create_conv,
    create_output_conv,
    resize_features,
    tile_vectors,
)
from relightbench_baselines.common.losses import compute_l1_loss, compute_mse_loss
from relightbench_baselines.common.schedules import create_halving_schedule


class Hourglass(TensorModule):
    """Maps images, and any N x `code_size` light codes, to a three-channel image."""

    def __init__(self, width: int, in_channels: int, code_size: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 8 * width]
        self.stem = Sequential(
            nn.PixelUnshuffle(2),
            append_norm_relu(create_conv(4 * in_channels, width), nn.BatchNorm2d),
        )
        self.skips = nn.ModuleList(
            create_basic_block(channels, channels) for channels in widths[:-1]
        )
        self.down = nn.ModuleList(create_basic_block(*pair) for pair in pairwise(widths))
        self.bottom = Sequential(
            append_norm_relu(create_conv(widths[-1] + code_size, widths[-1], 1), nn.BatchNorm2d),
            create_basic_block(widths[-1], widths[-1]),
        )
        self.up = nn.ModuleList(
            create_basic_block(3 * channels, channels) for channels in widths[2::-1]
        )
        self.head = Sequential(create_output_conv(width, 12), nn.PixelShuffle(2))

    def forward(self, image: Tensor, *codes: Tensor) -> Tensor:
        features = self.stem(image)
        skips = []
        for skip_block, down in zip(self.skips, self.down, strict=True):
            skips.append(skip_block(features))
            features = down(functional.max_pool2d(features, 2))
        tiled_codes = [tile_vectors(code, features) for code in codes]
        features = self.bottom(concat_channels(features, *tiled_codes))
        for up, skip in zip(self.up, reversed(skips), strict=True):
            features = up(concat_channels(skip, resize_features(features, skip, "nearest")))
        return self.head(features)


@dataclass(frozen=True)
class DrnirSettings(Settings):
    backbone: str = RESNET18  # of track 3's light estimator
    illumination_weight: float = 0.1


class DRNIR(Relighter):
    """A residual hourglass in CIELAB; on track 3, with an illumination-feature loss."""

    tracks = frozenset({1, 3})
    size_multiple = 16
    defaults = DrnirSettings(batch_size=8, steps=30_000, sources="track1")
    quick = {"width": 16, "steps": 900, "illumination_weight": 0.01}
    settings: DrnirSettings

    def __init__(self, settings: DrnirSettings, track: int) -> None:
        super().__init__(settings, track)
        if self.task.has_guide:
            self.estimator = Classifier(settings.backbone)
            code_size = self.estimator.backbone.channels[-1]
            self.hourglass = Hourglass(settings.width, in_channels=6, code_size=code_size)
        else:
            self.hourglass = Hourglass(settings.width, in_channels=3, code_size=0)

    def _predict_lab(self, source: Tensor, guide: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the prediction in CIELAB, and the illumination features of any guide."""
        if guide is None:
            return self.hourglass(convert_rgb_to_lab(source)), None
        code = self.estimator.backbone(guide)
        images = concat_channels(convert_rgb_to_lab(source), convert_rgb_to_lab(guide))
        return self.hourglass(images, code), code

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        lab, _ = self._predict_lab(source, guide)
        return convert_lab_to_rgb(lab)

    def _compute_losses(self, distance: str, batch: Batch, memo: Batch) -> Losses:
        """`distance` is "l1" or "l2"."""
        lab, guide_code = self._predict_lab(batch["source"], batch.get("guide"))
        compute_distance = compute_l1_loss if distance == "l1" else compute_mse_loss
        losses = {distance: compute_distance(lab, convert_rgb_to_lab(batch["target"]))}
        if guide_code is not None:
            code = self.estimator.backbone(convert_lab_to_rgb(lab).clamp(0, 1))
            weight = self.settings.illumination_weight
            losses["illumination"] = weight * compute_l1_loss(code, guide_code)
        return losses

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        samples = create_relighting_samples(self.track, data, self.settings)
        stages = []
        if self.task.has_guide:
            update = self.estimator.create_update(self.adam())
            stages.append(self.stage("estimate", Labelled(data, self.settings), update, share=0.5))
        l1_update = Update(
            "hourglass", (self.hourglass,), partial(self._compute_losses, "l1"), self.adam()
        )
        l2_update = replace(
            l1_update,
            loss=partial(self._compute_losses, "l2"),
            optimizer=self.adam(learning_rate_factor=1 / 8),
        )
        return [
            *stages,
            self.stage("l1", samples, l1_update, schedule=create_halving_schedule(2)),
            self.stage("l2", samples, l2_update, share=0.25),
        ]
