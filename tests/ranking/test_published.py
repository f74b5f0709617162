"""The published tables that come with the benchmarks."""

import re

import pandas
import pytest

from relightbench.metrics.registry import compute_mps
from relightbench.ranking.published import load_published_leaderboard
from tests.support import SHARED, needs_shared, run_cli

# As printed in the AIM 2020 report, best first: the overall rank, then each other metric's.
PRINTED_RANKS = {
    1: [(None, 2, 1, 2), (1, 1, 3, 6), (2, 3, 2, 8), (3, 4, 5, 7), (4, 7, 4, 3),
        (5, 6, 7, 1), (6, 8, 6, 9), (7, 6, 8, 4), (8, 9, 9, 5)],
    2: [(1, 3, 1), (2, 2, 2), (3, 1, 5), (4, 4, 3), (5, 5, 4)],
    3: [(1, 1, 3, 2), (2, 2, 2, 4), (3, 3, 1, 1), (4, 4, 4, 5), (5, 5, 5, 3), (6, 6, 6, 6)],
}  # fmt: skip


def list_published_scores():
    tables = load_published_leaderboard().tables
    return [entry.result.scores for table in tables for entry in table.entries]


@pytest.mark.parametrize("track", [1, 2, 3])
def test_ranks_equal_those_of_the_report(track):
    table = load_published_leaderboard(track).tables[0]
    expected = list(PRINTED_RANKS[track])
    if track == 1:
        expected[5] = (5, 5, 7, 1)  # The report prints SSIM rank 6 twice, and no 5.
    entries = [entry for entry in table.entries if entry.role != "reference"]
    assert [tuple(map(entry.metric_ranks.get, table.metrics)) for entry in entries] == expected


def test_totals_follow_from_their_parts():
    rows = list_published_scores()
    totals = [(row["mps"], compute_mps(row["ssim"], row["lpips"])) for row in rows if "mps" in row]
    totals += [
        (row["loss"], row["angle_loss"] + row["temperature_loss"]) for row in rows if "loss" in row
    ]
    assert len(totals) == 23 + 18
    assert max(abs(printed - derived) for printed, derived in totals) <= 1.5e-4


@needs_shared
def test_the_package_holds_every_row_of_the_reference():
    actual = pandas.DataFrame(list_published_scores())
    expected = pandas.concat(map(pandas.read_csv, SHARED.glob("published*.csv")))[actual.columns]
    assert sorted(actual.fillna(0).values.tolist()) == sorted(expected.fillna(0).values.tolist())


def test_normalised_mps(tmp_path):
    output = run_cli("leaderboard", "--published", "--track", 3, "--normalised", "--out", tmp_path)
    assert f"{(1 + (1 - 0.3386) / (1 - 0.3194)) / 2:.4f} (1)" in output.stdout
    assert "changes no rank" in output.stdout
    assert "test split" in (tmp_path / "leaderboard.tex").read_text()
    table = load_published_leaderboard(1, normalised=True).tables[0]
    assert "rank of DeepRelight (DRN), IPCV_IITM" in table.findings[-1]


def test_published_takes_no_paths(tmp_path):
    assert "takes no paths" in run_cli("leaderboard", "--published", tmp_path, exit_code=2).stderr


@pytest.mark.parametrize(
    ("benchmark", "first_row", "has_unknown_variants"),
    [
        ("multi-illumination", r"1 +SA-AE +0\.288 \(1\) .*light labels", False),
        ("multi-illumination-in-scene", r"1 +UniRelight +20\.76 \(1\)", True),
        ("wsrd-plus", r"1 +ShadowRefiner +26\.04 \(1\)", True),
    ],
)
def test_later_rows_keep_their_digits_and_extra_inputs(benchmark, first_row, has_unknown_variants):
    output = run_cli("leaderboard", "--published", "--benchmark", benchmark).stdout
    assert re.match(first_row, output.splitlines()[4])
    assert ("LPIPS network of these rows are unknown" in output) == has_unknown_variants
