"""Every built-in metric as a function, for use in other programs.

The per-image functions share these arguments:

- `prediction` and `truth`: two [N x] H x W x 3 NumPy arrays, or two [N x] 3 x H x W tensors on any
  device, in RGB order.
- `data_range`: the peak of values that are not uint8, such as 1.0, or a pair such as (-1, 1).
  uint8 values are always from 0 to 255.
- `mask`: [N x] H x W, non-zero where pixels are scored.

Arrays give a float, or an array of N. Tensors give a tensor that carries gradients. Invalid
arguments raise `RelightbenchError`.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from relightbench.errors import RelightbenchError
from relightbench.io.storage import PathLike
from relightbench.metrics import pixelwise
from relightbench.metrics.arguments import DataRange, ImageBatch, ImagePairs
from relightbench.metrics.delta_e import compute_delta_e
from relightbench.metrics.lpips.network import LPIPS_NETWORKS, LpipsWeights
from relightbench.metrics.lpips.weights import load_lpips_weights
from relightbench.metrics.registry import compute_mps
from relightbench.metrics.signed import compute_signed_scores
from relightbench.metrics.ssim import SSIM_WINDOWS, compute_ssim
from relightbench.utils.parallel import map_in_threads
from relightbench.utils.resources import select_device

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from relightbench.metrics.external.perceptual import Dists
    from relightbench.metrics.lpips.cpu import CpuLpips
    from relightbench.metrics.lpips.torch_backend import TorchLpips

    Images = NDArray[Any] | torch.Tensor

_FLOAT_DTYPES = (np.float32, np.float64)


def psnr(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute the peak signal-to-noise ratio in decibels, which is infinite for equal images.

    Args:
        prediction: An [N x] H x W x 3 array, or an [N x] 3 x H x W tensor.
        truth: The ground truth, of the same type and shape.
        data_range: The peak of values that are not uint8, or a `(low, high)` pair.
        mask: [N x] H x W, non-zero where pixels are scored.

    Returns:
        A float or N values for arrays; a differentiable tensor for tensors.

    Raises:
        RelightbenchError: The types or shapes differ, or the values contradict `data_range`.
    """
    pairs = ImagePairs(prediction, truth, data_range, mask)
    if pairs.needs_torch:
        return pairs.wrap_values(_import_torch_ops().compute_tensor_psnr(*pairs.to_tensors()))
    return pairs.wrap_values([pixelwise.convert_mse_to_psnr(mse, 1) for mse in _compute_mse(pairs)])


