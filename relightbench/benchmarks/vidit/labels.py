"""Reads and writes tables of lights: track 2's submissions and truth, and `labels.csv`."""

import csv
import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from relightbench.benchmarks.vidit.lights import DIRECTIONS, Light, convert_temperature_to_kelvin
from relightbench.data.naming import strip_image_suffix
from relightbench.errors import ValidationError
from relightbench.io.files import File, FileError
from relightbench.io.tables import TableRow, find_header, read_table_candidates

MAX_TABLE_BYTES = 2**24
_HEADINGS = {
    "image": ("image", "name", "file", "filename", "imagename", "id"),
    "angle": ("angle", "direction", "degrees", "azimuth"),
    "temperature": ("temperature", "temp", "kelvin", "colortemperature", "colourtemperature"),
}
_COLUMNS = {heading: column for column, headings in _HEADINGS.items() for heading in headings}
_NUMBER_PATTERN = r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?"
_FORMAT_HINT = (
    "write a header image,angle,temperature, or two bare columns: temperature, then degrees"
)

_Record = tuple[int, dict[str, str]]  # a line number, and the cells by column


@dataclass(frozen=True)
class LightRow:
    """One row of a table. `name` is None if the table has no header."""

    line: int
    name: str | None
    light: Light
    cells: dict[str, str]


def read_light_table(file: File) -> tuple[list[LightRow], list[str]]:
    """Return the rows of `file`, and a message for each problem with their values.

    Raises:
        ValidationError: If `file` is no table of lights.
    """
    try:
        records = _parse_records(list(read_table_candidates(file, MAX_TABLE_BYTES)))
    except FileError as error:
        raise ValidationError(file.path, [f"{file.path} {error}"]) from error
    rows = []
    problems = []
    for line, cells in records:
        light = Light(_parse_angle(cells["angle"]), _parse_kelvin(cells["temperature"]))
        problems += [f"line {line}: {problem}" for problem in _check_row(cells, light)]
        name = strip_image_suffix(cells["image"]).rpartition("/")[2] if "image" in cells else None
        rows.append(LightRow(line, name, Light(light.angle % 360, light.kelvin), cells))
    return rows, [f"{file.path}, {problem}" for problem in _check_units(rows) + problems]


def format_light_table(rows: Iterable[tuple[str, Light, dict[str, str]]]) -> str:
    """Return CSV text with a header, given each image's name, light and further columns."""
    records = [
        {"image": name, "angle": f"{light.angle:.10g}", "temperature": f"{light.kelvin:.10g}"}
        | extra_columns
        for name, light, extra_columns in rows
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _parse_heading(heading: str) -> str:
    """Return the column that `heading` names, ignoring case, spacing and a bracketed unit."""
    letters = re.sub(r"[(\[].*|[^a-z]", "", heading.lower())
    return _COLUMNS.get(letters, letters)


def _parse_header(cells: list[str]) -> list[str] | None:
    columns = list(map(_parse_heading, cells))
    if "image" not in columns and not cells[0]:  # pandas gives its index no heading.
        columns[0] = "image"
    if not set(_HEADINGS) <= set(columns):
        return None
    used = {*_HEADINGS, "scene", "sourcelight", "origin"}
    return [column if column in used else "" for column in columns]


def _parse_records(candidates: list[list[TableRow]]) -> list[_Record]:
    if table := find_header(candidates, _parse_header):
        return table.rows
    for candidate in candidates:
        rows = [(line, list(filter(None, cells))) for line, cells in candidate]
        numeric_count = sum(
            len(cells) == 2 and not math.isnan(sum(map(_parse_number, cells))) for _, cells in rows
        )
        if numeric_count * 2 >= len(rows) > 0:
            return _parse_headerless(rows)
    raise FileError(f"holds no table of lights: {_FORMAT_HINT}")


def _parse_headerless(rows: list[TableRow]) -> list[_Record]:
    # A title has no number in a cell of its own, so a damaged first row is kept and reported.
    is_number = re.compile(rf"nan|{_NUMBER_PATTERN}", re.IGNORECASE).fullmatch
    start = next(index for index, (_, cells) in enumerate(rows) if any(map(is_number, cells)))
    if any(
        {"angle", "temperature"} <= set(map(_parse_heading, cells)) for _, cells in rows[:start]
    ):
        raise FileError(f"has a header without an image column: {_FORMAT_HINT}")
    return [
        (line, {"temperature": cells[0], "angle": ", ".join(cells[1:])})
        for line, cells in rows[start:]
    ]


def _parse_number(text: str, unit_pattern: str = "") -> float:
    """Return the number in `text`, which may have a decimal comma, or NaN if there is none."""
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    match = re.fullmatch(rf"({_NUMBER_PATTERN})\s*(?:{unit_pattern})?", text)
    return float(match[1].replace(",", ".")) if match else math.nan


def _parse_angle(text: str) -> float:
    if text.upper() in DIRECTIONS:
        return Light.named(text, 0).angle
    return _parse_number(text, "°|deg|degrees")


def _is_on_unit_scale(text: str) -> bool:
    """Return whether a temperature is from 0 to 1, allowing a regressor one class beyond."""
    return -0.25 <= _parse_number(text) <= 1.25


def _parse_kelvin(text: str) -> float:
    if _is_on_unit_scale(text):
        return float(convert_temperature_to_kelvin(_parse_number(text)))
    # No temperature is 4.5, so 4,500 and 4 500 can only be kelvin.
    kelvin = _parse_number(re.sub(r"^([2-9])[,\s'](\d{3})\b", r"\1\2", text), "k")
    return kelvin if 1000 <= kelvin <= 12000 else math.nan


def _check_row(cells: dict[str, str], light: Light) -> list[str]:
    angle = cells["angle"]
    temperature = cells["temperature"]
    problems = []
    if cells.get("image") == "":
        problems.append("the image has no name")
    if not -360 <= light.angle <= 720:
        problems.append(f"the angle {angle!r} is neither degrees nor a compass point")
    if math.isnan(light.kelvin):
        problems.append(f"the temperature {temperature!r} is neither from 0 to 1 nor kelvin")
    if problems and not math.isnan(_parse_kelvin(angle)) and abs(_parse_angle(temperature)) <= 360:
        return [f"the angle {angle!r} and temperature {temperature!r} look swapped: {_FORMAT_HINT}"]
    return problems


def _check_units(rows: list[LightRow]) -> list[str]:
    problems = []
    first_lines = {
        _is_on_unit_scale(row.cells["temperature"]): row.line
        for row in reversed(rows)
        if not math.isnan(row.light.kelvin)
    }
    if len(first_lines) > 1:
        problems.append(
            f"mixed units: line {first_lines[True]} has a temperature from 0 to 1 and line "
            f"{first_lines[False]} has kelvin; use one unit"
        )
    magnitudes = [abs(_parse_number(row.cells["angle"])) for row in rows]
    if any(magnitudes) and all(magnitude <= 10 for magnitude in magnitudes):
        problems.append(
            "every angle is within 10 of zero, like radians, class numbers or swapped columns; "
            "give degrees (as 5° if they really are so small)"
        )
    return problems
