"""Every path in a directory of uploads is accounted for, and the options reach every entry."""

import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import relightbench
from relightbench.ranking import discovery
from tests.support import (
    FAST_METRICS,
    add_noise,
    create_image,
    load_image,
    read_directory,
    run_cli,
    run_cli_in_subprocess,
    save_image,
    train_tiny_model,
    write_noisy_submission,
    write_zip,
)


def rank_directory(pair, directory, **options):
    return relightbench.leaderboard(
        [directory], track=1, truth=pair.truth, metrics="psnr,ssim", **options
    )


def list_names(board):
    return sorted(entry.result.name for table in board.tables for entry in table.entries)


def list_rejected_names(board):
    return [result.name for result in board.failed]


def test_every_child_is_ranked_rejected_or_skipped(pair, tmp_path):
    uploads = tmp_path / "uploads"
    for name in ("a", "b", ".NET team"):
        write_zip(uploads / f"{name}.zip", read_directory(pair.preds))
    shutil.copytree(pair.preds, uploads / "stick-figures")
    for name in ("Screenshot 1.png", "Screenshot 2.png"):
        save_image(uploads / name, create_image(0))
    relightbench.evaluate(pair.preds, track=1, truth=pair.truth, metrics="psnr").write(uploads)
    board = rank_directory(pair, uploads)
    assert list_names(board) == [".NET team", "a", "b", "stick-figures"]
    assert list_rejected_names(board) == ["result"]
    assert board.skipped == ["Screenshot 1.png", "Screenshot 2.png", "items.csv"]
    output = run_cli("leaderboard", uploads, "--track", 1, "--truth", pair.truth, *FAST_METRICS)
    assert "Screenshot 2.png" in output.stdout


def test_nested_and_oddly_named_uploads_are_ranked_or_listed(pair, tmp_path):
    uploads = tmp_path / "uploads"
    for name in ("alice/final.zip", "bob/final.ZIP", "bare"):
        write_zip(uploads / name, read_directory(pair.preds))
    write_zip(shutil.copytree(pair.preds, uploads / "carol") / "code.zip", {"main.py": ""})
    shutil.copytree(pair.preds, uploads / "dave/wrapper")
    shutil.copy(pair.first, uploads / "logo.png")
    (uploads / "empty").mkdir()
    (uploads / "sheet.xlsx").write_bytes(b"PK")
    arguments = ["--track", 1, pair.preds, "--truth", pair.truth, *FAST_METRICS, "--format", "json"]
    (uploads / "printed.json").write_text(run_cli("evaluate", *arguments).stdout)
    board = rank_directory(pair, uploads)
    assert list_names(board) == ["alice/final", "bare", "bob/final", "carol", "dave"]
    assert list_rejected_names(board) == ["empty", "printed", "sheet"]
    assert board.skipped == ["carol/code.zip", "logo.png"]


def test_more_zips_than_file_descriptors(pair, tmp_path):
    members = read_directory(pair.preds)
    for number in range(150):
        write_zip(tmp_path / f"zips/team{number}.zip", members)
    arguments = [
        "--track",
        1,
        "--truth",
        pair.truth,
        "--metrics",
        "psnr",
        "--out",
        tmp_path / "out",
    ]
    process = run_cli_in_subprocess(
        "leaderboard",
        tmp_path / "zips",
        *arguments,
        setup_code="import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))",
    )
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "out/leaderboard.csv").read_text().count("\n1,") == 150


def test_stored_runs_follow_explicit_options(rendered, tmp_path):
    train_tiny_model("white-balance", rendered, tmp_path / "run", ssim="uniform")
    without_data = ["leaderboard", tmp_path / "run"]
    command = [*without_data, "--data", rendered.path, *FAST_METRICS]
    assert "ssim:uniform" in run_cli(*command).stdout
    assert "ssim:gaussian" in run_cli(*command, "--ssim", "gaussian").stdout
    assert "another truth" in run_cli(*command, "--split", "test", exit_code=1).stderr
    other_truth = shutil.copytree(tmp_path / "run/predictions", tmp_path / "other")
    assert "another truth" in run_cli(*without_data, "--truth", other_truth, exit_code=1).stderr
    # Without --data, the ground truth would be VIDIT's.
    assert "another truth" in run_cli(*without_data, "--ssim", "gaussian", exit_code=1).stderr


def test_the_reference_row_follows_a_stored_results_options(rendered, tmp_path):
    train_tiny_model("white-balance", rendered, tmp_path, ssim="uniform", crop_border=2)
    board = relightbench.leaderboard([tmp_path], data=rendered.path)
    assert len(board.tables) == 1
    assert list_names(board) == ["copy", "white-balance"]
    options = {"track": 1, "data": rendered.path, "metrics": "ssim", "crop_border": 5}
    (table,) = relightbench.leaderboard([tmp_path], **options).tables
    (entry,) = [entry for entry in table.entries if entry.rank]
    assert "crop:5" in table.signature
    assert entry.result.training["preset"] == "quick"
    assert entry.result.cost == relightbench.Result.load(tmp_path / "result.json").cost


