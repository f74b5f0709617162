"""The exponential moving average of the weights that a stage trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightAverage:
    """Averages the floating-point parameters and buffers that `model` shares with `trained`.

    As in Adam, the average is bias-corrected, so the initial weights have no part in it.

    Args:
        model: The method. Its state-dict keys name the tensors.
        trained: The modules that the stage trains.
        decay: The weight of each step relative to the next one.
        averages: The state, by key. Missing keys are added, and the values are updated in place.
    """

    def __init__(
        self, model: nn.Module, trained: nn.Module, decay: float, averages: dict[str, Tensor]
    ) -> None:
        self._decay = decay
        self._averages = averages
        self._live: dict[str, Tensor] = {}  # A tied tensor is here under its first key only.
        trained_ids = {id(tensor) for tensor in trained.state_dict(keep_vars=True).values()}
        first_keys: dict[int, str] = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) not in trained_ids or not tensor.is_floating_point():
                continue
            if (first_key := first_keys.setdefault(id(tensor), key)) == key:
                self._live[key] = live = tensor.detach()
                averages[key] = torch.empty_like(live).copy_(averages.get(key, live))
            averages[key] = averages[first_key]

    def update(self, step_count: int) -> None:
        """Include the weights after the stage's step number `step_count`, counted from 1."""
        if self._live:
            weight = (1 - self._decay) / (1 - self._decay**step_count)
            averages = [self._averages[key] for key in self._live]
            torch._foreach_lerp_(averages, list(self._live.values()), weight)

    def copy_to_model(self) -> dict[str, Tensor]:
        """Give the model the averaged weights, and return those that it had."""
        previous = {key: tensor.clone() for key, tensor in self._live.items()}
        for key, tensor in self._live.items():
            tensor.copy_(self._averages[key])
        return previous

    def undo_copy(self, previous: dict[str, Tensor]) -> None:
        """Reverse `copy_to_model`. A tensor that has changed since then restarts its average."""
        for key, tensor in self._live.items():
            if torch.equal(tensor, self._averages[key]):
                tensor.copy_(previous[key])
            else:
                self._averages[key].copy_(tensor)

    @contextmanager
    def swap_into_model(self) -> Iterator[None]:
        previous = self.copy_to_model()
        try:
            yield
        finally:
            for key, tensor in self._live.items():
                tensor.copy_(previous[key])
