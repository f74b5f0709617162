"""LPIPS on tensors: differentiable, and on any device."""

import torch
from torch import Tensor
from torch.nn import functional

from relightbench.metrics.lpips.network import EPSILON, SCALE, SHIFT, Layer, Lpips, LpipsWeights
from relightbench.metrics.signed import SIGNED_ZERO
from relightbench.metrics.torch_ops import average_spatially


class TorchLpips(Lpips[Tensor]):
    """LPIPS of float32 tensors on `device`. Call it under `use_full_precision`."""

    def __init__(self, weights: LpipsWeights, device: torch.device) -> None:
        super().__init__(weights)
        # Tensors created in a caller's inference mode could not serve a later backward pass.
        with torch.inference_mode(False):
            self._tensors = {
                name: torch.tensor(array, device=device) for name, array in weights.arrays.items()
            }
            self._shift = torch.tensor(SHIFT, device=device).view(3, 1, 1)
            self._scale = torch.tensor(SCALE, device=device).view(3, 1, 1)

    def _apply_masks(self, images: Tensor, masks: Tensor) -> Tensor:
        return images.masked_fill(~masks[..., None], SIGNED_ZERO)

    def _apply_layer(self, maps: Tensor, layer: Layer, is_retained: bool) -> Tensor:
        if layer.index == 0:
            maps = (maps.permute(0, 3, 1, 2) / SIGNED_ZERO - 1 - self._shift) / self._scale
            if maps.is_cuda:  # Without tensor cores, cuDNN has few channels-last kernels.
                maps = maps.contiguous()
        if layer.pool_size:
            maps = functional.max_pool2d(maps, layer.pool_size, 2)
        weight = self._tensors[f"features.{layer.index}.weight"]
        bias = self._tensors[f"features.{layer.index}.bias"]
        return functional.conv2d(maps, weight, bias, layer.stride, layer.padding).relu_()

    def _compare_features(self, first: Tensor, second: Tensor, layer: Layer) -> Tensor:
        first_unit, second_unit = (
            maps / (torch.linalg.vector_norm(maps, dim=1, keepdim=True) + EPSILON)
            for maps in (first, second)
        )
        head = self._tensors[f"head.{layer.index}"].view(-1, 1, 1)
        distances: Tensor = ((first_unit - second_unit).square() * head).sum(1)
        return distances

    def _concatenate_rows(self, bands: list[Tensor]) -> Tensor:
        return torch.cat(bands, dim=1)

    def _average_distances(self, distances: Tensor, masks: Tensor | None) -> Tensor:
        if masks is None:
            return distances.mean((1, 2))
        upsampled = functional.interpolate(distances[:, None], masks.shape[1:], mode="bilinear")
        return average_spatially(upsampled, masks[:, None])[:, 0]
