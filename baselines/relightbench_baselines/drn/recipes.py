"""The training recipes of DRN and its ablations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import cv2
import numpy as np
from torch import Tensor

from relightbench.runner.api import (
    ANY_SIZE,
    Batch,
    Losses,
    Pixels,
    Relighter,
    Settings,
    Stage,
    TrainingImages,
    Update,
)
from relightbench.runner.samples import Pairs
from relightbench_baselines.common.backbones import VGG16, VggFeatures
from relightbench_baselines.common.colour import to_signed, to_unsigned
from relightbench_baselines.common.gan import (
    GAN_BETAS,
    Discriminator,
    create_adversarial_updates,
    initialise_normal,
)
from relightbench_baselines.common.losses import compute_l1_loss
from relightbench_baselines.drn.networks import (
    AutoEncoder,
    ReRenderer,
    create_strided_unit,
    create_transposed_unit,
)
from relightbench_baselines.drn.release import (
    convert_released_key,
    is_released_state_dict,
    relight_in_four_passes,
)

_VGG_LAYER_WEIGHTS = {1: 1 / 32, 6: 1 / 16, 11: 1 / 8}  # relu1_1, relu2_1 and relu3_1


def fuse_exposures(exposures: list[Pixels]) -> Pixels:
    """Return the Mertens fusion of H x W x 3 uint8 images, in the same form."""
    # OpenCV's default exponent for well-exposedness is 0.
    fusion = cv2.createMergeMertens(contrast_weight=1, saturation_weight=1, exposure_weight=1)
    fused = fusion.process([np.array(image) for image in exposures])
    return np.asarray(np.rint(np.clip(fused, 0, 1) * 255), np.uint8)


@dataclass(frozen=True)
class GanSettings(Settings):
    blocks: int = 9
    discriminator_width: int = 64
    l1_weight: float = 10.0


class Pix2Pix(Relighter):
    """The DRN paper's Pix2Pix: pix2pixHD's global generator and one discriminator."""

    tracks = frozenset({1})
    size_multiple = 16
    defaults = GanSettings()
    quick: ClassVar[dict[str, object]] = {
        "width": 8,
        "blocks": 2,
        "discriminator_width": 8,
        "l1_weight": 100,
    }
    settings: GanSettings
    has_shadow_discriminator: ClassVar[bool] = False

    def __init__(self, settings: GanSettings, track: int) -> None:
        super().__init__(settings, track)
        self.generator = self._create_generator()
        initialise_normal(self)

    def _create_generator(self) -> AutoEncoder:
        return AutoEncoder(
            self.settings.width,
            self.settings.blocks,
            create_down=create_strided_unit,
            create_up=create_transposed_unit,
        )

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        return to_unsigned(self.generator(to_signed(source)))

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        name = "shadow" if self.has_shadow_discriminator else "relight"
        samples = Pairs(data, self.settings)
        return [
            self._create_gan_stage(name, self.generator, samples, self.has_shadow_discriminator)
        ]

    def _create_gan_stage(
        self, name: str, generator: AutoEncoder, samples: Pairs, has_shadow_discriminator: bool
    ) -> Stage:
        width = self.settings.discriminator_width
        discriminators = [Discriminator(width)]
        if has_shadow_discriminator:
            discriminators.append(Discriminator(width, only_shadows=True))
        updates = create_adversarial_updates(
            generator, discriminators, self.settings.l1_weight, self.adam(GAN_BETAS)
        )
        return self.stage(name, samples, *updates)


class ShadAdv(Pix2Pix):
    """Pix2Pix with DRN's shadow discriminator."""

    has_shadow_discriminator = True


class BPAE(ShadAdv):
    """ShadAdv with back-projection blocks: DRN's shadow network alone."""

    def _create_generator(self) -> AutoEncoder:
        return AutoEncoder(self.settings.width, self.settings.blocks)


@dataclass(frozen=True)
class DrnSettings(GanSettings):
    vgg: str = "vgg19.tv_in1k"
    vgg_weight: float = 0.01
    four_passes: bool = False  # predict as the authors' code does, from every second pixel

    def get_implied_overrides(self, overrides: Mapping[str, object]) -> dict[str, object]:
        implied = super().get_implied_overrides(overrides)
        if "four_passes" in overrides:
            implied["inference_size"] = ANY_SIZE if overrides["four_passes"] else 0
        return implied


class DRN(BPAE):
    """Deep Relighting Network: a scene network, a shadow network and a re-renderer."""

    defaults = DrnSettings()
    quick = {**BPAE.quick, "vgg": VGG16, "steps": 400}
    settings: DrnSettings

    def __init__(self, settings: DrnSettings, track: int) -> None:
        super().__init__(settings, track)
        self.scene = AutoEncoder(settings.width, settings.blocks, has_skip=True)
        self.renderer = ReRenderer(settings.width)
        initialise_normal(self)

    @classmethod
    def convert_state_dict(
        cls, state_dict: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, object]]:
        if not is_released_state_dict(state_dict):
            return state_dict, {}
        converted = {convert_released_key(key): value for key, value in state_dict.items()}
        return converted, {"four_passes": True}

    def _render_signed(self, source: Tensor) -> Tensor:
        """Map a source from 0 to 1 to a prediction from -1 to 1."""
        source = to_signed(source)
        return self.renderer(
            self.scene.extract_features(source), self.generator.extract_features(source)
        )

    def _relight_once(self, source: Tensor) -> Tensor:
        return to_unsigned(self._render_signed(source))

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        if self.settings.four_passes:
            return relight_in_four_passes(self._relight_once, source)
        return self._relight_once(source)

    def _compute_renderer_losses(self, vgg: VggFeatures, batch: Batch, memo: Batch) -> Losses:
        prediction = self._render_signed(batch["source"])
        target = to_signed(batch["target"])
        layers = zip(_VGG_LAYER_WEIGHTS.values(), vgg(prediction), vgg(target), strict=True)
        first, second, third = (
            weight * (features - target_features).abs().mean().float()
            for weight, features, target_features in layers
        )
        return {
            "l1": compute_l1_loss(prediction, target),
            "vgg": self.settings.vgg_weight * (first + second + third),
        }

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        vgg = VggFeatures(self.settings.vgg, list(_VGG_LAYER_WEIGHTS))
        shadow_free = data.derived("mertens", data.get_all_lights(), fuse_exposures)
        scene_samples = Pairs(data, self.settings, target=shadow_free)
        loss = partial(self._compute_renderer_losses, vgg)
        update = Update("renderer", (self.renderer,), loss, self.adam(GAN_BETAS), uses=(vgg,))
        return [
            self._create_gan_stage(
                "scene", self.scene, scene_samples, has_shadow_discriminator=False
            ),
            *super().stages(data),
            self.stage("re-render", Pairs(data, self.settings), update),
        ]
