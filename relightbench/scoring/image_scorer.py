"""Scores the tasks whose predictions are images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from relightbench.data.cases import Case, Picture, Split, merge_marks
from relightbench.errors import RelightbenchError, ValidationError
from relightbench.io import images
from relightbench.scoring.cache import ScoreCache, open_cache
from relightbench.scoring.metric_collection import MetricCollection, TargetSet
from relightbench.scoring.options import ScoringOptions
from relightbench.scoring.results import TAG_PREFIX, Item, Result
from relightbench.scoring.signature import Signature
from relightbench.scoring.submission import Submission, ValidationReport
from relightbench.scoring.validation import (
    CachedImage,
    ImageResult,
    detect_saving_mistakes,
    detect_wrong_split,
    summarize_image_results,
    validate_image,
)
from relightbench.utils.hashing import hash_bytes, hash_strings
from relightbench.utils.parallel import map_in_threads
from relightbench.utils.resources import get_default_worker_count

if TYPE_CHECKING:
    from relightbench.metrics.diagnostics import Diagnostics

_UNMASKED_DIAGNOSTICS_NOTE = "the diagnostics cover whole images, not only the masks"


class _Target(NamedTuple):
    """What predictions are compared with. Several cases can share one."""

    truth: Picture
    mask: Picture | None


class _LoadedTarget(NamedTuple):
    cases: list[Case]
    truth: CachedImage
    mask: NDArray[np.bool_] | None
    mask_hash: str


@dataclass
class _Predictions:
    """One submission's images and their results, both by case name."""

    submission: Submission
    pictures: dict[str, Picture]
    report: ValidationReport  # on the submission as a whole
    is_rejected: bool  # If so, its images are still validated, so that all problems are listed.
    results: dict[str, ImageResult] = field(default_factory=dict)
    set_scores: dict[str, float] = field(default_factory=dict)


class ImageScorer:
    """Validates and scores submissions of images on one split."""

    def __init__(self, split: Split, options: ScoringOptions) -> None:
        self.split = split
        self.options = options

    def list_references(self) -> list[Submission]:
        """Return the reference that copies the inputs, if the split has them."""
        return [Submission("copy", None)] if self.split.has_inputs else []

    def validate_submission(self, submission: Submission) -> ValidationReport:
        """Validate without ground truth: sizes are the inputs', or else the benchmark's."""
        benchmark = self.options.benchmark
        predictions = self._match_predictions(submission, ScoreCache())
        pictures = predictions.pictures

        def validate_case(case: Case) -> ImageResult:
            reference = CachedImage(case.input) if case.input else benchmark.size or (0, 0)
            return validate_image(CachedImage(pictures[case.name]), reference, resize=False)

        cases = [case for case in self.split.cases if case.name in pictures]
        return predictions.report + summarize_image_results(map_in_threads(validate_case, cases))

    def compute_signature(self) -> Signature:
        """Return the signature of any score, decoding only truths whose hash is not cached."""
        options = replace(self.options, progress=False, device="cpu")
        with open_cache(enabled=True) as cache:
            scorer = _BatchScorer(self.split, [], options, cache)
            scorer.score_batches()
        return scorer.signature

    def score_submissions(self, submissions: Sequence[Submission]) -> list[Result]:
        """Return a result for each of `submissions`.

        Raises:
            RelightbenchError: The ground truth cannot be used.
        """
        with open_cache(self.options.cache) as cache, threadpool_limits(1, "blas"):
            predictions = [self._match_predictions(submission, cache) for submission in submissions]
            scorer = _BatchScorer(self.split, predictions, self.options, cache)
            scorer.score_batches()
            scorer.score_sets()
        return [self._build_result(scored, scorer) for scored in predictions]

    def _match_predictions(self, submission: Submission, cache: ScoreCache) -> _Predictions:
        pictures, report = submission.match_pictures(self.split, self.options.benchmark)
        is_confusable = self.options.benchmark.splits_share_names and submission.path
        if is_confusable and not self.options.skip_split_check:
            report += ValidationReport(detect_wrong_split(self.split, pictures, cache))
        return _Predictions(submission, pictures, report, is_rejected=bool(report.problems))

    def _build_result(self, predictions: _Predictions, scorer: "_BatchScorer") -> Result:
        cases = self.split.cases
        results = [predictions.results.get(case.name, ImageResult()) for case in cases]
        truth_notes = [f"in the truth, {note}" for note in scorer.truth_report.notes]
        if self.options.diagnostics and any(case.mask for case in cases):
            truth_notes.append(_UNMASKED_DIAGNOSTICS_NOTE)
        is_resized = any(result.is_resized for result in results)
        report = predictions.report + summarize_image_results(results)
        return predictions.submission.build_result(
            self.options.benchmark,
            self.split,
            report + ValidationReport(notes=truth_notes),
            mark=scorer.mark,
            signature=replace(scorer.signature, is_resized=is_resized),
            items=list(map(self._build_item, cases, results)),
            set_scores=predictions.set_scores,
            prediction_hashes=[result.pixel_hash for result in results],
            custom_metrics={
                metric.name: metric.direction for metric in self.options.custom_metrics
            },
        )

    def _build_item(self, case: Case, result: ImageResult) -> Item:
        item: Item = {"name": case.name, **result.values}
        if case.scene:
            item["scene"] = case.scene
        for key, light in (("source_light", case.source_light), ("light", case.light)):
            if light is not None:
                item[key] = self.options.benchmark.lighting.format_light(light)
        return item | {f"{TAG_PREFIX}{key}": str(value) for key, value in case.tags.items()}


