"""Helpers that the benchmark tests share."""

import numpy as np

import relightbench
from relightbench.io import images
from relightbench.runner.training.trainer import Callback
from tests.metrics.support import compute_reference_lpips, compute_reference_ssim
from tests.support import FAST_METRICS, TINY_SETTINGS, add_noise, create_image, run_cli

TRAINING_OPTIONS = [
    "--preset=quick",
    *(f"--set={key}={value}" for key, value in TINY_SETTINGS.items()),
]


def create_png(scene, light=0, side=16):
    """Return a PNG file whose content is seeded by `scene`, and its noise by `light`."""
    return images.encode_png(add_noise(create_image(scene, side, side), light))


class BatchRecorder(Callback):
    def __init__(self):
        self.batches = []

    def on_step_start(self, trainer, batch):
        self.batches.append(batch)


def run_every_command(directory, options, method):
    """Train `method`, and pass its run through each command. Return the leaderboard's table."""
    scoring = [*options, *FAST_METRICS]
    run = directory / "runs" / method
    run_cli("train-baseline", method, *scoring, *TRAINING_OPTIONS, "--out", run)
    trained = relightbench.Result.load(run / "result.json")
    run_cli("run", run, *scoring, "--out", directory / "again")
    assert relightbench.Result.load(directory / "again/result.json").scores == trained.scores
    run_cli("validate", run / "predictions", *options)
    assert trained.signature in run_cli("evaluate", run / "predictions", *scoring).stdout
    assert "PSNR" in run_cli("table", run, *scoring).stdout
    run_cli("figure", run, *scoring, "--items", 1, "--out", directory / "figure.png")
    assert (directory / "figure.png").stat().st_size
    run_cli("report", run, *scoring, "--out", directory / "report.html")
    assert trained.items[0]["name"] in (directory / "report.html").read_text()

    run_cli("data", "export", directory / "export", *options)
    truth = [*options[:2], "--truth", directory / "export/organiser", *FAST_METRICS]
    assert trained.signature in run_cli("evaluate", run / "predictions", *truth).stdout
    run_cli(
        "validate", run / "predictions", *options[:2], "--inputs", directory / "export/entrants"
    )
    (table,) = relightbench.leaderboard([run], benchmark=options[1], data=options[3]).tables
    assert len(table.entries) == 2  # with the reference row
    return table


def compute_expected_scores(weights, prediction, truth, mask=None):
    """Return PSNR, SSIM and LPIPS from NumPy, scikit-image and the `lpips` package."""
    errors = np.square(prediction.astype(float) - truth)
    return {
        "psnr": 10 * np.log10(255**2 / (errors if mask is None else errors[mask]).mean()),
        "ssim": compute_reference_ssim(prediction, truth, mask),
        "lpips": compute_reference_lpips(weights, prediction, truth, mask),
    }
