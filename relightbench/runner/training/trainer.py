"""The one training loop."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.io.text_tables import format_csv
from relightbench.runner.api import Baseline, Batch, Stage
from relightbench.runner.runs.checkpoints import Checkpoint
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.training.dataloader import iterate_batches, seed_torch
from relightbench.runner.training.ema import WeightAverage
from relightbench.runner.training.step import StepExecutor, StepOptions

CHECKPOINT_INTERVAL_SECONDS = 60
_LOG_ROW_COUNT = 200  # for each loss term of a stage
_MAX_LOG_INTERVAL = 100  # steps
_GPU_CHECK_INTERVAL = 10  # steps; reading a loss makes the host wait for the device

LogRow = dict[str, Any]  # `stage`, `step`, `term` and `value`


@dataclass
class TrainerState:
    """The content of a checkpoint, besides weights and optimisers. The field names are stored."""

    stage: int = 0
    step: int = 0  # the completed steps of that stage
    sums: dict[str, Tensor] = field(default_factory=dict)  # of each term, since the last log row
    best_loss: float = math.inf
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    stale_checks: int = 0  # validations since the best one
    log: list[LogRow] = field(default_factory=list)
    ended: dict[int, dict[str, Any]] = field(default_factory=dict)  # to extend each finished stage
    ema_weights: dict[str, Tensor] = field(default_factory=dict)


class Callback:
    """Observes training. Every hook runs on every rank, and does nothing by default."""

    def on_step_start(self, trainer: "Trainer", batch: Batch) -> None:
        """`batch` is still on the host, and `trainer.state.step` is the index of this step."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """`trainer.state.step` already counts this step."""

    def on_log(self, trainer: "Trainer", row: LogRow) -> None:
        """`row` has just been appended to `trainer.state.log`."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """The last stage has finished."""


def collect_modules(baseline: Baseline, stages: Sequence[Stage]) -> nn.ModuleList:
    """Return the method, followed by every module that its stages train or use."""
    updates = [update for stage in stages for update in stage.updates]
    return nn.ModuleList(
        [baseline, *(module for update in updates for module in (*update.trains, *update.uses))]
    )


class Trainer:
    """Runs a method's stages, and resumes from any checkpoint in `directory`."""

    def __init__(
        self,
        fabric: Fabric,
        baseline: Baseline,
        stages: Sequence[Stage],
        directory: RunDirectory,
        seed: int = 0,
        options: StepOptions | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.fabric = fabric
        self.baseline = baseline
        self.stages = stages
        self.directory = directory
        self.callbacks = list(callbacks)
        self.state = TrainerState()
        self.latest_loss = math.nan  # the sum of the last logged terms
        self.next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        self._seed = seed
        self._options = options or StepOptions()
        self._stop_event = threading.Event()
        self._has_diverged = False
        self._optimizer_states: list[dict[str, Any]] = []  # with which the next stage starts
        self._average: WeightAverage | None = None
        self._modules = collect_modules(baseline, stages)
        self._modules.to(fabric.device, memory_format=baseline.memory_format)  # type: ignore[call-overload]
        if directory.checkpoint_path.exists():
            self._load_checkpoint(directory.checkpoint_path)
        elif directory.optimizer_path.exists():  # The run had finished, and is extended.
            self._load_checkpoint(directory.optimizer_path)
            self._enter_stage(0)

    @property
    def stage(self) -> Stage:
        return self.stages[self.state.stage]

    def train(self) -> None:
        """Run all remaining steps. Ctrl-C saves a checkpoint, then raises `KeyboardInterrupt`."""
        with _defer_stop_signals(self._stop_event):
            while self.state.stage < len(self.stages):
                self._run_stage()
                self._enter_stage(self.state.stage + 1)
                self._save_checkpoint(self._optimizer_states)
        for callback in self.callbacks:
            callback.on_train_end(self)

    def count_completed_steps(self) -> int:
        """Return the position in all stages. A stage that stopped early counts in full."""
        return sum(stage.steps for stage in self.stages[: self.state.stage]) + self.state.step

    def log_value(self, term: str, value: float) -> None:
        """Append a row for the current step to the log."""
        row = {"stage": self.stage.name, "step": self.state.step, "term": term, "value": value}
        self.state.log.append(row)
        for callback in self.callbacks:
            callback.on_log(self, row)

    def write_log(self) -> None:
        storage.write_file(self.directory.log_path, format_csv(self.state.log))

    def use_averaged_weights(self) -> AbstractContextManager[None]:
        """Give the method its EMA weights temporarily, if `ema_decay` is set."""
        return self._average.swap_into_model() if self._average else nullcontext()

    def _enter_stage(self, index: int) -> None:
        finished = self.state.ended.get(index, {})
        self.state = TrainerState(
            stage=index, step=finished.get("step", 0), log=self.state.log, ended=self.state.ended
        )
        self._optimizer_states = finished.get("optimizers", [])
        self.latest_loss = math.nan

    def _run_stage(self) -> None:
        state = self.state
        executor = StepExecutor(
            self.fabric, self._modules, self.stage, self._options, self._optimizer_states
        )
        self._optimizer_states = []
        self._average = self._create_average(executor)
        batches = iterate_batches(self.stage, state.step, self.fabric, self._seed, state.stage)
        with closing(batches):
            for batch in batches:
                self._run_step(executor, batch)
                should_stop, should_save = self._all_reduce_flags()
                self._log_losses()
                for callback in self.callbacks:
                    callback.on_step_end(self)
                if self._check_early_stopping(executor):
                    break
                if should_stop or should_save:
                    self._save_checkpoint(executor.get_optimizer_states())
                if should_stop:
                    raise KeyboardInterrupt
        self._finish_stage(executor)

    def _create_average(self, executor: StepExecutor) -> WeightAverage | None:
        if not (decay := self._options.ema_decay):
            return None
        finished = self.state.ended.get(self.state.stage, {})
        is_extension = "ema_weights" in finished
        if is_extension:
            self.state.ema_weights = finished.pop("ema_weights")
        trained = nn.ModuleList(executor.update_modules)
        average = WeightAverage(self.baseline, trained, decay, self.state.ema_weights)
        if is_extension:
            average.undo_copy(finished.pop("raw_weights"))
        return average

    def _run_step(self, executor: StepExecutor, batch: Batch) -> None:
        state = self.state
        for callback in self.callbacks:
            callback.on_step_start(self, batch)
        seed_torch(self.fabric.device, self._seed, state.stage, state.step, self.fabric.global_rank)
        for name, loss in executor.run_step(batch, state.step).items():
            state.sums[name] = state.sums.get(name, 0) + loss
        state.step += 1
        if self._average:
            self._average.update(state.step)

    def _finish_stage(self, executor: StepExecutor) -> None:
        state = self.state
        finished = {"step": state.step, "optimizers": executor.get_optimizer_states()}
        if self._average:
            finished["raw_weights"] = self._average.copy_to_model()
            finished["ema_weights"] = state.ema_weights
            self._average = None
        state.ended[state.stage] = finished
        executor.broadcast_buffers()
        if state.best_weights:
            executor.update_modules[0].load_state_dict(state.best_weights)

    def _all_reduce_flags(self) -> tuple[bool, bool]:
        """Return whether any rank must stop, and whether any is due to save."""
        state = self.state
        interval = 1 if self.fabric.device.type == "cpu" else _GPU_CHECK_INTERVAL
        if state.step % interval and state.step < self.stage.steps:
            return False, False
        flags: Any = [
            self._has_diverged or not math.isfinite(sum(state.sums.values())),
            self._stop_event.is_set(),
            time.monotonic() > self.next_checkpoint_time,
        ]
        if self.fabric.world_size > 1:
            flags = self.fabric.all_reduce(torch.tensor(flags).float(), reduce_op="sum")
        if flags[0]:
            raise self._create_divergence_error(
                f"the loss is not finite by step {state.step} of {self.stage.name}"
            )
        return bool(flags[1]), bool(flags[2])

    def _log_losses(self) -> None:
        state = self.state
        interval = min(math.ceil(self.stage.steps / _LOG_ROW_COUNT), _MAX_LOG_INTERVAL)
        if state.step % interval and state.step < self.stage.steps:
            return
        logged_steps = (
            row["step"]
            for row in reversed(state.log)
            if row["stage"] == self.stage.name and row["term"] in state.sums
        )
        step_count = state.step - next(logged_steps, 0)
        if not 0 < step_count <= interval:  # That row is of an earlier stage with this name.
            step_count = state.step % interval or interval
        for name, total in state.sums.items():
            self.log_value(name, total.item() / step_count)
        self.latest_loss = float(sum(state.sums.values())) / step_count
        self._has_diverged |= not math.isfinite(self.latest_loss)
        state.sums = {}

    def _check_early_stopping(self, executor: StepExecutor) -> bool:
        """Validate if that is due, and return whether the stage must stop."""
        state = self.state
        stopping = self.stage.early_stopping
        if not stopping or (state.step % stopping.interval and state.step < self.stage.steps):
            return False
        state.stale_checks += 1
        with self.use_averaged_weights():
            loss = executor.compute_validation_loss(stopping.samples)
            if loss < state.best_loss:
                weights = executor.update_modules[0].state_dict()
                state.best_weights = {key: tensor.clone() for key, tensor in weights.items()}
                state.best_loss = loss
                state.stale_checks = 0
        self.log_value("held out", loss)
        return 0 < stopping.patience <= state.stale_checks

    def _save_checkpoint(self, optimizer_states: list[dict[str, Any]]) -> None:
        start = time.monotonic()
        weights = self._modules.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise self._create_divergence_error("a weight is no longer finite")
        if self.fabric.is_global_zero:
            checkpoint = Checkpoint(weights, optimizer_states, position=vars(self.state))
            checkpoint.save(self.directory.checkpoint_path)
            self.write_log()
        self.fabric.barrier()
        now = time.monotonic()
        # Limit saving to 5% of wall time.
        self.next_checkpoint_time = now + max(CHECKPOINT_INTERVAL_SECONDS, 20 * (now - start))

    def _load_checkpoint(self, path: Path) -> None:
        checkpoint = Checkpoint.load(path)
        try:
            self._modules.load_state_dict(checkpoint.weights)
            self.state = TrainerState(**checkpoint.position)
        except (RuntimeError, TypeError) as error:
            raise RelightbenchError(
                f"{path} is damaged, or the method's code has changed; delete it to start again"
            ) from error
        self._optimizer_states = checkpoint.optimizers

    def _create_divergence_error(self, cause: str) -> RelightbenchError:
        path = self.directory.checkpoint_path
        kept = f"The last good checkpoint is {path}" if path.exists() else "No checkpoint was due"
        return RelightbenchError(
            f"training stopped: {cause}. {kept}. Try a lower learning_rate, clip_norm=1 or "
            "--precision fp32, with a new --out."
        )


@contextmanager
def _defer_stop_signals(stop_event: threading.Event) -> Iterator[None]:
    """Set `stop_event` on the first Ctrl-C or termination; a second Ctrl-C interrupts at once."""

    def handle_signal(signal_number: int, frame: object) -> None:
        if stop_event.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_event.set()

    signal_numbers = set()
    if threading.current_thread() is threading.main_thread():
        # SLURM can send SIGUSR1 ahead of a time limit. Windows has no such signal.
        signal_numbers = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGUSR1", signal.SIGTERM)}
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if stop_event.is_set():
        raise KeyboardInterrupt
