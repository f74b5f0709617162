"""`ema_decay`, `clip_norm`, `accumulation_steps` and `patch_size`, against independent loops."""

import signal
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import relightbench
from relightbench.io import storage
from relightbench.runner.api import ANY_SIZE, Settings, TrainingImages
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.samples import Pairs
from relightbench.runner.settings import apply_overrides
from relightbench.runner.tile_cache import TiledImage
from relightbench.runner.training.trainer import Callback
from tests.runner.training.support import Interrupt, StepHook, read_weights
from tests.support import (
    build_training_command,
    create_image,
    run_cli,
    run_cli_in_subprocess,
    save_image,
    train_tiny_model,
)

LINEAR = "tests.plugins:Linear"
FLOAT32_CPU = {"device": "cpu", "precision": "fp32"}


class WeightRecorder(Callback):
    """Records the colour matrix of `Linear` before the first step, and after each step."""

    def __init__(self):
        self.vectors = []

    def on_step_start(self, trainer, batch):
        if not self.vectors:
            self.on_step_end(trainer)

    def on_step_end(self, trainer):
        self.vectors.append(flatten_parameters(trainer.baseline))


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def train_linear(root, directory, settings, callbacks=()):
    train_tiny_model(LINEAR, root, directory, settings, callbacks=callbacks, **FLOAT32_CPU)
    return flatten_parameters(relightbench.load_run(directory, LINEAR))


def test_saved_weights_are_the_exponentially_weighted_mean_of_the_steps(rendered, tmp_path):
    recorder = WeightRecorder()
    saved = train_linear(rendered, tmp_path / "ema", {"ema_decay": 0.7}, [recorder])
    expected = np.average(recorder.vectors[1:], axis=0, weights=[0.7**3, 0.7**2, 0.7, 1])
    assert saved.numpy() == pytest.approx(expected, abs=1e-6)
    assert torch.equal(recorder.vectors[-1], train_linear(rendered, tmp_path / "plain", {}))


def test_clip_norm_bounds_each_sgd_step(rendered, tmp_path):
    recorder = WeightRecorder()
    train_linear(rendered, tmp_path, {"clip_norm": 0.01, "cosine": False}, [recorder])
    step_lengths = torch.stack(recorder.vectors).diff(dim=0).norm(dim=1)
    assert step_lengths.numpy() == pytest.approx(0.5 * 0.01, rel=1e-3)  # the rate times the norm


def test_accumulation_equals_a_larger_batch(rendered, tmp_path):
    accumulated = train_linear(rendered, tmp_path / "a", {"batch_size": 2, "accumulation_steps": 3})
    torch.testing.assert_close(
        accumulated, train_linear(rendered, tmp_path / "b", {"batch_size": 6})
    )


def test_accumulation_keeps_the_samples_of_an_epoch(rendered, tmp_path):
    settings = {"steps": 0, "epochs": 1, "sources": "track1", "accumulation_steps": 3}
    assert train_tiny_model(LINEAR, rendered, tmp_path, settings).training["stage_steps"] == [2]


def test_all_settings_resume_exactly_in_every_stage(rendered, tmp_path):
    settings = {"ema_decay": 0.9, "clip_norm": 0.5, "accumulation_steps": 2, "patch_size": 32}
    options = {"settings": settings | {"size": 512}, "device": "cpu"}
    method = "tests.plugins:Faulty"
    train_tiny_model(method, rendered, tmp_path / "whole", **options)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_tiny_model(
                method, rendered, tmp_path / "parts", callbacks=[Interrupt(1)], **options
            )
    train_tiny_model(method, rendered, tmp_path / "parts", **options)
    assert read_weights(tmp_path / "parts") == read_weights(tmp_path / "whole")


def test_early_stopping_selects_among_averaged_weights_after_resuming(rendered, tmp_path):
    method = "tests.plugins:Overshooting"
    arguments = method, rendered, tmp_path, {"ema_decay": 0.5}
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(*arguments, device="cpu", callbacks=[Interrupt(4)])
    weights, _ = RunDirectory(tmp_path).read_latest_weights()
    assert weights["part.0"] == pytest.approx(np.average([1, 2, 3, 4, 5], weights=[1, 2, 4, 8, 16]))
    train_tiny_model(*arguments, device="cpu")
    expected = np.average([1, 2, 3, 4], weights=[1, 2, 4, 8])  # the average that is nearest to 3
    assert relightbench.load_run(tmp_path, method).part[0].item() == pytest.approx(expected)


def test_patch_size_and_size_replace_each_other():
    patches = apply_overrides(Settings(), {"patch_size": "128"})
    assert (patches.training_side, patches.inference_size, patches.tile) == (128, ANY_SIZE, 128)
    assert apply_overrides(patches, {"size": 64}) == Settings(size=64)


def write_pairs(directory, shapes):
    """Each target is its source inverted. Returns the training sources."""
    sources = [create_image(seed, *shape) for seed, shape in enumerate(shapes)]
    splits = {"train": sources, "test": [create_image(99, 70, 90)]}
    for split, images in splits.items():
        for index, image in enumerate(images):
            save_image(directory / split / "input" / f"{split}{index}.png", image)
            save_image(directory / split / "gt" / f"{split}{index}.png", 255 - image)
    return sources


