"""Reads the rows of a `--cite` file, and converts their numbers to the units of the table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from pathlib import Path

from relightbench.errors import RelightbenchError
from relightbench.io.files import File, FileError
from relightbench.io.tables import HeadedTable, find_header, read_table_candidates
from relightbench.io.text_tables import FORMULA_PREFIXES
from relightbench.metrics.registry import MetricSpec
from relightbench.report.paper.costs import COST_SPECS

SOURCE_PREFIX = "Quoted from: "
SETTING_PREFIX = "setting:"  # of the ablation columns in a table's CSV

_MAX_FILE_BYTES = 2**20
_TEXT_COLUMNS = {
    **dict.fromkeys(["name", "method", "methods", "entry", "model", "label"], "name"),
    **dict.fromkeys(["source", "citation", "reference"], "source"),
    **dict.fromkeys(["benchmark", "dataset"], "benchmark"),
    **dict.fromkeys(["remarks", "remark", "notes", "note"], "remarks"),
}
# A table's CSV has these beside its values. They describe that table, and are not carried over.
_DERIVED_COLUMN = re.compile(r"seeds|.+_(mark|gap|size)")
_SUMMARY_NAME = re.compile(r"(grand|sub)?(total|sum|average|avg|mean|median)s?")
_MISSING_VALUES = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "nan")
_NUMBER = r"[+-]?(?:\d[\d.,]*|[.,]\d+)(?:e[+-]?\d{1,2})?|inf"
_VALUE = re.compile(
    rf"(?P<value>{_NUMBER})(?:\s*(?:±|\+/?-)\s*(?P<deviation>{_NUMBER}))?\s*(?P<unit>[^\W\d]+|%|)",
    re.IGNORECASE,
)
_GROUPED_DIGITS = r"[+-]?[1-9]\d{{0,2}}(\{0}\d{{3}})+"  # formatted with the separator
_MIN_PLAIN_PARAMETER_COUNT = 100_000  # Nobody writes this many thousands or millions.


@dataclass(frozen=True)
class QuotedRow:
    """A method's values on one benchmark, with the digits that their source prints."""

    name: str
    source: str
    values: dict[str, Decimal]
    deviations: dict[str, Decimal] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    benchmark: str = ""


def normalise_name(name: str) -> str:
    """Return `name` without case, punctuation, LaTeX citations or a bracketed suffix."""
    return re.sub(r"\\cite.*|[(\[].*|[\W_]", "", name.casefold())


def read_cited_rows(path: Path, specs: Mapping[str, MetricSpec]) -> list[QuotedRow]:
    """Read a table with a name column and any of the columns `specs`.

    Args:
        path: A CSV or similar file, typed by hand or written by `table`.
        specs: Every score and cost that a column may hold.

    Raises:
        RelightbenchError: If a column or unit is unknown, a number is ambiguous or out of range, or
            a row is not a method's.
    """
    parser = _CitationParser(specs)
    try:
        candidates = read_table_candidates(File(path.parent, path.name), _MAX_FILE_BYTES)
        if (table := find_header(candidates, parser.parse_header)) is None:
            raise FileError("needs a header with name and a score or cost, such as name,psnr,ssim")
        return parser.parse_rows(table)
    except FileError as error:
        raise RelightbenchError(f"{path} {error}") from error


