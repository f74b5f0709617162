"""`RunDirectory`: the files of a run, and the rules for writing to them."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import storage
from relightbench.io.locks import lock_directory
from relightbench.runner.registry import find_baseline, list_baselines
from relightbench.runner.runs.checkpoints import Checkpoint
from relightbench.runner.runs.config import LENGTH_KEYS, RunConfig
from relightbench.runner.runs.weights import StateDict, read_state_dict
from relightbench.scoring.results import RESULT_FILE

SETTINGS_FILE = "settings.json"
WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.pt"
OPTIMIZER_FILE = "optimizer.pt"  # the last checkpoint of a finished run
LOG_FILE = "log.csv"
LOSSES_FILE = "losses.png"
EXAMPLES_FILE = "examples.png"
PREDICTIONS_DIRECTORY = "predictions"
TENSORBOARD_DIRECTORY = "tensorboard"
TRAINING_HASHES_FILE = "training-images.txt"
ENVIRONMENT_FILE = "environment.json"
SOURCE_DIRECTORY = "source-code"
UNFINISHED_DIRECTORY = "unfinished"  # where `run` predicts; itself a run directory
JOURNAL_FILE = "journal.jsonl"  # the finished batches there

# The result is first, so that a kill during their removal leaves no stale score.
_OUTPUT_FILES = (RESULT_FILE, "items.csv", PREDICTIONS_DIRECTORY, EXAMPLES_FILE, WEIGHTS_FILE)
_TRAINING_FILES = (LOSSES_FILE, LOG_FILE, CHECKPOINT_FILE, OPTIMIZER_FILE, TENSORBOARD_DIRECTORY)
# These describe a run, and hold none of its work.
_PROVENANCE_FILES = (TRAINING_HASHES_FILE, ENVIRONMENT_FILE, SOURCE_DIRECTORY)
_MAX_REPORTED_DIFFERENCES = 8
_MAX_DIRECTORY_NAME_BYTES = 200


def format_run_name(method: str, overrides: Sequence[str]) -> str:
    """Return the default `--name`, such as `unet (width=8)`."""
    return f"{method} ({', '.join(overrides)})" if overrides else method


def get_default_directory(*parts: object) -> Path:
    """Return the default `--out`: the non-empty `parts`, joined, as a directory in `runs/`."""
    name = "-".join(str(part) for part in parts if part).replace("aim2020-", "track")
    encoded_name = re.sub(r"[^\w.=-]+", "-", name).encode()[:_MAX_DIRECTORY_NAME_BYTES]
    return Path("runs") / encoded_name.decode(errors="ignore")


@dataclass(frozen=True)
class Claim:
    """What a requested run will do with the content of its directory.

    Attributes:
        stored: The config of the saved work that the run continues, or None for a fresh start.
        overwrite: Whether the saved work is discarded.
        is_extension: Whether the run continues a finished one at another length.
    """

    stored: RunConfig | None = None
    overwrite: bool = False
    is_extension: bool = False


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one run. A writer calls `claim`, and then `begin` before its first write."""

    path: Path

    @classmethod
    def locate(cls, run: storage.PathLike) -> Self:
        """Return the directory for a path, or for the name of a method with shipped weights."""
        if str(run) in list_baselines() and not cls(Path(run)).has_config:
            return cls(find_baseline(str(run)).shipped_run or Path(run))
        return cls(Path(run))

    @classmethod
    def locate_weights(cls, source: storage.PathLike) -> Self:
        """Like `locate`, but a run's own weights or checkpoint file stands for that run."""
        path = Path(source).resolve()
        is_run_file = path.name in (WEIGHTS_FILE, CHECKPOINT_FILE, OPTIMIZER_FILE)
        return cls(path.parent) if is_run_file else cls.locate(source)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def has_config(self) -> bool:
        """Whether the directory is that of a run."""
        return self.config_path.exists()

    @property
    def has_saved_work(self) -> bool:
        """Whether the directory holds anything that took time to compute."""
        names = (*_OUTPUT_FILES, *_TRAINING_FILES, JOURNAL_FILE)
        return any((self.path / name).exists() for name in names)

    @property
    def unfinished(self) -> "RunDirectory":
        """The subdirectory that holds the predictions of `run` until they are scored."""
        return RunDirectory(self.path / UNFINISHED_DIRECTORY)

    @property
    def config_path(self) -> Path:
        return self.path / SETTINGS_FILE

    @property
    def environment_path(self) -> Path:
        return self.path / ENVIRONMENT_FILE

    @property
    def source_path(self) -> Path:
        return self.path / SOURCE_DIRECTORY

    @property
    def journal_path(self) -> Path:
        return self.path / JOURNAL_FILE

    @property
    def weights_path(self) -> Path:
        return self.path / WEIGHTS_FILE

    @property
    def checkpoint_path(self) -> Path:
        return self.path / CHECKPOINT_FILE

    @property
    def optimizer_path(self) -> Path:
        return self.path / OPTIMIZER_FILE

    @property
    def log_path(self) -> Path:
        return self.path / LOG_FILE

    @property
    def losses_path(self) -> Path:
        return self.path / LOSSES_FILE

    @property
    def examples_path(self) -> Path:
        return self.path / EXAMPLES_FILE

    @property
    def predictions_path(self) -> Path:
        return self.path / PREDICTIONS_DIRECTORY

    @property
    def result_path(self) -> Path:
        """The file whose existence marks the run as finished."""
        return self.path / RESULT_FILE

    def read_config(self) -> RunConfig:
        """Read `settings.json`.

        Raises:
            RelightbenchError: The directory is not that of a run, or the file is damaged.
        """
        if not self.has_config:
            runs = [str(path.parent) for path in sorted(self.path.glob(f"*/{SETTINGS_FILE}"))]
            hint = f", but it holds these runs: {format_truncated_list(runs)}" if runs else ""
            raise RelightbenchError(f"{self} is not the directory of a run{hint}")
        return RunConfig.load(self.config_path)

    def read_saved_config(self) -> RunConfig | None:
        """Return the config if the run has saved any work, and None otherwise."""
        return self.read_config() if self.has_config and self.has_saved_work else None

    def write_config(self, config: RunConfig) -> None:
        """Write `settings.json` atomically."""
        storage.write_json(self.config_path, config.to_json())

    def require_final_weights(self) -> None:
        """Raise `RelightbenchError` unless the directory holds the weights of a finished run."""
        if self.weights_path.exists():
            return
        if self.read_config().is_training:
            raise RelightbenchError(f"{self} is unfinished; repeat its train-baseline command")
        raise RelightbenchError(f"{self} holds predictions and no weights")

    def read_latest_weights(self) -> tuple[StateDict, str | None]:
        """Return the final weights and None, or the last checkpoint's weights and its position.

        Raises:
            RelightbenchError: The directory holds neither, or the file is damaged.
        """
        if self.weights_path.exists():
            return read_state_dict(self.weights_path), None
        if not self.checkpoint_path.exists():
            raise RelightbenchError(
                f"{self} holds no weights; if it is a training run, repeat its command"
            )
        checkpoint = Checkpoint.load(self.checkpoint_path)
        return checkpoint.get_model_weights(), checkpoint.describe_position()

    def read_training_hashes(self) -> frozenset[str]:
        """Return the pixel hashes of every image that the weights were trained on, if recorded."""
        path = self.path / TRAINING_HASHES_FILE
        return frozenset(path.read_text(errors="replace").split() if path.exists() else ())

    def write_training_hashes(self, hashes: Iterable[str]) -> None:
        """Record the pixel hashes of the training images, including those behind `--init`."""
        lines = "".join(f"{value}\n" for value in sorted(set(hashes)))
        storage.write_file(self.path / TRAINING_HASHES_FILE, lines)

    def has_same_config(self, config: RunConfig) -> bool:
        """Whether the directory is that of exactly the run that `config` describes."""
        with suppress(RelightbenchError):  # A damaged config matches no run.
            return not self.read_config().list_differences(config)
        return False

    def is_interrupted(self, config: RunConfig) -> bool:
        """Whether the directory holds a checkpoint or a journal of the run `config`."""
        is_resumable = self.checkpoint_path.exists() or self.journal_path.exists()
        return is_resumable and self.has_same_config(config)

    def check_claim(self, config: RunConfig, overwrite: bool = False) -> Claim:
        """Decide, without locking or writing, how the run `config` may use the directory.

        The directory must be empty, or hold a run that saved no work or that matches `config`. A
        finished run that kept its optimisers may differ in its length.

        Args:
            config: The requested run.
            overwrite: Whether to replace any other run. An interrupted run that matches is still
                resumed, because a requeued job repeats its command, `--overwrite` included.

        Raises:
            RelightbenchError: The directory holds other files, or a run that differs.
        """
        if not self.has_config and not storage.is_empty_directory(self.path):
            raise RelightbenchError(
                f"{self} is neither empty nor a single run; choose another --out"
            )
        if overwrite and not self.is_interrupted(config):
            return Claim(overwrite=True)
        if (stored := self.read_saved_config()) is None:
            return Claim()
        is_extendable = self.optimizer_path.exists() and not self.checkpoint_path.exists()
        if differences := stored.list_differences(config, LENGTH_KEYS if is_extendable else ()):
            raise RelightbenchError(
                f"{self} holds a run that differs from this one: "
                f"{'; '.join(differences[:_MAX_REPORTED_DIFFERENCES])}. Undo that to continue it, "
                "choose another --out, or add --overwrite to replace it."
            )
        return Claim(stored, is_extension=stored.training_length != config.training_length)

    @contextmanager
    def claim(self, config: RunConfig, overwrite: bool = False) -> Iterator[Claim]:
        """Lock the directory, yield the result of `check_claim`, and unlock it afterwards.

        Raises:
            RelightbenchError: Another process holds the lock, or `check_claim` fails.
        """
        with lock_directory(self.path):
            claim = self.check_claim(config, overwrite)
            storage.remove_stale_temporary_files(self.path)
            yield claim

    def begin(self, config: RunConfig, claim: Claim) -> RunConfig:
        """Discard or archive the saved work as `claim` says, and write the config.

        An extension moves the outputs of the shorter run to `after-N-steps/`.

        Returns:
            The config as written, which for a training run has `extended_from`.
        """
        stored = claim.stored
        extended_from = (stored and stored.extended_from) or []
        if claim.overwrite:
            self.clear()
        elif stored and claim.is_extension:
            extended_from = [*extended_from, stored.stage_steps or []]
            archive = RunDirectory(self.path / f"after-{sum(stored.stage_steps or [])}-steps")
            archive.write_config(stored)
            archive.take_outputs(self)
        if config.is_training:
            config = replace(config, extended_from=extended_from)
        self.write_config(config)
        return config

    def clear(self) -> None:
        """Remove the files of the run, except `settings.json`, and nothing else."""
        for name in (*_OUTPUT_FILES, *_TRAINING_FILES, *_PROVENANCE_FILES):
            storage.remove_path(self.path / name)

    def take_outputs(self, other: "RunDirectory") -> None:
        """Move the outputs of the run `other` here, and copy the files that describe it."""
        for name in (*_PROVENANCE_FILES, *_OUTPUT_FILES):
            source = other.path / name
            if not source.exists():
                continue
            storage.remove_path(self.path / name)
            if name in _OUTPUT_FILES:
                source.replace(self.path / name)
            else:
                (shutil.copytree if source.is_dir() else shutil.copyfile)(source, self.path / name)


def find_training_hashes(source: storage.PathLike) -> frozenset[str]:
    """Return the pixel hashes of the images behind `source`; see `RunDirectory.locate_weights`."""
    return RunDirectory.locate_weights(source).read_training_hashes()
