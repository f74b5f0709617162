"""Metrics that users supply, and the parser of the `metrics` option."""

import inspect
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from relightbench.errors import RelightbenchError
from relightbench.metrics.registry import DIAGNOSTIC_SPECS, IMAGE_METRICS, METRIC_SPECS, SET_METRICS
from relightbench.utils.hashing import hash_bytes, hash_file
from relightbench.utils.plugins import hash_source_files, load_plugin

_ITEM_KEYS = {"name", "scene", "light", "source_light", "estimate", "rank"}
_RESERVED_NAMES = {*METRIC_SPECS, *DIAGNOSTIC_SPECS, *_ITEM_KEYS}


class CustomMetric:
    """A user's function of a prediction and its ground truth, both H x W x 3 uint8 arrays.

    The function may have these attributes:

    - `higher_is_better`: the direction in which it ranks.
    - `version`: any value, which enters the signature.
    - `files`: every file that its values depend on, apart from its code. Their hashes enter the
      signature. Without this attribute, its values are never cached.
    - `extract_features`: maps an image to a vector, and makes the metric set-level. The function
      then receives two arrays, with a row for each prediction and for each ground truth.

    Args:
        source: The function, or `module:function`.

    Raises:
        RelightbenchError: `source` names no callable, or one of its `files` cannot be read.
    """

    def __init__(self, source: str | Callable[..., Any]) -> None:
        if isinstance(source, str):
            function = load_plugin(source)
            module_name, _, function_name = source.partition(":")
            code_hashes = hash_source_files(function, module_name)
        else:
            function = source
            function_name = getattr(source, "__name__", type(source).__name__)
            code_hashes = hash_source_files(function)
        if not callable(function):
            raise RelightbenchError(f"the metric {source} is not callable")
        self.function: Any = function
        name = re.sub(r"\W+", "_", function_name).strip("_")
        self.name = f"own_{name}" if name in _RESERVED_NAMES else name
        higher_is_better = getattr(function, "higher_is_better", None)
        self.direction = 0 if higher_is_better is None else 1 if higher_is_better else -1
        self.is_set_level = hasattr(function, "extract_features")
        self.accepts_mask = _has_mask_parameter(function)
        identity = [*code_hashes.values(), getattr(function, "version", ""), *self._hash_files()]
        self.signature = f"metric:{self.name}-{hash_bytes(repr(identity).encode())[:8]}"
        # An object that is passed directly may hold state that no file shows.
        is_named_code = isinstance(source, str) and bool(code_hashes)
        self.is_cacheable = is_named_code and hasattr(function, "files")
        self._lock = threading.Lock()  # The function need not be thread-safe.

    def _hash_files(self) -> list[str]:
        files = getattr(self.function, "files", ())
        try:
            paths = [files] if isinstance(files, str | os.PathLike) else files
            return [hash_file(Path(path).expanduser()) for path in paths]
        except (OSError, TypeError) as error:
            raise RelightbenchError(
                f"{self.name}.files must list readable files, got {files!r}: {error}"
            ) from error

    @contextmanager
    def _guard_call(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:
            raise RelightbenchError(f"the metric {self.name} failed: {error!r}") from error

    def extract_features(self, image: Any) -> Any:
        """Return a set-level metric's feature vector for `image`."""
        import numpy as np

        with self._guard_call():
            return np.array(self.function.extract_features(image.copy())).ravel()

    def __call__(self, prediction: Any, target: Any, mask: Any = None) -> float:
        """Return the value for copies of the arguments, which the function may modify.

        A function without a `mask` parameter receives images that are black outside `mask`.
        """
        keywords = {}
        if mask is not None and self.accepts_mask:
            keywords["mask"] = mask.copy()
        elif mask is not None:
            prediction, target = (image * mask[..., None] for image in (prediction, target))
        with self._guard_call():
            value = float(self.function(prediction.copy(), target.copy(), **keywords))
        if not math.isfinite(value):
            raise RelightbenchError(f"the metric {self.name} returned {value}, which is not finite")
        return value


def _has_mask_parameter(function: Callable[..., Any]) -> bool:
    with suppress(TypeError, ValueError):  # Some built-in functions have no signature.
        return "mask" in inspect.signature(function).parameters
    return False


def parse_metrics(
    metrics: str | Sequence[str | Callable[..., Any]],
) -> tuple[tuple[str, ...], tuple[CustomMetric, ...]]:
    """Parse the `metrics` option.

    Args:
        metrics: Built-in names, `module:function` names and callables, or a comma-separated string.

    Returns:
        The built-in names in the registry's order, with `mps` expanded, and the custom metrics.

    Raises:
        RelightbenchError: A name is unknown, or two custom metrics share a name.
    """
    entries = [name.strip() for name in metrics.split(",")] if isinstance(metrics, str) else metrics
    names = set()
    custom_metrics = []
    for entry in entries:
        if callable(entry) or ":" in entry:
            custom_metrics.append(CustomMetric(entry))
        else:
            names.add(entry.lower().replace("-", "_"))
    built_in_names = (*IMAGE_METRICS, *SET_METRICS)
    if unknown_names := names - {*built_in_names, "mps"}:
        raise RelightbenchError(
            f"the metrics are mps, {', '.join(built_in_names)} and your own as module:function; "
            f"{min(unknown_names)!r} is not one"
        )
    if len({metric.name for metric in custom_metrics}) < len(custom_metrics):
        raise RelightbenchError("two metrics have the same name; rename one of the functions")
    if "mps" in names:
        names |= {"ssim", "lpips"}
    return tuple(name for name in built_in_names if name in names), tuple(custom_metrics)
