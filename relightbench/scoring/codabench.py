"""A scoring program for Codabench. Entrants see its output, so that holds aggregates only."""

import math
from pathlib import Path
from statistics import fmean
from typing import Unpack

from relightbench.benchmarks.aim2020 import infer_track
from relightbench.benchmarks.registry import find_benchmark
from relightbench.errors import RelightbenchError, ValidationError
from relightbench.io import storage
from relightbench.scoring.evaluation import evaluate
from relightbench.scoring.options import ScoringKeywords

PERFECT_PSNR = 100.0  # Codabench stores neither infinity nor null.


def score_for_codabench(
    input_directory: Path, output_directory: Path, **options: Unpack[ScoringKeywords]
) -> tuple[dict[str, float], list[str]]:
    """Score `res` against `ref` in `input_directory`, and write the scores to `output_directory`.

    Returns:
        The scores, and the lines to print after them: notes, then the signature.

    Raises:
        RelightbenchError: The submission is rejected, or the reference data cannot be used.
    """
    for name in ("scores.json", "scores.txt"):  # A rejection must not leave an earlier score.
        (output_directory / name).unlink(missing_ok=True)
    options["truth"] = input_directory / "ref"
    if not options.get("track") and not options.get("benchmark"):
        options["track"] = infer_track(input_directory / "ref")
    lighting = find_benchmark(options.get("benchmark"), options.get("track")).lighting
    try:
        (result,) = evaluate([input_directory / "res"], **options)
    except ValidationError as error:  # Its problems may quote labels.
        raise RelightbenchError(
            "the reference data cannot be used; `relightbench evaluate` tells the organiser why"
        ) from error
    if result.problems:
        problems = map(lighting.strip_labels, result.problems)
        raise ValidationError("the submission is rejected", problems)
    scores = dict(result.scores)
    notes = result.get_notes(aggregates_only=True)
    if infinite_keys := [key for key, value in scores.items() if math.isinf(value)]:
        notes.append(f"an image that equals its truth counts as {PERFECT_PSNR:.0f} dB.")
    for key in infinite_keys:
        values = (item[key] for item in result.items)
        scores[key] = fmean(PERFECT_PSNR if math.isinf(value) else value for value in values)
    storage.write_json(output_directory / "scores.json", scores)
    # Codabench parses this file as YAML, which reads 1e-05 as a string.
    lines = (f"{key}: {value:.8f}\n" for key, value in scores.items())
    storage.write_file(output_directory / "scores.txt", "".join(lines))
    return scores, [*(f"Note: {note}" for note in notes), result.signature]
