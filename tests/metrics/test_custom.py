"""Metrics that users supply."""

import shutil
import sys

import numpy as np
import pytest

import relightbench
from relightbench import RelightbenchError
from relightbench.metrics.custom import CustomMetric
from tests.metrics.support import create_mask, create_pair
from tests.support import (
    create_image,
    create_random_lpips_weights,
    load_image,
    run_cli,
    write_noisy_submission,
)

MODULE = """
from pathlib import Path
SCALE = Path(__file__).with_name("scale.txt")
calls = []
def worst(prediction, truth):
    calls.append(1)
    error = abs(1.0 * prediction - truth) * float(SCALE.read_text())
    return {expression}
worst.higher_is_better = False
{declaration}
"""


@pytest.fixture
def rank_with_metric(pair, tmp_path, monkeypatch):
    """Return a function that writes the metric's module, and ranks two submissions with it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "scale.txt").write_text("1")
    for sigma in (9, 3):
        write_noisy_submission(tmp_path / f"all/{sigma}", pair.truth, sigma)

    def rank(expression="error.max()", declaration="worst.files = [SCALE]"):
        source = MODULE.format(expression=expression, declaration=declaration)
        (tmp_path / "my_metrics.py").write_text(source)
        sys.modules.pop("my_metrics", None)
        (table,) = relightbench.leaderboard(
            [tmp_path / "all"], track=1, truth=pair.truth, metrics="my_metrics:worst"
        ).tables
        return table, len(sys.modules["my_metrics"].calls)

    return rank


def test_a_function_gets_a_column_an_interval_and_a_signature(rank_with_metric, tmp_path):
    table, _ = rank_with_metric()
    best = table.entries[0]
    assert best.result.name == "3"
    assert "worst" in best.intervals
    error = abs(1.0 * load_image(tmp_path / "all/3/Image300.png") - create_image(300))
    assert best.result.items[0]["worst"] == error.max()
    edited_table, call_count = rank_with_metric("error.mean()")
    assert call_count == 6
    assert "metric:worst-" in edited_table.signature
    assert edited_table.signature != table.signature
    best.result.save(tmp_path / "stored")
    assert "worst ↓" in run_cli("leaderboard", tmp_path / "stored").stdout
    with pytest.raises(RelightbenchError, match="worst failed"):
        rank_with_metric("1 / 0")


def test_declared_files_enable_the_cache_and_enter_the_signature(rank_with_metric, tmp_path):
    table, _ = rank_with_metric()
    assert rank_with_metric()[1] == 0
    (tmp_path / "scale.txt").write_text("10")
    scaled_table, _ = rank_with_metric()
    expected = 10 * table.entries[0].result.scores["worst"]
    assert scaled_table.entries[0].result.scores["worst"] == pytest.approx(expected)
    assert scaled_table.signature != table.signature
    with pytest.raises(RelightbenchError, match=r"worst.files must list readable .*absent.pth"):
        rank_with_metric(declaration="worst.files = 'absent.pth'")


@pytest.mark.parametrize("declaration", ["", "worst.version = 1"])
def test_a_metric_without_declared_files_is_never_cached(rank_with_metric, tmp_path, declaration):
    table, _ = rank_with_metric(declaration=declaration)
    (tmp_path / "scale.txt").write_text("10")
    scaled_table, _ = rank_with_metric(declaration=declaration)
    expected = 10 * table.entries[0].result.scores["worst"]
    assert scaled_table.entries[0].result.scores["worst"] == pytest.approx(expected)


def test_a_mask_is_passed_if_accepted_and_otherwise_applied():
    prediction, truth = create_pair("textured", 0, 20, 30)
    mask = create_mask(0, 20, 30)
    errors = np.abs(1.0 * prediction - truth)
    accepting = CustomMetric(
        lambda first, second, mask=None: abs(1.0 * first - second)[mask].mean()
    )
    assert accepting(prediction, truth, mask) == errors[mask].mean()
    plain = CustomMetric(lambda first, second: abs(1.0 * first - second).sum())
    assert plain(prediction, truth, mask) == errors[mask].sum()


def test_a_metric_that_calls_lpips_does_not_change_the_built_in_value(pair):
    weights = create_random_lpips_weights("alex")

    def compute_flipped_lpips(prediction, truth):
        return relightbench.lpips(prediction[::-1], truth[::-1], weights=weights)

    options = {"track": 1, "truth": pair.truth, "lpips_weights": weights}
    expected = relightbench.evaluate(pair.preds, **options).scores["lpips"]
    duplicate = shutil.copytree(pair.preds, pair.preds.with_name("duplicate"))
    metrics = ["lpips", compute_flipped_lpips]
    results = relightbench.evaluate([pair.preds, duplicate], metrics=metrics, **options)
    assert [result.scores["lpips"] for result in results] == [expected] * 2
