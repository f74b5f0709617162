"""Finds LPIPS weights, verifies that they are the published ones, and caches the tensors in use."""

import os
from functools import lru_cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.io.downloads import download_hub_weights
from relightbench.io.images import Pixels
from relightbench.metrics.lpips.network import LPIPS_NETWORKS, LpipsWeights
from relightbench.metrics.pretrained import (
    download_torch_hub_file,
    read_named_tensors,
    require_weights_file,
)
from relightbench.utils.hashing import hash_bytes

Arrays = dict[str, NDArray[np.float32]]

ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
ALEXNET_SHA256_PREFIX = "7be5be79"
VGG_REPOSITORY = "timm/vgg16.tv_in1k"

# What lpips 0.1.4 returns for `create_calibration_pair()` with the ImageNet backbones.
CALIBRATION_DISTANCES = {"alex": 0.4014788, "vgg": 0.6056564}

_ALTERNATIVES = (
    "Alternatives:\n"
    "  --lpips-weights FILE, or RELIGHTBENCH_LPIPS_WEIGHTS: a copy of torchvision's weights\n"
    f"      (AlexNet: {ALEXNET_URL})\n"
    "  --lpips-net vgg: weights from huggingface.co; not comparable with alex scores\n"
    "  --metrics psnr,ssim: score without LPIPS and MPS"
)


class WeightsError(RelightbenchError):
    """The published LPIPS weights are unavailable."""


def load_lpips_weights(
    network: str, source: storage.PathLike | LpipsWeights | None = None, progress: bool = False
) -> LpipsWeights:
    """Load and verify a backbone's weights, with the LPIPS heads.

    Args:
        network: `alex` or `vgg`.
        source: A checkpoint, or weights to return unchanged. The default is the file in
            `RELIGHTBENCH_LPIPS_WEIGHTS`, or else a download.
        progress: Whether a download shows a progress bar.

    Raises:
        WeightsError: The file is unavailable, or does not hold the ImageNet weights.
    """
    if isinstance(source, LpipsWeights):
        return source
    try:
        return load_verified_weights(network, find_weights_file(network, source, progress))
    except (RelightbenchError, OSError) as error:
        raise WeightsError(f"no LPIPS weights for {network}: {error}\n{_ALTERNATIVES}") from error


def find_weights_file(
    network: str, source: storage.PathLike | None = None, progress: bool = False
) -> Path:
    """Return `source`, the file in `RELIGHTBENCH_LPIPS_WEIGHTS`, or the downloaded default."""
    if named := source or os.environ.get("RELIGHTBENCH_LPIPS_WEIGHTS"):
        return require_weights_file(named)
    return download_backbone(network, progress)


def download_backbone(network: str, progress: bool = False) -> Path:
    """Return the path of torchvision's ImageNet weights, downloading them if necessary."""
    if network == "vgg":
        return download_hub_weights(VGG_REPOSITORY)
    return download_torch_hub_file(ALEXNET_URL, ALEXNET_SHA256_PREFIX, progress)


def load_verified_weights(network: str, path: Path) -> LpipsWeights:
    """Read `path`, and raise `RelightbenchError` unless it gives the calibration distance."""
    return _load_verified_weights(network, path, storage.get_file_stamp(path))


@lru_cache(maxsize=2)
def _load_verified_weights(network: str, path: Path, file_stamp: str) -> LpipsWeights:
    key = hash_bytes(file_stamp.encode())[:16]
    cache_path = storage.get_cache_directory() / "lpips" / f"{network}-{key}.cached"
    if content := storage.read_cache_file(cache_path):
        return LpipsWeights(network, load(content))
    from relightbench.metrics.lpips.cpu import CpuLpips  # imports Numba

    weights = LpipsWeights(network, read_lpips_arrays(network, path))
    first, second = create_calibration_pair()
    (distance,) = CpuLpips(weights).compare_images(first[None], second[None])
    expected = CALIBRATION_DISTANCES[network]
    if not abs(distance - expected) < 1e-5:
        raise RelightbenchError(
            f"{path} does not hold torchvision's ImageNet weights: the calibration pair scores "
            f"{distance:.6f}, expected {expected:.6f}"
        )
    storage.write_cache_file(cache_path, save(weights.arrays))
    return weights


def create_calibration_pair() -> tuple[Pixels, Pixels]:
    """Return two small patterns. Integer arithmetic makes them equal on every platform."""
    y, x, channel = np.indices((48, 48, 3))
    first = (x * x + 3 * x * y + 70 * channel) // 7 % 256
    second = ((x // 6 + y // 4) % 2 * 90 + y * (channel + 1) + first // 3) % 256
    return first.astype(np.uint8), second.astype(np.uint8)


def read_lpips_arrays(network: str, path: Path) -> Arrays:
    """Return the backbone in `path`, checked for shapes only, with the published heads."""
    tensors = read_named_tensors(path)
    arrays = {}
    for layer in LPIPS_NETWORKS[network].layers:
        weight_shape = (layer.out_channels, layer.in_channels, layer.kernel_size, layer.kernel_size)
        for parameter, shape in (("weight", weight_shape), ("bias", (layer.out_channels,))):
            name = f"features.{layer.index}.{parameter}"
            if name not in tensors or tensors[name].shape != shape:
                raise RelightbenchError(f"{path} has no tensor {name} of shape {shape}")
            arrays[name] = tensors[name].to_float32()
    return arrays | read_published_heads(network)


def read_published_heads(network: str) -> Arrays:
    """Return the learned channel weights that ship inside the lpips package."""
    path = distribution("lpips").locate_file(f"lpips/weights/v0.1/{network}.pth")
    heads = read_named_tensors(Path(str(path)))
    compared_layers = [layer for layer in LPIPS_NETWORKS[network].layers if layer.is_compared]
    return {
        f"head.{layer.index}": heads[f"lin{position}.model.1.weight"].to_float32().ravel()
        for position, layer in enumerate(compared_layers)
    }
