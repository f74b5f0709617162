"""The `gain-field` method and its shipped weights."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import load_file, save_file
from skimage import data

import relightbench
from relightbench import Light
from relightbench.benchmarks.vidit.lights import DIRECTIONS
from relightbench.runner.registry import find_baseline
from relightbench_baselines.common.layers import resize_features
from relightbench_baselines.common.optim import orthogonalise_matrices
from relightbench_baselines.gain_field import field
from tests.support import (
    ALEXNET,
    REAL,
    create_image,
    load_image,
    needs_shared,
    read_directory,
    run_cli,
    save_image,
    train_tiny_model,
)


def predict_image(tmp_path, source, *options):
    out = tmp_path / f"out{len(list(tmp_path.iterdir()))}.png"
    run_cli("predict", "gain-field", source, *options, "--out", out)
    return load_image(out)


def test_shipped_weights_beat_references_and_declare_extra_data(rendered, tmp_path):
    assert sum(map(len, read_directory(find_baseline("gain-field").shipped_run).values())) < 1e7
    for track, key, gain in [(1, "psnr", 2), (3, "psnr", 2), (2, "angle_accuracy", 0.4)]:
        result = relightbench.run(
            "gain-field", track=track, data=rendered.path, metrics="psnr", out=tmp_path / f"{track}"
        )
        reference = train_tiny_model(
            "constant" if track == 2 else "copy",
            rendered,
            tmp_path / f"reference{track}",
            track=track,
        )
        assert result.scores[key] > reference.scores[key] + gain
    assert "extra data: synthetic" in run_cli("leaderboard", tmp_path / "1").stdout


def test_predict_sets_direction_and_temperature_independently(rendered, tmp_path):
    scenes = list(rendered.scenes().values())[:5]
    for options, expected, other in [
        (["--kelvin", 2500], Light(0, 2500), Light(0, 4500)),
        (["--direction", "s"], Light(180, 4500), Light(180, 2500)),
        (["--direction", "-90", "--kelvin", 6500], Light(270, 6500), Light(90, 6500)),
        (["--guide", scenes[0][Light(90, 2500)].file.disk_path], Light(90, 2500), Light(270, 2500)),
    ]:
        outputs = np.array(
            [
                predict_image(tmp_path, scene[Light(0, 4500)].file.disk_path, *options)
                for scene in scenes
            ]
        )
        right, wrong = (
            relightbench.psnr(outputs, np.array([scene[light].read() for scene in scenes])).mean()
            for light in (expected, other)
        )
        assert right > wrong + 1
    photo = save_image(tmp_path / "photo.jpg", create_image(0, 31, 200))
    assert predict_image(tmp_path, photo, "--direction", 30.5).shape == (31, 200, 3)
    for options, message in [
        ([], "say which light"),
        (["--direction", "up"], "degrees"),
        (["--kelvin", 4.5], "from 1500"),
    ]:
        assert (
            message
            in run_cli(
                "predict", "gain-field", photo, *options, "--out", tmp_path / "no.png", exit_code=1
            ).stderr
        )


@pytest.mark.parametrize(
    "options", [{"track": 1}, {"benchmark": "ntire2021-2"}, {"benchmark": "pairs"}]
)
def test_shipped_weights_fine_tune_on_other_benchmarks(rendered, tmp_path, options):
    for name in (
        "train/input/a",
        "train/gt/a",
        "train/input/b",
        "train/gt/b",
        "test/input/a",
        "test/gt/a",
    ):
        save_image(tmp_path / f"data/{name}.png", create_image(len(name), 64, 90))
    root = (
        relightbench.DataRoot(tmp_path / "data")
        if options.get("benchmark") == "pairs"
        else rendered
    )
    result = train_tiny_model(
        "gain-field",
        root,
        tmp_path / "run",
        {"width": 16, "size": 64},
        init="gain-field",
        **options,
    )
    assert "starting from a run on synthetic" in result.training["training_set"]
    assert result.training["extra_data"]


def test_banded_field_equals_the_training_formula(monkeypatch):
    monkeypatch.setattr(field, "_BAND_PIXEL_COUNT", 500)
    image, coefficients = torch.rand(2, 3, 45, 70), torch.rand(2, 9, 8, 12) / 2
    torch.testing.assert_close(
        field.apply_field(image, coefficients, None, 0),
        field.apply_coefficients(resize_features(coefficients, image), image).clamp(0, 1),
    )


def test_orthogonalisation_keeps_singular_vectors_and_normalises_singular_values():
    gradient = (
        torch.randn(16, 40, generator=torch.manual_seed(0)) * torch.linspace(0.3, 1, 16)[:, None]
    )
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    sizes = left.T @ orthogonalise_matrices(gradient).float() @ right.T
    assert (sizes - torch.eye(16)).abs().max() < 0.35


def convert_to_tensor(pixels):
    return torch.from_numpy(np.array(pixels)).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "rocket"])
def test_photographs_get_only_a_smooth_neutral_gain(name):
    model = relightbench.load_run("gain-field")
    image = convert_to_tensor(getattr(data, name)()[::2, ::2])
    is_measurable = ((image > 0.02) & (image < 0.7)).all(dim=1)
    gains = []
    for direction in "EW":
        model.set_target_light(direction, None)
        with torch.no_grad():
            relit = model.relight(image, None)
        assert relit[image == 0].sum() == 0  # Haze would lift black.
        gain = (relit / image).movedim(1, -1)[is_measurable]
        assert gain.std(dim=1).max() < 1e-3
        assert gain.min() > 0.6
        assert gain.max() < 1.5
        gains.append(gain)
    assert (gains[0] - gains[1]).abs().mean() > 0.01


def test_each_image_of_a_batch_takes_its_own_branch(rendered):
    model = relightbench.load_run("gain-field")
    outdoor = rendered.scenes()["Image001"][Light(0, 4500)].read()
    images = torch.cat([convert_to_tensor(outdoor), convert_to_tensor(data.astronaut()[::8, ::8])])
    guides = images.flip(0)
    with torch.no_grad():
        together = model.relight(images, guides)
        apart = [model.relight(images[[index]], guides[[index]]) for index in (0, 1)]
        model.soft = None
        hard = model.relight(images, guides)
    torch.testing.assert_close(together, torch.cat(apart), atol=1e-3, rtol=0)
    torch.testing.assert_close(together[0], hard[0])
    assert (together[1] - hard[1]).abs().mean() > 0.02


def test_run_without_the_soft_branch_still_loads(rendered, tmp_path):
    shipped = find_baseline("gain-field").shipped_run
    record = json.loads((shipped / "settings.json").read_text())
    for key in ("soft", "rooms"):
        del record["settings"][key]
    (tmp_path / "run").mkdir()
    (tmp_path / "run/settings.json").write_text(json.dumps(record | {"changed": {}}))
    weights = load_file(shipped / "weights.safetensors")
    hard_weights = {key: value for key, value in weights.items() if not key.startswith("soft.")}
    save_file(hard_weights, tmp_path / "run/weights.safetensors")
    source = rendered.scenes()["Image001"][Light(0, 4500)].file.disk_path
    run_cli("predict", tmp_path / "run", source, "--direction", "E", "--out", tmp_path / "old.png")
    expected = predict_image(tmp_path, source, "--direction", "E")
    np.testing.assert_array_equal(load_image(tmp_path / "old.png"), expected)


@needs_shared
def test_shipped_weights_beat_copying_on_real_rooms(tmp_path):
    cases = REAL / "multi-illumination/cases"
    for source in sorted((cases / "input").iterdir()):
        guide = cases / "guide" / source.name
        relightbench.predict("gain-field", [source], tmp_path / source.name, guide=guide)
    result, copied = relightbench.evaluate(
        [tmp_path, cases / "input"],
        track=3,
        truth=cases / "truth",
        inputs=cases / "input",
        lpips_weights=ALEXNET,
        diagnostics=True,
    )
    assert result.scores["mps"] >= copied.scores["mps"]
    assert result.scores["psnr"] >= copied.scores["psnr"] + 0.3
    assert result.diagnostics["shading"]["mean"] > 0


@needs_shared
def test_shipped_weights_beat_copying_on_real_vidit_frames(tmp_path):
    frames = {}
    for scene in "ABCD":
        with Image.open(REAL / f"directions/{scene}_directions.gif") as gif:
            frames[scene] = [
                np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)
            ]
    rows = list(csv.DictReader((REAL / "transfer.csv").read_text().splitlines()))
    for row in rows:
        for directory, key in [
            ("input", "source_frame"),
            (f"to/{row['target_direction']}", "source_frame"),
            ("truth", "target_frame"),
        ]:
            save_image(
                tmp_path / directory / f"{row['name']}.png",
                frames[row["scene"]][int(row[key])],
                compress_level=1,
            )
    for direction_directory in (tmp_path / "to").iterdir():
        relightbench.predict(
            "gain-field",
            [direction_directory],
            tmp_path / "result" / direction_directory.name,
            direction=direction_directory.name,
        )
    options = {
        "track": 3,
        "truth": tmp_path / "truth",
        "inputs": tmp_path / "input",
        "lpips_weights": ALEXNET,
        "diagnostics": True,
    }
    result, copied = relightbench.evaluate([tmp_path / "result", tmp_path / "input"], **options)
    assert round(result.scores["mps"], 3) >= 0.652
    assert result.scores["psnr"] > copied.scores["psnr"] + 4
    assert result.diagnostics["shading"]["mean"] > 0

    inputs = torch.from_numpy(
        np.array([load_image(tmp_path / f"input/{row['name']}.png") for row in rows])
    )
    with torch.no_grad():
        angles, _ = relightbench.load_run("gain-field").estimate(inputs.permute(0, 3, 1, 2) / 255)
    right = [
        DIRECTIONS[angle // 45] == row["source_direction"]
        for angle, row in zip(angles, rows, strict=True)
    ]
    assert np.mean(right) >= 0.7

    for number in range(1, 7):
        change = ["--direction", "SE"] if number <= 3 else ["--kelvin", 4500]
        run_cli(
            "predict",
            "gain-field",
            REAL / f"input/Scene{number}.png",
            *change,
            "--out",
            tmp_path / f"pairs/Scene{number}.png",
        )
    result, copied = relightbench.evaluate(
        [tmp_path / "pairs", REAL / "input"], track=1, truth=REAL / "truth", lpips_weights=ALEXNET
    )
    assert result.scores["mps"] > copied.scores["mps"]
    assert result.scores["psnr"] > copied.scores["psnr"]
