"""Plots of a leaderboard, as files for papers."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relightbench.ranking import breakdowns
from relightbench.ranking.types import Entry, Table
from relightbench.report.plotting.fonts import select_fonts, truncate_middle

MAX_ENTRY_COUNT = 100
_ENTRY_COLOUR = "#1f5fa8"
_REFERENCE_COLOUR = "#c2570c"


def get_plotted_metrics(table: Table) -> list[str]:
    """Return the ranking metric, and the first diagnostic if `table` has one."""
    return [table.metrics[0], *table.diagnostics[:1]]


def get_plotted_value(table: Table, entry: Entry, metric: str) -> float | None:
    """Return the mean of a score or diagnostic, or None if `table` does not show one."""
    if metric in table.diagnostics:
        mean: float | None = table.get_diagnostics(entry).get(metric, {}).get("mean")
        return mean
    return entry.result.scores.get(metric)


def format_axis_label(table: Table, metric: str) -> str:
    """Return the heading of `metric`, and mention its intervals if there are any."""
    heading = table.columns[metric].heading
    has_intervals = any(metric in entry.intervals for entry in table.entries)
    return f"{heading} with its 95% interval" if has_intervals else heading


def create_plots(table: Table) -> dict[str, Figure]:
    """Return every plot that applies to `table`, by the name of its file."""
    plots = {"intervals": create_interval_plot(table)}
    if any(entry.rank_range for entry in table.entries):
        plots["ranks"] = create_rank_plot(table)
    if breakdowns.get_estimator_results(table):
        plots["confusion"] = create_confusion_plot(table)
    return plots


def create_interval_plot(table: Table) -> Figure:
    """Plot each entry's mean and 95% interval, with a panel for each plotted metric."""
    omitted_entries = [entry for entry in table.entries if entry.rank][MAX_ENTRY_COUNT:]
    omitted_ids = set(map(id, omitted_entries))
    entries = [entry for entry in table.entries if id(entry) not in omitted_ids]
    metrics = get_plotted_metrics(table)
    figure, panels = _create_entry_axes(table, entries, len(metrics))
    for metric, panel in zip(metrics, panels, strict=True):
        for row, entry in enumerate(entries):
            mean = get_plotted_value(table, entry, metric)
            is_reference = entry.role == "reference"
            colour = _REFERENCE_COLOUR if is_reference else _ENTRY_COLOUR
            if metric in entry.intervals:
                panel.hlines(row, *entry.intervals[metric], colour, linewidth=1.6)
            if mean is not None:
                panel.plot(mean, row, "o", color=colour, markersize=5)
                if is_reference:
                    panel.axvline(mean, color=colour, linestyle=":", linewidth=1)
        panel.locator_params(axis="x", nbins=5)
        panel.set_xlabel(format_axis_label(table, metric), parse_math=False)
    return figure


def create_rank_plot(table: Table) -> Figure:
    """Plot each entry's rank and its range of possible ranks."""
    entries = [entry for entry in table.entries if entry.rank_range][:MAX_ENTRY_COUNT]
    figure, (panel,) = _create_entry_axes(table, entries, panel_count=1)
    for row, entry in enumerate(entries):
        best, worst = entry.rank_range or (0, 0)
        panel.barh(
            row, worst - best + 0.6, height=0.5, left=best - 0.3, color=_ENTRY_COLOUR, alpha=0.25
        )
        panel.plot(entry.rank or 0, row, "o", color=_ENTRY_COLOUR, markersize=5)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set_xlabel("Rank, and the ranks that cannot be ruled out")
    return figure


def create_confusion_plot(table: Table) -> Figure:
    """Plot the confusion matrices of the best light estimator."""
    result = breakdowns.get_estimator_results(table)[0]
    figure = Figure((8, 4), layout="constrained")
    _set_title(figure, f"{result.name}. {table.title}.")
    aspects = table.lighting.aspects.items()
    for panel, (aspect, classes) in zip(figure.subplots(1, 2), aspects, strict=True):
        counts = breakdowns.compute_confusion_matrix(result, aspect, table.lighting)
        # The darkest colours stay unused, so that black text is legible on every cell.
        panel.imshow(counts, cmap="Blues", vmin=0, vmax=1.7 * max(map(max, counts)))
        panel.set(xlabel=f"Estimated {aspect}", ylabel=f"True {aspect}")
        panel.set_xticks(range(len(classes)), classes, fontsize=8)
        panel.set_yticks(range(len(classes)), classes, fontsize=8)
        for row, row_counts in enumerate(counts):
            for column, count in enumerate(row_counts):
                panel.text(column, row, count or "", ha="center", va="center")
    return figure


def _set_title(figure: Figure, title: str) -> None:
    text, families = select_fonts(title)
    figure.suptitle(textwrap.fill(text, 85), fontsize=9, parse_math=False, fontfamily=families)


def _format_entry_label(entry: Entry) -> str:
    name = truncate_middle(entry.result.name, 36)
    if entry.role == "reference":
        return f"{name} (reference)"
    return f"{entry.rank}. {name}" if entry.rank else name


def _create_entry_axes(
    table: Table, entries: list[Entry], panel_count: int
) -> tuple[Figure, list[Axes]]:
    """Return a titled figure whose panels share a vertical axis with a row for each entry."""
    figure = Figure((3.6 + 3.2 * panel_count, 1.5 + 0.22 * len(entries)), layout="constrained")
    title = f"{table.title}."
    ranked_count = sum(bool(entry.rank) for entry in table.entries)
    if ranked_count > MAX_ENTRY_COUNT:
        title += f" Only the best {MAX_ENTRY_COUNT} of {ranked_count} entries are drawn."
    _set_title(figure, title)
    panels: list[Axes] = list(figure.subplots(1, panel_count, sharey=True, squeeze=False)[0])
    labels = [select_fonts(_format_entry_label(entry)) for entry in entries]
    texts = [text for text, _ in labels]
    panels[0].set_yticks(range(len(entries)), texts, parse_math=False, fontsize=9)
    for tick_label, (_, families) in zip(panels[0].get_yticklabels(), labels, strict=True):
        tick_label.set_fontfamily(families)
    panels[0].set_ylim(len(entries) - 0.5, -0.5)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="x", color="#e4e4e4")
        panel.set_axisbelow(True)
    return figure, panels
