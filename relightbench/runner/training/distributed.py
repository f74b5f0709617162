"""Devices, precision, the launch of processes, and batch normalisation across them."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from relightbench.errors import RelightbenchError, require_minimum
from relightbench.runner.torch_utils import has_bf16
from relightbench.utils.resources import select_device

PRECISIONS = ("auto", "fp32", "bf16")
_CONNECTION_ERROR_MARKERS = ("gloo", "nccl", "connection closed", "connection reset")


def _count_srun_tasks() -> int:
    """Return the tasks of this job step. A job's SLURM variables alone do not imply `srun`."""
    return int(os.environ.get("SLURM_NTASKS", 1)) if "SLURM_STEP_ID" in os.environ else 1


@dataclass(frozen=True)
class DeviceConfig:
    """The hardware of a run. Its fields are stored in the run's record."""

    device: str
    devices: int  # on each node
    nodes: int
    precision: str

    @classmethod
    def from_options(
        cls, device: str, devices: int = 1, nodes: int = 1, precision: str = "auto"
    ) -> Self:
        """Resolve `auto` values, and raise `RelightbenchError` for missing devices."""
        device = select_device(device)
        if precision not in PRECISIONS:
            raise RelightbenchError(f"precision must be one of {PRECISIONS}, got {precision!r}")
        require_minimum("devices", devices, 1)
        require_minimum("nodes", nodes, 1)
        if precision == "auto":
            precision = "bf16" if has_bf16(device) else "fp32"
        config = cls(device=device, devices=devices, nodes=nodes, precision=precision)
        if device != "cpu" and not config._has_one_gpu_per_task():
            available = getattr(torch, device).device_count()
            if devices > available:
                raise RelightbenchError(f"devices={devices}, but torch finds {available} {device}")
        return config

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    def launch_processes(self) -> Fabric:
        """Start the other processes, unless torchrun or SLURM has started them."""
        logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
        # This logger names a rank that has exited, just before it kills the others.
        logging.getLogger("lightning_fabric.strategies.launchers").setLevel(logging.INFO)
        strategy: str | DDPStrategy = "ddp" if self.world_size > 1 else "auto"
        devices = self.devices
        if self._has_one_gpu_per_task():  # Every local rank sees its own GPU as cuda:0.
            strategy = DDPStrategy(parallel_devices=[torch.device("cuda", 0)] * self.devices)
            devices = 1
        try:
            with warnings.catch_warnings(action="ignore"):
                fabric = Fabric(
                    accelerator=self.device,
                    devices=devices,
                    num_nodes=self.nodes,
                    strategy=strategy,
                    plugins=self._detect_environment(),
                    precision="bf16-mixed" if self.precision == "bf16" else "32-true",
                )
                fabric.launch()
        except ValueError as error:
            raise RelightbenchError(
                f"--devices {self.devices} and --nodes {self.nodes} do not match the launcher: "
                f"{error}"
            ) from error
        return fabric

    def _has_one_gpu_per_task(self) -> bool:
        """Return whether `srun --gpus-per-task 1` hides the other tasks' GPUs."""
        return (
            self.device == "cuda"
            and self.devices > 1
            and _count_srun_tasks() > 1
            and torch.cuda.device_count() == 1
        )

    def _detect_environment(self) -> ClusterEnvironment:
        if TorchElasticEnvironment.detect():
            return TorchElasticEnvironment()
        task_count = _count_srun_tasks()
        if task_count > 1 and self.world_size > 1:
            if task_count != self.world_size:
                raise ValueError(f"srun started {task_count} tasks")
            if (local_rank := int(os.environ.get("SLURM_LOCALID", 0))) >= self.devices:
                raise ValueError(
                    f"srun started at least {local_rank + 1} tasks on one node; add "
                    f"--ntasks-per-node {self.devices}"
                )
            # `srun -n` leaves this variable unset, and Fabric requires it.
            os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(self.devices))
            return SLURMEnvironment(auto_requeue=False)
        if self.nodes > 1 and "NODE_RANK" not in os.environ:
            raise ValueError("several nodes need srun with a task for each device, or torchrun")
        return LightningEnvironment()


@contextmanager
def report_failed_ranks(fabric: Fabric) -> Iterator[None]:
    """Convert a broken connection, the only sign of another rank's exit, to a clear error."""
    try:
        yield
    except RuntimeError as error:
        message = str(error).lower()
        if fabric.world_size == 1 or not any(text in message for text in _CONNECTION_ERROR_MARKERS):
            raise
        time.sleep(0.5)
        processes = getattr(fabric.strategy.launcher, "procs", [])
        failures = [
            f"rank {rank} ended with code {process.poll()}"
            for rank, process in enumerate(processes, fabric.global_rank + 1)
            if process.poll()
        ]
        cause = ", ".join(failures) or f"rank {fabric.global_rank} lost contact with another rank"
        raise RelightbenchError(
            f"training stopped because {cause}. The same command resumes from the last checkpoint."
        ) from error


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        torch.distributed.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        torch.distributed.all_reduce(total := gradient.contiguous().clone())
        return total


def _apply_sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    # A call without running statistics is an instance normalisation, which stays local.
    if not training or running_mean is None or running_var is None:
        return functional.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
    local_count = torch.full_like(mean, values.numel() / len(mean))
    count, total = _AllReduceSum.apply(torch.stack([local_count, local_count * mean]))
    variance = _AllReduceSum.apply(local_count * (variance + (mean - total / count) ** 2)) / count
    mean = total / count
    with torch.no_grad():
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (1, -1) + (1,) * (input.ndim - 2)
    return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(input.dtype)


class SyncBatchNormMode(TorchFunctionMode):
    """Normalises over all processes, so that their number does not change a recipe.

    Unlike torch's SyncBatchNorm, it also covers subclasses such as timm's, and runs on CPUs.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = _apply_sync_batch_norm if func is functional.batch_norm else func
        return function(*args, **(kwargs or {}))
