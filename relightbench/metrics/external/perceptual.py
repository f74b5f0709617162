"""MS-SSIM and DISTS, computed by torchmetrics on N x 3 x H x W tensors from 0 to 255."""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor

from relightbench.errors import RelightbenchError
from relightbench.io.storage import PathLike
from relightbench.metrics.external.loading import import_optional
from relightbench.metrics.lpips.network import LpipsWeights
from relightbench.metrics.lpips.weights import download_backbone, load_verified_weights
from relightbench.metrics.precision import use_full_precision
from relightbench.metrics.pretrained import read_named_tensors, require_weights_file

MS_SSIM_MIN_SIDE = 176  # The 11 x 11 window must fit after four halvings.
DISTS_MAX_PIXELS = 3840 * 2160  # Its features take about 1.8 GB for each megapixel.


def compare_each_pair(
    metric: Callable[[Tensor, Tensor], Tensor],
    predictions: Tensor,
    targets: Tensor,
    masks: Tensor | None,
) -> Tensor:
    """Apply `metric` in float32 to one pair at a time, so that no value depends on its batch.

    Both images are black outside the N x 1 x H x W `masks`: these metrics have no spatial map.
    """
    predictions, targets = (
        (images if masks is None else images * masks).float().contiguous()
        for images in (predictions, targets)
    )
    with use_full_precision(targets.device):
        return torch.cat(list(map(metric, predictions.split(1), targets.split(1))))


class MsSsim:
    """MS-SSIM (Wang et al., 2003) on RGB, with the five published scale weights."""

    def __init__(self) -> None:
        module = import_optional("torchmetrics.functional.image", "ms_ssim")
        self._function = module.multiscale_structural_similarity_index_measure

    def __call__(self, predictions: Tensor, targets: Tensor) -> Tensor:
        values: Tensor = self._function(predictions, targets, data_range=255.0, reduction="none")
        return values.reshape(-1)


def load_dists_backbone(source: PathLike | LpipsWeights | None = None) -> LpipsWeights:
    """Return verified VGG-16 weights from `source`, `RELIGHTBENCH_DISTS_WEIGHTS` or a download."""
    if isinstance(source, LpipsWeights):
        return source
    try:
        named = source or os.environ.get("RELIGHTBENCH_DISTS_WEIGHTS")
        path = require_weights_file(named) if named else download_backbone("vgg")
        return load_verified_weights("vgg", path)
    except (RelightbenchError, OSError) as error:
        raise RelightbenchError(
            f"no VGG-16 weights for dists: {error}\nName a copy of torchvision's weights with "
            "--dists-weights FILE or RELIGHTBENCH_DISTS_WEIGHTS"
        ) from error


class Dists:
    """DISTS (Ding et al., 2020), with the learned weights that torchmetrics ships."""

    def __init__(self, backbone: LpipsWeights, device: torch.device) -> None:
        from torchvision.models import vgg

        module = import_optional("torchmetrics.functional.image.dists", "dists")
        state = {
            name.removeprefix("features."): torch.tensor(array)
            for name, array in backbone.arrays.items()
            if name.startswith("features.")
        }
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            features = vgg.make_layers(vgg.cfgs["D"])
            features.load_state_dict(state)
            # The constructor takes no backbone, and would download one.
            with patch.object(module, "vgg16", return_value=SimpleNamespace(features=features)):
                network = module.DISTSNetwork(load_weights=False)
            # torch 2.16 refuses the format of this file.
            path = Path(module.__file__).parent / "dists_models" / "weights.pt"
            for name, tensor in read_named_tensors(path).items():
                getattr(network, name).data = torch.from_numpy(tensor.to_float32())
            self._network = network.requires_grad_(False).to(device)

    def __call__(self, predictions: Tensor, targets: Tensor) -> Tensor:
        height, width = targets.shape[2:]
        if height * width > DISTS_MAX_PIXELS:
            raise RelightbenchError(
                f"dists takes at most {DISTS_MAX_PIXELS} pixels (3840 x 2160), got "
                f"{width} x {height}; score smaller copies"
            )
        values: Tensor = self._network(predictions / 255, targets / 255, require_grad=True)
        return values.reshape(-1)
