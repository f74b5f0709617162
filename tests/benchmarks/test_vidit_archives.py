"""Downloading, importing and indexing the official VIDIT archives."""

import functools
import hashlib
import io
import json
import shutil
import sys
import zipfile

import cv2
import numpy as np
import pytest

import relightbench
from relightbench import DataRoot, RelightbenchError
from relightbench.benchmarks import RELIGHT
from relightbench.benchmarks.vidit.layout import AIM, MIRROR
from relightbench.benchmarks.vidit.lights import LIGHTS
from relightbench.benchmarks.vidit.store import ViditStore
from relightbench.io import archives, images
from tests.benchmarks.support import create_png
from tests.support import (
    FAST_METRICS,
    add_noise,
    create_image,
    encode_zip,
    read_directory,
    run_cli,
    save_image,
    serve_files,
    write_zip,
)

TRUTH_ARCHIVE = "AIM2020/AIM2020_track1_validation_gt.zip"


def create_textured_png(scene, light=0):
    """Return a PNG file whose fine detail, as in real scenes, is unrelated to another scene's."""
    pixels = np.random.default_rng(scene).integers(0, 256, (16, 16, 3), np.uint8)
    return images.encode_png(add_noise(pixels, light))


@functools.cache
def create_archive_members():
    """Return the members of each archive, in the documented layout."""
    scenes = range(300, 345)
    pairs = range(90)
    labels = "".join(f"Image{n},{n % 8 * 45},{2500 + n % 5 * 1000}\n" for n in scenes)

    def create_guided_inputs(split, first_seed):
        seeds = {"input": first_seed, "guide": first_seed + 100}
        return {
            f"{split}/{role}/Pair{n:03d}.png": create_textured_png(seed + n)
            for role, seed in seeds.items()
            for n in pairs
        }

    layout = {
        "1_validation": {f"validation/Image{n}.png": create_png(n) for n in scenes},
        "1_validation_gt": {f"validation_gt/Image{n}.png": create_png(n, 1) for n in scenes},
        "2_validation": {f"validation/Image{n}.png": create_png(n, 2) for n in scenes},
        "2_validation_gt": {"validation_gt/gt.csv": f"image,angle,temperature\n{labels}"},
        "3_validation": create_guided_inputs("validation", 0)
        | {"validation/input/Pair000.npy": b"depth"},
        "3_validation_gt": {
            f"validation_gt/Pair{n:03d}.png": create_textured_png(n, 1) for n in pairs
        },
        "3_test": create_guided_inputs("test", 500),
    }
    return {f"AIM2020/AIM2020_track{name}.zip": members for name, members in layout.items()}


@pytest.fixture
def served(monkeypatch):
    files = {name: encode_zip(members) for name, members in create_archive_members().items()}
    monkeypatch.setattr(archives, "RETRY_COUNT", 0)
    with serve_files(files) as url:
        monkeypatch.setenv("RELIGHTBENCH_VIDIT_URL", url)
        yield files


def write_copy_submission(directory, track, split="validation"):
    if track == 2:
        return write_zip(directory / "preds.zip", {"results.csv": "0.5,90\n" * 45})
    members = create_archive_members()[f"AIM2020/AIM2020_track{track}_{split}.zip"]
    inputs = {name: content for name, content in members.items() if "guide" not in name}
    return write_zip(directory / "preds.zip", inputs)


def run_evaluate(track, predictions, *options, exit_code=0):
    command = ["evaluate", "--track", track, predictions, *FAST_METRICS, *options]
    return run_cli(*command, exit_code=exit_code)


@pytest.mark.parametrize(("track", "case_count"), [(1, 45), (2, 45), (3, 90)])
def test_evaluate_downloads_once_into_an_empty_cache(served, tmp_path, track, case_count):
    predictions = write_copy_submission(tmp_path, track)
    output = run_evaluate(track, predictions).stdout
    assert f"items:{case_count}" in output
    assert "synthetic" not in output
    name = f"AIM2020_track{track}_validation_gt.zip"
    hashes = json.loads((DataRoot().path / "archives.json").read_text())["sha256"]
    assert hashes[name] == hashlib.sha256(served[f"AIM2020/{name}"]).hexdigest()
    served.clear()
    assert run_evaluate(track, predictions).stdout == output


def drop_first_member(content):
    return encode_zip(dict(list(create_archive_members()[TRUTH_ARCHIVE].items())[1:]))


