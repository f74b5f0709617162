"""Test images, and the metrics computed independently with scikit-image and lpips."""

import functools
import warnings
from pathlib import Path

import lpips
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from skimage.color import deltaE_ciede2000, rgb2lab
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from tests.support import add_noise, create_image

PAIR_KINDS = ("textured", "noise", "flat", "black", "near-white", "half-black")
SSIM_OPTIONS = {
    "gaussian": {"gaussian_weights": True, "use_sample_covariance": False},
    "uniform": {},
}
ACCELERATORS = [
    pytest.param(name, marks=pytest.mark.skipif(not is_available, reason=f"needs a {name} device"))
    for name, is_available in [
        ("cuda", torch.cuda.is_available()),
        ("mps", torch.mps.is_available()),
    ]
]


def create_pair(kind, seed, height, width):
    random = np.random.default_rng(seed)
    shape = (height, width, 3)
    truth = create_image(seed, height, width)
    prediction = add_noise(truth, seed)
    if kind == "noise":
        prediction, truth = random.integers(0, 256, (2, *shape), np.uint8)
    elif kind == "flat":
        prediction, truth = (np.full(shape, random.integers(0, 256, 3), np.uint8) for _ in range(2))
    elif kind == "black":
        prediction = random.integers(0, 3, shape, np.uint8)
        truth = np.zeros(shape, np.uint8)
    elif kind == "near-white":
        prediction = np.full(shape, 253, np.uint8)
        truth = np.full(shape, 252, np.uint8)
    elif kind == "half-black":
        prediction[: height // 2] = truth[: height // 2 + 3] = 0
    elif kind == "tinted":
        prediction = np.clip(prediction * [1.3, 0.8, 0.5] + 9, 0, 255).astype(np.uint8)
    return prediction, truth


def build_pair_strategy(kind, min_side, max_side):
    sides = st.integers(min_side, max_side)
    return st.builds(create_pair, st.just(kind), st.integers(0, 999), sides, sides)


def create_mask(seed, height, width):
    """Return blobs that cover about half of the image, and touch its edges."""
    return create_image(seed + 1000, height, width)[..., 0] > 128


def convert_to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None]


def convert_to_differentiable(*images):
    """Return tensors that need gradients, and so take a metric's torch form on a CPU too."""
    return [convert_to_tensor(image).float().requires_grad_() for image in images]


@functools.cache
def load_reference_lpips(weights):
    with warnings.catch_warnings(action="ignore"):
        model = lpips.LPIPS(net=weights.network, pnet_rand=True, pretrained=False, verbose=False)
        # The package's own heads predate torch 1.6, and current torch reads those only as pickles.
        path = Path(lpips.__file__).parent / "weights" / "v0.1" / f"{weights.network}.pth"
        heads = torch.load(path, map_location="cpu", weights_only=False)
    assert not model.load_state_dict(heads, strict=False).unexpected_keys
    names = {key: "features." + key.partition(".")[2] for key in model.net.state_dict()}
    model.net.load_state_dict({key: torch.tensor(weights.arrays[names[key]]) for key in names})
    return model.eval().requires_grad_(False)


def compute_reference_lpips(weights, prediction, truth, mask=None):
    model = load_reference_lpips(weights)
    model.spatial = mask is not None
    tensors = [lpips.im2tensor(image) for image in (prediction, truth)]
    if mask is None:
        return model(*tensors).item()
    mask = torch.from_numpy(mask)
    return model(*(tensor * mask for tensor in tensors))[0, 0][mask].mean().item()


def compute_reference_ssim(prediction, truth, mask=None, data_range=255, variant="gaussian"):
    options = {"channel_axis": 2, "data_range": data_range, **SSIM_OPTIONS[variant]}
    if mask is None:
        return structural_similarity(truth, prediction, **options)
    masked = (image * mask[..., None] for image in (truth, prediction))
    return structural_similarity(*masked, full=True, **options)[1][mask].mean()


def compute_reference_scores(weights, prediction, truth, mask=None):
    """Return every built-in per-image metric but MS-SSIM and DISTS."""
    inside = np.ones(truth.shape[:2], bool) if mask is None else mask
    predicted = prediction[inside].astype(float)
    expected = truth[inside].astype(float)
    gains = (predicted * expected).sum(0) / (predicted**2).sum(0)
    aligned = np.clip(predicted * gains, 0, 255)
    scores = {
        "psnr": peak_signal_noise_ratio(expected, predicted, data_range=255),
        "ssim": compute_reference_ssim(prediction, truth, mask),
        "lpips": compute_reference_lpips(weights, prediction, truth, mask),
        "rmse": np.sqrt(np.square(predicted - expected).mean()) / 255,
        "delta_e": deltaE_ciede2000(rgb2lab(prediction), rgb2lab(truth))[inside].mean(),
        "gain_psnr": peak_signal_noise_ratio(expected, aligned, data_range=255),
    }
    scores["mps"] = (scores["ssim"] + 1 - scores["lpips"]) / 2
    signed = prediction / 127.5 - 1
    signed_truth = truth / 127.5 - 1
    corrected = signed - (signed - signed_truth)[inside].mean(0)
    for prefix, image in (("signed", signed), ("corrected", corrected)):
        scores[f"{prefix}_rmse"] = np.sqrt(np.square(image - signed_truth)[inside].mean())
        scores[f"{prefix}_ssim"] = compute_reference_ssim(image, signed_truth, mask, 2, "uniform")
    return scores
