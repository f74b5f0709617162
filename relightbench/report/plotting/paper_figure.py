"""`figure`: a paper's grid of inputs, predictions and ground truths."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Literal, Unpack

from relightbench.data.cases import PRIVATE, Case, Picture
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images
from relightbench.io.storage import PathLike
from relightbench.ranking.recipes import list_caveats
from relightbench.ranking.selection import EntrySelection, select_entries
from relightbench.ranking.types import Entry, Table
from relightbench.report.markup import escape_latex
from relightbench.report.outputs import replace_outputs
from relightbench.report.plotting.fonts import encode_figure
from relightbench.report.plotting.image_grid import Tile, add_inset, create_tile, draw_grid
from relightbench.report.plotting.zoom import Box, find_zoom_box, parse_box, require_box_inside
from relightbench.report.predictions import get_case_metric, get_prediction_scores, open_predictions
from relightbench.scoring.options import ScoringKeywords, reject_unknown_keywords
from relightbench.utils.parallel import map_in_threads

_MAX_ROW_COUNT = 30

type _Zoom = Box | Literal["auto"] | None


def figure(
    entries: EntrySelection = ("runs",),
    *,
    out: PathLike = "figure.pdf",
    items: str | Sequence[str] | int = 4,
    zoom: bool | str | tuple[int, int, int] = False,
    **options: Unpack[ScoringKeywords],
) -> str:
    """Write a grid with a row for each case, and its caption for LaTeX beside it.

    Args:
        entries: Runs or submissions, as paths or as a mapping from label to path.
        out: A `.pdf` or `.png` file.
        items: The names of 1 to 30 cases, or the number of cases to select from easy to hard.
        zoom: True to enlarge the visible region in which the entries differ most, or a box as
            left, top and side in pixels.
        **options: The keywords of `evaluate` with which the entries were scored.

    Returns:
        The caption, as plain text.

    Raises:
        RelightbenchError: If the ground truth is private, an image is unavailable, or `out`,
            `items` or `zoom` is invalid.
    """
    reject_unknown_keywords("figure", options)
    out = Path(out)
    file_format = out.suffix[1:].lower()
    if file_format not in ("pdf", "png"):
        raise RelightbenchError(f"out must end in .pdf or .png, got {out}")
    parsed_zoom = _parse_zoom(zoom)
    with ExitStack() as stack:
        table = select_entries(entries, options, stack, with_images=True)
        cases = _get_drawable_cases(table)
        indices, selection_sentence = _select_cases(table, cases, items)
        predictions = [open_predictions(table, entry, stack) for entry in table.entries]
        rows = [
            _build_row(table, cases[index], index, predictions, parsed_zoom) for index in indices
        ]
    grid, dpi = draw_grid(rows)
    caption = _format_caption(table, selection_sentence, parsed_zoom)
    files: dict[str, str | bytes] = {
        out.name: encode_figure(grid, file_format, dpi),
        f"{out.name.replace('.', '-')}-caption.tex": escape_latex(caption) + "\n",
    }
    replace_outputs(out.parent, out.name, files)
    return caption


def _parse_zoom(zoom: bool | str | tuple[int, int, int]) -> _Zoom:
    if not zoom:
        return None
    return "auto" if zoom is True or zoom == "auto" else parse_box(zoom)


def _get_drawable_cases(table: Table) -> Sequence[Case]:
    if table.aggregates_only:
        raise RelightbenchError("the truth of this split is private, so no figure may show it")
    if table.task.estimates_light:
        raise RelightbenchError("these entries estimate the light, and have no images to show")
    if names := [entry.result.name for entry in table.entries if not entry.predictions]:
        raise RelightbenchError(
            "a figure needs runs or predictions, and these have only scores: "
            + format_truncated_list(names)
        )
    if table.split is None or not table.split.has_inputs:
        raise RelightbenchError(
            "a figure needs the images that these entries were scored on; give the same "
            "--data and --split, or --truth and --inputs"
        )
    return table.split.cases


def _select_cases(
    table: Table, cases: Sequence[Case], items: str | Sequence[str] | int
) -> tuple[list[int], str]:
    """Return the indices of the cases that `items` selects, and a sentence for the caption."""
    indices_by_name = {case.name.casefold(): index for index, case in enumerate(cases)}
    if isinstance(items, str) and items.isdecimal() and items not in indices_by_name:
        items = int(items)
    if isinstance(items, int):
        metric = get_case_metric(table)
        if metric is None:
            raise RelightbenchError(
                f"items={items} needs a metric with a value for each case, and these entries have "
                f"only {', '.join(table.metrics)}; add psnr to --metrics, or name the cases"
            )
        spec = table.columns[metric]
        means = [
            fmean(entry.result.items[index][metric] for entry in table.entries)
            for index in range(len(cases))
        ]
        order = sorted(range(len(cases)), key=lambda index: -spec.direction * means[index])
        row_count = min(items, len(cases))
        indices = [order[int((row + 0.5) * len(order) / row_count)] for row in range(row_count)]
        method = f"are spread evenly from easy to hard, by the entries' mean {spec.heading}"
    else:
        names = [name.strip() for name in (items.split(",") if isinstance(items, str) else items)]
        if unknown := [name for name in names if name.casefold() not in indices_by_name]:
            raise RelightbenchError(
                f"there is no case {format_truncated_list(unknown)}; the cases are "
                f"{format_truncated_list([case.name for case in cases], 3)}"
            )
        indices = [indices_by_name[name.casefold()] for name in names]
        method = "were chosen by hand"
    if not 1 <= len(indices) <= _MAX_ROW_COUNT:
        raise RelightbenchError(
            f"a figure shows 1 to {_MAX_ROW_COUNT} cases, and items selects {len(indices)}"
        )
    return indices, f"The cases {method}: {', '.join(cases[index].name for index in indices)}."


def _get_shown_metrics(table: Table) -> list[str]:
    metrics: list[str] = [metric for metric in ("psnr", "ssim") if metric in table.metrics]
    return metrics or list(filter(None, [get_case_metric(table)]))


def _build_row(
    table: Table, case: Case, index: int, predictions: list[dict[str, Picture]], zoom: _Zoom
) -> list[Tile]:
    """Return the tiles of one case: input, any guide, each entry's prediction, and ground truth."""
    assert case.input
    assert case.truth
    truth = case.truth.read()
    size = images.get_image_size(truth)

    def read_image(source: tuple[str, Picture | None]) -> images.Pixels:
        name, picture = source
        decoded = picture.decode() if picture else None
        if decoded is None or PRIVATE in decoded.mark:
            raise RelightbenchError(f"{name} has no image for {case.name} that may be shown")
        if images.get_image_size(decoded.pixels) == size:
            return decoded.pixels
        return images.resize_bicubic(decoded.pixels, size)

    sources = [
        (entry.result.name, pictures.get(case.name))
        for entry, pictures in zip(table.entries, predictions, strict=True)
    ]
    input_pixels, *predicted = map_in_threads(read_image, [("the input", case.input), *sources])
    columns = [
        ("Input", "", input_pixels),
        *(
            (entry.result.name, _format_scores(table, entry, index), pixels)
            for entry, pixels in zip(table.entries, predicted, strict=True)
        ),
        ("Truth", "", truth),
    ]
    column_count = len(columns) + bool(case.guide)
    tiles = map_in_threads(lambda column: create_tile(*column, column_count), columns)
    if zoom == "auto":
        zoom = find_zoom_box([tile.pixels for tile in tiles[1:-1]], tiles[-1].pixels, size)
    if zoom:
        require_box_inside(zoom, size)
        full_images = [input_pixels, *predicted, truth]
        tiles = [add_inset(*pair, zoom) for pair in zip(tiles, full_images, strict=True)]
    if case.guide:
        tiles.insert(1, create_tile("Guide", "", case.guide.read(), column_count))
    return tiles


def _format_scores(table: Table, entry: Entry, case_index: int) -> str:
    item = get_prediction_scores(entry)[case_index]
    return " / ".join(
        f"{item[metric]:z.{table.columns[metric].decimals}f}"
        for metric in _get_shown_metrics(table)
    )


def _format_caption(table: Table, selection_sentence: str, zoom: _Zoom) -> str:
    headings = " / ".join(table.columns[metric].heading for metric in _get_shown_metrics(table))
    sentences = [f"{table.title}.", selection_sentence]
    if headings:
        sentences.append(f"Beneath each result: {headings}.")
    for entry in table.entries:
        if caveats := list_caveats(entry.result):
            sentences.append(f"{entry.result.name}: {', '.join(caveats)}.")
    if any(entry.seeds for entry in table.entries):
        sentences.append("Entries with several seeds show their first.")
    if zoom == "auto":
        sentences.append("The insets enlarge the well-lit region where the results differ most.")
    elif zoom:
        sentences.append("The insets enlarge the boxes.")
    return " ".join(sentences)
