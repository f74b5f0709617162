"""Validates and converts the arguments of the public metric functions."""

import math
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.errors import RelightbenchError

if TYPE_CHECKING:
    import torch

DataRange = float | tuple[float, float] | None

_UINT8_RANGE = (0.0, 255.0)
_COMMON_RANGES = {(0, 1): "1.0", (-1, 1): "(-1, 1)", (0, 255): "255", (0, 65535): "65535"}
# Range checks look for a wrong scale, which evenly spaced rows show as well as the whole image.
_MAX_SAMPLED_ROWS = 64
_LEVEL = 1 / 255  # as a fraction of the range
# An unclamped prediction may overshoot, but not this far in this many of its values.
_MAX_OVERSHOOT = 0.1
_MAX_OVERSHOOT_FRACTION = 0.05


def _parse_data_range(data_range: Any) -> tuple[float, float]:
    try:
        low, high = data_range if isinstance(data_range, tuple | list) else (0, data_range)
        bounds = float(low), float(high)
    except (TypeError, ValueError) as error:
        raise RelightbenchError(
            f"data_range must be a number or a (low, high) pair, got {data_range!r}"
        ) from error
    if not 0 < bounds[1] - bounds[0] < math.inf:
        raise RelightbenchError(f"data_range={data_range} is empty or infinite")
    return bounds


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "requires_grad")


def _find_extremes(values: Any) -> tuple[float, float]:
    if isinstance(values, np.ndarray) and values.dtype == np.float32:
        return cv2.minMaxLoc(values.ravel("K")[None])[:2]  # one pass, and little call overhead
    return float(values.min()), float(values.max())


class ImageBatch:
    """One argument of a metric function: its images, and the range of their values.

    Args:
        name: The parameter's name, for error messages.
        images: An [N x] H x W x 3 array or an [N x] 3 x H x W tensor.
        data_range: The range of values that are not uint8. uint8 values are always from 0 to 255.

    Attributes:
        values: The images as N x H x W x 3, without a copy. They are a NumPy array unless they
            need gradients or are on an accelerator.
    """

    def __init__(self, name: str, images: Any, data_range: DataRange) -> None:
        self.name = name
        self.is_tensor = _is_tensor(images)
        if not self.is_tensor and not isinstance(images, np.ndarray):
            raise RelightbenchError(
                f"{name} must be a NumPy array or a torch tensor, got {type(images).__name__}"
            )
        shape = images.shape
        if len(shape) not in (3, 4) or shape[-3 if self.is_tensor else -1] != 3 or 0 in shape:
            layout = (
                "tensors are [N x] 3 x H x W" if self.is_tensor else "arrays are [N x] H x W x 3"
            )
            raise RelightbenchError(f"{layout}, with no alpha; {name} has shape {tuple(shape)}")
        self.is_single = len(shape) == 3
        self.needs_torch = self.is_tensor and (images.requires_grad or not images.is_cpu)
        if self.is_tensor and images.element_size() < 4 and images.is_floating_point():
            images = images.float()  # NumPy has no bfloat16.
        values = images.numpy() if self.is_tensor and not self.needs_torch else images
        values = values[None] if self.is_single else values
        self.values = values.swapaxes(1, 2).swapaxes(2, 3) if self.is_tensor else values
        self.is_uint8 = (
            str(values.dtype) == "torch.uint8" if self.needs_torch else values.dtype == np.uint8
        )
        self.data_range = data_range
        if self.is_uint8:
            self.bounds = _UINT8_RANGE
        elif data_range is None:
            raise RelightbenchError(
                f"{images.dtype} values need data_range; {self._describe_values()}"
            )
        else:
            self.bounds = _parse_data_range(data_range)

    def _sample_values(self) -> Any:
        height = self.values.shape[1]
        if height > _MAX_SAMPLED_ROWS:
            sample = self.values[:, :: math.ceil(height / _MAX_SAMPLED_ROWS)]
        else:
            sample = self.values
        return sample.detach() if self.needs_torch else sample

    def _describe_values(self) -> str:
        """Return the extreme values, and the common range that fits them most tightly."""
        values = self.values.detach() if self.needs_torch else self.values
        minimum, maximum = _find_extremes(values)
        description = f"{self.name} has values from {minimum:.4g} to {maximum:.4g}"
        margin = _MAX_OVERSHOOT * (maximum - minimum)
        for (low, high), text in _COMMON_RANGES.items():
            if low - margin <= minimum and maximum <= high + margin:
                return f"{description}, which suggests data_range={text}"
        return f"{description}; undo any normalisation, or pass data_range=(low, high)"

    def validate_range(self, may_overshoot: bool) -> None:
        """Raise `RelightbenchError` if the values were evidently scaled for another range."""
        if self.is_uint8:
            return
        low, high = self.bounds
        span = high - low
        sample = self._sample_values()
        minimum, maximum = _find_extremes(sample)
        margin = span * (_MAX_OVERSHOOT if may_overshoot else _LEVEL)
        if minimum < low - margin or maximum > high + margin:
            outlier_count = int(((sample < low - margin) | (sample > high + margin)).sum())
            if not may_overshoot or outlier_count > _MAX_OVERSHOOT_FRACTION * math.prod(
                sample.shape
            ):
                raise RelightbenchError(
                    f"values are outside data_range={self.data_range}: {self._describe_values()}"
                )
        # Values that are all but black, yet not whole 8-bit levels, were scaled for another range.
        if maximum < low + 1.5 * _LEVEL * span:
            values = self.values.detach() if self.needs_torch else self.values
            levels = (values - low) / (span * _LEVEL)
            if levels.max() < 1.5 and abs(levels - levels.round()).max() > 1e-4:
                raise RelightbenchError(
                    f"values fill under 1% of data_range={self.data_range}: "
                    f"{self._describe_values()}"
                )

    def to_tensor(self) -> "torch.Tensor":
        """Return N x 3 x H x W floats from 0 to 255, channels-last unless `needs_torch`."""
        import torch

        values = self.values
        if not self.needs_torch:
            is_shareable = values.flags.writeable and min(values.strides) >= 0
            values = torch.from_numpy(values if is_shareable else values.copy())
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        low, high = self.bounds
        scale = 255 / (high - low)
        if self.needs_torch:
            scaled: torch.Tensor = values.to(dtype) * scale
        else:
            scaled = values.to(dtype, memory_format=torch.contiguous_format, copy=True).mul_(scale)
        return (scaled.sub_(low * scale) if low else scaled).permute(0, 3, 1, 2)

    def to_array(self, dtype: Any) -> NDArray[Any]:
        """Return contiguous N x H x W x 3 values from 0 to 255, as `dtype`."""
        if self.bounds == _UINT8_RANGE and self.values.flags.c_contiguous:
            return np.asarray(self.values, dtype)
        if self.is_tensor:  # torch interleaves planes several times as fast as NumPy.
            return np.asarray(self.to_tensor().permute(0, 2, 3, 1).numpy(), dtype)
        low, high = self.bounds
        scaled: NDArray[Any] = np.array(self.values, dtype, order="C")
        if self.bounds != _UINT8_RANGE:
            scaled -= low
            scaled *= 255 / (high - low)
        return scaled