class _CitationParser:
    def __init__(self, specs: Mapping[str, MetricSpec]) -> None:
        self._specs = specs
        self._keys_by_name = {
            normalise_name(name): key
            for key, spec in specs.items()
            for name in (
                spec.heading,
                key,
                *(COST_SPECS[key].synonyms if key in COST_SPECS else ()),
            )
        }
        self._headings: dict[str, str] = {}
        self._decimal_marks: set[str] = set()

    def parse_header(self, headings: list[str]) -> list[str] | None:
        """Return the column of each heading, or None if `headings` is not the header."""
        columns = list(map(self._identify_column, headings))
        if "name" not in columns or not set(columns) & self._specs.keys():
            return None
        for heading, column in zip(headings, columns, strict=True):
            if column is None:
                raise FileError(
                    f"has the unknown column {heading!r}; remove it, or name it after a score, "
                    f"{', '.join(COST_SPECS)}, source, benchmark or remarks"
                )
        return [column or "" for column in columns]

    def parse_rows(self, table: HeadedTable) -> list[QuotedRow]:
        """Return a row for each line of `table`."""
        self._headings = dict(zip(table.columns, table.headings, strict=True))
        self._decimal_marks = {
            mark
            for _, cells in table.rows
            for key in cells.keys() & self._specs.keys()
            if (match := _match_value(cells[key])) and (mark := _find_decimal_mark(match[1]))
        }
        rows: dict[object, QuotedRow] = {}
        for line_number, cells in table.rows:
            row = self._parse_row(cells, line_number)
            if rows.setdefault((row.name, row.source, row.benchmark, row.remarks), row) is not row:
                raise FileError(
                    f"has {row.name!r} again on line {line_number}; keep one row, or tell them "
                    "apart by name or source"
                )
        return list(rows.values())

    def _identify_column(self, heading: str) -> str | None:
        """Return the key of the column, "" for one to ignore, or None for an unknown one."""
        lowered = heading.lower()
        key, _, suffix = lowered.rpartition("_")
        if lowered.startswith(SETTING_PREFIX):
            return heading
        if suffix in ("deviation", "unit") and normalise_name(key) in self._keys_by_name:
            return f"{self._keys_by_name[normalise_name(key)]}_{suffix}"
        name, _ = _split_heading(heading)
        if column := self._keys_by_name.get(name) or _TEXT_COLUMNS.get(name):
            return column
        return "" if not heading or _DERIVED_COLUMN.fullmatch(lowered) else None

    def _parse_row(self, cells: dict[str, str], line_number: int) -> QuotedRow:
        cells = {column: _unescape_formula(text) for column, text in cells.items()}
        if not (name := cells["name"]):
            raise FileError(f"has no name on line {line_number}")
        if _SUMMARY_NAME.fullmatch(normalise_name(name)):
            raise FileError(
                f"has the summary row {name!r} on line {line_number}; remove it, or rename it if "
                "it is a method"
            )
        values = {}
        deviations = {}
        for key in (key for key in cells if key in self._specs):
            if cells[key].lower() in _MISSING_VALUES:
                continue
            try:
                values[key], deviation = self._parse_value(key, cells)
            except ValueError as error:
                raise FileError(
                    f"has {cells[key]!r} in the column {self._headings[key]!r} on line "
                    f"{line_number}; {error}"
                ) from None
            if deviation is not None:
                deviations[key] = deviation
        if not values:
            raise FileError(f"has no score for {name!r} on line {line_number}")
        settings = [
            f"{column[len(SETTING_PREFIX) :]}={text}"
            for column, text in cells.items()
            if column.lower().startswith(SETTING_PREFIX) and text
        ]
        return QuotedRow(
            name=name,
            source=cells.get("source", "").removeprefix(SOURCE_PREFIX),
            values=values,
            deviations=deviations,
            remarks=tuple(filter(None, [cells.get("remarks"), *settings])),
            benchmark=cells.get("benchmark", ""),
        )

    def _parse_value(self, key: str, cells: dict[str, str]) -> tuple[Decimal, Decimal | None]:
        """Return the value and standard deviation of `key`, in the unit of the table's column."""
        if not (match := _match_value(cells[key])):
            raise ValueError("write a number, or - if there is none")
        value = self._parse_number(match["value"])
        deviation_text = match["deviation"] or cells.get(f"{key}_deviation")
        deviation = self._parse_number(deviation_text) if deviation_text else None
        stated_units = [
            match["unit"],
            cells.get(f"{key}_unit"),
            _split_heading(self._headings[key])[1],
        ]
        scales = {self._get_scale(key, unit) for unit in stated_units if unit}
        if len(scales) > 1:
            raise ValueError("its unit contradicts that of the column")
        scale = scales.pop() if scales else self._get_default_scale(key, value)
        spec = self._specs[key]
        value = _rescale(value, scale, spec.decimals)
        is_valid_infinity = key not in COST_SPECS and spec.direction > 0
        if not spec.minimum <= value <= spec.maximum or (
            value.is_infinite() and not is_valid_infinity
        ):
            raise ValueError(
                f"{spec.heading} is from {spec.minimum:g} to {spec.maximum:g}, so correct it or "
                "state the unit, such as (%)"
            )
        return value, None if deviation is None else _rescale(deviation, scale, spec.decimals)

    def _parse_number(self, text: str) -> Decimal:
        """Parse `text`; the other numbers of the file decide whether "1,234" has a decimal mark."""
        mark = _find_decimal_mark(text)
        if mark is None:
            marks = self._decimal_marks or ({"."} if "." in text else set())
            if len(marks) != 1 or ("." in text and "," in marks):
                raise ValueError(
                    f"that could be {text.replace(',', '.')} or {re.sub('[.,]', '', text)}, so "
                    "write it without a thousands separator, or with another number of decimals"
                )
            mark = min(marks)
        separator = "." if mark == "," else ","
        whole, decimal_mark, fraction = text.partition(mark or ".")
        if re.fullmatch(_GROUPED_DIGITS.format(separator), whole):
            whole = whole.replace(separator, "")
        try:
            number = Decimal(f"{whole}.{fraction}" if decimal_mark else whole)
        except InvalidOperation:
            number = Decimal("nan")
        if number.is_nan() or (mark == "," and "." in whole):
            raise ValueError("write a number, or - if there is none")
        return number

    def _get_scale(self, key: str, unit: str) -> Decimal:
        """Return the factor from `unit` to the unit of the table's column `key`."""
        spec = self._specs[key]
        if cost_spec := COST_SPECS.get(key):
            target = cost_spec.units[cost_spec.unit]
            scales = {name: size / target for name, size in cost_spec.units.items()}
        elif key.endswith("psnr"):
            scales = {"dB": Decimal(1)}
        else:
            scales = {"%": Decimal("0.01")} if spec.maximum == 1 else {}
        for name, scale in scales.items():
            if name.casefold() == unit.casefold():
                return scale
        known = f"; use {', '.join(scales)}" if scales else "; remove it"
        raise ValueError(f"{unit!r} is not a unit of {key}{known}")

    def _get_default_scale(self, key: str, value: Decimal) -> Decimal:
        if (cost_spec := COST_SPECS.get(key)) is None:
            return Decimal(1)
        if key == "parameters" and value >= _MIN_PLAIN_PARAMETER_COUNT:
            return 1 / cost_spec.units[cost_spec.unit]
        raise ValueError(f"state its unit in the heading, as in {cost_spec.spec.heading!r}")


