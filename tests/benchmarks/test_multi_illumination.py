"""Both protocols of Multi-Illumination."""

import csv
import hashlib
import io
import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

import relightbench
from relightbench import DataRoot, RelightbenchError
from relightbench.benchmarks import multi_illumination
from relightbench.benchmarks import multi_illumination_in_scene as in_scene
from relightbench.metrics.lpips.weights import load_lpips_weights
from relightbench.scoring.metric_collection import MetricCollection
from tests.benchmarks.support import TRAINING_OPTIONS, compute_expected_scores, run_every_command
from tests.support import (
    ALEXNET,
    REAL,
    add_noise,
    create_image,
    encode_zip,
    load_image,
    needs_shared,
    read_directory,
    run_cli,
    save_image,
    serve_files,
)

BENCHMARK = ["--benchmark", "multi-illumination"]
IN_SCENE = "multi-illumination-in-scene"
PROBES = {
    "chrome": {"bounding_box": {"x": 1250, "y": 2000.5, "w": 1000, "h": 990}},
    "gray": {"bounding_box": {"x": 5400, "y": 3300, "w": 600, "h": 700}},
}


def create_jpeg(scene, light):
    file = io.BytesIO()
    Image.fromarray(add_noise(create_image(scene, 40, 60), light, 30)).save(file, "JPEG")
    return file.getvalue()


def create_archive(scenes, first_seed):
    members = {"a/thumb.jpg": create_jpeg(0, 0)}
    for seed, scene in enumerate(scenes, first_seed):
        members[f"{scene}/meta.json"] = json.dumps(PROBES)
        members |= {f"{scene}/dir_{n}_mip2.jpg": create_jpeg(seed, n) for n in range(25)}
    return encode_zip(members)


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """A root with two test scenes and two draws, which stand for the thirty and twelve."""
    test_scenes = multi_illumination.TEST_SCENES[:2]
    monkeypatch.setattr(multi_illumination, "TEST_SCENES", test_scenes)
    monkeypatch.setattr(multi_illumination, "DRAWS", 2)
    monkeypatch.setattr(multi_illumination, "SIDE", 32)
    training_scenes = ["main_a", "main_b", "kingston_bigbathroom2"]
    archives = {
        "multi_illumination_test_mip2_jpg.zip": create_archive(test_scenes, 0),
        "multi_illumination_train_mip2_jpg.zip": create_archive(training_scenes, 10),
    }
    with serve_files(archives) as url:
        monkeypatch.setenv("RELIGHTBENCH_MULTI_ILLUMINATION_URL", url)
        run_cli("data", "download", *BENCHMARK, "--data", tmp_path / "data")
        yield tmp_path / "data"


def test_the_9000_cases_never_change():
    draws = list(multi_illumination.iter_case_draws())
    assert len(draws) == 9000
    assert all(source != target for _, _, source, target, _ in draws)
    assert all(scene != guide for _, scene, _, _, guide in draws)
    assert set(Counter((scene, source) for _, scene, source, *_ in draws).values()) == {12}
    assert len({(scene, target) for _, scene, _, target, _ in draws}) == 750
    assert hashlib.sha256(repr(draws).encode()).hexdigest()[:16] == "7ca8422960fd7f16"


def test_the_750_in_scene_cases_never_change():
    draws = list(in_scene.iter_case_draws())
    assert len({name for name, *_ in draws}) == len(draws) == 750
    assert all(target == (source + 12) % 25 for _, _, source, target, _ in draws)
    assert all(scene != guide for _, scene, _, _, guide in draws)
    assert hashlib.sha256(repr(draws).encode()).hexdigest()[:16] == "14e638e4f10d993a"


