"""The images and labels of training samples."""

from dataclasses import replace

import numpy as np
import pytest

from relightbench import Light
from relightbench.runner.api import Settings
from relightbench.runner.samples import Labelled, Pairs, Triples

MIRRORED_DIRECTIONS = {
    "N": "N", "NE": "NW", "E": "W", "SE": "SW", "S": "S", "SW": "SE", "W": "E", "NW": "NE",
}  # fmt: skip


@pytest.fixture(scope="module")
def identify_image(rendered):
    """Return a function from pixels to their scene, the light they show, and `is_mirrored`."""
    identities = {}
    for name, scene in rendered.scenes().items():
        for light, image in scene.items():
            pixels = image.read()
            mirrored_light = Light.named(MIRRORED_DIRECTIONS[light.direction], light.kelvin)
            identities[pixels.tobytes()] = name, light, False
            identities[pixels[:, ::-1].tobytes()] = name, mirrored_light, True
    return lambda pixels: identities[pixels.tobytes()]


def draw_samples(samples):
    return [
        samples.draw(index, np.random.default_rng(index)) for index in range(0, len(samples), 7)
    ]


def get_label(sample, prefix=""):
    return Light(45 * sample[prefix + "direction"], 2500 + 1000 * sample[prefix + "temperature"])


@pytest.mark.parametrize(("direction", "expected"), MIRRORED_DIRECTIONS.items())
def test_mirroring_swaps_east_and_west(direction, expected):
    assert Light.named(direction, 3500).mirrored() == Light.named(expected, 3500)


def test_pairs_have_the_fixed_target_light_after_mirroring(training_images, identify_image):
    mirror_states = set()
    for sample in draw_samples(Pairs(training_images, Settings())):
        scene, _, is_mirrored = identify_image(sample["source"])
        assert identify_image(sample["target"]) == (scene, Light.named("E", 4500), is_mirrored)
        mirror_states.add(is_mirrored)
    assert mirror_states == {False, True}


def test_labels_follow_the_mirror(training_images, identify_image):
    for sample in draw_samples(Labelled(training_images, Settings())):
        _, light, _ = identify_image(sample["source"])
        assert light == get_label(sample)


def test_triples_take_the_target_light_from_a_guide_of_another_scene(
    training_images, identify_image
):
    for sample in draw_samples(Triples(training_images, Settings())):
        scene, light, is_mirrored = identify_image(sample["source"])
        guide_scene, guide_light, _ = identify_image(sample["guide"])
        assert guide_scene != scene
        assert guide_light != light
        assert guide_light == get_label(sample, "guide_")
        assert identify_image(sample["target"]) == (scene, guide_light, is_mirrored)


def test_flips_transform_source_and_target_alike(training_images):
    def compute_inner_product(sample):
        return (sample["source"].astype(float) * sample["target"]).sum()

    settings = Settings(mirror=False)
    originals = draw_samples(Pairs(training_images, settings))
    flipped = draw_samples(Pairs(training_images, replace(settings, flips=True)))
    unchanged_count = sum(
        np.array_equal(original["source"], sample["source"])
        for original, sample in zip(originals, flipped, strict=True)
    )
    assert unchanged_count < len(originals) / 3
    assert list(map(compute_inner_product, flipped)) == list(map(compute_inner_product, originals))


def test_folds_share_no_scene(training_images):
    folds = [training_images.fold(index, 5) for index in range(5)]
    held_out_indices = [index for _, held_out in folds for index in held_out.scene_indices]
    assert sorted(held_out_indices) == list(range(12))
    for training, held_out in folds:
        assert set(training.scene_indices).isdisjoint(held_out.scene_indices)
