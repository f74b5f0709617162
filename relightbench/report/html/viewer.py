"""The data from which the report's script compares two entries on one case."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from relightbench.data.cases import Picture
from relightbench.io.images import Size
from relightbench.io.text_tables import escape_unprintable, format_number
from relightbench.ranking.types import Entry, Table
from relightbench.report.html.image_store import ImageStore
from relightbench.report.predictions import get_case_metric, get_prediction_scores, open_predictions
from relightbench.utils.parallel import map_in_threads

MAX_IMAGE_COUNT = 5000
_CASE_ROLES = ("input", "guide", "truth")
_QUANTILES = {"best": 0, "median": 0.5, "worst": 1}


def build_viewer_data(table: Table, store: ImageStore) -> dict[str, Any] | None:
    """Add the images of `table` to `store`, and describe them for `viewer.js`.

    Returns:
        None if the table has no images that may be shown. Otherwise `cases`, each with its name
        and size, and `sources`: the entries, then the input, guide and ground truth, each with a
        file name for each case. An entry also has its `scores`, and in `quantiles` the indices of
        its best, median and worst cases in the whole split.
    """
    if table.aggregates_only or table.split is None or not table.split.cases[0].truth:
        return None
    cases = table.split.cases
    entries = [
        entry
        for entry in table.entries
        if entry.predictions or (entry.role == "reference" and not entry.stored)
    ]
    metric = get_case_metric(table)
    quantiles = [_find_quantile_cases(table, entry, metric) if metric else {} for entry in entries]
    quantile_indices = [index for indices in quantiles for index in indices.values()]
    max_case_count = max(1, MAX_IMAGE_COUNT // (len(entries) + len(_CASE_ROLES)))
    common_indices = _select_common_cases(len(cases), quantile_indices, max_case_count)
    shown_indices = sorted({*common_indices, *quantile_indices})
    allow_private = table.entries[0].result.private

    def store_pictures(pictures: Mapping[int, Picture | None], sizes: dict[int, Size]) -> list[str]:
        return map_in_threads(
            lambda index: store.add(pictures.get(index), sizes.get(index), allow_private),
            shown_indices,
        )

    role_sources = []
    for role in _CASE_ROLES:
        pictures = {index: getattr(cases[index], role) for index in shown_indices}
        if any(pictures.values()):
            role_sources.append({"name": f"The {role}", "files": store_pictures(pictures, {})})
    truth_files = zip(shown_indices, role_sources[-1]["files"], strict=True)
    truth_sizes = {index: store.read_size(name) for index, name in truth_files if name}

    entry_sources = []
    for entry, entry_quantiles in zip(entries, quantiles, strict=True):
        with ExitStack() as stack:
            predictions = open_predictions(table, entry, stack)
            indices = {*common_indices, *entry_quantiles.values()}
            files = store_pictures(
                {index: predictions.get(cases[index].name) for index in indices}, truth_sizes
            )
        items = get_prediction_scores(entry)
        name = escape_unprintable(entry.result.name)
        entry_sources.append(
            {
                "name": f"{name} (first seed)" if entry.seeds else name,
                "files": files,
                "scores": metric
                and [format_number(items[index][metric]) for index in shown_indices],
                "quantiles": {
                    label: shown_indices.index(index) for label, index in entry_quantiles.items()
                },
            }
        )
    return {
        "cases": [
            {"name": escape_unprintable(cases[index].name), "size": truth_sizes.get(index, (1, 1))}
            for index in shown_indices
        ],
        "sources": [*entry_sources, *role_sources],
        "metric": metric and escape_unprintable(table.columns[metric].heading),
        "omitted_count": len(cases) - len(common_indices),
    }


def _find_quantile_cases(table: Table, entry: Entry, metric: str) -> dict[str, int]:
    """Return the indices of the best, median and worst cases of `entry` by `metric`."""
    direction = table.columns[metric].direction
    scores = [item[metric] for item in get_prediction_scores(entry)]
    order = sorted(range(len(scores)), key=lambda index: -direction * scores[index])
    return {label: order[round(level * (len(order) - 1))] for label, level in _QUANTILES.items()}


def _select_common_cases(
    case_count: int, preferred_indices: Sequence[int], max_count: int
) -> Collection[int]:
    """Return at most `max_count` case indices: the preferred ones, then evenly spaced others."""
    selected = list(dict.fromkeys(preferred_indices))[:max_count]
    remaining = sorted(set(range(case_count)) - set(selected))
    count = min(len(remaining), max_count - len(selected))
    return [*selected, *(remaining[step * len(remaining) // count] for step in range(count))]
