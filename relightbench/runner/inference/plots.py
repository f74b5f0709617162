"""Draws a run's loss curves and its contact sheet of examples."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from relightbench.data.cases import Case, Picture, Split
from relightbench.io import images, storage
from relightbench.io.contact_sheets import render_contact_sheet
from relightbench.io.files import File
from relightbench.utils.parallel import map_in_threads

WATCHED_PREFIX = "watched "  # marks the terms of a log that are scores and not losses
_EXAMPLE_COUNT = 8
# Each example decodes three images again, which for large photos takes about a second.
_LARGE_PIXEL_COUNT = 8_000_000
_LARGE_EXAMPLE_COUNT = 2
_THUMBNAIL_SIDE = 192
_MAX_PANEL_COLUMNS = 3
_MAX_MARKED_POINTS = 30


def draw_losses(log: Sequence[Mapping[str, Any]], destination: Path) -> None:
    """Write a PNG file with a panel for each stage's losses and for each watched score.

    Args:
        log: Rows with `stage`, `step`, `term` and `value`. Without a finite value, nothing is
            written.
        destination: The file to write.
    """
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in log:
        if not math.isfinite(row["value"]):
            continue
        point = (row["step"], row["value"])
        if row["term"].startswith(WATCHED_PREFIX):
            panels[row["term"]][row["stage"]].append(point)
        else:
            panels[row["stage"]][row["term"]].append(point)
    if not panels:
        return
    column_count = min(_MAX_PANEL_COLUMNS, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((4.5 * column_count, 3.2 * row_count), layout="constrained")
    for index, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, title=title, xlabel="step")
        for label, points in curves.items():
            marker = "." if len(points) < _MAX_MARKED_POINTS else ""
            axes.plot(*zip(*points, strict=True), label=label, marker=marker)
        axes.legend(fontsize="small")
    with storage.stage_output(destination) as temporary_path:
        figure.savefig(temporary_path, dpi=100)


def draw_examples(
    title: str, split: Split, predictions: Path, destination: Path, private: bool
) -> None:
    """Write a PNG file with the input, guide, output and ground truth of up to eight cases.

    Args:
        title: The heading.
        split: The predicted split.
        predictions: The directory that holds a PNG file for each case.
        destination: The file to write.
        private: Whether to leave the ground truth out.
    """
    first_input = split.cases[0].input
    is_large = first_input and first_input.read_pixel_count() > _LARGE_PIXEL_COUNT
    count = _LARGE_EXAMPLE_COUNT if is_large else _EXAMPLE_COUNT
    cases = split.cases[:: max(1, len(split.cases) // count)][:count]
    has_guides = all(case.guide for case in split.cases)

    def get_pictures(case: Case) -> dict[str, Picture]:
        pictures = {
            "input": case.input,
            "guide": case.guide if has_guides else None,
            "output": Picture(File(predictions, f"{case.name}.png")),
            "truth": None if private else case.truth,
        }
        return {column: picture for column, picture in pictures.items() if picture}

    def read_row(case: Case) -> tuple[str, list[images.Pixels]]:
        pictures = get_pictures(case).values()
        return case.name, [images.shrink_to_fit(item.read(), _THUMBNAIL_SIDE) for item in pictures]

    rows = map_in_threads(read_row, cases)
    sheet = render_contact_sheet(title, list(get_pictures(cases[0])), rows, _THUMBNAIL_SIDE)
    storage.write_file(destination, sheet)
