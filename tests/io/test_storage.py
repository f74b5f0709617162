"""Atomic writes."""

import errno
from pathlib import Path

import pytest

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from tests.support import read_directory


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def raise_not_permitted(*arguments):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("member", ["", "a.png"])
def test_only_the_first_of_two_outputs_is_published(tmp_path, monkeypatch, member, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", raise_not_permitted)
    destination = tmp_path / "out"
    with (
        pytest.raises(RelightbenchError, match="out already exists"),
        storage.stage_output(destination, overwrite=False) as second,
        storage.stage_output(destination, overwrite=False) as first,
    ):
        storage.write_file(second / member, "second")
        storage.write_file(first / member, "first")
    assert read_directory(tmp_path) == {Path("out", member).as_posix(): b"first"}


def test_full_disk_error_names_the_destination_and_keeps_the_old_file(tmp_path, monkeypatch):
    storage.write_file(tmp_path / "result.json", "old")
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(OSError, match="No space left") as raised:
        storage.write_file(tmp_path / "result.json", "new")
    assert raised.value.filename == str(tmp_path / "result.json")
    with (
        pytest.raises(OSError, match="No space left") as raised,
        storage.stage_output(tmp_path / "predictions") as temporary_path,
    ):
        storage.write_file(temporary_path / "a.png", "new")
    assert raised.value.filename == str(tmp_path / "predictions")
    assert read_directory(tmp_path) == {"result.json": b"old"}
