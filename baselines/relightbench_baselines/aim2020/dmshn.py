"""DMSHN, the Hertz entry, with the layers of the dehazing code that it builds on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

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
from relightbench_baselines.common.backbones import VGG16, VggFeatures
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    create_conv,
    create_output_conv,
    create_residual_block,
    resize_features,
)
from relightbench_baselines.common.losses import (
    compute_l1_loss,
    compute_mse_loss,
    compute_ssim_loss,
    compute_total_variation,
)
from relightbench_baselines.common.schedules import create_exponential_schedule

_DOWNSAMPLING_FACTORS = (4, 2, 1)


def _create_block_pair(channels: int) -> Sequential:
    return Sequential(create_residual_block(channels), create_residual_block(channels))


def _create_encoder(width: int) -> Sequential:
    return Sequential(
        create_conv(3, width),
        _create_block_pair(width),
        create_conv(width, 2 * width, stride=2),
        _create_block_pair(2 * width),
        create_conv(2 * width, 4 * width, stride=2),
        _create_block_pair(4 * width),
    )


def _create_decoder(width: int) -> Sequential:
    return Sequential(
        _create_block_pair(4 * width),
        nn.ConvTranspose2d(4 * width, 2 * width, 4, stride=2, padding=1),
        _create_block_pair(2 * width),
        nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
        _create_block_pair(width),
        create_output_conv(width),
    )


class Hierarchy(TensorModule):
    """An auto-encoder at each of three scales, coarsest first, on images from -0.5 to 0.5."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(_create_encoder(width) for _ in _DOWNSAMPLING_FACTORS)
        self.decoders = nn.ModuleList(_create_decoder(width) for _ in _DOWNSAMPLING_FACTORS)

    def forward(self, image: Tensor) -> Tensor:
        codes: list[Tensor] = []
        outputs: list[Tensor] = []
        levels = zip(_DOWNSAMPLING_FACTORS, self.encoders, self.decoders, strict=True)
        for factor, encoder, decoder in levels:
            scaled = resize_features(image, [side // factor for side in image.shape[-2:]])
            code = encoder(scaled + resize_features(outputs[-1], scaled) if outputs else scaled)
            outputs.append(decoder(code + resize_features(codes[-1], code) if codes else code))
            codes.append(code)
        return outputs[-1]


@dataclass(frozen=True)
class DmshnSettings(Settings):
    stacked: bool = False  # two hierarchies in series, trained with L2 first: DSRN
    vgg_layer: int = 29  # an index into VGG-16's `features`; 29 is the last ReLU


class DMSHN(Relighter):
    """Deep Multi-Scale Hierarchical Network; stacked twice, it is DSRN."""

    tracks = frozenset({1})
    size_multiple = 16
    defaults = DmshnSettings(
        inference_size=1024,
        batch_size=2,
        epochs=400,
        sources="track1",
        mirror=False,
    )
    quick = {"width": 8, "vgg_layer": 3, "mirror": True, "learning_rate": 1e-3}
    settings: DmshnSettings

    def __init__(self, settings: DmshnSettings, track: int) -> None:
        super().__init__(settings, track)
        hierarchy_count = 2 if settings.stacked else 1
        self.hierarchies = Sequential(*(Hierarchy(settings.width) for _ in range(hierarchy_count)))

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        return self.hierarchies(source - 0.5).float() + 0.5

    def _compute_warmup_losses(self, batch: Batch, memo: Batch) -> Losses:
        return {"l2": compute_mse_loss(self.relight(batch["source"], None), batch["target"])}

    def _compute_losses(self, vgg: VggFeatures, batch: Batch, memo: Batch) -> Losses:
        prediction = self.relight(batch["source"], None)
        target = batch["target"]
        return {
            "l1": compute_l1_loss(prediction, target),
            "ssim": 0.005 * compute_ssim_loss(prediction, target),
            "vgg": 0.006 * compute_mse_loss(vgg(prediction)[0], vgg(target)[0]),
            "variation": 2e-8 * compute_total_variation(prediction),
        }

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        vgg = VggFeatures(VGG16, [self.settings.vgg_layer])
        samples = Pairs(data, self.settings)
        stages = []
        if self.settings.stacked:
            update = Update("dmshn", (self,), self._compute_warmup_losses, self.adam())
            stages.append(self.stage("l2", samples, update, share=0.25))
        update = Update(
            "dmshn", (self,), partial(self._compute_losses, vgg), self.adam(), uses=(vgg,)
        )
        schedule = create_exponential_schedule(0.5)
        return [*stages, self.stage("relight", samples, update, schedule=schedule)]
