"""Loads the result tables that the papers on a benchmark print."""

import csv
from collections import defaultdict
from dataclasses import replace
from typing import cast

from relightbench.benchmarks.registry import find_benchmark, list_benchmark_names
from relightbench.data.benchmark import Benchmark
from relightbench.errors import RelightbenchError
from relightbench.metrics.registry import METRIC_SPECS, compute_mps
from relightbench.ranking.types import Entry, Leaderboard, Role, Table, assign_ranks
from relightbench.scoring.results import Result


def load_published_leaderboard(
    track: int | None = None, normalised: bool = False, benchmark: str | Benchmark | None = None
) -> Leaderboard:
    """Load the published tables of one benchmark, or of all if none is named.

    Args:
        track: The AIM 2020 track.
        normalised: Whether to divide SSIM and 1 - LPIPS by the best entry's before computing MPS.
        benchmark: The benchmark or its name, in place of `track`.

    Raises:
        RelightbenchError: If the benchmark has no published rows.
    """
    if track or benchmark:
        benchmarks = [find_benchmark(benchmark, track)]
    else:
        benchmarks = list(map(find_benchmark, list_benchmark_names()))
    tables = [table for selected in benchmarks for table in load_published_tables(selected)]
    if not tables:
        raise RelightbenchError(f"no published rows come with {benchmarks[0].name}")
    for table in tables:
        if normalised and "mps" in table.metrics:
            _normalise_mps(table)
    return Leaderboard(tables)


def load_published_tables(benchmark: Benchmark) -> list[Table]:
    """Return a ranked table for each source and split among the published rows of `benchmark`."""
    if benchmark.published is None:
        return []
    groups = defaultdict(list)
    for row in csv.DictReader(benchmark.published.read_text(encoding="utf-8").splitlines()):
        if row["benchmark"] == benchmark.name:
            groups[row["source"], row["split"]].append(_parse_row(row, benchmark))
    return [
        _build_table(benchmark, source, split, entries)
        for (source, split), entries in groups.items()
    ]


def has_unknown_variants(table: Table) -> bool:
    """Return whether the published `table` has SSIM or LPIPS, whose variants no source states."""
    return bool({"ssim", "lpips", "mps"} & set(table.metrics))


def _build_table(benchmark: Benchmark, source: str, split: str, entries: list[Entry]) -> Table:
    title = f"{benchmark.title or benchmark.name}, {split} split, as published in {source}"
    table = Table(title, "", list(entries[0].result.metric_specs), entries, benchmark=benchmark)
    assign_ranks(table)
    table.findings = [
        f"{entry.result.name} was merged with another entry, so it has no overall rank."
        for entry in entries
        if entry.role == "merged"
    ]
    if not {"mps", "loss"} & set(table.metrics):
        heading = table.columns[table.metrics[0]].heading
        table.findings.append(f"The source gives no ranks; the rows are ranked by {heading}.")
    if has_unknown_variants(table):
        table.findings.append("The SSIM variant and the LPIPS network of these rows are unknown.")
    table.findings += list_published_caveats(table)
    return table


def list_published_caveats(table: Table) -> list[str]:
    """Return the caveats that the rows of the published `table` come with."""
    return list(filter(None, (entry.result.readme.get("caveat") for entry in table.entries)))


def _parse_row(row: dict[str, str], benchmark: Benchmark) -> Entry:
    role = cast(Role, row.get("role") or "entry")
    has_method = row.get("method", "") not in ("", row["entry"]) and role != "reference"
    printed_scores = {key: row[key] for key in METRIC_SPECS if row.get(key)}
    result = Result(
        name=f"{row['entry']} ({row['method']})" if has_method else row["entry"],
        track=benchmark.task.number,
        scores={key: float(text) for key, text in printed_scores.items()},
        benchmark=benchmark.name,
        ranked_by=benchmark.ranked_by,
        readme=row,
        split=row["split"],
        runtime_seconds=float(row["runtime_s"]) if row.get("runtime_s") else None,
    )
    extra_inputs = list(filter(None, row.get("extra_input", "").split("; ")))
    return Entry(result, role=role, printed_scores=printed_scores, extra_inputs=extra_inputs)


def _normalise_mps(table: Table) -> None:
    previous_ranks = {entry.result.name: entry.rank for entry in table.entries}
    competitors = [entry.result for entry in table.entries if entry.role != "reference"]
    best_ssim = max(result.scores["ssim"] for result in competitors)
    best_lpips = min(result.scores["lpips"] for result in competitors)
    for entry in table.entries:
        scores = entry.result.scores
        mps = compute_mps(scores["ssim"] / best_ssim, 1 - (1 - scores["lpips"]) / (1 - best_lpips))
        entry.result = replace(entry.result, scores=scores | {"mps": mps})
        del entry.printed_scores["mps"]
    assign_ranks(table)
    table.title += ", with MPS normalised"
    moved = [
        entry.result.name
        for entry in table.entries
        if entry.rank != previous_ranks[entry.result.name]
    ]
    if moved:
        table.findings.append(f"Normalising changes the rank of {', '.join(moved)}.")
    else:
        table.findings.append("Normalising changes no rank.")
