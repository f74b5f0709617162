"""`compare`: the paired difference between two entries."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io.storage import PathLike
from relightbench.ranking.entries import collect_entries
from relightbench.ranking.findings import describe_single_seeds
from relightbench.ranking.significance import Difference, SignificanceTester
from relightbench.ranking.types import Table, find_shared_metrics
from relightbench.scoring.evaluation import require_valid_result
from relightbench.scoring.options import ScoringKeywords, reject_unknown_keywords
from relightbench.scoring.results import Result
from relightbench.scoring.signature import get_comparable_signature


@dataclass(frozen=True)
class Comparison:
    """Two results and their differences, first minus second."""

    first: Result
    second: Result
    differences: dict[str, Difference]  # the ranking metric first
    # Each item's name and both values of that metric, largest gap first. It is empty for a
    # private split or a set-level metric.
    items: list[tuple[str, float, float]]
    notes: list[str]


def compare(
    first: PathLike,
    second: PathLike,
    *,
    seed: int = 0,
    **options: Unpack[ScoringKeywords],
) -> Comparison:
    """Test the paired difference between two entries.

    Args:
        first: A result, a run, a directory of seeds or a submission.
        second: The same, with the same signature.
        seed: The seed of the resampling.
        **options: The options of `evaluate`.

    Returns:
        The mean difference, its 95% interval and its p-value for each shared score.

    Raises:
        RelightbenchError: If a path holds several entries, an entry is rejected, or the
            signatures differ.
    """
    reject_unknown_keywords("compare", options)
    with ExitStack() as stack:
        entries = collect_entries([Path(first), Path(second)], options, stack).entries
    if len(entries) != 2:
        names = format_truncated_list([entry.result.name for entry in entries])
        raise RelightbenchError(f"compare needs one entry at each path, and these hold {names}")
    left, right = results = [require_valid_result(entry.result) for entry in entries]
    signature = get_comparable_signature(left.signature)
    if signature != get_comparable_signature(right.signature):
        raise RelightbenchError(
            f"their scores are not comparable:\n  {left.signature}\n  {right.signature}"
        )
    is_private = left.private or right.private
    table = Table("", signature, find_shared_metrics(results), entries)
    keys = [key for key in table.metrics if table.columns[key].is_mean or left.is_set_level(key)]
    has_items = table.has_item_values(keys[0]) and not is_private
    tester = SignificanceTester(table.scenes, seed, is_private)
    notes = [
        f"Note on {entry.result.name}: {note}"
        for entry in entries
        for note in (*entry.remarks, *entry.result.get_notes(is_private))
    ]
    return Comparison(
        first=left,
        second=right,
        differences={key: tester.compute_difference(entries[0], entries[1], key) for key in keys},
        items=_sort_items_by_gap(left, right, keys[0]) if has_items else [],
        notes=notes + describe_single_seeds(entries),
    )


def _sort_items_by_gap(first: Result, second: Result, key: str) -> list[tuple[str, float, float]]:
    pairs = zip(first.items, second.items, strict=True)
    items = [(left["name"], left[key], right[key]) for left, right in pairs]
    return sorted(items, key=lambda item: -abs(item[1] - item[2]))
