"""What the names of files and directories say about their split, role and scene."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from relightbench.io import images
from relightbench.io.files import File

SPLIT_SYNONYMS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
ROLE_SYNONYMS = {
    **dict.fromkeys(["input", "inputs", "inp", "in", "low", "lq", "source"], "input"),
    **dict.fromkeys(["target", "targets", "gt", "high", "hq", "truth", "groundtruth"], "truth"),
    **dict.fromkeys(["guide", "guides"], "guide"),
}
ROLE_AND_MASK_SYNONYMS = ROLE_SYNONYMS | dict.fromkeys(["mask", "masks"], "mask")
# LOL-v2 calls its ground truth "normal". Elsewhere that word means surface normals.
LOW_LIGHT_SYNONYMS = ROLE_AND_MASK_SYNONYMS | {"normal": "truth"}

_SUFFIX_PATTERN = re.compile(r"(?P<rest>.+)[_ .-](?P<word>[a-z]+)", re.IGNORECASE)
_PREFIX_PATTERN = re.compile(r"(?P<word>[a-z]+)(?:[_ .-]|(?=\d))(?P<rest>.+)", re.IGNORECASE)


@dataclass(frozen=True)
class ImagePath:
    """What the path of an image states. `split` and `role` are empty where it states none.

    Attributes:
        file: The image.
        split: "train", "validation" or "test".
        role: "input", "truth", "guide" or "mask".
        key: Its path without the extension and the directories that state a split or role.
        bare_key: `key` without a prefix or suffix that repeats its role, as in `20_gt`.
    """

    file: File
    split: str
    role: str
    key: str
    bare_key: str


def split_words(name: str) -> list[str]:
    """Return the lower-case words of `name`, with "ground truth" as the one word "gt"."""
    return re.split(r"[_ .-]+", re.sub(r"ground[_ -]truth", "gt", name.lower()))


def parse_image_path(file: File, roles: Mapping[str, str] = ROLE_AND_MASK_SYNONYMS) -> ImagePath:
    """Return the split and role of `file`, given the role that each word of `roles` means.

    A directory counts only if all its words name a split or role, and the nearest one wins, but
    `test/input/train` is a scene of the test split. The suffix of the file name gives the role
    where no directory does.
    """
    split = role = ""
    directories = []
    for directory in file.path.split("/")[:-1]:
        words = split_words(directory)
        stated = next((SPLIT_SYNONYMS[word] for word in words if word in SPLIT_SYNONYMS), split)
        is_scene = split and role and stated != split
        if not is_scene and all(word in roles or word in SPLIT_SYNONYMS for word in words):
            split = stated
            role = next((roles[word] for word in words if word in roles), role)
        else:
            directories.append(directory)
    if not role and (match := _SUFFIX_PATTERN.fullmatch(file.stem)):
        role = roles.get(match["word"].lower(), "")
    key, bare_key = (
        "/".join([*directories, stem]) for stem in (file.stem, _strip_role(file.stem, role))
    )
    return ImagePath(file, split, role, key, bare_key)


def strip_role_affixes(names: Sequence[str], role: str) -> list[str]:
    """Return `names` without the word for `role` that all of them have, as in `20_gt` or `low20`.

    They are returned unchanged if one lacks such a word, or if two would become equal.
    """
    stripped = []
    for name in names:
        directory, slash, stem = name.rpartition("/")
        if (bare_stem := _strip_role(stem, role)) == stem:
            return list(names)
        stripped.append(directory + slash + bare_stem)
    return stripped if len({name.casefold() for name in stripped}) == len(names) else list(names)


def _strip_role(stem: str, role: str) -> str:
    for pattern in (_SUFFIX_PATTERN, _PREFIX_PATTERN):
        match = pattern.fullmatch(stem)
        if match and LOW_LIGHT_SYNONYMS.get(match["word"].lower()) == role:
            return match["rest"]
    return stem


def strip_image_suffix(path: str) -> str:
    """Return a path from a table cell with forward slashes and without an image's extension."""
    path = path.replace("\\", "/")
    stem, dot, suffix = path.rpartition(".")
    return stem if (dot + suffix).lower() in images.SUFFIXES else path


def unify_spellings(labels: Sequence[str]) -> list[str]:
    """Give the typed `labels` that have the same `get_label_key` one spelling."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(get_label_key(label), _normalize_label(label)) for label in labels]


def get_label_key(label: str) -> str:
    """Return a key that is equal for labels that differ only in case, spacing or Unicode form."""
    return _normalize_label(label).casefold()


def _normalize_label(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).split())


def shorten_paths(paths: Sequence[str]) -> list[str]:
    """Return the last component of each path or, if those repeat, all but the common prefix."""
    stems = [path.rpartition("/")[2] for path in paths]
    is_unique = len({stem.casefold() for stem in stems}) == len(stems)
    return stems if is_unique else _strip_common_directories(paths)


def list_scene_directories(paths: Sequence[str]) -> list[str | None]:
    """Return the directory of each path below the one that holds them all, or None for that."""
    return [path.rpartition("/")[0] or None for path in _strip_common_directories(paths)]


def _strip_common_directories(paths: Sequence[str]) -> list[str]:
    components = [path.split("/") for path in paths]
    depth = 0
    while components and all(
        len(parts) > depth + 1 and parts[depth] == components[0][depth] for parts in components
    ):
        depth += 1
    return ["/".join(part for part in parts[depth:] if part.strip(".")) for parts in components]
