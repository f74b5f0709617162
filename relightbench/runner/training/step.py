"""One stage's optimisers, and the training and validation steps that use them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import nn

from relightbench.runner.api import Loss, Losses, Stage
from relightbench.runner.batches import Batch, Samples, draw_batch, move_batch
from relightbench.runner.training.cuda_graph import GraphedStep
from relightbench.runner.training.distributed import SyncBatchNormMode


@dataclass(frozen=True)
class StepOptions:
    """How steps are executed."""

    compiled: bool = False  # run each loss through `torch.compile`
    uses_cuda_graph: bool = False  # on one CUDA device, replay a captured step
    clip_norm: float = 0  # the maximum gradient norm of each update; 0 disables clipping
    ema_decay: float = 0  # of the weights' moving average; 0 disables averaging


class _UpdateModule(nn.Module):
    """The modules that one update trains. DDP then sees one forward pass for each backward pass.

    The batch stays inside the closure, because Fabric would round a tensor argument to bf16.
    """

    def __init__(self, modules: tuple[nn.Module, ...]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, closure: Callable[[], Losses]) -> Losses:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        with SyncBatchNormMode() if is_distributed else nullcontext():
            return closure()


class StepExecutor:
    """Freezes `modules`, except for what `stage` trains, and runs that stage's steps."""

    def __init__(
        self,
        fabric: Fabric,
        modules: nn.Module,
        stage: Stage,
        options: StepOptions,
        optimizer_states: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.fabric = fabric
        self.stage = stage
        self.options = options
        modules.requires_grad_(False).eval()
        self.update_modules = [
            _UpdateModule(update.trains).requires_grad_().train() for update in stage.updates
        ]
        self._parameters = [list(module.parameters()) for module in self.update_modules]
        self._wrappers = [
            fabric.setup_module(module, move_to_device=False) for module in self.update_modules
        ]
        self._optimizers = [
            update.optimizer(parameters)
            for update, parameters in zip(stage.updates, self._parameters, strict=True)
        ]
        self._base_learning_rates = [float(group["lr"]) for group in self._get_param_groups()]
        for optimizer, state in zip(self._optimizers, optimizer_states, strict=False):
            optimizer.load_state_dict(state)
        self._loss_functions = self._create_loss_functions()
        self._graph = self._create_graph()

    def run_step(self, batch: Batch, step_index: int) -> Losses:
        """Run every update on a host batch. The returned terms are valid until the next step."""
        factor = self.stage.schedule(step_index / self.stage.steps)
        for group, base in zip(self._get_param_groups(), self._base_learning_rates, strict=True):
            if self._graph:
                group["lr"].fill_(base * factor)
            else:
                group["lr"] = base * factor
        return self._graph(batch) if self._graph else self._run_updates(batch)

    def compute_validation_loss(self, samples: Samples) -> float:
        """Return the first update's mean loss on `samples`, which is equal on every rank."""
        self.broadcast_buffers()
        self.update_modules[0].eval()
        total = torch.zeros((), device=self.fabric.device)
        with torch.no_grad(), self.fabric.autocast():
            for start in range(0, len(samples), self.stage.batch_size):
                indices = range(start, min(start + self.stage.batch_size, len(samples)))
                batch = move_batch(draw_batch(samples, indices), self.fabric.device)
                total += len(indices) * sum(self.stage.updates[0].loss(batch, {}).values())
        self.update_modules[0].train()
        return self.fabric.broadcast(total.item() / len(samples))

    def broadcast_buffers(self) -> None:
        """Copy rank 0's buffers to all ranks, which would otherwise freeze different values."""
        if self.fabric.world_size > 1:
            for buffer in nn.ModuleList(self.update_modules).buffers():
                torch.distributed.broadcast(buffer, 0)

    def get_optimizer_states(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def _get_param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _create_loss_functions(self) -> list[Loss]:
        functions = [update.loss for update in self.stage.updates]
        if not self.options.compiled:
            return functions
        # Stages share code objects, and past its recompile limit torch silently runs them eagerly.
        torch.compiler.reset()
        # Without this option, Inductor selects reduction kernels by timing them.
        options: dict[str, Any] = {"deterministic": torch.are_deterministic_algorithms_enabled()}
        return [torch.compile(function, dynamic=False, options=options) for function in functions]

    def _create_graph(self) -> GraphedStep | None:
        device = self.fabric.device
        if not self.options.uses_cuda_graph or device.type != "cuda" or self.fabric.world_size > 1:
            return None
        for group in self._get_param_groups():
            group["lr"] = torch.zeros((), device=device)
            group["capturable"] = True
            for parameter in group["params"]:
                self._move_step_count(parameter)
        return GraphedStep(self._run_updates, device)

    def _move_step_count(self, parameter: nn.Parameter) -> None:
        for optimizer in self._optimizers:
            state = optimizer.state.get(parameter, {})
            if "step" in state:
                state["step"] = state["step"].to(parameter.device)

    def _run_updates(self, batch: Batch) -> Losses:
        batch = move_batch(batch, self.fabric.device)
        count = self.stage.accumulation_steps
        micro_batches = [
            dict(zip(batch, parts, strict=True))
            for parts in zip(*(each.tensor_split(count) for each in batch.values()), strict=True)
        ]
        memos = [Batch() for _ in micro_batches]
        terms: Losses = {}
        for index, update in enumerate(self.stage.updates):
            self._enable_gradients(index)
            for micro_batch, memo in zip(micro_batches, memos, strict=True):
                with self._synchronize_gradients(index, micro_batch is micro_batches[-1]):
                    losses = self._accumulate_gradients(index, micro_batch, memo)
                for name, loss in losses.items():
                    key = f"{update.name}/{name}"
                    value = loss.detach() if count == 1 else loss.detach() / count
                    terms[key] = terms[key] + value if key in terms else value
            if self.options.clip_norm:
                nn.utils.clip_grad_norm_(self._parameters[index], self.options.clip_norm)
            self._optimizers[index].step()
            self._optimizers[index].zero_grad()
        return terms

    def _accumulate_gradients(self, index: int, batch: Batch, memo: Batch) -> Losses:
        # DDP averages over ranks, whose sample counts can differ by one.
        sample_count = len(next(iter(batch.values())))
        weight = sample_count * self.fabric.world_size / self.stage.samples_per_step
        losses: Losses = self._wrappers[index](partial(self._loss_functions[index], batch, memo))
        self.fabric.backward(weight * torch.stack(list(losses.values())).sum())
        return losses

    def _synchronize_gradients(self, index: int, is_enabled: bool) -> AbstractContextManager[None]:
        if is_enabled or self.fabric.world_size == 1:
            return nullcontext()
        return self.fabric.no_backward_sync(self._wrappers[index])

    def _enable_gradients(self, index: int) -> None:
        if len(self._parameters) > 1:
            for parameters in (*self._parameters, self._parameters[index]):
                for parameter in parameters:
                    parameter.requires_grad = parameters is self._parameters[index]
