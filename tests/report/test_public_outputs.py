"""What entrants see: leaderboards of private splits, and the output of the Codabench program."""

import json
import math
import re
import shutil

import pytest
import yaml

from relightbench.io import images, storage
from relightbench.metrics.registry import DIAGNOSTIC_SPECS
from tests.report.support import create_result, write_run
from tests.support import (
    FAST_METRICS,
    load_image,
    read_directory,
    run_cli,
    save_image,
    write_noisy_submission,
)


@pytest.mark.parametrize("track", [1, 2, 3])
def test_outputs_for_a_private_split_hold_no_truth(rendered, tmp_path, track):
    truth = rendered.path / f"private/track{track}/test_gt"
    job = tmp_path / "job"
    out = tmp_path / "out"
    shutil.copytree(truth, job / "ref")
    if track == 2:
        shutil.copytree(truth, job / "res")
    else:
        write_noisy_submission(job / "res", truth, 9)
    arguments = [job / "res", "--track", track, "--data", rendered.path, "--split", "test"]
    arguments += ["--diagnostics", *FAST_METRICS]
    (result,) = json.loads(run_cli("evaluate", *arguments, "--format", "json").stdout)
    secrets = [item["name"] for item in result["items"]]
    secrets += [f"{item['psnr']:.4f}" for item in result["items"] if track != 2]
    secrets += ["The truth", " confuses", " by target", "confusion.csv", "-confusion."]
    pattern = "|".join([*map(re.escape, secrets), r"[2-6]500[_ ][NESWK]"])

    def find_leaks(*flags):
        texts = [
            run_cli("leaderboard", *arguments, "--out", out, *flags).output,
            run_cli("report", *arguments, "--out", out / "report.html", *flags).output,
            run_cli("codabench", job, out, *FAST_METRICS).output,
        ]
        for name, content in read_directory(out).items():
            texts.append(name)
            if not name.endswith((".png", ".pdf")):
                texts.append(re.sub(r'base64,[^"]*', "", content.decode()))
        return re.findall(pattern, "\n".join(texts))

    assert find_leaks("--no-aggregates-only")
    assert find_leaks() == []
    assert not (out / "report-figures/images").exists()
    assert json.loads((out / "scores.json").read_text()) == result["scores"]
    text_scores = yaml.safe_load((out / "scores.txt").read_text())
    assert text_scores == pytest.approx(result["scores"], abs=1e-8)


def test_a_rejection_on_a_private_leaderboard_names_no_label(pair, tmp_path):
    content = images.encode_png(load_image(pair.first), "synthetic private")
    for name in ("Image300_4500_E", "Image301_2500_S"):
        storage.write_file(tmp_path / f"gt/{name}.png", content)
    incomplete = tmp_path / "incomplete.csv"
    incomplete.write_text("image,angle,temperature\nImage300,0,0\n")
    command = ["leaderboard", incomplete, "--track", 2, "--truth", tmp_path / "gt"]
    message = run_cli(*command, exit_code=1).stderr
    assert "add Image301" in message
    assert "2500" not in message


def test_a_codabench_rejection_names_no_label(pair, tmp_path):
    save_image(tmp_path / "job/ref/Image300_4500_E.png", load_image(pair.first))
    (tmp_path / "job/res").mkdir()
    (tmp_path / "job/res/results.csv").write_text("image,angle,temperature\nImage1,0,0\n")
    message = run_cli("codabench", tmp_path / "job", tmp_path / "out", exit_code=1).stderr
    assert "add Image300" in message
    assert "4500" not in message
    assert not (tmp_path / "out").exists()


def test_codabench_gets_a_finite_psnr_and_short_rejections(pair, tmp_path):
    for name in ("ref", "res"):
        shutil.copytree(pair.truth, tmp_path / "job" / name)
    command = ["codabench", tmp_path / "job", tmp_path / "out", *FAST_METRICS]
    assert "identical to the truth" in run_cli(*command).stdout
    assert json.loads((tmp_path / "out/scores.json").read_text())["psnr"] == 100
    (tmp_path / "job/res/Image300.png").unlink()
    for number in range(3000):
        (tmp_path / f"job/res/a_rather_long_name_for_frame_{number}.png").touch()
    assert len(run_cli(*command, exit_code=1).stderr) < 12_000


def test_a_private_two_case_split_shows_no_value_of_one_item(tmp_path):
    diagnostics = dict.fromkeys(DIAGNOSTIC_SPECS, 0.5)
    items = [
        {"name": "a", "psnr": math.inf, **diagnostics, "shading": None},
        {"name": "b", "psnr": 16.1442, **diagnostics, "shading": 0.625},
    ]
    result = create_result("drn", 16, items=items, scores={"psnr": math.inf}, private=True)
    result.write(run := tmp_path / "run")

    def render_everything(*flags):
        out = tmp_path / "out"
        text = run_cli("leaderboard", run, "--diagnostics", "--out", out, *flags).output
        run_cli("report", run, "--out", out / "page.html", *flags)
        paths = [out / "page.html", *out.glob("leaderboard.*")]
        return text + "".join(path.read_text(encoding="utf-8") for path in paths)

    text = render_everything("--no-aggregates-only")
    assert "inf (16.1442 over the other 1)" in text
    assert "0.625 (1 n/a)" in text
    assert "n/a: the number of cases left out" in text
    text = render_everything() + run_cli("table", run, "--columns", "psnr,shading").output
    assert "16.14" not in text
    assert "0.625" not in text


@pytest.mark.parametrize(("command", "name"), [("report", "board"), ("table", "board.tex")])
def test_an_output_path_that_is_a_directory_is_rejected_before_writing(tmp_path, command, name):
    run = write_run(tmp_path / "runs", "drn", 16)
    (out := tmp_path / "out" / name).mkdir(parents=True)
    message = run_cli(command, run, "--out", out, exit_code=1).stderr
    assert re.search(r"is a directory; --out takes|is not a file; choose another --out", message)
    assert list((tmp_path / "out").rglob("*")) == [out]
