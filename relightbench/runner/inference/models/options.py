"""`ModelOptions`: the options that `run` and `predict` share."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from relightbench.errors import RelightbenchError, require_minimum
from relightbench.io import storage
from relightbench.runner.inference.models.adapter import UNIT_RANGE
from relightbench.runner.runs.weights import get_weights_label

_FLAGS = {"arguments": "--arg", "settings": "--set"}
_UNIVERSAL_OPTIONS = ("size", "multiple", "tile", "settings")
_TRUST_OPTIONS = ("method", "trust_code")  # A stored run must never supply these.


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to build and call a model. `relightbench.run` documents each field.

    Raises:
        RelightbenchError: A value is out of range.
    """

    weights: storage.PathLike | None = None
    weights_key: str | None = None
    arguments: Mapping[str, object] = field(default_factory=dict)
    value_range: Sequence[float] | None = None
    output_key: int | str | None = None
    size: int | None = None
    multiple: int = 1
    tile: int | None = None
    preset: str = "paper"
    settings: Mapping[str, object] = field(default_factory=dict)
    method: str | None = None
    trust_code: bool = False

    def __post_init__(self) -> None:
        require_minimum("multiple", self.multiple, 1)
        values = self.value_range
        if values is not None and not (
            len(values) == 2 and -math.inf < values[0] < values[1] < math.inf
        ):
            raise RelightbenchError(f"value_range must be two increasing numbers, got {values!r}")

    @property
    def weights_path(self) -> Path | None:
        return Path(self.weights) if self.weights else None

    @property
    def overrides(self) -> dict[str, object]:
        """`settings`, with those that `size` and `tile` stand for."""
        overrides = dict(self.settings)
        if self.size is not None:
            overrides |= {"size": self.size, "inference_size": 0}
        if self.tile is not None:
            overrides["tile"] = self.tile
        return overrides

    def get_changed_values(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        defaults = vars(ModelOptions())
        return {key: value for key, value in vars(self).items() if value != defaults[key]}

    def reject_unused(self, subject: str, *used_options: str) -> None:
        """Raise `RelightbenchError` for a changed option that has no effect on `subject`.

        Args:
            subject: The kind of model, for the message.
            *used_options: The fields that it reads, beside those for sizes and settings.
        """
        for key in self.get_changed_values():
            if key not in (*used_options, *_UNIVERSAL_OPTIONS):
                flag = _FLAGS.get(key, f"--{key.replace('_', '-')}")
                raise RelightbenchError(f"{flag} has no effect on {subject}; leave it out")
        if self.weights_key is not None and not self.weights:
            raise RelightbenchError("--weights-key needs --weights")

    def list_name_parts(self) -> list[str]:
        """Return the `key=value` parts of a default name."""
        values = dict(sorted(self.overrides.items()))
        parts = [f"{key}={value}" for key, value in values.items()]
        parts += [f"{key}={value}" for key, value in sorted(self.get_arguments_json().items())]
        if self.weights_path:
            key_suffix = "" if self.weights_key is None else f":{self.weights_key}"
            parts.append(f"weights={get_weights_label(self.weights_path)}{key_suffix}")
        return parts

    def get_arguments_json(self) -> dict[str, Any]:
        """Return `arguments`, with the text of any value that strict JSON cannot hold."""
        return _convert_to_json(self.arguments)

    def describe_call(self) -> dict[str, str]:
        """Return the options that change predictions and are in neither settings nor weights."""
        return {
            "arguments": json.dumps(self.get_arguments_json(), sort_keys=True),
            "value_range": ",".join(f"{value:g}" for value in self.value_range or UNIT_RANGE),
            "output_key": str(self.output_key),
        }

    def to_json(self) -> dict[str, Any]:
        """Return the changed fields, from which `merge_stored` repeats a run."""
        values = self.get_changed_values()
        return _convert_to_json({key: values[key] for key in values if key not in _TRUST_OPTIONS})

    def merge_stored(self, stored: Mapping[str, Any]) -> Self:
        """Return the options from `to_json`, overridden by the changed fields of this object."""
        names = {item.name for item in fields(self)}.difference(_TRUST_OPTIONS)
        values = {key: value for key, value in stored.items() if key in names}
        values |= self.get_changed_values()
        try:
            for key in ("arguments", "settings"):
                values[key] = {**stored.get(key, {}), **getattr(self, key)}
            return replace(self, **values)
        except TypeError as error:
            raise RelightbenchError(f"the run's model_options are damaged: {error}") from error


def _convert_to_json(values: Mapping[str, object]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dict(values), default=str), parse_constant=str))