def test_a_result_beside_predictions_is_not_trusted(pair):
    options = {"track": 1, "truth": pair.truth, "metrics": "psnr"}
    relightbench.evaluate(pair.truth, **options).write(pair.preds)
    (table,) = relightbench.leaderboard([pair.preds], **options).tables
    assert table.entries[0].result.scores["psnr"] < 40


def test_uploaded_runs_keep_their_teams_names(rendered, tmp_path):
    uploads = tmp_path / "uploads"
    for seed, team in enumerate(["first", "second"]):
        train_tiny_model("unet", rendered, uploads / team, seed=seed)
    write_zip(uploads / "third.zip", read_directory(uploads / "first/predictions"))
    board = relightbench.leaderboard([uploads], track=1, data=rendered.path, metrics="psnr")
    assert list_names(board) == ["copy", "first", "second", "third"]


def test_files_beside_the_only_directory_of_images_are_listed(pair, tmp_path):
    uploads = tmp_path / "uploads"
    shutil.copytree(pair.preds, uploads / "first")
    (uploads / "notes.pdf").write_text("notes")
    assert rank_directory(pair, uploads).skipped == ["notes.pdf"]
    write_zip(uploads / "second", read_directory(pair.preds))
    assert list_names(rank_directory(pair, uploads)) == ["first", "second"]


def test_a_resized_entry_ranks_with_the_others_and_is_marked(pair, tmp_path):
    shutil.copytree(pair.preds, tmp_path / "uploads/right")
    for path in pair.preds.iterdir():
        save_image(tmp_path / "uploads/small" / path.name, load_image(path)[::2, ::2])
    (table,) = rank_directory(pair, tmp_path / "uploads", resize=True).tables
    remarks = {entry.result.name: entry.remarks for entry in table.entries}
    assert remarks == {"right": [], "small": ["resized"]}
    assert sorted(entry.rank for entry in table.entries) == [1, 2]


def test_notes_appear_in_every_command(pair, tmp_path):
    shutil.copytree(pair.truth, tmp_path / "job/ref")
    swapped = tmp_path / "job/res"
    for path in pair.truth.iterdir():
        save_image(swapped / path.name, add_noise(load_image(path))[..., ::-1])
    options = ["--track", 1, "--truth", pair.truth, *FAST_METRICS]
    run_cli("report", swapped, *options, "--out", tmp_path / "page.html")
    for output in (
        run_cli("leaderboard", swapped, *options).stdout,
        run_cli("compare", swapped, pair.preds, *options).stdout,
        run_cli("codabench", tmp_path / "job", tmp_path / "out", *FAST_METRICS).stdout,
        (tmp_path / "page.html").read_text(),
    ):
        assert "red and blue look swapped" in output


def test_a_pix2pix_results_directory_is_scored_with_a_pattern(pair):
    options = {"track": 1, "truth": pair.truth, "metrics": "psnr"}
    expected = relightbench.evaluate(pair.preds, **options)
    for path in list(pair.preds.iterdir()):
        for role in ("real_A", "real_B"):
            shutil.copy(pair.truth / path.name, path.with_stem(f"{path.stem}_{role}"))
        path.rename(path.with_stem(f"{path.stem}_fake_B"))
    with pytest.raises(relightbench.RelightbenchError, match="--match"):
        relightbench.evaluate(pair.preds, **options)
    assert relightbench.evaluate(pair.preds, match="*_fake_B*", **options).scores == expected.scores


def test_a_stored_public_result_is_private_when_its_truth_is(pair, tmp_path):
    options = {"track": 1, "truth": pair.truth, "metrics": "psnr"}
    result = relightbench.evaluate(pair.preds, **options)
    result.write(tmp_path / "stored")
    result.write(tmp_path / "again")
    assert relightbench.compare(tmp_path / "stored", tmp_path / "again", **options).items
    options["truth"] = pair.truth.rename(tmp_path / "test_gt")
    assert not relightbench.compare(tmp_path / "stored", tmp_path / "again", **options).items
    assert relightbench.leaderboard([tmp_path / "stored"], **options).tables[0].aggregates_only


@pytest.fixture
def uploads(pair, tmp_path):
    """A directory that holds one valid upload, `other.zip`."""
    return write_zip(tmp_path / "uploads/other.zip", read_directory(pair.preds)).parent


