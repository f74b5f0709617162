"""`evaluate` and `validate` as commands, and what they store."""

import csv
import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

import relightbench
from relightbench import Result
from relightbench.io import files, images
from relightbench.metrics.lpips.cpu import CpuLpips
from relightbench.scoring.evaluation import compute_signature, open_split
from relightbench.scoring.options import OPTION_SPECS, ScoringKeywords, ScoringOptions
from relightbench.scoring.signature import Signature
from tests.support import (
    FAST_METRICS,
    FORMATS,
    add_noise,
    create_image,
    create_random_lpips_weights,
    load_image,
    read_directory,
    run_cli,
    run_cli_in_subprocess,
    save_image,
    write_zip,
)


def run_evaluate(pair, *arguments, exit_code=0):
    return run_cli(
        "evaluate",
        "--track",
        1,
        "--truth",
        pair.truth,
        *FAST_METRICS,
        *arguments,
        exit_code=exit_code,
    )


def test_evaluate_prints_and_stores_the_same_record(pair, tmp_path):
    (pair.preds / "readme.txt").write_bytes(
        b"\xef\xbb\xbfruntime per image [s] : 0.017\r\nCPU[1] / GPU[0] : 0\r\n"
    )
    output = run_evaluate(pair, pair.preds, "--format", "json", "--out", tmp_path / "out")
    (record,) = json.loads(output.stdout)
    assert "Scoring" in output.stderr
    assert (record["name"], record["track"], record["runtime_seconds"]) == ("preds", 1, 0.017)
    assert record["scores"]["ssim"] == pytest.approx(
        np.mean([item["ssim"] for item in record["items"]])
    )
    assert Result.load(tmp_path / "out/preds/result.json").to_json() == record
    rows = list(csv.DictReader((tmp_path / "out/preds/items.csv").read_text().splitlines()))
    assert [float(row["psnr"]) for row in rows] == [item["psnr"] for item in record["items"]]
    assert str(tmp_path) not in output.stdout


def test_rejected_submission_does_not_stop_the_others(pair, tmp_path):
    broken = write_zip(tmp_path / "broken.zip", {"Image300.png": b"x"})
    bad, good = json.loads(
        run_evaluate(pair, broken, pair.preds, "--format", "json", exit_code=1).stdout
    )
    assert bad["problems"]
    assert "scores" not in bad
    assert good["scores"]
    assert not good["problems"]


def test_target_features_are_extracted_once_per_truth(pair, monkeypatch):
    calls = []
    reference = CpuLpips.extract_target_features
    monkeypatch.setattr(
        CpuLpips,
        "extract_target_features",
        lambda *given: calls.extend(given[1]) or reference(*given),
    )
    options = {
        "track": 1,
        "truth": pair.truth,
        "lpips_weights": create_random_lpips_weights("alex"),
    }
    together = relightbench.evaluate([pair.preds, pair.truth, pair.preds], jobs=2, **options)
    assert len(calls) == 3
    assert together[2].items == relightbench.evaluate(pair.preds, jobs=1, **options).items


def test_signature_changes_with_every_setting_and_truth_pixel(pair):
    def get_signature(**changes):
        options = {
            "track": 1,
            "truth": pair.truth,
            "lpips_weights": create_random_lpips_weights("alex"),
        } | changes
        return relightbench.evaluate(pair.preds, **options).signature

    changes = [
        {},
        {"track": 3},
        {"ssim": "uniform"},
        {"crop_border": 1},
        {"lpips_weights": create_random_lpips_weights("vgg")},
    ]
    signatures = [get_signature(**change) for change in changes]
    changed = load_image(pair.truth / "Image301.png")
    changed[0, 0, 0] ^= 1
    save_image(pair.truth / "Image301.png", changed)
    assert len({*signatures, get_signature()}) == 6


def test_crop_border_matches_scikit_image(pair):
    (record,) = json.loads(
        run_evaluate(pair, pair.preds, "--crop-border", 3, "--format", "json").stdout
    )
    expected = peak_signal_noise_ratio(
        create_image(300)[3:-3, 3:-3], load_image(pair.first)[3:-3, 3:-3]
    )
    assert record["items"][0]["psnr"] == pytest.approx(expected)
    assert (
        "need sides of 51"
        in run_evaluate(pair, pair.preds, "--crop-border", 20, exit_code=1).stderr
    )


def test_save_numbers_a_result_instead_of_replacing_another(pair, tmp_path):
    out = tmp_path / "out"
    (first, second) = (tmp_path / team / "preds" for team in "ab")
    for directory in (first, second):
        shutil.copytree(pair.preds, directory)
    records = json.loads(run_evaluate(pair, first, second, "--format", "json").stdout)
    assert [record["name"] for record in records] == ["a-preds", "b-preds"]

    for arguments in ([first], [second], [first]):
        run_evaluate(pair, *arguments, "--out", out)
    before = read_directory(out)
    assert sorted(path.name for path in out.iterdir()) == ["preds", "preds-2"]
    run_evaluate(pair, first, "--out", out, "--ssim", "uniform")
    save_image(first / "Image300.png", add_noise(create_image(300), 5))
    run_evaluate(pair, first, "--out", out)
    (first / "Image300.png").unlink()
    run_evaluate(pair, first, "--out", out, exit_code=1)
    assert len(list(out.iterdir())) == 5
    assert before.items() <= read_directory(out).items()


