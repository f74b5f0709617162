"""DEDNet, after the description of the AiRiA_CG entry."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from relightbench.runner.api import Relighter, Settings, Stage, TrainingImages, Update
from relightbench.runner.samples import Labelled, Pairs, Triples
from relightbench_baselines.common.backbones import RESNET18
from relightbench_baselines.common.classifiers import (
    Classifier,
)
from relightbench_baselines.common.layers import (
    Sequential,
    SqueezeExcite,
    concat_channels,
    create_conv,
    resize_features,
)
from relightbench_baselines.common.losses import create_l1_loss
from relightbench_baselines.unet import Decoder, Encoder


@dataclass(frozen=True)
class DednetSettings(Settings):
    backbone: str = "resnext50_32x4d.a1h_in1k"


class DEDNet(Relighter):
    """Dual encoders, pre-trained on tracks 1 and 2, joined through squeeze-and-excitation."""

    tracks = frozenset({3})
    size_multiple = 16
    defaults = DednetSettings()
    quick = {"width": 8, "backbone": RESNET18, "steps": 700}

    def __init__(self, settings: DednetSettings, track: int) -> None:
        super().__init__(settings, track)
        self.content = Encoder(settings.width)
        self.estimator = Classifier(settings.backbone, multi_scale=True)
        guide_widths = self.estimator.backbone.channels
        self.filters = nn.ModuleList(
            Sequential(SqueezeExcite(guide_width), create_conv(guide_width, width, 1))
            for guide_width, width in zip(guide_widths, self.content.widths, strict=True)
        )
        self.decoder = Decoder(settings.width, width_factor=2)

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        assert guide is not None
        levels = []
        for content, guide_filter, guide_features in zip(
            self.content(source), self.filters, self.estimator.backbone(guide), strict=True
        ):
            light = resize_features(guide_filter(guide_features), content, "nearest")
            levels.append(concat_channels(content, light))
        return self.decoder(levels)

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        data.require_classes()
        settings = self.settings
        pretraining_decoder = Decoder(settings.width)
        content_update = Update(
            "content",
            trains=(self.content, pretraining_decoder),
            loss=create_l1_loss(lambda source, _: pretraining_decoder(self.content(source))),
            optimizer=self.adam(),
        )
        guide_update = self.estimator.create_update(self.adam())
        relight_update = Update(
            "dednet",
            trains=(self.content, self.filters, self.decoder),
            loss=create_l1_loss(self.relight),
            optimizer=self.adam(),
        )
        return [
            self.stage("content", Pairs(data, settings), content_update, share=0.25),
            self.stage("guide", Labelled(data, settings), guide_update, share=0.5),
            self.stage("relight", Triples(data, settings), relight_update),
        ]
