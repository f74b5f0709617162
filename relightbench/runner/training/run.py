"""One seed of one method, from the lock on its directory to its result."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from lightning_fabric import Fabric
from torch import nn
from torch._dynamo.exc import TorchDynamoException

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.runner.api import Baseline, Stage
from relightbench.runner.inference.split_scoring import predict_and_score
from relightbench.runner.pretrained import Pretrained
from relightbench.runner.registry import is_built_in
from relightbench.runner.runs.description import describe_training
from relightbench.runner.runs.directory import RunDirectory, find_training_hashes
from relightbench.runner.runs.environment import record_environment
from relightbench.runner.runs.weights import StateDict, load_weights, read_state_dict, save_weights
from relightbench.runner.training import budget
from relightbench.runner.training.callbacks import (
    MonitorCallback,
    ProgressCallback,
    TensorBoardCallback,
)
from relightbench.runner.training.plan import TrainingArguments, TrainingPlan
from relightbench.runner.training.step import StepOptions
from relightbench.runner.training.trainer import Callback, Trainer, collect_modules
from relightbench.runner.training_images import TrainingImages
from relightbench.scoring.results import Result
from relightbench.utils.parallel import create_progress_bar

_FINISHED_NOTE = (
    "this run had already finished, so these are its stored scores; add --overwrite to train again"
)
# In each run that `--overwrite` has replaced, until the whole command has finished. A requeued
# job repeats its command, and must not train its finished seeds and methods again.
OVERWRITE_MARKER = ".overwrite-in-progress"
_MIN_ESTIMATED_PIXELS = 5e8  # Below this, even the widest baseline finishes within a day.


class TrainingRun:
    """Trains, predicts and scores into `directory`. Creating it checks that it may write there."""

    def __init__(
        self,
        plan: TrainingPlan,
        arguments: TrainingArguments,
        directory: RunDirectory,
        seed: int,
        initial_weights: StateDict | None,
    ) -> None:
        self.plan = plan
        self.arguments = arguments
        self.directory = directory
        self.seed = seed
        self.initial_weights = initial_weights
        self.config = replace(plan.config, seed=seed)
        has_static_steps = is_built_in(self.config.method) or plan.model_class.has_static_steps
        self.step_options = StepOptions(
            compiled=arguments.compiled,
            uses_cuda_graph=arguments.compiled and has_static_steps,
            clip_norm=plan.settings.clip_norm,
            ema_decay=plan.settings.ema_decay,
        )
        self.overwrite = arguments.overwrite and not self._is_replaced_already()
        self.claim = directory.check_claim(self.config, self.overwrite)

    def execute(self, fabric: Fabric, name: str, budget_steps: Sequence[int]) -> Result | None:
        """Do whatever remains, and return the result on rank 0.

        Args:
            fabric: The launched processes.
            name: The name of the result.
            budget_steps: Each stage's steps for `--budget`, if another seed has measured them.
        """
        directory = self.directory
        torch.default_generator.manual_seed(self.seed)
        model = self.plan.create_model()
        with ExitStack() as stack:
            if fabric.is_global_zero:
                self.claim = stack.enter_context(directory.claim(self.config, self.overwrite))
            is_trained = directory.weights_path.exists() or directory.result_path.exists()
            is_trained, self.claim = fabric.broadcast((is_trained, self.claim))
            if is_trained and not (self.claim.overwrite or self.claim.is_extension):
                load_weights(read_state_dict(directory.weights_path), model, directory)
            else:
                self._train_model(fabric, model, budget_steps)
            if not fabric.is_global_zero:
                return None
            if directory.checkpoint_path.exists():
                directory.checkpoint_path.replace(directory.optimizer_path)
            if directory.result_path.exists():
                stored = Result.load(directory.result_path)
                return replace(stored, notes=[*stored.notes, _FINISHED_NOTE], folder=directory.path)
            return self._score_model(model, fabric.device, name)

    def _is_replaced_already(self) -> bool:
        """Return whether an interrupted `--overwrite` command has put this very run there."""
        is_marked = (self.directory.path / OVERWRITE_MARKER).exists()
        return is_marked and self.directory.has_same_config(self.config)

    def _train_model(self, fabric: Fabric, model: Baseline, budget_steps: Sequence[int]) -> None:
        directory = self.directory
        shows_progress = self.plan.options.progress and fabric.is_global_zero
        images = self.plan.create_images()
        stages = [
            replace(stage, accumulation_steps=self.plan.settings.accumulation_steps)
            for stage in (model.stages(images) if images else ())
        ]
        callbacks = self._create_callbacks() if fabric.is_global_zero else []
        modules = collect_modules(model, stages)
        modules.to(fabric.device, memory_format=model.memory_format)  # type: ignore[call-overload]
        self._validate_stages(fabric, modules, stages)
        if shows_progress:
            self._print_notes(fabric, modules, stages)
        self._initialise_weights(model, modules)
        if images:
            with fabric.rank_zero_first(local=True):
                images.cache_layers(shows_progress)
            model.fit(images)
        try:
            steps = self._resolve_stage_steps(fabric, modules, stages, budget_steps)
            stages = [replace(stage, steps=n) for stage, n in zip(stages, steps, strict=True)]
            if fabric.is_global_zero:
                self._write_config(model, stages, images)
            fabric.barrier()
            trainer = Trainer(
                fabric,
                model,
                stages,
                directory,
                seed=self.seed,
                options=self.step_options,
                callbacks=[*self.arguments.callbacks, *callbacks],
            )
            label = "Training" if shows_progress and stages else None
            with create_progress_bar(label, sum(steps), trainer.count_completed_steps()) as bar:
                trainer.callbacks.append(ProgressCallback(bar))
                trainer.train()
        except TorchDynamoException as error:
            reason = str(error).strip().partition("\n")[0]
            raise RelightbenchError(
                f"torch.compile failed ({reason}); train without --compile"
            ) from error
        except torch.OutOfMemoryError as error:
            raise RelightbenchError(
                "the device ran out of memory; --set a lower batch_size, and raise "
                "accumulation_steps to keep the samples of each step"
            ) from error
        if fabric.is_global_zero:
            save_weights(model, directory.weights_path)

    def _create_callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = []
        if data := self.plan.data:
            scenes = data.watched_scenes or data.scenes
            callbacks.append(
                MonitorCallback(self.plan.options, scenes, self.arguments.watch_interval)
            )
        if self.arguments.uses_tensorboard:
            callbacks.append(TensorBoardCallback(self.directory.path))
        return callbacks

    def _validate_stages(self, fabric: Fabric, modules: nn.Module, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if stage.batch_size < fabric.world_size:
                raise RelightbenchError(
                    f"batch_size={stage.batch_size} is less than world_size={fabric.world_size}; "
                    f"set batch_size to at least {fabric.world_size}"
                )
        # Weights, Adam's two moments and any EMA, twice while a checkpoint is replaced.
        bytes_per_parameter = 36 if self.step_options.ema_decay else 24
        byte_count = bytes_per_parameter * sum(
            parameter.numel() for parameter in modules.parameters()
        )
        side = self.plan.data.native_size if self.plan.data else self.plan.settings.size
        byte_count += 3 * side**2 * len(self.plan.split.cases)
        storage.require_free_space(self.directory.path, byte_count, "this run")

    def _print_notes(self, fabric: Fabric, modules: nn.Module, stages: Sequence[Stage]) -> None:
        for note in self._list_notes():
            print(f"Note: {note}", file=sys.stderr)
        if (
            fabric.device.type != "cpu"
            or self.arguments.budget
            or self.arguments.stage_steps
            or budget.count_pixels(stages, self.plan.settings.training_side) < _MIN_ESTIMATED_PIXELS
        ):
            return
        uses_bf16 = self.arguments.device_config.precision == "bf16"
        days = budget.estimate_cpu_seconds(modules, stages, uses_bf16) / budget.SECONDS_PER_DAY
        if days > 1:
            print(
                f"This run would take roughly {days:.0f} days on this CPU. For one of minutes, "
                f"press Ctrl-C and run\n  relightbench train-baseline {self.config.method} "
                f"{self.plan.options.benchmark.cli_option} --preset quick",
                file=sys.stderr,
            )

    def _list_notes(self) -> list[str]:
        return self.plan.data.list_notes() if self.plan.data else []

    def _initialise_weights(self, model: Baseline, modules: nn.Module) -> None:
        for module in modules.modules():
            if isinstance(module, Pretrained) and self.plan.settings.pretrained:
                module.load_weights()
        init = self.arguments.init
        saved_states = self.directory.checkpoint_path, self.directory.optimizer_path
        if self.initial_weights:
            load_weights(model.adapt_initial_weights(self.initial_weights), model, init)
        elif init and not any(path.exists() for path in saved_states):
            raise RelightbenchError(f"{self.directory} must start from {init}, which is gone")

    def _resolve_stage_steps(
        self,
        fabric: Fabric,
        modules: nn.Module,
        stages: Sequence[Stage],
        budget_steps: Sequence[int],
    ) -> Sequence[int]:
        """Return each stage's length, from `--budget`, `--steps` or the recipe."""
        seconds = self.arguments.budget
        stored = self.claim.stored
        stored_steps = (stored and stored.stage_steps) or []
        steps: Sequence[int] = self.arguments.stage_steps or [stage.steps for stage in stages]
        if seconds and stored and stored_steps and stored.budget:
            steps = [round(count * seconds / stored.budget) for count in stored_steps]
        elif seconds and stages:
            steps = budget_steps or budget.fit_steps_to_budget(
                fabric, modules, stages, seconds, self.step_options
            )
        if len(steps) != len(stages):
            raise RelightbenchError(
                f"--steps needs one number for each of this method's {len(stages)} stages, got "
                f"{len(steps)}"
            )
        is_shorter = any(new < old for new, old in zip(steps, stored_steps, strict=False))
        if self.claim.is_extension and is_shorter:
            raise RelightbenchError(
                f"{self.directory} holds a run of {sum(stored_steps)} steps, which can be extended "
                "but not shortened; choose another --out, or add --overwrite"
            )
        return steps

    def _write_config(
        self, model: Baseline, stages: Sequence[Stage], images: TrainingImages | None
    ) -> None:
        """Record the training data by what the method did, and not by what it declares."""
        config = replace(self.config, stage_steps=[stage.steps for stage in stages])
        data = self.plan.data
        has_learned = any(stage.steps for stage in stages) or type(model).fit is not Baseline.fit
        if data and images and has_learned:
            config = replace(
                config,
                training_set=_describe_training_set(data.name, images, config.started_from),
                extra_data=config.extra_data or not data.is_official,
            )
        else:
            config = replace(config, training_set=config.started_from or "none")
        hashes = self.plan.hash_training_images() if has_learned else frozenset()
        if self.arguments.init:
            hashes |= find_training_hashes(self.arguments.init)
        if self.claim.stored:
            hashes |= self.directory.read_training_hashes()
        self.directory.begin(config, self.claim)
        self.directory.write_training_hashes(hashes)
        record_environment(
            self.directory, collect_modules(model, stages), type(model), config.method
        )
        if self.arguments.overwrite:
            storage.write_file(self.directory.path / OVERWRITE_MARKER, "")

    def _score_model(self, model: Baseline, device: torch.device, name: str) -> Result:
        result = predict_and_score(
            model,
            self.plan.split,
            self.plan.options,
            device=device,
            directory=self.directory.path,
            name=name,
            training=describe_training(self.directory.read_config(), model),
        )
        notes = [*result.notes, *self._list_notes()]
        result = replace(result, notes=notes, folder=self.directory.path)
        result.write(self.directory.path)
        return result


def _describe_training_set(name: str, images: TrainingImages, started_from: str | None) -> str:
    has_lights = bool(images.lighting.lights)
    parts = [name, f"{len(images.scene_indices)} {'scenes' if has_lights else 'pairs'}"]
    if has_lights and (light_count := len(images.used_lights)):
        parts.append("1 light" if light_count == 1 else f"{light_count} lights")
    if started_from:
        parts.append(f"starting from {started_from}")
    return ", ".join(parts)
