"""`RelightingDataset`, in a plain DataLoader."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from relightbench import DataRoot, Light, RelightbenchError
from relightbench.runner.datasets import RelightingDataset
from tests.support import create_image, save_image


def convert_to_pixels(image):
    return (image * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.fixture
def mixed_size_pairs(tmp_path):
    """Pairs of four sizes, one smaller than a crop. Each target is the negative of its input."""
    for split in ("train", "test"):
        for index, (height, width) in enumerate([(60, 90), (100, 50), (48, 48), (20, 70)]):
            pixels = create_image(index + 10 * (split == "test"), height, width)
            save_image(tmp_path / split / "input" / f"{split}{index}.png", pixels)
            save_image(tmp_path / split / "target" / f"{split}{index}.png", 255 - pixels)
    return DataRoot(tmp_path).scenes(benchmark="pairs")


@pytest.mark.parametrize("resize", [False, True])
def test_mixed_size_pairs_batch_with_aligned_crops(mixed_size_pairs, resize):
    (batch,) = DataLoader(RelightingDataset(mixed_size_pairs, 40, resize=resize), batch_size=4)
    assert batch.keys() == {"source", "target"}
    assert batch["source"].shape == (4, 3, 40, 40)
    torch.testing.assert_close(batch["target"], 1 - batch["source"], atol=1.01 / 255, rtol=0)


def test_crops_are_windows_at_native_resolution(mixed_size_pairs):
    dataset = RelightingDataset(mixed_size_pairs, 40)
    windows = np.lib.stride_tricks.sliding_window_view(create_image(0, 60, 90), (40, 40, 3))
    offsets = set()
    for epoch in range(4):
        dataset.set_epoch(epoch)
        matches = (windows == convert_to_pixels(dataset[0]["source"])).all((2, 3, 4, 5))
        (offset,) = np.argwhere(matches)
        offsets.add(tuple(offset))
    assert len(offsets) == 4


def test_triples_cover_every_target_light_with_a_guide_from_another_scene(rendered):
    scenes = rendered.scenes(3)
    identities = {}
    for name, scene in scenes.items():
        for light, picture in scene.items():
            identities[picture.read().tobytes()] = name, light
            identities[picture.read()[:, ::-1].tobytes()] = name, light.mirrored()
    target_lights = set()
    for sample in RelightingDataset(scenes, 64):
        (scene, _), (guide_scene, guide_light), target = (
            identities[convert_to_pixels(sample[key]).tobytes()]
            for key in ("source", "guide", "target")
        )
        assert guide_scene != scene
        assert target == (scene, guide_light)
        assert sample["guide_direction"] == guide_light.direction_class
        target_lights.add(guide_light)
    assert len(target_lights) == 40


def test_unguided_samples_have_the_fixed_target_and_depth(rendered):
    scenes = rendered.scenes(benchmark="ntire2021-1")
    sample = RelightingDataset(scenes, 64, guided=False)[0]
    assert sample.keys() == {"source", "target", "depth"}
    assert sample["depth"].shape == (1, 64, 64)
    scene = next(iter(scenes.values()))
    candidates = [
        scene[Light.named("E", 4500)].read(),
        scene[Light.named("W", 4500)].read()[:, ::-1],
    ]
    assert any(np.array_equal(convert_to_pixels(sample["target"]), pixels) for pixels in candidates)


@pytest.mark.filterwarnings("ignore:.*use of fork")  # A spawned worker would import torch again.
def test_samples_depend_on_seed_and_epoch_and_not_on_workers(rendered):
    def load_first_guides(loader):
        return next(iter(loader))["guide"]

    dataset = RelightingDataset(rendered.scenes(3), 32, seed=1)
    in_process = DataLoader(dataset, 4)
    in_worker = DataLoader(
        dataset, 4, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    first_epoch = load_first_guides(in_process)
    assert load_first_guides(in_worker).equal(first_epoch)
    assert load_first_guides(DataLoader(pickle.loads(pickle.dumps(dataset)), 4)).equal(first_epoch)
    other_seed = RelightingDataset(rendered.scenes(3), 32, seed=2)
    assert not load_first_guides(DataLoader(other_seed, 4)).equal(first_epoch)
    dataset.set_epoch(1)
    assert not load_first_guides(in_process).equal(first_epoch)
    assert load_first_guides(in_worker).equal(load_first_guides(in_process))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guided": True}, "guided=True needs"),
        ({"size": 16}, "size must .* got 16"),
        ({"seed": -1}, "seed must be >= 0, got -1"),
    ],
)
def test_invalid_arguments_are_named(mixed_size_pairs, options, message):
    with pytest.raises(RelightbenchError, match=message):
        RelightingDataset(mixed_size_pairs, **options)
