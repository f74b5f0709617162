"""Leaderboards and comparisons, and the files that they write."""

import shutil

import pytest
from markdown_it import MarkdownIt

import relightbench
from relightbench.io import files, images
from relightbench.scoring import image_scorer
from tests.report.support import read_csv, run_program
from tests.support import (
    FAST_METRICS,
    read_directory,
    run_cli,
    train_tiny_model,
    write_noisy_submission,
    write_zip,
)

NAMES = ["a_b & c%", "x|y", "<script>alert(1)<", "=1+1", "[a](b) *c* $d$ \\input{e} #1 --"]


@pytest.fixture
def upload_arguments(rendered, tmp_path):
    """The arguments that rank entries called `NAMES`, best first, beside a damaged zip."""
    uploads = tmp_path / "uploads"
    for index, name in enumerate(NAMES, 1):
        write_noisy_submission(uploads / name, rendered.path / "track1/validation_gt", 4 * index)
    (uploads / "broken.zip").write_bytes(b"PK")
    (uploads / "README.md").write_text("ours")
    return [uploads, "--track", 1, "--data", rendered.path, *FAST_METRICS]


def record_calls(monkeypatch, module, name):
    """Return a list that grows by one with each call of `module.name`."""
    calls = []
    function = getattr(module, name)

    def call_and_record(*arguments, **keywords):
        calls.append(name)
        return function(*arguments, **keywords)

    monkeypatch.setattr(module, name, call_and_record)
    return calls


def test_sixty_zips_are_ranked_and_a_rerun_scores_only_what_changed(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "TIMESTAMP_RESOLUTION_SECONDS", 0)

    def create_members(sigma):
        return read_directory(write_noisy_submission(tmp_path / "work", pair.truth, sigma))

    for number in range(60):
        members = create_members(number + 1)
        if number < 3:
            del members["Image300.png"]
        write_zip(tmp_path / f"zips/team{number}.zip", members)
    command = ["leaderboard", tmp_path / "zips", "--track", 1, "--truth", pair.truth]
    command += [*FAST_METRICS, "--out", tmp_path / "out"]
    first_output = run_cli(*command).stdout
    rows = read_csv(tmp_path / "out/leaderboard.csv")
    expected = [(str(number - 2), f"team{number}") for number in range(3, 60)]
    assert [(row["rank"], row["name"]) for row in rows[:57]] == expected
    assert ["add Image300" in row["problems"] for row in rows[57:]] == [True, True, True]

    scoring_calls = record_calls(monkeypatch, image_scorer, "detect_saving_mistakes")
    decoding_calls = record_calls(monkeypatch, images, "decode_image")
    assert run_cli(*command).stdout == first_output
    assert not scoring_calls
    assert not decoding_calls
    write_zip(tmp_path / "zips/team9.zip", create_members(1))
    run_cli(*command)
    assert len(scoring_calls) == 3
    assert decoding_calls
    assert read_csv(tmp_path / "out/leaderboard.csv")[0]["name"] == "team9"
    run_cli(*command, "--ssim", "uniform")
    assert len(scoring_calls) > 57 * 3


def test_ties_duplicates_references_and_different_signatures(rendered, tmp_path):
    options = {"track": 1, "data": rendered.path, "metrics": "psnr,ssim"}
    for name, sigma in [("b", 2), ("a", 2), ("c", 5)]:
        write_noisy_submission(
            tmp_path / "all" / name, rendered.path / "track1/validation_gt", sigma
        )
    relightbench.evaluate(tmp_path / "all/c", ssim="uniform", **options).save(tmp_path / "stored")
    train_tiny_model("unet", rendered, tmp_path / "all/unet")
    gaussian, uniform = relightbench.leaderboard(
        [tmp_path / "all", tmp_path / "stored"], out=tmp_path / "out", **options
    ).tables
    ranks = [(entry.result.name, entry.rank) for entry in gaussian.entries]
    assert ranks == [("a", 1), ("b", 1), ("c", 3), ("copy", None), ("unet", 4)]
    assert gaussian.entries[0].identical_to == ["b"]
    assert len(uniform.entries) == 2
    finding = "By SSIM, 3 of the 4 entries do better than returning the input unchanged."
    assert finding in gaussian.findings
    row = read_csv(tmp_path / "out/leaderboard.csv")[4]
    assert row["preset"].startswith("quick, ")
    assert "randomly initialised backbones" in row["preset"]
    assert row["training_set"].startswith("synthetic")
    assert "not VIDIT" in row["table"]


