"""Augmentations: each maps a sample of H x W x C arrays and a random generator to a sample."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from relightbench.runner.samples import Sample, map_images


def _crop_randomly(sample: Sample, side: int, random: Generator) -> Sample:
    """Crop the same square from every image of a sample of square images."""
    top, left = random.integers(max(0, len(sample["source"]) - side) + 1, size=2)
    return map_images(sample, lambda image: image[top : top + side, left : left + side])


@dataclass(frozen=True)
class RandomCrop:
    """Crops the same random square of `side` pixels from every image."""

    side: int

    def __call__(self, sample: Sample, random: Generator) -> Sample:
        return _crop_randomly(sample, self.side, random)


@dataclass(frozen=True)
class RandomResizedCrop:
    """Crops the same random square from every image, and resizes it to `side` pixels."""

    side: int
    min_area: float  # the smallest fraction of the image that a crop covers

    def __call__(self, sample: Sample, random: Generator) -> Sample:
        crop_side = round(len(sample["source"]) * random.uniform(self.min_area, 1) ** 0.5)
        interpolation = cv2.INTER_AREA if crop_side > self.side else cv2.INTER_CUBIC
        return map_images(
            _crop_randomly(sample, crop_side, random),
            lambda image: cv2.resize(image, (self.side, self.side), interpolation=interpolation),
        )


@dataclass(frozen=True)
class RandomShift:
    """Translates the source by up to `max_fraction` of its side, and fills with black."""

    max_fraction: float

    def __call__(self, sample: Sample, random: Generator) -> Sample:
        image = np.ascontiguousarray(sample["source"])
        fractions = random.uniform(-self.max_fraction, self.max_fraction, 2)
        x_offset, y_offset = np.rint(fractions * len(image))
        matrix = np.array([[1, 0, x_offset], [0, 1, y_offset]])
        return sample | {"source": cv2.warpAffine(image, matrix, image.shape[1::-1])}


def jitter_white_balance(sample: Sample, random: Generator) -> Sample:
    """Apply random channel gains to the source. This invalidates its temperature label."""
    gains = np.exp(random.uniform(-0.2, 0.2, 3))
    return sample | {"source": np.clip(sample["source"] * gains + 0.5, 0, 255).astype(np.uint8)}
