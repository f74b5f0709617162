"""Locates, downloads and loads the data of one benchmark."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import SYNTHETIC, Case, Picture, Split
from relightbench.data.maintenance import (
    DataStatus,
    find_damaged_paths,
    format_damage,
    format_download_command,
    install_files,
)
from relightbench.data.matching import sort_naturally
from relightbench.data.naming import get_label_key
from relightbench.data.overlap import exclude_overlap
from relightbench.data.privacy import apply_privacy_mark
from relightbench.data.scenes import Scenes
from relightbench.data.truth import read_truth
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import archives, storage
from relightbench.io.files import list_files, open_files
from relightbench.io.locks import lock_directory


class IncompleteTruthError(RelightbenchError):
    """A stored split has other cases than the benchmark defines."""


@dataclass(frozen=True)
class SceneGrid:
    """The images of one scene, arranged for `data show` as labelled rows under `headings`."""

    name: str
    headings: Sequence[str]
    rows: list[tuple[str, list[Picture]]]


class BenchmarkData:
    """The data of a benchmark on this machine. Subclasses support other layouts.

    Only the cache directory is written to implicitly, when it lacks a split to be scored.

    Args:
        benchmark: The benchmark.
        path: The data root. Defaults to `RELIGHTBENCH_DATA`, and then to the cache directory.
        progress: Whether to show progress bars.
    """

    def __init__(
        self, benchmark: Benchmark, path: storage.PathLike | None = None, progress: bool = False
    ) -> None:
        path = path or os.environ.get("RELIGHTBENCH_DATA")
        self.benchmark = benchmark
        self.progress = progress
        self.user_directory = Path(path).expanduser() if path else None
        self.root_directory = self.user_directory or storage.get_cache_directory()

    @property
    def is_default(self) -> bool:
        """Whether the user named no data root."""
        return self.user_directory is None

    @property
    def dataset_name(self) -> str:
        """Names the download directory and the mirror variable, which benchmarks may share."""
        return self.benchmark.name

    @property
    def download_directory(self) -> Path:
        """Where downloads go, so that several benchmarks can share a root."""
        return self.root_directory / self.dataset_name

    @property
    def path(self) -> Path:
        """The directory from which the data is read."""
        if self.is_default or self.download_directory.is_dir():
            return self.download_directory
        return self.root_directory

    @property
    def default_split(self) -> str:
        """The split that is scored when none is named."""
        return self.benchmark.splits[0]

    # Splits

    def load_split(self, name: storage.PathLike | None = None) -> Split:
        """Return the split `name`, or the default one, with its ground truth."""
        split = self._load_split(os.fspath(name or self.default_split))
        return apply_privacy_mark(split, self.benchmark.private_splits)

    def load_truth(self, truth: Path, stack: ExitStack) -> Split:
        """Return the split whose ground truth is at `truth`. A zip stays open on `stack`."""
        private_splits = self.benchmark.private_splits
        # The name of a symlink may be the only sign that its target is private.
        name = (truth if truth.name.lower() in private_splits else truth.resolve()).name
        return apply_privacy_mark(self._read_truth(truth, name, stack), private_splits)

    def get_expected_split(self, name: str | None, stems: Sequence[str]) -> Split:
        """Return the split against which to validate a submission whose files have `stems`."""
        return self.load_split(name)

    def get_export_directory(self, split: str, role: str) -> str:
        """Return the relative directory into which `data export` writes the images of `role`."""
        return f"{split}/{role}"

    def create_holdout(self, path: Path, scene_count: int | None, seed: int) -> str:
        """Write a manifest of `scene_count` held-out scenes to `path`, and return a summary."""
        raise RelightbenchError(
            f"{self.benchmark.name} has fixed splits; only VIDIT's scenes can be held out"
        )

    def _require_split_name(self, name: str) -> None:
        if name not in self.benchmark.splits:
            raise RelightbenchError(
                f"split must be one of {', '.join(self.benchmark.splits)} for "
                f"{self.benchmark.name}, got {name!r}"
            )

    def _load_split(self, name: str) -> Split:
        self._require_split_name(name)
        if self.is_default and name != "train" and not self.has_split(name):
            list(self.download_split(name))
        return self._list_split(name)

    def _list_split(self, name: str) -> Split:
        """Return the split `name` as far as it is on disk, without downloading or decoding."""
        cases = list(self.benchmark.cases(self.path, name)) if self.path.is_dir() else []
        if not cases:
            raise RelightbenchError(
                f"{self.path} holds no {name} cases; run\n  {self.get_repair_command(name)}"
            )
        return create_split(name, cases)

    def _read_truth(self, truth: Path, name: str, stack: ExitStack) -> Split:
        return read_truth(stack.enter_context(open_files(truth)), self.benchmark, name)

    # Training data

    def load_scenes(self) -> Scenes:
        """Return all scenes that are meant for training."""
        if self.benchmark.scenes is None:
            return Scenes.from_cases(self.load_split("train").cases)
        if not (scenes := self.benchmark.scenes(self.path)):
            raise RelightbenchError(
                f"{self.path} holds no complete training scene; run\n"
                f"  {self.get_repair_command('train')}"
            )
        return scenes

    def select_training_scenes(self, scored: Split) -> Scenes:
        """Return the training scenes that share neither a name nor an image with `scored`.

        Images are compared by their pixels. The result names what was left out for that, and
        for paired data also the cases of a scored scene, in `overlapping_scenes`.
        """
        scenes = self._load_scenes_except(self._list_scored_scenes(scored))
        return exclude_overlap(scenes, scored.cases, self.progress)

    def _list_scored_scenes(self, scored: Split) -> set[str]:
        """Return the names that the scenes of `scored` have in the training data."""
        return {case.scene for case in scored.cases if case.scene}

    def _load_scenes_except(self, names: Collection[str]) -> Scenes:
        if self.benchmark.scenes:
            return self.load_scenes().exclude_scenes(names)
        cases = self.load_split("train").cases
        keys = set(map(get_label_key, names))
        overlapping = [case.name for case in cases if get_label_key(case.scene or "") in keys]
        scenes = Scenes.from_cases(cases).exclude_scenes(overlapping)
        return replace(scenes, overlapping_scenes=tuple(overlapping))

    def count_full_training_scenes(self) -> int | None:
        """Return the number of scenes in the official training set, or None if none is fixed."""
        return None

    def describe_training_data(self, scenes: Scenes) -> tuple[str, bool]:
        """Return the name of `scenes` in run records, and whether they are the official data."""
        if SYNTHETIC in scenes.first_picture.decode().mark:
            return "synthetic", False
        if name := self._get_official_name(scenes):
            return name, True
        return f"the folder {self.path.resolve().name} ({scenes.compute_fingerprint()[:8]})", False

    def _get_official_name(self, scenes: Scenes) -> str:
        """Return the name of the official training data if `scenes` are that, or else ""."""
        is_official = self.benchmark.archives and self.has_split("train")
        return (self.benchmark.title or self.benchmark.name) if is_official else ""

    def get_scene_grid(self, scene: str) -> SceneGrid:
        """Return the training scene called `scene` under all its lights."""
        scenes = self.load_scenes()
        require_scene(scenes, scene)
        headings = list(map(scenes.lighting.format_light, scenes[scene]))
        return SceneGrid(scene, headings, [("", list(scenes[scene].values()))])

    # Downloads and status

    def has_split(self, split: str) -> bool:
        """Return whether `split` can be used without a download."""
        urls = self.benchmark.archives.get(split, ())
        return all(self._get_unpack_directory(url).is_dir() for url in urls)

    def list_local_splits(self) -> list[str]:
        """Return the splits that are on disk, without reading any image."""
        return [
            name
            for name in self.benchmark.splits
            if self.benchmark.archives.get(name) and self.has_split(name)
        ]

    def get_repair_command(self, split: str) -> str:
        """Return the command that fetches or repairs `split`."""
        return format_download_command(self.benchmark.cli_option, split, self.user_directory)

    def download_split(self, split: str, verify: bool = False) -> Iterator[str]:
        """Download what `split` lacks or holds damaged, yielding a message for each archive.

        With `verify`, the images on disk are decoded, and not only their headers read.
        """
        if not self.benchmark.archives.get(split):
            raise RelightbenchError(f"{self.benchmark.name} has no {split} split to download")
        variable = f"RELIGHTBENCH_{self.dataset_name.upper().replace('-', '_')}_URL"
        mirror = os.environ.get(variable)
        needs_repair = self.has_split(split) and self._check_split(split, verify)[2]
        for url in self.benchmark.archives[split]:
            name = url.rpartition("/")[2]
            if self._get_unpack_directory(url).is_dir() and not needs_repair:
                yield f"{name}: not needed"
                continue
            advice = (
                f"You can also fetch it yourself, and run `relightbench data import {name} "
                f"{self.benchmark.cli_option}`."
            )
            archives.download_and_unpack(
                f"{mirror.rstrip('/')}/{name}" if mirror else url,
                self.download_directory,
                self._unpack_archive,
                advice,
                self.progress,
            )
            yield f"{name}: fetched into {self.download_directory}"

    def import_source(self, source: Path) -> Iterator[str]:
        """Unpack the archive at `source` into the data root, yielding where its files went."""
        if source.is_dir():
            raise RelightbenchError(f"{source} is a directory, which works in place as --data")
        with lock_directory(self.download_directory, wait=True):
            self._unpack_archive(source)
        yield f"{source.name}: {self._get_unpack_directory(source.name)}"

    def import_source_as(self, source: Path, split: str | None, role: str | None) -> Iterator[str]:
        """Like `import_source`, for files whose `split` or `role` the user states."""
        raise RelightbenchError(
            f"--split and --role do not apply to {self.benchmark.name}, whose archives are told "
            "apart by their official names"
        )

    def get_status(self, verify: bool = False) -> DataStatus:
        """Return the state of each split. `verify` decodes every image."""
        rows = []
        repair_commands = []
        for name in self.benchmark.splits:
            count, state, needs_repair = self._check_split(name, verify)
            rows.append([name, count, state])
            if needs_repair and self.benchmark.archives.get(name):
                command = self.get_repair_command(name)
                is_download = command.startswith("relightbench data download")
                repair_commands.append(f"{command} --verify" if verify and is_download else command)
        title = f"{self.path} ({self.benchmark.title or self.benchmark.name})"
        return DataStatus(title, ["Split", "Items", "State"], rows, repair_commands)

    def _check_split(self, split: str, verify: bool) -> tuple[str, str, bool]:
        """Return the size and state of `split` as text, and whether it needs repair."""
        try:
            pictures, count = self._list_pictures(split)
        except RelightbenchError as error:
            return "", str(error).splitlines()[0].removesuffix("; run"), True
        files = list(dict.fromkeys(picture.file for picture in pictures))
        damaged = find_damaged_paths(files, decode=verify)
        return count, format_damage(damaged) if damaged else "ok", bool(damaged)

    def _list_pictures(self, split: str) -> tuple[list[Picture], str]:
        """Return the images of `split`, and its size as text."""
        if split == "train" and self.benchmark.scenes:
            scenes = self.load_scenes()
            return scenes.list_pictures(), f"{len(scenes)} scenes"
        cases = self._list_split(split).cases
        return Scenes.from_cases(cases).list_pictures(), f"{len(cases)} cases"

    def _get_unpack_directory(self, url: str) -> Path:
        return self.download_directory / Path(url.rpartition("/")[2]).stem

    def _unpack_archive(self, source: Path) -> bool:
        directory = self._get_unpack_directory(source.name)
        if directory.exists():  # Restore the files that are missing or damaged.
            with storage.reserve_temporary_path(self.download_directory) as temporary_directory:
                archives.extract_archive(source, temporary_directory, self.progress)
                files = {file.path: file for file in list_files(temporary_directory)}
                install_files(files, source, directory, self.progress)
        else:
            archives.extract_archive(source, directory, self.progress)
        archives.record_archive_hash(source, self.download_directory)
        return True


def open_benchmark_data(
    benchmark: Benchmark, path: storage.PathLike | None = None, progress: bool = False
) -> BenchmarkData:
    """Return the data of `benchmark` in the root `path`, as an instance of its `data_class`."""
    data_class: type[BenchmarkData] = benchmark.data_class or BenchmarkData
    return data_class(benchmark, path, progress)


def create_split(name: str, cases: Iterable[Case]) -> Split:
    """Return the split of `cases` in name order.

    Raises:
        RelightbenchError: If two cases have the same name.
    """
    cases_by_name: dict[str, Case] = {}
    for case in cases:
        if case.name in cases_by_name:
            raise RelightbenchError(f"several cases of {name} have the same name, {case.name}")
        cases_by_name[case.name] = case
    return Split(name, tuple(cases_by_name[key] for key in sort_naturally(cases_by_name)))


def require_scene(scenes: Scenes, name: str) -> None:
    """Raise `RelightbenchError` unless `name` is one of `scenes`."""
    if name not in scenes:
        names = format_truncated_list(list(scenes), 3)
        raise RelightbenchError(f"{name} is not among the training scenes, which are {names}")
