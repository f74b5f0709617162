"""The requested metrics, on the selected device, for a few targets and any predictions."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relightbench.errors import RelightbenchError
from relightbench.io.images import Pixels
from relightbench.metrics import pixelwise
from relightbench.metrics.delta_e import compute_delta_e
from relightbench.metrics.lpips.network import BAND_PIXELS, LPIPS_NETWORKS, LpipsWeights
from relightbench.metrics.lpips.weights import load_lpips_weights
from relightbench.metrics.pixelwise import Mask
from relightbench.metrics.registry import IMAGE_METRICS, SET_METRICS, SIGNED_METRICS, compute_mps
from relightbench.metrics.signed import compute_signed_scores
from relightbench.metrics.ssim import SSIM_WINDOWS, compute_ssim
from relightbench.scoring import backends
from relightbench.scoring.options import ScoringOptions
from relightbench.utils.resources import select_device

if TYPE_CHECKING:
    from relightbench.metrics.lpips.cpu import CpuLpips
    from relightbench.scoring.torch_backend import TorchBackend

_IMAGE_BYTES_PER_PIXEL = 32
_EXTERNAL_METRICS = ("ms_ssim", "dists")


@dataclass(frozen=True)
class SetMetric:
    """A metric of two sets of images, computed from one feature vector for each image."""

    name: str
    extract_features: Callable[[Pixels], NDArray[Any]]
    compare_features: Callable[[NDArray[Any], NDArray[Any]], float]


@dataclass(frozen=True)
class _Backends:
    cpu_lpips: "CpuLpips | None"
    torch: "TorchBackend | None"


class MetricCollection:
    """The metrics that `options` requests.

    Args:
        options: The metrics, their variants and weights, and the device.
        megapixels: The size of the whole job, by which `auto` selects a device.

    Attributes:
        signature_fields: The `key:value` fields that identify the variants.
        min_side: The smallest side that the metrics and the crop accept.
        set_metrics: The set-level metrics.
        is_cacheable: Whether `signature_fields` identifies everything that the values depend on.

    Raises:
        RelightbenchError: Weights, an optional package or the requested device are unavailable.
    """

    def __init__(self, options: ScoringOptions, megapixels: float = 0) -> None:
        self.options = options
        self._megapixels = megapixels
        self.names = [name for name in options.metrics if name in IMAGE_METRICS]
        self.signature_fields: list[str] = []
        self.set_metrics: list[SetMetric] = []
        self.is_cacheable = all(metric.is_cacheable for metric in options.custom_metrics)
        self.pair_functions: dict[str, Callable[[Pixels, Pixels, Mask | None], float]] = {
            "psnr": pixelwise.compute_psnr,
            "ssim": partial(compute_ssim, variant=options.ssim),
            "rmse": pixelwise.compute_rmse,
            "delta_e": compute_delta_e,
            "gain_psnr": pixelwise.compute_gain_psnr,
        }
        self._min_sides = [1]
        self._lpips_weights: LpipsWeights | None = None
        self._dists_backbone: LpipsWeights | None = None
        self._add_built_in_metrics()
        self._add_inception_metrics()
        self._add_custom_metrics()
        self.min_side = max(self._min_sides) + 2 * options.crop_border
        # A job whose scores are all cached never starts a backend, unless that can fail.
        self._backends: _Backends | None = None
        self._lock = threading.Lock()
        if options.device not in ("auto", "cpu") or self._has_external_metrics():
            self.get_backends()

    def _add_built_in_metrics(self) -> None:
        options = self.options
        if any(name in SIGNED_METRICS for name in self.names):
            self._min_sides.append(len(SSIM_WINDOWS["uniform"].taps))
        if "ssim" in self.names:
            self.signature_fields.append(f"ssim:{options.ssim}")
            self._min_sides.append(len(SSIM_WINDOWS[options.ssim].taps))
        self.signature_fields.append(f"crop:{options.crop_border}")
        if "lpips" in self.names:
            weights = load_lpips_weights(options.lpips_net, options.lpips_weights, options.progress)
            self._lpips_weights = weights
            self.signature_fields.append(f"lpips:{weights.label}")
            self._min_sides.append(LPIPS_NETWORKS[weights.network].min_side)
        if not self._has_external_metrics():
            return
        from relightbench.metrics.external import perceptual

        if "ms_ssim" in self.names:
            self._min_sides.append(perceptual.MS_SSIM_MIN_SIDE)
        if "dists" in self.names:
            self._dists_backbone = perceptual.load_dists_backbone(options.dists_weights)
            tag = self._dists_backbone.unofficial_tag
            self.signature_fields.append(f"dists:unofficial-{tag}" if tag else "dists:vgg16")

    def _add_inception_metrics(self) -> None:
        options = self.options
        if not (names := [name for name in options.metrics if name in SET_METRICS]):
            return
        from relightbench.metrics.external import inception

        extractor = inception.InceptionFeatures(
            options.inception_weights, select_device(options.device), options.progress
        )
        functions = {"fid": inception.compute_fid, "kid": inception.compute_kid}
        self.set_metrics += [SetMetric(name, extractor, functions[name]) for name in names]
        self.signature_fields.append(f"inception:{extractor.label}")

    def _add_custom_metrics(self) -> None:
        for metric in self.options.custom_metrics:
            self.signature_fields.append(metric.signature)
            if metric.is_set_level:
                self.set_metrics.append(SetMetric(metric.name, metric.extract_features, metric))
            else:
                self.names.append(metric.name)
                self.pair_functions[metric.name] = metric

    def _has_external_metrics(self) -> bool:
        return any(name in _EXTERNAL_METRICS for name in self.names)

    def get_backends(self) -> _Backends:
        """Return the backends, which the first call creates."""
        with self._lock:
            self._backends = self._backends or self._create_backends()
            return self._backends

    def _create_backends(self) -> _Backends:
        options = self.options
        network = self._lpips_weights.network if self._lpips_weights else options.lpips_net
        device = backends.select_scoring_device(
            options.device, self.names, network, self._megapixels
        )
        cpu_lpips = torch_backend = None
        if device == "cpu" and self._lpips_weights:
            from relightbench.metrics.lpips.cpu import CpuLpips  # imports Numba

            cpu_lpips = CpuLpips(self._lpips_weights)
        if device != "cpu" or self._has_external_metrics():
            from relightbench.scoring.torch_backend import TorchBackend

            torch_backend = TorchBackend(
                device_name=device,
                metric_names=self.names,
                ssim_variant=options.ssim,
                lpips_weights=self._lpips_weights,
                dists_backbone=self._dists_backbone,
            )
        return _Backends(cpu_lpips, torch_backend)

    def get_batch_size(self, pixel_count: int) -> int:
        """Return how many images of `pixel_count` pixels are best scored together."""
        return backends.get_batch_size(pixel_count)

    def estimate_worker_bytes(self, pixel_count: int) -> int:
        """Return the host memory that one worker holds while it compares `pixel_count` pixels."""
        weights = self._lpips_weights
        lpips_bytes = LPIPS_NETWORKS[weights.network].bytes_per_pixel if weights else 0
        return max(
            _IMAGE_BYTES_PER_PIXEL * pixel_count, lpips_bytes * min(pixel_count, BAND_PIXELS)
        )

    def crop(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return `image`, or a mask, without the border that `crop_border` excludes."""
        border = self.options.crop_border
        return image[border:-border, border:-border].copy() if border else image

    def validate_mask(self, mask: Mask) -> None:
        """Raise `RelightbenchError` unless these metrics can be computed inside `mask`."""
        if self.set_metrics:
            raise RelightbenchError(
                f"cannot be applied to {self.set_metrics[0].name}, which scores a set of whole "
                "images; remove that metric"
            )
        if not self.crop(mask).any():
            border = self.options.crop_border
            location = f" inside crop_border={border}" if border else ""
            raise RelightbenchError(f"has no non-zero pixel{location}, so nothing would be scored")

    def prepare_targets(
        self, targets: Sequence[Pixels], masks: Sequence[Mask | None] | None = None
    ) -> "TargetBatch":
        """Do the work that all predictions of `targets` share.

        Args:
            targets: H x W x 3 uint8 images of one size, before cropping.
            masks: For each target, an H x W bool array that passed `validate_mask`, or None.

        Returns:
            A batch that is valid in this thread until it prepares other targets.
        """
        masks = masks or [None] * len(targets)
        cropped_masks = [None if mask is None else self.crop(mask) for mask in masks]
        return TargetBatch(self, [self.crop(target) for target in targets], cropped_masks)

    def prepare_target_set(self, targets: Iterable[Pixels]) -> "TargetSet":
        """Extract the set-level metrics' features from `targets`, which may differ in size."""
        return TargetSet(self, targets)


