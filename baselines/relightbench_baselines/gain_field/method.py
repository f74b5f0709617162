"""Prediction and training of `gain-field`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench import RelightbenchError
from relightbench.benchmarks.vidit import (
    DIRECTIONS,
    KELVINS,
    TRACK1_SOURCE,
    TRACK1_TARGET,
    Light,
    compute_light_color,
    convert_class_to_kelvin,
)
from relightbench.runner.api import (
    ANY_SIZE,
    Batch,
    Estimator,
    Losses,
    Relighter,
    Samples,
    Settings,
    Stage,
    TrainingImages,
    Update,
    resize_images,
)
from relightbench.runner.samples import Labelled, create_relighting_samples
from relightbench_baselines.common.classifiers import compute_cross_entropies
from relightbench_baselines.common.layers import Sequential, resize_features
from relightbench_baselines.common.optim import Muon
from relightbench_baselines.gain_field import network, soft
from relightbench_baselines.gain_field.field import (
    apply_coefficients,
    apply_field,
    compute_coefficients,
)
from relightbench_baselines.gain_field.losses import compute_pixel_losses
from relightbench_baselines.gain_field.samples import RotationSamples
from relightbench_baselines.gain_field.soft_training import SoftSamples, compute_soft_losses

_SIZE_MULTIPLE = 32
_MAX_ASPECT_RATIO = 4
_MIN_KELVIN, _MAX_KELVIN = 1500, 15_000
_PHOTOGRAPH_KELVIN = 6500  # A white-balanced photograph has the white point of sRGB.
_CLASS_WEIGHTS = {"direction": 0.05, "temperature": 0.03}

Logits = dict[str, Tensor]


@dataclass(frozen=True)
class GainFieldSettings(Settings):
    texture: float = 0.5  # the strength of the grain in filled shadows
    soft: bool = False  # adds the branch for photographs, and trains that branch alone
    rooms: str = ""  # the directory of rendered rooms on which the soft branch trains

    def get_implied_overrides(self, changes: Mapping[str, object]) -> dict[str, Any]:
        implied = super().get_implied_overrides(changes)
        return implied | {"soft": True} if changes.get("rooms") else implied


def _is_soft_key(key: str) -> bool:
    return key.startswith("soft.")


def _parse_direction(direction: str) -> float:
    """Return the degrees clockwise from north for a compass point or a number."""
    if str(direction).upper() in DIRECTIONS:
        return Light.named(direction, 0).angle
    try:
        angle = float(direction)
    except ValueError:
        angle = math.nan
    if not math.isfinite(angle):
        raise RelightbenchError(
            f"direction must be one of {', '.join(DIRECTIONS)}, or degrees clockwise from N, "
            f"got {direction!r}"
        )
    return angle


def _compute_color_tensor(kelvins: Sequence[float], like: Tensor) -> Tensor:
    return torch.from_numpy(compute_light_color(kelvins)).to(like)


def _compute_expected_color(logits: Logits) -> Tensor:
    """Return the geometric mean of the light colors, weighted by their probabilities."""
    probabilities = logits["temperature"].softmax(1)
    return (probabilities @ _compute_color_tensor(KELVINS, probabilities).log()).exp()


class GainField(Relighter, Estimator):
    """Ours: predicts how the light changes, and applies that to the input's own pixels."""

    tracks = frozenset({1, 2, 3})
    uses_depth = True
    is_published = False
    shipped_run = Path(__file__).with_name("shipped")
    defaults = GainFieldSettings(
        size=128,
        inference_size=ANY_SIZE,
        width=16,
        batch_size=16,
        learning_rate=2e-3,
        steps=6000,
        cosine=True,
    )
    quick = {"size": 128, "inference_size": ANY_SIZE, "batch_size": 16}
    settings: GainFieldSettings
    knows_lights: Tensor  # whether it was trained on the directions and temperatures of VIDIT

    def __init__(self, settings: GainFieldSettings, track: int) -> None:
        super().__init__(settings, track)
        # Every task has all the modules, so that one set of weights can initialise any task.
        self.encoder = network.Encoder(settings.width)
        self.decoder = network.Decoder(settings.width)
        self.heads = network.LightHeads()
        self.turn = network.RotationEncoder()
        self.geometry = network.DepthEncoder(settings.width)
        self.guide_code = Sequential(nn.Linear(network.EMBEDDING_SIZE, network.EMBEDDING_SIZE))
        self.soft = soft.SoftBranch() if settings.soft else None
        self.register_buffer("knows_lights", torch.tensor(True))
        self.target_angle: float | None = None
        self.target_kelvin: float | None = None
        self.source_kelvin: float | None = None
        if self.task.has_fixed_target:
            self.target_angle, self.target_kelvin = TRACK1_TARGET
            self.source_kelvin = TRACK1_SOURCE.kelvin

    @classmethod
    def convert_state_dict(
        cls, weights: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, object]]:
        return weights, {"soft": True} if any(map(_is_soft_key, weights)) else {}

    def adapt_initial_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Drop or add the soft branch, so that runs with and without it initialise each other."""
        if self.soft is None:
            return {key: value for key, value in weights.items() if not _is_soft_key(key)}
        return self.soft.state_dict(prefix="soft.") | weights

    def set_target_light(self, direction: str | None, kelvin: float | None) -> None:
        if not (self.knows_lights or self.soft) or self.task.estimates_light:
            super().set_target_light(direction, kelvin)
        if kelvin is not None and not _MIN_KELVIN <= kelvin <= _MAX_KELVIN:
            raise RelightbenchError(
                f"kelvin must be from {_MIN_KELVIN} to {_MAX_KELVIN}, got {kelvin:g}"
            )
        self.target_angle = None if direction is None else _parse_direction(direction)
        self.target_kelvin = kelvin
        self.source_kelvin = None

    def estimate(self, image: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.heads(self._encode(self._resize_input(image)).embedding)
        kelvins = convert_class_to_kelvin(logits["temperature"].argmax(1))
        return 45 * logits["direction"].argmax(1), kelvins

    def relight(self, source: Tensor, guide: Tensor | None, depth: Tensor | None = None) -> Tensor:
        small_guide = None if guide is None else self._resize_input(guide)
        small_source = self._resize_input(source)
        coefficients, color_gains = self._predict_hard(small_source, small_guide, depth)
        # The images of track 1 are known to have hard light.
        if self.soft is None or self.source_kelvin is not None:
            return apply_field(source, coefficients, color_gains, self.settings.texture)

        prediction = self.soft.predict(small_source)
        is_hard = (prediction.hard_light_logits > 0)[:, None, None, None] & self.knows_lights
        gain = self._compute_soft_gain(self.soft, prediction, small_guide)
        if gain is None or coefficients is None:
            coefficients = None
        else:  # The offset and the fill of the soft branch are zero.
            padded = functional.pad(resize_features(gain, coefficients), (0, 0, 0, 0, 0, 6))
            coefficients = coefficients.where(is_hard, padded)
        if color_gains is not None:
            color_gains = color_gains.where(is_hard[..., 0, 0], self._compute_white_gains(source))
        elif self.target_kelvin is not None:
            color_gains = self._compute_white_gains(source)
        return apply_field(source, coefficients, color_gains, self.settings.texture * is_hard)

    def fit(self, data: TrainingImages) -> None:
        self.knows_lights.fill_(bool(data.lighting.aspects))

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        settings = self.settings
        if self.soft is not None:
            losses = partial(compute_soft_losses, self.soft)
            soft_modules = tuple(self.soft.list_trainable_modules())
            update = Update("soft", soft_modules, losses, self._create_optimizer)
            return [self.stage("soft", SoftSamples(data, settings.rooms), update)]
        samples: Samples
        modules: list[nn.Module] = [self.encoder]
        if settings.depth:
            modules.append(self.geometry)
        if self.task.estimates_light:
            samples = Labelled(data, settings)
            modules.append(self.heads)
        elif data.lighting.aspects:
            samples = RotationSamples(data, settings, self.task.has_fixed_target)
            modules += [self.heads, self.turn, self.decoder]
        else:
            samples = create_relighting_samples(self.track, data, settings)
            modules.append(self.decoder)
            if self.task.has_guide:
                modules.append(self.guide_code)
        update = Update("field", tuple(modules), self._compute_losses, self._create_optimizer)
        return [self.stage("relight", samples, update)]

    def _create_optimizer(self, parameters: Iterable[nn.Parameter]) -> Muon:
        return Muon(parameters, self.settings.learning_rate, 5 * self.settings.learning_rate)

    def _resize_input(self, image: Tensor) -> Tensor:
        """Resize `image` so that its shorter side is about `settings.size`."""
        size = []
        for side in image.shape[-2:]:
            length = min(side / min(image.shape[-2:]), _MAX_ASPECT_RATIO) * self.settings.size
            size.append(max(1, round(length / _SIZE_MULTIPLE)) * _SIZE_MULTIPLE)
        return resize_images(image, size)

    def _encode(self, image: Tensor, depth: Tensor | None = None) -> network.Encoding:
        depth_features = None
        if depth is not None:
            depth_features = self.geometry(resize_images(depth, image.shape[-2:]))
        encoding: network.Encoding = self.encoder(image, depth_features)
        return encoding

    def _compute_soft_gain(
        self, branch: soft.SoftBranch, prediction: soft.SoftPrediction, guide: Tensor | None
    ) -> Tensor | None:
        """Return the gain for the target light, or None if the direction is unchanged."""
        if self.target_angle is not None:
            return soft.compute_directed_gain(prediction.log_gains, self.target_angle)
        if guide is None:
            return None
        return soft.compute_guided_gain(prediction.log_gains, branch.predict(guide).flash_logits)

    def _compute_white_gains(self, like: Tensor) -> Tensor:
        """Return the 1 x 3 color gains from white light to `target_kelvin`, if that is set."""
        kelvins = [self.target_kelvin or _PHOTOGRAPH_KELVIN, _PHOTOGRAPH_KELVIN]
        target_color, source_color = _compute_color_tensor(kelvins, like).chunk(2)
        return target_color / source_color

    def _predict_hard(
        self, source: Tensor, guide: Tensor | None, depth: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the coefficients and the color gains, each None if that aspect is unchanged."""
        encoding = self._encode(source, depth)
        guide_embedding = None if guide is None else self._encode(guide).embedding
        if not self.knows_lights:
            target = 0.0 if guide_embedding is None else self.guide_code(guide_embedding)
            return compute_coefficients(self.decoder(encoding, target), source), None

        logits = self.heads(encoding.embedding)
        guide_logits = None if guide_embedding is None else self.heads(guide_embedding)
        color_gains = self._compute_color_gains(logits, guide_logits)
        if self.target_angle is not None:
            angles = source.new_full((len(source),), self.target_angle)
        elif guide_logits is not None:
            angles = 45.0 * guide_logits["direction"].argmax(1)
        else:
            return None, color_gains
        field = self.decoder(encoding, self.turn(logits["direction"].softmax(1), angles))
        return compute_coefficients(field, source), color_gains

    def _compute_color_gains(self, logits: Logits, guide_logits: Logits | None) -> Tensor | None:
        if self.target_kelvin is not None:
            target_color = _compute_color_tensor([self.target_kelvin], logits["temperature"])
        elif guide_logits is not None:
            target_color = _compute_expected_color(guide_logits)
        else:
            return None
        if self.source_kelvin is not None:
            return target_color / _compute_color_tensor([self.source_kelvin], target_color)
        return target_color / _compute_expected_color(logits)

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        source = batch["source"]
        small_source = self._resize_input(source)
        encoding = self._encode(small_source, batch.get("depth"))
        losses: Losses = {}
        target_embedding: Tensor | float = 0.0
        if "direction" in batch:
            logits = self.heads(encoding.embedding)
            for aspect, loss in compute_cross_entropies(logits, batch).items():
                losses[aspect] = _CLASS_WEIGHTS[aspect] * loss
            if "target" not in batch:
                return losses
            target_embedding = self.turn(logits["direction"].detach().softmax(1), batch["angle"])
        elif "guide" in batch:
            guide_encoding = self._encode(self._resize_input(batch["guide"]))
            target_embedding = self.guide_code(guide_encoding.embedding)
        field = self.decoder(encoding, target_embedding)
        with torch.autocast(source.device.type, enabled=False):
            coefficients = resize_features(compute_coefficients(field, small_source), source)
            relit = apply_coefficients(coefficients, source)
            return losses | compute_pixel_losses(relit, batch["target"])
