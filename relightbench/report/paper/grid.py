"""Arranges the entries and quoted rows of a paper's table, and computes each cell."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from relightbench.errors import RelightbenchError
from relightbench.io.text_tables import format_number
from relightbench.metrics.registry import MetricSpec
from relightbench.ranking.recipes import get_network_size
from relightbench.ranking.selection import Selection
from relightbench.ranking.significance import SignificanceTester
from relightbench.ranking.types import Entry, Table
from relightbench.ranking.uncertainty import SIGNIFICANCE_LEVEL
from relightbench.report.paper.citations import QuotedRow, normalise_name
from relightbench.report.paper.costs import COST_SPECS, OPERATION_COUNT_KEYS, get_cost
from relightbench.report.paper.labels import find_varied_settings, get_settings, list_remarks
from relightbench.report.paper.quotes import QuotedSection

_CUSTOMARY_COLUMNS = ("psnr", "ssim", "lpips", "mps")  # in the order that papers print them
_MAX_DEFAULT_COLUMN_COUNT = 4


@dataclass(frozen=True)
class Value:
    """One number as it is printed, with its marks."""

    text: str
    deviation: str = ""
    rank: int = 0  # 1 for the best, 2 for the second, and otherwise 0
    is_insignificant: bool = False  # It is the best, but a paired test does not confirm it.
    gap: str = ""  # of a quoted value: the local result minus it
    size: tuple[int, int] | None = None  # of FLOPs and MACs: where they were counted


@dataclass
class Row:
    """One method. The keys of `values` are the index of a column group and a column's key."""

    name: str
    is_typed: bool  # whether the user typed the name, so that it may be raw LaTeX
    section: QuotedSection | None = None  # None for a local result
    values: dict[tuple[int, str], Value] = field(default_factory=dict)
    remarks: dict[int, list[str]] = field(default_factory=dict)  # for each group that it is in
    entries: dict[int, Entry] = field(default_factory=dict)


@dataclass(frozen=True)
class ColumnGroup:
    """The columns of one benchmark."""

    table: Table
    heading: str
    identifier: str  # in the CSV
    specs: dict[str, MetricSpec]


@dataclass(frozen=True)
class Grid:
    """Everything that a paper's table shows, in no particular format."""

    groups: list[ColumnGroup]
    rows: list[Row]
    setting_keys: list[str]  # the columns of an ablation

    def iter_values(self, *keys: str) -> Iterator[Value]:
        """Yield the values of the columns `keys`, or of all columns if none is given."""
        for row in self.rows:
            yield from (value for (_, key), value in row.values.items() if key in (keys or [key]))

    def get_setting(self, row: Row, key: str) -> list[object]:
        """Return the distinct values of the setting `key` among the runs of `row`."""
        values = (get_settings(entry.result).get(key) for entry in row.entries.values())
        return list({repr(value): value for value in values if value is not None}.values())


def create_column_groups(
    tables: Sequence[Table], columns: str | Sequence[str] | None
) -> list[ColumnGroup]:
    """Return a group for each table, with those of `columns` that all of its entries have.

    Raises:
        RelightbenchError: If no table has one of `columns`, or a table has none of them.
    """
    available = [
        {key: cost.spec for key, cost in COST_SPECS.items()}
        | {key: table.columns[key] for key in (*table.metrics, *table.diagnostics)}
        for table in tables
    ]
    known = list(dict.fromkeys(key for specs in available for key in specs))
    known.sort(key=lambda key: key in COST_SPECS)
    requested = None
    if columns is not None:
        names = [
            name.strip() for name in (columns.split(",") if isinstance(columns, str) else columns)
        ]
        requested = [name if name in known else name.lower() for name in names]
        if unknown := [key for key in requested if key not in known]:
            raise RelightbenchError(
                f"these entries have no column {unknown[0]!r}; they have {', '.join(known)}"
            )
    benchmark_counts = Counter(table.entries[0].result.benchmark for table in tables)
    groups = []
    for table, specs in zip(tables, available, strict=True):
        result = table.entries[0].result
        is_repeated = benchmark_counts[result.benchmark] > 1
        heading = _format_heading(table, is_repeated)
        keys = [key for key in requested or _select_default_columns(table) if key in specs]
        if not keys:
            raise RelightbenchError(
                f"the entries on {heading} have none of these columns; add one of "
                f"{', '.join(table.metrics)}"
            )
        identifier = f"{result.benchmark} {result.split}" if is_repeated else result.benchmark
        groups.append(ColumnGroup(table, heading, identifier, {key: specs[key] for key in keys}))
    return groups