class _LoadedCase:
    """A case with its opened ground truth, which is at `target_index` in the current batch."""

    def __init__(
        self, case: Case, target: _LoadedTarget, target_index: int, options: ScoringOptions
    ) -> None:
        self.name = case.name
        self.truth = truth = target.truth
        self.target_index = target_index
        self.cache_key = [truth.metadata.pixel_hash, target.mask_hash]
        self._input: CachedImage | None = None
        self._changes_shadows: bool | None = None
        if not (options.diagnostics and case.input):
            return
        self._input = CachedImage(case.input, truth.cache)
        if self._input.metadata.size != truth.metadata.size:
            raise RelightbenchError(f"the input and the truth of {case.name} differ in size")
        if case.source_light is not None and case.light is not None:
            lighting = options.benchmark.lighting
            self._changes_shadows = lighting.changes_shadows(case.source_light, case.light)
        self.cache_key += [self._input.metadata.pixel_hash, str(self._changes_shadows)]

    @cached_property
    def diagnostics(self) -> "Diagnostics | None":
        """The diagnostics of this case, if they were asked for."""
        if self._input is None:
            return None
        from relightbench.metrics.diagnostics import Diagnostics

        target = self.truth.decoded.pixels
        return Diagnostics(self._input.decoded.pixels, target, self._changes_shadows)


