"""Hashes what a run was made from, beyond its settings: the user's code and weights."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata

import torch
from torch import Tensor, nn

from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.runner.api import Baseline
from relightbench.utils.hashing import hash_bytes
from relightbench.utils.plugins import hash_source_files, is_library_module

_HASH_LENGTH = 16
# A constant initialisation has few distinct values, and trained weights have many.
_INSPECTED_VALUE_COUNT = 256
_MAX_CONSTANT_VALUE_COUNT = 8
_CHANGED_CODE_REMEDY = (
    "Undo that, or give --trust-code to import the run's own copy. To score the new code, name it "
    "as the model and give --weights."
)


def hash_tensors(tensors: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Return a hash of the bytes of each named tensor. Values without data are left out."""
    hashes = {}
    for name, tensor in tensors:
        if isinstance(tensor, Tensor) and not (nn.parameter.is_lazy(tensor) or tensor.is_meta):
            dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            data = dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            hashes[name] = hash_bytes(data)[:_HASH_LENGTH]
    return hashes


def hash_state_dict(state_dict: Mapping[str, Tensor]) -> str:
    """Return one hash of the names and bytes of all tensors in `state_dict`."""
    hashes = sorted(hash_tensors(state_dict.items()).items())
    return hash_bytes(repr(hashes).encode())[:_HASH_LENGTH]


def list_class_modules(network: nn.Module) -> set[str]:
    """Return the names of the Python modules that define the classes of `network`."""
    return {base.__module__ for module in network.modules() for base in type(module).__mro__}


def get_module_name(origin: object) -> str:
    """Return the name of the Python module that defines a function, a class or its instance."""
    while isinstance(origin, functools.partial):
        origin = origin.func
    return getattr(origin, "__module__", None) or type(origin).__module__


def is_method_class(origin: object) -> bool:
    """Return whether `origin` is a subclass of `Baseline`."""
    return isinstance(origin, type) and issubclass(origin, Baseline)


def get_library_versions(module_names: Iterable[str]) -> dict[str, str]:
    """Return the version of each top-level package among `module_names` that is installed."""
    versions = {}
    for package in sorted({name.partition(".")[0] for name in module_names}):
        if package in sys.stdlib_module_names or package.startswith("relightbench"):
            continue
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # Its distribution has another name.
            versions[package] = str(getattr(sys.modules.get(package), "__version__", "unknown"))
    return versions


def hash_model_code(
    origin: object, network: nn.Module, import_name: str | None = None
) -> dict[str, str]:
    """Identify the code of a model.

    Args:
        origin: The class or function that the model comes from.
        network: The model. The files that define its classes count too.
        import_name: The `module:name` that `origin` was imported by, if its file may be another.

    Returns:
        A hash for each of the user's source files. If `origin` is not a method and belongs to an
        installed library, that library's name and version stand for its files.
    """
    modules = list_class_modules(network)
    if is_method_class(origin):
        return hash_source_files(origin, *modules)
    entry_modules = {
        get_module_name(origin),
        *([import_name.partition(":")[0]] if import_name else []),
    }
    versions = get_library_versions(filter(is_library_module, entry_modules))
    return versions | hash_source_files(None, *entry_modules, *modules)


def require_recorded_code(
    subject: str,
    recorded: Mapping[str, str] | None,
    current: Mapping[str, str],
    remedy: str = _CHANGED_CODE_REMEDY,
) -> None:
    """Raise `RelightbenchError` if a source file in `current` is not the one that a run recorded.

    Files that only training used, and the versions of libraries, are not compared.
    """
    if not recorded:
        return
    names = [
        name for name in current if name.endswith(".py") and current[name] != recorded.get(name)
    ]
    if names:
        raise RelightbenchError(
            f"the code changed in {format_truncated_list(names)} since {subject} was made. {remedy}"
        )


def hash_initial_model(
    model_class: type, build: Callable[[], nn.Module]
) -> tuple[dict[str, str], dict[str, str], bool]:
    """Hash a method's code and the weights that this code sets.

    Tensors that differ between two seeds are left out, because another release of torch may draw
    them differently.

    Args:
        model_class: The method.
        build: Creates all modules of the method, including those that only training uses.

    Returns:
        The hashes of the source files, the hashes of the tensors that do not depend on the seed,
        and whether any of those tensors looks trained.
    """
    hashes = []
    for seed in (0, 1):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = build()
        # Unlike `state_dict`, these list a tensor that several stages share only once.
        hashes.append(hash_tensors((*network.named_parameters(), *network.named_buffers())))
    fixed = {name: digest for name, digest in hashes[0].items() if hashes[1].get(name) == digest}
    is_pretrained = any(
        len(tensor.detach().flatten()[:_INSPECTED_VALUE_COUNT].unique()) > _MAX_CONSTANT_VALUE_COUNT
        for name, tensor in network.named_parameters()
        if name in fixed
    )
    return hash_model_code(model_class, network), fixed, is_pretrained
