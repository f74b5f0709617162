"""`RunConfig`: the typed form of a run's `settings.json`."""

import json
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from relightbench.benchmarks.registry import get_track_benchmark_name
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import storage

FORMAT_VERSION = 2

# The keys that set the length of training, at the top level or in `settings`.
LENGTH_KEYS = ("steps", "epochs", "budget", "asked_steps")
# These follow from the other fields, and another release may word them differently.
_DESCRIPTIVE_KEYS = frozenset(
    {
        "changed",
        "training_set",
        "training_fraction",
        "extra_data",
        "format_version",
        "name",
        "started_from",
        "model",
        "model_options",
    }
)
# What a run means by lacking these settings, whatever the defaults of its method are now.
_IMPLICIT_SETTINGS = {
    "enlargement": "bicubic",
    "ema_decay": 0.0,
    "clip_norm": 0.0,
    "accumulation_steps": 1,
    "patch_size": 0,
    "tile": 0,
}
_HASH_TABLE_LABELS = {"code": "the code", "starting_weights": "the starting weights"}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that identifies a run. The field names are the keys of `settings.json`.

    None means that a field does not apply to this kind of run, is not known yet, or was not
    recorded by the release that wrote the file. Such a field is not written, and never counts as
    a difference.
    """

    method: str
    track: int
    benchmark: str
    settings: dict[str, Any]  # the fields of the method's `Settings`
    signature: str | None = None  # of the scored split
    metrics: list[str] | None = None
    name: str | None = None
    code: dict[str, str] | None = None  # a hash for each of the user's source files
    seed: int | None = None

    # Training runs only.
    preset: str | None = None
    changed: dict[str, Any] | None = None  # the settings that differ from the preset
    watch: bool | None = None
    training_files: str | None = None  # a hash of the training files' names and sizes
    training_content: str | None = None  # `Scenes.compute_fingerprint()`
    training_set: str | None = None  # a description for tables
    training_fraction: float | None = None  # of the benchmark's full training split
    held_out: list[str] | None = None  # scenes of the data root that were not trained on
    hardware: dict[str, Any] | None = None  # the fields of `DeviceConfig`
    starting_weights: dict[str, str] | None = None  # a hash for each tensor that the code sets
    init: str | None = None  # a hash of the weights of `--init`, or ""
    started_from: str | None = None  # a description of those weights
    extra_data: bool | None = None  # not counting pretrained backbones
    compiled: bool | None = None
    deterministic: bool | None = None
    budget: float | None = None  # seconds, or 0
    asked_steps: list[int] | None = None  # `--steps`
    stage_steps: list[int] | None = None  # the length of each stage
    extended_from: list[list[int]] | None = None  # `stage_steps` before each extension

    # Prediction-only runs.
    weights: str | None = None  # a hash of the model's state dict
    multiple: int | None = None
    inputs: str | None = None  # a hash of the input files
    call: dict[str, str] | None = None  # the build arguments, value range, output key and device
    model: str | None = None  # the MODEL of the command; None for an object in memory
    model_options: dict[str, Any] | None = None  # the options from which to rebuild it

    format_version: int = FORMAT_VERSION  # of the file that it was read from

    @property
    def is_training(self) -> bool:
        """Whether `train_baseline`, and not `run`, made the run."""
        return self.preset is not None

    @property
    def training_length(self) -> list[object]:
        """The values of `LENGTH_KEYS`."""
        return [getattr(self, key, self.settings.get(key)) for key in LENGTH_KEYS]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a `settings.json` of any format version.

        Raises:
            RelightbenchError: The file is damaged, of another format or of a later version.
        """
        record = storage.read_record(path, "run", FORMAT_VERSION)
        try:
            record = _migrate_record(record)
            values = {field.name: record.get(field.name) for field in fields(cls)}
            for field in fields(cls):
                if not _has_type(values[field.name], field.type):
                    raise TypeError(f"{field.name} is {values[field.name]!r}")
        except (AttributeError, KeyError, TypeError) as error:
            raise RelightbenchError(f"{path} is damaged: {error}") from error
        arguments: dict[str, Any] = values
        return cls(**arguments)

    def to_json(self) -> dict[str, Any]:
        """Return the content of `settings.json`, in the current format version."""
        recorded = {key: value for key, value in asdict(self).items() if value is not None}
        header = {"format": "relightbench-run", "format_version": FORMAT_VERSION}
        return dict(json.loads(json.dumps(header | recorded | header)))

    def list_differences(self, other: "RunConfig", ignored_keys: Collection[str] = ()) -> list[str]:
        """Describe each way in which `other` is not the run that this stored config describes.

        Args:
            other: The config of the requested run.
            ignored_keys: Names of fields or settings that may differ.
        """
        if self.is_training != other.is_training:
            return ["one of them trains and the other only predicts"]
        ignored = _DESCRIPTIVE_KEYS.union(ignored_keys)
        return list(_iterate_differences(self.to_json(), other.to_json(), ignored))


def _migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Fill in what an earlier release left implicit."""
    record = record | {"settings": _IMPLICIT_SETTINGS | record["settings"]}
    if record["format_version"] > 1:
        return record
    implicit = {
        "benchmark": get_track_benchmark_name(record["track"]),
        "budget": 0,
        "init": "",
        "watch": False,
        "asked_steps": [],
        "extra_data": record.get("training_set", "").startswith("synthetic"),
    }
    return implicit | record


def _has_type(value: object, annotation: Any) -> bool:
    """Check the outer type of a JSON value against a field's annotation."""
    if isinstance(annotation, types.UnionType):
        return any(_has_type(value, member) for member in get_args(annotation))
    expected = get_origin(annotation) or annotation
    return isinstance(value, int | float if expected is float else expected)


def _list_changed_keys(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return the sorted keys that only one of two tables has, or whose values differ."""
    return sorted(key for key in {*stored, *current} if stored.get(key) != current.get(key))


def _iterate_differences(
    stored: dict[str, Any], requested: dict[str, Any], ignored_keys: Collection[str]
) -> Iterator[str]:
    for key in sorted((stored.keys() & requested.keys()).difference(ignored_keys)):
        old_value = stored[key]
        new_value = requested[key]
        if key in _HASH_TABLE_LABELS:
            if names := _list_changed_keys(old_value, new_value):
                yield f"{_HASH_TABLE_LABELS[key]} changed in {format_truncated_list(names)}"
        elif isinstance(old_value, dict) and isinstance(new_value, dict):
            yield from _iterate_differences(old_value, new_value, ignored_keys)
        elif old_value != new_value:
            yield f"{key} was {old_value}, not {new_value}"