@pytest.mark.parametrize(
    ("corrupt", "message", "is_kept"),
    [
        (lambda content: (content[:5000], len(content)), "connection was cut", False),
        (lambda content: content[:5000], "damaged or not a zip", False),
        (lambda content: None, "404", False),
        (lambda content: b"<!DOCTYPE html><p>Sorry", "web page", False),
        (lambda content: content[:300] + b"garbled" + content[307:], "Bad CRC", False),
        (drop_first_member, "holds 44 items", True),
    ],
)
def test_failed_download_installs_nothing_and_rerun_succeeds(
    served, tmp_path, corrupt, message, is_kept
):
    predictions = write_copy_submission(tmp_path, 1)
    content = served[TRUTH_ARCHIVE]
    served[TRUTH_ARCHIVE] = corrupt(content)
    assert message in run_evaluate(1, predictions, exit_code=1).stderr
    directory = DataRoot().path
    assert list(directory.rglob("*.png")) == []
    kept_paths = list(directory.rglob("*.zip"))
    assert [path.read_bytes() for path in kept_paths] == (
        [served[TRUTH_ARCHIVE]] if is_kept else []
    )
    for path in kept_paths:
        path.unlink()
    served[TRUTH_ARCHIVE] = content
    run_evaluate(1, predictions)
    assert len(list(directory.rglob("*.png"))) == 90


def test_cut_connection_is_retried(served, monkeypatch):
    content = served[TRUTH_ARCHIVE]
    served[TRUTH_ARCHIVE] = (content[:5000], len(content))
    monkeypatch.setattr(archives, "RETRY_COUNT", 1)
    monkeypatch.setattr("time.sleep", lambda _: served.update({TRUTH_ARCHIVE: content}))
    assert len(DataRoot().split(1).cases) == 45


def test_evaluate_rejects_test_predictions_and_the_test_split(served, tmp_path):
    predictions = write_copy_submission(tmp_path, 3, "test")
    assert "match the inputs of the test split" in run_evaluate(3, predictions, exit_code=1).stderr
    assert "is private" in run_evaluate(3, predictions, "--split", "test", exit_code=1).stderr


def test_evaluate_rejects_test_predictions_without_the_test_inputs(served, tmp_path):
    for name in ("validation", "validation_gt"):
        content = served[f"AIM2020/AIM2020_track3_{name}.zip"]
        zipfile.ZipFile(io.BytesIO(content)).extractall(tmp_path / "data")
    data = ["--data", tmp_path / "data"]
    predictions = write_copy_submission(tmp_path, 3, "test")
    assert "show other scenes" in run_evaluate(3, predictions, *data, exit_code=1).stderr
    run_evaluate(3, predictions, *data, "--skip-split-check")
    run_evaluate(3, write_copy_submission(tmp_path, 3), *data)
    black = create_image(0, 16, 16) * 0
    uniform = {f"Pair{n:03d}.png": images.encode_png(black + n) for n in range(90)}
    run_evaluate(3, write_zip(tmp_path / "uniform.zip", uniform), *data)


def test_status_prints_the_repair_command(served):
    run_cli("data", "download", "--split", "validation")
    directory = DataRoot().path / "track1/validation_gt"
    expected = read_directory(directory)
    (directory / "Image301.png").write_bytes(expected["Image301.png"][:200])
    output = run_cli("data", "status").stdout
    assert "damaged: track1/validation_gt/Image301.png" in output
    (command,) = [line for line in output.splitlines() if "--split validation" in line]
    run_cli(*command.split()[1:])
    assert read_directory(directory) == expected


@pytest.mark.parametrize("wrapper", ["{name}", "my test data/{name} (1)/inner", "Track {track}"])
def test_manually_unzipped_archives_work_in_place(served, tmp_path, wrapper):
    root = tmp_path / "data"
    for name, content in served.items():
        directory = root / wrapper.format(name=name[8:-4], track=name[21])
        zipfile.ZipFile(io.BytesIO(content)).extractall(directory)
    original_files = read_directory(root)
    for track in (1, 2, 3):
        predictions = write_copy_submission(tmp_path, track)
        expected = run_evaluate(track, predictions).stdout
        assert run_evaluate(track, predictions, "--data", root).stdout == expected
    assert read_directory(root) == original_files
    next(root.rglob("validation_gt/Pair007.png")).unlink()
    assert "has 89 items" in run_evaluate(3, predictions, "--data", root, exit_code=1).stderr