def test_track_2_has_a_random_reference_and_confusion_matrices(rendered, tmp_path):
    shutil.copy(rendered.path / "track2/validation_gt/labels.csv", tmp_path / "perfect.csv")
    (tmp_path / "north.csv").write_text("0.5,0\n" * 12)
    out = tmp_path / "out"
    for _ in range(2):  # In the second call, the output is among the entries.
        run_cli("leaderboard", tmp_path, "--track", 2, "--data", rendered.path, "--out", out)
    rows = {row["name"]: row for row in read_csv(out / "leaderboard.csv")}
    assert len(rows) == 3
    assert rows["perfect"]["rank"] == "1"
    assert float(rows["perfect"]["loss_high"]) > 0
    assert float(rows["random"]["angle_loss"]) == 11 / 32
    cells = [row for row in read_csv(out / "confusion.csv") if row["name"] == "north"]
    assert {cell["estimate"] for cell in cells if cell["count"] != "0"} == {"N", "4500 K"}
    assert sum(int(cell["count"]) for cell in cells) == 24


def test_compare(rendered, tmp_path):
    truth = rendered.path / "track3/validation_gt"
    good = write_noisy_submission(tmp_path / "good", truth, 2)
    poor = write_noisy_submission(tmp_path / "poor", truth, 20)
    options = {"track": 3, "data": rendered.path, "metrics": "psnr,ssim"}
    comparison = relightbench.compare(good, poor, **options)
    difference = comparison.differences["psnr"]
    assert difference.mean == pytest.approx(20, abs=1)
    assert difference.interval[0] < difference.mean < difference.interval[1]
    assert difference.p_value < 0.001
    gaps = [left - right for _, left, right in comparison.items]
    assert gaps[0] == max(gaps)
    comparison.first.save(tmp_path / "a")
    comparison.second.save(tmp_path / "b")
    assert "< 0.001" in run_cli("compare", tmp_path / "a", tmp_path / "b").stdout
    relightbench.evaluate(poor, crop_border=1, **options).save(tmp_path / "c")
    output = run_cli("compare", tmp_path / "a", tmp_path / "c", exit_code=1)
    assert "not comparable" in output.stderr


@pytest.mark.parametrize("name", ["leaderboard", "compare"])
def test_an_unknown_keyword_names_the_function(name):
    paths = ["a", "b"] if name == "compare" else []
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'trak'"):
        getattr(relightbench, name)(*paths, trak=1)


def test_names_stay_text_in_csv_and_markdown(upload_arguments, tmp_path):
    out = tmp_path / "out"
    run_cli("leaderboard", *upload_arguments, "--out", out)
    names = [row["name"] for row in read_csv(out / "leaderboard.csv") if row["rank"]]
    assert names == [*NAMES[:3], "'=1+1", NAMES[4]]
    tokens = MarkdownIt().enable("table").parse((out / "leaderboard.md").read_text())
    texts = [token.children[0].content for token in tokens if len(token.children or []) == 1]
    assert set(NAMES) <= set(texts)


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext",
)
def test_names_stay_text_in_compiled_latex(upload_arguments, tmp_path):
    run_cli("leaderboard", *upload_arguments, "--diagnostics", "--out", tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{leaderboard}\end{document}"
    )
    run_program(tmp_path, "pdflatex", "-halt-on-error", "paper")
    text = run_program(tmp_path, "pdftotext", "-layout", "paper.pdf", "-")
    for name in ["b & c%", *NAMES[1:]]:
        assert name in text


def test_a_rerun_replaces_only_its_own_unedited_files(upload_arguments, tmp_path):
    out = tmp_path / "out"
    uploads, *options = upload_arguments
    for _ in range(2):
        run_cli("leaderboard", uploads, *options, "--out", out)
    run_cli("leaderboard", "--published", "--out", out, exit_code=1)
    run_cli("leaderboard", uploads / "broken.zip", *options, "--out", out, exit_code=1)
    with (out / "leaderboard.tex").open("a") as stream:
        stream.write("% mine")
    expected = read_directory(out)
    output = run_cli("leaderboard", uploads, *options, "--out", out, exit_code=1)
    assert "leaderboard.tex was edited" in output.stderr
    assert read_directory(out) == expected
