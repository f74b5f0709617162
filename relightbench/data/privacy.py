"""Decides whether the ground truth of a split is private, by one rule for every benchmark."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from relightbench.data.cases import PRIVATE, Split, merge_marks
from relightbench.data.naming import parse_image_path
from relightbench.io.files import File


def is_private_name(name: str, private_splits: Collection[str] = ()) -> bool:
    """Return whether a directory or file name ends in `test_gt` or `<private split>_gt`."""
    splits = "|".join(map(re.escape, ("test", *private_splits)))
    pattern = rf"(?<![a-z])({splits})[_ -]?gt( ?\(\d+\))?(\.\w+)?$"
    return bool(re.search(pattern, name, re.IGNORECASE))


def apply_privacy_mark(split: Split, private_splits: Collection[str]) -> Split:
    """Return `split`, marked private if its name or the path of its ground truth says so.

    Marks in `labels.csv` and in PNG files are read with those files, and add to this one.

    Args:
        split: The cases, with their ground truth.
        private_splits: The names of the splits that the benchmark declares private.
    """
    paths = list(_iter_directory_paths(split))
    names = {split.name, *(name for path in paths for name in path)}
    is_private = (
        split.name.lower().removesuffix(".zip") in private_splits
        or any(is_private_name(name, private_splits) for name in names)
        or any(_get_stated_split(path) in private_splits for path in paths)
    )
    return replace(split, mark=merge_marks(split.mark, PRIVATE)) if is_private else split


def _get_stated_split(path: tuple[str, ...]) -> str:
    """Return the split whose truth the two directories or zips above a file state: `test/gt`."""
    names = [name.lower().removesuffix(".zip") for name in path[-3:]]
    stated = parse_image_path(File(Path(), "/".join(names)))
    return stated.split if stated.role == "truth" else ""


def _iter_directory_paths(split: Split) -> Iterator[tuple[str, ...]]:
    """Yield the path of one truth in each directory, before and after resolving symlinks."""
    files = [*split.label_files, *(case.truth.file for case in split.cases if case.truth)]
    by_directory = {(file.root, file.path.rpartition("/")[0]): file for file in files}
    for file in (*split.label_files, *by_directory.values()):
        member_parts = file.path.split("/") if file.member else []
        yield *file.disk_path.absolute().parts, *member_parts
        yield *file.disk_path.resolve().parts, *member_parts
