"""Assigns published and cited rows to the benchmarks of a paper's table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from relightbench.errors import RelightbenchError
from relightbench.metrics.registry import DIAGNOSTIC_SPECS, METRIC_SPECS
from relightbench.ranking.published import (
    has_unknown_variants,
    list_published_caveats,
    load_published_tables,
)
from relightbench.ranking.types import Table
from relightbench.report.paper.citations import QuotedRow, read_cited_rows
from relightbench.report.paper.costs import COST_SPECS
from relightbench.scoring.signature import Signature


@dataclass
class QuotedSection:
    """The rows from one source, each with the index of the table that it belongs beside."""

    source: str
    rows: list[tuple[int, QuotedRow]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_unknown_variants: bool = False
    is_typed: bool = False  # whether its text is the user's own, which may be raw LaTeX


def load_published_sections(tables: Sequence[Table]) -> list[QuotedSection]:
    """Return the rows that were published on the benchmark and split of any of `tables`.

    Raises:
        RelightbenchError: If there are none.
    """
    sections: dict[str, QuotedSection] = {}
    reasons = []
    for index, table in enumerate(tables):
        result = table.entries[0].result
        split = result.split.rpartition("/")[2].removesuffix(".zip")
        if result.synthetic or result.training.get("limit"):
            subject = "synthetic scenes" if result.synthetic else "a subset of the split"
            reasons.append(
                f"these scores are on {subject}, so no published row can stand beside them"
            )
            continue
        reasons.append(
            f"no rows were published on {result.split} of {result.benchmark}; `relightbench "
            "leaderboard --published` shows those on other splits"
        )
        for published in load_published_tables(table.benchmark) if table.benchmark else []:
            first = published.entries[0].result
            if split != first.split and not split.endswith(f"{first.split}_gt"):
                continue
            source = first.readme["source"]
            section = sections.setdefault(source, QuotedSection(source))
            section.has_unknown_variants |= has_unknown_variants(published)
            section.notes += list_published_caveats(published)
            for entry in published.entries:
                values = {key: Decimal(text) for key, text in entry.printed_scores.items()}
                remarks = tuple(entry.extra_inputs)
                row = QuotedRow(entry.result.name, source, values, remarks=remarks)
                section.rows.append((index, row))
    if not sections:
        raise RelightbenchError("; ".join(dict.fromkeys(reasons)))
    return list(sections.values())


def load_cited_sections(
    path: Path, tables: Sequence[Table], identifiers: Sequence[Sequence[str]]
) -> list[QuotedSection]:
    """Return the rows of the `--cite` file `path`, by source.

    Args:
        path: The file.
        tables: One for each benchmark of the paper's table.
        identifiers: For each table, the names by which the `benchmark` column may refer to it.

    Raises:
        RelightbenchError: If the file cannot be read, or a row fits no table or several.
    """
    specs = METRIC_SPECS | DIAGNOSTIC_SPECS | {key: cost.spec for key, cost in COST_SPECS.items()}
    for table in tables:
        specs |= table.columns
    sections: dict[str, QuotedSection] = {}
    for row in read_cited_rows(path, specs):
        indices = [
            index
            for index, names in enumerate(identifiers)
            if not row.benchmark or row.benchmark.casefold() in map(str.casefold, names)
        ]
        if len(indices) != 1:
            stated = f"the benchmark {row.benchmark!r}" if row.benchmark else "no benchmark"
            raise RelightbenchError(
                f"{path} has {stated} for {row.name!r}; its column benchmark must be one of "
                f"{', '.join(names[0] for names in identifiers)}"
            )
        # A table's CSV gives the signature as the source of its own rows.
        is_signature = row.source.startswith("relightbench|")
        source = "an earlier table" if is_signature else row.source or "their papers"
        section = sections.setdefault(source, QuotedSection(source, is_typed=not is_signature))
        section.rows.append((indices[0], row))
        if is_signature:
            section.notes.append(f"Signature of the earlier table: {row.source}")
            is_synthetic = tables[indices[0]].entries[0].result.synthetic
            if Signature.parse(row.source).is_synthetic != is_synthetic:
                raise RelightbenchError(
                    f"{path} has {row.name!r} from another table, and only one of the two tables "
                    "was scored on synthetic scenes"
                )
    return list(sections.values())