def test_import_writes_nothing_outside_the_root(tmp_path):
    members = create_archive_members()[TRUTH_ARCHIVE]
    traversing = {f"../../../{name}": content for name, content in members.items()}
    archive = write_zip(tmp_path / "in" / TRUTH_ARCHIVE, traversing | {"/evil.txt": b"x"})
    root = tmp_path / "a/b/root"
    run_cli("data", "import", archive.parent, "--data", root)
    assert len(DataRoot(root).split(1).cases) == 45
    assert all(name.startswith(("in/", "a/b/root/")) for name in read_directory(tmp_path))
    save_image(root / "track1/validation_gt/Image300.png", create_image(0))
    assert "differs from" in run_cli("data", "import", archive, "--data", root, exit_code=1).stderr


def test_indexing_opens_no_file(tmp_path):
    for scene in range(300):
        for light in LIGHTS:
            (tmp_path / f"Image{scene:03d}_{light.name}.png").touch()
    opened_paths = []

    def record_open(event, arguments):
        if event == "open" and str(tmp_path) in str(arguments[0]):
            opened_paths.append(arguments[0])

    sys.addaudithook(record_open)
    scenes = DataRoot(tmp_path).scenes()
    assert len(scenes) == 300
    assert scenes.lights == LIGHTS
    assert opened_paths == []
    (tmp_path / "Image007_4500_NE.png").unlink()
    scenes = DataRoot(tmp_path).scenes()
    assert len(scenes) == 299
    assert scenes.missing_images == ("Image007_4500_NE",)


def test_full_set_gives_track_1_pairs_and_track_3_images(tmp_path):
    for light in LIGHTS:
        (tmp_path / f"Image000_{light.name}.png").touch()
    image = create_image(0, 1024, 1024)
    save_image(tmp_path / "Image000_4500_E.png", image, compress_level=0)
    root = DataRoot(tmp_path)
    (case,) = root.split(1, "train").cases
    assert case.input.file.name == "Image000_6500_N.png"
    assert case.truth.read().shape == image.shape
    expected = cv2.resize(image, (512, 512), interpolation=cv2.INTER_CUBIC)
    assert (root.scenes(3)["Image000"][case.light].read() == expected).all()


def test_cut_download_resumes_unless_the_file_changed(monkeypatch):
    members = create_archive_members()[TRUTH_ARCHIVE]
    content = encode_zip(members | {"padding.bin": bytes(400_000)})
    changed_content = encode_zip(members | {"a.bin": bytes(500_000)})
    files = {}
    start_offsets = []
    monkeypatch.setattr(archives, "RETRY_COUNT", 0)
    archive = AIM.list_archives(RELIGHT, "validation")[0]
    store = ViditStore(DataRoot().path, AIM, None)
    with serve_files(files, start_offsets) as url:
        monkeypatch.setenv("RELIGHTBENCH_VIDIT_URL", url)
        for final, is_resumed in [(content, True), (changed_content, False)]:
            files[TRUTH_ARCHIVE] = (content[:300_000], len(content))
            with pytest.raises(RelightbenchError, match=r"(?s)continues from there.*mirror"):
                store.download_archive(archive, False)
            files[TRUTH_ARCHIVE] = final
            store.download_archive(archive, False)
            assert (start_offsets[-1] > 200_000) == is_resumed
            assert hashlib.sha256(final).hexdigest() in (store.path / "archives.json").read_text()
    assert list(store.path.glob("downloads/*")) == []


@pytest.mark.parametrize("file_count", [119, 121])
def test_training_archive_of_another_size_is_kept_and_used(served, monkeypatch, file_count):
    monkeypatch.setattr("relightbench.benchmarks.vidit.layout.TRAINING_SCENE_COUNT", 3)
    names = [f"Image{scene:03d}_{light.name}.png" for scene in range(4) for light in LIGHTS]
    served["VIDIT_train.zip"] = encode_zip(dict.fromkeys(names[:file_count], create_png(0)))
    output = run_cli("data", "download", "--track", 2, "--split", "train").stdout
    assert f"{file_count} images, where VIDIT has 120" in output
    assert (DataRoot().path / "downloads/VIDIT_train.zip").exists()
    scenes = DataRoot().scenes()
    assert len(scenes) == file_count // 40
    assert len(scenes.missing_images) == -file_count % 40


def test_space_is_checked_first_and_a_full_disk_loses_no_archive(served, monkeypatch):
    usage = shutil.disk_usage(".")
    command = ["data", "download", "--track", 1, "--split", "validation"]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10))
        assert "GB free" in run_cli(*command, exit_code=1).stderr

    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(relightbench.io.storage, "write_file", raise_disk_full)
        assert "No space left" in run_cli(*command, exit_code=1).stderr
    del served[TRUTH_ARCHIVE]
    run_cli(*command)


def test_download_error_names_the_mirror():
    assert MIRROR in run_cli("data", "download", "--split", "train", exit_code=1).stderr
