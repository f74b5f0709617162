"""The `BenchmarkData` of a challenge track on VIDIT."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from relightbench.benchmarks.vidit import splits
from relightbench.benchmarks.vidit.holdout import Manifest
from relightbench.benchmarks.vidit.layout import (
    AIM,
    FULL_SET,
    NTIRE,
    SPLITS,
    TRAINING_SCENE_COUNT,
    Part,
    list_depth_parts,
    list_official_names,
)
from relightbench.benchmarks.vidit.lights import DIRECTIONS, KELVINS, Light
from relightbench.benchmarks.vidit.status import check_part, get_store_status
from relightbench.benchmarks.vidit.store import ViditStore
from relightbench.data.benchmark import ESTIMATE, RELIGHT, Benchmark
from relightbench.data.cases import SYNTHETIC, Case, Split
from relightbench.data.maintenance import DataStatus
from relightbench.data.matching import match_names
from relightbench.data.root import BenchmarkData, SceneGrid, require_scene
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError
from relightbench.io.storage import PathLike

_SCORED_SPLITS = ("validation", "test")
_HOLDOUT_FRACTION = 0.15


class ViditRoot(BenchmarkData):
    """One task's view of a `ViditStore`, which may hold real or rendered scenes."""

    def __init__(
        self, benchmark: Benchmark, path: PathLike | None = None, progress: bool = False
    ) -> None:
        super().__init__(benchmark, path, progress)
        self.edition = NTIRE if benchmark.has_depth else AIM
        self.task = benchmark.task
        self.store = ViditStore(self.path, self.edition, self.user_directory)

    @property
    def download_directory(self) -> Path:
        if self.edition is AIM and self.user_directory:
            return self.user_directory
        return self.root_directory / self.edition.directory

    # Splits

    def get_expected_split(self, name: str | None, stems: Sequence[str]) -> Split:
        if name not in (None, *_SCORED_SPLITS):
            raise RelightbenchError(f"the official splits are validation and test, not {name!r}")
        if name and self.benchmark.splits_share_names:  # Only the inputs tell the splits apart.
            self._download_scored_splits()
            return splits.load_input_split(self.store, self.benchmark, name)
        candidates = [(stem, "") for stem in stems]

        def count_matches(split: str) -> int:
            return len(match_names(list_official_names(self.task, split), candidates).indices)

        name = name or max(_SCORED_SPLITS, key=count_matches)
        return Split(
            f"the official {name} split" if self.task.has_fixed_target else "the official splits",
            tuple(map(Case, list_official_names(self.task, name))),
            has_case_names=self.task.makes_images,  # Track 2's official names are not known.
        )

    def get_export_directory(self, split: str, role: str) -> str:
        part = Part(self.task.number, split if split in SPLITS else "validation", role)
        return self.edition.get_directory(part)

    def create_holdout(self, path: Path, scene_count: int | None, seed: int) -> str:
        if path.stem in SPLITS:
            raise RelightbenchError(f"{path.stem} names an official split; choose another name")
        scenes = self._load_full_size_scenes()
        if scene_count is None:
            scene_count = max(2, round(len(scenes) * _HOLDOUT_FRACTION))
        Manifest.draw_from(scenes, path.stem, scene_count, seed).save(path)
        return f"{scene_count} of {len(scenes)} scenes are held out. Use them with --split {path}"

    def _load_split(self, name: str) -> Split:
        if name == "train":
            return splits.create_training_split(self.load_scenes(), self.task)
        if name not in SPLITS:
            manifest = _find_manifest(name)
            return manifest.create_split(
                self.task, self.load_scenes(), self._load_full_size_scenes()
            )
        self.store.require_usable()
        if name == "test" and Part(self.task.number, "test", "truth") not in self.store.index:
            raise RelightbenchError(
                "the truth of the official test split is private, so only the organisers can score "
                "it. Score --split validation, check a test submission with `relightbench "
                "validate`, or make a test split of your own with `data render --private`."
            )
        self._download_scored_splits()
        return splits.load_stored_split(self.store, self.benchmark, name)

    # Training data

    def load_scenes(self) -> Scenes:
        return splits.load_training_scenes(self.store, self.task)

    def _load_scenes_except(self, names: Collection[str]) -> Scenes:
        scenes = self.load_scenes()
        excluded = list(names)
        if SYNTHETIC not in scenes.first_picture.decode().mark:
            # Official validation and test scenes never train, wherever their files lie.
            for split in _SCORED_SPLITS:
                excluded += list_official_names(RELIGHT, split)
        return scenes.exclude_scenes(excluded)

    def count_full_training_scenes(self) -> int | None:
        return None if self.store.render else TRAINING_SCENE_COUNT

    def _get_official_name(self, scenes: Scenes) -> str:
        # Any photographs can be named like VIDIT's, so its size and most of its count are needed.
        official = set(list_official_names(RELIGHT, "train"))
        has_official_size = scenes.first_picture.read().shape[:2] in ((1024, 1024), (512, 512))
        has_official_names = official >= set(scenes) and len(scenes) > len(official) / 2
        return "VIDIT" if has_official_size and has_official_names else ""

    def get_scene_grid(self, scene: str) -> SceneGrid:
        scenes = self._load_full_size_scenes()
        key = f"image{scene.zfill(3)}" if scene.isdigit() else scene.lower()
        name = next((name for name in scenes if name.lower() == key), scene)
        require_scene(scenes, name)
        rows = [
            (f"{kelvin} K", [scenes[name][Light.named(point, kelvin)] for point in DIRECTIONS])
            for kelvin in KELVINS
        ]
        return SceneGrid(name, DIRECTIONS, rows)

    def _load_full_size_scenes(self) -> Scenes:
        return splits.load_training_scenes(self.store, ESTIMATE)

    # Downloads and status

    def has_split(self, split: str) -> bool:
        return self.store.has_parts(self.edition.list_parts(self.task, split))

    def list_local_splits(self) -> list[str]:
        index = self.store.index
        return [
            split
            for split in self.benchmark.splits
            if (split == "train" and FULL_SET in index)
            or all(part in index for part in self.edition.list_parts(self.task, split))
        ]

    def get_repair_command(self, split: str) -> str:
        return self.store.get_repair_command(self.task, split)

    def download_split(self, split: str, verify: bool = False) -> Iterator[str]:
        if split not in SPLITS:
            raise RelightbenchError(
                f"the official splits are train, validation and test, not {split!r}"
            )
        for archive in self.edition.list_archives(self.task, split):
            store = self._open_writable_store()
            parts = list(archive.parts)
            if self.edition.has_depth and parts[0].role != "truth":
                parts.append(list_depth_parts(self.task, split)[0])
            if all(check_part(store, part, verify).is_complete for part in parts):
                yield f"{archive.name}: not needed"
            else:
                store.download_archive(archive, self.progress)
                yield f"{archive.name}: fetched into {store.path}"
                yield from self._describe_count_mismatches(archive.parts)

    def import_source(self, source: Path) -> Iterator[str]:
        store = self._open_writable_store()
        for part in store.import_source(source, self.progress):
            yield f"{source.name}: {store.path / self.edition.get_directory(part)}"
            yield from self._describe_count_mismatches([part])

    def get_status(self, verify: bool = False) -> DataStatus:
        return get_store_status(self.store, verify)

    def _open_writable_store(self) -> ViditStore:
        """Switch to the download directory, unless the store is a render, which rejects writes."""
        if not self.store.render:
            self.store = ViditStore(self.download_directory, self.edition, self.user_directory)
        return self.store

    def _download_scored_splits(self) -> None:
        if self.is_default and not self.store.render:
            self._download_missing("validation")
            if self.benchmark.splits_share_names:
                with suppress(RelightbenchError):  # Scoring has a weaker check without them.
                    self._download_missing("test")

    def _download_missing(self, split: str) -> None:
        for archive in self.edition.list_archives(self.task, split):
            if not self.store.has_parts(archive.parts):
                self.store.download_archive(archive, self.progress)

    def _describe_count_mismatches(self, parts: Sequence[Part]) -> Iterator[str]:
        for part in parts:
            count = len(self.store.index.get(part, []))
            if part.split == "train" and count != part.official_count:
                yield (
                    f"{part.directory} has {count:,} images, where VIDIT has "
                    f"{part.official_count:,}. Training uses the complete scenes and names the "
                    "others. The archive is kept."
                )


def _find_manifest(name: str) -> Manifest:
    for path in (Path(name), Path(f"{name}.json")):
        if path.is_file():
            return Manifest.load(path)
    raise RelightbenchError(
        f"the split {name} is not train, validation, test or the path of a manifest"
    )
