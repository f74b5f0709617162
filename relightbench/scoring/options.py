"""The scoring options. `ScoringOptions` declares each one for Python and for the command line."""
# ruff: noqa: RUF009 (`_declare_option` returns a dataclass field)

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self, TypedDict

from relightbench.errors import RelightbenchError
from relightbench.io.storage import PathLike
from relightbench.metrics.custom import CustomMetric, parse_metrics
from relightbench.metrics.registry import IMAGE_METRICS, SET_METRICS
from relightbench.utils.resources import DEVICES

if TYPE_CHECKING:
    from relightbench.data.benchmark import Benchmark
    from relightbench.metrics.lpips.network import LpipsWeights


@dataclass(frozen=True)
class OptionSpec:
    """The default, constraints and help text of one option."""

    description: str
    default: Any = None
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    is_path: bool = False
    metavar: str | None = None


def _declare_option(description: str, default: Any = None, **constraints: Any) -> Any:
    spec = OptionSpec(description, default, **constraints)
    return field(default=default, metadata={"spec": spec})


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """Validated scoring options. Create them with `from_keywords`."""

    benchmark: "Benchmark"
    truth: PathLike | None = _declare_option(
        "Ground truth as a directory, zip or table, in place of the data root.", is_path=True
    )
    data: PathLike | None = _declare_option(
        "The data root [default: RELIGHTBENCH_DATA, else in the cache].", is_path=True
    )
    split: PathLike | None = _declare_option(
        "A split's name, or a manifest's path [default: the benchmark's first]."
    )
    inputs: PathLike | None = _declare_option("The inputs, if --truth is given.", is_path=True)
    match: str | None = _declare_option(
        "Read only the files named like this, such as '*_fake_B.png'.", metavar="PATTERN"
    )
    resize: bool = _declare_option(
        "Resize predictions of the wrong size instead of rejecting them.", False
    )
    skip_split_check: bool = _declare_option(
        "Accept predictions that look like those of another split with the same names.", False
    )
    diagnostics: bool = _declare_option("Also measure whether the light moved.", False)
    metrics: tuple[str, ...] = _declare_option(  # Only the built-in ones are stored here.
        f"Any of {', '.join((*IMAGE_METRICS, *SET_METRICS))} and module:function; MPS follows from "
        "SSIM and LPIPS [default: the benchmark's, which for most is psnr,ssim,lpips]."
    )
    custom_metrics: tuple[CustomMetric, ...] = ()
    ssim: str = _declare_option(
        "The window: 11 x 11 Gaussian, or 7 x 7 uniform.",
        "gaussian",
        choices=("gaussian", "uniform"),
    )
    lpips_net: str = _declare_option("The LPIPS backbone.", "alex", choices=("alex", "vgg"))
    lpips_weights: "PathLike | LpipsWeights | None" = _declare_option(
        "Its weights [default: RELIGHTBENCH_LPIPS_WEIGHTS, else downloaded].", is_path=True
    )
    dists_weights: PathLike | None = _declare_option(
        "torchvision's VGG-16 weights, for dists [default: downloaded].", is_path=True
    )
    inception_weights: PathLike | None = _declare_option(
        "torch-fidelity's Inception weights, for fid and kid [default: downloaded].", is_path=True
    )
    masks: PathLike | None = _declare_option(
        "A directory or zip of images named like the cases; only pixels where they are non-zero "
        "are scored.",
        is_path=True,
    )
    crop_border: int = _declare_option("Pixels to cut from each side before scoring.", 0, minimum=0)
    device: str = _declare_option("Where networks run.", "auto", choices=DEVICES)
    jobs: int | None = _declare_option(
        "Workers [default: what the cores and memory allow].", minimum=1
    )
    cache: bool = _declare_option("Reuse the stored scores of unchanged images.", False)
    progress: bool = _declare_option("Show progress bars on stderr.", False)

    @classmethod
    def from_keywords(
        cls, keywords: "ScoringKeywords", default_benchmark: "str | Benchmark | None" = None
    ) -> Self:
        """Resolve the benchmark and the metrics in `keywords`, and validate the other values.

        Args:
            keywords: The scoring keywords of a public function.
            default_benchmark: The benchmark if `keywords` has neither `benchmark` nor `track`.

        Raises:
            RelightbenchError: A value is invalid, or two values conflict.
        """
        from relightbench.benchmarks.registry import find_benchmark

        values: dict[str, Any] = dict(keywords)
        name = values.pop("benchmark", None)
        track = values.pop("track", None)
        benchmark = find_benchmark(name or (default_benchmark if track is None else None), track)
        metrics, custom_metrics = parse_metrics(values.pop("metrics", None) or benchmark.metrics)
        return cls(benchmark=benchmark, metrics=metrics, custom_metrics=custom_metrics, **values)

    def __post_init__(self) -> None:
        for name, spec in OPTION_SPECS.items():
            value = getattr(self, name)
            if spec.choices and value not in spec.choices:
                choices = ", ".join(spec.choices)
                raise RelightbenchError(f"{name} must be one of {choices}, got {value!r}")
            if spec.minimum is not None and value is not None and value < spec.minimum:
                raise RelightbenchError(f"{name} must be >= {spec.minimum}, got {value!r}")
        if self.truth and (self.split or self.data):
            raise RelightbenchError("give either --truth, or --data and --split, not both")
        if self.masks and not self.benchmark.task.makes_images:
            raise RelightbenchError(
                f"masks apply to images, but {self.benchmark.name} scores lights"
            )


OPTION_SPECS: dict[str, OptionSpec] = {
    option.name: option.metadata["spec"] for option in fields(ScoringOptions) if option.metadata
}


class ScoringKeywords(TypedDict, total=False):
    """The types of the keywords, for type checkers, which cannot derive them from a dataclass."""

    track: int | None
    benchmark: "str | Benchmark | None"
    truth: PathLike | None
    data: PathLike | None
    split: PathLike | None
    inputs: PathLike | None
    match: str | None
    resize: bool
    skip_split_check: bool
    diagnostics: bool
    metrics: str | Sequence[str | Callable[..., float]] | None
    ssim: str
    lpips_net: str
    lpips_weights: "PathLike | LpipsWeights | None"
    dists_weights: PathLike | None
    inception_weights: PathLike | None
    masks: PathLike | None
    crop_border: int
    device: str
    jobs: int | None
    cache: bool
    progress: bool


def reject_unknown_keywords(function_name: str, keywords: Iterable[str]) -> None:
    """Raise the `TypeError` of the public function `function_name` for a non-scoring keyword."""
    known = ["track", "benchmark", *OPTION_SPECS]
    for keyword in keywords:
        if keyword not in known:
            message = f"{function_name}() got an unexpected keyword argument {keyword!r}"
            if suggestions := difflib.get_close_matches(keyword, known, n=1):
                message += f". Did you mean {suggestions[0]!r}?"
            raise TypeError(message)