def build_grid(
    selection: Selection,
    groups: list[ColumnGroup],
    sections: Sequence[QuotedSection],
    *,
    ablation: bool,
    seed: int,
) -> Grid:
    """Return a row for each name in `selection`, followed by the quoted rows of `sections`.

    Raises:
        RelightbenchError: If `ablation` is set and the runs differ in no setting.
    """
    setting_keys = find_varied_settings(selection.tables) if ablation else []
    if ablation and not setting_keys:
        raise RelightbenchError("--ablation needs runs whose settings differ, and these do not")
    rows = {name: Row(name, is_typed=name in selection.labels) for name in selection.names}
    for index, group in enumerate(groups):
        table = group.table
        tester = SignificanceTester(table.scenes, seed, table.aggregates_only)
        for entry in table.entries:
            row = rows[entry.result.name]
            row.entries[index] = entry
            row.remarks[index] = list_remarks(entry.result, table, setting_keys)
        for key, spec in group.specs.items():
            for name, value in _compute_column(table, key, spec, tester).items():
                rows[name].values[index, key] = value
    quoted_rows = [row for section in sections for row in _build_quoted_rows(section, groups)]
    return Grid(groups, [*rows.values(), *quoted_rows], setting_keys)


def _format_heading(table: Table, with_split: bool) -> str:
    result = table.entries[0].result
    if result.benchmark == "pairs":  # The name of its split starts with that of the data.
        heading = result.split
    else:
        heading = (table.benchmark and table.benchmark.title) or result.benchmark
        heading = f"{heading}, {result.split}" if with_split else heading
    return f"{heading}, synthetic" if result.synthetic else heading


def _select_default_columns(table: Table) -> list[str]:
    if table.metrics[0] in _CUSTOMARY_COLUMNS:
        return [key for key in _CUSTOMARY_COLUMNS if key in table.metrics]
    return table.metrics[:_MAX_DEFAULT_COLUMN_COUNT]


def _get_number(table: Table, entry: Entry, key: str) -> float | None:
    if key in entry.result.scores:
        return entry.result.scores[key]
    if key in COST_SPECS:
        return get_cost(entry.result, key)
    mean: float | None = table.get_diagnostics(entry)[key]["mean"]
    return mean


def _compute_column(
    table: Table, key: str, spec: MetricSpec, tester: SignificanceTester
) -> dict[str, Value]:
    """Return each entry's value by name. Values that print alike share their rank."""
    numbers = [
        (entry, number)
        for entry in table.entries
        if (number := _get_number(table, entry, key)) is not None
    ]
    leading = []
    if spec.direction and len(numbers) > 1:
        rounded = {round(number, spec.decimals) for _, number in numbers}
        leading = sorted(rounded, reverse=spec.direction > 0)[:2]
    values = {}
    for entry, number in numbers:
        rounded_number = round(number, spec.decimals)
        rank = leading.index(rounded_number) + 1 if rounded_number in leading else 0
        rivals = [rival for rival, _ in numbers if rival is not entry]
        p_values = (tester.compute_difference(entry, rival, key).p_value for rival in rivals)
        is_tiny_cost = key in COST_SPECS and 0 < number < 10**-spec.decimals
        values[entry.result.name] = Value(
            text=_format_one_digit(number)
            if is_tiny_cost
            else format_number(number, spec.decimals),
            deviation=format_number(entry.compute_seed_deviation(key), spec.decimals),
            rank=rank,
            is_insignificant=rank == 1
            and table.has_item_values(key)
            and any(p_value is None or p_value >= SIGNIFICANCE_LEVEL for p_value in p_values),
            size=get_network_size(entry.result) if key in OPERATION_COUNT_KEYS else None,
        )
    return values


def _format_one_digit(number: float) -> str:
    """Format a positive `number` with one significant digit and no exponent."""
    return f"{Decimal(f'{number:.1g}'):f}"


def _build_quoted_rows(section: QuotedSection, groups: Sequence[ColumnGroup]) -> list[Row]:
    """Join the rows of `section` that have the same name and remarks across benchmarks."""
    rows: dict[object, Row] = {}
    for index, quoted in section.rows:
        row = rows.setdefault(
            (quoted.name, quoted.remarks), Row(quoted.name, section.is_typed, section)
        )
        row.remarks[index] = list(quoted.remarks)
        table = groups[index].table
        local_entry = _find_same_method(quoted, table)
        for key, spec in groups[index].specs.items():
            if (number := quoted.values.get(key)) is None:
                continue
            gap = ""
            if local_entry and spec.direction and number.is_finite():
                local_number = _get_number(table, local_entry, key)
                if local_number is not None:
                    gap = f"{local_number - float(number):+z.{spec.decimals}f}"
            deviation = f"{quoted.deviations[key]:f}" if key in quoted.deviations else ""
            text = f"{number:f}" if number.is_finite() else "inf"
            row.values[index, key] = Value(text, deviation, gap=gap)
    return list(rows.values())


def _find_same_method(quoted: QuotedRow, table: Table) -> Entry | None:
    """Return the only local entry whose label, or else whose method, is the quoted one."""
    if not (name := normalise_name(quoted.name)):
        return None
    entries = [entry for entry in table.entries if normalise_name(entry.result.name) == name] or [
        entry
        for entry in table.entries
        if normalise_name(str(entry.result.training.get("method", ""))) == name
    ]
    return entries[0] if len(entries) == 1 else None
