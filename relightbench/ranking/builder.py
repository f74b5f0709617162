"""Groups scored entries into tables, ranks them and attaches their uncertainty."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from relightbench.metrics.registry import DIAGNOSTIC_SPECS
from relightbench.ranking.entries import EntryCollection
from relightbench.ranking.findings import format_title, iter_findings
from relightbench.ranking.significance import SignificanceTester
from relightbench.ranking.types import Entry, Leaderboard, Table, assign_ranks, find_shared_metrics
from relightbench.scoring.results import Result
from relightbench.scoring.signature import get_comparable_signature
from relightbench.scoring.submission import deduplicate_names


def build_leaderboard(
    collection: EntryCollection, *, diagnostics: bool, aggregates_only: bool | None, seed: int
) -> Leaderboard:
    """Build a ranked table for each signature in `collection`.

    Args:
        collection: The scored and the rejected entries.
        diagnostics: Whether tables include the diagnostics that their entries have.
        aggregates_only: Whether to hide per-item values; None hides those of private splits.
        seed: The seed of the resampling.
    """

    def is_aggregates_only(results: Sequence[Result]) -> bool:
        if aggregates_only is None:
            return any(result.private for result in results)
        return aggregates_only

    tables = []
    for signature, entries in _group_by_signature(collection):
        renaming_notices = _deduplicate_entry_names(entries)
        results = [entry.result for entry in entries]
        ranking_key = find_shared_metrics(results)[0]
        keys = [key for result in results for key in result.metric_specs]
        table = Table(
            title="",
            signature=signature,
            metrics=list(dict.fromkeys([ranking_key, *keys])),
            entries=entries,
            split=collection.splits.get(signature),
            aggregates_only=is_aggregates_only(results),
            benchmark=collection.benchmarks.get(results[0].benchmark),
        )
        table.title = format_title(table)
        if diagnostics:
            table.diagnostics = [
                key for key in DIAGNOSTIC_SPECS if any(key in result.items[0] for result in results)
            ]
        assign_ranks(table)
        _flag_identical_entries(entries)
        _add_uncertainty(table, seed)
        table.findings += renaming_notices
        tables.append(table)

    failed = []
    for result in (entry.result for entry in collection.entries if not entry.result.scores):
        benchmark = collection.benchmarks.get(result.benchmark)
        if benchmark and is_aggregates_only([result]):
            # Problems name missing items, and the name of a ground truth may hold its labels.
            problems = list(map(benchmark.lighting.strip_labels, result.problems))
            result = replace(result, problems=problems)
        failed.append(result)
    return Leaderboard(tables, failed, collection.skipped)


def _group_by_signature(collection: EntryCollection) -> list[tuple[str, list[Entry]]]:
    """Return the scored entries with their references, by benchmark and then largest first."""
    groups = defaultdict(list)
    for entry in collection.entries:
        if entry.result.scores:
            groups[get_comparable_signature(entry.result.signature)].append(entry)
    for reference in collection.references:
        if not (group := groups.get(reference.result.signature)):
            continue
        if not any(entry.role == "reference" for entry in group):
            group.append(reference)
        elif reference.result.name == "random":  # A run of `random` is a single draw.
            reference.set_name("random (expected)")
            group.append(reference)
    return sorted(groups.items(), key=lambda item: (item[1][0].result.benchmark, -len(item[1])))


def _deduplicate_entry_names(entries: list[Entry]) -> list[str]:
    """Make the names unique, and return a sentence on each ranked entry that was renamed."""
    entries.sort(key=lambda entry: entry.role == "reference")
    ranked_names = {entry.result.name.casefold() for entry in entries if entry.role != "reference"}
    for entry in entries:
        if entry.role == "reference" and entry.result.name.casefold() in ranked_names:
            entry.set_name(f"built-in {entry.result.name}")
    sentences = []
    names = deduplicate_names([entry.result.name for entry in entries])
    for entry, name in zip(entries, names, strict=True):
        if name != entry.result.name and entry.role != "reference":
            sentences.append(
                f"Several entries are named {entry.result.name}; a later one is listed as {name}."
            )
        entry.set_name(name)
    return sentences


def _flag_identical_entries(entries: Sequence[Entry]) -> None:
    names_by_hash = defaultdict(list)
    for entry in entries:
        names_by_hash[entry.result.predictions_hash].append(entry.result.name)
    for entry in entries:
        names = names_by_hash[entry.result.predictions_hash]
        entry.identical_to = [name for name in names if name != entry.result.name]


def _add_uncertainty(table: Table, seed: int) -> None:
    """Set the intervals and rank ranges of the entries, and the findings that follow from them."""
    tester = SignificanceTester(table.scenes, seed, table.aggregates_only)
    for entry in table.entries:
        for key in (*table.metrics, *table.diagnostics):
            if interval := tester.compute_interval(entry, key, table.columns[key]):
                entry.intervals[key] = interval
    ranked = [entry for entry in table.entries if entry.rank]
    key = table.metrics[0]
    if ranked and table.has_item_values(key):
        rank_ranges = tester.compute_rank_ranges(ranked, key, table.columns[key].direction)
        for entry, rank_range in zip(ranked, rank_ranges, strict=True):
            entry.rank_range = rank_range
    if ranked:
        table.findings += iter_findings(table)
