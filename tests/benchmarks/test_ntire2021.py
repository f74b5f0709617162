"""NTIRE 2021: VIDIT with depth, from download to leaderboard."""

import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import relightbench
from relightbench import RelightbenchError
from relightbench.benchmarks.vidit.lights import LIGHTS, TRACK1_SOURCE
from relightbench.io import depth
from tests.benchmarks.support import TRAINING_OPTIONS, BatchRecorder, create_png
from tests.support import (
    FAST_METRICS,
    encode_zip,
    read_directory,
    run_cli,
    serve_files,
    train_tiny_model,
)


def encode_npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def encode_pickled_depth(values):
    """Return a depth file as NumPy 1 wrote it, whose module has another name."""
    record = np.array({"normalized_depth": values, "ref_center_dis": np.float32(4)})
    header = encode_npy(record).partition(b"\n")[0] + b"\n"
    return header + pickle.dumps(record, 3).replace(b"numpy._core", b"numpy.core")


def test_depth_is_read_in_both_forms_without_running_code(tmp_path):
    values = np.random.default_rng(0).random((5, 7), np.float32)
    for content in (
        encode_npy(values),
        encode_pickled_depth(values),
        encode_pickled_depth(np.asfortranarray(values)),
        encode_npy({"normalized_depth": values}),
    ):
        assert np.array_equal(depth.decode_depth(content), values)

    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "created",)

    for content, message in [
        (encode_npy({"normalized_depth": FileCreator()}), "could run code"),
        (encode_npy(values * 9), "from 0 to 1"),
        (b"", "damaged"),
    ]:
        with pytest.raises(RelightbenchError, match=message):
            depth.decode_depth(content)
    assert not (tmp_path / "created").exists()


def create_archives():
    ramp = encode_pickled_depth(np.linspace(0, 1, 32 * 32, dtype=np.float32).reshape(32, 32))

    def create_images(pattern, numbers, first_seed=0, light=0):
        return {f"{pattern.format(n)}.png": create_png(first_seed + n, light, 32) for n in numbers}

    def add_depth(members):
        return members | {name.removesuffix("png") + "npy": ramp for name in members}

    def create_guided_inputs(split, first_seed):
        inputs = create_images(split + "/input/Pair{:03d}", range(90), first_seed)
        guides = create_images(split + "/guide/Pair{:03d}", range(90), first_seed + 100)
        return add_depth(inputs | guides)

    training_depth = {f"train/Image{n:03d}.npy": ramp for n in range(2)}
    layout = {
        "1_train": add_depth(create_images("train/input/Image{:03d}", range(12)))
        | create_images("train/target/Image{:03d}", range(12), light=1),
        "1_validation": add_depth(create_images("validation/Image{}", range(300, 345))),
        "1_validation_gt": create_images("validation_gt/Image{}", range(300, 345), light=1),
        "2_train": training_depth
        | {
            f"train/Image{n:03d}_{light.name}.png": create_png(900 + n, side=32)
            for n in range(2)
            for light in LIGHTS
        },
        "2_validation": create_guided_inputs("validation", 0),
        "2_validation_gt": create_images("validation_gt/Pair{:03d}", range(90), light=1),
        "2_test": create_guided_inputs("test", 500),
    }
    return {f"NTIRE2021/track{name}.zip": encode_zip(members) for name, members in layout.items()}


@pytest.mark.parametrize(
    ("name", "methods", "case_count"),
    [("ntire2021-1", ["ian", "unet"], 45), ("ntire2021-2", ["cfrn"], 90)],
)
def test_download_train_and_rank(tmp_path, monkeypatch, name, methods, case_count):
    root = tmp_path / "data"
    options = ["--benchmark", name, "--data", root]
    with serve_files(create_archives()) as url:
        monkeypatch.setenv("RELIGHTBENCH_VIDIT_URL", url)
        run_cli("data", "download", *options)
    status = run_cli("data", "status", *options).stdout
    assert re.search(rf"validation +depth +{case_count} of {case_count}", status)
    for method in methods:
        output = ["--out", tmp_path / "runs" / method]
        run_cli("train-baseline", method, *options, *TRAINING_OPTIONS, *FAST_METRICS, *output)
    (table,) = relightbench.leaderboard([tmp_path / "runs"], data=root).tables
    assert f"benchmark:{name}|" in table.signature
    assert f"items:{case_count}" in table.signature
    uses_depth = {
        entry.result.name.split()[0]: "uses depth" in entry.remarks for entry in table.entries
    }
    assert uses_depth == {method: method == "ian" for method in (*methods, "copy")}

    run_cli("data", "export", tmp_path / "export", *options)
    assert sum(path.endswith(".npy") for path in read_directory(tmp_path / "export")) >= case_count
    predictions = tmp_path / "runs" / methods[0] / "predictions"
    validate = ["validate", predictions, "--benchmark", name]
    run_cli(*validate, "--inputs", tmp_path / "export/entrants")
    assert "not 1024 x 1024" in run_cli(*validate, exit_code=1).stderr
    assert "DeepBlueAI" in run_cli("leaderboard", "--published", "--benchmark", name).stdout
    other_edition = run_cli("evaluate", predictions, "--track", 1, "--data", root, exit_code=1)
    assert "lacks" in other_edition.stderr


def test_depth_is_mirrored_and_reaches_only_methods_that_declare_it(rendered, tmp_path):
    recorder = BatchRecorder()
    options = {"benchmark": "ntire2021-1", "callbacks": [recorder]}
    train_tiny_model("unet", rendered, tmp_path / "unet", **options)
    assert "depth" not in recorder.batches[-1]
    train_tiny_model("ian", rendered, tmp_path / "ian", {"size": 64, "batch_size": 8}, **options)
    scenes = rendered.scenes(benchmark="ntire2021-1")
    expected_depths = {
        scene[TRACK1_SOURCE].read()[:, ::step].tobytes(): scenes.depths[name].read()[:, ::step]
        for name, scene in scenes.items()
        for step in (1, -1)
    }
    batch = recorder.batches[-1]
    for source, actual in zip(batch["source"], batch["depth"], strict=True):
        assert np.array_equal(expected_depths[source.numpy().tobytes()], actual[..., 0])
    rows = np.array([item.read()[[24, -1]].mean(axis=1) for item in scenes.depths.values()])
    assert np.median(rows[:, 0] - rows[:, 1]) > 0  # The ground is nearest at the bottom.
    relightbench.predict(tmp_path / "ian", [rendered.path / "track1/test"], tmp_path / "out")
    with pytest.raises(RelightbenchError, match=r"no \.npy file"):
        relightbench.predict(tmp_path / "ian", [tmp_path / "out"], tmp_path / "again")