class TargetBatch:
    """Cropped targets of one size, with their masks and any LPIPS features."""

    def __init__(
        self, collection: MetricCollection, targets: list[Pixels], masks: list[Mask | None]
    ) -> None:
        self._collection = collection
        self._backends = collection.get_backends()
        self._targets = targets
        self._masks = masks
        present_masks = [mask for mask in masks if mask is not None]
        self._is_partly_masked = 0 < len(present_masks) < len(masks)
        self._lpips_targets = None
        if (model := self._backends.cpu_lpips) and not self._is_partly_masked:
            self._lpips_targets = backends.CpuLpipsTargets(model, targets, present_masks or None)

    def score(
        self, predictions: Sequence[Pixels], target_indices: list[int]
    ) -> list[dict[str, float]]:
        """Return each uncropped prediction's values against the target at the matching index."""
        cropped = [self._collection.crop(prediction) for prediction in predictions]
        if not self._is_partly_masked:
            return self._score_cropped(cropped, target_indices)
        values = []
        for prediction, index in zip(cropped, target_indices, strict=True):
            batch = TargetBatch(self._collection, [self._targets[index]], [self._masks[index]])
            values += batch._score_cropped([prediction], [0])
        return values

    def _score_cropped(
        self, predictions: list[Pixels], indices: list[int]
    ) -> list[dict[str, float]]:
        targets = [self._targets[index] for index in indices]
        masks = [self._masks[index] for index in indices]
        batched: dict[str, Sequence[float]] = {}
        if self._lpips_targets:
            batched["lpips"] = self._lpips_targets.compute_distances(predictions, indices)
        if self._backends.torch:
            present_masks = [mask for mask in masks if mask is not None] or None
            batched.update(self._backends.torch.compute_values(predictions, targets, present_masks))
        return [
            self._complete_values({name: values[row] for name, values in batched.items()}, *pair)
            for row, pair in enumerate(zip(predictions, targets, masks, strict=True))
        ]

    def _complete_values(
        self, known: dict[str, float], prediction: Pixels, target: Pixels, mask: Mask | None
    ) -> dict[str, float]:
        """Return all of one pair's values, computing on the CPU those not in `known`."""
        values = {}
        for name in self._collection.names:
            if name in SIGNED_METRICS and name not in known:
                known |= compute_signed_scores(prediction, target, mask)
            if name in known:
                values[name] = float(known[name])
            else:
                values[name] = self._collection.pair_functions[name](prediction, target, mask)
        if "ssim" in values and "lpips" in values:
            values["mps"] = compute_mps(values["ssim"], values["lpips"])
        return values


