"""A private truth stays private, and an upload gets only the score that it earned."""

import json
import os
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

import relightbench
from relightbench import RelightbenchError
from relightbench.benchmarks.registry import find_benchmark, list_benchmark_names
from relightbench.data.cases import PRIVATE
from relightbench.data.root import open_benchmark_data
from relightbench.io.locks import lock_directory
from tests.support import (
    FAST_METRICS,
    add_noise,
    create_image,
    load_image,
    read_directory,
    run_cli,
    save_image,
    train_tiny_model,
    write_noisy_submission,
    write_zip,
)


def compute_lookup_table_psnr(source, truth):
    """The PSNR of the best table from each channel's levels to the truth's."""
    prediction = np.zeros(truth.shape)
    for channel in range(3):
        levels = source[..., channel].ravel()
        targets = truth[..., channel].ravel()
        table = np.bincount(levels, targets, 256) / np.maximum(
            np.bincount(levels, minlength=256), 1
        )
        prediction[..., channel] = table[source[..., channel]]
    return 10 * np.log10(255**2 / max(np.square(prediction - truth).mean(), 1e-9))


@pytest.mark.parametrize("split_type", ["private", "held out"])
def test_no_lookup_table_turns_a_public_image_into_a_truth(rendered, tmp_path, split_type):
    run_cli("data", "split", tmp_path / "held", "--scenes", 5, "--data", rendered.path)
    name = "test" if split_type == "private" else tmp_path / "held.json"
    cases = [case for track in (1, 2, 3) for case in rendered.split(track, name).cases]
    public_images = [
        picture.read() for case in cases for picture in (case.input, case.guide) if picture
    ]
    truths = [case.truth.read() for case in cases if case.truth]
    assert (
        max(compute_lookup_table_psnr(image, truth) for image in public_images for truth in truths)
        < 34
    )
    scene = rendered.scenes()["Image000"]
    warm, cool = (scene[relightbench.Light.named("E", kelvin)].read() for kelvin in (3500, 5500))
    assert compute_lookup_table_psnr(cool, warm) > 37  # The attack works where there is a leak.


def copy_without_marks(source, directory):
    for path in source.glob("*.png"):
        save_image(directory / path.name, load_image(path))
    return directory


def test_organisers_own_test_truth_is_private(rendered, tmp_path):
    for number in range(345, 390):
        for part, source in [("test", "test"), ("test_gt", "../private/track1/test_gt")]:
            image = load_image(rendered.path / "track1" / source / "Image015.png")
            save_image(tmp_path / f"data/track1/{part}/Image{number}.png", image)
    entry = shutil.copytree(tmp_path / "data/track1/test", tmp_path / "entry")
    for truth in (
        ["--data", tmp_path / "data", "--split", "test"],
        ["--truth", tmp_path / "data/track1/test_gt"],
    ):
        run_cli(
            "report",
            entry,
            "--track",
            1,
            *truth,
            *FAST_METRICS,
            "--out",
            page := tmp_path / "page.html",
        )
        assert "Image345" not in page.read_text()


def test_origin_column_makes_images_private(rendered, tmp_path):
    truth = copy_without_marks(rendered.path / "private/track1/test_gt", tmp_path / "gt")
    options = {"track": 1, "truth": truth, "metrics": "psnr"}
    assert not relightbench.evaluate(rendered.path / "track1/test", **options).private
    shutil.copy(rendered.path / "private/track1/test_gt/labels.csv", truth)
    assert relightbench.evaluate(rendered.path / "track1/test", **options).private


def test_runs_examples_and_compare_show_no_private_truth(rendered, tmp_path):
    for split in ("validation", "test"):
        train_tiny_model("copy", rendered, tmp_path / split, split=split)
    public, private = (
        load_image(tmp_path / split / "examples.png") for split in ("validation", "test")
    )
    assert public.shape[1] - private.shape[1] > 190
    other = write_noisy_submission(tmp_path / "other", rendered.path / "track1/test", 3)
    source = ["--track", 1, "--data", rendered.path, "--split", "test", *FAST_METRICS]
    assert "Image015" not in run_cli("compare", tmp_path / "test", other, *source).stdout


