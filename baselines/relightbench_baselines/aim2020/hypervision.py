"""The multilevel hyper vision net, after the description of the Image Lab entry."""

from collections.abc import Sequence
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
from relightbench.runner.samples import Pairs
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    append_coordinates,
    append_norm_relu,
    concat_channels,
    create_basic_block,
    create_bottleneck_mlp,
    create_conv,
    create_output_conv,
    resize_features,
)
from relightbench_baselines.common.losses import compute_l1_loss
from relightbench_baselines.common.schedules import create_exponential_schedule


class Res2Net(TensorModule):
    """Four groups of channels, each filtered together with the one before (Gao et al., 2019)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        group_width = max(1, channels // 4)
        self.split = append_norm_relu(create_conv(channels, 4 * group_width, 1), nn.BatchNorm2d)
        self.filters = nn.ModuleList(
            append_norm_relu(create_conv(group_width, group_width), nn.BatchNorm2d)
            for _ in range(3)
        )
        self.fuse = Sequential(create_conv(4 * group_width, channels, 1), nn.BatchNorm2d(channels))

    def forward(self, features: Tensor) -> Tensor:
        first_group, *groups = self.split(features).chunk(4, dim=1)
        outputs: list[Tensor] = []
        for layer, group in zip(self.filters, groups, strict=True):
            outputs.append(layer(group + outputs[-1] if outputs else group))
        return (features + self.fuse(concat_channels(first_group, *outputs))).relu()


class CBAM(TensorModule):
    """Attention over channels, then over positions (Woo et al., 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel = create_bottleneck_mlp(channels, 8)
        self.spatial = Sequential(create_conv(2, 1, 7))

    def forward(self, features: Tensor) -> Tensor:
        logits = self.channel(features.mean((2, 3))) + self.channel(features.amax((2, 3)))
        features = features * logits.sigmoid()[..., None, None]
        pooled = concat_channels(features.mean(1, keepdim=True), features.amax(1, keepdim=True))
        return features * self.spatial(pooled).sigmoid()


class _DecoderLevel(TensorModule):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.enlarge = Sequential(create_conv(in_channels, 4 * channels, 1), nn.PixelShuffle(2))
        self.attend = CBAM(channels)
        self.blocks = Sequential(
            append_norm_relu(create_conv(3 * channels, channels, 1), nn.BatchNorm2d),
            Res2Net(channels),
            Res2Net(channels),
        )

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        return self.blocks(concat_channels(skip, self.attend(skip), self.enlarge(features)))


class HyperVision(Relighter):
    """Res2Net blocks, CBAM on the skips, and a supervised output at each decoder level."""

    tracks = frozenset({1})
    size_multiple = 32
    defaults = Settings(
        size=256,
        width=16,
        batch_size=8,
        learning_rate=1e-3,
        epochs=500,
        sources="track1",
    )
    quick = {"width": 8, "steps": 500}

    def __init__(self, settings: Settings, track: int) -> None:
        super().__init__(settings, track)
        widths = [settings.width * factor for factor in (1, 2, 4, 8, 8, 8)]
        self.encoder = nn.ModuleList()
        for index, (in_channels, channels) in enumerate(pairwise([5, *widths])):
            conv = create_conv(in_channels, channels, stride=2 if index else 1)
            blocks = [
                Res2Net(channels) if index < 4 else create_basic_block(channels, channels)
                for _ in range(2)
            ]
            self.encoder.append(Sequential(append_norm_relu(conv, nn.BatchNorm2d), *blocks))
        self.decoder = nn.ModuleList(
            _DecoderLevel(in_channels + (3 if index else 0), channels)
            for index, (in_channels, channels) in enumerate(pairwise(widths[::-1]))
        )
        self.sides = nn.ModuleList(create_output_conv(channels) for channels in widths[4:0:-1])
        fused_channels = 3 * len(self.sides) + settings.width
        self.gather = Sequential(CBAM(fused_channels), create_output_conv(fused_channels))
        self.last = create_output_conv(3)
        nn.init.dirac_(self.last.weight)

    def _predict_pyramid(self, source: Tensor) -> list[Tensor]:
        """Return the side outputs, coarsest first, and then the full-size prediction."""
        features = append_coordinates(source)
        skips = []
        for level in self.encoder:
            features = level(features)
            skips.append(features)
        corrections = []
        for index, (level, skip) in enumerate(zip(self.decoder, skips[-2::-1], strict=True)):
            features = level(features, skip)
            if index < len(self.sides):
                corrections.append(self.sides[index](features))
                features = concat_channels(features, corrections[-1])
        upsampled = [resize_features(correction, source) for correction in corrections]
        prediction = self.last(source + self.gather(concat_channels(features, *upsampled)))
        side_outputs = [
            correction + functional.max_pool2d(source, source.shape[-1] // correction.shape[-1])
            for correction in corrections
        ]
        return [*side_outputs, prediction]

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        return self._predict_pyramid(source)[-1]

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        losses = {}
        for index, prediction in enumerate(reversed(self._predict_pyramid(batch["source"]))):
            target = functional.avg_pool2d(batch["target"], 2**index)
            losses[f"1:{2**index}"] = compute_l1_loss(prediction, target)
        return losses

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        samples, held_out = (Pairs(subset, self.settings) for subset in data.fold(0, 3))
        update = Update("hypervision", (self,), self._compute_losses, self.adam())
        schedule = create_exponential_schedule(0.01)
        return [self.stage("relight", samples, update, schedule=schedule, held_out=held_out)]
