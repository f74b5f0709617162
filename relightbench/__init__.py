"""Scoring, splits, baselines and leaderboards for scene relighting benchmarks."""

from importlib import import_module
from typing import TYPE_CHECKING

from relightbench.errors import RelightbenchError
from relightbench.version import __version__

if TYPE_CHECKING:
    from relightbench.benchmarks.registry import DataRoot
    from relightbench.benchmarks.vidit.lights import Light
    from relightbench.metrics.functional import (
        corrected_rmse,
        corrected_ssim,
        delta_e,
        dists,
        fid,
        gain_psnr,
        kid,
        lpips,
        mps,
        ms_ssim,
        psnr,
        rmse,
        signed_rmse,
        signed_ssim,
        ssim,
    )
    from relightbench.ranking.comparison import compare
    from relightbench.report.leaderboard import leaderboard
    from relightbench.report.paper_table import table
    from relightbench.report.plotting.paper_figure import figure
    from relightbench.runner.datasets import CaseDataset, RelightingDataset, SceneDataset
    from relightbench.runner.inference.evaluate_model import run
    from relightbench.runner.inference.predict_files import predict
    from relightbench.runner.runs.loading import load_run
    from relightbench.runner.training.train import train_baseline
    from relightbench.runner.training.trainer import Callback
    from relightbench.scoring.evaluation import evaluate, validate
    from relightbench.scoring.explain.search import explain
    from relightbench.scoring.results import Result
    from relightbench.synthetic.dataset import render

__all__ = [
    "Callback",
    "CaseDataset",
    "DataRoot",
    "Light",
    "RelightbenchError",
    "RelightingDataset",
    "Result",
    "SceneDataset",
    "__version__",
    "compare",
    "corrected_rmse",
    "corrected_ssim",
    "delta_e",
    "dists",
    "evaluate",
    "explain",
    "fid",
    "figure",
    "gain_psnr",
    "kid",
    "leaderboard",
    "load_run",
    "lpips",
    "mps",
    "ms_ssim",
    "predict",
    "psnr",
    "render",
    "rmse",
    "run",
    "signed_rmse",
    "signed_ssim",
    "ssim",
    "table",
    "train_baseline",
    "validate",
]

# Imported on first use, so that `--help` and track 2 import neither Numba nor torch.
_EXPORTS_BY_MODULE = {
    "relightbench.benchmarks.registry": "DataRoot",
    "relightbench.benchmarks.vidit.lights": "Light",
    "relightbench.metrics.functional": (
        "corrected_rmse corrected_ssim delta_e dists fid gain_psnr kid lpips "
        "mps ms_ssim psnr rmse signed_rmse signed_ssim ssim"
    ),
    "relightbench.ranking.comparison": "compare",
    "relightbench.report.leaderboard": "leaderboard",
    "relightbench.report.paper_table": "table",
    "relightbench.report.plotting.paper_figure": "figure",
    "relightbench.runner.datasets": "CaseDataset RelightingDataset SceneDataset",
    "relightbench.runner.inference.evaluate_model": "run",
    "relightbench.runner.inference.predict_files": "predict",
    "relightbench.runner.runs.loading": "load_run",
    "relightbench.runner.training.train": "train_baseline",
    "relightbench.runner.training.trainer": "Callback",
    "relightbench.scoring.evaluation": "evaluate validate",
    "relightbench.scoring.explain.search": "explain",
    "relightbench.scoring.results": "Result",
    "relightbench.synthetic.dataset": "render",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    for module_name, exports in _EXPORTS_BY_MODULE.items():
        if name in exports.split():
            return getattr(import_module(module_name), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
