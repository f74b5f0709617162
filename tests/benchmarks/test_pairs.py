"""A user's own pairs, in each usual layout."""

import shutil

import numpy as np
import pytest

import relightbench
from relightbench import DataRoot, RelightbenchError
from tests.benchmarks.support import BatchRecorder
from tests.io.exif import create_exif
from tests.support import add_noise, create_image, save_image, train_tiny_model

SIZES = [(40, 64), (70, 45), (50, 50), (33, 80)]
# The paths of the input and the ground truth of a split's nth pair.
LAYOUTS = {
    "directories": ("{split}/input/été {n}.png", "{split}/target/été {n}.png"),
    "low and high": ("x/{Split}/low/{n}.jpg", "x/{Split}/high/{n}.png"),
    "joined words": ("{split}_lq/{n}.png", "{split}_hq/{n}.png"),
    "suffixes": ("{Split}/{n}_in.png", "{Split}/{n}_gt.png"),
    "suffixes apart": ("{split}/in/{n}_in.png", "{split}/gt/{n}_gt.png"),
    "LOL-v2": ("{Split}/Low/low0069{n}.png", "{Split}/Normal/normal0069{n}.png"),
    "prefixes": ("{split}/input/input_{n}.png", "{split}/GT/GT-{n}.png"),
    "role words in both": ("{split}/input/sun{n}_low.png", "{split}/gt/sun{n}_low.png"),
    "scenes": ("{split}/input/{room}/{half}.png", "{split}/gt/{room}/{half}.png"),
    "scenes first": ("{split}/{room}/input/{half}.png", "{split}/{room}/gt/{half}.png"),
    "unique names": ("{split}/input/{room}/{room}_{n}.png", "{split}/gt/{room}/{room}_{n}.png"),
    "table": ("a/{room}/{split}{n}.png", "b/{room}/{n}{split}.png"),
    "text list": ("a/{split}{n}.png", "b/{n}{split}.png"),
}
OPTIONS = {"benchmark": "pairs", "metrics": "psnr"}