@pytest.mark.parametrize("item_count", [5, 6, 8])
def test_no_private_interval_ends_at_an_items_score(tmp_path, item_count):
    for seed in range(20):
        values = np.random.default_rng(seed).lognormal(2, 1, item_count).tolist()
        items = [{"name": str(n), "psnr": value} for n, value in enumerate(values)]
        relightbench.Result("a", 1, "s", {"psnr": np.mean(values)}, items, private=True).write(
            tmp_path
        )
        (entry,) = relightbench.leaderboard([tmp_path]).tables[0].entries
        assert abs(np.subtract.outer(entry.intervals["psnr"], values)).min() > 1e-6


@pytest.mark.parametrize("link", [os.symlink, os.link, "directory"])
def test_links_to_the_truth_are_rejected_and_others_are_not(pair, tmp_path, link):
    shutil.copytree(pair.truth, truth := tmp_path / "job/ref")
    for name, source in [("job/res", truth), ("honest", pair.preds)]:
        if link == "directory":
            (tmp_path / name).symlink_to(source)
        else:
            shutil.copytree(source, tmp_path / name, copy_function=link)
    entries = [tmp_path / "job/res", tmp_path / "honest"]
    board = relightbench.leaderboard(entries, track=1, truth=truth, metrics="psnr")
    assert [entry.result.name for entry in board.tables[0].entries] == ["honest"]
    assert "links to the ground truth" in board.failed[0].problems[0]
    assert (
        "links to"
        in run_cli(
            "codabench", tmp_path / "job", tmp_path / "out", *FAST_METRICS, exit_code=1
        ).stderr
    )


def test_link_to_track_2s_labels_is_rejected(rendered, tmp_path):
    (tmp_path / "results.csv").symlink_to(rendered.path / "private/track2/test_gt/labels.csv")
    with pytest.raises(RelightbenchError, match="links to the ground truth"):
        relightbench.evaluate(tmp_path, track=2, data=rendered.path, split="test")


def test_stored_result_ranks_only_away_from_uploads_and_is_marked(pair, tmp_path):
    options = {"track": 1, "truth": pair.truth, "metrics": "ssim"}
    relightbench.evaluate(pair.truth, **options).write(forged := tmp_path / "uploads/forged")
    shutil.copytree(forged, disguised := tmp_path / "uploads/disguised")
    (disguised / "settings.json").write_text(json.dumps({"format": "relightbench-run"}))
    for paths in ([tmp_path / "uploads"], [forged, disguised]):
        (table,) = relightbench.leaderboard(paths, **options).tables
        assert [entry.remarks for entry in table.entries] == [["stored score"]] * 2
    shutil.copytree(pair.preds, tmp_path / "uploads/honest")
    board = relightbench.leaderboard([tmp_path / "uploads"], **options)
    assert [entry.result.name for entry in board.tables[0].entries] == ["honest"]
    assert [result.name for result in board.failed] == ["disguised", "forged"]


def test_concurrent_render_into_one_directory_is_rejected(tmp_path):
    command = ["data", "render", tmp_path, "--scenes", 10, "--size", 32, "--private"]
    with lock_directory(tmp_path):
        assert "Another process is writing" in run_cli(*command, exit_code=1).stderr
    assert read_directory(tmp_path) == {}


def test_link_named_like_private_truth_is_private(pair, tmp_path):
    (tmp_path / "test_gt").symlink_to(pair.truth)
    result = relightbench.evaluate(pair.preds, track=1, truth=tmp_path / "test_gt", metrics="psnr")
    assert result.private


SECRET_NAMES = ["secret0", "secret1", "secret2"]
IMAGE_BENCHMARKS = [name for name in list_benchmark_names() if name != "aim2020-2"]


def write_challenge(directory, truth_name="test_gt"):
    """Write inputs, guides, two submissions and a ground truth that carries no mark."""
    for index, name in enumerate(SECRET_NAMES):
        save_image(directory / truth_name / f"{name}.png", truth := create_image(index))
        for seed, subdirectory in enumerate(["inputs", "inputs/guide", "first", "second"]):
            save_image(
                directory / subdirectory / f"{name}.png", add_noise(truth, seed, 10 + 10 * seed)
            )
    return directory / truth_name


@pytest.mark.parametrize("benchmark", IMAGE_BENCHMARKS)
def test_truth_named_test_gt_is_private_for_every_benchmark(tmp_path, benchmark):
    for name, expected in [("test_gt", True), ("validation_gt", False)]:
        truth = write_challenge(tmp_path, name)
        with ExitStack() as stack:
            split = open_benchmark_data(find_benchmark(benchmark)).load_truth(truth, stack)
        assert (PRIVATE in split.mark) == expected


