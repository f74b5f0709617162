"""Reads tables and text lists whose rows name the files of each pair."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from relightbench.data.cases import Case, Picture, Split, merge_marks
from relightbench.data.naming import (
    LOW_LIGHT_SYNONYMS,
    ROLE_AND_MASK_SYNONYMS,
    SPLIT_SYNONYMS,
    list_scene_directories,
    parse_image_path,
    shorten_paths,
    split_words,
    strip_image_suffix,
    unify_spellings,
)
from relightbench.data.root import create_split
from relightbench.data.truth import UNUSED_MASKS_NOTE
from relightbench.errors import ValidationError, format_truncated_list
from relightbench.io.files import File, FileError
from relightbench.io.tables import TableRow, find_header, read_table_candidates

MAX_TABLE_BYTES = 2**26
_COLUMNS = ROLE_AND_MASK_SYNONYMS | {name: name for name in ("scene", "split", "light", "origin")}
_IGNORED_HEADING_WORDS = ("path", "image", "file", "filename", "name", "id")
_FORMAT_HINT = (
    "write a header with input and truth (and guide, scene or split if you have them), or on each "
    "line the input's path and then the truth's"
)

_Row = dict[str, str]


def read_pair_table(path: Path, name: str) -> dict[str, Split]:
    """Return the pairs in the table at `path`, by the split that their rows name.

    Args:
        path: A table with a header, or a list with two paths on each line.
        name: The name of the split of a table without a `split` column, which has the key "".

    Raises:
        ValidationError: If the table cannot be read, or a row is incomplete or repeated.
    """
    try:
        numbered_rows = _read_rows(File(path.parent, path.name))
    except FileError as error:
        raise ValidationError(f"{path} cannot be used", [f"it {error}"]) from error
    used_columns = {column for _, row in numbered_rows for column, cell in row.items() if cell}
    roles = ["input", "truth", "guide"] if "guide" in used_columns else ["input", "truth"]
    scenes = unify_spellings([row.get("scene", "") for _, row in numbered_rows])
    for (_, row), scene in zip(numbered_rows, scenes, strict=True):
        row["scene"] = scene
        row.update({role: row[role].replace("\\", "/") for role in roles})
    directory = _find_base_directory(path, numbered_rows[0][1]["input"])
    if problems := _check_rows(numbered_rows, roles, used_columns, directory):
        raise ValidationError(f"{path} cannot be used", [format_truncated_list(problems, 5)])
    rows_by_split = defaultdict(list)
    for _, row in numbered_rows:
        rows_by_split[SPLIT_SYNONYMS.get(row.get("split", "").lower(), "")].append(row)
    return {
        split: replace(
            create_split(name, _create_cases(rows, roles, directory, split or name)),
            mark=merge_marks(*(row.get("origin", "") for row in rows)),
            notes=(UNUSED_MASKS_NOTE,) if "mask" in used_columns else (),
        )
        for split, rows in rows_by_split.items()
    }


def is_pair_table(file: File) -> bool:
    """Return whether `file` has the header of a table of pairs, or two paths on each line."""
    try:
        return bool(_read_rows(file))
    except FileError:
        return False


def _parse_header(cells: list[str]) -> list[str] | None:
    headings = (
        "".join(word for word in split_words(cell) if word not in _IGNORED_HEADING_WORDS)
        for cell in cells
    )
    columns = [_COLUMNS.get(heading, "") for heading in headings]
    return columns if {"input", "truth"} <= set(columns) else None


def _is_image_path(cell: str) -> bool:
    return len(strip_image_suffix(cell)) < len(cell)


def _read_rows(file: File) -> list[tuple[int, _Row]]:
    candidates = list(read_table_candidates(file, MAX_TABLE_BYTES))
    if table := find_header(candidates, _parse_header):
        return table.rows
    for rows in candidates:
        if rows and all(sum(map(_is_image_path, cells)) == 2 for _, cells in rows):
            return list(map(_parse_headerless_row, rows))
    raise FileError(f"is not a list of pairs: {_FORMAT_HINT}")


def _parse_headerless_row(row: TableRow) -> tuple[int, _Row]:
    """Take the two paths as input and ground truth, and any other cells as the light."""
    line, cells = row
    source, truth = filter(_is_image_path, cells)
    source_role, truth_role = (
        parse_image_path(File(Path(), path.replace("\\", "/")), LOW_LIGHT_SYNONYMS).role
        for path in (source, truth)
    )
    if source_role != truth_role and (source_role == "truth" or truth_role == "input"):
        raise FileError(
            f"has no header, and on line {line} the truth seems to come first ({source}, then "
            f"{truth}); add a header such as truth,input, or put the input first"
        )
    light = " ".join(cell for cell in cells if cell and not _is_image_path(cell))
    return line, {"input": source, "truth": truth, "light": light}


def _find_base_directory(table: Path, first_path: str) -> Path:
    """Return the table's directory or, for lists kept in a directory of their own, its parent."""
    candidates = [table.parent, table.absolute().parent.parent]
    return next((path for path in candidates if (path / first_path).is_file()), table.parent)


def _check_rows(
    rows: list[tuple[int, _Row]], roles: list[str], used_columns: set[str], directory: Path
) -> list[str]:
    problems = []
    first_lines: dict[tuple[str, ...], int] = {}
    for line, row in rows:
        problems += [
            f"line {line}: the {role} {row[role]!r} is not a file in {directory}"
            for role in roles
            if not (directory / row[role]).is_file()
        ]
        problems += [
            f"line {line}: the {column} is empty; fill it in on every row"
            for column in ("split", "scene")
            if column in used_columns and not row[column]
        ]
        if (split := row.get("split", "")) and split.lower() not in SPLIT_SYNONYMS:
            problems.append(f"line {line}: the split is train, validation or test, not {split!r}")
        if (first := first_lines.setdefault(tuple(row[role] for role in roles), line)) < line:
            problems.append(f"line {line} repeats line {first}; keep one")
    return problems


def _create_cases(rows: list[_Row], roles: list[str], directory: Path, split: str) -> list[Case]:
    """Name a case like its input if that is unique, else like its truth, else like all files."""
    short_names = {role: _shorten_column(rows, role) for role in roles}
    names = [
        "--".join(name.replace("/", "_") for name in row_names)
        for row_names in zip(*short_names.values(), strict=True)
    ]
    for role in ("truth", "input"):
        if len({name.casefold() for name in short_names[role]}) == len(rows):
            names = short_names[role]
    return [
        Case(
            name,
            truth=Picture(File(directory, row["truth"])),
            input=Picture(File(directory, row["input"])),
            guide=Picture(File(directory, row["guide"])) if "guide" in roles else None,
            scene=row.get("scene") or (f"{split}/{scene}" if scene else None),
            tags={"light": row["light"]} if row.get("light") else {},
        )
        for name, scene, row in zip(names, _infer_scenes(rows, short_names), rows, strict=True)
    ]


def _shorten_column(rows: list[_Row], role: str) -> list[str]:
    paths = [File(Path(), row[role]).path_without_suffix for row in rows]
    distinct = list(dict.fromkeys(paths))
    short_names = dict(zip(distinct, shorten_paths(distinct), strict=True))
    return [short_names[path] for path in paths]


def _infer_scenes(rows: list[_Row], short_names: dict[str, list[str]]) -> list[str | None]:
    """Group by the directory of the ground truth, or else by a shared input or ground truth."""
    if any(directories := list_scene_directories([row["truth"] for row in rows])):
        return directories
    for role in ("input", "truth"):
        if max(Counter(short_names[role]).values()) > 1:
            return list(short_names[role])
    return directories
