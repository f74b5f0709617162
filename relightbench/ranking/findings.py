"""States what a table was scored on, and what its tests allow a reader to conclude."""

from collections.abc import Iterator, Sequence

from relightbench.errors import format_truncated_list
from relightbench.ranking.types import Entry, Table


def format_title(table: Table) -> str:
    """Return a title that names the benchmark, the split and its size."""
    result = table.entries[0].result
    benchmark_title = (table.benchmark and table.benchmark.title) or result.benchmark
    case_count = len(table.scenes)
    size = "1 case" if case_count == 1 else f"{case_count} cases"
    if (scene_count := len(set(table.scenes))) < case_count:
        size += " from 1 scene" if scene_count == 1 else f" from {scene_count} scenes"
    origin = " of synthetic scenes (not VIDIT)" if result.synthetic else ""
    return f'{benchmark_title}, scored on "{result.split}", a set{origin} with {size}'


def iter_findings(table: Table) -> Iterator[str]:
    """Yield sentences on the leaders, the reference row and the limits of a ranked `table`."""
    ranked = [entry for entry in table.entries if entry.rank]
    leaders = [
        entry.result.name for entry in ranked if entry.rank_range and entry.rank_range[0] == 1
    ]
    if len(leaders) > 1:
        yield (
            f"The tests cannot tell which of these {len(leaders)} entries is best: "
            f"{format_truncated_list(leaders)}."
        )
    elif leaders and len(ranked) > 1:
        yield f"The tests leave only {leaders[0]} in first place."
    if not table.has_item_values(key := table.metrics[0]):
        yield f"{table.columns[key].heading} scores a whole set, so it has no interval or test."
    yield _compare_with_reference(table, ranked)
    unshaded = [
        entry.result.name
        for entry in ranked
        if "shading" in entry.intervals and entry.intervals["shading"][0] <= 0
    ]
    if unshaded:
        yield (
            "These entries are not shown to move the light, as their shading interval reaches 0: "
            f"{format_truncated_list(unshaded)}."
        )
    yield from describe_single_seeds(ranked)


def describe_single_seeds(entries: Sequence[Entry]) -> list[str]:
    """Return a sentence that names the entries trained with one seed, if there are any."""
    if not (names := [entry.result.name for entry in entries if entry.has_one_seed]):
        return []
    verb = "was" if len(names) == 1 else "were"
    return [
        f"Seed variance is not included for {format_truncated_list(names)}, which {verb} trained "
        "with one seed."
    ]


def _compare_with_reference(table: Table, ranked: Sequence[Entry]) -> str:
    references = [entry.result for entry in table.entries if entry.role == "reference"]
    if not references:
        return (
            "There is no reference row, because that needs this split's inputs. Give --data or "
            "--inputs."
        )
    # Prefer the computed reference to a run of the same method.
    reference = min(references, key=lambda result: bool(result.training))
    key = table.metrics[0]
    spec = table.columns[key]
    threshold = spec.direction * reference.scores[key]
    better_count = sum(spec.direction * entry.result.scores[key] > threshold for entry in ranked)
    if len(ranked) == 1:
        subject = "the entry does" if better_count else "the entry does not do"
    else:
        verb = "does" if better_count == 1 else "do"
        subject = f"{better_count} of the {len(ranked)} entries {verb}"
    if table.task.estimates_light:
        return f"By {spec.heading}, {subject} better than guessing the light at random."
    return f"By {spec.heading}, {subject} better than returning the input unchanged."
