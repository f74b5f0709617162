"""Classifiers of the light's direction and temperature."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench import RelightbenchError
from relightbench.benchmarks.vidit import convert_class_to_kelvin
from relightbench.runner.api import Batch, Estimator, Losses, OptimizerFactory, Settings, Update
from relightbench_baselines.common.backbones import RESNET18, Backbone

CLASS_COUNTS = {"direction": 8, "temperature": 5}
CLASSIFIER_QUICK_OVERRIDES = {"batch_size": 32, "steps": 200, "learning_rate": 1e-3}


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Return N x `class_count` floats for N labels, without reading the labels on the host."""
    return (labels[:, None] == torch.arange(class_count, device=labels.device)).float()


def compute_cross_entropies(logits: dict[str, Tensor], batch: Batch) -> Losses:
    """Return the mean cross-entropy of each task.

    Args:
        logits: N x classes for "direction", "temperature" or both.
        batch: N class indices under the same keys.
    """
    # With class indices, torch uses NLLLoss, which it lists as nondeterministic on CUDA.
    return {
        task: functional.cross_entropy(
            task_logits.float(), encode_one_hot(batch[task], CLASS_COUNTS[task])
        )
        for task, task_logits in logits.items()
    }


class Classifier(nn.Module):
    """A backbone with a linear head for each task. It maps images to logits by task.

    Args:
        backbone: The name of a timm model.
        tasks: Keys of `CLASS_COUNTS`.
        multi_scale: As for `Backbone`; the heads then pool the coarsest feature map.
    """

    __call__: Callable[..., dict[str, Tensor]]

    def __init__(
        self, backbone: str, tasks: Iterable[str] = CLASS_COUNTS, multi_scale: bool = False
    ) -> None:
        super().__init__()
        self.backbone = Backbone(backbone, multi_scale)
        feature_count = self.backbone.channels[-1]
        self.heads = nn.ModuleDict(
            {task: nn.Linear(feature_count, CLASS_COUNTS[task]) for task in tasks}
        )
        self.name = " and ".join(self.heads)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        features = self.backbone(image)
        pooled = features[-1].mean((2, 3)) if self.backbone.multi_scale else features
        return {task: head(pooled) for task, head in self.heads.items()}

    def _compute_losses(self, batch: Batch, memo: Batch) -> Losses:
        return compute_cross_entropies(self(batch["source"]), batch)

    def create_update(self, optimizer: OptimizerFactory) -> Update:
        """Return the update that trains this classifier on `Labelled` samples."""
        return Update("classifier", (self,), self._compute_losses, optimizer)


@dataclass(frozen=True)
class ClassifierSettings(Settings):
    size: int = 224
    batch_size: int = 32
    epochs: int = 30
    backbone: str = RESNET18


@dataclass(frozen=True)
class FoldSettings(ClassifierSettings):
    folds: int = 5
    models: int = 5  # the number of folds that are trained

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds < 2:
            raise RelightbenchError(f"folds must be >= 2, got {self.folds}")
        if not 1 <= self.models <= self.folds:
            raise RelightbenchError(
                f"models must be from 1 to folds={self.folds}, got {self.models}"
            )


class Ensemble(Estimator):
    """Predicts the classes with the highest mean probability over `members`."""

    def __init__(self, settings: Settings, track: int, members: Sequence[Classifier]) -> None:
        super().__init__(settings, track)
        self.members = tuple(members)
        self.networks = nn.ModuleList(members)

    def compute_probabilities(self, image: Tensor) -> dict[str, Tensor]:
        """Return members x N x classes for each task, from the members that have the task."""
        outputs = [member(image) for member in self.members]
        return {
            task: torch.stack([logits[task].softmax(1) for logits in outputs if task in logits])
            for task in CLASS_COUNTS
        }

    def estimate(self, image: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.compute_probabilities(image)
        direction = probabilities["direction"].mean(0).argmax(1)
        temperature = probabilities["temperature"].mean(0).argmax(1)
        return 45 * direction, convert_class_to_kelvin(temperature)
