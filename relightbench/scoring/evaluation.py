"""The public functions `evaluate` and `validate`, and their steps, which other commands reuse."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack, overload

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import Split
from relightbench.data.root import IncompleteTruthError, open_benchmark_data
from relightbench.data.truth import (
    attach_inputs,
    attach_masks,
    exclude_guides,
    is_guide_file,
    read_input_cases,
)
from relightbench.errors import RelightbenchError, ValidationError
from relightbench.io.files import open_files
from relightbench.io.storage import PathLike
from relightbench.scoring.image_scorer import ImageScorer
from relightbench.scoring.light_scorer import LightScorer
from relightbench.scoring.options import ScoringKeywords, ScoringOptions, reject_unknown_keywords
from relightbench.scoring.results import Result
from relightbench.scoring.submission import (
    derive_submission_names,
    open_submission,
    reject_truth_links,
)
from relightbench.utils.resources import get_descriptor_limit

_MAX_OPEN_SUBMISSIONS = 100


@overload
def evaluate(predictions: PathLike, **options: Unpack[ScoringKeywords]) -> Result: ...  # type: ignore[overload-overlap]
@overload
def evaluate(
    predictions: Sequence[PathLike], **options: Unpack[ScoringKeywords]
) -> list[Result]: ...
def evaluate(
    predictions: PathLike | Sequence[PathLike], **options: Unpack[ScoringKeywords]
) -> Result | list[Result]:
    """Score one or several submissions.

    Args:
        predictions: The path of a directory, zip or table, or a sequence of such paths.
        **options: The options of `relightbench evaluate`, such as `track=1` and `truth="gt"`.

    Returns:
        A result for one path. For a sequence, a list in which a rejected submission has `problems`.

    Raises:
        ValidationError: A single submission is rejected, or the ground truth cannot be used.
        RelightbenchError: An option is invalid, or data or weights are missing.
        TypeError: A keyword is unknown.
    """
    reject_unknown_keywords("evaluate", options)
    paths = [predictions] if isinstance(predictions, str | os.PathLike) else list(predictions)
    scoring_options = ScoringOptions.from_keywords(options)
    with ExitStack() as stack:
        split = open_split(scoring_options, stack)
        results = score_submissions(split, list(map(Path, paths)), scoring_options)
    if isinstance(predictions, str | os.PathLike):
        return require_valid_result(results[0])
    return results


def validate(
    predictions: PathLike,
    *,
    track: int | None = None,
    benchmark: str | Benchmark | None = None,
    inputs: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    match: str | None = None,
    skip_split_check: bool = False,
) -> Result:
    """Check a submission's names, sizes and formats without ground truth.

    Args:
        predictions: The path of a directory, zip or table.
        track: AIM 2020's track 1, 2 or 3.
        benchmark: Another benchmark, in place of `track`.
        inputs: A directory or zip of the inputs. By default the benchmark gives names and size.
        data: The data root.
        split: The split whose names are expected; by default the one that fits best.
        match: A glob pattern that selects the files to read.
        skip_split_check: Accept predictions that look like those of another split.

    Returns:
        A result with `problems` and `notes`, and no scores.

    Raises:
        RelightbenchError: The benchmark or split is unknown, or `inputs` cannot be used.
    """
    options = ScoringOptions.from_keywords(
        {"track": track, "benchmark": benchmark, "skip_split_check": skip_split_check}
    )
    path = Path(predictions)
    with ExitStack() as stack:
        submission = open_submission(derive_submission_names([path])[0], path, stack, match)
        if inputs is None:
            stems = [file.stem for file in submission.files]
            expected = open_benchmark_data(options.benchmark, data).get_expected_split(split, stems)
        else:
            cases = read_input_cases(
                stack.enter_context(open_files(Path(inputs))), options.benchmark
            )
            expected = Split(f"the inputs in {inputs}", cases)
        report = _create_scorer(expected, options).validate_submission(submission)
        return submission.build_result(options.benchmark, expected, report)


def open_split(options: ScoringOptions, stack: ExitStack) -> Split:
    """Return the split that `options` select. Its archives stay open until `stack` closes."""
    data = open_benchmark_data(options.benchmark, options.data, options.progress)
    try:
        if options.truth:
            split = data.load_truth(Path(options.truth), stack)
        else:
            split = data.load_split(options.split)
    except IncompleteTruthError as error:
        raise RelightbenchError(
            f"{error}\nor pass a directory of truths as --truth, to score just the items that "
            "are there"
        ) from error
    if options.inputs is not None:
        files = stack.enter_context(open_files(Path(options.inputs)))
        guides = list(filter(is_guide_file, files))
        split = attach_inputs(split, options.benchmark, exclude_guides(files), guides)
    if options.masks is not None:
        split = attach_masks(split, stack.enter_context(open_files(Path(options.masks))))
    return split


def score_submissions(
    split: Split, paths: Sequence[Path], options: ScoringOptions, with_reference: bool = False
) -> list[Result]:
    """Return a result for each of `paths`; a rejected submission's has `problems`.

    With `with_reference`, the result of the task's reference follows, if the split allows one.
    """
    scorer = _create_scorer(split, options)
    named_paths = list(zip(derive_submission_names(paths), paths, strict=True))
    results = []
    # Each open zip takes a file descriptor; the rest are for the workers and the libraries.
    chunk_size = max(1, min(_MAX_OPEN_SUBMISSIONS, get_descriptor_limit() // 4))
    for start in range(0, max(1, len(paths)), chunk_size):
        end = start + chunk_size
        with ExitStack() as stack:
            submissions = [
                open_submission(name, path, stack, options.match)
                for name, path in named_paths[start:end]
            ]
            submissions = reject_truth_links(submissions, split)
            if with_reference and end >= len(paths):
                submissions += scorer.list_references()
            results += scorer.score_submissions(submissions)
    return results


def compute_signature(split: Split, options: ScoringOptions) -> str:
    """Return the signature of any score on `split`.

    Raises:
        RelightbenchError: The ground truth or a metric's weights cannot be used.
    """
    return str(_create_scorer(split, options).compute_signature())


def require_valid_result(result: Result) -> Result:
    """Return `result`, or raise `ValidationError` with its problems."""
    if result.problems:
        raise ValidationError(f"{result.name} is rejected", result.problems)
    return result


def _create_scorer(split: Split, options: ScoringOptions) -> ImageScorer | LightScorer:
    scorer_class = LightScorer if options.benchmark.task.estimates_light else ImageScorer
    return scorer_class(split, options)
