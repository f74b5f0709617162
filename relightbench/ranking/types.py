"""The entries and tables of a leaderboard, and the rule that ranks them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import stdev
from typing import TYPE_CHECKING, Any, Literal

from relightbench.data.benchmark import Benchmark, Task, get_task
from relightbench.data.cases import Split
from relightbench.data.lighting import Lighting
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.metrics.registry import DIAGNOSTIC_SPECS, MetricSpec
from relightbench.ranking.recipes import describe_recipe, list_caveats
from relightbench.scoring.results import Result

if TYPE_CHECKING:
    import pandas as pd

TIE_RULE = "Ranks use unrounded scores, and equal scores share the better rank."
REFERENCE_METHODS = ("copy", "random")

# A reference is never ranked. A merged row of a published table is ranked in each metric only.
Role = Literal["entry", "reference", "merged"]
Record = dict[str, object]


@dataclass
class Entry:
    """One row of a table: a result, or the mean of several seeds' results."""

    result: Result
    predictions: Path | None = None  # of the first seed
    role: Role = "entry"
    rank: int | None = None
    rank_range: tuple[int, int] | None = None
    metric_ranks: dict[str, int] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    identical_to: list[str] = field(default_factory=list)
    seeds: list[Result] = field(default_factory=list)  # empty unless there are several
    match: str | None = None  # the --match pattern that selected its predictions
    stored: bool = False  # whether its scores were read from a file
    # Only a published row has these: its scores as its source prints them, and what else it used.
    printed_scores: dict[str, str] = field(default_factory=dict)
    extra_inputs: list[str] = field(default_factory=list)

    @property
    def has_one_seed(self) -> bool:
        """Whether it was trained exactly once, so that its seed variance is unknown."""
        training = self.result.training
        is_trained = training.get("parameters") and training.get("training_set", "none") != "none"
        training_seeds = {str(result.training.get("seed")) for result in self.seeds}
        return bool(is_trained) and len(training_seeds) < 2

    @property
    def remarks(self) -> list[str]:
        """What a leaderboard prints beside its scores."""
        remarks = [f"{len(self.seeds)} seeds"] if self.seeds else []
        remarks += [*self.extra_inputs, *list_caveats(self.result)]
        return [*remarks, "stored score"] if self.stored else remarks

    def set_name(self, name: str) -> None:
        """Rename its result."""
        self.result = replace(self.result, name=name)

    def get_seed_values(self, key: str) -> list[float]:
        """Return each seed's value of the score or diagnostic `key`, where it has one."""
        values = (result.get_value(key) for result in self.seeds)
        return [value for value in values if value is not None]

    def compute_seed_deviation(self, key: str) -> float | None:
        """Return the standard deviation of `key` over seeds, or None without two finite values."""
        values = list(filter(math.isfinite, self.get_seed_values(key)))
        return stdev(values) if len(values) > 1 else None


