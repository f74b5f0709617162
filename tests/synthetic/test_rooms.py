"""Rendered rooms: their light transport, and their use in place of Multi-Illumination."""

import json
import shutil
from dataclasses import replace

import mitsuba
import numpy as np
import pytest
from safetensors.numpy import load_file

import relightbench
from relightbench import RelightbenchError
from relightbench.benchmarks import multi_illumination
from relightbench.runner.api import TrainingImages
from relightbench.synthetic.rooms import transport
from relightbench.synthetic.rooms.layout import create_room
from relightbench.synthetic.tracing import RayTracer
from relightbench_baselines.gain_field.method import GainField
from relightbench_baselines.gain_field.soft import MIRRORED_FLASHES
from tests.support import load_image

OPTIONS = {"family": "rooms", "scenes": 10, "size": 32}


@pytest.fixture(scope="module", autouse=True)
def one_test_scene():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multi_illumination, "TEST_SCENES", multi_illumination.TEST_SCENES[:1])
        yield


@pytest.fixture(scope="module")
def rooms(tmp_path_factory, one_test_scene):
    return relightbench.render(tmp_path_factory.mktemp("rooms"), **OPTIONS)


def trace_paths(layout, light_position, size, max_depth):
    """Return the mean radiance from the path tracer of Mitsuba, with diffuse materials."""
    camera = layout.camera
    target = camera.position + camera.axes[1]
    scene = {
        "type": "scene",
        "integrator": {"type": "path", "max_depth": max_depth},
        "light": {"type": "point", "position": light_position.tolist()},
        "sensor": {
            "type": "perspective",
            "fov": camera.field_of_view,
            "to_world": mitsuba.ScalarTransform4f().look_at(camera.position, target, [0, 0, 1]),
            "film": {"type": "hdrfilm", "width": size[0], "height": size[1]},
        },
    }
    for index, shape in enumerate(RayTracer(layout.parts)._scene.shapes()):
        shape.set_bsdf(
            mitsuba.load_dict({"type": "twosided", "inner": shape.bsdf()}, parallel=False)
        )
        scene[f"part{index}"] = shape
    return np.array(mitsuba.render(mitsuba.load_dict(scene, parallel=False), spp=16)).mean()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_indirect_light_is_at_least_half_of_the_path_traced_value(seed):
    generator = np.random.default_rng(seed)
    layout = create_room(generator)
    tracer = RayTracer(layout.parts)
    lights = transport.LightTransport(generator, layout, tracer)
    camera = layout.camera
    size = (36, 24)
    hits = tracer.trace(
        camera.position, camera.position + camera.axes[1], camera.field_of_view, size
    )
    geometry = [values[hits.mask] for values in (hits.positions, hits.normals, hits.views)]
    diffuse, _ = lights.shade(transport.Surfaces(*geometry, np.ones(hits.mask.sum())))
    actual = (diffuse[-1].T / lights._lamp_color * hits.albedo[hits.mask]).mean()
    direct, total = (trace_paths(layout, lights._lamp_positions[0], size, n) for n in (2, 12))
    # Surfaces that the flash position cannot see reflect nothing, so some light is lost: these
    # rooms keep 58% to 74% of it.
    assert 0.5 < (actual - direct) / (total - direct) < 1


def test_rooms_are_synthetic_multi_illumination_scenes(rooms):
    scenes = rooms.scenes(benchmark="multi-illumination")
    assert list(scenes) == [f"room{number:04d}" for number in range(10)]
    assert list(scenes.lights) == list(range(25))
    assert scenes["room0003"][7].decode().mark == "synthetic"
    assert load_image(rooms.path / "test/everett_dining1/lamp_mip2.jpg").shape == (32, 48, 3)


def test_flashes_brighten_the_side_that_they_point_at(rooms):
    def get_mean_image(flash):
        paths = rooms.path.glob(f"train/*/dir_{flash}_mip2.jpg")
        return np.mean([load_image(path) for path in paths], axis=(0, 3))

    # These three flashes reach these sides of the real photographs directly.
    left, right, top = map(get_mean_image, (2, 3, 20))
    assert left[:, :12].mean() > left[:, -12:].mean() + 40
    assert right[:, -12:].mean() > right[:, :12].mean() + 40
    assert top[:8].mean() > top[-8:].mean() + 40


def test_mirrored_flashes_have_mirrored_directions():
    azimuths, polar_angles = transport._FLASH_ANGLES.T
    sines = np.sin(polar_angles)
    axes = np.column_stack([sines * np.cos(azimuths), sines * np.sin(azimuths), polar_angles])
    np.testing.assert_allclose(axes[list(MIRRORED_FLASHES)], axes * [-1, 1, 1], atol=1e-9)


def test_rerun_restores_missing_and_truncated_images_exactly(rooms, tmp_path):
    copy = shutil.copytree(rooms.path, tmp_path / "copy")
    names = ["train/room0004/dir_9_mip2.jpg", "train/room0004/window_1_mip2.jpg"]
    (copy / names[0]).unlink()
    (copy / names[1]).write_bytes((copy / names[1]).read_bytes()[:-50])
    relightbench.render(copy, **OPTIONS)
    for name in names:
        assert (copy / name).read_bytes() == (rooms.path / name).read_bytes()
    with pytest.raises(RelightbenchError, match="render into a new directory"):
        relightbench.render(copy, scenes=10, size=32)
    with pytest.raises(RelightbenchError, match="only to family outdoor"):
        relightbench.render(copy, private=True, **OPTIONS)


def test_training_on_rooms_changes_only_the_soft_branch(rooms, rendered, tmp_path):
    settings = {"rooms": rooms.path, "steps": 2, "batch_size": 2, "pretrained": False}
    options = {"track": 3, "data": rendered.path, "metrics": "psnr", "init": "gain-field"}
    relightbench.train_baseline("gain-field", settings=settings, out=tmp_path, **options)
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["soft"]
    before = relightbench.load_run("gain-field").state_dict()
    after = load_file(tmp_path / "weights.safetensors")
    changed = {key for key in before if not np.array_equal(before[key], after[key])}
    assert all(key.startswith("soft.") for key in changed)
    assert not any(key.startswith("soft.backbone.") for key in changed)
    assert "soft.head.0.weight" in changed


def test_soft_branch_trains_on_the_multi_illumination_layout(rooms):
    model = GainField(replace(GainField.defaults, soft=True), track=3)
    data = TrainingImages(rooms.scenes(benchmark="multi-illumination"), 128, 256)
    (stage,) = model.stages(data)
    sample = stage.samples.draw(7, np.random.default_rng(0))
    assert sample["flash"] == 7
    reduced = sample["source"].reshape(24, 4, 24, 4, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(sample["targets"][..., 21:24], reduced, atol=0.51)
