"""Reads, loads and saves state dicts."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from relightbench.errors import RelightbenchError, ValidationError, format_truncated_list
from relightbench.io import storage
from relightbench.io.checkpoints import StoredTensor, read_checkpoint
from relightbench.utils.resources import is_out_of_memory

StateDict = dict[str, Tensor]

# The attributes under which `DataParallel` and `torch.compile` keep the module that they wrap.
_WRAPPER_ATTRIBUTES = ("module", "_orig_mod")


class WeightsMismatchError(ValidationError):
    """A state dict does not fit a model. `match_count` is the number of keys that they share."""

    match_count = 0


def convert_tensor(tensor: StoredTensor) -> Tensor:
    """Return a CPU tensor with the data of `tensor`."""
    return torch.from_numpy(tensor.to_array()).view(getattr(torch, tensor.dtype))


def read_state_dict(path: Path) -> StateDict:
    """Read a file that holds one flat state dict, as `save_weights` writes.

    Raises:
        RelightbenchError: The file is damaged or holds anything else.
    """
    content = read_checkpoint(path)
    if not isinstance(content, Mapping) or not all(
        isinstance(value, StoredTensor) for value in content.values()
    ):
        raise RelightbenchError(f"{path} is not a flat state dict")
    return {str(key): convert_tensor(tensor) for key, tensor in content.items()}


def save_weights(network: nn.Module, path: Path) -> None:
    """Write the state dict of `network` atomically as a safetensors file."""
    state_dict = network.state_dict()
    tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in state_dict.items()}
    storage.write_file(path, save(tensors))


def get_weights_label(path: Path) -> str:
    """Return a label for run names. It includes the directory, since file names often repeat."""
    return f"{path.parent.name}/{path.stem}".lstrip("/") if path.suffix else path.name


def load_weights(state_dict: StateDict, network: nn.Module, source: object) -> None:
    """Load `state_dict` through the strict `load_state_dict` of `network`.

    The key prefixes of `DataParallel` and `torch.compile` may differ between the two, and a tensor
    that `network` has under several names needs only one of them.

    Args:
        state_dict: The weights.
        network: The module to load them into. After a failure it may hold some of them.
        source: Where the weights come from, for the error message.

    Raises:
        WeightsMismatchError: The weights do not fit.
    """
    expected = network.state_dict(keep_vars=True)
    aligned = _align_keys(state_dict, expected)
    for candidate in [state_dict] if aligned.keys() == state_dict.keys() else [state_dict, aligned]:
        if (reason := _try_load(candidate, network, expected)) is None:
            return
    problems = _list_mismatches(aligned, expected) or [str(reason)]
    error = WeightsMismatchError(f"the weights of {source} do not fit the model", problems)
    error.match_count = len(aligned.keys() & expected.keys())
    raise error


def _try_load(state_dict: StateDict, network: nn.Module, expected: StateDict) -> str | None:
    """Return None if `network` accepts `state_dict`, and otherwise the reason."""
    versions = _list_tensor_versions(network)
    try:
        network.load_state_dict(copy.copy(state_dict))
    except Exception as error:  # A module's load hooks may raise any exception.
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {error}"
    # A module that overrides `load_state_dict` to be lenient also accepts unrelated tensors.
    shares_no_key = expected and not state_dict.keys() & expected.keys()
    if shares_no_key and _list_tensor_versions(network) == versions:
        return "no tensor was loaded"
    return None


def _list_tensor_versions(network: nn.Module) -> list[tuple[int, int]]:
    tensors = list(network.parameters()) or network.buffers()  # Batch norm loads its own counter.
    return [(id(tensor), tensor._version) for tensor in tensors if not tensor.is_inference()]


def _remove_wrappers(key: str) -> str:
    return ".".join(name for name in key.split(".") if name not in _WRAPPER_ATTRIBUTES)


def _align_keys(state_dict: StateDict, expected: StateDict) -> StateDict:
    """Rename keys to those of `expected`, and add the other names of tied tensors."""
    expected_keys = {_remove_wrappers(key): key for key in expected}
    aligned: Any = OrderedDict()
    for key, tensor in state_dict.items():
        plain_key = _remove_wrappers(key)
        aligned[key if key in expected else expected_keys.get(plain_key, plain_key)] = tensor
    if len(aligned) < len(state_dict):  # Two keys differ only by a wrapper.
        return state_dict
    present = {id(expected[key]): aligned[key] for key in expected if key in aligned}
    for key, tensor in expected.items():
        if isinstance(tensor, Tensor) and id(tensor) in present:
            aligned.setdefault(key, present[id(tensor)])
    # Load hooks read the version of each module from the metadata.
    metadata = getattr(state_dict, "_metadata", {})
    plain_metadata = {_remove_wrappers(name): value for name, value in metadata.items()}
    aligned._metadata = {
        name: plain_metadata.get(_remove_wrappers(name), {})
        for name in getattr(expected, "_metadata", ())
    }
    result: StateDict = aligned
    return result


def _list_mismatches(state_dict: StateDict, expected: StateDict) -> list[str]:
    problems = []
    if missing := [key for key in expected if key not in state_dict]:
        problems.append(f"these tensors are missing: {format_truncated_list(missing)}")
    if unexpected := [key for key in state_dict if key not in expected]:
        problems.append(f"the model has no such tensors: {format_truncated_list(unexpected)}")
    if shapes := [
        f"{key} is {tuple(state_dict[key].shape)} and not {tuple(tensor.shape)}"
        for key, tensor in expected.items()
        if isinstance(tensor, Tensor)
        and isinstance(state_dict.get(key), Tensor)
        and not nn.parameter.is_lazy(tensor)
        and state_dict[key].shape != tensor.shape
    ]:
        problems.append(
            "these have another shape, so check the model's size (--arg, or for a baseline "
            f"--preset and --set): {format_truncated_list(shapes, 3)}"
        )
    return problems
