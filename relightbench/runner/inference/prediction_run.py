"""One seed of `run`, from the lock on its directory to its result."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from relightbench.data.cases import Split
from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.runner.inference.journal import Journal
from relightbench.runner.inference.models.sources import LoadedModel
from relightbench.runner.inference.split_scoring import predict_and_score
from relightbench.runner.runs.config import RunConfig
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.runs.environment import record_environment
from relightbench.scoring.options import ScoringOptions
from relightbench.scoring.results import Result

_FINISHED_NOTE = "this seed had already finished, so these are its stored scores"


@dataclass(frozen=True, kw_only=True)
class PredictionRun:
    """Predicts into `unfinished/`, and moves the files into `directory` once they are scored.

    An interruption therefore loses no finished case, and a failure leaves an earlier run whole.

    Attributes:
        loaded: The model.
        split: The cases.
        options: The scoring options.
        device: Where the model runs.
        directory: The run's directory.
        config: What identifies the run.
        name: The name of the result.
        training: The start of `Result.training`.
        overwrite: Whether to replace another run. An interrupted one that matches is resumed.
    """

    loaded: LoadedModel
    split: Split
    options: ScoringOptions
    device: torch.device
    directory: RunDirectory
    config: RunConfig
    name: str
    training: dict[str, Any]
    overwrite: bool

    @property
    def is_identified(self) -> bool:
        """Whether the config identifies the model. An object in memory can change unrecorded."""
        return self.config.model is not None

    @property
    def is_interrupted(self) -> bool:
        """Whether the directory holds work of this run that will be resumed."""
        is_discarded = self.overwrite and not self.is_identified
        return not is_discarded and self.directory.unfinished.is_interrupted(self.config)

    @property
    def is_finished(self) -> bool:
        """Whether the directory holds a result of this run, under this name."""
        with suppress(RelightbenchError, FileNotFoundError):
            has_same_name = Result.load(self.directory.result_path).name == self.name
            return has_same_name and self.directory.has_same_config(self.config)
        return False

    def check_claim(self) -> None:
        """Raise `RelightbenchError` if the directory holds work that this run may not replace."""
        self.directory.check_claim(self.config, self.overwrite)
        self.directory.unfinished.check_claim(self.config, self.overwrite)

    def load_result(self) -> Result:
        """Return the stored result of a finished run."""
        stored = Result.load(self.directory.result_path)
        return replace(stored, notes=[*stored.notes, _FINISHED_NOTE], folder=self.directory.path)

    def execute(self) -> Result:
        """Predict the cases that remain, score all of them, and write the run."""
        directory = self.directory
        unfinished = directory.unfinished
        with directory.claim(self.config, self.overwrite):
            unfinished.check_claim(self.config, self.overwrite)
            if not self.is_interrupted:
                storage.remove_path(unfinished.path)
            is_new = not directory.has_config
            if not directory.has_saved_work:
                directory.write_config(self.config)
            unfinished.write_config(self.config)
            try:
                result = self._predict_split()
            except BaseException:
                if not unfinished.journal_path.exists():  # No case is finished.
                    storage.remove_path(unfinished.path)
                    if is_new:
                        directory.config_path.unlink()
                raise
            self._publish_result(result)
        return result

    def _predict_split(self) -> Result:
        unfinished = self.directory.unfinished
        record_environment(unfinished, self.loaded.model, self.loaded.origin, self.config.model)
        result = predict_and_score(
            self.loaded.model,
            self.split,
            self.options,
            device=self.device,
            directory=unfinished.path,
            name=self.name,
            training=self.training,
            journal=Journal(unfinished.journal_path, needs_verification=not self.is_identified),
        )
        notes = list(dict.fromkeys([*self.loaded.notes, *self.split.notes, *result.notes]))
        return replace(result, notes=notes, folder=self.directory.path)

    def _publish_result(self, result: Result) -> None:
        """A model can change in ways that no config shows, so the predictions are compared too."""
        directory = self.directory
        if (
            not self.overwrite
            and directory.result_path.exists()
            and Result.load(directory.result_path).predictions_hash != result.predictions_hash
        ):
            storage.remove_path(directory.unfinished.path)
            raise RelightbenchError(
                f"{directory} holds other predictions under this name; choose another --out or "
                "--name, or add --overwrite"
            )
        directory.clear()
        directory.write_config(self.config)
        directory.take_outputs(directory.unfinished)
        result.write(directory.path)
        storage.remove_path(directory.unfinished.path)