def write_pairs(directory, layout):
    for first_seed, split in [(0, "train"), (10, "test")]:
        rows = []
        for n, size in enumerate(SIZES):
            room = ["kitchen", "lobby"][n // 2]
            fields = {"split": split, "Split": split.title(), "n": n, "room": room, "half": n % 2}
            source, truth = (pattern.format(**fields) for pattern in LAYOUTS[layout])
            save_image(directory / source, create_image(first_seed + n, *size) // 2)
            save_image(directory / truth, create_image(first_seed + n, *size))
            rows.append((source, truth))
        if layout == "table":
            lines = "".join(f"{source};{truth}\r\n" for source, truth in rows)
            (directory / f"{split}.csv").write_text(f"\ufeffInput;Truth\r\n{lines}")
        elif layout == "text list":
            (directory / "lists").mkdir(exist_ok=True)
            lines = "".join(f"{source} {truth} 90 45\n" for source, truth in rows)
            (directory / f"lists/{split}_pairs.txt").write_text(lines)
    return DataRoot(directory)


def load_cases(path, split=None):
    return DataRoot(path).split(name=split, benchmark="pairs").cases


def write_table(directory, name, header, suffixes):
    """Write a pair of images for each of `suffixes`, and a table whose rows end with those."""
    lines = [header]
    for n, suffix in enumerate(suffixes):
        save_image(directory / f"input/{n}.png", create_image(n) // 2)
        save_image(directory / f"target/{n}.png", create_image(n))
        lines.append(f"input/{n}.png,target/{n}.png{suffix}")
    (directory / name).write_text("\n".join(lines))
    return directory / name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_pairs_the_right_images_and_scenes(tmp_path, layout):
    write_pairs(tmp_path, layout)
    for first_seed, split in [(0, "train"), (10, None)]:
        cases = load_cases(tmp_path, split)
        for n, (case, size) in enumerate(zip(cases, SIZES, strict=True)):
            assert np.array_equal(case.truth.read(), create_image(first_seed + n, *size))
            assert case.input.read().shape[:2] == size
        scene_count = len({case.scene or case.name for case in cases})
        assert scene_count == (2 if "{room}" in LAYOUTS[layout][1] else 4)


@pytest.mark.parametrize("layout", ["directories", "scenes", "text list"])
def test_layout_trains_scores_and_ranks(tmp_path, layout):
    root = write_pairs(tmp_path / "mine", layout)
    result = train_tiny_model("wdrn", root, tmp_path / "run", benchmark="pairs")
    assert result.training["training_set"].startswith("the folder mine (")
    assert len(result.items) == 4
    assert not result.training["settings"]["mirror"]
    (table,) = relightbench.leaderboard(
        [tmp_path / "run/predictions"], benchmark="pairs", data=root.path, metrics="psnr,ssim"
    ).tables
    scores = {entry.result.name: entry.result.scores for entry in table.entries}
    assert scores.keys() == {"predictions", "copy"}
    assert scores["predictions"] == result.scores


@pytest.mark.parametrize(
    ("layout", "truth", "inputs"),
    [
        ("directories", "test/target", "test/input"),
        ("directories", "test", None),
        ("suffixes", "Test", "Test"),
        ("suffixes apart", "test/gt", "test/in"),
        ("suffixes apart", "test/gt", "test"),
        ("LOL-v2", "Test/Normal", "Test/Low"),
        ("prefixes", "test/GT", "test/input"),
        ("scenes", "test/gt", "test/input"),
        ("unique names", "test/gt", "test/input"),
        ("table", "test.csv", None),
    ],
)
def test_truth_and_inputs_score_like_data(tmp_path, layout, truth, inputs):
    root = write_pairs(tmp_path / "mine", layout).path
    predictions = tmp_path / "preds"
    for case in load_cases(root):  # Each is named like its input.
        save_image(predictions / case.input.file.path, add_noise(case.input.read()))
    expected = relightbench.evaluate(predictions, data=root, diagnostics=True, **OPTIONS)
    inputs = inputs and root / inputs
    actual = relightbench.evaluate(
        predictions, truth=root / truth, inputs=inputs, diagnostics=True, **OPTIONS
    )
    assert actual.signature == expected.signature
    assert actual.scores == expected.scores
    assert actual.diagnostics == expected.diagnostics
    for actual_item, expected_item in zip(actual.items, expected.items, strict=True):
        assert actual_item["name"] == expected_item["name"]
        scenes = (item.get("scene", "").rpartition("/")[2] for item in (actual_item, expected_item))
        assert len(set(scenes)) == 1
    if inputs:
        assert relightbench.validate(predictions, benchmark="pairs", inputs=inputs).problems == []


def test_training_keeps_proportions_and_mirrors_only_on_request(tmp_path):
    y, x = np.indices((40, 120))
    for blue, name in enumerate(["train/{}/a", "train/{}/b", "test/{}/a", "test/{}/b"]):
        ramps = np.dstack([2 * x, 2 * y, 0 * x + blue]).astype(np.uint8)
        for role in ("input", "gt"):
            save_image(tmp_path / f"data/{name.format(role)}.png", ramps)
    for settings, expected_signs in [({}, {1}), ({"mirror": True}, {1, -1})]:
        recorder = BatchRecorder()
        output = tmp_path / f"run{len(settings)}"
        root = DataRoot(tmp_path / "data")
        train_tiny_model("unet", root, output, settings, benchmark="pairs", callbacks=[recorder])
        sources = np.concatenate([batch["source"] for batch in recorder.batches]).astype(int)
        width, height = (sources[:, -1, -1, :2] - sources[:, 0, 0, :2]).T
        assert abs(width) == pytest.approx(height, abs=2)
        assert set(np.sign(width)) == expected_signs


def test_table_with_guides_and_scenes_poses_the_guided_task(tmp_path):
    suffixes = [f",guide/{n}.png,room{n // 2},{'test' if n > 4 else 'train'}" for n in range(8)]
    table = write_table(tmp_path, "pairs.csv", "input,truth,guide,scene,split", suffixes)
    for n in range(8):
        save_image(tmp_path / f"guide/{n}.png", create_image(100 + n, 40, 59))
    result = train_tiny_model("cfrn", DataRoot(table), tmp_path / "run", benchmark="pairs")
    assert result.track == 3
    assert result.training["training_set"].endswith("4 pairs")  # without room2's


def test_rotated_photos_keep_a_perfect_score(tmp_path):
    exif = create_exif(6)
    for role in ("input", "gt"):
        save_image(tmp_path / f"data/test/{role}/a.png", create_image(0, 40, 60), exif=exif)
    root = DataRoot(tmp_path / "data")
    assert train_tiny_model("copy", root, tmp_path / "run", benchmark="pairs").scores["ssim"] == 1


def test_training_gets_tagged_images_upright(tmp_path):
    y, x = np.indices((40, 40))
    for blue, name in enumerate(["train/{}/a", "train/{}/b", "test/{}/a"]):
        stored = np.dstack([5 * x, 5 * y, 0 * x + blue]).astype(np.uint8)[::-1, ::-1]
        for role in ("input", "gt"):
            save_image(tmp_path / f"data/{name.format(role)}.png", stored, exif=create_exif(3))
    recorder = BatchRecorder()
    root = DataRoot(tmp_path / "data")
    train_tiny_model("unet", root, tmp_path / "run", benchmark="pairs", callbacks=[recorder])
    for role in ("source", "target"):
        pixels = np.concatenate([batch[role] for batch in recorder.batches])
        assert (pixels[:, -1, -1, :2] > pixels[:, 0, 0, :2]).all()


def test_unclear_layout_is_described(tmp_path):
    root = write_pairs(tmp_path / "mine", "directories")
    with pytest.raises(RelightbenchError, match=r"4 in input, 4 in target.*would do"):
        load_cases(root.path / "test")
    with pytest.raises(RelightbenchError, match="under many lights"):
        train_tiny_model("drn", root, tmp_path / "run", benchmark="pairs")


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["Test/gt/0_gt.png"], "could both be the truth"),
        (["Test/9_in.png"], "have no truth of the same name: Test/9_in.png"),
        (["Test/9_noisy.png", "Test/9_clean.png"], "Test/9_clean.png, Test/9_noisy.png lie among"),
        (["eval15/low/9.png", "eval15/high/9.png"], "eval15/low/9.png are in no split"),
        (["Test/9_in.exr", "Test/9_gt.exr"], r"9_gt\.exr .*(?i:exr)"),
        (["Test/9_in.npy", "Test/9_gt.npy"], "9_gt.npy, Test/9_in.npy form pairs"),
        (["Test/9_in", "Test/9_gt"], "9_gt, Test/9_in form pairs"),
    ],
)
def test_no_image_is_dropped_silently(tmp_path, paths, message):
    root = write_pairs(tmp_path / "mine", "suffixes").path
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"v/1\x01 not decodable")
    for n in (*range(4), 9):
        save_image(tmp_path / f"preds/{n}.png", create_image(0, *SIZES[n % 4]))
    with pytest.raises(RelightbenchError, match=message):
        relightbench.evaluate(tmp_path / "preds", data=root, **OPTIONS)


