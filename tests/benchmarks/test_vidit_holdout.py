"""Drawn cases, manifests, exports and datasets."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relightbench
from relightbench import CaseDataset, DataRoot, SceneDataset
from relightbench.benchmarks.vidit.holdout import Manifest, draw_cases
from tests.support import FAST_METRICS, FORMATS, read_directory, run_cli


@settings(max_examples=200)
@given(st.integers(0, 2**128), st.integers(2, 30))
def test_drawn_cases_show_no_ground_truth(seed, scene_count):
    scenes = [f"Scene{number}" for number in range(scene_count)]
    cases = draw_cases(scenes, seed)
    truths = {
        (scene, light.angle)
        for case in cases
        for scene, light in [case.views.get("truth", case.views["input"])]
        if case.track != 2
    }
    public_views = [view for case in cases for role, view in case.views.items() if role != "truth"]
    assert truths.isdisjoint((scene, light.angle) for scene, light in public_views)
    assert len(set(public_views)) == len(public_views)
    assert {scene for scene, _ in public_views} == set(scenes)
    for case in cases:
        if case.track == 3:
            source, guide, truth = map(case.views.get, ("input", "guide", "truth"))
            assert truth == (source[0], guide[1])
            assert guide[0] != source[0]
            assert guide[1] != source[1]
        assert re.fullmatch(r"[A-Za-z]+\d+", case.name)


def test_case_name_does_not_reveal_the_light():
    first_views = {draw_cases(["A", "B", "C"], seed)[3].views["input"] for seed in range(300)}
    assert len(first_views) > 80  # of three scenes under the thirty lights that track 2 may show


@pytest.fixture
def manifest(rendered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("data", "split", "mine", "--scenes", 3, "--data", rendered.path)
    return tmp_path / "mine.json"


def test_manifest_is_not_overwritten_by_a_different_one(rendered, manifest):
    expected = manifest.read_bytes()
    run_cli("data", "split", "mine", "--scenes", 3, "--data", rendered.path)
    run_cli(
        "data", "split", "mine", "--scenes", 3, "--seed", 1, "--data", rendered.path, exit_code=1
    )
    assert manifest.read_bytes() == expected


def test_manifest_rejects_other_images(rendered, manifest):
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"source": "0"}))
    with pytest.raises(relightbench.RelightbenchError, match="drawn from other images"):
        rendered.split(1, manifest)


def test_stored_manifests_of_every_format_version_open():
    stored = Manifest.load(FORMATS / "split-1.json")
    assert (len(stored.held_out), len(stored.cases)) == (2, 18)


def test_export_scores_like_its_split_and_keeps_the_mark(rendered, manifest, tmp_path):
    source = ["--split", manifest, "--data", rendered.path]
    run_cli("data", "export", "out", *source)
    assert "not empty" in run_cli("data", "export", "out", *source, exit_code=1).stderr
    public_files, private_files = (
        read_directory(tmp_path / "out" / side) for side in ("entrants", "organiser")
    )
    assert set(public_files.values()).isdisjoint(private_files.values())
    assert all(re.search(r"/(Image|Pair)\d+\.png$", name) for name in public_files)
    for track, predictions in enumerate(
        ["entrants/track1", "organiser/track2", "entrants/track3/validation/input"], 1
    ):
        command = ["evaluate", "--track", track, f"out/{predictions}", *FAST_METRICS]
        expected = run_cli(*command, *source).stdout
        assert "data:synthetic" in expected
        assert "not VIDIT" in expected
        assert run_cli(*command, "--data", "out").stdout == expected
        assert run_cli(*command, "--truth", f"out/organiser/track{track}").stdout == expected


def test_exported_truth_is_private(rendered, tmp_path):
    run_cli("data", "export", tmp_path / "out", "--track", 1, "--data", rendered.path)
    result = relightbench.evaluate(
        tmp_path / "out/entrants", track=1, data=tmp_path / "out", metrics="psnr"
    )
    assert result.private
    assert result.synthetic


def test_datasets_load_in_batches(rendered):
    batch = next(iter(torch.utils.data.DataLoader(CaseDataset(rendered.split(3), size=32), 4)))
    assert batch["guide"].shape == batch["truth"].shape == (4, 3, 32, 32)
    assert 0.2 < batch["input"].max() <= 1
    dataset = SceneDataset(DataRoot(rendered.path).scenes())
    assert (len(dataset), dataset[41]["name"], dataset[41]["angle"]) == (480, "Image001", 45)
