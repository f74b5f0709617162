"""Collects the entries that a paper shows, with the user's labels and in the user's order."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io.storage import PathLike
from relightbench.metrics.registry import DIAGNOSTIC_SPECS
from relightbench.ranking.entries import EntryCollection, collect_entries
from relightbench.ranking.findings import format_title
from relightbench.ranking.seeds import merge_seeds
from relightbench.ranking.types import Entry, Table, find_shared_metrics
from relightbench.scoring.evaluation import require_valid_result
from relightbench.scoring.options import ScoringKeywords
from relightbench.scoring.signature import Signature, get_comparable_signature
from relightbench.scoring.submission import deduplicate_names

# Labels with one or several paths each, or items of the form "LABEL=PATH" or "PATH".
EntrySelection = Mapping[str, PathLike | Sequence[PathLike]] | Sequence[PathLike] | PathLike


@dataclass(frozen=True)
class Selection:
    """The selected entries, in an unranked table for each benchmark and split."""

    tables: list[Table]
    names: list[str]  # of all entries in the user's order; one name can be in several tables
    labels: set[str]  # the names that the user typed, as opposed to those read from files
    skipped: list[str]


def select_tables(
    selection: EntrySelection, options: ScoringKeywords, stack: ExitStack, with_images: bool = False
) -> Selection:
    """Load or score the selected entries, and group them by signature.

    Args:
        selection: The labels and paths.
        options: The scoring options that the caller set explicitly.
        stack: Keeps archives of the ground truth open.
        with_images: Whether to open each table's split, where it is available.

    Raises:
        RelightbenchError: If an entry is rejected, a label has two entries with one signature, or
            two entries on one split were scored differently.
    """
    merged = EntryCollection()
    # One item for each row and signature. The key of an unlabelled entry is its index.
    groups: dict[tuple[str | int, str], list[Entry]] = defaultdict(list)
    for label, path in _parse_selection(selection):
        needs_split = with_images and not any(merged.splits.values())
        collection = collect_entries([path], options, stack, with_splits=needs_split)
        merged.splits |= collection.splits
        merged.benchmarks |= collection.benchmarks
        merged.skipped += [f"{path}/{name}" for name in collection.skipped]
        for entry in collection.entries:
            signature = get_comparable_signature(require_valid_result(entry.result).signature)
            groups[label or len(groups), signature].append(entry)
    if not groups:
        raise RelightbenchError("give at least one entry, as LABEL=PATH")

    entries = []
    entries_by_signature = defaultdict(list)
    for (key, signature), group in groups.items():
        entries.append(_merge_labelled_entries(key, group) if isinstance(key, str) else group[0])
        entries_by_signature[signature].append(entries[-1])
    tables = [_build_table(*item, merged) for item in entries_by_signature.items()]
    for first, second in combinations(tables, 2):
        if _share_split(first, second):
            raise _create_mismatch_error(first, second)
    return Selection(
        tables=tables,
        names=list(dict.fromkeys(entry.result.name for entry in entries)),
        labels={key for key, _ in groups if isinstance(key, str)},
        skipped=merged.skipped,
    )


def select_entries(
    selection: EntrySelection, options: ScoringKeywords, stack: ExitStack, with_images: bool = False
) -> Table:
    """Return the only table of `select_tables`, or raise `RelightbenchError` if it has several."""
    table, *others = select_tables(selection, options, stack, with_images).tables
    if others:
        raise _create_mismatch_error(table, others[0])
    return table


def _parse_selection(selection: EntrySelection) -> list[tuple[str, Path]]:
    """Return each path with its label, which is "" if it has none."""
    if not isinstance(selection, Mapping):
        return list(map(_split_label, _as_path_list(selection)))
    return [
        (label, Path(path)) for label, paths in selection.items() for path in _as_path_list(paths)
    ]


def _as_path_list(paths: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def _split_label(argument: PathLike) -> tuple[str, Path]:
    """Split "LABEL=PATH" before its longest existing path; both parts may hold an equals sign."""
    parts = os.fspath(argument).split("=")
    splits = [("=".join(parts[:index]), "=".join(parts[index:])) for index in range(len(parts))]
    # Path.exists() raises for an overlong name before Python 3.14, and a label can be long.
    existing = (split for split in splits if os.path.exists(split[1]))  # noqa: PTH110
    label, path = next(existing, splits[:2][-1])
    if not path:
        raise RelightbenchError(f"{os.fspath(argument)!r} has no path; write LABEL=PATH")
    return label, Path(path)


def _merge_labelled_entries(label: str, entries: list[Entry]) -> Entry:
    """Return the one entry of `label`; several must be single seeds of one recipe."""
    if not any(entry.seeds for entry in entries):
        entries = merge_seeds(entries)
    if len(entries) > 1:
        names = format_truncated_list([entry.result.name for entry in entries])
        raise RelightbenchError(
            f"the label {label} needs one entry for each benchmark, and has several that differ in "
            f"more than their seed: {names}"
        )
    entries[0].set_name(label)
    return entries[0]


def _build_table(signature: str, entries: list[Entry], collection: EntryCollection) -> Table:
    names = deduplicate_names([entry.result.name for entry in entries])
    for entry, name in zip(entries, names, strict=True):
        entry.set_name(name)
    results = [entry.result for entry in entries]
    table = Table(
        title="",
        signature=signature,
        metrics=find_shared_metrics(results),
        entries=entries,
        diagnostics=list(DIAGNOSTIC_SPECS) if all(result.diagnostics for result in results) else [],
        split=collection.splits.get(signature),
        aggregates_only=any(result.private for result in results),
        benchmark=collection.benchmarks.get(results[0].benchmark),
    )
    table.title = format_title(table)
    return table


def _share_split(first: Table, second: Table) -> bool:
    left = first.entries[0].result
    right = second.entries[0].result
    has_same_truth = Signature.parse(left.signature).truth == Signature.parse(right.signature).truth
    return left.benchmark == right.benchmark and (left.split == right.split or has_same_truth)


def _create_mismatch_error(first: Table, second: Table) -> RelightbenchError:
    return RelightbenchError(
        f"{first.entries[0].result.name} and {second.entries[0].result.name} were not scored "
        f"alike, so they cannot stand together:\n  {first.signature}\n  {second.signature}"
    )
