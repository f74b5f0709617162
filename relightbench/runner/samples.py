"""The stock training sets. In a batch, each image becomes floats and each label a tensor.

Only the horizontal flip gives an image under another valid light, so it alone changes labels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from relightbench.data.benchmark import get_task
from relightbench.errors import RelightbenchError
from relightbench.runner.batches import Sample
from relightbench.runner.settings import Settings
from relightbench.runner.training_images import Layer, TrainingImages

__all__ = [
    "Augmentation",
    "Labelled",
    "Pairs",
    "Sample",
    "SceneSamples",
    "Triples",
    "create_relighting_samples",
    "map_images",
]

Augmentation = Callable[[Sample, Generator], Sample]


def map_images(sample: Sample, transform: Callable[[Any], Any]) -> Sample:
    """Return `sample` with `transform` applied to each H x W x C array."""
    return {
        key: transform(value) if np.ndim(value) == 3 else value for key, value in sample.items()
    }


def _crop_to_square(sample: Sample, random: Generator) -> Sample:
    """Crop all images at one random fraction of their longer side."""
    shapes = [value.shape[:2] for value in sample.values() if np.ndim(value) == 3]
    if all(height == width for height, width in shapes):
        return sample
    fraction = random.random()

    def crop_image(image: Any) -> Any:
        side = min(image.shape[:2])
        top, left = (round(fraction * (length - side)) for length in image.shape[:2])
        return image[top : top + side, left : left + side]

    return map_images(sample, crop_image)


def _crop_patch(sample: Sample, random: Generator, side: int) -> Sample:
    """Crop all images at one random fraction of each axis, and reflect those that are too small."""
    fractions = random.random(2)

    def crop_image(image: Any) -> Any:
        top, left = (
            int(fraction * (max(0, length - side) + 1))
            for fraction, length in zip(fractions, image.shape[:2], strict=True)
        )
        patch = image[top : top + side, left : left + side]
        padding = [(0, side - length) for length in patch.shape[:2]]
        return np.pad(patch, [*padding, (0, 0)], "reflect") if np.any(padding) else patch

    return map_images(sample, crop_image)


class SceneSamples:
    """One sample for each scene under each light. Subclasses implement `create_sample`.

    Args:
        data: The training images.
        settings: They select depth, cropping and flips.
        *augmentations: Applied in order, after the flips.
        lights: The lights of the source images; by default all.
    """

    def __init__(
        self,
        data: TrainingImages,
        settings: Settings,
        *augmentations: Augmentation,
        lights: Sequence[Any] | None = None,
    ) -> None:
        self.scene_indices = data.scene_indices
        self.settings = settings
        self.patch_size = data.size if data.is_cropped else 0
        self.lighting = data.lighting
        self.lights = lights or data.get_all_lights()
        self.augmentations = augmentations
        self.layers = {light: data.under(light) for light in self.lights}
        self.depth = data.get_depth_layer() if settings.depth else None

    def __len__(self) -> int:
        return len(self.scene_indices) * len(self.lights)

    def draw(self, index: int, random: Generator) -> Sample:
        scene_position, light_index = divmod(index, len(self.lights))
        scene = self.scene_indices[scene_position]
        mirrored = self.settings.mirror and random.random() < 0.5
        sample = self.create_sample(scene, self.lights[light_index], mirrored, random)
        if self.depth:
            sample = sample | {"depth": self.depth(scene)}
        if self.patch_size:
            sample = _crop_patch(sample, random, self.patch_size)
        else:
            sample = _crop_to_square(sample, random)
        if mirrored:
            sample = map_images(sample, lambda image: cv2.flip(image, 1).reshape(image.shape))
        if self.settings.flips:
            turn_count = int(random.integers(4))
            row_step = random.choice([1, -1])
            sample = map_images(sample, lambda image: np.rot90(image[::row_step], turn_count))
        for augmentation in self.augmentations:
            sample = augmentation(sample, random)
        return sample

    def create_sample(self, scene: int, light: Any, mirrored: bool, random: Generator) -> Sample:
        """Return the images as they are before mirroring, and the labels as they are after it."""
        raise NotImplementedError

    def get_labels(self, light: Any, mirrored: bool, prefix: str = "") -> Sample:
        """Return the class index of each aspect of `light`, under keys that start with `prefix`."""
        visible_light = self.lighting.mirror_light(light) if mirrored else light
        classes = self.lighting.classify_light(visible_light)
        return {prefix + aspect: class_index for aspect, class_index in classes.items()}


class Pairs(SceneSamples):
    """`source`, and as `target` its scene under the benchmark's fixed target light.

    Args:
        data: The training images.
        settings: They select the source lights, depth, cropping and flips.
        *augmentations: Applied in order, after the flips.
        target: A layer that replaces the fixed target light.
    """

    def __init__(
        self,
        data: TrainingImages,
        settings: Settings,
        *augmentations: Augmentation,
        target: Layer | None = None,
    ) -> None:
        lighting = data.lighting
        lights = data.get_all_lights() if settings.sources == "all" else [lighting.source]
        super().__init__(data, settings, *augmentations, lights=lights)
        target_lights = [lighting.target]
        if settings.mirror:  # It turns east into west, so its target is lit from the west.
            target_lights.append(lighting.mirror_light(lighting.target))
        self.targets = [target or data.under(light) for light in target_lights]

    def create_sample(self, scene: int, light: Any, mirrored: bool, random: Generator) -> Sample:
        return {"source": self.layers[light](scene), "target": self.targets[mirrored](scene)}


class Labelled(SceneSamples):
    """`source`, with the classes of its light: on VIDIT, `direction` and `temperature`.

    Raises:
        RelightbenchError: If the benchmark's lights have no classes.
    """

    def __init__(
        self, data: TrainingImages, settings: Settings, *augmentations: Augmentation
    ) -> None:
        data.require_classes()
        super().__init__(data, settings, *augmentations)

    def create_sample(self, scene: int, light: Any, mirrored: bool, random: Generator) -> Sample:
        return {"source": self.layers[light](scene)} | self.get_labels(light, mirrored)


class Triples(SceneSamples):
    """`source`, a `guide` from another scene, the `target`, and any classes of both lights.

    Raises:
        RelightbenchError: If there is only one scene and it has no guide of its own.
    """

    def __init__(
        self, data: TrainingImages, settings: Settings, *augmentations: Augmentation
    ) -> None:
        self.fixed_layers: dict[str, Layer] = {}
        if "guide" in data.lights:  # Each pair has its own guide.
            self.fixed_layers = {"guide": data.under("guide"), "target": data.under("truth")}
        elif len(data.scene_indices) < 2:
            raise RelightbenchError(
                "guided training needs two scenes, because a guide shows another scene; got "
                f"{len(data.scene_indices)}"
            )
        lights = ["input"] if self.fixed_layers else None
        super().__init__(data, settings, *augmentations, lights=lights)

    def create_sample(self, scene: int, light: Any, mirrored: bool, random: Generator) -> Sample:
        sample = {"source": self.layers[light](scene)}
        if self.fixed_layers:
            return sample | {key: layer(scene) for key, layer in self.fixed_layers.items()}
        offset = int(random.integers(1, len(self.lights)))
        target_light = self.lights[(self.lights.index(light) + offset) % len(self.lights)]
        guide_position = int(random.integers(len(self.scene_indices) - 1))
        if self.scene_indices[guide_position] >= scene:
            guide_position += 1
        layer = self.layers[target_light]
        return (
            sample
            | self.get_labels(light, mirrored)
            | {"guide": layer(self.scene_indices[guide_position]), "target": layer(scene)}
            | self.get_labels(target_light, mirrored, "guide_")
        )


def create_relighting_samples(
    track: int, data: TrainingImages, settings: Settings, *augmentations: Augmentation
) -> Pairs | Triples:
    """Return `Triples` if the task of `track` has a guide, and otherwise `Pairs`."""
    samples_class = Triples if get_task(track).has_guide else Pairs
    return samples_class(data, settings, *augmentations)
