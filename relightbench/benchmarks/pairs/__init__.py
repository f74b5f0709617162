"""A user's own pairs of images, in directories or listed in tables."""

import os
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from relightbench.benchmarks.pairs.directories import LAYOUTS, PairDirectory
from relightbench.benchmarks.pairs.tables import is_pair_table, read_pair_table
from relightbench.data.benchmark import GUIDED, RELIGHT, Benchmark
from relightbench.data.cases import Case, Split
from relightbench.data.naming import ROLE_AND_MASK_SYNONYMS, SPLIT_SYNONYMS, split_words
from relightbench.data.root import BenchmarkData
from relightbench.data.scenes import Scenes
from relightbench.data.truth import UNUSED_MASKS_NOTE, is_labels_file, is_table_file, read_truth
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io.files import File, list_files, open_files


class _PairsData(BenchmarkData):
    """The data root is a table with a `split` column, or a directory of tables or of pairs."""

    @cached_property
    def _directory(self) -> PairDirectory:
        if self.is_default or not self.root_directory.exists():
            raise RelightbenchError(
                f"give the directory of your pairs as --data, or their truth as --truth. {LAYOUTS}"
            )
        return PairDirectory(list_files(self.root_directory))

    @cached_property
    def _root_table(self) -> dict[str, Split]:
        """The splits in the data root, if that is a table."""
        if self.is_default or not self.root_directory.is_file():
            return {}
        splits = read_pair_table(self.root_directory, "pairs")
        if "" in splits:
            raise RelightbenchError(
                f"{self.root_directory} has no split column; add one, or give it as --truth"
            )
        return splits

    @cached_property
    def _table_files(self) -> dict[str, list[File]]:
        """The tables whose names state each split. They override the names of the images."""
        tables = defaultdict(list)
        image_splits = self._directory.splits
        for file in self._directory.files:
            if is_table_file(file) and not is_labels_file(file) and len(file.directory_names) < 2:
                for split in _list_stated_splits(file):
                    # A text list of bare names often lies beside paired directories.
                    if file.suffix != ".txt" or split not in image_splits or is_pair_table(file):
                        tables[split].append(file)
        return dict(tables)

    @property
    def default_split(self) -> str:
        splits = self._root_table or {*self._table_files, *self._directory.splits}
        return "validation" if "validation" in splits else "test"

    def _load_split(self, name: str) -> Split:
        split = self._list_split(SPLIT_SYNONYMS.get(name.lower(), name))
        return replace(split, name=f"{self.root_directory.resolve().name}/{split.name}")

    def _list_split(self, name: str) -> Split:
        if self._root_table:
            return _select_table_split(self._root_table, name, self.root_directory)
        if name in self._table_files:
            return self._read_table_split(name)
        directory = self._directory
        if not name or name not in directory.splits:
            raise RelightbenchError(
                f"{self.root_directory} has no {name} pairs. Its images are: "
                f"{directory.describe_images()}. {LAYOUTS}"
            )
        if not self._table_files and (paths := directory.list_unassigned_paths()):
            raise RelightbenchError(
                f"{format_truncated_list(paths, 3)} are in no split; move them into train/, val/ "
                f"or test/, or out of {self.root_directory}"
            )
        return directory.create_split(name, name)

    def _read_table_split(self, name: str) -> Split:
        file, *others = self._table_files[name]
        if others:
            paths = format_truncated_list([table.path for table in (file, *others)])
            raise RelightbenchError(
                f"{paths} could each be the {name} split; keep one in {self.root_directory}"
            )
        splits = read_pair_table(file.disk_path, name)
        stated = _list_stated_splits(file)
        if "" in splits and len(stated) > 1:
            raise RelightbenchError(f"{file.disk_path} names several splits; add a split column")
        if unstated := sorted(splits.keys() - stated - {""}):
            raise RelightbenchError(
                f"{file.disk_path} has rows of the {unstated[0]} split, which its name does not "
                "state; move them, or give that table itself as --data"
            )
        return splits.get("") or _select_table_split(splits, name, file.disk_path)

    def _read_truth(self, truth: Path, name: str, stack: ExitStack) -> Split:
        if truth.is_file() and is_table_file(File(truth.parent, truth.name)):
            splits = read_pair_table(truth, name)
            _require_one_split(truth, len(splits))
            return next(iter(splits.values()))
        directory = PairDirectory(stack.enter_context(open_files(truth)))
        if directory.has_pairs:
            _require_one_split(truth, len(directory.splits))
            return directory.create_split(min(directory.splits), name)
        split = read_truth(directory.files, self.benchmark, name)
        if truth.is_dir() and _has_sibling_masks(truth):
            return replace(split, notes=tuple(dict.fromkeys((UNUSED_MASKS_NOTE, *split.notes))))
        return split

    def select_training_scenes(self, scored: Split) -> Scenes:
        scenes = super().select_training_scenes(scored)
        counts = Counter((scene["input"], scene.get("guide")) for scene in scenes.values())
        if repeated := [source.file.path for (source, _), count in counts.items() if count > 1]:
            raise RelightbenchError(
                f"the training pairs give several truths for {format_truncated_list(repeated, 3)}, "
                "so the target is ambiguous. List the pairs of one target light, or add a guide "
                "column."
            )
        return scenes

    def _list_scored_scenes(self, scored: Split) -> set[str]:
        """Add each training scene that is a directory in which a table has scored pairs too."""
        directories = set(map(_get_truth_directory, scored.cases))
        return super()._list_scored_scenes(scored) | {
            case.scene
            for case in self.load_split("train").cases
            if case.scene
            and (directory := _get_truth_directory(case)) in directories
            and directory.name == case.scene.rpartition("/")[2]
        }

    def get_repair_command(self, split: str) -> str:
        return LAYOUTS


def _get_truth_directory(case: Case) -> Path:
    assert case.truth is not None
    return Path(os.path.normpath(case.truth.file.disk_path.absolute())).parent


def _list_stated_splits(table: File) -> set[str]:
    return {SPLIT_SYNONYMS[word] for word in split_words(table.stem) if word in SPLIT_SYNONYMS}


def _select_table_split(splits: dict[str, Split], name: str, path: Path) -> Split:
    if name not in splits:
        raise RelightbenchError(f"no row of {path} is in the {name} split")
    return replace(splits[name], name=name)


def _require_one_split(truth: Path, split_count: int) -> None:
    if split_count > 1:
        raise RelightbenchError(
            f"{truth} holds several splits; give it as --data, and choose one with --split"
        )


def _has_sibling_masks(directory: Path) -> bool:
    siblings = directory.absolute().parent.glob("*/")
    return any(ROLE_AND_MASK_SYNONYMS.get(path.name.lower()) == "mask" for path in siblings)


PAIRS = Benchmark(
    "pairs",
    RELIGHT,
    splits=("test", "validation", "train"),
    ranked_by="mps",
    title="Your own pairs",
    licence="yours",
    data_class=_PairsData,
    alternative_tasks=(GUIDED,),
)