def test_truth_names_unknown_files_and_rejects_a_broken_link(pair):
    for name in ("Image303.mat", "Image300.npy", "notes.txt"):
        (pair.truth / name).touch()
    (note,) = relightbench.evaluate(pair.preds, truth=pair.truth, **OPTIONS).notes
    assert note.endswith("were not used: Image303.mat")
    (pair.truth / "kitchen").symlink_to("unmounted")
    with pytest.raises(RelightbenchError, match="kitchen are broken links"):
        relightbench.evaluate(pair.preds, truth=pair.truth, **OPTIONS)


def test_scene_directory_named_like_a_split_stays_in_its_split(tmp_path):
    write_pairs(tmp_path, "scenes")
    for role in ("input", "gt"):
        (tmp_path / "test" / role / "lobby").rename(tmp_path / "test" / role / "train")
    expected = ["kitchen/0", "kitchen/1", "train/0", "train/1"]
    assert [case.name for case in load_cases(tmp_path)] == expected
    assert len(load_cases(tmp_path, "train")) == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Test/1_in.png Test/1_gt.png\n", [1]), ("0.png\n1.png\n2.png\n3.png\n", [0, 1, 2, 3])],
)
def test_list_of_pairs_beside_paired_directories_defines_the_split(tmp_path, text, expected):
    write_pairs(tmp_path, "suffixes")
    (tmp_path / "test_pairs.txt").write_text(text)
    paths = [case.truth.file.path for case in load_cases(tmp_path)]
    assert paths == [f"Test/{n}_gt.png" for n in expected]


def test_surface_normals_and_masks_are_named_and_not_used(tmp_path):
    root = write_pairs(tmp_path / "mine", "directories").path
    predictions = root / "test/input"
    expected = relightbench.evaluate(predictions, data=root, **OPTIONS)
    assert expected.notes == []
    shutil.copytree(predictions, root / "test/normal")
    for n, size in enumerate(SIZES):
        save_image(root / f"test/mask/été {n}.png", np.eye(*size, dtype=np.uint8))
    for source in ({"data": root}, {"truth": root / "test"}, {"truth": root / "test/target"}):
        actual = relightbench.evaluate(predictions, **source, **OPTIONS)
        assert actual.scores == expected.scores
        assert "masks in the data were not applied" in actual.notes[0]
    masked = relightbench.evaluate(predictions, data=root, masks=root / "test/mask", **OPTIONS)
    assert masked.scores != expected.scores
    assert [note for note in masked.notes if "not " in note] == [
        "the images in test/normal are neither inputs nor truths, and were not used"
    ]