def test_csv_output_escapes_formulas(pair, tmp_path):
    entry = pair.preds.rename(tmp_path / "=1+1")
    (row,) = csv.DictReader(run_evaluate(pair, entry, "--format", "csv").stdout.splitlines())
    assert row["name"] == "'=1+1"
    assert 0 < float(row["ssim"]) < 1


def test_result_of_format_version_1_loads():
    result = Result.load(FORMATS / "result-1.json")
    assert (result.name, len(result.items), result.scores["psnr"]) == ("preds", 3, float("inf"))


def test_load_rejects_newer_and_inconsistent_results(pair, tmp_path):
    (record,) = json.loads(run_evaluate(pair, pair.preds, "--format", "json").stdout)
    for change, message in [
        ({"format_version": 99}, "upgrade"),
        ({"scores": {"psnr": 50, "ssim": 1}}, "does not follow"),
    ]:
        (tmp_path / "result.json").write_text(json.dumps(record | change))
        with pytest.raises(relightbench.RelightbenchError, match=message):
            Result.load(tmp_path / "result.json")


def test_validate_against_inputs_and_official_names(pair, tmp_path):
    assert (
        "is a valid" in run_cli("validate", "--track", 1, pair.preds, "--inputs", pair.truth).stdout
    )
    message = run_cli("validate", "--track", 1, pair.preds, exit_code=1).stderr
    assert "42 of 45" in message
    assert "48 x 48, not 1024 x 1024" in message
    black = images.encode_png(np.zeros((1024, 1024, 3), np.uint8))
    entry = write_zip(tmp_path / "entry.zip", {f"Image{n}.png": black for n in range(345, 390)})
    assert "test split" in run_cli("validate", "--track", 1, entry).stdout
    run_cli("validate", "--track", 1, entry, "--split", "validation", exit_code=1)


def list_heavy_imports(*arguments):
    report_modules = (
        "import atexit, sys\n"
        "heavy = {'torch', 'numba', 'pandas', 'scipy'}\n"
        "atexit.register(lambda: print('imported:', *sorted(heavy & sys.modules.keys())))"
    )
    process = run_cli_in_subprocess(*arguments, setup_code=report_modules)
    assert process.returncode == 0, process.stderr
    return process.stdout.split("imported:")[1].split()


def test_only_image_scoring_imports_numba(pair, tmp_path):
    table = tmp_path / "results.csv"
    table.write_text("0.5,90\n")
    assert list_heavy_imports("--help") == []
    assert list_heavy_imports("evaluate", "--track", 2, table, "--truth", table) == []
    assert list_heavy_imports("validate", "--track", 1, pair.preds, "--inputs", pair.truth) == []
    arguments = ("evaluate", "--track", 1, pair.preds, "--truth", pair.truth, *FAST_METRICS)
    imported = list_heavy_imports(*arguments)
    assert "numba" in imported
    assert "torch" not in imported


def test_unknown_keyword_names_the_function(pair):
    message = r"^evaluate\(\) got an unexpected keyword argument 'metric'. Did you mean 'metrics'"
    with pytest.raises(TypeError, match=message):
        relightbench.evaluate(pair.preds, track=1, metric="psnr")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"ssim": "box"}, "ssim must be one of gaussian, uniform, got 'box'"),
        ({"jobs": 0}, "jobs must be >= 1, got 0"),
    ],
)
def test_invalid_option_names_the_parameter_and_value(pair, option, message):
    with pytest.raises(relightbench.RelightbenchError, match=message):
        relightbench.evaluate(pair.preds, track=1, truth=pair.truth, **option)


def test_keyword_types_list_exactly_the_declared_options():
    assert ScoringKeywords.__optional_keys__ == {"track", "benchmark", *OPTION_SPECS}


def test_signature_parses_to_its_fields_and_back():
    text = (
        "relightbench|protocol:1|benchmark:b|cases:v2|data:synthetic|truth:abc|items:6|masks:def"
        "|ssim:uniform|crop:2|lpips:vgg-0.1|metric:a-1|metric:b-2|resize:bicubic"
    )
    signature = Signature.parse(text)
    assert str(signature) == text
    assert (signature.truth, signature.item_count, signature.masks) == ("abc", 6, "def")
    assert (signature.ssim, signature.crop_border, signature.lpips_net) == ("uniform", 2, "vgg")
    assert Signature.parse("").lpips_net is None


