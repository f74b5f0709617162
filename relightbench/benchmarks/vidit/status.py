"""Which parts of VIDIT a data root holds, lacks or holds damaged."""

from collections.abc import Container
from dataclasses import dataclass

from relightbench.benchmarks.vidit.estimation import read_light_truth
from relightbench.benchmarks.vidit.holdout import CASES_PER_SCENE
from relightbench.benchmarks.vidit.layout import (
    FULL_SET,
    SPLITS,
    TRAINING_DEPTH,
    TRAINING_SCENE_COUNT,
    Part,
    list_depth_parts,
)
from relightbench.benchmarks.vidit.store import ViditStore
from relightbench.data.maintenance import DataStatus, find_damaged_paths, format_damage
from relightbench.data.truth import is_table_file
from relightbench.errors import RelightbenchError


@dataclass(frozen=True)
class PartStatus:
    """The state of one part. `is_derived` means absent, but computed from the full training set."""

    count: int
    expected_count: int
    damaged_paths: list[str]
    is_derived: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether it needs no repair."""
        return self.is_derived or (self.count >= self.expected_count and not self.damaged_paths)

    def format_state(self) -> str:
        """Return the State cell of `data status`."""
        if self.damaged_paths:
            return format_damage(self.damaged_paths)
        if self.is_derived:
            return "derived from the full set"
        return "ok" if self.is_complete else f"{self.expected_count - self.count} missing"


def check_part(
    store: ViditStore, part: Part, verify: bool = False, damaged_paths: Container[str] = ()
) -> PartStatus:
    """Count and check the files of `part`.

    Args:
        store: The data root.
        part: The part to check.
        verify: Whether to decode training images too. Others are always decoded.
        damaged_paths: Files that decode but are known to be wrong.
    """
    files = store.index.get(part, [])
    data_files = [file for file in files if not is_table_file(file)]
    unreadable = set(find_damaged_paths(data_files, decode=verify or part.split != "train"))
    damaged = [
        file.path for file in data_files if file.path in unreadable or file.path in damaged_paths
    ]
    count = len({file.stem.lower() for file in data_files})
    expected_count = part.official_count
    try:
        expected_count = _get_expected_count(store, part)
        if part.is_light_truth and files:
            count = len(read_light_truth(files, part.split).cases)
    except RelightbenchError:
        damaged += [file.path for file in files if is_table_file(file)]
    is_derivable = part.split == "train" and part not in (FULL_SET, TRAINING_DEPTH)
    is_derived = is_derivable and not files and FULL_SET in store.index
    return PartStatus(count, expected_count, damaged, is_derived)


def get_store_status(
    store: ViditStore, verify: bool = False, damaged_paths: Container[str] = ()
) -> DataStatus:
    """Return a row for each part. The arguments are those of `check_part`."""
    rows = []
    repair_commands = []
    for part in _list_expected_parts(store):
        status = check_part(store, part, verify, damaged_paths)
        track = str(store.edition.tracks.get(part.task, part.track))
        items = f"{status.count} of {status.expected_count}"
        rows.append([track, part.split, part.role.replace("_", " "), items, status.format_state()])
        if not status.is_complete:
            command = store.get_repair_command(part.task, part.split)
            if store.render and status.damaged_paths:
                command += "  # after deleting the damaged files"
            elif verify and not store.render:
                command += " --verify"
            repair_commands.append(command)
    title = f"{store.path} ({'synthetic scenes' if store.render else 'VIDIT'})"
    return DataStatus(title, ["Track", "Split", "Part", "Items", "State"], rows, repair_commands)


def _get_expected_count(store: ViditStore, part: Part) -> int:
    if not store.render:
        if part.split == "train":
            return part.official_count
        return len(store.list_expected_names(part.task, part.split))
    training_count = store.render["training_scenes"]
    if part.split == "train":
        return part.official_count // TRAINING_SCENE_COUNT * training_count
    # Entrants have no labels by which to count the test split.
    scene_count = store.render["scenes"] - training_count
    return scene_count if part.task.has_fixed_target else scene_count * CASES_PER_SCENE


def _list_expected_parts(store: ViditStore) -> list[Part]:
    parts = []
    for task in store.edition.tracks:
        for split in SPLITS:
            has_inputs = Part(task.number, split, "input") in store.index
            if store.render and split == "test" and not has_inputs:
                continue
            parts += store.edition.list_parts(task, split)
            if (truth := Part(task.number, split, "truth")) in store.index:
                parts.append(truth)
            if store.edition.has_depth:
                parts += list_depth_parts(task, split)
    return list(dict.fromkeys(parts))
