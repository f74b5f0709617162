"""Imports the libraries of the `torchmetrics` extra."""

from importlib import import_module
from typing import Any

from relightbench.errors import RelightbenchError


def import_optional(module_name: str, metric_names: str) -> Any:
    """Import `module_name`, or raise `RelightbenchError` with the command that installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise RelightbenchError(
            f"computing {metric_names} needs the package {error.name}; "
            "run: pip install torchmetrics torch-fidelity"
        ) from error
