"""FID and KID of two sets of images, computed by torch-fidelity."""

import io
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from relightbench.errors import RelightbenchError
from relightbench.io.images import Pixels
from relightbench.io.storage import PathLike
from relightbench.metrics.external.loading import import_optional
from relightbench.metrics.precision import use_full_precision
from relightbench.metrics.pretrained import (
    download_torch_hub_file,
    read_named_tensors,
    require_weights_file,
)
from relightbench.utils.hashing import hash_file

INCEPTION_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
    "weights-inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256_PREFIX = "6726825d"
FEATURE_LAYER = "2048"
_MAX_KID_SUBSET_SIZE = 1000


def _import_module(name: str) -> Any:
    return import_optional(f"torch_fidelity.{name}", "fid or kid")


class InceptionFeatures:
    """Extracts the pooled features of TensorFlow's Inception-v3 of 2015.

    Args:
        source: A checkpoint. The default is the file in `RELIGHTBENCH_INCEPTION_WEIGHTS`, or else
            a download.
        device: The name of a torch device.
        progress: Whether a download shows a progress bar.

    Attributes:
        label: The value of the signature's `inception` field. It holds the hash of any file but
            the published one.

    Raises:
        RelightbenchError: The file is unavailable, or holds another architecture.
    """

    def __init__(self, source: PathLike | None, device: str, progress: bool = False) -> None:
        module = _import_module("feature_extractor_inceptionv3")
        try:
            if named := source or os.environ.get("RELIGHTBENCH_INCEPTION_WEIGHTS"):
                path = require_weights_file(named)
            else:
                path = download_torch_hub_file(INCEPTION_URL, INCEPTION_SHA256_PREFIX, progress)
            tensors = read_named_tensors(path)
        except (RelightbenchError, OSError) as error:
            raise RelightbenchError(
                f"no Inception weights for fid and kid: {error}\nName a copy of {INCEPTION_URL} "
                "with --inception-weights FILE or RELIGHTBENCH_INCEPTION_WEIGHTS"
            ) from error
        file_hash = hash_file(path)
        is_published = file_hash.startswith(INCEPTION_SHA256_PREFIX)
        self.label = "2015-12-05" if is_published else f"unofficial-{file_hash[:8]}"
        # The constructor unpickles its file, so it receives a copy that holds only tensors.
        state = {name: torch.from_numpy(tensor.to_float32()) for name, tensor in tensors.items()}
        checkpoint = io.BytesIO()
        torch.save(state, checkpoint)
        checkpoint.seek(0)
        try:
            with torch.random.fork_rng(devices=[]):
                network = module.FeatureExtractorInceptionV3(
                    "inception-v3-compat", [FEATURE_LAYER], checkpoint
                )
        except RuntimeError as error:
            raise RelightbenchError(
                f"{path} does not hold the tensors of torch-fidelity's Inception-v3; use a copy of "
                f"{INCEPTION_URL}"
            ) from error
        self._device = torch.device(device)
        self._network = network.to(self._device)

    def __call__(self, image: Pixels) -> NDArray[np.float32]:
        """Return the feature vector of one H x W x 3 uint8 image."""
        pixels = torch.tensor(np.ascontiguousarray(image), device=self._device)
        with torch.no_grad(), use_full_precision(self._device):
            (features,) = self._network(pixels.permute(2, 0, 1)[None])
        vector: NDArray[np.float32] = features[0].cpu().numpy()
        return vector


def _convert_features(name: str, *feature_sets: NDArray[Any]) -> list[torch.Tensor]:
    image_count = min(map(len, feature_sets))
    if image_count < 2:
        raise RelightbenchError(f"{name} needs at least 2 images in each set, got {image_count}")
    return [torch.from_numpy(features) for features in feature_sets]


def compute_fid(prediction_features: NDArray[Any], target_features: NDArray[Any]) -> float:
    """Return the Fréchet distance between Gaussians fitted to two N x D feature arrays."""
    module = _import_module("metric_fid")
    features = _convert_features("fid", prediction_features, target_features)
    statistics = map(module.fid_features_to_statistics, features)
    return float(module.fid_statistics_to_metric(*statistics, verbose=False)[module.KEY_METRIC_FID])


def compute_kid(prediction_features: NDArray[Any], target_features: NDArray[Any]) -> float:
    """Return the mean squared MMD of 100 seeded subsets of up to 1,000 rows of two N x D arrays."""
    module = _import_module("metric_kid")
    features = _convert_features("kid", prediction_features, target_features)
    subset_size = min(_MAX_KID_SUBSET_SIZE, *map(len, features))
    values = module.kid_features_to_metric(*features, kid_subset_size=subset_size, verbose=False)
    return float(values[module.KEY_METRIC_KID_MEAN])
