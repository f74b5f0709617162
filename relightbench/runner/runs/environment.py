"""Records how a run was made: its command, the versions, and a copy of the user's source files."""

import importlib
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.runs.provenance import (
    get_library_versions,
    get_module_name,
    is_method_class,
    list_class_modules,
)
from relightbench.utils.plugins import find_source_files, is_library_module
from relightbench.version import __version__

FORMAT_VERSION = 1


def record_environment(
    directory: RunDirectory, network: nn.Module, origin: object, import_name: str | None
) -> None:
    """Write `environment.json`, and copy the user's source files to `source-code/`.

    The record of an earlier, different invocation of the same run moves to the list `earlier`.

    Args:
        directory: The run.
        network: The model. The files and libraries of its classes are recorded.
        origin: The class or function that the model comes from.
        import_name: The name that `origin` was imported by, such as `my_model:build`, if any.
    """
    modules = {get_module_name(origin), *list_class_modules(network)}
    if import_name and ":" in import_name:  # Importing it also runs every parent package.
        parts = import_name.partition(":")[0].split(".")
        modules.update(".".join(parts[:length]) for length in range(1, len(parts) + 1))
    # A method's own package is copied even if it is installed, because its hashes are checked.
    method = origin if is_method_class(origin) else None
    with storage.reserve_temporary_path(directory.path) as temporary_path:
        for name, path in find_source_files(method, *modules).items():
            storage.write_file(temporary_path / name, path.read_bytes())
        storage.remove_path(directory.source_path)
        if temporary_path.exists():
            temporary_path.replace(directory.source_path)
    invocation = {
        "command": shlex.join(sys.orig_argv),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "relightbench": __version__,
        "platform": platform.platform(),
        "libraries": get_library_versions(filter(is_library_module, modules)),
    }
    earlier = [entry for entry in _read_invocations(directory) if entry != invocation]
    header = {"format": "relightbench-environment", "format_version": FORMAT_VERSION}
    storage.write_json(directory.environment_path, header | invocation | {"earlier": earlier})


def _read_invocations(directory: RunDirectory) -> list[dict[str, Any]]:
    with suppress(RelightbenchError, OSError, KeyError, TypeError):
        record = storage.read_record(directory.environment_path, "environment", FORMAT_VERSION)
        del record["format"], record["format_version"]
        return [*record.pop("earlier"), record]
    return []


@contextmanager
def use_stored_source(directory: RunDirectory) -> Iterator[None]:
    """Import from the run's `source-code/` first, and restore the importer's state on exit.

    Modules of the same names that are already imported are hidden meanwhile.

    Raises:
        RelightbenchError: The run has no copy of any source file.
    """
    source = directory.source_path
    if not source.is_dir():
        raise RelightbenchError(f"{directory} holds no copy of its code; give --method instead")
    packages = {path.name.removesuffix(".py") for path in source.iterdir()}

    def remove_modules() -> dict[str, Any]:
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    entry = str(source.resolve())
    hidden_modules = remove_modules()
    wrote_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # The run is only read.
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(entry)
        sys.dont_write_bytecode = wrote_no_bytecode
        remove_modules()
        sys.modules.update(hidden_modules)
