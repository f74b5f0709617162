"""Training data is checked against scored data by its pixels."""

import shutil

import numpy as np
import pytest

from relightbench.benchmarks import Picture
from relightbench.benchmarks.registry import find_benchmark
from relightbench.data.cases import ImageTransform
from relightbench.data.overlap import compute_pixel_hashes
from relightbench.data.root import open_benchmark_data
from relightbench.io import files, images
from tests.support import create_image, load_image, save_image


def select_training_scenes(benchmark, path):
    data = open_benchmark_data(find_benchmark(benchmark), path)
    return data.select_training_scenes(data.load_split())


@pytest.mark.parametrize(
    ("scored_path", "training_path"),
    [
        ("test/input/a.png", "train/input/b.png"),
        ("test/gt/a.png", "train/gt/b.png"),
        ("test/gt/b.png", "train/input/b.png"),
    ],
)
@pytest.mark.parametrize("is_reencoded", [False, True])
def test_copy_of_a_scored_image_is_left_out(tmp_path, scored_path, training_path, is_reencoded):
    paths = [
        f"{split}/{role}/{name}.png"
        for split in ("train", "test")
        for role in ("input", "gt")
        for name in "ab"
    ]
    for seed, path in enumerate(paths):
        save_image(tmp_path / path, create_image(seed))
    assert list(select_training_scenes("pairs", tmp_path)) == ["a", "b"]
    if is_reencoded:
        save_image(tmp_path / training_path, load_image(tmp_path / scored_path), format="BMP")
    else:
        shutil.copy(tmp_path / scored_path, tmp_path / training_path)
    scenes = select_training_scenes("pairs", tmp_path)
    assert list(scenes) == ["a"]
    assert scenes.overlapping_scenes == ("b",)


def test_vidit_scene_that_contains_a_validation_image_is_left_out(rendered, tmp_path):
    root = shutil.copytree(rendered.path, tmp_path / "data", ignore=shutil.ignore_patterns("*.npy"))
    shutil.copy(
        rendered.split(1).cases[0].truth.file.disk_path, next(root.rglob("Image003_2500_W.png"))
    )
    scenes = select_training_scenes("aim2020-1", root)
    assert scenes.overlapping_scenes == ("Image003",)
    assert set(rendered.scenes()) - set(scenes) == {"Image003"}


def test_transformed_picture_matches_its_source_and_its_export(tmp_path):
    source = Picture.at(save_image(tmp_path / "source.png", create_image(0)))
    cropped = Picture(source.file, ImageTransform("crop", lambda decoded: decoded.pixels[:20]))
    exported = Picture.at(save_image(tmp_path / "export.png", cropped.read()))
    black = Picture.at(save_image(tmp_path / "black.png", np.zeros((8, 8, 3), np.uint8)))
    hashes = compute_pixel_hashes([source, cropped, exported, black])
    assert hashes[cropped] == hashes[source] | hashes[exported]
    assert len(hashes[cropped]) == 2
    assert hashes[black] == set()


def test_hashes_are_cached_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    picture = Picture.at(save_image(tmp_path / "a.png", create_image(0)))
    expected = compute_pixel_hashes([picture])
    with monkeypatch.context() as patch:
        patch.setattr(images, "decode_image", lambda data: pytest.fail("decoded again"))
        assert compute_pixel_hashes([picture]) == expected
    save_image(tmp_path / "a.png", create_image(1))
    assert compute_pixel_hashes([picture]) != expected


@pytest.mark.parametrize(
    ("training_rows", "scored_row", "expected"),
    [
        (["kitchen/0", "lobby/1"], "kitchen/2", ["1"]),
        (["kitchen/0", "lobby/1"], "hall/2", ["0", "1"]),
        (["all/0", "all/1"], "all/2", ["0", "1"]),
        (["a/0,Living room", "a/1,hall"], "a/2,living\N{NO-BREAK SPACE}room", ["1"]),
        (["a/0,kitchen", "b/1,hall"], "a/2,lobby", ["0", "1"]),
    ],
)
def test_scene_in_both_tables_is_left_out(tmp_path, training_rows, scored_row, expected):
    for split, rows in {"train": training_rows, "test": [scored_row]}.items():
        lines = ["input,truth,scene"]
        for row in rows:
            path, _, scene = row.partition(",")
            save_image(tmp_path / f"input/{path}.png", create_image(int(path[-1])) // 2)
            save_image(tmp_path / f"gt/{path}.png", create_image(int(path[-1])))
            lines.append(f"input/{path}.png,gt/{path}.png,{scene}")
        (tmp_path / f"{split}.csv").write_text("\n".join(lines), encoding="utf-8")
    scenes = select_training_scenes("pairs", tmp_path)
    assert list(scenes) == expected
    assert sorted([*scenes, *scenes.overlapping_scenes]) == ["0", "1"]
