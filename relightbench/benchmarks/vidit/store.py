"""A directory of VIDIT's files, or of rendered ones: its index, and how to complete it."""

import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from relightbench.benchmarks.vidit import archives
from relightbench.benchmarks.vidit.estimation import read_light_truth
from relightbench.benchmarks.vidit.layout import (
    AIM,
    Archive,
    Edition,
    Index,
    Part,
    index_files,
    list_official_names,
)
from relightbench.data.benchmark import RELIGHT, Task
from relightbench.data.maintenance import format_download_command
from relightbench.data.truth import is_labels_file, select_image_files
from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.io.files import File, list_files

RENDER_FILE = "render.json"
RENDER_FORMAT_VERSION = 1


def read_render_record(directory: Path) -> dict[str, int] | None:
    """Return the settings with which `data render` wrote `directory`, or None if it did not."""
    path = directory / RENDER_FILE
    return storage.read_record(path, "render", RENDER_FORMAT_VERSION) if path.exists() else None


class ViditStore:
    """The files of one edition below `path`, for all its tasks.

    Args:
        path: The directory that holds them.
        edition: `AIM` or `NTIRE`.
        user_directory: The data root that the user named, if any.
    """

    def __init__(self, path: Path, edition: Edition, user_directory: Path | None) -> None:
        self.path = path
        self.edition = edition
        self.user_directory = user_directory

    @cached_property
    def render(self) -> dict[str, int] | None:
        """The settings of `data render`, or None for real data."""
        return read_render_record(self.path)

    @cached_property
    def index(self) -> Index:
        """The files of each part that is present."""
        edition = AIM if self.render else self.edition  # One render serves both editions.
        return index_files(list_files(self.path), self.path.resolve().name, edition)

    def get_repair_command(self, task: Task, split: str) -> str:
        """Return the command that downloads, renders or repairs a split."""
        if not self.render:
            option = self.edition.get_cli_option(task)
            return format_download_command(option, split, self.user_directory)
        words = ["relightbench data render", shlex.quote(str(self.user_directory or self.path))]
        words += [f"--{key} {self.render[key]}" for key in ("scenes", "size", "seed")]
        validation_count = self.render["scenes"] - self.render["training_scenes"]
        if validation_count != self.render["scenes"] // 5:
            words.append(f"--validation {validation_count}")
        if split == "test":
            words.append("--private")
        return " ".join(words)

    def has_parts(self, parts: Sequence[Part]) -> bool:
        """Return whether each of `parts` has its official number of files, or a table."""
        return all(
            len(files) >= part.official_count or len(select_image_files(files)) < len(files)
            for part in parts
            for files in [self.index.get(part, [])]
        )

    def download_archive(self, archive: Archive, progress: bool) -> None:
        """Download and unpack `archive`."""
        self._prepare_to_write()
        archives.download_archive(archive, self.path, self.edition, progress)

    def import_source(self, source: Path, progress: bool) -> list[Part]:
        """Copy the files of a zip or directory, and return the parts that it held."""
        self._prepare_to_write()
        return archives.import_path(source, self.path, self.edition, progress)

    def list_expected_names(self, task: Task, split: str) -> list[str]:
        """Return the case names that a stored split's labels list, or else the official ones."""
        files = self.index.get(Part(task.number, split, "truth"), [])
        if label_files := list(filter(is_labels_file, files)):
            return [case.name for case in read_light_truth(label_files[:1], split).cases]
        return list_official_names(task, split)

    def get_files(self, part: Part) -> list[File]:
        """Return the files of `part` without identical copies.

        Raises:
            RelightbenchError: If the part is absent.
        """
        if part not in self.index:
            raise RelightbenchError(
                f"{self.path} lacks the track {self.edition.tracks[part.task]} {part.split} "
                f"{part.role}; run\n  {self.get_repair_command(part.task, part.split)}"
            )
        files_by_name: dict[str, list[File]] = {}
        for file in self.index[part]:  # An archive that was unzipped twice is no conflict.
            distinct = files_by_name.setdefault(file.name, [])
            if not any(file.read() == other.read() for other in distinct):
                distinct.append(file)
        return [file for distinct in files_by_name.values() for file in distinct]

    def require_usable(self) -> None:
        """Raise `RelightbenchError` if a named root does not exist, or its render is unfinished."""
        if self.user_directory and not self.path.is_dir():
            raise RelightbenchError(
                f"the data root {self.path} is not a directory; fill it with `relightbench data "
                "download` or `relightbench data render`"
            )
        if self.render and not self.render["finished"]:
            raise RelightbenchError(
                f"the render in {self.path} is unfinished; run\n"
                f"  {self.get_repair_command(RELIGHT, 'train')}"
            )

    def _prepare_to_write(self) -> None:
        if self.render:
            raise RelightbenchError(f"{self.path} holds synthetic scenes; keep VIDIT elsewhere")
        vars(self).pop("index", None)