@pytest.mark.parametrize("name", ["new.zip", "v2/final.zip", "new", "new.rar", "damaged.zip"])
def test_an_archive_beside_a_teams_images_rejects_the_team(pair, tmp_path, uploads, name):
    team = shutil.copytree(pair.preds, uploads / "team")
    newer = write_noisy_submission(tmp_path / "newer", pair.truth, 2)
    archive = write_zip(team / name, read_directory(newer))
    if name == "damaged.zip":
        archive.write_bytes(archive.read_bytes()[:100])
    board = rank_directory(pair, uploads)
    assert list_names(board) == ["other"]
    assert list_rejected_names(board) == ["team"]
    assert f"images and also {name}," in board.failed[0].problems[0]


def test_an_archive_that_was_unpacked_in_place_is_skipped(pair, uploads):
    write_zip(shutil.copytree(pair.preds, uploads / "team") / "up.zip", read_directory(pair.preds))
    board = rank_directory(pair, uploads)
    assert list_names(board) == ["other", "team"]
    assert board.skipped == ["team/up.zip"]


def test_images_unpacked_among_the_uploads_hide_no_zip(pair, uploads):
    write_noisy_submission(uploads, pair.truth, 2)
    board = rank_directory(pair, uploads)
    assert list_names(board) == ["other"]
    assert list_rejected_names(board) == ["uploads"]


@pytest.mark.parametrize("has_other_team", [True, False])
@pytest.mark.parametrize("name", ["input", "Inputs", "guide", "val_gt", "ground truth", "depth"])
def test_benchmark_data_beside_a_teams_predictions_takes_no_rank(
    pair, uploads, name, has_other_team
):
    if not has_other_team:
        (uploads / "other.zip").unlink()
    shutil.copytree(pair.preds, uploads / "team/output")
    shutil.copytree(pair.truth, uploads / "team" / name)
    board = rank_directory(pair, uploads)
    assert list_names(board) == (["other", "team"] if has_other_team else ["team"])
    expected = relightbench.evaluate(pair.preds, track=1, truth=pair.truth, metrics="psnr,ssim")
    assert board.tables[0].entries[-1].result.scores == expected.scores
    assert board.skipped == [f"team/{name} (named like benchmark data)"]


def test_copies_of_the_data_under_any_name_take_no_rank(pair, tmp_path, uploads):
    inputs = write_noisy_submission(tmp_path / "inputs", pair.truth, 40)
    shutil.copytree(pair.preds, uploads / "team/ours")
    shutil.copytree(inputs, uploads / "team/originals")
    shutil.copytree(pair.truth, uploads / "team/reference")
    shutil.copytree(inputs, uploads / "lazy")
    board = rank_directory(pair, uploads, inputs=inputs)
    assert list_names(board) == ["copy", "lazy", "other", "team/ours"]
    assert sorted(board.skipped) == [
        "team/originals (a copy of the inputs)",
        "team/reference (a copy of the ground truth)",
    ]


def test_stored_results_in_directories_named_like_data_are_ranked(pair, tmp_path):
    result = relightbench.evaluate(pair.preds, track=1, truth=pair.truth, metrics="psnr")
    for name in ("depth", "plain"):
        replace(result, name=name).write(tmp_path / "runs" / name)
    assert list_names(relightbench.leaderboard(tmp_path / "runs")) == ["depth", "plain"]


def test_scene_directories_with_unique_file_names_are_one_entry(pair, uploads):
    for index, path in enumerate(sorted(pair.preds.iterdir())):
        save_image(uploads / f"team/room{index // 2}" / path.name, load_image(path))
    assert list_names(rank_directory(pair, uploads)) == ["other", "team"]


