"""Merges runs that differ only in their seed into one entry."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from relightbench.ranking.types import Entry
from relightbench.scoring.results import Item, Result
from relightbench.utils.hashing import hash_strings

SEED_KEYS = ("seed", "inference_seed")
# These keys of `Result.training` depend on the seed, or on the machine that the seed ran on.
_SEED_DEPENDENT_KEYS = (
    *SEED_KEYS,
    "name",
    "hardware",
    "stage_steps",
    "extended_from",
    "clamped_fraction",
)


def merge_seeds(entries: Sequence[Entry]) -> list[Entry]:
    """Replace each set of seeds by its mean, at the index of its first run.

    A seed that occurs twice starts another entry.
    """
    groups_by_recipe: dict[object, list[list[Entry]]] = {}
    for index, entry in enumerate(entries):
        seed = _get_seed(entry.result)
        is_mergeable = entry.result.scores and seed is not None
        recipe = _identify_recipe(entry.result) if is_mergeable else index
        groups = groups_by_recipe.setdefault(recipe, [])
        for group in groups:
            if all(_get_seed(member.result) != seed for member in group):
                group.append(entry)
                break
        else:
            groups.append([entry])
    return [
        group[0] if len(group) == 1 else _average_entries(group)
        for groups in groups_by_recipe.values()
        for group in groups
    ]


def _get_seed(result: Result) -> str | None:
    """Return the training and inference seeds as a string that sorts numerically, or None."""
    seeds = [str(result.training[key]).zfill(20) for key in SEED_KEYS if key in result.training]
    return " ".join(seeds) or None


def _get_label(result: Result) -> str:
    return str(result.training.get("name") or re.sub(r"[-/]seed\d+$", "", result.name))


def _identify_recipe(result: Result) -> str:
    """Return a key that is equal for results that differ only in their seed."""
    training = sorted(
        (key, repr(value))
        for key, value in result.training.items()
        if key not in _SEED_DEPENDENT_KEYS
    )
    return repr([result.signature, _get_label(result), training])


def _average_entries(entries: list[Entry]) -> Entry:
    entries = sorted(entries, key=lambda entry: _get_seed(entry.result) or "")
    results = [entry.result for entry in entries]
    first = results[0]
    item_lists = (result.items for result in results)
    items = [_average_items(seed_items) for seed_items in zip(*item_lists, strict=False)]
    runtimes = [result.runtime_seconds for result in results if result.runtime_seconds is not None]
    mean = replace(
        first,
        name=_get_label(first),
        scores={
            key: fmean(result.scores[key] for result in results)
            for key in first.scores
            if all(key in result.scores for result in results)
        },
        items=items,
        notes=list(dict.fromkeys(note for result in results for note in result.notes)),
        runtime_seconds=fmean(runtimes) if runtimes else None,
        training=_merge_training(results),
        cost=_merge_costs(results),
        predictions_hash=hash_strings(result.predictions_hash for result in results),
    )
    is_stored = any(entry.stored for entry in entries)
    return replace(entries[0], result=mean, seeds=results, stored=is_stored)


def _merge_training(results: Sequence[Result]) -> dict[str, Any]:
    """Return the first seed's record, with the worst clamping of any seed."""
    records = [result.training for result in results]
    if fractions := list(filter(None, (record.get("clamped_fraction") for record in records))):
        return records[0] | {"clamped_fraction": max(fractions)}
    return records[0]


def _merge_costs(results: Sequence[Result]) -> dict[str, Any]:
    """Return the first seed's costs, with the mean time and all hardware that it was taken on."""
    timed = [result.cost for result in results if result.cost.get("seconds") is not None]
    if not timed:
        return results[0].cost
    hardware = dict.fromkeys(str(cost.get("hardware")) for cost in timed)
    seconds = fmean(cost["seconds"] for cost in timed)
    return timed[0] | {"seconds": seconds, "hardware": " and ".join(hardware)}


def _average_items(items: Sequence[Item]) -> Item:
    """Average the numbers that all `items` have; other values are those of the first."""
    mean = {}
    for key in items[0]:
        if all(key in item for item in items):
            values = [item[key] for item in items]
            is_numeric = all(isinstance(value, int | float) for value in values)
            mean[key] = fmean(values) if is_numeric else values[0]
    return mean
