"""Finds the state dict that fits a model in a checkpoint from any training script.

Nested containers are flattened into dotted names, so that a container key (`params_ema`) and a key
prefix (Lightning's `model.`) are the same thing. Every prefix is then a candidate, from the root
down, and the model's own load decides whether it fits.
"""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io.checkpoints import StoredTensor, read_checkpoint
from relightbench.io.pickles import Placeholder
from relightbench.runner.api import Baseline
from relightbench.runner.runs.weights import (
    StateDict,
    WeightsMismatchError,
    convert_tensor,
    load_weights,
)
from relightbench.runner.settings import Settings, apply_overrides

ROOT_KEY = "."  # the `--weights-key` of the top level

_EMA_PATTERN = re.compile(r"(?<![A-Za-z])ema(?![a-z])|Ema(?![a-z])|(?<![A-Z])EMA")
_MAX_DEPTH = 32
_MAX_REVISIT_COUNT = 10_000  # Shared containers let a small file describe an exponential tree.
_MIN_SIZE_FRACTION = 0.1  # A prefix with fewer of the model's elements is not tried.


@dataclass(frozen=True)
class LoadedWeights[T]:
    """The outcome of a search.

    Attributes:
        value: What the `load` function returned.
        key: The dotted key of the weights in the file, or "" for the top level.
        note: A sentence on which weights were taken, or None for a plain state dict.
    """

    value: T
    key: str
    note: str | None


def search_checkpoint[T](
    path: Path, load: Callable[[StateDict], T], key: str | None = None, element_count: int = 0
) -> LoadedWeights[T]:
    """Load the weights in a checkpoint that fit, and of several the averaged (EMA) ones.

    Args:
        path: A safetensors file or a file from `torch.save`. No code in it is run.
        load: Loads the given weights into a model, or raises `WeightsMismatchError`.
        key: The dotted key to search under.
        element_count: The model's approximate size, so that small groups need not be tried.

    Raises:
        RelightbenchError: The file is damaged, `key` is not in it, no weights fit, or several
            different ones fit equally well.
    """
    content = _FlatCheckpoint(read_checkpoint(path))
    start = "" if key in (None, ROOT_KEY) else f"{str(key).removesuffix('.')}."
    names = [name for name in content.values if name.startswith(start)]
    if not content.values:
        raise RelightbenchError(f"{path} holds no tensors")
    if not names:
        groups = format_truncated_list(list(_group_names(list(content.values), "")), 10)
        raise RelightbenchError(
            f"{path} has no weights under {key!r}; it has {groups or 'no keys'}"
        )
    search = _Search(content, load, _MIN_SIZE_FRACTION * element_count)
    search.visit(start, names)
    if not search.fits:
        raise max(search.errors, key=lambda error: error.match_count)
    is_chosen = key is not None and start in search.fits
    prefix = start if is_chosen else _select_prefix(path, search.fits)
    note = f"the weights are those under {_format_key(prefix)!r} in {path.name}" if prefix else None
    if len(search.fits) > 1:
        others = [repr(_format_key(other)) for other in search.fits if other != prefix]
        note = (
            f"the weights are those under {_format_key(prefix)!r} in {path.name}; "
            f"{format_truncated_list(others)} also fit, and --weights-key chooses"
        )
    return LoadedWeights(load(search.fits[prefix]), prefix.removesuffix("."), note)


def load_module_weights(
    path: Path, network: nn.Module, key: str | None = None
) -> LoadedWeights[None]:
    """Load the weights in a checkpoint into `network`; see `search_checkpoint`."""
    return search_checkpoint(
        path, lambda weights: load_weights(weights, network, path), key, _count_elements(network)
    )


def load_baseline_weights(
    path: Path,
    model_class: type[Baseline],
    settings: Settings,
    track: int,
    *,
    overrides: Mapping[str, object] | None = None,
    key: str | None = None,
) -> LoadedWeights[Baseline]:
    """Build a method with the weights in a checkpoint; see `search_checkpoint`.

    Args:
        path: The checkpoint, in the method's own keys or any that `convert_state_dict` knows.
        model_class: The method.
        settings: Its settings, before those that the weights imply.
        track: The number of its task.
        overrides: Settings that take precedence over those that the weights imply.
        key: The dotted key to search under.
    """
    models: dict[str, Baseline] = {}

    def get_model(implied: Mapping[str, object]) -> Baseline:
        resolved = apply_overrides(apply_overrides(settings, implied), overrides or {})
        if repr(resolved) not in models:
            models[repr(resolved)] = model_class(resolved, track)
        return models[repr(resolved)]

    def load(weights: StateDict) -> Baseline:
        converted, implied = model_class.convert_state_dict(weights)
        model = get_model(implied)
        load_weights(converted, model, path)
        return model

    return search_checkpoint(path, load, key, _count_elements(get_model({})))


def find_initial_weights(
    path: Path, model: Baseline, key: str | None = None
) -> LoadedWeights[StateDict]:
    """Return the weights in a checkpoint that `model` can start from; see `search_checkpoint`.

    They are converted to the method's own keys, but not adapted to its settings. Trying them
    overwrites the weights of `model`.
    """

    def load(weights: StateDict) -> StateDict:
        converted, _ = model.convert_state_dict(weights)
        load_weights(model.adapt_initial_weights(converted), model, path)
        return converted

    return search_checkpoint(path, load, key, _count_elements(model))


def _count_elements(network: nn.Module) -> int:
    return sum(
        tensor.numel() for tensor in network.parameters() if not nn.parameter.is_lazy(tensor)
    )


def _format_key(prefix: str) -> str:
    return prefix.removesuffix(".") or ROOT_KEY


