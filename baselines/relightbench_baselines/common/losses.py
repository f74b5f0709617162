"""Loss terms. Each takes N x C x H x W tensors and returns a float32 scalar."""

from collections.abc import Callable

from torch import Tensor

from relightbench.runner.api import Batch, Loss, Losses, compute_tensor_ssim


def compute_l1_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction.float() - target).abs().mean()


def compute_mse_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction.float() - target).square().mean()


def compute_ssim_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return 1 - SSIM for images from 0 to 1, of at least 11 x 11 pixels."""
    losses: Tensor = 1 - compute_tensor_ssim(255 * prediction.float(), 255 * target)
    return losses.mean()


def compute_total_variation(image: Tensor) -> Tensor:
    """Return the absolute differences of neighbouring pixels, summed over each image."""
    vertical, horizontal = (image.float().diff(dim=dim).abs().sum() for dim in (2, 3))
    return (vertical + horizontal) / len(image)


def create_l1_loss(relight: Callable[[Tensor, Tensor | None], Tensor]) -> Loss:
    """Return the loss of an `Update`: L1 between `relight(source, guide)` and the target."""

    def compute_losses(batch: Batch, memo: Batch) -> Losses:
        prediction = relight(batch["source"], batch.get("guide"))
        return {"l1": compute_l1_loss(prediction, batch["target"])}

    return compute_losses
