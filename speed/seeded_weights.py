"""Seeded AlexNet weights, which take as long as the published ones where those are unavailable.

Usage: python -m speed.seeded_weights ARGUMENTS...
Runs the command line, and accepts these weights under a label that shows in every signature.
"""

from pathlib import Path
from unittest.mock import patch

import numpy as np

from relightbench.metrics.lpips.network import LPIPS_NETWORKS, LpipsWeights
from relightbench.metrics.lpips.weights import load_lpips_weights, read_lpips_arrays

SEEDED_WEIGHTS_NAME = "seeded-alexnet.pth"


def write_seeded_weights(directory: Path) -> Path:
    """Write a checkpoint in torchvision's layout into `directory`, and return its path."""
    import torch

    random = np.random.default_rng(0)
    state = {}
    for layer in LPIPS_NETWORKS["alex"].layers:
        shape = (layer.out_channels, layer.in_channels, layer.kernel_size, layer.kernel_size)
        weight = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        bias = random.normal(0, 0.1, layer.out_channels)
        state[f"features.{layer.index}.weight"] = torch.from_numpy(weight).float()
        state[f"features.{layer.index}.bias"] = torch.from_numpy(bias).float()
    torch.save(state, directory / SEEDED_WEIGHTS_NAME)
    return directory / SEEDED_WEIGHTS_NAME


def load_speed_weights(path: Path) -> LpipsWeights:
    """Load the published weights with verification, or the seeded ones without."""
    if path.name != SEEDED_WEIGHTS_NAME:
        return load_lpips_weights("alex", path)
    return LpipsWeights("alex", read_lpips_arrays("alex", path), unofficial_tag="seed0")


if __name__ == "__main__":
    from relightbench.cli import main

    with patch(
        "relightbench.scoring.metric_collection.load_lpips_weights",
        lambda network, path, progress: load_speed_weights(Path(path)),
    ):
        main()
