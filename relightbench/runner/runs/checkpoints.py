"""The layout of `checkpoint.pt` and `optimizer.pt`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.runner.runs.weights import StateDict

# Training holds its modules in one `nn.ModuleList`, whose first item is the method.
MODEL_PREFIX = "0."


@dataclass(frozen=True)
class Checkpoint:
    """The state from which training resumes. The field names are the keys in the file.

    Attributes:
        weights: The state dict of the method, the discriminators and the loss networks.
        optimizers: The state dict of each optimiser of the current stage.
        position: The fields of `TrainerState`, which include `stage` and `step`.
    """

    weights: StateDict
    optimizers: list[dict[str, Any]]
    position: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a checkpoint onto the CPU, without running code from the file.

        Raises:
            RelightbenchError: The file is damaged.
        """
        try:
            checkpoint = cls(**torch.load(path, map_location="cpu", weights_only=True))
            checkpoint.describe_position()
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Each layer of the loader has its own exception types.
            raise RelightbenchError(f"{path} is damaged; delete it to start again") from error
        return checkpoint

    def save(self, path: Path) -> None:
        """Write the checkpoint atomically.

        Raises:
            RelightbenchError: The write failed.
        """
        try:
            with storage.stage_output(path) as temporary_path:
                torch.save(vars(self), temporary_path)
        except RuntimeError as error:  # torch raises this for every failed write.
            raise RelightbenchError(
                f"the checkpoint could not be written to {path.parent}, most likely because the "
                "disk is full. Free some space, and the same command resumes from the last one."
            ) from error

    def get_model_weights(self) -> StateDict:
        """Return the state dict of the method alone, with its averaged weights if it has any."""
        averaged_weights: StateDict = self.position.get("ema_weights", {})
        return {
            key.removeprefix(MODEL_PREFIX): tensor
            for key, tensor in self.weights.items()
            if key.startswith(MODEL_PREFIX)
        } | averaged_weights

    def describe_position(self) -> str:
        """Return text such as `step 200 of stage 1`."""
        return f"step {self.position['step']} of stage {self.position['stage'] + 1}"
