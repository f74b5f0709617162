"""Classifies the contents of a directory as results, runs, uploads, and paths to skip."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from relightbench.data.matching import Matches, match_names
from relightbench.data.truth import is_table_file, select_image_files
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images
from relightbench.io.files import (
    ARCHIVE_SUFFIXES,
    UNREADABLE_ARCHIVE_SUFFIXES,
    File,
    is_system_file,
    list_files,
    open_files,
)
from relightbench.scoring.results import RESULT_FILE

# "unknown" is scored like an upload, so that it is rejected with a reason. Unlike an upload, it
# does not make the stored results beside it untrusted.
PathKind = Literal["result", "run", "upload", "unknown", "skipped"]

MAX_SEARCH_DEPTH = 12  # A directory this deep is taken as one upload, whatever it holds.
_SETTINGS_FILE = "settings.json"
_OUTPUT_TABLES = ("leaderboard.csv", "breakdown.csv", "confusion.csv", "items.csv")
_DOCUMENT_SUFFIXES = frozenset(
    {".md", ".txt", ".csv", ".tex", ".pdf", ".html", ".json", ".log", ".out", ".err", ".py", ".sh"}
)
# Words such as "low" and "source" are left out, because they also name teams and model variants.
_DATA_DIRECTORY_PATTERN = re.compile(
    r"((train|val|validation|test)[_ -])?"
    r"(input|guide|target|gt|(ground[_ -]?)?truth|lq|hq|depth|mask)s?([_ -]images)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ClassifiedPath:
    """A file or directory, and how a leaderboard treats it."""

    path: Path
    kind: PathKind
    reason: str = ""  # why it is skipped, or why an upload is rejected without being scored
    named_after: Path | None = None  # the ancestor whose only entry it is


@dataclass(frozen=True)
class PathClassifier:
    """Finds the entries below a path."""

    accepts_tables: bool  # whether predictions are tables of lights and not images
    # Opens the split, so it is called only where the file names alone are ambiguous.
    get_case_names: Callable[[], Sequence[str]]

    def classify_path(self, path: Path) -> Iterator[ClassifiedPath]:
        """Yield `path` itself if it is one entry, and otherwise everything in it."""
        files = [] if _is_run(path) else list_files(path, include_hidden=True)
        files = [file for file in files if not any(map(is_system_file, file.path.split("/")))]
        return self._classify_listed_path(path, files, depth=0)

    def _classify_listed_path(
        self, path: Path, files: list[File], depth: int
    ) -> Iterator[ClassifiedPath]:
        """Classify `path`, below which there are `files`."""
        if not path.is_dir():
            yield ClassifiedPath(path, "result" if path.suffix == ".json" else "upload")
        elif _is_run(path):
            yield ClassifiedPath(path, "run")
        elif depth >= MAX_SEARCH_DEPTH:
            yield ClassifiedPath(path, "upload")
        else:
            yield from self._classify_directory(path, files, depth)

    def _classify_directory(
        self, directory: Path, files: list[File], depth: int
    ) -> Iterator[ClassifiedPath]:
        archives = list(filter(_is_archive, files))
        records = [
            file
            for file in files
            if file.name in (RESULT_FILE, _SETTINGS_FILE) and file.directory_names
        ]
        predictions = self._select_predictions(files)
        direct_images = [
            file for file in select_image_files(predictions) if not file.directory_names
        ]
        # The children that hold archives or stored results, and those that hold predictions.
        containers = set(map(_get_child_name, [*archives, *records]))
        candidates = set(map(_get_child_name, set(predictions) - set(direct_images)))
        if direct_images and (
            not (containers or candidates) or self._match_most_cases(direct_images)
        ):
            yield from self._classify_direct_images(directory, direct_images, archives, depth)
            return
        if not containers and len(candidates) > 1 and self._match_scene_directories(predictions):
            yield ClassifiedPath(directory, "upload")
            yield from _skip_other_children(directory, files, candidates)
            return

        data_names = set(filter(_DATA_DIRECTORY_PATTERN.fullmatch, candidates - containers))
        if data_names == candidates | containers:  # Nothing else could be the predictions.
            data_names = set()
        for name in sorted(data_names):
            yield ClassifiedPath(directory / name, "skipped", "named like benchmark data")
        candidates -= data_names
        files_by_child = _group_by_child(files)
        if (
            not containers
            and len(candidates) == 1
            and not any(map(_is_generated_directory, directory.iterdir()))
        ):
            child = directory / min(candidates)
            contents = self._classify_listed_path(child, files_by_child[child.name], depth + 1)
            yield from _unwrap_only_child(child, list(contents), bool(data_names), depth)
            yield from _skip_other_children(directory, files, candidates | data_names)
        elif not (containers or candidates) and (directory / RESULT_FILE).is_file():
            yield ClassifiedPath(directory, "result")
        elif not files:
            yield ClassifiedPath(directory, "unknown")
        else:
            for child in sorted(directory.iterdir()):
                if child.name not in data_names:
                    yield from self._classify_child(child, files_by_child[child.name], depth + 1)

    def _classify_direct_images(
        self, directory: Path, direct_images: list[File], archives: list[File], depth: int
    ) -> Iterator[ClassifiedPath]:
        """Classify a directory of predictions, which an archive in it can make ambiguous."""
        rivals = [file for file in archives if self._has_other_predictions(file, direct_images)]
        reason = ""
        if rivals:
            names = format_truncated_list([file.path for file in rivals])
            reason = f"it holds images and also {names}, which may be another version; keep one"
        yield ClassifiedPath(directory, "upload", reason)
        for file in archives:
            if file not in rivals:
                yield ClassifiedPath(file.disk_path, "skipped")
            elif depth == 0:  # Here they may be other teams' uploads.
                yield ClassifiedPath(file.disk_path, "upload")

    def _classify_child(
        self, child: Path, files: list[File], depth: int
    ) -> Iterator[ClassifiedPath]:
        file = File(child.parent, child.name)
        if is_system_file(child.name) or _is_generated_directory(child):
            yield ClassifiedPath(child, "skipped")
        elif child.is_dir():
            if child.parent.resolve().is_relative_to(child.resolve()):
                yield ClassifiedPath(child, "skipped", "a symlink loop")
            else:
                yield from self._classify_listed_path(child, files, depth)
        elif child.name == RESULT_FILE or (
            file.suffix == ".json" and _has_format_marker(child, b"relightbench-result")
        ):
            yield ClassifiedPath(child, "result")
        elif _is_archive(file) or (self.accepts_tables and self._select_predictions([file])):
            yield ClassifiedPath(child, "upload")
        elif file.suffix in _DOCUMENT_SUFFIXES | images.SUFFIXES:
            yield ClassifiedPath(child, "skipped")
        else:
            yield ClassifiedPath(child, "unknown")

    def _select_predictions(self, files: list[File]) -> list[File]:
        """Return the files whose type fits the task, without the tables that commands write."""
        if not self.accepts_tables:
            return select_image_files(files)
        return [file for file in files if is_table_file(file) and file.name not in _OUTPUT_TABLES]

    def _match_cases(self, files: Sequence[File]) -> Matches:
        candidates = [(file.path_without_suffix, file.path) for file in files]
        return match_names(self.get_case_names(), candidates)

    def _match_scene_directories(self, predictions: list[File]) -> bool:
        """Return whether the subdirectories are the scenes of one entry, not several entries."""
        if self.accepts_tables:
            return False
        matches = self._match_cases(predictions)
        children = {_get_child_name(predictions[index]) for index in matches.indices.values()}
        scenes = {name.partition("/")[0] for name in matches.indices if "/" in name}
        return not matches.has_duplicates and (len(children) > 1 or bool(children & scenes))

    def _match_most_cases(self, files: list[File]) -> bool:
        """Return whether `files` are named after over half of the cases, unlike screenshots."""
        matched_count = len(files) - len(self._match_cases(files).extra)
        return 2 * matched_count > len(self.get_case_names())

    def _has_other_predictions(self, archive: File, direct_images: list[File]) -> bool:
        """Return whether `archive` is unreadable, or has predictions unlike `direct_images`."""
        if archive.suffix in UNREADABLE_ARCHIVE_SUFFIXES:
            return True
        unpacked = {file.name: file for file in direct_images}
        try:
            with open_files(archive.disk_path) as members:
                predictions = select_image_files(members)
                unmatched = set(self._match_cases(predictions).extra)
                return any(
                    file.name not in unpacked or file.read() != unpacked[file.name].read()
                    for file in predictions
                    if file.path not in unmatched
                )
        except RelightbenchError:
            return True


def _unwrap_only_child(
    child: Path, contents: list[ClassifiedPath], has_data_sibling: bool, depth: int
) -> Iterator[ClassifiedPath]:
    """Yield the `contents` of a directory's only `child` with predictions.

    If they are a single entry, it is named after that directory.
    """
    entries = [classified for classified in contents if classified.kind != "skipped"]
    for classified in contents:
        if entries != [classified]:
            yield classified
        elif classified.path == child and not has_data_sibling:
            # The parent is the upload, so that a readme beside `child` is read.
            yield replace(classified, path=child.parent)
        else:
            yield replace(classified, named_after=child.parent) if depth else classified


def _group_by_child(files: list[File]) -> defaultdict[str, list[File]]:
    """Return the files of each subdirectory, with paths relative to it."""
    groups = defaultdict(list)
    for file in files:
        name, separator, path = file.path.partition("/")
        if separator:
            groups[name].append(File(file.root / name, path))
    return groups


def _is_run(path: Path) -> bool:
    return _has_format_marker(path / _SETTINGS_FILE, b"relightbench-run")


def _skip_other_children(
    directory: Path, files: list[File], used_names: set[str]
) -> Iterator[ClassifiedPath]:
    for name in sorted(set(map(_get_child_name, files)) - used_names):
        yield ClassifiedPath(directory / name, "skipped")


def _get_child_name(file: File) -> str:
    return file.path.partition("/")[0]


def _has_format_marker(path: Path, marker: bytes) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return marker in stream.read(200)
    except PermissionError:
        return False


def _is_archive(file: File) -> bool:
    if file.suffix:
        return file.suffix in ARCHIVE_SUFFIXES
    # Opening a named pipe would block.
    return file.disk_path.is_file() and zipfile.is_zipfile(file.disk_path)


def _is_generated_directory(path: Path) -> bool:
    """Return whether `path` holds rendered scenes, or the figures of a report."""
    return _has_format_marker(path / "render.json", b"relightbench-render") or (
        path.name.endswith("-figures") and (path / "table1-methods.txt").is_file()
    )