class TargetSet:
    """The features of a whole split's targets, for the set-level metrics."""

    def __init__(self, collection: MetricCollection, targets: Iterable[Pixels]) -> None:
        self._collection = collection
        self._target_features = self._extract_features(targets)

    def _extract_features(self, images: Iterable[Pixels]) -> dict[str, NDArray[Any]]:
        """Return each metric's N x D features. Metrics that share an extractor share its work."""
        metrics = self._collection.set_metrics
        vectors: dict[Any, list[NDArray[Any]]] = {metric.extract_features: [] for metric in metrics}
        for image in images:
            cropped = self._collection.crop(image)
            for extract_features, rows in vectors.items():
                rows.append(extract_features(cropped))
        features = {}
        for metric in metrics:
            lengths = sorted({len(vector) for vector in vectors[metric.extract_features]})
            if len(lengths) > 1:
                raise RelightbenchError(
                    f"{metric.name}.extract_features must return vectors of one length, got "
                    f"{lengths[0]} and {lengths[-1]}"
                )
            features[metric.name] = np.array(vectors[metric.extract_features])
        return features

    def score(self, predictions: Iterable[Pixels]) -> dict[str, float]:
        """Return each set-level metric's value for one submission's uncropped images."""
        features = self._extract_features(predictions)
        return {
            metric.name: metric.compare_features(
                features[metric.name], self._target_features[metric.name]
            )
            for metric in self._collection.set_metrics
        }
