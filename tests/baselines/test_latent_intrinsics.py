"""The samples and losses of Latent Intrinsics."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from relightbench import DataRoot, RelightbenchError
from relightbench.runner.api import Settings
from relightbench.runner.training_images import TrainingImages
from relightbench_baselines.common.augmentations import RandomResizedCrop
from relightbench_baselines.latent_intrinsics.method import (
    LightPairs,
    compute_coding_rate,
    compute_uniformity_loss,
)
from tests.baselines.support import create_batch, create_model, create_tiny_model
from tests.support import create_image, save_image


def test_coding_rate_matches_its_singular_value_form():
    vectors = functional.normalize(torch.randn(50, 8, generator=torch.manual_seed(0)), dim=1)
    singular_values = np.linalg.svd(vectors.numpy(), compute_uv=False)
    expected = np.log1p(8 / (0.2 * 50) * singular_values**2).sum() / 2
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_coding_rate(vectors).item() == pytest.approx(expected, rel=1e-5)


def test_uniformity_loss_penalises_collapsed_vectors():
    vectors = functional.normalize(torch.randn(500, 8, generator=torch.manual_seed(0)), dim=1)
    assert compute_uniformity_loss(vectors) < 1e-3
    assert compute_uniformity_loss(vectors[:1].expand(500, 8)) > 20


def test_light_pairs_show_one_scene_under_two_lights(rendered, training_images):
    identities = {
        picture.read().tobytes(): (name, light)
        for name, scene in rendered.scenes().items()
        for light, picture in scene.items()
    }
    samples = LightPairs(training_images, Settings(mirror=False))
    for index in range(0, len(samples), 7):
        sample = samples.draw(index, np.random.default_rng(index))
        assert sample.keys() == {"source", "target"}
        source_scene, source_light = identities[sample["source"].tobytes()]
        target_scene, target_light = identities[sample["target"].tobytes()]
        assert source_scene == target_scene
        assert source_light != target_light


def test_resized_crops_are_shared_and_cover_a_fifth_to_all_of_the_area():
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (200, 200, 3)).copy()
    areas = []
    for seed in range(50):
        sample = RandomResizedCrop(100, 0.2)(
            {"source": ramp, "target": ramp}, np.random.default_rng(seed)
        )
        assert sample["source"].shape == (100, 100, 3)
        assert np.array_equal(sample["source"], sample["target"])
        areas.append((np.ptp(sample["source"]) / 200) ** 2)
    assert 0.19 < min(areas) < 0.3
    assert 0.9 < max(areas) <= 1


def test_decoder_takes_the_light_of_the_target_and_mostly_the_intrinsics_of_the_source(
    training_images,
):
    torch.manual_seed(0)
    model = create_tiny_model("latent-intrinsics", 3).requires_grad_(False)
    (stage,) = model.stages(training_images)
    batch = create_batch(stage, 100)
    decoder_inputs = []
    model.decoder.register_forward_pre_hook(lambda module, inputs: decoder_inputs.extend(inputs))
    stage.updates[0].loss(batch, {})
    intrinsics, light_code = decoder_inputs
    source, target = (model.encoder(2 * batch[key] - 1) for key in ("source", "target"))
    torch.testing.assert_close(light_code, target.light_code)
    is_source, is_target = (
        (intrinsics[0] - encoding.intrinsics[0]).abs().amax((1, 2, 3)) < 1e-3
        for encoding in (source, target)
    )
    assert (is_source ^ is_target).all()
    assert 3 <= is_target.sum() <= 20


def test_it_trains_on_multi_illumination_without_labels(tmp_path):
    for scene in range(2):
        for light in range(25):
            path = tmp_path / f"main_room{scene}" / f"dir_{light}_mip2.jpg"
            save_image(path, create_image(scene, 40, 60) // (1 + light % 3))
    scenes = DataRoot(tmp_path).scenes(benchmark="multi-illumination")
    model = create_tiny_model("latent-intrinsics", 3, {"mirror": False})
    (stage,) = model.stages(TrainingImages(scenes, 32, 256))
    losses = stage.updates[0].loss(create_batch(stage), {})
    assert len(stage.samples) == 50
    assert sum(losses.values()).isfinite()


@pytest.mark.parametrize(
    ("key", "value"), [("modulation", 0.0), ("dropout", 1.0), ("noise_fraction", 1.0)]
)
def test_invalid_setting_is_named(key, value):
    with pytest.raises(RelightbenchError, match=f"{key} must be .* got {value}"):
        create_model("latent-intrinsics", 3, {key: value})
