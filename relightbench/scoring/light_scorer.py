"""Scores the estimation task, whose submissions are tables of lights."""

from collections.abc import Sequence
from typing import Any

from relightbench.data.cases import Case, Split, read_split_mark
from relightbench.data.lighting import require_estimated_lighting
from relightbench.scoring.options import ScoringOptions
from relightbench.scoring.results import Item, Result, aggregate_scores
from relightbench.scoring.signature import Signature
from relightbench.scoring.submission import Submission, ValidationReport, format_unmatched_notes


class LightScorer:
    """Validates and scores submissions of estimated lights on one split."""

    def __init__(self, split: Split, options: ScoringOptions) -> None:
        self.split = split
        self.benchmark = options.benchmark
        self.lighting = require_estimated_lighting(options.benchmark.lighting)

    def list_references(self) -> list[Submission]:
        """Return the reference that guesses uniformly among the lights."""
        return [Submission("random", None)]

    def validate_submission(self, submission: Submission) -> ValidationReport:
        """Validate the table of `submission` without ground truth."""
        return self._read_estimates(submission)[1]

    def compute_signature(self) -> Signature:
        """Return the signature of any score on the split."""
        labels = [self.lighting.format_exact_light(case.light) for case in self.split.cases]
        return Signature.from_truth(self.benchmark, labels, read_split_mark(self.split))

    def score_submissions(self, submissions: Sequence[Submission]) -> list[Result]:
        """Return a result for each of `submissions`."""
        mark = read_split_mark(self.split)
        signature = self.compute_signature()
        results = []
        for submission in submissions:
            if submission.path is None:
                estimates: list[Any] = []
                report = ValidationReport()
                items = list(map(self._build_random_item, self.split.cases))
            else:
                estimates, report = self._read_estimates(submission)
                pairs = zip(self.split.cases, estimates, strict=False)  # none if it is rejected
                items = [self._build_item(case, estimate) for case, estimate in pairs]
            result = submission.build_result(
                self.benchmark,
                self.split,
                report,
                mark=mark,
                signature=signature,
                items=items,
                prediction_hashes=list(map(self.lighting.format_exact_light, estimates)),
            )
            results.append(result)
        return results

    def _read_estimates(self, submission: Submission) -> tuple[list[Any], ValidationReport]:
        if submission.problem:
            return [], ValidationReport([submission.problem])
        estimates = self.lighting.read_estimates(self.split, submission.files)
        notes = estimates.notes + format_unmatched_notes(estimates.extra)
        return estimates.lights, ValidationReport(estimates.problems, notes)

    def _build_item(self, case: Case, estimate: Any) -> Item:
        return {
            "name": case.name,
            **self.lighting.compute_errors(estimate, case.light),
            "light": self.lighting.format_light(case.light),
            "estimate": self.lighting.format_light(estimate),
            **({"scene": case.scene} if case.scene else {}),
        }

    def _build_random_item(self, case: Case) -> Item:
        """Return the expected errors of a uniformly random guess."""
        guesses = [self._build_item(case, light) for light in self.lighting.lights]
        means = aggregate_scores(guesses)
        means["printed_loss"] /= len(guesses) ** 0.5
        return {key: value for key, value in guesses[0].items() if key != "estimate"} | means
