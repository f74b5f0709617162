"""The public function `explain`."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from pathlib import Path

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import Picture
from relightbench.errors import RelightbenchError
from relightbench.io.images import Pixels
from relightbench.io.storage import PathLike
from relightbench.metrics.lpips.network import LPIPS_NETWORKS
from relightbench.metrics.lpips.weights import download_backbone, load_lpips_weights
from relightbench.metrics.ssim import SSIM_WINDOWS
from relightbench.scoring.evaluation import open_split, require_valid_result, score_submissions
from relightbench.scoring.explain import conventions
from relightbench.scoring.explain.conventions import GEOMETRIES, Convention, Geometry
from relightbench.scoring.options import ScoringOptions
from relightbench.scoring.signature import Signature
from relightbench.scoring.submission import open_submission
from relightbench.utils.parallel import map_in_threads
from relightbench.utils.resources import get_default_worker_count

_CONVENTION_GENERATORS = {
    "psnr": conventions.generate_psnr_conventions,
    "rmse": conventions.generate_rmse_conventions,
    "ssim": conventions.generate_ssim_conventions,
}
_METRIC_NAMES = (*_CONVENTION_GENERATORS, "lpips")
_CLOSEST_COUNT = 3
_FLOAT_IMAGE_BYTES_PER_PIXEL = 100


@dataclass(frozen=True)
class Candidate:
    """One metric's value under one convention and geometry."""

    convention: Convention
    geometry: Geometry
    value: float


@dataclass(frozen=True)
class Match:
    """Conventions that together reproduce every expected value.

    Attributes:
        candidates: One for each expected metric.
        signature: What identifies these scores, or None if a convention is a known mistake.
        options: The options with which `evaluate` gives them, or None if it cannot.
    """

    candidates: dict[str, Candidate]
    signature: str | None
    options: str | None


@dataclass(frozen=True)
class Explanation:
    """The outcome of `explain`.

    Attributes:
        expected: Each metric's expected value, with its printed digits.
        matches: Every combination that reproduces all of them, the most usual first.
        closest: For each metric, the three candidates nearest to its expected value.
        notes: What was not tried, and why.
    """

    expected: dict[str, Decimal]
    matches: list[Match]
    closest: dict[str, list[Candidate]]
    notes: list[str]


def is_reproduced(value: float, expected: Decimal) -> bool:
    """Return whether `value` rounds to `expected`, at the digits that `expected` has."""
    half_unit = 0.5 * 10.0 ** int(expected.as_tuple().exponent)
    return abs(value - float(expected)) <= half_unit * (1 + 1e-9)


def _parse_expected_values(expect: str | Mapping[str, str | float]) -> dict[str, Decimal]:
    if isinstance(expect, str):
        entries = [entry.partition("=")[::2] for entry in expect.split(",") if entry.strip()]
    else:
        entries = [(name, str(value)) for name, value in expect.items()]
    expected = {}
    for written_name, text in entries:
        name = written_name.strip().lower()
        if name not in _METRIC_NAMES or name in expected:
            raise RelightbenchError(
                f"expect takes each of {', '.join(_METRIC_NAMES)} at most once, with a decimal "
                f"point, as in ssim=0.822,psnr=22.12; got {written_name.strip()!r}"
            )
        try:
            expected[name] = Decimal(text)
            is_valid = expected[name].is_finite() and abs(expected[name].adjusted()) < 20
        except InvalidOperation:
            is_valid = False
        if not is_valid:
            raise RelightbenchError(f"the expected {name} must be a finite number, got {text!r}")
    if not expected:
        raise RelightbenchError("expect names no metric; give values as in ssim=0.822,psnr=22.12")
    return {name: expected[name] for name in _METRIC_NAMES if name in expected}


