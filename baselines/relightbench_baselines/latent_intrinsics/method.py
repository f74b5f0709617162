"""How Latent Intrinsics predicts, and its self-supervised training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from relightbench import RelightbenchError
from relightbench.runner.api import (
    Batch,
    Losses,
    Relighter,
    Settings,
    Stage,
    TrainingImages,
    Update,
)
from relightbench.runner.samples import Sample, SceneSamples
from relightbench_baselines.common.augmentations import RandomResizedCrop
from relightbench_baselines.common.colour import to_signed, to_unsigned
from relightbench_baselines.common.losses import (
    compute_l1_loss,
    compute_mse_loss,
    compute_ssim_loss,
)
from relightbench_baselines.common.optim import create_adamw_factory
from relightbench_baselines.latent_intrinsics.network import WIDTH_FACTORS, Decoder, Encoder

_OWN_INTRINSICS_PROBABILITY = 0.1
_MIN_CROP_AREA = 0.2
_DISTORTION = 0.2  # epsilon squared, in the coding rate


def compute_coding_rate(vectors: Tensor) -> Tensor:
    """Return logdet(I + d / (0.2 n) ZᵀZ) / 2 for the n x d float32 matrix Z of `vectors`."""
    count, width = vectors.shape
    with torch.autocast(vectors.device.type, enabled=False):
        matrix = torch.eye(width, device=vectors.device)
        matrix = matrix + width / (_DISTORTION * count) * (vectors.T @ vectors)
        # Unlike logdet and cholesky, cholesky_ex reads no status from the device.
        factor: Tensor = torch.linalg.cholesky_ex(matrix).L
    return factor.diagonal().log().sum()


def compute_uniformity_loss(vectors: Tensor) -> Tensor:
    """Return the squared gap in coding rate between n x d unit `vectors` and random ones."""
    random_vectors = functional.normalize(torch.randn_like(vectors), dim=1)
    return (compute_coding_rate(vectors) - compute_coding_rate(random_vectors)).square()


def _add_noise(images: Tensor) -> Tensor:
    """Add Gaussian noise whose standard deviation is exp(N(-1.2, 1.2)), drawn for each image."""
    sigmas = (1.2 * torch.randn_like(images[:, :1, :1, :1]) - 1.2).exp()
    return images + sigmas * torch.randn_like(images)


class LightPairs(SceneSamples):
    """`target`, and as `source` the same scene under another light. No label is needed."""

    def create_sample(self, scene: int, light: Any, mirrored: bool, random: Generator) -> Sample:
        offset = int(random.integers(1, len(self.lights)))
        other_light = self.lights[(self.lights.index(light) + offset) % len(self.lights)]
        return {"source": self.layers[other_light](scene), "target": self.layers[light](scene)}


@dataclass(frozen=True)
class LatentIntrinsicsSettings(Settings):
    modulation: float = 0.005  # the largest relative change that the light makes to a channel
    dropout: float = 0.1
    noise_fraction: float = 0.5  # of the steps, in which the encoder's inputs get noise

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.modulation <= 0:
            raise RelightbenchError(f"modulation must be > 0, got {self.modulation}")
        for key in ("dropout", "noise_fraction"):
            if getattr(self, key) >= 1:
                raise RelightbenchError(f"{key} must be < 1, got {getattr(self, key)}")


class LatentIntrinsics(Relighter):
    """Latent Intrinsics (2024): the input's intrinsics under the guide's light code."""

    tracks = frozenset({3})
    size_multiple = 2 ** (len(WIDTH_FACTORS) - 1)
    defaults = LatentIntrinsicsSettings(
        size=256, batch_size=32, accumulation_steps=8, learning_rate=2e-4, steps=115_000
    )
    quick = {
        "width": 4,
        "batch_size": 4,
        "accumulation_steps": 1,
        "modulation": 1.0,
        "dropout": 0,
        "noise_fraction": 0,
        "steps": 500,
    }
    settings: LatentIntrinsicsSettings

    def __init__(self, settings: LatentIntrinsicsSettings, track: int) -> None:
        super().__init__(settings, track)
        self.encoder = Encoder(settings.width, settings.dropout)
        self.decoder = Decoder(settings.width, settings.dropout, settings.modulation)

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        assert guide is not None
        intrinsics = self.encoder(to_signed(source)).intrinsics
        return to_unsigned(self.decoder(intrinsics, self.encoder(to_signed(guide)).light_code))

    def _compute_losses(self, batch: Batch, memo: Batch, *, has_noise: bool) -> Losses:
        """Reconstruct `target` from its own light code and the intrinsics of `source`."""
        target = to_signed(batch["target"])
        images = torch.cat([target, to_signed(batch["source"])])
        encoding = self.encoder(_add_noise(images) if has_noise else images)
        pairs = [level.chunk(2) for level in encoding.intrinsics]
        uses_own = torch.rand_like(target[:, :1, :1, :1]) < _OWN_INTRINSICS_PROBABILITY
        prediction = self.decoder(
            [torch.where(uses_own, own, other) for own, other in pairs],
            encoding.light_code[: len(target)],
        )
        vertical, horizontal = (
            compute_l1_loss(prediction.diff(dim=dim), target.diff(dim=dim)) for dim in (2, 3)
        )
        cosines = torch.stack([(own * other).sum(1).mean() for own, other in pairs])
        uniformity_losses = torch.stack(
            [compute_uniformity_loss(own.permute(0, 2, 3, 1).flatten(0, 2)) for own, _ in pairs]
        )
        return {
            "l2": 10 * compute_mse_loss(prediction, target),
            "ssim": 0.1 * compute_ssim_loss(to_unsigned(prediction), batch["target"]),
            "gradients": vertical + horizontal,
            "similarity": 0.1 * (1 - cosines.mean()),
            "intrinsics rate": 1e-4 * uniformity_losses.mean(),
            "code rate": 1e-4 * compute_uniformity_loss(encoding.light_code),
        }

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        settings = self.settings
        # Crops are taken from larger images, so that most need no upsampling.
        crop = RandomResizedCrop(settings.training_side, _MIN_CROP_AREA)
        samples = LightPairs(data.with_size(2 * settings.training_side), settings, crop)
        optimizer = create_adamw_factory(settings.learning_rate, weight_decay=0.01)
        stages = []
        fractions = {"noisy": settings.noise_fraction, "clean": 1 - settings.noise_fraction}
        for name, fraction in fractions.items():
            if fraction:
                loss = partial(self._compute_losses, has_noise=name == "noisy")
                update = Update("network", (self,), loss, optimizer)
                stages.append(self.stage(name, samples, update, share=fraction))
        return stages