def test_guides_must_cover_every_case(tmp_path):
    root = write_pairs(tmp_path, "directories").path / "test"
    save_image(root / "input/guide/été 0.png", create_image(0))
    with pytest.raises(RelightbenchError, match=r"(?s)guides do not fit.*3 of 4"):
        relightbench.evaluate(
            root / "target", truth=root / "target", inputs=root / "input", **OPTIONS
        )


def test_split_column_overrides_the_name_of_its_table(tmp_path):
    write_table(
        tmp_path, "train_test_split.csv", "input,truth,split", [",train", ",Train", ",test"]
    )
    assert [case.name for case in load_cases(tmp_path)] == ["2"]


def test_spellings_of_a_scene_count_as_one(tmp_path):
    suffixes = [
        ",Café 1",
        ",café\N{NO-BREAK SPACE}1",
        ",cafe\N{COMBINING ACUTE ACCENT}  1",
        ",café 2",
    ]
    write_table(tmp_path, "test.csv", "input,truth,scene", suffixes)
    assert [case.scene for case in load_cases(tmp_path)] == [*["Café 1"] * 3, "café 2"]


@pytest.mark.parametrize(
    ("name", "header", "suffixes", "message"),
    [
        ("test.csv", "input,truth,split", [",test", ",", ""], "line 3: the split is empty.*line 4"),
        ("test.csv", "input,truth,scene", [",kitchen", ","], "line 3: the scene is empty"),
        ("test.csv", "input,truth,split", [",test", ",val"], "has rows of the validation split"),
        ("test.csv", "input,truth", ["", ",input/0.png"], "more cells than headings on line 3"),
        ("train_test.csv", "input,truth", ["", ""], "names several splits"),
    ],
)
def test_no_row_is_dropped_silently(tmp_path, name, header, suffixes, message):
    write_table(tmp_path, name, header, suffixes)
    with pytest.raises(RelightbenchError, match=message):
        load_cases(tmp_path)


@pytest.mark.parametrize(
    ("source", "truth"),
    [("input/0.png", "target/0.png"), ("0_in.png", "0_gt.png"), ("a/0.png", "GT/0.png")],
)
def test_headerless_list_with_the_truth_first_is_rejected(tmp_path, source, truth):
    save_image(tmp_path / source, create_image(0))
    save_image(tmp_path / truth, create_image(1))
    (tmp_path / "test.txt").write_text(f"{truth} {source}\n")
    with pytest.raises(RelightbenchError, match="the truth seems to come first"):
        load_cases(tmp_path)
    for text in (f"{source} {truth}\n", f"truth input\n{truth} {source}\n"):
        (tmp_path / "test.txt").write_text(text)
        assert load_cases(tmp_path)[0].truth.file.path == truth


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("Labels.csv", "image,scene,origin", "{name},{scene},private"),
        ("LABELS.CSV", "\ufeffFile name;Scene;Origin\r", "{name}.png;{scene};Private\r"),
        ("labels.csv", "Shoot 3\n\nimage\tscene\torigin", "target\\{name}.PNG\t{scene}\tprivate"),
    ],
)
def test_labels_give_scenes_and_privacy_in_any_spelling(tmp_path, name, header, row):
    root = write_pairs(tmp_path, "directories").path
    rows = [row.format(name=f"été {n}", scene=f"room{n // 2}") for n in range(5)]
    path = root / "test/target" / name
    path.write_text("\n".join([header, *rows[:4]]))
    for source in ({"data": root}, {"truth": root / "test"}, {"truth": path.parent}):
        result = relightbench.evaluate(root / "test/input", **source, **OPTIONS)
        assert [item["scene"] for item in result.items] == ["room0", "room0", "room1", "room1"]
        assert result.private
    for row_count, message in [(3, "missing; add été 3"), (5, "été 4 have a row and no image")]:
        path.write_text("\n".join([header, *rows[:row_count]]))
        with pytest.raises(RelightbenchError, match=message):
            relightbench.evaluate(root / "test/input", truth=path.parent, **OPTIONS)
