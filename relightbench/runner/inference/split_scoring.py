"""Predicts a split into a directory, and scores those files as any submission is scored."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relightbench.data.cases import Split
from relightbench.io import storage
from relightbench.runner.api import Baseline, Relighter
from relightbench.runner.inference.journal import Journal
from relightbench.runner.inference.plots import draw_examples
from relightbench.runner.inference.predictor import PredictionSummary, Predictor, write_readme
from relightbench.runner.runs.directory import RunDirectory
from relightbench.scoring.evaluation import require_valid_result, score_submissions
from relightbench.scoring.options import ScoringOptions
from relightbench.scoring.results import Result

_MAX_UNREPORTED_CLAMPED_FRACTION = 0.1


def list_prediction_notes(summary: PredictionSummary) -> list[str]:
    """Return the notes that a user needs about how predicting went."""
    if summary.clamped_fraction <= _MAX_UNREPORTED_CLAMPED_FRACTION:
        return []
    return [
        f"{summary.clamped_fraction:.0%} of an output lay far outside the model's value range and "
        "was clamped; if that range is not 0 to 1, give it as --value-range"
    ]


def predict_and_score(
    model: Baseline,
    split: Split,
    options: ScoringOptions,
    *,
    device: torch.device,
    directory: Path,
    name: str,
    training: dict[str, Any],
    journal: Journal | None = None,
) -> Result:
    """Write `predictions/` and `examples.png`, and return the result without writing it.

    Args:
        model: The method.
        split: The cases, with their inputs and ground truth.
        options: The scoring options.
        device: Where the model runs.
        directory: The directory of the run.
        name: The name of the result.
        training: The start of `Result.training`. Its `inference_seed`, or else its `seed`, seeds
            the predictions.
        journal: With one, the predictions that are already there are completed, and not replaced.

    Raises:
        RelightbenchError: The model failed, or its predictions cannot be scored.
    """
    run_directory = RunDirectory(directory)
    predictions = run_directory.predictions_path
    seed = training.get("inference_seed", training.get("seed", 0))
    if journal:
        storage.remove_stale_temporary_files(predictions, recursive=True)
    else:
        storage.remove_path(predictions)
    with nullcontext(predictions) if journal else storage.stage_output(predictions) as destination:
        summary = Predictor(model, device, seed=seed).write_predictions(
            split.cases, destination, progress=options.progress, journal=journal
        )
        write_readme(destination, name, summary.cost["seconds"], device, training["extra_data"])
    (result,) = score_submissions(split, [predictions], replace(options, match=None))
    require_valid_result(result)
    training = training | {"parameters": summary.cost["parameters"]}
    if summary.clamped_fraction:
        training["clamped_fraction"] = summary.clamped_fraction
    if model.task.makes_images:
        assert isinstance(model, Relighter)
        training["enlargement"] = model.upsampling_method if summary.is_upsampled else None
        title = f"{name}, synthetic scenes" if result.synthetic else name
        draw_examples(title, split, predictions, run_directory.examples_path, result.private)
    notes = [*list_prediction_notes(summary), *result.notes]
    return replace(result, name=name, training=training, cost=summary.cost, notes=notes)