class _ConventionSearch:
    """Computes candidates a metric at a time, for the geometries that still fit."""

    def __init__(
        self,
        pairs: Sequence[tuple[Picture, Picture]],
        expected: dict[str, Decimal],
        options: ScoringOptions,
    ) -> None:
        self._pairs = pairs
        self._expected = expected
        self._options = options
        sizes = [target.read_stored_size() for _, target in pairs]
        if options.benchmark.size and pairs[0][1].transform:
            sizes = [options.benchmark.size]
        self._max_pixel_count = max(width * height for width, height in sizes)
        self._min_side = min(map(min, sizes))
        self._geometries = list(GEOMETRIES)
        self.candidates: dict[str, list[Candidate]] = {name: [] for name in expected}
        self.notes: list[str] = []

    def search_pixel_metric(self, name: str) -> None:
        """Try every convention of `name`, and drop the geometries that fail if any fits."""
        min_side = len(SSIM_WINDOWS["gaussian"].taps) if name == "ssim" else 1
        self._add_candidates(list(_CONVENTION_GENERATORS[name]()), self._geometries, min_side)
        if matching := {candidate.geometry for candidate in self._list_matching(name)}:
            self._geometries = [geometry for geometry in self._geometries if geometry in matching]

    def search_lpips(self, vgg_weights: PathLike | None) -> None:
        """Try AlexNet, and the much slower VGG only if AlexNet does not fit."""
        # Papers that crop a border for PSNR and SSIM usually do not for LPIPS.
        uncropped = [replace(geometry, crop_border=0) for geometry in self._geometries]
        geometries = list(dict.fromkeys([*uncropped, *self._geometries]))
        progress = self._options.progress
        for network in LPIPS_NETWORKS:
            if self._list_matching("lpips"):
                self.notes.append("LPIPS with VGG was not tried, since AlexNet fits.")
                return
            if network == "alex":
                weights = load_lpips_weights(network, self._options.lpips_weights, progress)
            else:
                try:
                    source = vgg_weights or download_backbone(network)
                except RelightbenchError as error:
                    self.notes.append(f"LPIPS with VGG was not tried: {error}; see --vgg-weights.")
                    return
                weights = load_lpips_weights(network, source)
            self._add_candidates(
                list(conventions.generate_lpips_conventions(weights)),
                geometries,
                LPIPS_NETWORKS[network].min_side,
                LPIPS_NETWORKS[network].bytes_per_pixel,
            )

    def _add_candidates(
        self,
        metric_conventions: list[Convention],
        geometries: list[Geometry],
        min_side: int,
        bytes_per_pixel: int = _FLOAT_IMAGE_BYTES_PER_PIXEL,
    ) -> None:
        geometries = [
            geometry
            for geometry in geometries
            if geometry.resizer or self._min_side - 2 * geometry.crop_border >= min_side
        ]
        measures = list(dict.fromkeys(convention.measure for convention in metric_conventions))

        def measure_pair(
            pair: tuple[Picture, Picture],
        ) -> list[tuple[int, dict[Callable[[Pixels, Pixels], float], float]]]:
            """Return the pixel count and each measure's statistic, for each geometry."""
            images = [picture.read() for picture in pair]
            transformed = (geometry.apply(*images) for geometry in geometries)
            return [
                (target.size // 3, {measure: measure(prediction, target) for measure in measures})
                for prediction, target in transformed
            ]

        name = metric_conventions[0].metric
        worker_count = self._options.jobs or get_default_worker_count(
            bytes_per_pixel * self._max_pixel_count
        )
        label = f"Trying {name}" if self._options.progress else None
        rows = map_in_threads(measure_pair, self._pairs, worker_count, label)
        for geometry, results in zip(geometries, zip(*rows, strict=True), strict=True):
            pixel_counts = [pixel_count for pixel_count, _ in results]
            for convention in metric_conventions:
                values = [statistics[convention.measure] for _, statistics in results]
                score = convention.aggregate(values, pixel_counts)
                self.candidates[name].append(Candidate(convention, geometry, score))

    def _list_matching(self, name: str) -> list[Candidate]:
        expected = self._expected[name]
        return [item for item in self.candidates[name] if is_reproduced(item.value, expected)]

    def generate_combinations(self) -> Iterator[dict[str, Candidate]]:
        """Yield each set of matching candidates that share a geometry, LPIPS's crop aside."""
        for geometry in self._geometries:
            choices = []
            for name in self._expected:
                allowed = {geometry}
                if name == "lpips" and len(self._expected) > 1:
                    allowed.add(replace(geometry, crop_border=0))
                choices.append(
                    [item for item in self._list_matching(name) if item.geometry in allowed]
                )
            for combination in itertools.product(*choices):
                yield dict(zip(self._expected, combination, strict=True))

    def list_closest(self, name: str) -> list[Candidate]:
        """Return the conventions nearest to the expected value, each in its best geometry."""
        expected = float(self._expected[name])
        ordered = sorted(self.candidates[name], key=lambda item: abs(item.value - expected))
        best_by_convention: dict[Convention, Candidate] = {}
        for candidate in ordered:
            best_by_convention.setdefault(candidate.convention, candidate)
        return list(best_by_convention.values())[:_CLOSEST_COUNT]


def _build_match(candidates: dict[str, Candidate], base_signature: Signature) -> Match:
    chosen = {name: candidate.convention for name, candidate in candidates.items()}
    if any(convention.is_mistake for convention in chosen.values()):
        return Match(candidates, signature=None, options=None)
    geometry = next(iter(candidates.values())).geometry
    fields = [f"ssim:{chosen['ssim'].field}"] if "ssim" in chosen else []
    fields.append(f"crop:{geometry.crop_border}")
    deviations = [field for convention in chosen.values() for field in convention.deviations]
    options = [f"--metrics {','.join(chosen)}"]
    if "ssim" in chosen and chosen["ssim"].field != "gaussian":
        options.append(f"--ssim {chosen['ssim'].field}")
    if "lpips" in chosen:
        fields.append(f"lpips:{chosen['lpips'].field}")
        if chosen["lpips"].field.startswith("vgg"):
            options.append("--lpips-net vgg")
        if candidates["lpips"].geometry != geometry:
            deviations.append("lpips-crop:0")
    if geometry.crop_border:
        options.append(f"--crop-border {geometry.crop_border}")
    if geometry.resizer:
        resizer = geometry.resizer.lower().replace(" ", "-")
        deviations.append(f"size:{conventions.RESIZED_SIDE}-{resizer}")
    is_resized = base_signature.is_resized and not geometry.resizer
    if is_resized:
        options.append("--resize")
    signature = replace(base_signature, metric_fields=(*fields, *deviations), is_resized=is_resized)
    return Match(candidates, str(signature), options=None if deviations else " ".join(options))


def _count_departures(match: Match) -> tuple[int, int]:
    """Return a sort key: the number of mistakes, then of choices that differ from our defaults."""
    candidates = match.candidates.values()
    mistake_count = sum(candidate.convention.is_mistake for candidate in candidates)
    deviation_count = sum(len(candidate.convention.deviations) for candidate in candidates)
    geometries = {candidate.geometry for candidate in candidates} - {Geometry()}
    return mistake_count, deviation_count + len(geometries)


def explain(
    predictions: PathLike,
    *,
    expect: str | Mapping[str, str | float],
    track: int | None = None,
    benchmark: str | Benchmark | None = None,
    truth: PathLike | None = None,
    data: PathLike | None = None,
    split: PathLike | None = None,
    match: str | None = None,
    lpips_weights: PathLike | None = None,
    vgg_weights: PathLike | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> Explanation:
    """Score a submission under the conventions that papers use, and find those that fit.

    Args:
        predictions: The path of a directory or zip of images.
        expect: Values of `psnr`, `rmse`, `ssim` or `lpips`, such as `"ssim=0.820,psnr=22.12"`.
            Each must be reproduced to its last digit, so give trailing zeros as text.
        track: AIM 2020's track 1 or 3.
        benchmark: Another benchmark. The default is `pairs`.
        truth: The ground truth as a directory or zip, in place of `data` and `split`.
        data: The data root.
        split: A split's name, or a manifest's path.
        match: A glob pattern that selects the files to read.
        lpips_weights: A file of torchvision's AlexNet weights.
        vgg_weights: A file of torchvision's VGG-16 weights.
        jobs: The number of threads.
        progress: Whether to show progress bars on stderr.

    Returns:
        The matching combinations, and each metric's closest values.

    Raises:
        ValidationError: The submission or the ground truth cannot be scored.
        RelightbenchError: `expect` is malformed, or AlexNet's weights are unavailable.
    """
    expected = _parse_expected_values(expect)
    options = ScoringOptions.from_keywords(
        {
            "track": track,
            "benchmark": benchmark,
            "truth": truth,
            "data": data,
            "split": split,
            "match": match,
            "lpips_weights": lpips_weights,
            "jobs": jobs,
            "progress": progress,
            "metrics": "psnr",
            "resize": True,  # Papers often save their outputs at a smaller size.
        },
        default_benchmark="pairs",
    )
    if options.benchmark.task.estimates_light:
        raise RelightbenchError(f"explain compares images, and {options.benchmark.name} has none")
    path = Path(predictions)
    with ExitStack() as stack:
        truth_split = open_split(options, stack)
        result = require_valid_result(score_submissions(truth_split, [path], options)[0])
        submission = open_submission(result.name, path, stack, match)
        pictures, _ = submission.match_pictures(truth_split, options.benchmark)
        pairs = [(pictures[case.name], case.truth) for case in truth_split.cases if case.truth]
        search = _ConventionSearch(pairs, expected, options)
        for name in expected:
            if name == "lpips":
                search.search_lpips(vgg_weights)
            else:
                search.search_pixel_metric(name)
    base_signature = Signature.parse(result.signature)
    notes = [*result.notes, *search.notes]
    if base_signature.masks:
        base_signature = replace(base_signature, masks="")
        notes.append("Whole images were scored, without the benchmark's masks.")
    matches = [_build_match(chosen, base_signature) for chosen in search.generate_combinations()]
    return Explanation(
        expected=expected,
        matches=sorted(matches, key=_count_departures),
        closest={name: search.list_closest(name) for name in expected},
        notes=notes,
    )
