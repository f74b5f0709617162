"""Finds damaged files in a data root, and installs files into it without losing any."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from relightbench.data.cases import DepthMap, Picture
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import archives, images, storage
from relightbench.io.files import File
from relightbench.utils.parallel import map_in_threads


@dataclass(frozen=True)
class DataStatus:
    """What `data status` prints: a row for each part of the data, and the commands to repair it."""

    title: str
    headings: Sequence[str]
    rows: list[list[str]]
    repair_commands: list[str]


def is_damaged(file: File, decode: bool) -> bool:
    """Return whether an image or depth file on disk is missing or unreadable.

    Args:
        file: The file to check.
        decode: Whether to decode it. Otherwise only its header, and a PNG's end, are read.
    """
    try:
        if file.suffix == ".npy":
            return not (DepthMap(file).read().size if decode else file.size)
        if decode:
            return not Picture(file).read().size
        if not Picture(file).read_pixel_count():
            return True
        with file.open() as stream:
            header = stream.read(8)
            stream.seek(max(8, file.size - 64))
            return header.startswith(b"\x89PNG") and not images.is_complete_png(
                header + stream.read()
            )
    except (RelightbenchError, OSError):
        return True


def find_damaged_paths(files: Sequence[File], decode: bool) -> list[str]:
    """Return the relative paths of those `files` for which `is_damaged` is true."""
    verdicts = map_in_threads(lambda file: is_damaged(file, decode), files, None if decode else 1)
    return [file.path for file, verdict in zip(files, verdicts, strict=True) if verdict]


def format_damage(paths: Sequence[str]) -> str:
    """Return the state of a `DataStatus` row whose files at `paths` are damaged."""
    return f"damaged: {format_truncated_list(paths, 3)}"


def format_download_command(cli_option: str, split: str, user_directory: Path | None) -> str:
    """Return the command that downloads `split`, into `user_directory` if the user named one."""
    command = f"relightbench data download {cli_option} --split {split}"
    return f"{command} --data {shlex.quote(str(user_directory))}" if user_directory else command


def sanitize_file_name(name: str) -> str:
    """Return the last component of a member's path in a form that is safe on every system."""
    return re.sub(r"[^A-Za-z0-9_. -]", "_", name)


def install_files(
    files: Mapping[str, File],
    source: Path,
    directory: Path,
    progress: bool,
    accept: Callable[[str, bytes], bool] = lambda path, content: True,
) -> bool:
    """Copy `files` into `directory`, but only after all of them have been read and checked.

    An existing file is replaced only if it is a damaged image.

    Args:
        files: The file to copy to each relative path.
        source: The zip or directory that holds them, for messages.
        directory: The destination, which the caller has locked.
        progress: Whether to show a progress bar.
        accept: Given a relative path and its content, returns False to skip that file.

    Returns:
        Whether every file was accepted.

    Raises:
        RelightbenchError: If space is lacking, a file cannot be read, or its destination holds
            other, undamaged content.
    """
    storage.remove_stale_temporary_files(directory)
    byte_count = sum(file.size for path, file in files.items() if not (directory / path).exists())
    storage.require_free_space(directory, byte_count, f"unpacking {source.name}")
    with storage.reserve_temporary_path(directory) as temporary_directory:

        def stage_file(path: str) -> bool:
            content = archives.read_member(files[path], source)
            if not accept(path, content):
                return False
            if _needs_writing(File(directory, path), content, source):
                storage.write_file(temporary_directory / path, content)
            return True

        label = f"Unpacking {source.name}" if progress else None
        accepted = map_in_threads(stage_file, list(files), progress_label=label)
        for path in files:
            if (temporary_directory / path).exists():
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (temporary_directory / path).replace(directory / path)
    return all(accepted)


def _needs_writing(destination: File, content: bytes, source: Path) -> bool:
    if not destination.disk_path.exists():
        return True
    if destination.disk_path.read_bytes() == content:
        return False
    if destination.suffix in images.SUFFIXES and is_damaged(destination, decode=True):
        return True
    raise RelightbenchError(
        f"the copy in {source.name} differs from {destination.disk_path}; move that away"
    )
