"""Times the metric functions against scikit-image and lpips, on small and 4K images."""

import sys
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import relightbench
from relightbench.io.text_tables import format_text_table
from speed.lpips_model import load_lpips
from speed.peer import GAUSSIAN_SSIM, compute_lpips


def _measure_milliseconds(call: Callable[[], object]) -> float:
    first_seconds = timeit.timeit(call, number=1)
    return 1000 * min(timeit.repeat(call, number=1, repeat=2 if first_seconds > 0.3 else 30))


def main(weights_path: str) -> None:
    warnings.simplefilter("ignore")
    metrics: dict[str, tuple[Any, Any]] = {
        "psnr": (peak_signal_noise_ratio, relightbench.psnr),
        "ssim": (partial(structural_similarity, **GAUSSIAN_SSIM), relightbench.ssim),
        "lpips": (
            partial(compute_lpips, load_lpips(weights_path)),
            partial(relightbench.lpips, weights=weights_path),
        ),
    }
    rows = []
    for height, width in ((64, 64), (2160, 3840)):
        arrays = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
        tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2).contiguous() / 255
        for name, (peer, function) in metrics.items():
            peer_time = _measure_milliseconds(partial(peer, *arrays))
            calls = (
                partial(function, *arrays),
                partial(function, *tensors, data_range=1),
                partial(function, tensors[0].clone().requires_grad_(), tensors[1], data_range=1),
            )
            times = map(_measure_milliseconds, calls)
            cells = [f"{time:.2f} ms, {peer_time / time:.1f}x" for time in times]
            rows.append([f"{name}, {width} x {height}", f"{peer_time:.2f} ms", *cells])
    headings = ["Function", "Peer", "8-bit arrays", "Float tensors", "With gradients"]
    print(format_text_table(headings, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
