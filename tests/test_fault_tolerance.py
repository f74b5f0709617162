"""Corrupt caches, SIGKILL, read-only installations, and exhausted disks and memory."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest
import torch

import relightbench
from relightbench.io import files, storage
from relightbench.metrics.lpips.weights import _load_verified_weights
from relightbench.runner.training.trainer import Trainer
from tests.runner.training.support import read_weights
from tests.support import (
    ALEXNET,
    FAST_METRICS,
    build_training_command,
    create_image,
    needs_shared,
    read_directory,
    run_cli,
    run_cli_in_subprocess,
    save_image,
    train_tiny_model,
)

pytestmark = pytest.mark.empty_cache

CORRUPTIONS = {
    "zeroed": lambda data: (
        data[: len(data) // 4].ljust(len(data) // 2, b"\0") + data[len(data) // 2 :]
    ),
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
}
KILL_AT_RENAME = """
import itertools, os, pathlib
replace = pathlib.Path.replace
counter = itertools.count(1)
def replace_or_kill(path, target):
    return os.kill(os.getpid(), 9) if next(counter) == {} else replace(path, target)
pathlib.Path.replace = replace_or_kill
"""


def corrupt_cache_files(pattern, corruption):
    paths = list(storage.get_cache_directory().rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))


@needs_shared
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_scoring_caches_change_no_score(pair, corruption):
    def compute_scores(cache):
        _load_verified_weights.cache_clear()
        options = {"truth": pair.truth, "lpips_weights": ALEXNET, "cache": cache}
        return relightbench.evaluate(pair.preds, track=1, **options).scores

    expected = compute_scores(cache=True)
    corrupt_cache_files("alex-*", corruption)
    corrupt_cache_files("scores.sqlite", corruption)
    for cache in (False, True, True):
        assert compute_scores(cache) == expected


def test_altered_score_in_the_cache_is_recomputed(pair):
    options = {"track": 1, "truth": pair.truth, "metrics": "psnr", "cache": True}
    expected = relightbench.evaluate(pair.preds, **options).items
    path = storage.get_cache_directory() / "scores.sqlite"
    digits = repr(expected[0]["psnr"]).encode()
    assert digits in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(digits, b"9" + digits[1:]))
    assert relightbench.evaluate(pair.preds, **options).items == expected


def test_corrupt_decoded_cache_trains_the_same_weights(rendered, tmp_path):
    train_tiny_model("unet", rendered, tmp_path / "clean")
    for corruption in CORRUPTIONS:
        corrupt_cache_files("*.layer", corruption)
        train_tiny_model("unet", rendered, tmp_path / corruption)
        assert read_weights(tmp_path / corruption) == read_weights(tmp_path / "clean")


def test_chmod_creates_no_second_cache_and_status_shows_the_first(rendered, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    root = relightbench.DataRoot(shutil.copytree(rendered.path, tmp_path / "data"))
    train_tiny_model("unet", root, tmp_path / "a")
    layer_paths = set(storage.get_cache_directory().rglob("*.layer"))
    for path in root.path.rglob("*.png"):
        path.chmod(0o444)
    train_tiny_model("unet", root, tmp_path / "b")
    assert set(storage.get_cache_directory().rglob("*.layer")) == layer_paths
    assert "decoded" in run_cli("data", "status", "--data", root.path).stdout


@pytest.mark.parametrize("rename_count", [1, 2])
def test_evaluate_removes_temporary_files_after_sigkill(pair, tmp_path, rename_count):
    command = ["evaluate", "--track", 1, pair.preds, "--truth", pair.truth, "--metrics", "psnr"]
    command += ["--out", tmp_path / "out"]
    killed = run_cli_in_subprocess(*command, setup_code=KILL_AT_RENAME.format(rename_count))
    assert killed.returncode == -9
    run_cli(*command)
    assert set(read_directory(tmp_path / "out")) == {"preds/result.json", "preds/items.csv"}


def test_predict_removes_temporary_files_after_sigkill(rendered, tmp_path):
    train_tiny_model("copy", rendered, tmp_path / "run")
    inputs = rendered.path / "track1/test"
    command = ["predict", tmp_path / "run", inputs, "--out", tmp_path / "out"]
    assert run_cli_in_subprocess(*command, setup_code=KILL_AT_RENAME.format(2)).returncode == -9
    run_cli(*command)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_scoring_needs_no_writable_cache(pair, tmp_path):
    (tmp_path / "file").touch()  # Nothing can be created below a file, even by root.
    deny_numba_cache = (
        "import numba.core.caching as caching\n"
        "def deny_access(self): raise PermissionError(13, 'read-only')\n"
        "caching._CacheLocator.ensure_cache_path = deny_access"
    )
    arguments = [pair.preds, "--track", 1, "--truth", pair.truth, *FAST_METRICS]
    for command in (["leaderboard"], ["evaluate", "--out", tmp_path / "out"]):
        process = run_cli_in_subprocess(
            *command,
            *arguments,
            setup_code=deny_numba_cache,
            RELIGHTBENCH_HOME=str(tmp_path / "file" / "home"),
        )
        assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_stale_lock_file_is_ignored_without_flock(rendered, tmp_path, monkeypatch, error_code):
    def fail_flock(*arguments):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    (tmp_path / ".lock").touch()
    assert train_tiny_model("unet", rendered, tmp_path).scores


def test_full_disk_is_a_clear_error(rendered, tmp_path):
    limit_file_size = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"
    )
    command = build_training_command(rendered, tmp_path)
    process = run_cli_in_subprocess(*command, setup_code=limit_file_size)
    assert "disk is full" in process.stderr
    assert "Traceback" not in process.stderr


def test_failed_allocation_is_a_clear_error(rendered, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "train", lambda _: torch.empty(2**60, dtype=torch.uint8))
    command = build_training_command(rendered, tmp_path)
    assert "Out of memory" in run_cli(*command, exit_code=1).stderr


def test_no_directory_is_renamed_over_another_as_windows_forbids(rendered, tmp_path, monkeypatch):
    replace = os.replace

    def replace_as_on_windows(source, target):
        assert not Path(target).is_dir()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    train_tiny_model("copy", rendered, tmp_path / "run")
    for name in ("relit", "export"):
        (tmp_path / name).mkdir()
    photo = save_image(tmp_path / "a.png", create_image(0))
    relightbench.predict(tmp_path / "run", [photo], tmp_path / "relit")
    run_cli("data", "export", tmp_path / "export", "--track", 1, "--data", rendered.path)
    assert "a.png" in read_directory(tmp_path / "relit")
