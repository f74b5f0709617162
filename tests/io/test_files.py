"""Listing of directories and archives."""

import os
import zipfile

import pytest

from relightbench.errors import RelightbenchError
from relightbench.io import files
from relightbench.io.files import FileError, list_files, open_files
from tests.support import write_zip


def list_paths(path):
    with open_files(path) as opened:
        return sorted(file.path for file in opened)


def create_files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"x")
    return root


@pytest.mark.parametrize(
    ("expected", "ignored"),
    [
        (["home/me/.cache/out/a.png"], []),
        (["readme.txt", "train.log", ".cache/a.png"], [".cache/.old/a.png", ".git/a.png"]),
        (["./.a/.b/results.csv"], ["__MACOSX/.a/.b/results.csv"]),
        (["out/a.png"], [".old/a.png", "out/.thumbnails/a.png", "out/.a.png", "@eaDir/a.png"]),
        (["results.txt"], [".venv/logo.png"]),
        ([], [".ipynb_checkpoints/a.png", "._a.png"]),
    ],
)
def test_hidden_directories_count_only_if_no_data_is_visible(tmp_path, expected, ignored):
    archive = write_zip(tmp_path / "upload.zip", dict.fromkeys(expected + ignored, b"x"))
    assert list_paths(archive) == sorted(expected)
    directory = create_files(tmp_path / "upload", expected + ignored)
    assert list_paths(directory) == sorted(path.removeprefix("./") for path in expected)


def test_every_symlink_to_a_directory_is_listed_and_loops_are_cut(tmp_path):
    root = create_files(tmp_path / "root", ["real/a.png"])
    create_files(tmp_path, ["outside/b.png", "sibling/c.png"])
    links = {"copy": "real", "x": "../outside", "y": "../outside", "real/loop": "..", "up": ".."}
    for name, target in (links | {"self": "self"}).items():
        (root / name).symlink_to(target)
    assert list_paths(root) == ["copy/a.png", "real/a.png", "self", "x/b.png", "y/b.png"]


def test_exponential_symlink_tree_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_REPEATED_ENTRY_COUNT", 100)
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    with pytest.raises(RelightbenchError, match="links repeat over 100"):
        list_files(tmp_path / "0")
    assert len(list_files(tmp_path / "0", include_hidden=True)) < 200


def test_nesting_beyond_the_recursion_limit_is_listed(tmp_path):
    directories = [f"{tmp_path}{'/d' * depth}" for depth in range(1, 1201)]
    if len(directories[-1]) > os.pathconf(tmp_path, "PC_PATH_MAX"):
        pytest.skip("needs paths of 2,500 characters")
    for directory in directories:
        os.mkdir(directory)  # noqa: PTH102
    path = "d/" * 1200 + "a.png"
    (tmp_path / path).touch()
    try:
        assert list_paths(tmp_path) == [path]
    finally:
        (tmp_path / path).unlink()
        for directory in reversed(directories):
            os.rmdir(directory)  # noqa: PTH106


def test_unreadable_directory_is_an_error(tmp_path, monkeypatch):
    create_files(tmp_path, ["a.png", "locked/b.png"])
    scandir = os.scandir

    def deny_locked(path):
        if str(path).endswith("locked/"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_locked)
    with pytest.raises(RelightbenchError, match=r"locked cannot be listed \(Permission denied"):
        list_files(tmp_path)
    assert [file.path for file in list_files(tmp_path, include_hidden=True)] == ["a.png", "locked"]


def test_named_pipe_is_listed_and_never_opened(tmp_path):
    os.mkfifo(tmp_path / "a.zip")
    (pipe,) = list_files(tmp_path)
    with pytest.raises(FileError, match="not a regular file"):
        pipe.read()
    with pytest.raises(RelightbenchError, match=r"a\.zip is a named pipe"):
        list_paths(tmp_path / "a.zip")


@pytest.mark.parametrize("method", ["ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"])
def test_compression_methods_are_read_and_checked(tmp_path, method):
    if method == "ZIP_ZSTANDARD":
        pytest.importorskip("compression.zstd", reason="needs Python 3.14 with Zstandard")
    path = tmp_path / "upload.zip"
    content = bytes(range(256)) * 9
    with zipfile.ZipFile(path, "w", getattr(zipfile, method)) as archive:
        archive.writestr("a.png", content)
    with open_files(path) as (file,):
        assert file.read() == content
    data = path.read_bytes()
    path.write_bytes(data[:39] + bytes(30) + data[69:])
    with open_files(path) as (file,), pytest.raises(FileError, match="cannot be"):
        file.read()
