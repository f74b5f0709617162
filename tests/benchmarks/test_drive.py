"""AMBIENT6K, CL3AN and WSRD+, which users download by hand."""

import shutil
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

import relightbench
from relightbench import DataRoot, RelightbenchError
from relightbench.benchmarks import cl3an
from relightbench.io import files, images, storage
from relightbench.metrics.lpips.weights import load_lpips_weights
from tests.benchmarks.support import compute_expected_scores, run_every_command
from tests.io.exif import create_exif
from tests.support import (
    ALEXNET,
    FAST_METRICS,
    REAL,
    add_noise,
    create_image,
    load_image,
    needs_shared,
    read_directory,
    run_cli,
    save_image,
    write_zip,
)

# For each benchmark: its scored split's directory, and the paths of an input and its truth.
LAYOUTS = {
    "ambient6k": ("Test", "AMBIENT6K/{split}/{n}_in.png", "AMBIENT6K/{split}/{n}_gt.png"),
    "cl3an": (
        "Testing",
        "CL3AN/{split}/IN_CR/{scene}/{scene}_{n}_IN.png",
        "CL3AN/{split}/GT/{scene}_GT.png",
    ),
    "wsrd-plus": ("valid", "ntire_{split}_inp/{n:04d}.png", "ntire_{split}_gt/{n:04d}.png"),
}
EXPECTED_NAMES = {
    "ambient6k": ["0", "1", "2", "3"],
    "cl3an": ["1_0", "1_1", "2_2", "2_3"],
    "wsrd-plus": ["0000", "0001", "0002", "0003"],
}


@pytest.fixture
def small_cl3an(monkeypatch):
    monkeypatch.setattr(cl3an, "SIZE", (48, 36))
    monkeypatch.setattr(cl3an, "CL3AN", replace(cl3an.CL3AN, size=(48, 36)))


