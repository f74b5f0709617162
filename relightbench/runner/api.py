"""The plug-in interface: a method predicts, and describes its training as stages.

Images are N x 3 x H x W RGB floats from 0 to 1. A method never calls `backward`, `step`, `to` or
`save`. This module also exports the utilities that the built-in methods use.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relightbench.data.benchmark import Task, get_task
from relightbench.errors import RelightbenchError
from relightbench.io.images import Pixels
from relightbench.metrics.torch_ops import compute_tensor_ssim, filter_separable
from relightbench.runner.batches import Batch, Samples, draw_batch, move_batch
from relightbench.runner.resizing import interpolate_images, resize_images, upsample_by_ratio
from relightbench.runner.settings import ANY_SIZE, Settings
from relightbench.runner.torch_utils import has_bf16
from relightbench.runner.training_images import TrainingImages

__all__ = [
    "ANY_SIZE",
    "Baseline",
    "Batch",
    "EarlyStopping",
    "Estimator",
    "Loss",
    "Losses",
    "OptimizerFactory",
    "Pixels",
    "Relighter",
    "Samples",
    "Schedule",
    "Settings",
    "Stage",
    "TrainingImages",
    "Update",
    "compute_tensor_ssim",
    "draw_batch",
    "filter_separable",
    "get_task",
    "has_bf16",
    "move_batch",
    "resize_images",
]

Losses = dict[str, Tensor]  # weighted scalars, which the training loop sums and logs
Loss = Callable[[Batch, Batch], Losses]  # takes the batch, and a memo shared by a step's updates
OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]
Schedule = Callable[[float], float]  # the completed fraction of a stage -> a learning rate factor


@dataclass(frozen=True)
class Update:
    """One optimiser step.

    Attributes:
        name: The prefix of its loss terms in the log.
        trains: The modules whose parameters are optimised. `loss` must depend on all of them.
        loss: Maps a batch and the step's memo to named, weighted scalars.
        optimizer: Creates the optimiser from the parameters of `trains`.
        uses: Frozen networks that only `loss` needs.
    """

    name: str
    trains: tuple[nn.Module, ...]
    loss: Loss
    optimizer: OptimizerFactory
    uses: tuple[nn.Module, ...] = ()


@dataclass(frozen=True)
class EarlyStopping:
    """Keeps the weights with the lowest loss of the first update on held-out scenes.

    Attributes:
        samples: The validation samples.
        interval: The number of steps between two validations.
        patience: Stop after this many validations without improvement; 0 never stops.
    """

    samples: Samples
    interval: int
    patience: int = 0


def get_constant_factor(progress: float) -> float:
    return 1


def get_warmup_cosine_factor(progress: float) -> float:
    return min(1, 0.05 + progress / 0.05) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Stage:
    """A period of training. Every module that it does not train is frozen and in eval mode.

    Attributes:
        name: Its name in the log.
        samples: The training samples.
        steps: The number of optimiser steps.
        batch_size: The number of samples in a batch, over all devices.
        updates: They run in order on each batch.
        schedule: Scales every optimiser's initial learning rate.
        early_stopping: How the stage's final weights are selected, if not as the last ones.
        accumulation_steps: The batches in each step. The runner sets it from the settings.
    """

    name: str
    samples: Samples
    steps: int
    batch_size: int
    updates: tuple[Update, ...]
    schedule: Schedule = get_constant_factor
    early_stopping: EarlyStopping | None = None
    accumulation_steps: int = 1

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accumulation_steps


class Baseline(nn.Module):
    """The base class of every method.

    Args:
        settings: The preset's settings with the user's overrides.
        track: The number of the task, one of `tracks`.
    """

    tracks: ClassVar[frozenset[int]]
    defaults: ClassVar[Settings] = Settings()  # the `paper` preset
    quick: ClassVar[Mapping[str, object]] = {}  # overrides of `settings.QUICK_OVERRIDES`
    size_multiple: ClassVar[int] = 1  # inputs are padded to a multiple of this
    uses_depth: ClassVar[bool] = False  # True: `relight` and batches get `depth` if there is any
    is_trainable: ClassVar[bool] = True  # False: it needs no training scenes
    is_published: ClassVar[bool] = True  # False: `defaults` is no paper's recipe
    shipped_run: ClassVar[Path | None] = None  # a run whose weights are installed with the method
    memory_format: ClassVar[torch.memory_format] = torch.channels_last  # of its weights
    supports_batches: ClassVar[bool] = True  # False: it predicts one image at a time
    has_static_steps: ClassVar[bool] = False  # True: its steps can be replayed as a CUDA graph

    def __init__(self, settings: Settings, track: int) -> None:
        super().__init__()
        self.settings = settings
        self.track = track

    @property
    def task(self) -> Task:
        return get_task(self.track)

    @classmethod
    def convert_state_dict(
        cls, weights: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, object]]:
        """Return external `weights` under this method's keys, and the settings they require."""
        return weights, {}

    def adapt_initial_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights of `--init` with the keys that this model's settings need."""
        return weights

    def set_target_light(self, direction: str | None, kelvin: float | None) -> None:
        """Take the target light from the user, in place of a guide or a fixed target.

        Raises:
            RelightbenchError: If the method has no such input.
        """
        raise RelightbenchError(
            f"{type(self).__name__} accepts neither --direction nor --kelvin; gain-field does"
        )

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        """Return all training stages. Modules created here stay out of the final weights."""
        return ()

    def fit(self, data: TrainingImages) -> None:
        """Set buffers in closed form, before the first stage."""

    def adam(
        self,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        learning_rate_factor: float = 1,
    ) -> OptimizerFactory:
        """Return a factory of Adam optimisers at `learning_rate_factor` times the setting."""
        learning_rate = self.settings.learning_rate * learning_rate_factor
        return lambda parameters: torch.optim.Adam(
            parameters, learning_rate, betas, weight_decay=weight_decay, fused=True
        )

    def stage(
        self,
        name: str,
        samples: Samples,
        *updates: Update,
        schedule: Schedule = get_constant_factor,
        share: float = 1,
        held_out: Samples | None = None,
        patience: int = 0,
    ) -> Stage:
        """Create a stage whose length and batch size come from the settings.

        Args:
            name: Its name in the log.
            samples: The training samples.
            *updates: They run in order on each batch.
            schedule: The learning rate schedule, unless the setting `cosine` replaces it.
            share: The stage's length, as a fraction of the settings' `steps` or `epochs`.
            held_out: Validation samples, on which the best weights are selected once an epoch.
            patience: Stop after this many epochs without improvement; 0 never stops.

        Returns:
            The stage.
        """
        settings = self.settings
        epoch_steps = math.ceil(len(samples) / (settings.batch_size * settings.accumulation_steps))
        return Stage(
            name=name,
            samples=samples,
            steps=math.ceil(share * (settings.steps or settings.epochs * epoch_steps)),
            batch_size=settings.batch_size,
            updates=updates,
            schedule=get_warmup_cosine_factor if settings.cosine else schedule,
            early_stopping=EarlyStopping(held_out, epoch_steps, patience) if held_out else None,
        )


class Relighter(Baseline):
    """A method for track 1, or with a guide for track 3."""

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        """Relight a batch.

        Args:
            source: N x 3 x H x W, from 0 to 1.
            guide: Images of that shape under the target light; None on track 1.

        Returns:
            N x 3 x H x W. The runner clamps it to the range from 0 to 1.
        """
        raise NotImplementedError

    def enlarge(self, relit: Tensor, source: Tensor) -> Tensor:
        """Upsample `relit` from the working size to the size of the original `source`."""
        if relit.shape == source.shape:
            return relit
        if self.settings.enlargement == "ratio":
            return upsample_by_ratio(relit, source)
        return interpolate_images(relit, source.shape[-2:], "bicubic")

    @property
    def upsampling_method(self) -> str:
        """The name of `enlarge` in a run's record."""
        return self.settings.enlargement if type(self).enlarge is Relighter.enlarge else "own"


class Estimator(Baseline):
    """A method for track 2."""

    tracks = frozenset({2})

    def estimate(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the light of a batch.

        Args:
            image: N x 3 x H x W, from 0 to 1.

        Returns:
            N angles in degrees, and N temperatures in kelvin.
        """
        raise NotImplementedError
