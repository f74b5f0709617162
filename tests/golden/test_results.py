"""Signatures, `result.json` and `leaderboard.csv` for seeded inputs equal the stored files.

After an intended change, set `UPDATE_GOLDEN=1` to rewrite the files in `results/`.
"""

import csv
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import relightbench
from tests.support import create_random_lpips_weights

GOLDEN_DIRECTORY = Path(__file__).with_name("results")
VERSION_2_RESULT = Path(__file__).with_name("result-2.json")
# These depend on the release or on the temporary directory, not on the inputs.
UNPINNED_KEYS = ("relightbench_version", "format_version", "source_hash")
LABELS = "image,angle,temperature\nImage300,0,2500\nImage301,45,6500\nImage302,90,4500\n"
ESTIMATES = "image,angle,temperature\nImage300,315,3500\nImage301,180,6500\nImage302,90,3000\n"


def create_pixels(seed, noise=0):
    """Return a 48 x 64 image of 8 x 8 blocks, from integer arithmetic only."""
    blocks = np.random.default_rng(seed).integers(40, 216, (6, 8, 3))
    pixels = blocks.repeat(8, axis=0).repeat(8, axis=1)
    offsets = np.random.default_rng([seed, noise]).integers(-noise, noise + 1, pixels.shape)
    return (pixels + offsets).clip(0, 255).astype(np.uint8)


def write_images(directory, names, noise=0, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        path = directory / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_pixels(seed, noise)).save(path)
    return directory


def assert_matches(actual, expected, location=""):
    """Compare JSON values. Floats may differ by rounding; a mapping may have gained keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), location
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{location}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{location}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-6), location
    else:
        assert actual == expected, location


def read_golden_file(name, actual_text):
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN_DIRECTORY / name).write_text(actual_text)
    return (GOLDEN_DIRECTORY / name).read_text()


def assert_result_is_golden(name, result, tmp_path):
    result.save(tmp_path / "saved")
    (path,) = (tmp_path / "saved").glob("*/result.json")
    record = json.loads(path.read_text())
    record = {key: value for key, value in record.items() if key not in UNPINNED_KEYS}
    expected = read_golden_file(f"{name}.json", json.dumps(record, indent=1) + "\n")
    assert_matches(record, json.loads(expected))


def parse_csv(text):
    def parse_cell(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    rows = csv.DictReader(text.splitlines())
    return [{key: parse_cell(cell) for key, cell in row.items()} for row in rows]


def test_track_1_result_with_diagnostics(tmp_path):
    names = ["Image300", "Image301", "Image302"]
    result = relightbench.evaluate(
        write_images(tmp_path / "team", names, noise=12),
        track=1,
        truth=write_images(tmp_path / "truth", names),
        inputs=write_images(tmp_path / "inputs", names, first_seed=10),
        metrics="psnr,ssim,rmse,delta_e",
        diagnostics=True,
    )
    assert_result_is_golden("track1", result, tmp_path)


def test_track_1_result_with_lpips(tmp_path):
    names = ["Image300", "Image301"]
    result = relightbench.evaluate(
        write_images(tmp_path / "team", names, noise=30),
        track=1,
        truth=write_images(tmp_path / "truth", names),
        lpips_weights=create_random_lpips_weights("alex"),
        device="cpu",
    )
    assert_result_is_golden("track1-lpips", result, tmp_path)


def test_track_2_result(tmp_path):
    (tmp_path / "truth.csv").write_text(LABELS)
    (tmp_path / "team.csv").write_text(ESTIMATES)
    result = relightbench.evaluate(tmp_path / "team.csv", track=2, truth=tmp_path / "truth.csv")
    assert_result_is_golden("track2", result, tmp_path)


def test_track_3_result_with_metric_variants_and_an_exact_image(tmp_path):
    names = ["Pair000", "Pair001", "Pair002"]
    predictions = write_images(tmp_path / "team", names, noise=20)
    write_images(predictions, names[:1])
    result = relightbench.evaluate(
        predictions,
        track=3,
        truth=write_images(tmp_path / "truth", names),
        metrics="psnr,ssim",
        ssim="uniform",
        crop_border=2,
    )
    assert_result_is_golden("track3", result, tmp_path)


def test_pairs_result_with_scene_directories(tmp_path):
    names = ["kitchen/0", "kitchen/1", "lobby/0", "lobby/1"]
    write_images(tmp_path / "data/test/input", names, first_seed=10)
    write_images(tmp_path / "data/test/target", names)
    result = relightbench.evaluate(
        write_images(tmp_path / "team", names, noise=8),
        benchmark="pairs",
        data=tmp_path / "data",
        metrics="psnr,ssim",
    )
    assert_result_is_golden("pairs", result, tmp_path)


def test_leaderboard_csv(tmp_path):
    names = [f"Image{number}" for number in range(300, 308)]
    for team, noise in [("ada", 6), ("ada-again", 6), ("bo", 7), ("cy", 30)]:
        write_images(tmp_path / "uploads" / team, names, noise)
    relightbench.leaderboard(
        [tmp_path / "uploads"],
        out=tmp_path / "board",
        track=1,
        truth=write_images(tmp_path / "truth", names),
        inputs=write_images(tmp_path / "inputs", names, first_seed=10),
        metrics="psnr,ssim",
    )
    actual = (tmp_path / "board/leaderboard.csv").read_text()
    assert_matches(parse_csv(actual), parse_csv(read_golden_file("leaderboard.csv", actual)))


def test_result_of_format_version_2_loads_with_every_field():
    stored = json.loads(VERSION_2_RESULT.read_text())
    assert stored.pop("format_version") == 2
    result = relightbench.Result.load(VERSION_2_RESULT)
    assert result.scores["psnr"] == math.inf
    assert_matches(result.to_json(), stored)
