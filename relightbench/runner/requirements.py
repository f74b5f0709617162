"""The checks that training and prediction share, made before either starts."""

from collections.abc import Collection
from dataclasses import replace

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import Split, read_split_mark
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.runner.api import Baseline
from relightbench.runner.settings import PRESETS, QUICK_OVERRIDES, Settings, apply_overrides
from relightbench.scoring.options import ScoringOptions

# For larger splits, the diagnostics would take longer than the scores.
_MAX_DIAGNOSED_CASE_COUNT = 1000


def get_preset_settings(model_class: type[Baseline], preset: str) -> Settings:
    """Return the settings of `model_class` under `preset`.

    Raises:
        RelightbenchError: `preset` is neither `paper` nor `quick`.
    """
    if preset not in PRESETS:
        raise RelightbenchError(f"preset must be paper or quick, got {preset!r}")
    settings = model_class.defaults
    if preset == "quick":
        settings = apply_overrides(settings, {**QUICK_OVERRIDES, **model_class.quick})
    if settings.patch_size and not settings.inference_size:  # It implies what an override does.
        tile = settings.tile or settings.patch_size
        settings = apply_overrides(settings, {"patch_size": settings.patch_size, "tile": tile})
    return settings


def require_task(name: str, tracks: Collection[int], benchmark: Benchmark) -> None:
    """Raise `RelightbenchError` unless the task of `benchmark` is one of the `tracks` of `name`."""
    if benchmark.task.number not in tracks:
        raise RelightbenchError(
            f"{name} is for track {' or '.join(map(str, sorted(tracks)))}, and the task of "
            f"{benchmark.name} is that of track {benchmark.task.number}: to "
            f"{benchmark.task.description}"
        )


def prepare_split(
    split: Split, options: ScoringOptions, depth: bool, remedy: str
) -> tuple[Split, ScoringOptions]:
    """Check that every case has a method's inputs, and adapt the scoring to its own predictions.

    Args:
        split: The split to predict.
        options: The scoring options.
        depth: Whether the method needs depth.
        remedy: A sentence that tells the user how to supply missing inputs.

    Returns:
        The split with its mark, and the options without the check for predictions of another
        split, and with diagnostics unless the split is large.

    Raises:
        RelightbenchError: A case lacks an input.
    """
    roles = options.benchmark.task.inputs
    for role in (*roles, "depth") if depth else roles:
        if missing := [case.name for case in split.cases if not getattr(case, role)]:
            raise RelightbenchError(
                f"in {split.name}, the {role} is missing for {format_truncated_list(missing)}. "
                f"{remedy}"
            )
    diagnostics = options.diagnostics or len(split.cases) <= _MAX_DIAGNOSED_CASE_COUNT
    # Predictions that are made from this split cannot be for another, however poor they are.
    benchmark = replace(options.benchmark, splits_share_names=False)
    options = replace(options, benchmark=benchmark, diagnostics=diagnostics)
    return replace(split, mark=read_split_mark(split)), options
