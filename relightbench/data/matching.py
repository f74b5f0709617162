"""Matches files or table rows to cases by name, never by position."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from relightbench.errors import format_truncated_list

_WORD_PATTERN = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_MAX_NAME_LENGTH = 255
_MAX_DIRECTORY_DEPTH = 12

_NameIndex = dict[str, str]  # normalised stem -> case name


@dataclass(frozen=True)
class Matches:
    """The outcome of `match_names`.

    Attributes:
        indices: The index of the candidate of each case that has exactly one.
        extra: The labels of the candidates that match no case.
        problems: A message for each ambiguous, repeated or missing name.
        has_duplicates: Whether a case has several candidates.
    """

    indices: dict[str, int]
    extra: list[str]
    problems: list[str]
    has_duplicates: bool


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` sorted case-insensitively, with runs of digits compared by value."""

    def compute_key(name: str) -> list[tuple[int, str]]:
        parts = re.split(r"(\d+)", name.casefold())
        return [
            (len(part.lstrip("0")), part.lstrip("0")) if index % 2 else (0, part)
            for index, part in enumerate(parts)
        ]

    return sorted(names, key=compute_key)


def match_names(
    names: Sequence[str],
    candidates: Sequence[tuple[str, str]],
    get_alias: Callable[[str], str] = str,
) -> Matches:
    """Find the one candidate whose path contains each of `names` as whole words.

    Args:
        names: The case names. One that has directories needs them in the path too.
        candidates: For each file or row, its path without extension and its label in messages.
        get_alias: Gives a second spelling of a name, which counts if no other name shares it.
    """
    indexes = _index_names(names, get_alias)
    indices_by_name = defaultdict(list)
    extra = []
    problems = []
    for index, (path, label) in enumerate(candidates):
        contained = _find_names_in_path(path, indexes)
        if len(contained) > 1:
            problems.append(f"{label} could be {' or '.join(contained)}; name it after one")
        elif contained:
            indices_by_name[contained[0]].append(index)
        else:
            extra.append(label)
    for name, indices in indices_by_name.items():
        if len(indices) > 1:
            labels = format_truncated_list([candidates[index][1] for index in indices])
            problems.append(f"{name} is there more than once ({labels}); keep one")
    if missing := [name for name in names if name not in indices_by_name]:
        problems.append(
            f"{len(missing)} of {len(names)} items are missing; add {', '.join(missing)}"
        )
        if extra:
            problems.append(
                f"these match no item: {', '.join(extra)}; name each like its input, such as "
                f"{missing[0]}, and check the benchmark and split"
            )
    unique = {name: indices[0] for name, indices in indices_by_name.items() if len(indices) == 1}
    return Matches(unique, extra, problems, has_duplicates=len(unique) < len(indices_by_name))


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents as combining characters.


def _index_names(names: Sequence[str], get_alias: Callable[[str], str]) -> dict[str, _NameIndex]:
    """Return an index of the names and their unique aliases for each directory."""
    aliases = {name: get_alias(name) for name in names}
    counts = Counter(alias.casefold() for alias in aliases.values())
    spellings = [(alias, name) for name, alias in aliases.items() if counts[alias.casefold()] == 1]
    spellings += [(name, name) for name in names]
    indexes: dict[str, _NameIndex] = {}
    for spelling, name in spellings:
        directory, _, stem = _normalize_unicode(spelling).casefold().rpartition("/")
        indexes.setdefault(directory, {})[stem] = name
    return indexes


def _find_names_in_path(path: str, indexes: dict[str, _NameIndex]) -> list[str]:
    """Return the names in the stem of `path`, under the longest run of its directories with any."""
    *directories, stem = path.split("/")
    if indexes.keys() == {""}:
        directories = []
    directories = [
        _normalize_unicode(directory).casefold()
        for directory in directories[-_MAX_DIRECTORY_DEPTH:]
    ]
    for length in range(len(directories), -1, -1):
        for start in range(len(directories) - length, -1, -1):
            index = indexes.get("/".join(directories[start : start + length]))
            if index and (names := _find_names_in_stem(stem, index)):
                return names
    return []


def _find_names_in_stem(stem: str, index: _NameIndex) -> list[str]:
    """Return the names that `stem` contains as whole words: photo30 is not in photo301."""
    stem = _normalize_unicode(stem)[:_MAX_NAME_LENGTH]
    if stem.casefold() in index:
        return [index[stem.casefold()]]
    words = [match.span() for match in _WORD_PATTERN.finditer(stem)]
    spans = {
        (start, end)
        for position, (start, _) in enumerate(words)
        for _, end in words[position:]
        if stem[start:end].casefold() in index
    }
    outermost = [
        (start, end)
        for start, end in sorted(spans)
        if not any(left <= start and end <= right for left, right in spans - {(start, end)})
    ]
    return list(dict.fromkeys(index[stem[start:end].casefold()] for start, end in outermost))