def test_download_train_and_rank(downloaded, tmp_path, monkeypatch):
    monkeypatch.setenv("RELIGHTBENCH_DATA", str(downloaded))
    records = json.loads(run_cli("benchmarks", "--format", "json").stdout)
    on_disk = {record["name"]: record["on disk"] for record in records}
    assert on_disk.pop("multi-illumination") == on_disk.pop(IN_SCENE) == "test, train"
    assert set(on_disk.values()) == {"nothing"}
    options = [*BENCHMARK, *TRAINING_OPTIONS, "--metrics", "signed_rmse,corrected_ssim,psnr"]
    for method in ("white-balance", "cfrn", "nrunet"):
        run_cli("train-baseline", method, *options, "--out", tmp_path / "runs" / method)
    for method in ("sa-ae", "dednet", "drnir"):
        output = ["--out", tmp_path / "rejected"]
        assert (
            "classify" in run_cli("train-baseline", method, *options, *output, exit_code=1).stderr
        )
        assert not (tmp_path / "rejected").exists()
    (table,) = relightbench.leaderboard([tmp_path / "runs"]).tables
    assert table.metrics[0] == "signed_rmse"
    assert "2 scenes" in table.title
    assert len(table.entries) == 4
    ranked = next(entry for entry in table.entries if entry.rank)
    assert "2 scenes" in ranked.result.training["training_set"]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_status_prints_the_command_that_restores_a_file(downloaded, is_deleted):
    options = [*BENCHMARK, "--data", downloaded]
    assert "fetched" not in run_cli("data", "download", *options).stdout
    expected = read_directory(downloaded)
    path = next(downloaded.rglob("everett*/dir_7_mip2.jpg"))
    path.write_bytes(path.read_bytes()[:-500])
    if is_deleted:
        path.unlink()
    lines = run_cli("data", "status", "--verify", *options).stdout.splitlines()
    (command,) = [line for line in lines if line.startswith("  relightbench")]
    run_cli(*command.split()[1:])
    assert read_directory(downloaded) == expected


def test_export_scores_alike_and_each_truth_is_prepared_once(downloaded, tmp_path, monkeypatch):
    run_cli("data", "export", tmp_path / "export", *BENCHMARK, "--data", downloaded)
    prepared = []
    prepare_targets = MetricCollection.prepare_targets

    def record_targets(self, targets, *arguments, **keywords):
        prepared.extend(targets)
        return prepare_targets(self, targets, *arguments, **keywords)

    monkeypatch.setattr(MetricCollection, "prepare_targets", record_targets)
    options = {"benchmark": "multi-illumination", "metrics": "signed_rmse"}
    inputs = tmp_path / "export/entrants/test/input"
    expected = relightbench.evaluate(inputs, data=downloaded, **options)
    assert len(prepared) == len({(item["scene"], item["light"]) for item in expected.items}) < 100
    actual = relightbench.evaluate(inputs, truth=tmp_path / "export/organiser", **options)
    assert actual.signature == expected.signature
    assert actual.items == expected.items


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(in_scene, "RESIZED_SIZE", (54, 36))
    monkeypatch.setattr(in_scene, "SIZE", (48, 32))
    benchmark = replace(in_scene.MULTI_ILLUMINATION_IN_SCENE, size=(48, 32))
    monkeypatch.setattr(in_scene, "MULTI_ILLUMINATION_IN_SCENE", benchmark)


def test_in_scene_works_with_every_command(downloaded, small_frames, tmp_path):
    table = run_every_command(tmp_path, ["--benchmark", IN_SCENE, "--data", downloaded], "cfrn")
    assert table.metrics[0] == "psnr"
    assert "masks:" in table.signature


