"""`table`: the results table of a paper."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from relightbench.errors import RelightbenchError
from relightbench.io.storage import PathLike
from relightbench.io.text_tables import escape_unprintable, format_csv
from relightbench.ranking.selection import EntrySelection, select_tables
from relightbench.report.formats import describe_skipped_paths
from relightbench.report.markup import escape_markdown
from relightbench.report.outputs import replace_outputs
from relightbench.report.paper.caption import format_caption, list_table_notes
from relightbench.report.paper.grid import Grid, build_grid, create_column_groups
from relightbench.report.paper.layout import (
    build_columns,
    build_records,
    build_sections,
    factor_out_remarks,
)
from relightbench.report.paper.quotes import load_cited_sections, load_published_sections
from relightbench.report.tables import (
    LATEX_REQUIREMENTS,
    Cell,
    estimate_width,
    render_latex,
    render_markdown,
    render_text,
)
from relightbench.scoring.options import ScoringKeywords, reject_unknown_keywords

_SUFFIXES = (".tex", ".md", ".csv")
# In characters. A wider table would have to shrink too much to fit one column of a paper.
_MAX_SINGLE_COLUMN_WIDTH = 72


def table(
    entries: EntrySelection = ("runs",),
    *,
    columns: str | Sequence[str] | None = None,
    out: PathLike | None = None,
    published: bool = False,
    cite: PathLike | None = None,
    ablation: bool = False,
    raw_labels: bool = False,
    label: str | None = None,
    seed: int = 0,
    **options: Unpack[ScoringKeywords],
) -> str:
    r"""Make the results table of a paper.

    Args:
        entries: Results, runs or submissions, as `{label: path}`, `{label: [path, ...]}`, or a
            list of "LABEL=PATH" or paths. A label's entries on several benchmarks form one row.
        columns: Scores, diagnostics, "parameters", "flops", "macs", "memory" or "time".
        out: A `.tex`, `.md` or `.csv` file to write.
        published: Whether to add the rows that were published on the same splits.
        cite: A CSV file of further rows to quote.
        ablation: Whether to add a column for each setting in which the runs differ.
        raw_labels: Whether labels, and the names and sources in `cite`, are LaTeX.
        label: The table's `\label` in LaTeX, such as "tab:main".
        seed: The seed of the resampling in the paired tests.
        **options: The options of `evaluate`.

    Returns:
        The table and its caption as plain text.

    Raises:
        RelightbenchError: If an entry is rejected, entries on one split were scored differently,
            a column is unknown, `cite` is ambiguous, or `out` would replace another file.
    """
    reject_unknown_keywords("table", options)
    if out and Path(out).suffix.lower() not in _SUFFIXES:
        raise RelightbenchError(f"out must be a .tex, .md or .csv file, got {out}")
    if label is not None and not re.fullmatch(r"[\w:./+-]+", label, re.ASCII):
        raise RelightbenchError(f"label may hold letters, digits and _:./+-, got {label!r}")
    with ExitStack() as stack:
        selection = select_tables(entries, options, stack)
    groups = create_column_groups(selection.tables, columns)
    sections = load_published_sections(selection.tables) if published else []
    if cite:
        identifiers = [
            (group.identifier, group.heading, group.table.entries[0].result.benchmark)
            for group in groups
        ]
        sections += load_cited_sections(Path(cite), selection.tables, identifiers)
    grid = build_grid(selection, groups, sections, ablation=ablation, seed=seed)
    if out:
        path = Path(out)
        if path.suffix.lower() == ".tex":
            content = _format_latex(grid, raw_labels, label)
        elif path.suffix.lower() == ".md":
            content = _format_markdown(grid)
        else:
            content = format_csv(build_records(grid))
        replace_outputs(path.parent, path.name, {path.name: content})
    footer = [
        format_caption(grid, has_emphasis=False),
        *list_table_notes(grid),
        *describe_skipped_paths(selection.skipped),
    ]
    body = render_text(build_columns(grid, raw_labels), build_sections(grid, raw_labels))
    return "\n".join([body, "", *map(escape_unprintable, footer)])


def _format_latex(grid: Grid, raw_labels: bool, label: str | None) -> str:
    grid, shared_remarks = factor_out_remarks(grid)
    columns = build_columns(grid, raw_labels)
    sections = build_sections(grid, raw_labels)
    if shared_remarks:
        sections[0] = Cell(shared_remarks)
    body = render_latex(
        columns,
        sections,
        caption=format_caption(grid, has_emphasis=True),
        notes=list_table_notes(grid),
        label=label,
        is_wide=estimate_width(columns) > _MAX_SINGLE_COLUMN_WIDTH,
        numeric_alignment="c",
    )
    return f"{LATEX_REQUIREMENTS}\n{body}"


def _format_markdown(grid: Grid) -> str:
    body = render_markdown(
        build_columns(grid, raw_labels=False), build_sections(grid, raw_labels=False)
    )
    footer = [format_caption(grid, has_emphasis=True), *list_table_notes(grid)]
    return "\n\n".join([body, *map(escape_markdown, footer)]) + "\n"