@dataclass
class Table:
    """Entries with one signature. Once ranked, they are ordered by `metrics[0]`, best first."""

    title: str
    signature: str  # empty for published rows
    metrics: list[str]
    entries: list[Entry]
    diagnostics: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    split: Split | None = None  # None unless its images are available
    aggregates_only: bool = False
    benchmark: Benchmark | None = None  # None unless it is installed

    @property
    def lighting(self) -> Lighting:
        """The benchmark's description of its lights."""
        return self.benchmark.lighting if self.benchmark else Lighting()

    @property
    def task(self) -> Task:
        """The task that the entries were scored on."""
        return get_task(self.entries[0].result.track)

    @cached_property
    def columns(self) -> dict[str, MetricSpec]:
        """The specification of every score that any entry has, and of every diagnostic."""
        return {
            key: spec for entry in self.entries for key, spec in entry.result.metric_specs.items()
        } | DIAGNOSTIC_SPECS

    @cached_property
    def scenes(self) -> list[str]:
        """Each item's scene, from any result that has them; otherwise each item's name."""
        item_lists = [entry.result.items for entry in self.entries]
        items = next((items for items in item_lists if "scene" in items[0]), item_lists[0])
        return [str(item.get("scene", item["name"])) for item in items]

    def has_item_values(self, key: str) -> bool:
        """Return whether `key` is a mean over items, unlike a set-level score such as FID."""
        results = (entry.result for entry in self.entries)
        return self.columns[key].is_mean and not all(result.is_set_level(key) for result in results)

    def get_diagnostics(self, entry: Entry) -> dict[str, dict[str, Any]]:
        """Return the diagnostics of `entry` that this table shows, as `Result.diagnostics` does.

        An aggregates-only table has no `mean` where that would be a single item's value.
        """
        summaries = entry.result.diagnostics if self.diagnostics else {}
        for summary in summaries.values():
            if self.aggregates_only and 0 < summary["not_applicable"] == len(self.scenes) - 1:
                summary["mean"] = None
        return summaries

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a row for each entry, with the columns of `leaderboard.csv`."""
        import pandas as pd  # It is slow to import.

        return pd.DataFrame(self.to_records())

    def to_records(self) -> list[Record]:
        """Return a flat record of unrounded values for each entry."""
        return [self._build_record(entry) for entry in self.entries]

    def _build_record(self, entry: Entry) -> Record:
        result = entry.result
        best_rank, worst_rank = entry.rank_range or (None, None)
        record: Record = {
            "rank": entry.rank,
            "rank_best": best_rank,
            "rank_worst": worst_rank,
            "name": result.name,
            "track": result.track,
            "benchmark": result.benchmark,
            "preset": describe_recipe(result),
            "training_set": result.training.get("training_set"),
            "parameters": result.training.get("parameters"),
        }
        diagnostics = self.get_diagnostics(entry)
        values = result.scores | {key: summary["mean"] for key, summary in diagnostics.items()}
        for key, value in values.items():
            low, high = entry.intervals.get(key, (None, None))
            record |= {key: value, f"{key}_low": low, f"{key}_high": high}
            if entry.seeds:
                record[f"{key}_deviation"] = entry.compute_seed_deviation(key)
            if key in diagnostics:
                record[f"{key}_not_applicable"] = diagnostics[key]["not_applicable"]
            else:
                record[f"{key}_rank"] = entry.metric_ranks.get(key)
        return record | {
            "runtime_seconds": result.runtime_seconds,
            "seeds": len(entry.seeds) or (1 if entry.has_one_seed else None),
            "identical_to": format_truncated_list(entry.identical_to),
            "remarks": ", ".join(entry.remarks),
            "notes": "; ".join(result.get_notes(self.aggregates_only)),
            "table": self.title,
            "signature": result.signature,
        }


@dataclass
class Leaderboard:
    """A table for each signature, and everything that was not ranked."""

    tables: list[Table]
    failed: list[Result] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # files and directories that are not entries


def find_shared_metrics(results: Sequence[Result]) -> list[str]:
    """Return the keys of the scores that all `results` have, the ranking metric first.

    Raises:
        RelightbenchError: If the results differ in their item count, or share no score that has a
            direction.
    """
    if len(item_counts := {len(result.items) for result in results}) > 1:
        raise RelightbenchError(
            f"results with one signature differ in their item count ({sorted(item_counts)}); "
            "score them again"
        )
    specs = results[0].metric_specs
    shared = [key for key in specs if all(key in result.scores for result in results)]
    if not any(specs[key].direction for key in shared):
        raise RelightbenchError(
            "these entries share no score that says which way is better; add a built-in metric, or "
            "set higher_is_better on your function"
        )
    return sorted(shared, key=lambda key: not specs[key].direction)


def compute_ranks(values: Sequence[float], direction: int) -> list[int]:
    """Return the rank of each value, from 1; `direction` is 1 if higher is better, else -1."""
    sort_keys = [-direction * value for value in values]
    ordered = sorted(sort_keys)
    return [1 + bisect_left(ordered, sort_key) for sort_key in sort_keys]


def assign_ranks(table: Table) -> None:
    """Sort `table.entries` by the ranking metric, and set their `rank` and `metric_ranks`."""
    ranking_key = table.metrics[0]
    ranking_direction = table.columns[ranking_key].direction
    table.entries.sort(
        key=lambda entry: (-ranking_direction * entry.result.scores[ranking_key], entry.result.name)
    )
    for key in table.metrics:
        if not (direction := table.columns[key].direction):
            continue
        roles = ("entry",) if key == ranking_key else ("entry", "merged")
        entries = [
            entry for entry in table.entries if entry.role in roles and key in entry.result.scores
        ]
        ranks = compute_ranks([entry.result.scores[key] for entry in entries], direction)
        for entry, rank in zip(entries, ranks, strict=True):
            entry.metric_ranks[key] = rank
    for entry in table.entries:
        entry.rank = entry.metric_ranks.get(ranking_key)