def test_in_scene_masks_are_intersected_and_required(downloaded, small_frames, tmp_path):
    left_half = np.zeros((32, 48), np.uint8)
    left_half[:, :24] = 255
    cases = DataRoot(downloaded).split(benchmark=IN_SCENE).cases
    for case in cases:
        save_image(tmp_path / f"black/{case.name}.png", np.zeros((32, 48, 3), np.uint8))
        save_image(tmp_path / f"masks/{case.name}.png", left_half)
    options = {"benchmark": IN_SCENE, "data": downloaded, "metrics": "psnr"}
    result = relightbench.evaluate(tmp_path / "black", masks=tmp_path / "masks", **options)
    mask = left_half > 0
    mask[16:25, 8:18] = False  # the chrome probe
    error = np.square(cases[0].truth.read()[mask].astype(float)).mean()
    assert result.items[0]["psnr"] == pytest.approx(10 * np.log10(255**2 / error))
    next(downloaded.rglob("everett*/meta.json")).unlink()
    with pytest.raises(RelightbenchError, match=r"meta\.json must give the bounding_box"):
        relightbench.evaluate(tmp_path / "black", **options)


@needs_shared
def test_in_scene_scores_equal_an_independent_script(tmp_path, monkeypatch):
    scene = multi_illumination.TEST_SCENES[0]
    monkeypatch.setattr(multi_illumination, "TEST_SCENES", multi_illumination.TEST_SCENES[:2])
    for name in multi_illumination.TEST_SCENES:
        shutil.copytree(REAL / "multi-illumination/everett_kitchen2", tmp_path / "data" / name)
        (tmp_path / "data" / name / "meta.json").write_text(json.dumps(PROBES))
    draws = list(in_scene.iter_case_draws())
    monkeypatch.setattr(in_scene, "iter_case_draws", lambda: [draws[0], draws[20]])
    preprocess = transforms.Compose(
        [transforms.Resize((486, 864)), transforms.CenterCrop((448, 832))]
    )

    def load_frame(light):
        with Image.open(tmp_path / "data" / scene / f"dir_{light}_mip6.jpg") as image:
            return np.array(preprocess(image))

    mask = np.ones((486, 864), bool)
    mask[243:364, 180:324] = False
    mask[400:, 777:] = False
    weights = load_lpips_weights("alex", ALEXNET)
    expected = []
    for source, target in [(0, 12), (20, 7)]:
        save_image(tmp_path / f"preds/{scene}_{source:02d}.png", load_frame(source))
        pair = load_frame(source), load_frame(target)
        expected.append(compute_expected_scores(weights, *pair, mask[19:467, 16:848].copy()))
    result = relightbench.evaluate(
        tmp_path / "preds", benchmark=IN_SCENE, data=tmp_path / "data", lpips_weights=ALEXNET
    )
    for item, scores in zip(result.items, expected, strict=True):
        assert {key: item[key] for key in scores} == pytest.approx(scores, abs=1e-5)


@needs_shared
def test_real_cases_equal_their_stored_scores():
    directory = REAL / "multi-illumination/cases"
    result = relightbench.evaluate(
        directory / "output",
        benchmark="multi-illumination",
        truth=directory / "truth",
        metrics="signed_rmse,signed_ssim,corrected_rmse,corrected_ssim",
    )
    rows = list(csv.DictReader((directory / "expected.csv").read_text().splitlines()))
    for item, row in zip(result.items, rows, strict=True):
        expected = {key: value if key == "name" else float(value) for key, value in row.items()}
        assert item == pytest.approx(expected, abs=1e-5)


@needs_shared
def test_real_scene_is_cropped_as_torchvision_does(tmp_path):
    directory = REAL / "multi-illumination"
    options = [*BENCHMARK, "--data", directory]
    run_cli("data", "show", "everett_kitchen2", *options, "--out", tmp_path / "sheet.png")
    assert load_image(tmp_path / "sheet.png").shape[0] > 5 * 192
    assert "has 1 of the 30 test scenes" in run_cli("data", "status", *options).stdout
    shutil.copytree(directory / "everett_kitchen2", tmp_path / "data/kitchen")
    scenes = DataRoot(tmp_path / "data").scenes(benchmark="multi-illumination")
    preprocess = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(256)])
    with Image.open(directory / "everett_kitchen2/dir_7_mip6.jpg") as image:
        assert np.array_equal(scenes["kitchen"][7].read(), preprocess(image))
