"""The script that researchers write for a CPU: Pillow, scikit-image and lpips in a loop.

Usage: python -m speed.peer PROTOCOL WEIGHTS PAIRS_JSON
PAIRS_JSON lists [name, prediction path, truth path]. Prints the scores, and the time for a pair.
"""

import json
import math
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import lpips
import numpy as np
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from speed.lpips_model import load_lpips

GAUSSIAN_SSIM = {"channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}


def compute_lpips(model: Any, prediction: Any, truth: Any) -> float:
    return float(model(lpips.im2tensor(prediction), lpips.im2tensor(truth)))


def _compute_scores(model: Any, prediction: Any, truth: Any) -> dict[str, float]:
    return {
        "psnr": peak_signal_noise_ratio(truth, prediction, data_range=255),
        "ssim": structural_similarity(truth, prediction, data_range=255, **GAUSSIAN_SSIM),
        "lpips": compute_lpips(model, prediction, truth),
    }


def _compute_signed_scores(prediction: Any, truth: Any) -> dict[str, float]:
    signed = prediction / 127.5 - 1
    target = truth / 127.5 - 1
    corrected = signed - (signed - target).mean(axis=(0, 1))
    scores = {}
    for name, image in (("signed", signed), ("corrected", corrected)):
        scores[f"{name}_rmse"] = float(np.sqrt(np.square(image - target).mean()))
        scores[f"{name}_ssim"] = structural_similarity(target, image, channel_axis=2, data_range=2)
    return scores


def _read_probe_mask(meta_path: Path) -> Any:
    mask = np.ones((486, 864), bool)
    probes = json.loads(meta_path.read_text())
    for box in (probes[name]["bounding_box"] for name in ("chrome", "gray")):
        rows = slice(int(box["y"] * 486 / 4000), math.ceil((box["y"] + box["h"]) * 486 / 4000))
        columns = slice(int(box["x"] * 864 / 6000), math.ceil((box["x"] + box["w"]) * 864 / 6000))
        mask[rows, columns] = False
    return mask[19:-19, 16:-16]


def _compute_masked_scores(model: Any, prediction: Any, truth: Any, mask: Any) -> dict[str, float]:
    masked = (image * mask[..., None] for image in (truth, prediction))
    _, ssim_map = structural_similarity(*masked, data_range=255, full=True, **GAUSSIAN_SSIM)
    tensors = (lpips.im2tensor(image) * torch.from_numpy(mask) for image in (prediction, truth))
    return {
        "psnr": peak_signal_noise_ratio(truth[mask], prediction[mask], data_range=255),
        "ssim": ssim_map[mask].mean(),
        "lpips": float(model(*tensors)[0, 0].numpy()[mask].mean()),
    }


def _score_pair(
    protocol: str, model: Any, prediction_path: str, truth_path: str
) -> dict[str, float]:
    prediction = np.array(Image.open(prediction_path).convert("RGB"))
    image = Image.open(truth_path).convert("RGB")
    if protocol == "multi-illumination-in-scene":
        truth = np.array(image.resize((864, 486), Image.Resampling.BILINEAR))[19:-19, 16:-16]
        mask = _read_probe_mask(Path(truth_path).with_name("meta.json"))
        return _compute_masked_scores(model, prediction, truth, mask)
    truth = np.array(image)
    if protocol == "cl3an":
        import cv2

        truth = cv2.resize(truth, (1440, 1080), interpolation=cv2.INTER_LANCZOS4)
    scores = _compute_scores(model, prediction, truth)
    if protocol == "multi-illumination":
        scores |= _compute_signed_scores(prediction, truth)
    return scores


def main(protocol: str, weights_path: str, pairs_path: str) -> None:
    warnings.simplefilter("ignore")
    model = load_lpips(weights_path, spatial=protocol == "multi-illumination-in-scene")
    pairs = json.loads(Path(pairs_path).read_text())
    items = {}
    durations = []
    for name, *paths in pairs:
        start_time = time.perf_counter()
        items[name] = _score_pair(protocol, model, *paths)
        durations.append(time.perf_counter() - start_time)
    # The first pair also pays for lazy imports and oneDNN's initialisation.
    print(json.dumps({"items": items, "seconds_per_pair": np.mean(durations[1:] or durations)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
