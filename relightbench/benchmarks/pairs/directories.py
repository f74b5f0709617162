"""Finds the pairs in a user's directory, from the words in its directory and file names."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from relightbench.data.cases import Case, Picture, Split
from relightbench.data.lighting import Lighting
from relightbench.data.naming import (
    LOW_LIGHT_SYNONYMS,
    ImagePath,
    list_scene_directories,
    parse_image_path,
    shorten_paths,
)
from relightbench.data.root import create_split
from relightbench.data.truth import (
    UNUSED_MASKS_NOTE,
    apply_labels,
    create_depth_finder,
    is_labels_file,
    list_unknown_files,
    select_image_files,
)
from relightbench.errors import ValidationError, format_truncated_list
from relightbench.io.files import File

LAYOUTS = (
    "Any of these would do: train/ and test/ (or val/), each with input/ and target/ (or low/ and "
    "high/, lq/ and hq/, gt/) and the same file names; in those two directories, files such as "
    "20_in.png beside 20_gt.png; or train.csv and test.csv with the columns input,truth."
)
_PAIR_ROLES = ("input", "truth", "guide")
_MAX_PROBLEM_COUNT = 6


class PairDirectory:
    """The images among `files`, by the split and role that their paths state."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        image_files = select_image_files(files)
        self.paths = list(map(parse_image_path, image_files))
        if all(path.role != "truth" for path in self.paths):
            self.paths = [parse_image_path(file, LOW_LIGHT_SYNONYMS) for file in image_files]

    @property
    def has_pairs(self) -> bool:
        """Whether there are both inputs and ground truth."""
        return {"input", "truth"} <= {path.role for path in self.paths}

    @property
    def splits(self) -> set[str]:
        """The splits that have an input, ground truth or guide; "" for images that state none."""
        return {path.split for path in self.paths if path.role in _PAIR_ROLES}

    def describe_images(self) -> str:
        """Return the number of images in each directory, for a message."""
        counts = Counter(_get_directory(path) or "the directory itself" for path in self.paths)
        descriptions = [f"{count} in {directory}" for directory, count in counts.items()]
        return format_truncated_list(descriptions) or "no images"

    def list_unassigned_paths(self) -> list[str]:
        """Return the inputs, ground truth and guides whose path states no split."""
        return [
            path.file.path for path in self.paths if path.role in _PAIR_ROLES and not path.split
        ]

    def create_split(self, split: str, name: str) -> Split:
        """Return the pairs whose paths state `split`, as a split called `name`.

        Raises:
            ValidationError: If an image has no partner or several, or lies among pairs without
                stating its role.
        """
        paths = [path for path in self.paths if path.split == split]
        paired = [path for path in paths if path.role in _PAIR_ROLES]
        groups, problems = _group_paths(paired, bare=False)
        if problems:
            groups, problems = _group_paths(paired, bare=True)
        directories = set(map(_get_directory, paired))
        unused = [path for path in paths if not path.role]
        if strays := [path.file.path for path in unused if _get_directory(path) in directories]:
            problems.append(
                f"{format_truncated_list(strays)} lie among the pairs, and are named like neither "
                "an input nor a truth; rename or move them"
            )
        if unknown := self._list_unknown_pairs(split):
            problems.append(
                f"{format_truncated_list(unknown)} form pairs, and are broken links or in an "
                "unknown format; save them as PNG, or move them"
            )
        if problems:
            problems = [*problems[:_MAX_PROBLEM_COUNT], LAYOUTS]
            raise ValidationError(f"the pairs of {name} are not clear", problems)
        notes = [UNUSED_MASKS_NOTE] if any(path.role == "mask" for path in paths) else []
        if unused:
            names = format_truncated_list(sorted({_get_directory(path) or "." for path in unused}))
            notes.append(f"the images in {names} are neither inputs nor truths, and were not used")
        result = replace(create_split(name, self._create_cases(groups, name)), notes=tuple(notes))
        return self._apply_labels(result, split)

    def _list_unknown_pairs(self, split: str) -> list[str]:
        """Return the files of `split` that are no images, but are named like input and truth."""
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for file in list_unknown_files(self.files):
            if (path := parse_image_path(file, LOW_LIGHT_SYNONYMS)).split == split:
                groups[path.bare_key.casefold()][path.role] = file.path
        pairs = (group for group in groups.values() if {"input", "truth"} <= group.keys())
        return [path for group in pairs for path in group.values()]

    def _create_cases(self, groups: dict[str, dict[str, File]], split_name: str) -> list[Case]:
        keys = list(groups)
        find_depth = create_depth_finder(self.files)
        cases = []
        for key, name, scene in zip(
            keys, shorten_paths(keys), list_scene_directories(keys), strict=True
        ):
            pictures = {role: Picture(file) for role, file in groups[key].items()}
            cases.append(
                Case(
                    name,
                    truth=pictures["truth"],
                    input=pictures["input"],
                    guide=pictures.get("guide"),
                    # Another split's directory of the same name need not show the same scene.
                    scene=f"{split_name}/{scene}" if scene else None,
                    depth=find_depth(pictures["input"]),
                )
            )
        return cases

    def _apply_labels(self, result: Split, split: str) -> Split:
        """Apply the split's own `labels.csv`, or else one that covers all splits."""
        tables = defaultdict(list)
        for file in filter(is_labels_file, self.files):
            tables[parse_image_path(file).split].append(file)
        is_shared = bool(split) and not tables[split]
        return apply_labels(result, tables[split] or tables[""], Lighting(), is_shared)


def _get_directory(path: ImagePath) -> str:
    return path.file.path.rpartition("/")[0]


def _group_paths(
    paths: Sequence[ImagePath], bare: bool
) -> tuple[dict[str, dict[str, File]], list[str]]:
    """Return the files by key and role, and the problems. `bare` ignores affixes such as `_gt`."""
    groups: dict[str, dict[str, File]] = defaultdict(dict)
    spellings: dict[str, str] = {}
    problems = []
    for path in paths:
        key = path.bare_key if bare else path.key
        group = groups[spellings.setdefault(key.casefold(), key)]
        if (other := group.setdefault(path.role, path.file)) is not path.file:
            problems.append(
                f"{other.path} and {path.file.path} could both be the {path.role}; keep one"
            )
    for role in dict.fromkeys(["input", "truth", *(path.role for path in paths)]):
        incomplete = [
            next(iter(group.values())).path for group in groups.values() if role not in group
        ]
        if incomplete:
            problems.append(
                f"{len(incomplete)} images have no {role} of the same name: "
                f"{format_truncated_list(incomplete)}"
            )
    return groups, problems