def test_a_second_symlink_to_a_team_is_ranked_and_a_loop_is_skipped(pair, uploads):
    for name in ("first", "second"):
        (uploads / name).symlink_to(pair.preds)
    (uploads / "loop").symlink_to(uploads)
    (uploads / "dangling.zip").symlink_to(uploads / "nothing")
    board = rank_directory(pair, uploads)
    assert list_names(board) == ["first", "other", "second"]
    assert list_rejected_names(board) == ["dangling"]
    assert board.skipped == ["loop (a symlink loop)"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipes_are_rejected_without_being_opened(pair, uploads):
    team = shutil.copytree(pair.preds, uploads / "team")
    (uploads / "run").mkdir()
    for name in ("pipe", "piped.zip", "result.json", "run/settings.json"):
        os.mkfifo(uploads / name)
    for name in ("log", "readme.txt"):
        os.mkfifo(team / name)
    # A subprocess has a timeout, so a regression fails instead of blocking the suite.
    arguments = ["--track", 1, "--truth", pair.truth, "--metrics", "psnr"]
    process = run_cli_in_subprocess("leaderboard", uploads, *arguments)
    assert process.returncode == 0, process.stderr
    assert re.findall(r"^1 +(\w+)", process.stdout, re.MULTILINE) == ["other", "team"]
    rejected = re.findall(r"^(\w+) .*not a regular file", process.stdout, re.MULTILINE)
    assert rejected == ["pipe", "piped", "result"]
    assert "run/settings.json" in process.stdout


@pytest.mark.parametrize("content", ["images", "zip"])
def test_deep_nesting_is_listed_once(pair, uploads, monkeypatch, content):
    directories = [uploads / ("deep" + "/d" * depth) for depth in range(1200)]
    for directory in directories:
        directory.mkdir()
    if content == "zip":
        shutil.copy(uploads / "other.zip", directories[-1])
    else:
        shutil.copytree(pair.preds, directories[-1], dirs_exist_ok=True)
    listed = []
    list_files = discovery.list_files
    monkeypatch.setattr(
        discovery,
        "list_files",
        lambda path, **options: listed.append(path) or list_files(path, **options),
    )
    try:
        board = rank_directory(pair, uploads)
    finally:
        shutil.rmtree(directories[0])
    assert listed == [uploads]
    assert list_names(board) == (["deep", "other"] if content == "images" else ["other"])
    assert len(board.failed) == (content == "zip")


def test_a_team_named_like_the_reference_keeps_its_name(pair, tmp_path, uploads):
    shutil.copytree(pair.preds, uploads / "copy")
    shutil.copytree(pair.preds, uploads / "other")
    inputs = write_noisy_submission(tmp_path / "inputs", pair.truth, 40)
    (table,) = rank_directory(pair, uploads, inputs=inputs).tables
    ranks = {entry.result.name: entry.rank for entry in table.entries}
    assert ranks == {"copy": 1, "other": 1, "other-2": 1, "built-in copy": None}
    assert "Several entries are named other; a later one is listed as other-2." in table.findings


def write_pairs(root, split, first_seed):
    for index in range(3):
        truth = create_image(first_seed + index)
        save_image(root / f"{split}/input/{index}.png", truth // 2)
        save_image(root / f"{split}/target/{index}.png", truth)
    return root


@pytest.mark.parametrize("command", ["table", "leaderboard", "compare", "report"])
def test_a_stored_run_is_rejected_on_other_or_corrected_data(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    data = write_pairs(tmp_path / "data", "test", 0)
    options = {"benchmark": "pairs", "data": data, "metrics": "psnr"}
    result = relightbench.evaluate(data / "test/input", **options)
    for name in ("first", "second"):
        result.write(tmp_path / name)
    arguments = [command, "first", "second", "--data"]
    run_cli(*arguments, data)
    run_cli(*arguments, shutil.copytree(data, tmp_path / "moved"))
    other = write_pairs(tmp_path / "other", "test", 10)
    assert "another truth" in run_cli(*arguments, other, exit_code=1).stderr
    (tmp_path / "empty").mkdir()
    assert "cannot be checked" in run_cli(*arguments, "empty", exit_code=1).stderr
    save_image(data / "test/target/1.png", add_noise(create_image(1)))
    assert "has changed since" in run_cli(*arguments, data, exit_code=1).stderr


def test_data_without_split_checks_a_stored_result_on_its_own_split(tmp_path):
    data = write_pairs(write_pairs(tmp_path / "data", "test", 0), "train", 10)
    for split in ("test", "train"):
        options = {"benchmark": "pairs", "data": data, "split": split, "metrics": "psnr"}
        relightbench.evaluate(data / split / "input", **options).write(tmp_path / "runs" / split)
    board = relightbench.leaderboard(tmp_path / "runs", data=data)
    assert [table.split.name for table in board.tables] == ["data/test", "data/train"]
    assert not board.failed


def test_a_stored_run_is_scored_again_with_masks_and_on_its_own_subset(tmp_path):
    data = write_pairs(tmp_path / "data", "test", 0)
    options = {"benchmark": "pairs", "data": data, "metrics": "psnr"}
    stored = relightbench.run("copy", limit=2, out=tmp_path / "run", **options)
    (table,) = relightbench.leaderboard(tmp_path / "run", **options).tables
    assert table.entries[0].stored
    assert table.signature == stored.signature

    mask = np.zeros((48, 48), np.uint8)
    mask[:24] = 255
    for index in range(3):
        save_image(tmp_path / f"masks/{index}.png", mask)
    options["masks"] = tmp_path / "masks"
    (table,) = relightbench.leaderboard(tmp_path / "run", **options).tables
    truth = load_image(data / f"test/target/{stored.items[0]['name']}.png")[:24].astype(float)
    expected = 10 * np.log10(255**2 / np.mean((truth - truth // 2) ** 2))
    assert len(table.entries[0].result.items) == 2
    assert table.entries[0].result.items[0]["psnr"] == pytest.approx(expected)