def test_patches_are_aligned_crops_at_native_resolution(tmp_path):
    sources = write_pairs(tmp_path / "data", [(150, 300), (200, 140), (40, 20)])
    positions = set()

    def locate_patches(trainer, batch):
        assert torch.equal(batch["target"], 255 - batch["source"])
        for patch in batch["source"].numpy():
            assert patch.shape == (32, 32, 3)
            (position,) = [
                (index, top, left)
                for index, source in enumerate(sources)
                for top, left in np.argwhere((source == patch[0, 0]).all(axis=2)).tolist()
                if np.array_equal(source[top : top + 32, left : left + 20], patch[:, :20])
            ]
            positions.add(position)

    root = relightbench.DataRoot(tmp_path / "data")
    settings = {"patch_size": 32, "steps": 9}
    options = {"benchmark": "pairs", "callbacks": [StepHook(locate_patches)]}
    train_tiny_model(LINEAR, root, tmp_path / "run", settings, **options)
    assert {index for index, _, _ in positions} == {0, 1, 2}
    assert len(positions) > 12
    assert Image.open(tmp_path / "run/predictions/test0.png").size == (90, 70)


@pytest.mark.parametrize(
    ("preset", "overrides", "native_size", "expected_patch_size", "expected_tile"),
    [
        ("paper", {}, 80, 72, 72),
        ("quick", {"steps": 1}, 120, 96, 96),
        ("paper", {"patch_size": 100}, 120, 96, 96),
        ("paper", {"patch_size": 100, "tile": 100}, 120, 96, 100),
        ("paper", {"tile": 0}, 40, 48, 0),
    ],
)
def test_prediction_is_at_native_resolution_in_tiles_of_the_fitted_patch(
    preset, overrides, native_size, expected_patch_size, expected_tile, tmp_path
):
    write_pairs(tmp_path / "data", [(native_size, 130)])
    options = {"benchmark": "pairs", "data": tmp_path / "data", "metrics": "psnr"}
    (result,) = relightbench.train_baseline(
        "tests.plugins:Patched", preset=preset, settings=overrides, out=tmp_path / "run", **options
    )
    settings = result.training["settings"]
    assert (settings["patch_size"], settings["tile"]) == (expected_patch_size, expected_tile)
    assert result.training["enlargement"] is None


# A checkpoint is due after every step, and the process is killed during the fourth.
KILL_CODE = """
import os, signal
from relightbench.runner.training.trainer import Callback, Trainer
Trainer.next_checkpoint_time = property(lambda _: 0, lambda *_: None)
Callback.on_step_start = lambda _, trainer, batch: (
    trainer.state.step == 3 and os.kill(os.getpid(), signal.SIGKILL)
)
"""


def test_nafnet_with_patches_and_ema_resumes_exactly_after_sigkill(tmp_path):
    write_pairs(tmp_path / "data", [(150, 300), (200, 140), (40, 20)])
    root = relightbench.DataRoot(tmp_path / "data")
    options = ["--benchmark=pairs", "--device=cpu", "--set=steps=6"]
    options += ["--set=patch_size=32", "--set=ema_decay=0.9"]
    killed, whole = (
        build_training_command(root, tmp_path / name, *options, name="nafnet")
        for name in ("killed", "whole")
    )
    assert run_cli_in_subprocess(*killed, setup_code=KILL_CODE).returncode == -signal.SIGKILL
    assert RunDirectory(tmp_path / "killed").read_latest_weights()[1] == "step 3 of stage 1"
    run_cli(*killed)
    run_cli(*whole)
    assert read_weights(tmp_path / "killed") == read_weights(tmp_path / "whole")


def test_depth_patch_is_the_crop_under_its_source_patch(rendered):
    scenes = rendered.scenes(benchmark="ntire2021-1")
    data = TrainingImages(scenes, size=32, native_size=64, is_cropped=True)
    samples = Pairs(data, Settings(sources="track1", mirror=False, depth=True))
    data.cache_layers()
    sample = samples.draw(0, np.random.default_rng(0))
    name = next(iter(scenes))
    source = scenes[name][scenes.lighting.source].read()
    windows = np.lib.stride_tricks.sliding_window_view(source, (32, 32, 3))
    ((top, left),) = np.argwhere((windows == sample["source"]).all(axis=(2, 3, 4, 5)))
    expected = scenes.depths[name].read()[top : top + 32, left : left + 32]
    assert np.array_equal(sample["depth"][..., 0], expected)


def test_drawing_a_patch_does_not_load_its_image(tmp_path):
    (source,) = write_pairs(tmp_path, [(1000, 1500)])
    scenes = relightbench.DataRoot(tmp_path).scenes(benchmark="pairs")
    data = TrainingImages(scenes, size=32, native_size=1000, is_cropped=True)
    samples = Pairs(data, Settings(sources="track1", mirror=False))
    data.cache_layers()
    tracemalloc.start()
    samples.draw(0, np.random.default_rng(0))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < source.nbytes / 4
    assert not list(storage.get_cache_directory().rglob("*.layer"))


@given(
    height=st.integers(1, 300),
    width=st.integers(1, 300),
    dtype=st.sampled_from([np.uint8, np.float32]),
    bounds=st.tuples(*[st.integers(0, 320)] * 4),
    corrupt_fraction=st.none() | st.floats(0, 0.99),
)
def test_tiled_image_slices_like_its_array_despite_corruption(
    tmp_path_factory, height, width, dtype, bounds, corrupt_fraction
):
    image = (np.random.default_rng(0).random((height, width, 3)) * 255).astype(dtype)
    path = tmp_path_factory.mktemp("tiles") / "0"
    TiledImage(path, lambda: image)
    if corrupt_fraction is not None:
        content = bytearray(path.read_bytes())
        content[int(corrupt_fraction**3 * len(content))] ^= 1
        path.write_bytes(content)
    tiled = TiledImage(path, lambda: image if corrupt_fraction is not None else pytest.fail())
    top, left, row_count, column_count = bounds
    region = slice(top, top + row_count), slice(left, left + column_count)
    assert np.array_equal(tiled[region], image[region])
    assert np.array_equal(np.asarray(tiled), image)
