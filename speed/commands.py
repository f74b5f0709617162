"""Times every other command, at its usual size and at ten times that."""

import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from relightbench.io.text_tables import format_text_table
from relightbench.scoring.results import Result, aggregate_scores
from speed.pairs import write_pairs
from speed.processes import RELIGHTBENCH, time_process


def _write_results(directory: Path, count: int, item_count: int) -> Path:
    """Write results with random values: only the time to rank them is of interest."""
    random = np.random.default_rng(0)
    for number in range(count):
        values = random.normal(0.6 + number / count / 10, 0.05, (item_count, 4)).tolist()
        rows = [
            {
                "name": f"Image{index}",
                **dict(zip(("mps", "ssim", "lpips", "psnr"), row, strict=True)),
            }
            for index, row in enumerate(values)
        ]
        result = Result(
            f"team{number}",
            1,
            "random",
            aggregate_scores(rows),
            rows,
            synthetic=True,
            benchmark="aim2020-1",
        )
        replace(result, predictions_hash=str(number)).write(directory / result.name)
    return directory


def _generate_commands(
    directory: Path, pairs_directory: Path | None, scale: int
) -> Iterator[tuple[str, list[object]]]:
    truth, (submission,) = write_pairs(directory / "pairs", pairs_directory, 45 * scale, 1024)
    (table := directory / "results.csv").write_text("0.5,90\n" * 45 * scale)
    data = ["--data", directory / "scenes"]
    yield "evaluate, track 2 (45 rows)", ["evaluate", "--track", 2, table, "--truth", table]
    yield "validate (45 images at 1024)", ["validate", "--track", 1, submission, "--inputs", truth]
    yield (
        "data render (100 scenes at 64)",
        ["data", "render", data[1], "--scenes", 100 * scale, "--size", 64],
    )
    yield "data status", ["data", "status", *data]
    yield "data split", ["data", "split", directory / "held", *data]
    yield (
        "data export",
        ["data", "export", directory / "export", "--split", directory / "held.json", *data],
    )
    yield "data show", ["data", "show", 0, "--out", directory / "sheet.png", *data]
    training_options = ["--preset", "quick", "--set", "steps=20", "--out", directory / "run"]
    yield "train-baseline unet (20 steps)", ["train-baseline", "unet", *training_options, *data]
    yield (
        "predict (45 images at 1024)",
        ["predict", directory / "run", submission, "--out", directory / "relit.zip"],
    )
    _, (photograph,) = write_pairs(
        directory / "photo", pairs_directory, 1, round(1100 * scale**0.5)
    )
    yield (
        "predict gain-field (1.2 megapixels)",
        ["predict", "gain-field", photograph, "--direction", "E", "--out", directory / "photo.png"],
    )
    truth_options = ["--truth", truth, "--inputs", submission, "--track", 1]
    yield (
        "run gain-field (45 images at 1024)",
        ["run", "gain-field", *truth_options, "--out", directory / "ours"],
    )
    yield (
        "figure (4 of those)",
        ["figure", directory / "ours", *truth_options, "--zoom", "--out", directory / "figure.pdf"],
    )
    yield (
        "report (that run, with its images)",
        ["report", directory / "ours", *truth_options, "--out", directory / "run.html"],
    )
    yield (
        "evaluate --metrics rmse,delta_e",
        ["evaluate", submission, *truth_options, "--metrics", "rmse,delta_e"],
    )
    stored = _write_results(directory / "stored", 60 * scale, 45)
    yield "leaderboard (60 results)", ["leaderboard", stored, "--out", directory / "board"]
    yield "report (60 results)", ["report", stored, "--out", directory / "report.html"]
    yield "table (60 results)", ["table", stored, "--out", directory / "table.tex"]
    pair = _write_results(directory / "two", 2, 45 * scale)
    yield "compare (45 items)", ["compare", pair / "team0", pair / "team1"]


def time_commands(directory: Path, pairs_directory: Path | None) -> None:
    rows: dict[str, list[str]] = {}
    for scale in (1, 10):
        for name, arguments in _generate_commands(directory / str(scale), pairs_directory, scale):
            rows.setdefault(name, [name]).append(str(time_process(*RELIGHTBENCH, *arguments)))
    rows["--help"] = ["--help", str(time_process(*RELIGHTBENCH, "--help")), ""]
    rows["demo"] = ["demo", str(time_process(*RELIGHTBENCH, "demo", directory / "demo")), ""]
    print(
        format_text_table(["Command", "Usual size", "Ten times"], list(rows.values())),
        end="\n\n",
        flush=True,
    )


def time_leaderboard(directory: Path, pairs_directory: Path | None) -> None:
    """Time a leaderboard of sixty track 1 zips, three of them incomplete, and then a rerun."""
    truth, submissions = write_pairs(directory, pairs_directory, 45, 1024, submission_count=60)
    (uploads := directory / "zips").mkdir()
    for number, submission in enumerate(submissions):
        paths = sorted(submission.iterdir())
        with zipfile.ZipFile(uploads / f"{submission.name}.zip", "w") as archive:
            for path in paths[1:] if number < 3 else paths:
                archive.write(path, path.name)
        shutil.rmtree(submission)
    command = [*RELIGHTBENCH, "leaderboard", uploads, "--track", 1, "--truth", truth]
    first, rerun = (time_process(*command, "--out", directory / "board") for _ in range(2))
    ranked_count = sum(line[:1].isdigit() for line in first.output.splitlines())
    if rerun.output != first.output or ranked_count != 57:
        raise SystemExit(f"the leaderboards are not as expected:\n{first.output}\n{rerun.output}")
    row = ["60 zips, 3 incomplete", str(first), str(rerun), f"{first.seconds / rerun.seconds:.0f}x"]
    headings = ["Leaderboard", "First run", "Rerun", "Ratio"]
    print(format_text_table(headings, [row]), end="\n\n", flush=True)
