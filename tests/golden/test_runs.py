"""Run directories of format version 2, as commit cdfdf00 wrote them, are the expected outputs."""

import json
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import load_file

import relightbench
from tests.support import ROOT, read_directory

FORMATS = ROOT / "tests/formats"
SETTINGS = {
    "size": 32,
    "width": 2,
    "batch_size": 2,
    "steps": 4,
    "sources": "track1",
    "mirror": False,
}
# These depend on the clock, the path, the release or the last bit of a CPU kernel.
VOLATILE_KEYS = {
    "/cost/hardware",
    "/cost/seconds",
    "/predictions_hash",
    "/readme/runtime per image [s]",
    "/relightbench_version",
    "/runtime_seconds",
    "/source_hash",
}
# The same run now records that nothing was upsampled, and the ranking metric of its benchmark.
CHANGED_VALUES = {"/training/enlargement": None, "/ranked_by": "mps"}
ADDED_SETTINGS = ("ema_decay", "clip_norm", "accumulation_steps", "patch_size", "tile")
ADDED_KEYS = {
    *(f"{parent}/settings/{name}" for parent in ("", "/training") for name in ADDED_SETTINGS),
    *("/cost/flops_size/0", "/cost/flops_size/1", "/inputs", "/seed", "/model", "/model_options"),
    *(f"/call/{name}" for name in ("device", "output_key", "arguments", "value_range")),
}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    with tarfile.open(FORMATS / "render-1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return {"data": directory / "render-1", "metrics": "psnr", "device": "cpu"}


def train_retinex(output_directory, options, **overrides):
    (result,) = relightbench.train_baseline(
        "retinex-net",
        preset="quick",
        settings=SETTINGS | overrides,
        precision="fp32",
        out=output_directory,
        **options,
    )
    return result


def flatten_json(value, prefix=""):
    if not (value and isinstance(value, dict | list)):
        return {prefix: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        path: leaf
        for key, child in children
        for path, leaf in flatten_json(child, f"{prefix}/{key}").items()
    }


def assert_same_json(actual_directory, expected_directory):
    for name in ("settings.json", "result.json"):
        actual = flatten_json(json.loads((actual_directory / name).read_text()))
        expected = flatten_json(json.loads((expected_directory / name).read_text()))
        expected |= CHANGED_VALUES if name == "result.json" else {}
        assert actual.keys() - ADDED_KEYS == expected.keys() - ADDED_KEYS
        for key in expected.keys() - VOLATILE_KEYS:
            is_float = isinstance(expected[key], float)
            value = pytest.approx(expected[key], rel=1e-3) if is_float else expected[key]
            assert actual[key] == value, key


def assert_same_weights(actual_directory, expected_directory):
    torch.testing.assert_close(
        load_file(actual_directory / "weights.safetensors"),
        load_file(expected_directory / "weights.safetensors"),
        atol=1e-4,
        rtol=0,
    )


def test_train_baseline_writes_golden_settings_result_and_weights(options, tmp_path):
    train_retinex(tmp_path, options)
    assert_same_json(tmp_path, FORMATS / "run-2")
    assert_same_weights(tmp_path, FORMATS / "run-2")


def test_run_writes_golden_settings_and_result(options, tmp_path):
    relightbench.run(FORMATS / "run-2", split="test", out=tmp_path, **options)
    assert_same_json(tmp_path, FORMATS / "scored-run-2")


def test_unfinished_version_2_run_resumes_to_golden_weights(options, tmp_path):
    directory = shutil.copytree(FORMATS / "unfinished-run-2", tmp_path / "run")
    stored_log = (directory / "log.csv").read_text()
    train_retinex(directory, options)
    assert (directory / "log.csv").read_text().startswith(stored_log)
    assert_same_weights(directory, FORMATS / "run-2")


def test_unfinished_version_2_run_is_scored_from_its_checkpoint(options, tmp_path):
    result = relightbench.run(FORMATS / "unfinished-run-2", out=tmp_path, **options)
    assert "from step 2 of stage 1" in result.notes[0]


def test_finished_version_2_run_is_left_unchanged_and_can_be_extended(options, tmp_path):
    directory = shutil.copytree(FORMATS / "run-2", tmp_path / "run")
    assert train_retinex(directory, options).scores == {"psnr": 9.511494807283922}
    assert read_directory(directory) == read_directory(FORMATS / "run-2")
    assert train_retinex(directory, options, steps=5).training["extended_from"] == [[4, 4]]


def test_version_2_prediction_run_accepts_its_own_command(options, tmp_path):
    directory = shutil.copytree(FORMATS / "scored-run-2", tmp_path / "run")
    stored = relightbench.Result.load(directory / "result.json")
    (directory / "result.json").unlink()  # Its hash of the pixels depends on the CPU.
    result = relightbench.run(FORMATS / "run-2", split="test", out=directory, **options)
    assert result.scores == pytest.approx(stored.scores, rel=1e-3)
