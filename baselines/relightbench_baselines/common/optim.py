"""Optimisers besides `Baseline.adam`: AdamW, and Muon (Jordan et al., 2024)."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from relightbench.runner.api import OptimizerFactory, has_bf16

_MOMENTUM = 0.9
_SQUARES_DECAY = 0.99
_WEIGHT_DECAY = 0.02
_QUINTIC_COEFFICIENTS = 3.4445, -4.775, 2.0315
_ITERATION_COUNT = 4
_MIN_CHANNELS = 16


def create_adamw_factory(
    learning_rate: float, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0
) -> OptimizerFactory:
    """Return a function from parameters to a fused `torch.optim.AdamW` with these arguments."""
    return partial(
        torch.optim.AdamW, lr=learning_rate, betas=betas, weight_decay=weight_decay, fused=True
    )


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Bring every singular value near 1 by Newton-Schulz iterations.

    Args:
        matrices: ... x rows x columns. It is fastest with no more rows than columns.

    Returns:
        Matrices of the same shape, in bf16 if the device has instructions for it.
    """
    linear, cubic, quintic = _QUINTIC_COEFFICIENTS
    dtype = torch.bfloat16 if has_bf16(matrices.device.type) else torch.float32
    batch = matrices.reshape(-1, *matrices.shape[-2:]).to(dtype)
    batch = batch / (torch.linalg.matrix_norm(batch, keepdim=True) + 1e-7)
    for _ in range(_ITERATION_COUNT):
        gram = batch @ batch.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        batch = torch.baddbmm(batch, polynomial, batch, beta=linear)
    return batch.view(matrices.shape)


def _view_as_wide_matrix(weight: Tensor) -> Tensor:
    """Return a view of a channels-last `weight` that has no more rows than columns."""
    matrix = weight.movedim(1, -1).view(len(weight), -1)
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Muon(torch.optim.Optimizer):
    """Muon for convolutions and linear layers; `torch.optim.Muon` takes only 2-D parameters.

    A step reads nothing from the device and accepts tensor learning rates, so a CUDA graph can
    capture it.

    Args:
        parameters: Those with at least 16 input and 16 output channels use Muon, the rest Adam.
        adam_learning_rate: The learning rate of the parameters that use Adam.
        muon_learning_rate: The learning rate of the parameters that use Muon.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        adam_learning_rate: float,
        muon_learning_rate: float,
    ) -> None:
        adam_group: dict[str, Any] = {"params": [], "lr": adam_learning_rate, "orthogonal": False}
        muon_group: dict[str, Any] = {"params": [], "lr": muon_learning_rate, "orthogonal": True}
        for parameter in parameters:
            is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_CHANNELS
            (muon_group if is_matrix else adam_group)["params"].append(parameter)
        super().__init__([adam_group, muon_group], {"capturable": True})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for weight, state in self.state.items():  # Checkpoints of version 2 hold an int.
            state["count"] = torch.as_tensor(state["count"]).to(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = group["params"]
            if not weights:
                continue
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state.update(mean=torch.zeros_like(weight), count=weight.new_zeros(()))
                    if not group["orthogonal"]:
                        state["squares"] = torch.zeros_like(weight)
            gradients = [weight.grad for weight in weights]
            means = [state["mean"] for state in states]
            torch._foreach_add_([state["count"] for state in states], 1)
            torch._foreach_lerp_(means, gradients, 1 - _MOMENTUM)
            if group["orthogonal"]:
                updates = _compute_muon_updates(gradients, means)
                torch._foreach_mul_(weights, 1 - group["lr"] * _WEIGHT_DECAY)
            else:
                squares = [state["squares"] for state in states]
                updates = _compute_adam_updates(gradients, means, squares, states[0]["count"])
            torch._foreach_mul_(updates, group["lr"])
            torch._foreach_sub_(weights, updates)


def _compute_muon_updates(gradients: list[Tensor], means: list[Tensor]) -> list[Tensor]:
    """Return the orthogonalised Nesterov momentum of each parameter."""
    updates = [
        update.contiguous(memory_format=torch.channels_last) if update.ndim == 4 else update
        for update in torch._foreach_lerp(gradients, means, _MOMENTUM)
    ]
    # Zero padding changes no singular vector. A GPU is bound by kernel launches and takes one
    # padded batch; a CPU is bound by arithmetic and takes one batch for each shape.
    groups = defaultdict(list)
    for matrix in map(_view_as_wide_matrix, updates):
        groups[matrix.shape if matrix.is_cpu else None].append(matrix)
    for matrices in groups.values():
        shape = [max(matrix.shape[dim] for matrix in matrices) for dim in (0, 1)]
        batch = matrices[0].new_zeros(len(matrices), *shape)
        windows = [
            batch[index, : matrix.shape[0], : matrix.shape[1]]
            for index, matrix in enumerate(matrices)
        ]
        torch._foreach_copy_(windows, matrices)
        batch.copy_(orthogonalise_matrices(batch))
        torch._foreach_copy_(matrices, windows)
    return updates


def _compute_adam_updates(
    gradients: list[Tensor], means: list[Tensor], squares: list[Tensor], step_count: Tensor
) -> list[Tensor]:
    """Update `squares` in place, and return the bias-corrected Adam step of each parameter."""
    torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - _SQUARES_DECAY)
    denominators = torch._foreach_div(squares, 1 - _SQUARES_DECAY**step_count)
    torch._foreach_sqrt_(denominators)
    torch._foreach_add_(denominators, 1e-8)
    torch._foreach_mul_(denominators, 1 - _MOMENTUM**step_count)
    return list(torch._foreach_div(means, denominators))
