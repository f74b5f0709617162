"""Brings official VIDIT archives into a data root, from the network or from disk."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from relightbench.benchmarks.vidit.estimation import read_light_truth
from relightbench.benchmarks.vidit.layout import (
    DEPTH_ROLES,
    MIRROR,
    README,
    URL,
    Archive,
    Edition,
    Index,
    Part,
    index_files,
)
from relightbench.data.benchmark import RELIGHT
from relightbench.data.maintenance import install_files, sanitize_file_name
from relightbench.data.truth import select_image_files
from relightbench.errors import RelightbenchError
from relightbench.io import archives, images
from relightbench.io.files import list_files, open_files
from relightbench.io.locks import lock_directory


def download_archive(
    archive: Archive, directory: Path, edition: Edition, progress: bool = False
) -> None:
    """Download `archive`, and unpack it into the data root `directory`."""
    base_url = os.environ.get("RELIGHTBENCH_VIDIT_URL") or URL
    mirror = f" ({MIRROR})" if archive.name == "VIDIT_train.zip" else ""
    option = f" {edition.get_cli_option(RELIGHT)}" if edition.has_depth else ""
    archives.download_and_unpack(
        f"{base_url.rstrip('/')}/{archive.path}",
        directory,
        lambda path: _unpack_source(path, directory, edition, archive.parts, progress)[1],
        f"If the host keeps failing, get the file from any mirror{mirror} that {README} "
        f"lists, and run `relightbench data import {archive.name}{option}`. "
        "RELIGHTBENCH_VIDIT_URL names a mirror of your own.",
        progress,
    )


def import_path(
    source: Path, directory: Path, edition: Edition, progress: bool = False
) -> list[Part]:
    """Copy a zip, or a directory of zips and unzipped files, into `directory`. Return its parts."""
    files = list_files(source) if source.is_dir() else []
    pattern = rf"({edition.prefix.partition('/')[2]}track|vidit_train).*\.zip"
    paths = [file.disk_path for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]
    if not paths or index_files(files, source.resolve().name, edition):
        paths.append(source)
    with lock_directory(directory, wait=True):
        return [
            part
            for path in paths
            for part in _unpack_source(path, directory, edition, (), progress)[0]
        ]


def _unpack_source(
    source: Path, directory: Path, edition: Edition, expected: Sequence[Part], progress: bool
) -> tuple[list[Part], bool]:
    """Install the files of `source`. Return its parts, and whether they are exactly VIDIT's."""
    with open_files(source, archives.MAX_UNPACKED_BYTES) as files:
        index = {
            part: part_files
            for part, part_files in index_files(files, source.resolve().name, edition).items()
            if edition.has_depth or part.role not in DEPTH_ROLES
        }
        has_official_counts = _check_counts(source.name, index, expected)
        members = {
            f"{edition.get_directory(part)}/{sanitize_file_name(file.name)}": (part, file)
            for part, part_files in index.items()
            for file in part_files
        }

        def is_usable(path: str, content: bytes) -> bool:
            part, file = members[path]
            if file.suffix != ".png" or images.is_complete_png(content):
                return True
            if part.split == "train":  # Training continues without that scene.
                return False
            raise RelightbenchError(f"in {source.name}, {file.path} is not a whole PNG file")

        destinations = {path: file for path, (_, file) in members.items()}
        is_intact = install_files(destinations, source, directory, progress, is_usable)
    if source.is_file():
        archives.record_archive_hash(source, directory)
    return list(index), has_official_counts and is_intact


def _check_counts(source_name: str, index: Index, expected: Sequence[Part]) -> bool:
    """Return whether all parts have their official counts. Only a training set may differ."""
    if not index and not expected:
        raise RelightbenchError(
            f"{source_name} holds no VIDIT files that can be placed; give it its official name, "
            "such as AIM2020_track1_validation_gt.zip"
        )
    has_official_counts = True
    for part in dict.fromkeys([*expected, *index]):
        if part.role in DEPTH_ROLES:  # The methods that use depth report its absence.
            continue
        files = index.get(part, [])
        image_files = select_image_files(files)
        if part.is_light_truth and files:
            count = len(read_light_truth(files, source_name).cases)
        else:
            count = len({file.name.lower() for file in image_files})
        if count == part.official_count and len(image_files) <= count:
            continue
        if part.split != "train" or not files:
            raise RelightbenchError(
                f"{source_name} holds {max(count, len(files))} items for {part.directory}, where "
                f"VIDIT has {part.official_count}"
            )
        has_official_counts = False
    return has_official_counts
