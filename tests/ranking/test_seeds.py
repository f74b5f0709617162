"""Seeds as one entry, set-level scores, and data frames."""

from dataclasses import replace

import pytest

import relightbench
from tests.report.support import COST, create_result, read_csv, write_run
from tests.support import run_cli


def test_seeds_form_one_entry_and_their_variance_counts(tmp_path):
    first = write_run(tmp_path, "drn", 16, 17, 18)
    second = write_run(tmp_path, "unet", 16.5, 16, 17)
    (table,) = relightbench.leaderboard([tmp_path]).tables
    rows = [(entry.result.name, len(entry.seeds), entry.rank_range) for entry in table.entries]
    assert rows == [("drn", 3, (1, 2)), ("unet", 3, (1, 2))]
    assert "18.3750 ± 1.0000" in run_cli("leaderboard", tmp_path).stdout
    assert relightbench.compare(first, second).differences["psnr"].p_value > 0.3
    output = run_cli("compare", first / "seed0", second / "seed0").stdout
    assert "< 0.001" in output
    assert "Seed variance is not included" in output


def test_inference_seeds_form_one_entry_with_their_mean_time(tmp_path):
    for seed, seconds in enumerate([0.01, 0.02, 0.06]):
        training = {"inference_seed": seed, "clamped_fraction": 0.1 * seed}
        cost = COST | {"seconds": seconds}
        create_result("drn", 16 + seed, training=training, cost=cost).write(tmp_path / f"s{seed}")
    (table,) = relightbench.leaderboard(tmp_path).tables
    (entry,) = table.entries
    assert entry.compute_seed_deviation("psnr") == pytest.approx(1)
    assert entry.remarks == ["3 seeds", "clamped outputs", "stored score"]
    assert "which was trained with one seed" in table.findings[-1]
    assert relightbench.table(tmp_path, columns="time").splitlines()[2].endswith(" 30.0")


def test_runs_with_other_arguments_are_not_seeds(tmp_path):
    for seed, steps in enumerate([4, 50]):
        training = {"inference_seed": seed, "arguments": {"steps": steps}}
        create_result("drn", 16, training=training).write(tmp_path / f"s{seed}")
    (table,) = relightbench.leaderboard(tmp_path).tables
    assert sorted(table.to_dataframe()["preset"]) == ["paper, steps=4", "paper, steps=50"]


@pytest.mark.parametrize("is_only_metric", [False, True])
def test_a_set_level_score_is_ranked_without_interval_or_test(tmp_path, is_only_metric):
    for method, fids in [("drn", [30, 34]), ("unet", [20])]:
        for seed, fid in enumerate(fids):
            result = create_result(method, 16, seed)
            if is_only_metric:
                items = [{"name": item["name"]} for item in result.items]
                result = replace(result, scores={}, items=items)
            result = replace(result, scores=result.scores | {"fid": fid})
            result.write(tmp_path / "runs" / method / f"seed{seed}")
    board = relightbench.leaderboard(
        tmp_path / "runs", out=tmp_path / "out", report=tmp_path / "out/page.html"
    )
    frame = board.tables[0].to_dataframe().set_index("name").sort_index()
    assert list(frame["fid"]) == [32, 20]
    assert list(frame["fid_rank"]) == [2, 1]
    assert frame["fid_low"].isna().all()
    assert frame["rank_best"].isna().all() == is_only_metric
    comparison = relightbench.compare(tmp_path / "runs/drn", tmp_path / "runs/unet")
    difference = comparison.differences["fid"]
    assert (difference.mean, difference.interval, difference.p_value) == (12, None, None)
    assert "†" not in relightbench.table(tmp_path / "runs", columns="fid")


def test_a_data_frame_holds_the_rows_of_the_csv(tmp_path):
    write_run(tmp_path / "runs", "drn", 16, 18)
    write_run(tmp_path / "runs", "unet", 10)
    (table,) = relightbench.leaderboard(tmp_path / "runs", out=tmp_path / "out").tables
    frame = table.to_dataframe()
    assert list(frame.columns) == list(read_csv(tmp_path / "out/leaderboard.csv")[0])
    assert list(frame["psnr"]) == pytest.approx([18.375, 11.375])
    assert list(frame["rank"]) == [1, 2]
