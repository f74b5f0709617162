"""The caption of a paper's table, and the notes below it."""

from collections.abc import Iterable, Iterator, Sequence

from relightbench.report.paper.costs import OPERATION_COUNT_KEYS
from relightbench.report.paper.grid import ColumnGroup, Grid
from relightbench.scoring.signature import Signature

_LPIPS_NETWORKS = {"alex": "AlexNet", "vgg": "VGG"}


def format_caption(grid: Grid, has_emphasis: bool) -> str:
    """Return the caption; `has_emphasis` says whether the format has bold and underlined text."""
    values = list(grid.iter_values())
    sentences = [f"Results on {_join_words(map(_describe_data, grid.groups))}."]
    sentences += _describe_variants(grid.groups)
    if has_emphasis and any(value.rank for value in values):
        has_second = any(value.rank == 2 for value in values)
        sentences.append("Best in bold, second underlined." if has_second else "Best in bold.")
    if any(value.is_insignificant for value in values):
        sentences.append("†: lead not significant (paired test, 5% level).")
    sentences += _describe_seeds(grid)
    sentences += _describe_costs(grid)
    if any(value.gap for value in values):
        sentences.append("Quoted rows are not ranked; in brackets, our result minus theirs.")
    elif any(row.section for row in grid.rows):
        sentences.append("Quoted rows are not ranked.")
    return " ".join(sentences)


def list_table_notes(grid: Grid) -> list[str]:
    """Return the caveats of the quoted rows, and a signature for each benchmark."""
    notes = [note for row in grid.rows if row.section for note in row.section.notes]
    for group in grid.groups:
        subject = f"Signature of {group.heading}" if len(grid.groups) > 1 else "Signature"
        versions = {entry.result.relightbench_version for entry in group.table.entries}
        notes.append(f"{subject} (version {', '.join(sorted(versions))}): {group.table.signature}")
    return list(dict.fromkeys(notes))


def format_dimensions(size: Sequence[int]) -> str:
    """Format a width and a height as papers do."""
    return f"{size[0]}\N{MULTIPLICATION SIGN}{size[1]}"


def has_one_counting_size(grid: Grid) -> bool:
    """Return whether the caption can state the size of all local FLOPs and MACs."""
    return len(_get_counting_sizes(grid)) == 1


def _get_counting_sizes(grid: Grid) -> set[tuple[int, int] | None]:
    return {
        value.size
        for row in grid.rows
        for (_, key), value in row.values.items()
        if key in OPERATION_COUNT_KEYS and not row.section
    }


def _join_words(words: Iterable[str], conjunction: str = "and") -> str:
    *leading, last = words
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def _describe_data(group: ColumnGroup) -> str:
    result = group.table.entries[0].result
    count = len(result.items)
    details = [] if result.split in group.heading else [result.split]
    size = "1 case" if count == 1 else f"{count:,} cases"
    details.append(f"a subset of {size}" if result.training.get("limit") else size)
    signature = Signature.parse(result.signature)
    if signature.masks:
        details.append("masked")
    if signature.crop_border:
        details.append(f"{signature.crop_border}-pixel border cropped")
    return f"{group.heading} ({', '.join(details)})"


def _describe_variants(groups: Sequence[ColumnGroup]) -> Iterator[str]:
    """Yield a sentence on the SSIM window and the LPIPS network, by benchmark if they differ."""
    headings_by_variant: dict[tuple[str, str], list[str]] = {}
    for group in groups:
        signature = Signature.parse(group.table.signature)
        if signature.ssim and {"ssim", "mps"} & group.specs.keys():
            window = "Gaussian" if signature.ssim == "gaussian" else signature.ssim
            headings_by_variant.setdefault(("SSIM", f"{window} window"), []).append(group.heading)
        if signature.lpips_net and {"lpips", "mps"} & group.specs.keys():
            network = _LPIPS_NETWORKS.get(signature.lpips_net, signature.lpips_net)
            if "stand-in" in (signature.get_metric_field("lpips") or ""):
                network = f"unofficial {network} weights"
            headings_by_variant.setdefault(("LPIPS", network), []).append(group.heading)
    metrics = [metric for metric, _ in headings_by_variant]
    clauses = [
        f"{metric}: {variant}"
        + (f" on {_join_words(headings)}" if metrics.count(metric) > 1 else "")
        for (metric, variant), headings in headings_by_variant.items()
    ]
    if clauses:
        yield f"{'; '.join(clauses)}."


def _describe_seeds(grid: Grid) -> Iterator[str]:
    entries = [entry for row in grid.rows for entry in row.entries.values()]
    single_runs = [entry for entry in entries if entry.has_one_seed and not entry.seeds]
    if counts := sorted({len(entry.seeds) for entry in entries} - {0}):
        sentence = f"Mean ± standard deviation over {_join_words(map(str, counts), 'or')} seeds"
        if any(entry.seeds and entry.has_one_seed for entry in entries):
            sentence += " (sampling seeds, where a model was trained once)"
        yield f"{sentence}; other rows are single runs." if single_runs else f"{sentence}."
    elif single_runs:
        yield "One training run per method."


def _describe_costs(grid: Grid) -> Iterator[str]:
    keys = {key for group in grid.groups for key in group.specs}
    sizes = _get_counting_sizes(grid)
    if sizes - {None}:
        names = _join_words(f"{key[:-1].upper()}s" for key in OPERATION_COUNT_KEYS if key in keys)
        size = sizes.pop() if len(sizes) == 1 else None
        yield f"{names} at {format_dimensions(size) if size else 'the size beside them'}."
    measured = [key for key in ("time", "memory") if key in keys]
    results = [entry.result for row in grid.rows for entry in row.entries.values()]
    if measured and (costs := [result.cost for result in results if result.cost.get("size")]):
        image_sizes = dict.fromkeys(format_dimensions(cost["size"]) for cost in costs)
        sentence = (
            f"{_join_words(measured).capitalize()} per {_join_words(image_sizes, 'or')} image"
        )
        if "time" in keys:
            hardware = dict.fromkeys(str(cost.get("hardware")) for cost in costs)
            sentence += f" on {' or '.join(hardware)}"
        yield f"{sentence}."
    if "time" in keys and any(result.runtime_seconds and not result.cost for result in results):
        yield "Times of submissions are as their authors state them."