def rmse(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute the root mean squared error on a scale from 0 to 1. The arguments are `psnr`'s."""
    pairs = ImagePairs(prediction, truth, data_range, mask)
    if pairs.needs_torch:
        return pairs.wrap_values(_import_torch_ops().compute_tensor_rmse(*pairs.to_tensors()))
    return pairs.wrap_values(np.sqrt(_compute_mse(pairs)))


def gain_psnr(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute PSNR after scaling each channel by its least-squares gain. See `psnr`."""
    pairs = ImagePairs(prediction, truth, data_range, mask)
    if pairs.needs_torch:
        return pairs.wrap_values(_import_torch_ops().compute_tensor_gain_psnr(*_to_doubles(pairs)))
    return pairs.wrap_values(_map_pairs(pixelwise.compute_gain_psnr, pairs))


def delta_e(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute the mean CIEDE2000 difference of sRGB images. The arguments are `psnr`'s."""
    pairs = ImagePairs(prediction, truth, data_range, mask)
    if pairs.needs_torch:
        return pairs.wrap_values(_import_torch_ops().compute_tensor_delta_e(*_to_doubles(pairs)))
    return pairs.wrap_values(_map_pairs(compute_delta_e, pairs))


def ssim(
    prediction: "Images",
    truth: "Images",
    *,
    data_range: DataRange = None,
    mask: Any = None,
    variant: Literal["gaussian", "uniform"] = "gaussian",
) -> Any:
    """Compute structural similarity, from -1 to 1. The other arguments are `psnr`'s.

    Args:
        variant: An 11 x 11 Gaussian window, or a 7 x 7 uniform one.
    """
    _require_choice("variant", variant, *SSIM_WINDOWS)
    pairs = ImagePairs(prediction, truth, data_range, mask, len(SSIM_WINDOWS[variant].taps))
    if pairs.needs_torch:
        values = _import_torch_ops().compute_tensor_ssim(*_to_doubles(pairs), variant=variant)
        return pairs.wrap_values(values)
    return pairs.wrap_values(_map_pairs(partial(compute_ssim, variant=variant), pairs))


def signed_rmse(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute the RMSE on a scale from -1 to 1. The arguments are `psnr`'s."""
    return 2 * rmse(prediction, truth, data_range=data_range, mask=mask)


def signed_ssim(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute uniform SSIM on a scale from -1 to 1. The arguments are `psnr`'s."""
    return _compute_signed_score("signed_ssim", prediction, truth, data_range, mask)


def corrected_rmse(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute `signed_rmse` after subtracting each channel's mean error. See `psnr`."""
    return _compute_signed_score("corrected_rmse", prediction, truth, data_range, mask)


def corrected_ssim(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute `signed_ssim` after subtracting each channel's mean error. See `psnr`."""
    return _compute_signed_score("corrected_ssim", prediction, truth, data_range, mask)


def lpips(
    prediction: "Images",
    truth: "Images",
    *,
    data_range: DataRange = None,
    mask: Any = None,
    net: Literal["alex", "vgg"] = "alex",
    weights: PathLike | LpipsWeights | None = None,
    channels: Literal["rgb", "bgr"] = "rgb",
) -> Any:
    """Compute LPIPS 0.1, which is 0 for equal images. The other arguments are `psnr`'s.

    Args:
        net: The backbone.
        weights: A file of torchvision's weights for `net`, as `--lpips-weights` takes.
        channels: The order of the channels.
    """
    _require_choice("net", net, *LPIPS_NETWORKS)
    _require_choice("channels", channels, "rgb", "bgr")
    loaded_weights = load_lpips_weights(net, weights)
    min_side = LPIPS_NETWORKS[loaded_weights.network].min_side
    pairs = ImagePairs(prediction, truth, data_range, mask, min_side)
    if pairs.needs_torch:
        from relightbench.metrics.precision import use_full_precision

        predictions, targets, masks = pairs.to_tensors()
        images = (
            batch.float().permute(0, 2, 3, 1).contiguous() for batch in (predictions, targets)
        )
        first, second = (tensor.flip(3) if channels == "bgr" else tensor for tensor in images)
        model = _get_torch_lpips(loaded_weights, targets.device)
        with use_full_precision(targets.device):
            values = model.compare_images(first, second, None if masks is None else masks[:, 0])
        return pairs.wrap_values(values)

    def compute_distance(first: Any, second: Any, pair_mask: Any) -> float:
        if not pairs.is_uint8 and not np.isfinite(first.sum() + second.sum()):
            return np.nan  # The compiled ReLU would turn NaN into 0.
        step = 1 if channels == "rgb" else -1
        (distance,) = _get_cpu_lpips(loaded_weights).compare_images(
            first[None, ..., ::step],
            second[None, ..., ::step],
            None if pair_mask is None else pair_mask[None],
        )
        return float(distance)

    return pairs.wrap_values(_map_pairs(compute_distance, pairs))


def mps(
    prediction: "Images",
    truth: "Images",
    *,
    data_range: DataRange = None,
    mask: Any = None,
    weights: PathLike | LpipsWeights | None = None,
) -> Any:
    """Compute AIM 2020's (SSIM + 1 - LPIPS) / 2 with the default variants. See `lpips`."""
    similarity = ssim(prediction, truth, data_range=data_range, mask=mask)
    distance = lpips(prediction, truth, data_range=data_range, mask=mask, weights=weights)
    return compute_mps(similarity, distance)


def ms_ssim(
    prediction: "Images", truth: "Images", *, data_range: DataRange = None, mask: Any = None
) -> Any:
    """Compute torchmetrics' MS-SSIM, from 0 to 1, for sides of 176 or more. See `psnr`."""
    from relightbench.metrics.external.perceptual import MS_SSIM_MIN_SIDE, MsSsim

    pairs = ImagePairs(prediction, truth, data_range, mask, MS_SSIM_MIN_SIDE)
    return _apply_external_metric(MsSsim(), pairs)


def dists(
    prediction: "Images",
    truth: "Images",
    *,
    data_range: DataRange = None,
    mask: Any = None,
    weights: PathLike | LpipsWeights | None = None,
) -> Any:
    """Compute torchmetrics' DISTS, which is 0 for equal images. The other arguments are `psnr`'s.

    Args:
        weights: A file of torchvision's VGG-16 weights, as `--dists-weights` takes.
    """
    from relightbench.metrics.external.perceptual import load_dists_backbone

    pairs = ImagePairs(prediction, truth, data_range, mask)
    model = _get_dists(load_dists_backbone(weights), str(truth.device))
    return _apply_external_metric(model, pairs)


def fid(
    predictions: Iterable[Any],
    truths: Iterable[Any],
    *,
    data_range: DataRange = None,
    weights: PathLike | None = None,
    device: str = "auto",
) -> float:
    """Compute torch-fidelity's Fréchet Inception distance between two sets of images.

    Args:
        predictions: At least two H x W x 3 arrays or 3 x H x W tensors, of any sizes, or a batch.
            They are clamped and rounded to 8 bits.
        truths: The same for the ground truth. The sets may differ in length.
        data_range: The peak of values that are not uint8, or a `(low, high)` pair.
        weights: A file of Inception's weights, as `--inception-weights` takes.
        device: `auto`, `cpu`, `cuda` or `mps`.

    Raises:
        RelightbenchError: An image is invalid, or the weights are unavailable.
    """
    from relightbench.metrics.external.inception import compute_fid

    return compute_fid(*_extract_set_features(predictions, truths, data_range, weights, device))


def kid(
    predictions: Iterable[Any],
    truths: Iterable[Any],
    *,
    data_range: DataRange = None,
    weights: PathLike | None = None,
    device: str = "auto",
) -> float:
    """Compute torch-fidelity's kernel Inception distance. The arguments are `fid`'s."""
    from relightbench.metrics.external.inception import compute_kid

    return compute_kid(*_extract_set_features(predictions, truths, data_range, weights, device))


def _import_torch_ops() -> Any:
    from relightbench.metrics import torch_ops

    return torch_ops


@lru_cache(maxsize=2)
def _get_cpu_lpips(weights: LpipsWeights) -> "CpuLpips":
    from relightbench.metrics.lpips.cpu import CpuLpips

    return CpuLpips(weights)


@lru_cache(maxsize=4)
def _get_torch_lpips(weights: LpipsWeights, device: "torch.device") -> "TorchLpips":
    from relightbench.metrics.lpips.torch_backend import TorchLpips

    return TorchLpips(weights, device)


@lru_cache(maxsize=2)
def _get_dists(backbone: LpipsWeights, device_name: str) -> "Dists":
    import torch

    from relightbench.metrics.external.perceptual import Dists

    return Dists(backbone, torch.device(device_name))


def _require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise RelightbenchError(f"{name} must be {' or '.join(choices)}, not {value!r}")


def _to_doubles(pairs: ImagePairs) -> tuple[Any, Any, Any]:
    """Return `pairs.to_tensors()` in float64, moving them off Apple's GPUs, which lack it."""
    predictions, targets, masks = pairs.to_tensors()
    device = "cpu" if targets.is_mps else targets.device
    masks = None if masks is None else masks.to(device)
    return predictions.to(device).double(), targets.to(device).double(), masks


def _map_pairs[Value](metric: Callable[[Any, Any, Any], Value], pairs: ImagePairs) -> list[Value]:
    """Return `metric(prediction, target, mask)` for each pair of arrays."""
    predictions, targets = pairs.to_arrays()

    def compute_value(index: int) -> Value:
        mask = None if pairs.masks is None else pairs.masks[index]
        return metric(predictions[index], targets[index], mask)

    if len(targets) == 1:
        return [compute_value(0)]
    return map_in_threads(compute_value, range(len(targets)))


def _compute_mse(pairs: ImagePairs) -> list[float]:
    """Return each pair's mean squared error on a scale from 0 to 1."""
    predictions = pairs.predictions.values
    targets = pairs.targets.values
    is_same_dtype = predictions.dtype == targets.dtype
    is_supported = pairs.is_uint8 or (is_same_dtype and targets.dtype in _FLOAT_DTYPES)
    if pairs.masks is not None or not is_supported or predictions.strides != targets.strides:
        return [mse / 255**2 for mse in _map_pairs(pixelwise.compute_mse, pairs)]
    # The error depends on no order of the values, so they are read in place.
    low, high = pairs.targets.bounds
    return [
        pixelwise.compute_mse(predictions[index].ravel("K"), targets[index].ravel("K"))
        / (high - low) ** 2
        for index in range(len(targets))
    ]


def _compute_signed_score(
    name: str, prediction: Any, truth: Any, data_range: DataRange, mask: Any
) -> Any:
    pairs = ImagePairs(prediction, truth, data_range, mask, len(SSIM_WINDOWS["uniform"].taps))
    if pairs.needs_torch:
        scores = _import_torch_ops().compute_tensor_signed_scores(*_to_doubles(pairs))
        return pairs.wrap_values(scores[name])
    return pairs.wrap_values([scores[name] for scores in _map_pairs(compute_signed_scores, pairs)])


def _apply_external_metric(metric: Callable[[Any, Any], Any], pairs: ImagePairs) -> Any:
    from relightbench.metrics.external.perceptual import compare_each_pair

    values = compare_each_pair(metric, *pairs.to_tensors())
    return pairs.wrap_values(values if pairs.targets.is_tensor else values.tolist())


def _extract_set_features(
    predictions: Iterable[Any],
    truths: Iterable[Any],
    data_range: DataRange,
    weights: PathLike | None,
    device: str,
) -> list["NDArray[Any]"]:
    from relightbench.metrics.external.inception import InceptionFeatures

    _require_choice("device", device, "auto", "cpu", "cuda", "mps")
    extract_features = InceptionFeatures(weights, select_device(device))
    feature_sets = []
    for name, images in (("predictions", predictions), ("truths", truths)):
        vectors: list[NDArray[Any]] = []
        for index, image in enumerate(images):
            batch = ImageBatch(f"{name}[{index}]", image, data_range)
            batch.validate_range(may_overshoot=name == "predictions")
            pixels = batch.to_tensor().detach().clamp(0, 255).round().byte().permute(0, 2, 3, 1)
            vectors += map(extract_features, pixels.cpu().numpy())
        feature_sets.append(np.array(vectors))
    return feature_sets
