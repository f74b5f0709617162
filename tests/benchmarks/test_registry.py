"""What every installed benchmark declares."""

import relightbench
from relightbench.benchmarks.registry import find_benchmark, list_benchmark_names


def test_every_benchmark_declares_its_ranking_metric():
    assert {name: find_benchmark(name).ranked_by for name in list_benchmark_names()} == {
        "aim2020-1": "mps",
        "aim2020-2": "loss",
        "aim2020-3": "mps",
        "ambient6k": "psnr",
        "cl3an": "psnr",
        "multi-illumination": "signed_rmse",
        "multi-illumination-in-scene": "psnr",
        "ntire2021-1": "mps",
        "ntire2021-2": "mps",
        "pairs": "mps",
        "wsrd-plus": "psnr",
    }


def test_further_metric_does_not_change_the_ranking_metric(pair):
    options = {"track": 1, "truth": pair.truth, "metrics": "psnr,ssim,signed_rmse"}
    (table,) = relightbench.leaderboard([pair.preds], **options).tables
    assert table.metrics[0] == "ssim"
