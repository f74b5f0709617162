"""The training samples of `gain-field`."""

import numpy as np
from numpy.random import Generator

from relightbench.benchmarks.vidit import (
    DIRECTIONS,
    TRACK1_SOURCE,
    TRACK1_TARGET,
    Light,
    apply_tone_curve,
    compute_light_color,
    invert_tone_curve,
)
from relightbench.runner.api import Settings, TrainingImages
from relightbench.runner.samples import Sample, SceneSamples

_IDENTITY_PROBABILITY = 1 / 16


class RotationSamples(SceneSamples):
    """`source` with its classes, and `target` at the same temperature, lit from `angle`."""

    def __init__(self, data: TrainingImages, settings: Settings, has_fixed_target: bool) -> None:
        uses_pairs_only = has_fixed_target and settings.sources == "track1"
        super().__init__(data, settings, lights=[TRACK1_SOURCE] if uses_pairs_only else None)
        self.has_fixed_target = has_fixed_target
        self.pair_targets = {}
        if uses_pairs_only:
            self.pair_targets[TRACK1_TARGET.angle] = data.under(TRACK1_TARGET)
            if settings.mirror:
                mirrored = TRACK1_TARGET.mirrored()
                self.pair_targets[mirrored.angle] = data.under(mirrored)
        # The pairs of track 1 also change the temperature. This lookup table reverts that.
        source_color, target_color = compute_light_color(
            [TRACK1_SOURCE.kelvin, TRACK1_TARGET.kelvin]
        )
        radiances = invert_tone_curve(np.arange(256)[:, None] / 255) * (source_color / target_color)
        self.temperature_table = np.rint(255 * apply_tone_curve(radiances)).astype(np.uint8)

    def create_sample(self, scene: int, light: Light, mirrored: bool, random: Generator) -> Sample:
        if self.has_fixed_target:
            angle = (TRACK1_TARGET.mirrored() if mirrored else TRACK1_TARGET).angle
        elif random.random() < _IDENTITY_PROBABILITY:
            angle = light.angle
        else:
            angle = (light.angle + 45 * int(random.integers(1, len(DIRECTIONS)))) % 360
        if self.pair_targets:
            target = self.temperature_table[self.pair_targets[angle](scene), np.arange(3)]
        else:
            target = self.layers[Light(angle, light.kelvin)](scene)
        return {
            "source": self.layers[light](scene),
            "target": target,
            "angle": float(-angle % 360 if mirrored else angle),
        } | self.get_labels(light, mirrored)