def _split_heading(heading: str) -> tuple[str, str]:
    """Return the normalised name and the unit of a heading such as "Time (s)" or "GFLOPs"."""
    heading = re.sub(r"\(\s*[↑↓]\s*\)|[↑↓]", "", heading).strip()
    name, unit = heading, ""
    if match := re.fullmatch(r"(.+?)\s*(?:[(\[](.+)[)\]]|/\s*(\w+)|(%))", heading):
        name = match[1]
        unit = re.sub(r"(/|per )\s*(image|img)$", "", match[2] or match[3] or match[4]).strip()
    name = re.sub(r"[\W_]", "", name.casefold())
    if match := re.fullmatch(r"([kmgt])(flops|macs)", name):
        # A second, different unit makes the pair an unknown one.
        return match[2], match[1] if unit.lower() in ("", match[1]) else f"{match[1]} {unit}"
    return name, unit


def _match_value(text: str) -> re.Match[str] | None:
    """Match a cell, which may have a typographic minus, "∞", or spaces between digit groups."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("∞", "inf")
    if grouped := re.match(r"[1-9]\d{0,2}(\s\d{3})+(?!\d)", text):
        text = "".join(grouped[0].split()) + text[grouped.end() :]
    return _VALUE.fullmatch(text)


def _find_decimal_mark(text: str) -> str | None:
    """Return the decimal mark that `text` must have: "" for none, or None if it is ambiguous."""
    marks = re.findall("[.,]", text)
    if not marks:
        return ""
    if len(set(marks)) == 1 and re.fullmatch(_GROUPED_DIGITS.format(marks[0]), text):
        return None if len(marks) == 1 else {".": ",", ",": "."}[marks[0]]
    return str(marks[-1])


def _rescale(value: Decimal, scale: Decimal, decimals: int) -> Decimal:
    """Multiply by `scale`. A power of ten keeps the digits; any other rounds to `decimals`."""
    if scale.normalize().as_tuple().digits == (1,):
        return value.scaleb(scale.adjusted())
    return Decimal(f"{value * scale:.{decimals}f}")


def _unescape_formula(text: str) -> str:
    """Remove the apostrophe that `format_csv` puts before text that looks like a formula."""
    return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA_PREFIXES) else text
