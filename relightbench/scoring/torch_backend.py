"""Computes metrics for batches of image pairs on a torch device."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relightbench.io.images import Pixels
from relightbench.metrics import torch_ops
from relightbench.metrics.external.perceptual import Dists, MsSsim, compare_each_pair
from relightbench.metrics.lpips.network import BAND_PIXELS, LpipsWeights
from relightbench.metrics.lpips.torch_backend import TorchLpips
from relightbench.metrics.pixelwise import Mask
from relightbench.metrics.precision import use_full_precision
from relightbench.metrics.registry import SIGNED_METRICS
from relightbench.scoring.backends import get_batch_size

# PSNR and RMSE stay on the CPU, where they take less time than an upload.
_FLOAT64_METRICS = ("ssim", "delta_e", "gain_psnr", *SIGNED_METRICS)


class TorchBackend:
    """Computes those of `metric_names` that suit the device; the caller computes the others.

    Any thread may call `compute_values`. One dedicated thread issues all device work, because cuDNN
    keeps a handle and a plan cache for each thread. The callers wait for the results.

    Args:
        device_name: The torch device. Plain `cpu` takes only MS-SSIM and DISTS.
        metric_names: The built-in metrics that are requested.
        ssim_variant: `gaussian` or `uniform`.
        lpips_weights: The weights, if LPIPS is requested.
        dists_backbone: The VGG-16 weights, if DISTS is requested.
    """

    def __init__(
        self,
        device_name: str,
        metric_names: Collection[str],
        ssim_variant: str,
        lpips_weights: LpipsWeights | None,
        dists_backbone: LpipsWeights | None,
    ) -> None:
        self._device = torch.device(device_name)
        self._is_cuda = self._device.type == "cuda"
        self._ssim_variant = ssim_variant
        is_accelerator = device_name != "cpu"
        has_float64 = is_accelerator and self._device.type != "mps"
        self._float64_names = [
            name for name in _FLOAT64_METRICS if has_float64 and name in metric_names
        ]
        self._lpips = (
            TorchLpips(lpips_weights, self._device) if lpips_weights and is_accelerator else None
        )
        self._external_metrics: dict[str, Callable[[Tensor, Tensor], Tensor]] = {}
        if "ms_ssim" in metric_names:
            self._external_metrics["ms_ssim"] = MsSsim()
        if dists_backbone:
            self._external_metrics["dists"] = Dists(dists_backbone, self._device)
        self._device_thread = ThreadPoolExecutor(1)

    def compute_values(
        self, predictions: Sequence[Pixels], targets: Sequence[Pixels], masks: Sequence[Mask] | None
    ) -> dict[str, list[float]]:
        """Return each metric's value for each pair. All images have one size."""
        batch_size = get_batch_size(targets[0].size // 3)
        arguments = [predictions, targets] if masks is None else [predictions, targets, masks]
        values: dict[str, list[float]] = {}
        for start in range(0, len(targets), batch_size):
            count = min(batch_size, len(targets) - start)
            inputs = [
                self._stage(arrays[start : start + count], batch_size) for arrays in arguments
            ]
            outputs = self._device_thread.submit(self._launch, inputs, count).result()
            for name, tensor in outputs.items():
                values.setdefault(name, []).extend(tensor.tolist()[:count])
        return values

    def _stage(self, arrays: Sequence[NDArray[Any]], batch_size: int) -> Tensor:
        """Copy `arrays` into one host tensor, padded to `batch_size` with copies of the first.

        cuDNN selects its algorithm by shape, so padding keeps values independent of the batch.
        """
        dtype = torch.bool if arrays[0].dtype == np.bool_ else torch.uint8
        tensor = torch.empty((batch_size, *arrays[0].shape), dtype=dtype, pin_memory=self._is_cuda)
        staged = tensor.numpy()
        np.stack(arrays, out=staged[: len(arrays)])
        staged[len(arrays) :] = arrays[0]
        return tensor

    def _launch(self, inputs: list[Tensor], count: int) -> dict[str, Tensor]:
        """Queue one batch, whose first `count` pairs are not padding, and return device tensors."""
        with torch.no_grad(), use_full_precision(self._device):
            tensors = [tensor.to(self._device, non_blocking=self._is_cuda) for tensor in inputs]
            outputs = self._compute_built_in(*tensors)
            return outputs | self._compute_external(*(tensor[:count] for tensor in tensors))

    def _compute_built_in(
        self, predictions: Tensor, targets: Tensor, masks: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute LPIPS and the float64 metrics of N x H x W x 3 uint8 images."""
        values = {}
        if self._lpips:
            values["lpips"] = self._lpips.compare_images(
                predictions.float(), targets.float(), masks
            )
        # The float64 maps of a larger image would take many gigabytes, so the CPU computes those.
        if not self._float64_names or targets[0].numel() > 3 * BAND_PIXELS:
            return values
        first, second = (
            images.permute(0, 3, 1, 2).to(torch.float64, memory_format=torch.contiguous_format)
            for images in (predictions, targets)
        )
        masks = None if masks is None else masks[:, None]
        if "ssim" in self._float64_names:
            values["ssim"] = torch_ops.compute_tensor_ssim(first, second, masks, self._ssim_variant)
        if "delta_e" in self._float64_names:
            values["delta_e"] = torch_ops.compute_tensor_delta_e(first, second, masks)
        if "gain_psnr" in self._float64_names:
            values["gain_psnr"] = torch_ops.compute_tensor_gain_psnr(first, second, masks)
        if any(name in SIGNED_METRICS for name in self._float64_names):
            values |= torch_ops.compute_tensor_signed_scores(first, second, masks)
        return values

    def _compute_external(
        self, predictions: Tensor, targets: Tensor, masks: Tensor | None = None
    ) -> dict[str, Tensor]:
        first, second = (images.permute(0, 3, 1, 2) for images in (predictions, targets))
        masks = None if masks is None else masks[:, None]
        return {
            name: compare_each_pair(metric, first, second, masks)
            for name, metric in self._external_metrics.items()
        }
