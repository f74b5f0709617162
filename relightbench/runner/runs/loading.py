"""Builds the trained model of a run."""

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.runner.api import Baseline
from relightbench.runner.registry import find_baseline, list_baselines
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.runs.provenance import hash_model_code, require_recorded_code
from relightbench.runner.runs.weights import load_weights, read_state_dict
from relightbench.runner.settings import apply_overrides


def load_run(folder: storage.PathLike, method: str | None = None) -> Baseline:
    """Return the trained model of a finished run, in eval mode on the CPU.

    Args:
        folder: The run's directory, or the name of a method with shipped weights.
        method: `module:Class`, for a run of a method that is not installed.

    Raises:
        RelightbenchError: `folder` is not a finished training run, `method` is needed, or the
            method's source files are not those that the run recorded.
    """
    directory = RunDirectory.locate(folder)
    config = directory.read_config()
    directory.require_final_weights()
    if not method and config.method not in list_baselines():
        # A directory from someone else must not choose what code is imported.
        raise RelightbenchError(
            f"{directory} needs the code of {config.method}; if you trust it, give "
            f"method={config.method!r}"
        )
    model_class = find_baseline(method or config.method)
    model = model_class(apply_overrides(model_class.defaults, config.settings), config.track)
    remedy = f"Undo that, or load {directory.weights_path} into the new code yourself."
    require_recorded_code(
        f"the run {directory}", config.code, hash_model_code(model_class, model), remedy
    )
    load_weights(read_state_dict(directory.weights_path), model, directory)
    return model.eval()
