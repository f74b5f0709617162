"""The notes, legend and methods paragraph that accompany a leaderboard's table."""

import math
from collections.abc import Sequence

from relightbench.ranking.types import TIE_RULE, Table
from relightbench.scoring.signature import Signature
from relightbench.version import __version__

_SSIM_WINDOWS = {"gaussian": "an 11 x 11 Gaussian window", "uniform": "a 7 x 7 uniform window"}


def list_notes(table: Table) -> list[str]:
    """Return the notes on all entries, without file names if the table is aggregates-only."""
    return [
        f"Note on {entry.result.name}: {note}"
        for entry in table.entries
        for note in entry.result.get_notes(table.aggregates_only)
    ]


def get_definitions(table: Table) -> dict[str, str]:
    """Return the meaning of each column and mark that `table` uses."""
    specs = (table.columns[key] for key in (*table.metrics, *table.diagnostics))
    definitions = {spec.heading: spec.description for spec in specs if spec.description}
    definitions["A number in brackets"] = "the entry's rank by that score alone"
    if any(entry.rank_range for entry in table.entries):
        definitions["Possible ranks"] = (
            "the range of ranks that paired tests cannot rule out at 95%"
        )
    if any(entry.role == "reference" for entry in table.entries):
        action = (
            "guesses the light" if table.task.estimates_light else "returns the input unchanged"
        )
        definitions["The reference"] = f"a row that {action}, and has no rank"
    summaries = (
        summary for entry in table.entries for summary in table.get_diagnostics(entry).values()
    )
    if any(summary["not_applicable"] for summary in summaries):
        definitions["n/a"] = (
            "the number of cases left out of that mean, because the light's direction does not "
            "change or no shadow moves in them"
        )
    if any(math.isinf(entry.result.scores.get("psnr", 0)) for entry in table.entries):
        definitions["inf"] = "at least one image equals its ground truth, so its PSNR is infinite"
    if any("ratio upsampling" in entry.remarks for entry in table.entries):
        definitions["Ratio upsampling"] = (
            "the model ran at a smaller size, and the detail of its result comes from the input"
        )
    if any(entry.seeds for entry in table.entries):
        definitions["The number after ±"] = "the standard deviation over seeds"
    if any(entry.stored for entry in table.entries):
        definitions["A stored score"] = "one that was read from a file, and not scored by this call"
    return definitions


def format_legend(table: Table) -> str:
    """Return the definitions and the tie rule as one paragraph."""
    sentences = [f"{term}: {meaning}." for term, meaning in get_definitions(table).items()]
    return " ".join([*sentences, TIE_RULE])


def describe_protocol(table: Table, keys: Sequence[str]) -> str:
    """Return a sentence on the variants with which the scores `keys` were computed."""
    signature = Signature.parse(table.signature)
    clauses = []
    if "loss" in keys:
        clauses.append(
            "the loss is the sum of the mean squared errors in circular angle and in temperature"
        )
    if "psnr" in keys:
        clauses.append("PSNR is on 8-bit RGB")
    if {"ssim", "mps"} & set(keys) and signature.ssim:
        clauses.append(f"SSIM has {_SSIM_WINDOWS.get(signature.ssim, signature.ssim)}")
    if {"lpips", "mps"} & set(keys) and signature.lpips_net:
        clauses.append(f"LPIPS is {signature.get_metric_field('lpips')}")
    if signature.crop_border:
        clauses.append(f"a border of {signature.crop_border} pixels is cut")
    sentence = f"Scores are from relightbench {__version__}"
    if len(clauses) > 1:
        return f"{sentence}, where {', '.join(clauses[:-1])} and {clauses[-1]}."
    return f"{sentence}, where {clauses[0]}." if clauses else f"{sentence}."


def describe_methods(table: Table) -> str:
    """Return a paragraph for a paper on how `table` was scored and tested."""
    ranking_spec = table.columns[table.metrics[0]]
    if ranking_spec.is_skewed:
        interval_method = "Gaffke's interval for bounded values over scenes"
    else:
        interval_method = "the union of Student's and the bootstrap-t interval over scenes"
    if any(entry.seeds for entry in table.entries):
        interval_method += ", and over seeds by Satterthwaite's approximation"
    return (
        f"{table.title}. {describe_protocol(table, table.metrics)} Entries are ranked by "
        f"{ranking_spec.heading}. Each 95% interval is {interval_method}. "
        "Ranges of ranks come from paired t-tests between all entries, with Holm's correction. "
        f"The signature is {table.signature}."
    )
