"""Finds methods, by entry point or as `module:Class`. Built-in methods are entry points too."""

from relightbench.errors import RelightbenchError
from relightbench.runner.api import Baseline, Estimator, Relighter
from relightbench.utils import plugins

ENTRY_POINT_GROUP = "relightbench.baselines"


def list_baselines() -> list[str]:
    """Return the sorted names of the installed methods."""
    return sorted(plugins.get_entry_points(ENTRY_POINT_GROUP).names)


def is_built_in(name: str) -> bool:
    """Return whether `name` is a method that comes with relightbench."""
    entry_points = plugins.get_entry_points(ENTRY_POINT_GROUP).select(name=name)
    return any(entry.dist and entry.dist.name == "relightbench" for entry in entry_points)


def find_baseline(name: str) -> type[Baseline]:
    """Import and return the class of a method.

    Args:
        name: An installed method's name, or `module:Class`.

    Raises:
        RelightbenchError: `name` cannot be imported, or is not a method.
    """
    model_class = plugins.load_plugin(name, ENTRY_POINT_GROUP)
    if not (
        isinstance(model_class, type)
        and issubclass(model_class, Relighter | Estimator)
        and hasattr(model_class, "tracks")
    ):
        raise RelightbenchError(
            f"{name} is not a subclass of Relighter or Estimator with a set of tracks"
        )
    return model_class