class ImagePairs:
    """The validated arguments of a per-image metric function.

    Attributes:
        masks: An N x H x W bool array or tensor, or None.
        needs_torch: Whether an argument needs gradients or is on an accelerator.

    Raises:
        RelightbenchError: The types, shapes or ranges are invalid or inconsistent.
    """

    def __init__(
        self, prediction: Any, truth: Any, data_range: DataRange, mask: Any, min_side: int = 1
    ) -> None:
        self.predictions = ImageBatch("prediction", prediction, data_range)
        self.targets = ImageBatch("truth", truth, data_range)
        self._prediction = prediction
        if self.predictions.is_tensor != self.targets.is_tensor:
            raise RelightbenchError("pass two NumPy arrays or two torch tensors, not one of each")
        if prediction.shape != truth.shape:
            raise RelightbenchError(
                f"the shapes differ: prediction is {tuple(prediction.shape)} and truth is "
                f"{tuple(truth.shape)}"
            )
        if min(self.targets.values.shape[1:3]) < min_side:
            raise RelightbenchError(
                f"this metric needs sides of {min_side} or more; got shape {tuple(truth.shape)}"
            )
        self.needs_torch = self.predictions.needs_torch or self.targets.needs_torch
        if self.needs_torch and prediction.device != truth.device:
            raise RelightbenchError(
                f"prediction is on {prediction.device} and truth is on {truth.device}"
            )
        self.is_uint8 = self.predictions.is_uint8 and self.targets.is_uint8
        if self.is_uint8 and data_range is not None and _parse_data_range(data_range) != (0, 255):
            raise RelightbenchError(
                f"uint8 values are from 0 to 255, so omit data_range={data_range}"
            )
        self.targets.validate_range(may_overshoot=False)
        # Early in training, a model's output can have any scale.
        if not getattr(prediction, "requires_grad", False):
            self.predictions.validate_range(may_overshoot=True)
        self.masks = None if mask is None else self._convert_mask(mask)

    def _convert_mask(self, mask: Any) -> NDArray[np.bool_]:
        shape = tuple(self.targets.values.shape[:3])
        masks = np.asarray((mask != 0).cpu() if _is_tensor(mask) else np.asarray(mask) != 0)
        if masks.ndim == 4 and masks.shape[1] == 1:
            masks = masks[:, 0]
        if masks.shape not in (shape, shape[1:], (1, *shape[1:])):
            raise RelightbenchError(
                f"mask must have shape {shape[1:]} or {shape}, got {masks.shape}"
            )
        if not masks.any(axis=(-2, -1)).all():
            raise RelightbenchError("mask is zero everywhere in an image, so no pixel is scored")
        return np.broadcast_to(masks, shape).copy()

    def to_arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the predictions and targets as N x H x W x 3 from 0 to 255, in one dtype."""
        has_doubles = np.float64 in (self.predictions.values.dtype, self.targets.values.dtype)
        dtype = np.uint8 if self.is_uint8 else np.float64 if has_doubles else np.float32
        return self.predictions.to_array(dtype), self.targets.to_array(dtype)

    def to_tensors(self) -> tuple["torch.Tensor", "torch.Tensor", "torch.Tensor | None"]:
        """Return N x 3 x H x W predictions and targets from 0 to 255, and N x 1 x H x W masks."""
        import torch

        targets = self.targets.to_tensor()
        if self.masks is None:
            return self.predictions.to_tensor(), targets, None
        masks = torch.from_numpy(self.masks)[:, None].to(targets.device)
        return self.predictions.to_tensor(), targets, masks

    def wrap_values(self, values: Any) -> Any:
        """Return N `values` in the arguments' type, and as a scalar for a single image."""
        if not self.targets.is_tensor:
            return float(values[0]) if self.targets.is_single else np.array(values, np.float64)
        import torch

        values = values[0] if self.targets.is_single else values
        dtype = torch.float64 if self._prediction.dtype == torch.float64 else torch.float32
        if _is_tensor(values):
            return values.to(dtype).to(self._prediction.device)
        return torch.from_numpy(np.array(values, "f8" if dtype == torch.float64 else "f4"))