@pytest.mark.parametrize(
    ("directory", "argument", "expected"),
    [
        ("Test GT", "Test GT", True),
        ("final-test-gt (1)", "final-test-gt (1)", True),
        ("test_gt/png", "test_gt/png", True),
        ("upload/test_gt", "upload", True),
        ("latest_gt", "latest_gt", False),
        ("test/gt", "test/gt", False),
    ],
)
def test_privacy_follows_the_path_of_the_truth(tmp_path, directory, argument, expected):
    truth = write_challenge(tmp_path, directory)
    members = {f"{directory}/{name}": content for name, content in read_directory(truth).items()}
    (tmp_path / "link").symlink_to(tmp_path / argument)
    for path in (tmp_path / argument, tmp_path / "link", write_zip(tmp_path / "a.zip", members)):
        options = {"benchmark": "pairs", "truth": path, "metrics": "psnr"}
        assert relightbench.evaluate(tmp_path / "first", **options).private == expected


def test_test_gt_is_private_in_a_data_root_and_in_a_pair_list(tmp_path):
    write_challenge(tmp_path)
    shutil.copytree(tmp_path / "test_gt", tmp_path / "data/test_gt")
    shutil.copytree(tmp_path / "second", tmp_path / "data/test_input")
    rows = "".join(f"inputs/{name}.png,test_gt/{name}.png\n" for name in SECRET_NAMES)
    (tmp_path / "list.csv").write_text(f"input,truth\n{rows}")
    for source in ({"data": tmp_path / "data"}, {"truth": tmp_path / "list.csv"}):
        result = relightbench.evaluate(
            tmp_path / "first", benchmark="pairs", metrics="psnr", **source
        )
        assert result.private


@pytest.mark.parametrize("benchmark", ["pairs", "multi-illumination"])
def test_no_command_publishes_a_private_truth(tmp_path, benchmark):
    truth = write_challenge(tmp_path)
    entries = [tmp_path / "first", tmp_path / "second"]
    output_directory = tmp_path / "public"
    options = [
        "--benchmark",
        benchmark,
        "--truth",
        truth,
        "--inputs",
        tmp_path / "inputs",
        *FAST_METRICS,
    ]
    commands = [
        ["report", *entries, "--out", output_directory / "report.html"],
        ["leaderboard", *entries, "--out", output_directory / "board"],
        ["table", *entries, "--out", output_directory / "table.tex"],
        ["compare", *entries],
    ]
    for command in commands:
        assert "secret" not in run_cli(*command, *options).output
    figure = run_cli(
        "figure", *entries, "--out", output_directory / "figure.png", *options, exit_code=1
    )
    assert "private" in figure.stderr
    for name, content in read_directory(output_directory).items():
        assert b"secret" not in content, name
        if name.endswith(".png"):
            assert load_image(output_directory / name).shape != (48, 48, 3), name

    widths = []
    for path in (truth, shutil.copytree(truth, tmp_path / "validation_gt")):
        options[3] = path
        run_cli("run", "copy", "--out", tmp_path / f"run-{len(widths)}", *options)
        widths.append(load_image(tmp_path / f"run-{len(widths)}/examples.png").shape[1])
    assert widths[1] - widths[0] > 190  # The private run has no column for the ground truth.


def test_stored_public_run_is_private_beside_a_private_truth(tmp_path):
    truth = write_challenge(tmp_path)
    options = ["--benchmark", "pairs", "--inputs", tmp_path / "inputs", *FAST_METRICS, "--truth"]
    run = tmp_path / "run"
    run_cli("run", "copy", "--out", run, *options, shutil.copytree(truth, tmp_path / "copy"))
    assert not relightbench.Result.load(run / "result.json").private
    run_cli("report", run, "--out", tmp_path / "report.html", *options, truth)
    assert "secret" not in (tmp_path / "report.html").read_text()
    assert "secret" not in run_cli("compare", run, tmp_path / "first", *options, truth).output
    figure = run_cli("figure", run, "--out", tmp_path / "a.png", *options, truth, exit_code=1)
    assert "private" in figure.stderr
