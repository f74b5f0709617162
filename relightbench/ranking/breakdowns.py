"""Scores by light and tag, and confusion matrices. Both reveal labels, so neither is aggregate."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from relightbench.data.lighting import Lighting
from relightbench.data.matching import sort_naturally
from relightbench.ranking.types import Record, Table
from relightbench.scoring.results import TAG_PREFIX, Item, Result


def compute_breakdown(table: Table) -> Iterator[Record]:
    """Yield mean scores for each entry and each value of a tag in which the items differ.

    A record has "name", "by" (the tag), "class" (its value), "items" (the count) and the scores.
    """
    if table.aggregates_only or not table.signature:
        return
    keys = list(filter(table.has_item_values, (*table.metrics, *table.diagnostics)))
    light_labels = [label for labels in table.lighting.aspects.values() for label in labels]
    for entry in table.entries:
        groups: dict[str, dict[str, list[Item]]] = defaultdict(lambda: defaultdict(list))
        for item in entry.result.items:
            for tag, label in _get_tags(item, table).items():
                groups[tag][label].append(item)
        for tag, items_by_label in groups.items():
            if len(items_by_label) < 2:
                continue
            for label in dict.fromkeys([*light_labels, *sort_naturally(items_by_label)]):
                if items := items_by_label.get(label):
                    means = {key: _compute_mean(items, key) for key in keys}
                    name = entry.result.name
                    yield {"name": name, "by": tag, "class": label, "items": len(items), **means}


def compute_confusion_matrix(result: Result, aspect: str, lighting: Lighting) -> list[list[int]]:
    """Count items, with a row for each true class of `aspect` and a column for each estimate."""
    counts = Counter(
        tuple(lighting.get_tags(item[key]).get(aspect) for key in ("light", "estimate"))
        for item in result.items
    )
    classes = lighting.aspects[aspect]
    return [[counts[target, estimate] for estimate in classes] for target in classes]


def iter_confusion_records(table: Table) -> Iterator[Record]:
    """Yield a record for each cell of each entry's confusion matrices."""
    for result in get_estimator_results(table):
        for aspect, classes in table.lighting.aspects.items():
            matrix = compute_confusion_matrix(result, aspect, table.lighting)
            for target, counts in zip(classes, matrix, strict=True):
                for estimate, count in zip(classes, counts, strict=True):
                    yield {
                        "name": result.name,
                        "aspect": aspect,
                        "truth": target,
                        "estimate": estimate,
                        "count": count,
                    }


def get_estimator_results(table: Table) -> list[Result]:
    """Return the results whose confusion matrices may be shown."""
    if table.aggregates_only:
        return []
    results = (entry.result for entry in table.entries)
    return [result for result in results if result.items and "estimate" in result.items[0]]


def _get_tags(item: Item, table: Table) -> dict[str, str]:
    tags = {
        key.removeprefix(TAG_PREFIX): str(value)
        for key, value in item.items()
        if key.startswith(TAG_PREFIX)
    }
    target_prefix = "true" if table.task.estimates_light else "target"
    for prefix, key in (("source", "source_light"), (target_prefix, "light")):
        if key in item:
            light_tags = table.lighting.get_tags(str(item[key]))
            tags |= {f"{prefix} {aspect}": label for aspect, label in light_tags.items()}
    return tags


def _compute_mean(items: list[Item], key: str) -> float | None:
    values = [item[key] for item in items if item.get(key) is not None]
    return fmean(values) if values else None
