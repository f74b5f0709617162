"""SA-AE, after the description of the NPU-CVPG entry, with the layers of PNRNet's estimator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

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
from relightbench.runner.samples import Triples
from relightbench_baselines.common.channels_last import InstanceNorm
from relightbench_baselines.common.classifiers import (
    CLASS_COUNTS,
    compute_cross_entropies,
    encode_one_hot,
)
from relightbench_baselines.common.layers import (
    Residual,
    Sequential,
    TensorModule,
    Upsample,
    concat_channels,
    create_conv,
    create_double_conv,
    create_output_conv,
    tile_vectors,
)
from relightbench_baselines.common.losses import compute_l1_loss, compute_ssim_loss


def _create_block(in_channels: int, hidden_channels: int, out_channels: int) -> Residual:
    norm = partial(InstanceNorm, affine=True)
    body = create_double_conv(in_channels, out_channels, norm, hidden_channels=hidden_channels)
    return Residual(body, shortcut=create_conv(in_channels, out_channels, 1))


def _create_mlp(in_features: int, out_features: int) -> Sequential:
    return Sequential(
        nn.Linear(in_features, 64, bias=False), nn.PReLU(), nn.Linear(64, out_features, bias=False)
    )


class SelfAttention(TensorModule):
    """The self-attention layer of SAGAN (Zhang et al., 2019)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = create_conv(channels, channels // 8, 1)
        self.key = create_conv(channels, channels // 8, 1)
        self.value = create_conv(channels, channels, 1)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, features: Tensor) -> Tensor:
        query, key, value = (
            layer(features).flatten(2) for layer in (self.query, self.key, self.value)
        )
        attended: Tensor = (query.mT @ key).softmax(2) @ value.mT
        return features + (self.gain * attended.mT.reshape(features.shape)).to(features.dtype)


@dataclass(frozen=True)
class SaaeSettings(Settings):
    ssim_weight: float = 1.0
    class_weight: float = 0.1


class SAAE(Relighter):
    """Self-Attention AutoEncoder, which classifies the guide's light; the winner of track 3."""

    tracks = frozenset({3})
    size_multiple = 16
    defaults = SaaeSettings(width=12)
    quick = {"width": 4, "steps": 2000, "ssim_weight": 0.25}
    settings: SaaeSettings

    def __init__(self, settings: SaaeSettings, track: int) -> None:
        super().__init__(settings, track)
        widths = [2 * settings.width << level for level in range(5)]
        hidden_widths = [settings.width, *(channels * 3 // 4 for channels in widths[1:])]
        self.encoder = nn.ModuleList(map(_create_block, [3, *widths], hidden_widths, widths))
        self.code_size = widths[-1] // 3
        self.heads = nn.ModuleDict(
            {task: _create_mlp(self.code_size, count) for task, count in CLASS_COUNTS.items()}
        )
        self.light_to_features = Sequential(
            _create_mlp(sum(CLASS_COUNTS.values()), self.code_size), nn.ReLU()
        )
        self.enlargers = nn.ModuleList(
            Sequential(Upsample("nearest"), create_conv(2 * channels, channels, reflect=True))
            for channels in widths[3::-1]
        )
        self.decoder = nn.ModuleList(
            _create_block(2 * channels, channels * 3 // 2, channels) for channels in widths[3::-1]
        )
        self.decoder[0] = Sequential(self.decoder[0], SelfAttention(widths[3]))
        self.head = Sequential(create_output_conv(widths[0], kernel_size=1))

    def _encode_image(self, image: Tensor) -> list[Tensor]:
        levels: list[Tensor] = []
        for block in self.encoder:
            levels.append(block(functional.max_pool2d(levels[-1], 2) if levels else image))
        return levels

    def _classify_light(self, levels: list[Tensor]) -> dict[str, Tensor]:
        code = levels[-1][:, : self.code_size].mean((2, 3))
        return {task: head(code) for task, head in self.heads.items()}

    def _decode_image(self, levels: list[Tensor], labels: Sequence[Tensor]) -> Tensor:
        """Decode `levels` with the light code of `labels`: N directions and N temperatures."""
        *skips, bottom = levels
        light = concat_channels(*map(encode_one_hot, labels, CLASS_COUNTS.values()))
        code = tile_vectors(self.light_to_features(light), bottom)
        features = concat_channels(code, bottom[:, self.code_size :])
        for upsample, block in zip(self.enlargers, self.decoder, strict=True):
            features = block(concat_channels(upsample(features), skips.pop()))
        return self.head(features)

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        assert guide is not None
        logits = self._classify_light(self._encode_image(guide))
        labels = [logits[task].argmax(1) for task in CLASS_COUNTS]
        return self._decode_image(self._encode_image(source), labels)

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        levels = self._encode_image(batch["source"])
        prediction = self._decode_image(levels, [batch[f"guide_{task}"] for task in CLASS_COUNTS])
        losses = {
            "l1": compute_l1_loss(prediction, batch["target"]),
            "ssim": self.settings.ssim_weight * compute_ssim_loss(prediction, batch["target"]),
        }
        # Sources cover every light, so their labels train the classifier without encoding a guide.
        terms = compute_cross_entropies(self._classify_light(levels), batch)
        return losses | {task: self.settings.class_weight * term for task, term in terms.items()}

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        data.require_classes()
        update = Update("sa-ae", (self,), self._compute_losses, self.adam())
        return [self.stage("relight", Triples(data, self.settings), update)]