def _select_prefix(path: Path, fits: Mapping[str, StateDict]) -> str:
    """Return the prefix that mentions EMA most often, unless different weights tie."""
    counts = {prefix: len(_EMA_PATTERN.findall(prefix)) for prefix in fits}
    first, *others = [prefix for prefix in fits if counts[prefix] == max(counts.values())]
    if not all(_have_equal_tensors(fits[first], fits[other]) for other in others):
        keys = format_truncated_list([_format_key(prefix) for prefix in fits], 10)
        raise RelightbenchError(
            f"{path} holds several sets of weights that fit the model: {keys}; choose one with "
            "--weights-key"
        )
    return first


def _have_equal_tensors(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(value, second[key]) for key, value in first.items() if isinstance(value, Tensor)
    )


def _group_names(names: list[str], prefix: str) -> dict[str, list[str]]:
    """Group the names that go on after `prefix` by their next part. Leaves are left out."""
    groups = defaultdict(list)
    for name in names:
        part, separator, _ = name.removeprefix(prefix).partition(".")
        if separator:
            groups[part].append(name)
    return groups


class _FlatCheckpoint:
    """The tensors of a checkpoint by dotted name, without the states of optimisers."""

    def __init__(self, content: Any) -> None:
        self.values: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}  # by the prefix of each module
        self.containers: dict[str, list[str]] = defaultdict(list)  # prefix -> its own names
        self._visited: set[int] = set()
        self._revisit_count = 0
        self._add_container(content, "", ())

    def extract_state_dict(self, prefix: str, names: list[str]) -> StateDict:
        state_dict: Any = OrderedDict(
            (name.removeprefix(prefix), self.values[name]) for name in names
        )
        state_dict._metadata = {
            name.removeprefix(prefix).removesuffix("."): value
            for name, value in self.metadata.items()
            if name.startswith(prefix)
        }
        result: StateDict = state_dict
        return result

    def _add_container(self, container: Any, prefix: str, ancestors: tuple[int, ...]) -> None:
        if id(container) in ancestors or len(ancestors) > _MAX_DEPTH:
            return
        if id(container) in self._visited:
            self._revisit_count += 1
            if self._revisit_count > _MAX_REVISIT_COUNT:
                return
        self._visited.add(id(container))
        metadata = getattr(container, "_metadata", None)
        for module, value in metadata.items() if isinstance(metadata, Mapping) else ():
            self.metadata[f"{prefix}{module}." if module else prefix] = value
        for key, value in _iterate_children(container):
            name = f"{prefix}{key}"
            if isinstance(value, StoredTensor) or name.endswith("_extra_state"):
                self.values[name] = _convert_value(value)
                self.containers[prefix].append(name)
            elif isinstance(value, Mapping | list | tuple | Placeholder) and value:
                self._add_container(value, f"{name}.", (*ancestors, id(container)))


def _iterate_children(container: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(container, list | tuple):
        yield from enumerate(container)
    elif isinstance(container, Mapping) and "param_groups" not in container:
        yield from ((key, value) for key, value in container.items() if isinstance(key, str | int))
    elif isinstance(container, Placeholder):
        state = container.state if isinstance(container.state, Mapping) else {}
        if "_modules" not in state:
            yield from _iterate_children(container.items or state or container.elements)
            return
        # A whole module, from `torch.save(model)`.
        transient = state.get("_non_persistent_buffers_set")
        transient_names = (
            _list_set_elements(transient) if isinstance(transient, Placeholder) else []
        )
        for table in ("_parameters", "_buffers", "_modules"):
            children = _iterate_children(state.get(table))
            yield from ((key, value) for key, value in children if key not in transient_names)


def _list_set_elements(value: Placeholder) -> list[Any]:
    """Pickle protocol 2 passes the elements of a set as an argument."""
    argument = value.arguments[0] if value.arguments else None
    return argument if isinstance(argument, list) else value.elements


def _convert_value(value: Any, depth: int = 3) -> Any:
    """Convert a tensor, or the tensors in the shallow containers of a module's extra state."""
    if isinstance(value, StoredTensor):
        return convert_tensor(value)
    if depth and isinstance(value, dict):
        return {key: _convert_value(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return type(value)(_convert_value(item, depth - 1) for item in value)
    return value


class _Search:
    """Tries prefixes from the root down, and never looks inside a state dict that fits."""

    def __init__(
        self, content: _FlatCheckpoint, load: Callable[[StateDict], object], min_elements: float
    ) -> None:
        self.fits: dict[str, StateDict] = {}
        self.errors: list[WeightsMismatchError] = []
        self._content = content
        self._load = load
        self._min_elements = min_elements

    def visit(self, prefix: str, names: list[str]) -> None:
        if self._try_names(prefix, names):
            return
        own_names = set(self._content.containers.get(prefix, ()))
        nested_names = [name for name in names if name not in own_names]
        # A state dict may hold other containers, such as its averaged copy.
        if own_names and nested_names and self._try_names(prefix, sorted(own_names)):
            names = nested_names
        for part, group in _group_names(names, prefix).items():
            child = f"{prefix}{part}."
            if child.count(".") <= _MAX_DEPTH and self._is_large(group):
                self.visit(child, group)

    def _is_large(self, names: list[str]) -> bool:
        values = (self._content.values[name] for name in names)
        element_count = sum(value.numel() for value in values if isinstance(value, Tensor))
        return element_count >= self._min_elements

    def _try_names(self, prefix: str, names: list[str]) -> bool:
        state_dict = self._content.extract_state_dict(prefix, names)
        try:
            self._load(state_dict)
        except WeightsMismatchError as error:
            self.errors.append(error.with_traceback(None))
            return False
        self.fits[prefix] = state_dict
        return True
