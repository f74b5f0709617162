"""Chooses the device for scoring, and computes LPIPS for batches on the CPU."""

import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relightbench.io.images import Pixels
from relightbench.metrics.lpips.network import BAND_PIXELS
from relightbench.metrics.pixelwise import Mask
from relightbench.utils.resources import get_cpu_count, select_device

if TYPE_CHECKING:
    from relightbench.metrics.lpips.cpu import CpuLpips

_MAX_BATCH_SIZE = 16
_BATCH_PIXELS = 2**20

# The seconds that one CPU core spends on a megapixel, for each metric that a GPU can take over.
_CORE_SECONDS_PER_MEGAPIXEL = {
    "lpips-alex": 0.08,
    "lpips-vgg": 1.2,
    "ssim": 0.02,
    "signed_ssim": 0.02,
    "delta_e": 0.2,
    "ms_ssim": 1.5,
    "dists": 12,
}
_CUDA_START_SECONDS = 6  # to import torch and initialise the driver and cuDNN


def get_batch_size(pixel_count: int) -> int:
    """Return how many images of `pixel_count` pixels share one pass over the LPIPS filters."""
    return max(1, min(_MAX_BATCH_SIZE, _BATCH_PIXELS // max(1, pixel_count)))


def select_scoring_device(
    requested: str, metric_names: Iterable[str], lpips_network: str, megapixels: float
) -> str:
    """Resolve `requested`. `auto` is CUDA only if the job outlasts the start of torch and CUDA."""
    if requested == "auto":
        keys = (f"lpips-{lpips_network}" if name == "lpips" else name for name in metric_names)
        core_seconds = megapixels * sum(_CORE_SECONDS_PER_MEGAPIXEL.get(key, 0) for key in keys)
        if core_seconds / get_cpu_count() <= _CUDA_START_SECONDS or not shutil.which("nvidia-smi"):
            return "cpu"
    return "cpu" if requested == "cpu" else select_device(requested)


def _stack_arrays(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.stack(arrays) if len(arrays) > 1 else arrays[0][None]


class CpuLpipsTargets:
    """The LPIPS features of targets of one size, valid until this thread prepares others."""

    def __init__(
        self, model: "CpuLpips", targets: Sequence[Pixels], masks: Sequence[Mask] | None
    ) -> None:
        self._model = model
        self._targets = _stack_arrays(targets)
        self._masks = None if masks is None else _stack_arrays(masks)
        # A large image is processed in bands, whose features are not retained.
        is_banded = targets[0].size > 3 * BAND_PIXELS
        self._features = (
            None if is_banded else model.extract_target_features(self._targets, self._masks)
        )

    def compute_distances(self, predictions: Sequence[Pixels], indices: list[int]) -> Any:
        """Return the distance from each prediction to the target at the matching index."""
        images = _stack_arrays(predictions)
        masks = None if self._masks is None else self._masks[indices]
        if self._features is None:
            return self._model.compare_images(images, self._targets[indices], masks)
        features = self._model.select_features(self._features, indices)
        return self._model.compute_distance(images, features, masks)
