"""The script that researchers write for a GPU: a `DataLoader`, then torchmetrics and lpips.

Usage: python -m speed.batched_peer PROTOCOL WEIGHTS PAIRS_JSON DEVICE
PAIRS_JSON lists [name, prediction path, truth path]. Prints the scores, and the loop's seconds.
It has a worker for each core, uploads pinned uint8 batches, keeps torch's default TF32, and reads
the results once at the end.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchmetrics.functional.image import (
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)

from speed.lpips_model import load_lpips

_BATCH_PIXELS = 2**22


class _PairDataset(Dataset[list[Tensor]]):
    def __init__(self, pairs: list[list[str]]) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> list[Tensor]:
        _, *paths = self.pairs[index]
        return [torch.from_numpy(np.array(Image.open(path).convert("RGB"))) for path in paths]


def _compute_signed_scores(predictions: Tensor, truths: Tensor) -> dict[str, Tensor]:
    corrected = predictions - (predictions - truths).mean((2, 3), keepdim=True)
    scores = {}
    for name, images in (("signed", predictions), ("corrected", corrected)):
        scores[f"{name}_rmse"] = (images - truths).square().mean((1, 2, 3)).sqrt()
        scores[f"{name}_ssim"] = torch.as_tensor(
            structural_similarity_index_measure(
                images, truths, False, kernel_size=7, reduction="none", data_range=2.0
            )
        )
    return scores


def main(protocol: str, weights_path: str, pairs_path: str, device: str) -> None:
    warnings.simplefilter("ignore")
    pairs = json.loads(Path(pairs_path).read_text())
    width, height = Image.open(pairs[0][2]).size
    model = load_lpips(weights_path).to(device)
    loader = DataLoader(
        _PairDataset(pairs),
        batch_size=max(1, _BATCH_PIXELS // (width * height)),
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=device == "cuda",
        multiprocessing_context="fork",
    )
    start_time = time.perf_counter()
    batches = []
    for batch in loader:
        predictions, truths = (
            images.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous() / 255
            for images in batch
        )
        scores = {
            "psnr": peak_signal_noise_ratio(
                predictions, truths, data_range=1.0, reduction="none", dim=(1, 2, 3)
            ),
            "ssim": structural_similarity_index_measure(
                predictions, truths, reduction="none", data_range=1.0
            ),
            "lpips": model(predictions, truths, normalize=True),
        }
        if protocol == "multi-illumination":
            scores |= _compute_signed_scores(2 * predictions - 1, 2 * truths - 1)
        batches.append(scores)
    columns = {
        key: torch.cat([scores[key].reshape(-1) for scores in batches]).tolist()
        for key in batches[0]
    }
    items = {
        name: {key: values[index] for key, values in columns.items()}
        for index, (name, *_) in enumerate(pairs)
    }
    print(json.dumps({"items": items, "seconds": time.perf_counter() - start_time}))


if __name__ == "__main__":
    main(*sys.argv[1:])
