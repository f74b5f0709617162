"""Batches as a function of their position, so that resuming needs no stored random state."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from relightbench.metrics.torch_ops import convert_pixels_to_float

Sample = dict[str, Any]  # H x W x 3 uint8 images, H x W x 1 float depth, and scalars
Batch = dict[str, Tensor]


class Samples(Protocol):
    def __len__(self) -> int: ...

    def draw(self, index: int, random: Generator) -> Sample:
        """Return one sample, which depends on nothing but `index` and `random`."""


@lru_cache(maxsize=4)
def _get_permutation(length: int, *entropy: int) -> NDArray[np.int64]:
    return np.random.default_rng([0, *entropy]).permutation(length)


def draw_batch(samples: Samples, positions: Sequence[int], *entropy: int) -> Batch:
    """Draw from an infinite stream of `samples`, which is shuffled anew in each epoch.

    Args:
        samples: The data set.
        positions: The indices in the stream.
        *entropy: Seeds the order and the augmentations.

    Returns:
        Host tensors, in which images are N x H x W x 3 uint8.
    """
    drawn = []
    for position in positions:
        epoch, offset = divmod(position, len(samples))
        index = int(_get_permutation(len(samples), *entropy, epoch)[offset])
        drawn.append(samples.draw(index, np.random.default_rng([1, *entropy, position])))
    return {key: torch.from_numpy(np.array([sample[key] for sample in drawn])) for key in drawn[0]}


def move_batch(batch: Batch, device: torch.device) -> Batch:
    """Return `batch` on `device`, with images as channels-last N x 3 x H x W from 0 to 1."""
    return {key: _move_tensor(key, values, device) for key, values in batch.items()}


def _move_tensor(key: str, values: Tensor, device: torch.device) -> Tensor:
    if values.dtype == torch.float64:
        values = values.float()
    values = values.to(device, non_blocking=device.type == "cuda")
    if values.ndim == 4 and values.dtype == torch.uint8:
        return convert_pixels_to_float(values)
    return values.permute(0, 3, 1, 2) if key == "depth" else values
