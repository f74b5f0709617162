"""The predicted images of an entry, for the outputs that show them."""

from contextlib import ExitStack

from relightbench.data.cases import Picture
from relightbench.ranking.types import Entry, Table
from relightbench.scoring.results import Item
from relightbench.scoring.submission import Submission, open_submission


def open_predictions(table: Table, entry: Entry, stack: ExitStack) -> dict[str, Picture]:
    """Return the predictions of `entry` by case name. They are readable until `stack` closes."""
    assert table.split
    assert table.benchmark
    path = entry.predictions
    submission = open_submission("", path, stack, entry.match) if path else Submission("", None)
    return submission.match_pictures(table.split, table.benchmark)[0]


def get_prediction_scores(entry: Entry) -> list[Item]:
    """Return the per-case scores of those predictions, which are from the entry's first seed."""
    return (entry.seeds[0] if entry.seeds else entry.result).items


def get_case_metric(table: Table) -> str | None:
    """Return the metric that orders cases: the first with a direction and a value for each."""
    metrics = (metric for metric in table.metrics if table.columns[metric].direction)
    for metric in filter(table.has_item_values, metrics):
        if all(metric in entry.result.items[0] for entry in table.entries):
            return metric
    return None
