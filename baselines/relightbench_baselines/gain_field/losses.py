"""The reconstruction losses of `gain-field`."""

from torch import Tensor
from torch.nn import functional

from relightbench.runner.api import Losses


def _average_windows(values: Tensor) -> Tensor:
    return functional.avg_pool2d(functional.avg_pool2d(values, 2), 2, 1)


def _compute_dissimilarity(prediction: Tensor, target: Tensor) -> Tensor:
    """Return 1 - SSIM over 4 x 4 windows with a stride of 2, which is cheaper than the metric."""
    prediction_mean, target_mean = _average_windows(prediction), _average_windows(target)
    mean_squares = prediction_mean.square() + target_mean.square()
    mean_error = (prediction_mean - target_mean).square()
    variances = _average_windows(prediction.square() + target.square()) - mean_squares
    error_variance = _average_windows((prediction - target).square()) - mean_error
    structure = 1 - error_variance / (variances + 0.03**2)
    return (1 - (1 - mean_error / (mean_squares + 0.01**2)) * structure).mean()


def _clamp_with_gradient(unclamped: Tensor, target: Tensor) -> Tensor:
    """Clamp to [0, 1], but pass a tenth of the gradient where `target` is not black."""
    clamped = unclamped.clamp(0, 1)
    leak = 0.1 * (unclamped - unclamped.detach())
    return clamped + leak * ((unclamped != clamped) & (target > 0))


def compute_pixel_losses(unclamped: Tensor, target: Tensor) -> Losses:
    """Return the weighted L1, L2 and SSIM terms for two N x 3 x H x W float32 tensors."""
    prediction = _clamp_with_gradient(unclamped, target)
    error = prediction - target
    return {
        "l1": error.abs().mean(),
        "l2": 2 * error.square().mean(),
        "ssim": _compute_dissimilarity(prediction, target) / 2,
    }
