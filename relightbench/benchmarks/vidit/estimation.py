"""Pairs tables of lights with cases: the ground truth and submissions of the estimation task."""

from collections.abc import Sequence

from relightbench.benchmarks.vidit.labels import LightRow, read_light_table
from relightbench.benchmarks.vidit.lights import LIGHTS_BY_NAME, parse_labelled_name, strip_labels
from relightbench.data.cases import Case, Split, merge_marks
from relightbench.data.lighting import Estimates
from relightbench.data.matching import match_names, sort_naturally
from relightbench.data.truth import index_pictures, is_table_file
from relightbench.errors import ValidationError, format_truncated_list
from relightbench.io.files import File


def read_light_truth(files: Sequence[File], name: str) -> Split:
    """Return the split `name` from the one table in `files`, or from images named by their light.

    Raises:
        ValidationError: If there are several tables, or labels are missing or invalid.
    """
    subject = f"the truth {name}"
    tables = list(filter(is_table_file, files))
    if len(tables) > 1:
        paths = format_truncated_list([file.path for file in tables])
        raise ValidationError(f"{subject} cannot be used", [f"it holds several tables: {paths}"])
    if tables:
        return read_truth_table(tables[0], name)
    pictures = index_pictures(files, subject)
    labels = {stem: parse_labelled_name(stem) for stem in pictures}
    if unlabelled := [stem for stem, label in labels.items() if label is None]:
        problem = (
            f"{format_truncated_list(unlabelled)}: give a table, or name each image like "
            "Image239_4500_E.png"
        )
        raise ValidationError(f"{subject} has no labels", [problem])
    cases = (
        Case(stem, input=pictures[stem], light=label[1], scene=label[0])
        for stem, label in labels.items()
        if label
    )
    return Split(name, tuple(cases))


def read_truth_table(file: File, name: str) -> Split:
    """Return the split `name` whose labels are the rows of `file`.

    Raises:
        ValidationError: If a row is invalid or repeats an image.
    """
    rows, problems = read_light_table(file)
    first_lines: dict[str, int] = {}
    for row in rows:
        if row.name and (first := first_lines.setdefault(row.name.casefold(), row.line)) < row.line:
            problems.append(f"{file.path}: lines {first} and {row.line} both hold {row.name}")
    if problems:
        raise ValidationError(f"the truth {name} cannot be used", problems)
    cases = {case.name: case for case in map(_create_case, rows, range(len(rows)))}
    return Split(
        name,
        tuple(cases[key] for key in sort_naturally(cases)),
        mark=merge_marks(*(row.cells.get("origin", "") for row in rows)),
        has_case_names=rows[0].name is not None,
        label_files=(file,),
    )


def _create_case(row: LightRow, index: int) -> Case:
    return Case(
        row.name or f"row{index + 1:06d}",
        light=row.light,
        source_light=LIGHTS_BY_NAME.get(row.cells.get("sourcelight", "")),
        scene=row.cells.get("scene") or None,
    )


def read_estimates(split: Split, files: Sequence[File]) -> Estimates:
    """Return the light that the one table in `files` gives for each case of `split`."""
    tables = list(filter(is_table_file, files))
    if len(tables) != 1:
        paths = format_truncated_list([file.path for file in tables or files])
        return Estimates(problems=[f'track 2 takes one table, saved as "CSV UTF-8"; found {paths}'])
    try:
        rows, problems = read_light_table(tables[0])
    except ValidationError as error:
        return Estimates(problems=error.problems)
    has_names = rows[0].name is not None and split.has_case_names
    estimates = _pair_by_name(split, rows) if has_names else _pair_by_position(split, rows)
    estimates.problems[:0] = problems
    if estimates.problems:
        estimates.lights.clear()
    return estimates


def _pair_by_name(split: Split, rows: list[LightRow]) -> Estimates:
    names = [case.name for case in split.cases]
    candidates = [(row.name or "", f"{row.name} on line {row.line}") for row in rows]
    matches = match_names(names, candidates, strip_labels)
    if matches.problems:
        return Estimates(problems=matches.problems)
    return Estimates([rows[matches.indices[name]].light for name in names], extra=matches.extra)


def _pair_by_position(split: Split, rows: list[LightRow]) -> Estimates:
    problems = []
    if len(rows) != len(split.cases):
        problems.append(
            f"the table has {len(rows)} rows for {len(split.cases)} images; give one row for each"
        )
    names = [row.name for row in rows if row.name] or [case.name for case in split.cases]
    if len(set(names)) < len(names):
        problems.append("the table names an image more than once; keep one row for each")
    elif sorted(names) != sort_naturally(names):
        problems.append(
            "the images' names sort in two ways (as 2 and 10 do), so rows cannot be paired by "
            "position; give both tables the header image,angle,temperature"
        )
    return Estimates(
        lights=[row.light for row in sorted(rows, key=lambda row: row.name or "")],
        problems=problems,
        notes=["rows were paired with images by position, in name order"],
    )
