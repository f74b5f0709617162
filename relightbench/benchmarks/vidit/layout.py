"""The parts of each edition of VIDIT, their directories, and the part that a file belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from relightbench.benchmarks.vidit.lights import LIGHTS, parse_labelled_name
from relightbench.data.benchmark import ESTIMATE, GUIDED, RELIGHT, TASKS, Task
from relightbench.data.naming import ROLE_SYNONYMS, SPLIT_SYNONYMS
from relightbench.data.truth import is_labels_file, is_table_file
from relightbench.io.files import File

URL = "https://datasets.epfl.ch/vidit/"
MIRROR = "https://drive.google.com/open?id=1i_2lIXi-gXgIouDCYnfrdtY3wzTiH1E9"  # of VIDIT_train.zip
README = "https://github.com/majedelhelou/VIDIT"
TRAINING_SCENE_COUNT = 300
SPLITS = ("train", "validation", "test")
DEPTH_ROLES = {"depth": "input", "guide_depth": "guide"}  # the role of the image beside each
SMALL_SIDE = 512
_FIRST_SCENE_NUMBERS = {"train": 0, "validation": 300, "test": 345}


class Part(NamedTuple):
    """The files of one task, split and role.

    Attributes:
        track: The number of the task, which is also AIM's track but not NTIRE's.
        split: One of `SPLITS`.
        role: "input", "guide", "truth", one of `DEPTH_ROLES`, or "lights" for scenes under all 40.
    """

    track: int
    split: str
    role: str

    @property
    def task(self) -> Task:
        """The task that the files serve."""
        return TASKS[self.track]

    @property
    def is_light_truth(self) -> bool:
        """Whether it holds the labels of the estimation task, which may be one table."""
        return self.task.estimates_light and self.role == "truth"

    @property
    def directory(self) -> str:
        """Its path in a data root of AIM 2020."""
        if self.role in DEPTH_ROLES:
            image_part = self._replace(role=DEPTH_ROLES[self.role])
            return "train_depth" if self.split == "train" else image_part.directory
        if self.role == "lights":
            return "track3/train" if self.task.has_guide else "VIDIT_train"
        prefix = f"track{self.track}/{self.split}"
        if self.split == "train":
            return f"{prefix}/{'target' if self.role == 'truth' else self.role}"
        if self.role == "truth":
            return f"{prefix}_gt"
        return f"{prefix}/{self.role}" if self.task.has_guide else prefix

    @property
    def official_count(self) -> int:
        """The number of its items in VIDIT."""
        if self.split == "train":
            return TRAINING_SCENE_COUNT * (len(LIGHTS) if self.role == "lights" else 1)
        return 90 if self.task.has_guide else 45


FULL_SET = Part(ESTIMATE.number, "train", "lights")
SMALL_SET = Part(GUIDED.number, "train", "lights")
TRAINING_DEPTH = Part(RELIGHT.number, "train", "depth")  # The same for every task.

Index = dict[Part, list[File]]


@dataclass(frozen=True)
class Archive:
    """An official zip: its path below `URL`, and the parts that it holds."""

    path: str
    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        """The file name."""
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class Edition:
    """A challenge's release of VIDIT.

    Attributes:
        directory: Its directory in the cache.
        prefix: The start of its archives' paths below `URL`.
        tracks: The challenge's own track number for each task that it poses.
        has_depth: Whether its archives hold depth maps.
    """

    directory: str
    prefix: str
    tracks: dict[Task, int]
    has_depth: bool = False

    def list_archives(self, task: Task, split: str) -> list[Archive]:
        """Return the official archives of a split, with its ground truth first."""
        path = f"{self.prefix}track{self.tracks[task]}_{split}"
        inputs = list_input_parts(task, split)
        truth = Part(task.number, split, "truth")
        if split == "validation":
            return [Archive(f"{path}_gt.zip", (truth,)), Archive(f"{path}.zip", inputs)]
        if split == "test":
            return [Archive(f"{path}.zip", inputs)]
        if task.has_fixed_target:
            return [Archive(f"{path}.zip", (*inputs, truth))]
        if task.estimates_light:
            return [Archive("VIDIT_train.zip", (FULL_SET,))]
        return [Archive(f"{path}.zip", (FULL_SET if self.has_depth else SMALL_SET,))]

    def list_parts(self, task: Task, split: str) -> list[Part]:
        """Return the image and label parts in the official archives of a split."""
        return [part for archive in self.list_archives(task, split) for part in archive.parts]

    def get_directory(self, part: Part) -> str:
        """Return the path of `part` in a data root of this edition."""
        return part.directory.replace("track3", f"track{self.tracks[GUIDED]}")

    def get_cli_option(self, task: Task) -> str:
        """Return the command-line option whose training archive serves `task`."""
        track = self.tracks.get(task, self.tracks[GUIDED])
        return f"--benchmark {self.directory}-{track}" if self.has_depth else f"--track {track}"


AIM = Edition("vidit", "AIM2020/AIM2020_", {RELIGHT: 1, ESTIMATE: 2, GUIDED: 3})
NTIRE = Edition("ntire2021", "NTIRE2021/", {RELIGHT: 1, GUIDED: 2}, has_depth=True)


def list_input_parts(task: Task, split: str) -> tuple[Part, ...]:
    """Return the part of the inputs, and for the guided task that of the guides."""
    return tuple(Part(task.number, split, role) for role in task.inputs)


def list_depth_parts(task: Task, split: str) -> tuple[Part, ...]:
    """Return the depth part of each of the input parts."""
    if split == "train":
        return (TRAINING_DEPTH,)
    roles = (role for role, image_role in DEPTH_ROLES.items() if image_role in task.inputs)
    return tuple(Part(task.number, split, role) for role in roles)


def list_official_names(task: Task, split: str) -> list[str]:
    """Return the case names of a split. Track 2's are unknown; it gets track 1's, as many."""
    count = Part(task.number, split, "input").official_count
    if task.has_guide:
        return [f"Pair{number:03d}" for number in range(count)]
    return [f"Image{_FIRST_SCENE_NUMBERS[split] + number:03d}" for number in range(count)]


def index_files(files: Iterable[File], root_name: str, edition: Edition = AIM) -> Index:
    """Group `files` by part, from their names and nearest directories, without opening any.

    Args:
        files: The files of a directory or zip. Those that belong to no part are left out.
        root_name: The name of that directory or zip, which may state a track, split or role.
        edition: The edition whose track numbers the names use.
    """
    index = defaultdict(list)
    for file in files:
        directory = file.path.rpartition("/")[0]
        # The editions' files have the same names, and may share a data root.
        if edition is AIM and NTIRE.directory in directory.lower():
            continue
        if part := _classify_file(file, _parse_directory(f"{root_name}/{directory}"), edition):
            index[part].append(file)
    return dict(index)


_WORD_MEANINGS = {
    **{f"track{track}": ("track", str(track)) for track in TASKS},
    **{word: ("split", split) for word, split in SPLIT_SYNONYMS.items()},
    **{word: ("role", role) for word, role in ROLE_SYNONYMS.items()},
}
_NEUTRAL_WORDS = {"aim", "vidit", "ground", "zip", "set", "ntire", "depth"}


@lru_cache(maxsize=4096)
def _parse_directory(path: str) -> dict[str, str]:
    """Return the track, split and role that `path` states. Later components override earlier."""
    hints: dict[str, str] = {}
    for name in path.lower().split("/"):
        words = re.findall(r"track[123]|[a-z]+", re.sub(r"track[ _-]", "track", name))
        # Any other word makes it a wrapper directory, such as my_test_data, which states nothing.
        if not all(word in _WORD_MEANINGS or word in _NEUTRAL_WORDS for word in words):
            continue
        stated = dict(_WORD_MEANINGS[word] for word in words if word in _WORD_MEANINGS)
        hints = stated if "track" in stated else hints | stated
    return hints


def _classify_file(file: File, hints: dict[str, str], edition: Edition) -> Part | None:
    task = TASKS.get(int(hints.get("track", 0)))
    if task is ESTIMATE and edition is NTIRE:  # NTIRE's track 2 is the guided task.
        task = GUIDED
    split = hints.get("split", "")
    role = hints.get("role", "input")
    is_scored_split = split in ("validation", "test")
    numbered = re.fullmatch(r"(image|pair)\d+", file.stem.lower())
    is_pair = bool(numbered and numbered[1] == "pair")

    if is_table_file(file):
        is_truth = split and role == "truth" and (task is ESTIMATE or is_labels_file(file))
        return Part((task or ESTIMATE).number, split, role) if is_truth else None
    if file.suffix == ".npy" and numbered:
        if not is_scored_split:
            return TRAINING_DEPTH
        task = GUIDED if is_pair else RELIGHT
        return Part(task.number, split, "guide_depth" if role == "guide" else "depth")
    if file.suffix != ".png":
        return None
    if is_scored_split and task is ESTIMATE:
        return Part(ESTIMATE.number, split, role)
    if parse_labelled_name(file.stem):
        if is_scored_split and role == "truth":
            return Part(ESTIMATE.number, split, role)
        return SMALL_SET if task is GUIDED and edition is AIM else FULL_SET
    if split and numbered:
        return Part((GUIDED if is_pair else task or RELIGHT).number, split, role)
    return None