def test_compute_signature_reuses_cached_truth_hashes(pair, monkeypatch):
    monkeypatch.setattr(files, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    keywords = {"track": 1, "truth": pair.truth, "metrics": "psnr"}
    expected = relightbench.evaluate(pair.preds, **keywords).signature
    options = ScoringOptions.from_keywords(keywords)
    with ExitStack() as stack:
        split = open_split(options, stack)
    assert compute_signature(split, options) == expected
    with monkeypatch.context() as patch:
        patch.delattr(images, "decode_image")
        assert compute_signature(split, options) == expected
    save_image(pair.truth / "Image300.png", create_image(1, 49, 49))
    assert compute_signature(split, options) != expected


def test_aggregate_notes_give_counts_instead_of_names(pair):
    for number in range(303, 311):
        save_image(pair.truth / f"Image{number}.png", create_image(number))
        save_image(pair.preds / f"Image{number}.jpg", create_image(number))
    shutil.copy(pair.truth / "Image300.png", pair.first)
    for name in ("logo, final.png", "plot.png"):
        save_image(pair.preds / name, create_image(0))
    result = relightbench.evaluate(pair.preds, track=1, truth=pair.truth, metrics="psnr")
    assert result.get_notes(aggregates_only=True) == [
        "2 extra files were not scored",
        "identical to the truth: 1 of 11 images",
        "JPEG data, whose compression changes the scores: 8 of 11 images",
    ]
    assert "Image300.png" in result.get_notes()[1]
    (pair.preds / "readme.txt").write_text("no run time")
    result = relightbench.evaluate(pair.preds, track=1, truth=pair.truth, metrics="psnr")
    assert result.get_notes(aggregates_only=True)[-1].endswith("[s] : 0.017'")
    other = Result("team", 1, notes=["scenes were merged: kitchen, lobby"])
    assert other.get_notes(aggregates_only=True) == ["scenes were merged"]


def test_version_2_result_on_test_truth_loads_as_private(pair, tmp_path):
    record = relightbench.evaluate(pair.preds, track=1, truth=pair.truth, metrics="psnr").to_json()
    for split, is_private in [("test_gt", True), ("test", False)]:
        (tmp_path / "result.json").write_text(json.dumps(record | {"split": split}))
        assert Result.load(tmp_path / "result.json").private == is_private


def test_ranking_metric_is_the_declared_one_or_a_standard_fallback(pair):
    weights = create_random_lpips_weights("alex")
    for metrics, expected in [("psnr,ssim,lpips,signed_rmse", "mps"), ("signed_rmse,psnr", "psnr")]:
        result = relightbench.evaluate(
            pair.preds, track=1, truth=pair.truth, metrics=metrics, lpips_weights=weights
        )
        assert next(iter(result.metric_specs)) == expected


def test_scores_do_not_depend_on_cache_batch_or_other_submissions(pair, tmp_path):
    options = {"track": 1, "lpips_weights": create_random_lpips_weights("alex"), "device": "cpu"}
    expected = relightbench.evaluate(pair.preds, truth=pair.truth, **options).items
    for item in expected:
        truth = pair.truth / f"{item['name']}.png"
        assert relightbench.evaluate(pair.preds, truth=truth, **options).items == [item]
    # It shares one image with `preds`, so that only two of those are left to compute.
    other = shutil.copytree(pair.truth, tmp_path / "other")
    shutil.copy(pair.first, other)
    options |= {"truth": pair.truth, "cache": True}
    relightbench.evaluate(other, **options)
    for _ in range(2):
        assert relightbench.evaluate([other, pair.preds], **options)[1].items == expected


@pytest.mark.parametrize("command", ["codabench", "truth", "inputs", "split"])
def test_validation_predictions_are_rejected_in_the_test_phase(rendered, tmp_path, command):
    track = rendered.path / "track3"
    truth = shutil.copytree(rendered.path / "private/track3/test_gt", tmp_path / "ref")
    predictions = tmp_path / "res"
    arguments = {
        "codabench": ["codabench", tmp_path, tmp_path / "scores", *FAST_METRICS],
        "truth": ["evaluate", predictions, "--truth", truth, *FAST_METRICS],
        "inputs": ["validate", predictions, "--inputs", track / "test"],
        "split": ["validate", predictions, "--data", rendered.path, "--split", "test"],
    }[command]
    shutil.copytree(track / "validation/input", predictions)
    error = run_cli(*arguments, "--track", 3, exit_code=1).stderr
    assert "the same names" in error
    assert not (tmp_path / "scores/scores.json").exists()
    assert "--skip-split-check" in error
    run_cli(*arguments, "--track", 3, "--skip-split-check")
    shutil.copytree(track / "test/input", predictions, dirs_exist_ok=True)
    run_cli(*arguments, "--track", 3)


def test_cases_that_share_few_scenes_are_not_taken_for_another_split(rendered, tmp_path):
    generator = np.random.default_rng(0)
    for index in range(12):
        pictures = list(list(rendered.scenes().values())[index % 2].values())
        for role in ("truth", "preds"):
            pixels = pictures[generator.integers(len(pictures))].read()
            save_image(tmp_path / role / f"Pair{index:03}.png", pixels)
    options = {"track": 3, "truth": tmp_path / "truth", "metrics": "psnr"}
    assert len(relightbench.evaluate(tmp_path / "preds", **options).items) == 12