def write_dataset(directory, name):
    """Write four training and four scored pairs, each two of which share their ground truth."""
    scored_split, input_pattern, truth_pattern = LAYOUTS[name]
    for first_seed, split in [(0, "Train"), (10, scored_split)]:
        for n in range(4):
            fields = {"split": split, "n": n, "scene": n // 2 + 1}
            truth = create_image(first_seed + n // 2, 40, 60)
            save_image(directory / truth_pattern.format(**fields), truth, compress_level=n)
            save_image(directory / input_pattern.format(**fields), add_noise(truth // 2, n))
    return directory


def describe_cases(root, name, split=None):
    return [
        (case.name, case.scene, case.input.read().tobytes(), case.truth.read().tobytes())
        for case in DataRoot(root).split(name=split, benchmark=name).cases
    ]


@pytest.mark.parametrize(
    ("name", "scene_count"), [("ambient6k", 2), ("cl3an", 2), ("wsrd-plus", 4)]
)
def test_unet_trains_and_every_command_works(tmp_path, small_cl3an, name, scene_count):
    root = write_dataset(tmp_path / "data", name)
    original_files = read_directory(root)
    table = run_every_command(tmp_path, ["--benchmark", name, "--data", root], "unet")
    result = next(entry.result for entry in table.entries if entry.rank)
    assert table.metrics[0] == "psnr"
    assert [item["name"] for item in result.items] == EXPECTED_NAMES[name]
    assert len({item.get("scene", item["name"]) for item in result.items}) == scene_count
    assert "4 pairs" in result.training["training_set"]
    assert "items:4" in result.signature
    assert any("is 4, where" in note for note in result.notes)
    assert read_directory(root) == original_files


@needs_shared
@pytest.mark.parametrize("name", LAYOUTS)
def test_scores_equal_an_independent_script(tmp_path, name):
    split, input_pattern, truth_pattern = LAYOUTS[name]
    weights = load_lpips_weights("alex", ALEXNET)
    expected = []
    for n in range(1 if name == "cl3an" else 2):
        fields = {"split": split, "n": n, "scene": n + 1}
        source, truth = (
            load_image(REAL / role / f"Scene{n + 1}.png")[400:640, 300:620].copy()
            for role in ("input", "truth")
        )
        input_path = save_image(tmp_path / "data" / input_pattern.format(**fields), source)
        save_image(tmp_path / "data" / truth_pattern.format(**fields), truth)
        if name == "cl3an":
            source, truth = (
                cv2.resize(image, (1440, 1080), interpolation=cv2.INTER_LANCZOS4)
                for image in (source, truth)
            )
        save_image(tmp_path / "preds" / input_path.name, source, compress_level=0)
        expected.append(compute_expected_scores(weights, source, truth))
    result = relightbench.evaluate(
        tmp_path / "preds", benchmark=name, data=tmp_path / "data", lpips_weights=ALEXNET
    )
    means = {key: np.mean([scores[key] for scores in expected]) for key in expected[0]}
    assert {key: result.scores[key] for key in means} == pytest.approx(means, abs=1e-5)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("seed", range(2))
def test_import_takes_any_split_into_parts(tmp_path, small_cl3an, name, seed):
    source = write_dataset(tmp_path / "source", name)
    members = list(read_directory(source).items())
    part_numbers = np.random.default_rng(seed).permutation(len(members)) % 3
    parts = [dict(members[i] for i in np.flatnonzero(part_numbers == n)) for n in range(3)]
    for n in range(2):
        write_zip(tmp_path / f"zips/download-20270101T000000Z-00{n}.zip", parts[n])
    for path, content in parts[2].items():
        storage.write_file(tmp_path / "unzipped" / path, content)
    options = ["--benchmark", name, "--data", tmp_path / "root"]
    run_cli("data", "import", tmp_path / "zips", *options)
    run_cli("data", "import", tmp_path / "unzipped", tmp_path / "zips", *options)
    for split in (None, "train"):
        assert describe_cases(tmp_path / "root", name, split) == describe_cases(source, name, split)
    assert "To repair" not in run_cli("data", "status", "--verify", *options).stdout


def test_import_asks_for_what_paths_do_not_state(tmp_path):
    content = images.encode_png(create_image(0))
    archive = write_zip(tmp_path / "download-001.zip", {"images/0000.png": content})
    command = ["data", "import", archive, "--benchmark", "wsrd-plus"]
    assert "add --role" in run_cli(*command, exit_code=1).stderr
    assert "add --split" in run_cli(*command, "--role=truth", exit_code=1).stderr
    run_cli(*command, "--role=truth", "--split=val")
    (case,) = DataRoot().split(benchmark="wsrd-plus").cases
    assert case.truth.file.read() == content

    write_zip(archive, {"images/0000.png": images.encode_png(create_image(1))})
    assert "differs from" in run_cli(*command, "--role=truth", "--split=val", exit_code=1).stderr
    case.truth.file.disk_path.write_bytes(content[:100])
    assert "damaged: validation/" in run_cli("data", "status", *command[3:]).stdout
    run_cli(*command, "--role=truth", "--split=val")
    assert np.array_equal(case.truth.read(), create_image(1))


@pytest.mark.parametrize(
    ("name", "identifier"),
    [
        ("ambient6k", "folders/1AfEYAJZAh-yiV61Cs1fnxlbu4psZLBvc"),
        ("cl3an", "folders/1CKVX9z09lD4W5jxlEqWVe4eRz3-qCxhF"),
        ("wsrd-plus", "d/1a8JVs_zVQSdmxeDYJnqeEyynd9wV6n5D"),
    ],
)
def test_download_prints_what_to_fetch(tmp_path, name, identifier):
    output = run_cli("data", "download", "--benchmark", name).stdout
    assert identifier in output
    assert f"relightbench data import ZIP_OR_DIR... --benchmark {name}" in output
    error = run_cli("evaluate", tmp_path, "--benchmark", name, exit_code=1).stderr
    assert f"relightbench data download --benchmark {name}" in error


def test_status_names_missing_cases_and_scoring_rejects_half_a_pair(tmp_path):
    directory = write_dataset(tmp_path, "ambient6k") / "AMBIENT6K"
    for name in ("1_in.png", "1_gt.png", "2_gt.png"):
        (directory / "Test" / name).unlink()
    options = ["--benchmark", "ambient6k", "--data", tmp_path]
    status = run_cli("data", "status", *options).stdout
    for expected in ("truth is missing for 2", "cases 1 are missing", "where 500 is reported"):
        assert expected in status
    error = run_cli("evaluate", directory / "Train", *options, *FAST_METRICS, exit_code=1).stderr
    assert "truth is missing for 2" in error


def test_ambient6k_reads_separate_downloads_as_data_or_truth_and_inputs(tmp_path):
    source = write_dataset(tmp_path / "source", "ambient6k")
    for path in source.rglob("Test/*.png"):
        storage.write_file(tmp_path / "Test" / path.stem[-2:] / path.name, path.read_bytes())
    options = {"benchmark": "ambient6k", "metrics": "psnr", "diagnostics": True}
    expected = relightbench.evaluate(tmp_path / "Test/in", data=source, **options)
    for arguments in (
        {"data": tmp_path / "Test"},
        {"truth": source / "AMBIENT6K/Test"},
        {"truth": tmp_path / "Test/gt", "inputs": tmp_path / "Test/in"},
    ):
        actual = relightbench.evaluate(tmp_path / "Test/in", **arguments, **options)
        assert actual.signature == expected.signature
        assert actual.items == expected.items


def test_cl3an_reads_shared_truths_and_repeated_names(tmp_path, small_cl3an):
    directory = write_dataset(tmp_path, "cl3an") / "CL3AN"
    expected = describe_cases(tmp_path, "cl3an")
    (directory / "Testing/GT").rename(directory / "GT")
    save_image(directory / "Testing/IN_CR/1/preview.png", create_image(0))
    assert describe_cases(tmp_path, "cl3an") == expected
    assert "preview.png were not used" in DataRoot(tmp_path).split(benchmark="cl3an").notes[0]
    with pytest.raises(RelightbenchError, match="one truth for each scene"):
        relightbench.evaluate(tmp_path, benchmark="cl3an", truth=directory / "GT", metrics="psnr")
    shutil.copytree(directory / "Train/IN_CR/1", directory / "Train/IN_SH/1")
    save_image(directory / "Train/IN_CR/2/blue.png", create_image(0, 40, 60))
    scenes = {name: scene for name, scene, *_ in describe_cases(tmp_path, "cl3an", "train")}
    assert len(scenes) == 7
    assert scenes["IN_CR/1_0"] == scenes["IN_SH/1_0"] == "train/1"
    assert scenes["IN_CR/2_blue"] == "train/2"


def test_cl3an_decodes_each_image_once_until_it_changes(tmp_path, small_cl3an, monkeypatch):
    monkeypatch.setattr(files, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    write_dataset(tmp_path, "cl3an")
    expected = describe_cases(tmp_path, "cl3an")
    decoded_files = []
    decode_image = images.decode_image
    monkeypatch.setattr(
        images, "decode_image", lambda data: decoded_files.append(data) or decode_image(data)
    )
    assert describe_cases(tmp_path, "cl3an") == expected
    assert decoded_files == []

    cache_file = next((storage.get_cache_directory() / "resized").iterdir())
    content = bytearray(cache_file.read_bytes())
    content[-100] ^= 1
    cache_file.write_bytes(content)
    assert describe_cases(tmp_path, "cl3an") == expected
    assert len(decoded_files) == 1
    save_image(tmp_path / "CL3AN/Testing/GT/1_GT.png", np.zeros((40, 60, 3), np.uint8))
    assert not DataRoot(tmp_path).split(benchmark="cl3an").cases[0].truth.read().any()


def test_cl3an_memory_does_not_grow_with_the_set(tmp_path, small_cl3an):
    large = images.encode_png(np.zeros((600, 900, 3), np.uint8))
    small = images.encode_png(create_image(0, 36, 48))
    peaks = []
    for scene_count in (2, 2, 20):  # The first call imports modules.
        for scene in range(scene_count):
            storage.write_file(tmp_path / f"data/Testing/GT/{scene}_GT.png", large)
            storage.write_file(tmp_path / f"data/Testing/IN_CR/{scene}_1_IN.png", large)
            storage.write_file(tmp_path / f"preds/{scene}_1.png", small)
        options = {"benchmark": "cl3an", "data": tmp_path / "data", "metrics": "psnr", "jobs": 1}
        if peaks:
            tracemalloc.start()
        relightbench.evaluate(tmp_path / "preds", **options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert 600 * 900 * 3 < peaks[2] < 1.5 * peaks[1]


def test_wsrd_test_split_validates_without_its_private_truth(tmp_path):
    inputs = save_image(tmp_path / "data/ntire_test_inp/0000.png", create_image(0)).parent
    options = {"benchmark": "wsrd-plus", "data": tmp_path / "data", "split": "test"}
    assert relightbench.validate(inputs, **options).problems == []
    with pytest.raises(RelightbenchError, match="is private"):
        relightbench.evaluate(inputs, metrics="psnr", **options)
    save_image(tmp_path / "data/test/target/0000.png", create_image(1))
    assert relightbench.evaluate(inputs, metrics="psnr", **options).private


@pytest.mark.parametrize(("split", "expected"), [("test", True), ("validation", False)])
def test_imported_wsrd_test_truth_is_private_by_any_path(tmp_path, split, expected):
    source = save_image(tmp_path / f"ntire_{split}_gt/0000.png", create_image(0)).parent
    run_cli("data", "import", source, "--benchmark", "wsrd-plus", "--data", tmp_path / "root")
    directory = tmp_path / "root/wsrd-plus"
    archive = write_zip(tmp_path / "copy.zip", read_directory(directory))
    predictions = save_image(tmp_path / "preds/0000.png", create_image(1)).parent
    for truth in (directory, directory / split, directory / split / "truth", archive):
        result = relightbench.evaluate(
            predictions, benchmark="wsrd-plus", truth=truth, metrics="psnr"
        )
        assert result.private == expected


def test_origin_column_marks_only_its_own_split_private(tmp_path):
    directory = write_dataset(tmp_path, "ambient6k") / "AMBIENT6K/Test"
    rows = "".join(f"{n},private\n" for n in range(4))
    (directory / "labels.csv").write_text(f"image,origin\n{rows}")
    options = {"benchmark": "ambient6k", "metrics": "psnr", "match": "*_in"}
    assert relightbench.evaluate(directory, data=tmp_path, **options).private
    assert relightbench.evaluate(directory, truth=directory, **options).private
    assert not DataRoot(tmp_path).split(name="train", benchmark="ambient6k").is_private


@pytest.mark.parametrize(
    ("option", "message"),
    [("--split=validation", "states the split train"), ("--role=truth", "states the role input")],
)
def test_import_rejects_an_option_that_contradicts_a_path(tmp_path, option, message):
    content = images.encode_png(create_image(0))
    archive = write_zip(tmp_path / "ntire_train_inp.zip", {"0000.png": content})
    options = ["--benchmark", "wsrd-plus", "--data", tmp_path / "root", option]
    assert message in run_cli("data", "import", archive, *options, exit_code=1).stderr
    assert read_directory(tmp_path / "root") == {}


def test_wsrd_plus_is_preferred_to_the_earlier_wsrd(tmp_path):
    for name in ("WSRD", "WSRD+"):
        save_image(tmp_path / name / "valid_gt/0000.png", create_image(len(name)))
    (case,) = DataRoot(tmp_path).split(benchmark="wsrd-plus").cases
    assert case.truth.file.root == tmp_path / "WSRD+"


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1)])
def test_cl3an_rejects_a_disregarded_exif_orientation(
    tmp_path, small_cl3an, orientation, quarter_turns
):
    upright = create_image(0, 72, 96)
    stored = np.rot90(upright, quarter_turns).copy()
    for path in ("GT/1_GT.png", "IN_CR/1/1_1_IN.png"):
        save_image(tmp_path / "data/Testing" / path, stored, exif=create_exif(orientation))
    options = {"benchmark": "cl3an", "data": tmp_path / "data", "metrics": "psnr"}
    save_image(tmp_path / "preds/1_1.png", cv2.resize(stored, (48, 36)))
    with pytest.raises(RelightbenchError, match=f"EXIF orientation {orientation}"):
        relightbench.evaluate(tmp_path / "preds", **options)
    resized = cv2.resize(upright, (48, 36), interpolation=cv2.INTER_LANCZOS4)
    save_image(tmp_path / "preds/1_1.png", resized)
    assert relightbench.evaluate(tmp_path / "preds", **options).scores["psnr"] == np.inf