class _BatchScorer:
    """Scores a batch of truths at a time, so that all their cases and submissions share features.

    Attributes:
        truth_report: The notes on the ground truth, after `score_batches`.
        mark: Whether the ground truth is synthetic or private, after `score_batches`.
    """

    def __init__(
        self,
        split: Split,
        submissions: Sequence[_Predictions],
        options: ScoringOptions,
        cache: ScoreCache,
    ) -> None:
        if options.diagnostics and not split.has_inputs:
            raise RelightbenchError("the diagnostics need the inputs; give them with --inputs")
        self._split = split
        self._submissions = submissions
        self._options = options
        self._cache = cache
        self._cases: dict[_Target, list[Case]] = defaultdict(list)
        for case in split.cases:
            if case.truth is None:
                raise RelightbenchError(f"{case.name} has no truth")
            self._cases[_Target(case.truth, case.mask)].append(case)
        self._stored_sizes = {truth: truth.read_stored_size() for truth, _ in self._cases}
        pixel_count = sum(
            self._estimate_pixel_count(truth) * (1 + len(submissions) * len(cases))
            for (truth, _), cases in self._cases.items()
        )
        self._metrics = MetricCollection(options, pixel_count / 1e6)
        self._cache_key = [
            options.metrics,
            self._metrics.signature_fields,
            self._metrics.is_cacheable or None,
        ]
        self._truth_results: dict[Picture, ImageResult] = {}
        self._mask_results: dict[_Target, ImageResult] = {}
        self._truth_marks = {split.mark}
        self.truth_report = ValidationReport()
        self.mark = ""

    def score_batches(self) -> None:
        """Fill in the `results` of every submission.

        Raises:
            ValidationError: A truth or a mask is unusable.
        """
        batches = list(self._iter_batches())
        max_pixels = max(
            len(batch) * self._estimate_pixel_count(batch[0].truth) for batch in batches
        )
        worker_count = self._options.jobs or get_default_worker_count(
            self._metrics.estimate_worker_bytes(max_pixels)
        )
        progress_label = "Scoring" if self._options.progress else None
        map_in_threads(self._score_batch, batches, worker_count, progress_label)
        self.mark = merge_marks(*self._truth_marks)
        truth_results = [self._truth_results[truth] for truth in self._stored_sizes]
        self.truth_report = summarize_image_results(truth_results)
        if problems := self.truth_report.problems:
            raise ValidationError(f"the truth {self._split.name} cannot be used", problems)
        if problems := sorted({result.problem for result in self._mask_results.values()} - {""}):
            raise ValidationError("the masks cannot be used", problems)

    def score_sets(self) -> None:
        """Fill in the `set_scores` of every valid submission, after `score_batches`."""
        if not self._metrics.set_metrics:
            return
        cases = self._split.cases
        for submission in self._submissions:
            if not submission.is_rejected:
                hashes = [submission.results[case.name].pixel_hash for case in cases]
                key = [*self._cache_key, "set", self.signature, *hashes]
                compute = partial(self._compute_set_scores, submission)
                submission.set_scores = self._cache.get_or_compute(key, compute)

    @cached_property
    def signature(self) -> Signature:
        """The signature, after `score_batches`."""
        targets = [_Target(case.truth, case.mask) for case in self._split.cases if case.truth]
        truth_hashes = [self._truth_results[target.truth].pixel_hash for target in targets]
        mask_hashes = [
            self._mask_results.get(target, ImageResult()).pixel_hash for target in targets
        ]
        return replace(
            Signature.from_truth(self._options.benchmark, truth_hashes, self.mark),
            masks=hash_strings(mask_hashes)[:12] if any(mask_hashes) else "",
            metric_fields=tuple(self._metrics.signature_fields),
        )

    @cached_property
    def _target_set(self) -> TargetSet:
        # Distinctness is judged by pixels, so that a layout with copies of a truth scores the same.
        truths = {self._truth_results[truth].pixel_hash: truth for truth in self._stored_sizes}
        return self._metrics.prepare_target_set(truth.read() for truth in truths.values())

    def _compute_set_scores(self, submission: _Predictions) -> dict[str, float]:
        def read_prediction(case: Case) -> images.Pixels:
            pixels = submission.pictures[case.name].read()
            if case.truth and submission.results[case.name].is_resized:
                size = CachedImage(case.truth, self._cache).metadata.size
                return images.resize_bicubic(pixels, size)
            return pixels

        return self._target_set.score(map(read_prediction, self._split.cases))

    def _estimate_pixel_count(self, truth: Picture) -> int:
        transformed_size = self._options.benchmark.size if truth.transform else None
        width, height = transformed_size or self._stored_sizes[truth]
        return min(max(1, width * height), images.MAX_PIXEL_COUNT)

    def _iter_batches(self) -> Iterator[Sequence[_Target]]:
        groups = defaultdict(list)
        for target in self._cases:
            truth = target.truth
            groups[self._stored_sizes[truth], truth.transform, bool(target.mask)].append(target)
        for targets in groups.values():
            batch_size = self._metrics.get_batch_size(self._estimate_pixel_count(targets[0].truth))
            yield from batched(targets, batch_size)

    def _score_batch(self, targets: Sequence[_Target]) -> None:
        # A transform or an EXIF orientation can give images of one stored size different sizes.
        by_size = defaultdict(list)
        for target in targets:
            if loaded := self._load_target(target):
                by_size[loaded.truth.metadata.size].append(loaded)
        if self._submissions:
            for same_size in by_size.values():
                self._score_same_size(same_size)
        self._cache.commit()

    def _load_target(self, target: _Target) -> _LoadedTarget | None:
        """Record the validation results of `target`, and return it unless it has a problem."""
        truth = self._open_truth(target.truth)
        if truth is None:
            return None
        if target.mask is None:
            return _LoadedTarget(self._cases[target], truth, mask=None, mask_hash="")
        result = self._mask_results[target] = ImageResult(target.mask.file.path)
        try:
            mask = self._read_mask(target.mask, truth.metadata.size)
        except RelightbenchError as error:
            result.problem = str(error)
            return None
        result.pixel_hash = hash_bytes(np.packbits(mask).data)
        return _LoadedTarget(self._cases[target], truth, mask, result.pixel_hash)

    def _read_mask(self, picture: Picture, size: images.Size) -> NDArray[np.bool_]:
        decoded = picture.decode()
        width, height = images.get_image_size(decoded.pixels)
        try:
            if (width, height) != size:
                raise images.ImageError(
                    f"is {width} x {height}, but its truth is scored at {size[0]} x {size[1]}"
                )
            mask = images.extract_mask(decoded)
            self._metrics.validate_mask(mask)
        except RelightbenchError as error:
            raise RelightbenchError(f"{picture.file.path} {error}") from error
        return mask

    def _open_truth(self, picture: Picture) -> CachedImage | None:
        """Record the validation result of `picture`, and return it unless it has a problem."""
        truth = CachedImage(picture, self._cache)
        result = self._truth_results[picture] = ImageResult(picture.file.path)
        try:
            metadata = truth.metadata
        except RelightbenchError as error:
            result.problem = str(error)
            return None
        if min(metadata.size) < self._metrics.min_side:
            result.problem = (
                f"{result.path} is {metadata.width} x {metadata.height}; these metrics and crop "
                f"need sides of {self._metrics.min_side} or more"
            )
            return None
        result.pixel_hash = metadata.pixel_hash
        result.notes += metadata.notes
        self._truth_marks.add(metadata.mark)
        return truth

    def _score_same_size(self, targets: Sequence[_LoadedTarget]) -> None:
        prepared = None  # The targets are prepared only if a score is missing from the cache.
        loaded_cases = (
            _LoadedCase(case, target, index, self._options)
            for index, target in enumerate(targets)
            for case in target.cases
        )
        width, height = targets[0].truth.metadata.size
        for cases in batched(loaded_cases, self._metrics.get_batch_size(width * height)):
            for submission in self._submissions:
                pending = {
                    case: pixels
                    for case in cases
                    if (pixels := self._load_unscored(submission, case)) is not None
                }
                if not pending:
                    continue
                if prepared is None:
                    prepared = self._metrics.prepare_targets(
                        [target.truth.decoded.pixels for target in targets],
                        [target.mask for target in targets],
                    )
                indices = [case.target_index for case in pending]
                scores = prepared.score(list(pending.values()), indices)
                for (case, pixels), values in zip(pending.items(), scores, strict=True):
                    self._record_scores(submission.results[case.name], case, pixels, values)

    def _load_unscored(self, submission: _Predictions, case: _LoadedCase) -> images.Pixels | None:
        """Validate a prediction, and return its pixels unless it is rejected or cached."""
        if case.name not in submission.pictures:
            return None
        prediction = CachedImage(submission.pictures[case.name], self._cache)
        size = case.truth.metadata.size
        result = validate_image(prediction, case.truth, self._options.resize)
        submission.results[case.name] = result
        if result.problem:
            submission.is_rejected = True
        if submission.is_rejected:
            return None
        if cached := self._cache.get([*self._cache_key, *case.cache_key, result.pixel_hash]):
            result.values, notes = cached
            result.notes += notes
            return None
        pixels = prediction.decoded.pixels
        return images.resize_bicubic(pixels, size) if result.is_resized else pixels

    def _record_scores(
        self,
        result: ImageResult,
        case: _LoadedCase,
        pixels: images.Pixels,
        values: dict[str, float],
    ) -> None:
        notes = detect_saving_mistakes(pixels, case.truth.decoded.pixels)
        result.notes += notes
        result.values = {**values, **(case.diagnostics(pixels) if case.diagnostics else {})}
        key = [*self._cache_key, *case.cache_key, result.pixel_hash]
        self._cache.put(key, [result.values, notes])
