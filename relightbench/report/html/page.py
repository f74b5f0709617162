"""The report: one offline HTML page, with its figures and images in a directory beside it."""

from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from relightbench.io.text_tables import escape_unprintable, format_number
from relightbench.ranking import breakdowns
from relightbench.ranking.types import TIE_RULE, Leaderboard, Table
from relightbench.report.captions import describe_methods, get_definitions, list_notes
from relightbench.report.columns import (
    build_column_groups,
    build_interval_columns,
    build_name_column,
)
from relightbench.report.formats import describe_skipped
from relightbench.report.html.image_store import ImageStore
from relightbench.report.html.layout import layout_interval_plot, split_columns
from relightbench.report.html.viewer import build_viewer_data
from relightbench.report.outputs import replace_outputs
from relightbench.report.plotting.fonts import encode_figure
from relightbench.report.plotting.plots import create_plots, get_plotted_metrics
from relightbench.report.predictions import get_case_metric
from relightbench.report.tables import Cell, Column

_MAX_CONFUSION_COUNT = 60


def get_figure_directory(report_path: Path) -> Path:
    """Return the directory that holds the figures and images of the page at `report_path`."""
    return report_path.with_name(f"{report_path.stem}-figures")


def write_report(board: Leaderboard, report_path: Path) -> None:
    """Write the page for `board` to `report_path`, and its figures and images beside it.

    Raises:
        RelightbenchError: If that would replace a file that an earlier report did not write.
    """
    figure_directory = get_figure_directory(report_path)
    outputs: dict[str, str | bytes] = {}
    for number, table in enumerate(board.tables, 1):
        prefix = f"{figure_directory.name}/table{number}"
        outputs[f"{prefix}-methods.txt"] = escape_unprintable(describe_methods(table)) + "\n"
        for name, figure in create_plots(table).items():
            for file_format in ("png", "pdf"):
                outputs[f"{prefix}-{name}.{file_format}"] = encode_figure(figure, file_format)
    with ImageStore(figure_directory / "images") as store:
        outputs[report_path.name] = _load_template().render(
            sections=[_build_section(table, store) for table in board.tables],
            failed=board.failed,
            skipped=describe_skipped(board),
            split_columns=split_columns,
            tie_rule=TIE_RULE,
            figure_directory=figure_directory.name,
            image_directory_url=quote(f"{figure_directory.name}/images/"),
        )
        replace_outputs(report_path.parent, report_path.name, outputs)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("relightbench.report.html"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html")


def _build_section(table: Table, store: ImageStore) -> dict[str, Any]:
    plots = [layout_interval_plot(table, metric) for metric in get_plotted_metrics(table)]
    estimators = breakdowns.get_estimator_results(table)
    return {
        "table": table,
        "column_groups": build_column_groups(table),
        "definitions": get_definitions(table),
        "notes": list_notes(table),
        "plots": [plot for plot in plots if plot],
        "viewer": build_viewer_data(table, store),
        "methods": describe_methods(table),
        "details": {
            "The 95% interval of every score": build_interval_columns(table),
            **_build_breakdown_tables(table),
        },
        "confusions": {
            result.name: [
                (
                    aspect,
                    classes,
                    breakdowns.compute_confusion_matrix(result, aspect, table.lighting),
                )
                for aspect, classes in table.lighting.aspects.items()
            ]
            for result in estimators[:_MAX_CONFUSION_COUNT]
        },
        "has_more_confusions": len(estimators) > _MAX_CONFUSION_COUNT,
    }


def _build_breakdown_tables(table: Table) -> dict[str, list[Column]]:
    """Return, by title, tables of one metric with a column for each value of a tag."""
    metric = get_case_metric(table)
    if metric is None:
        return {}
    spec = table.columns[metric]
    # By tag, then column heading, then entry name.
    means = defaultdict[object, dict[str, dict[object, Any]]](lambda: defaultdict(dict))
    for row in breakdowns.compute_breakdown(table):
        means[row["by"]][f"{row['class']} ({row['items']})"][row["name"]] = row[metric]

    def build_column(heading: str, entry_means: dict[object, Any]) -> Column:
        values = [entry_means.get(entry.result.name) for entry in table.entries]
        cells = [Cell(format_number(value), order=value) for value in values]
        return Column(heading, cells, direction=spec.direction, numeric=True)

    return {
        f"{spec.heading} by {tag}, with the number of cases in brackets": [
            build_name_column(table.entries),
            *(build_column(heading, entry_means) for heading, entry_means in columns.items()),
        ]
        for tag, columns in means.items()
    }
