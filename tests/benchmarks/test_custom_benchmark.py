"""The benchmark that the documentation defines, from download to leaderboard."""

import re
import sys
from pathlib import Path

from tests.benchmarks.support import TRAINING_OPTIONS, create_png
from tests.support import ROOT, encode_zip, run_cli, serve_files


def create_archive(first_seed):
    members = {}
    for index in range(6):
        name = f"street{first_seed + index // 2}_{['dry', 'wet'][index % 2]}.png"
        for light, directory in enumerate(["night", "day"]):
            members[f"{directory}/{name}"] = create_png(first_seed + index, light, 32)
    return encode_zip(members)


def test_documented_benchmark_downloads_trains_and_ranks(tmp_path, monkeypatch):
    page = (ROOT / "docs/adding-a-benchmark.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(source.splitlines()) < 40
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_benchmark.py").write_text(source)
    options = ["--benchmark", "my_benchmark:NIGHTS"]
    with serve_files({"train.zip": create_archive(0), "test.zip": create_archive(50)}) as url:
        monkeypatch.setenv("RELIGHTBENCH_NIGHTS_URL", url)
        run_cli("data", "download", *options)
    run_cli("train-baseline", "unet", *options, *TRAINING_OPTIONS)
    (predictions,) = Path("runs").glob("unet-nights-quick*/predictions")
    assert "benchmark:nights" in run_cli("evaluate", predictions, *options).stdout
    output = run_cli("leaderboard", "runs", *options, "--out", "board").stdout
    for expected in ("unet", "copy", "3 scenes"):
        assert expected in output
    assert "weather,wet" in Path("board/breakdown.csv").read_text()
    assert "unet" in run_cli("leaderboard", "runs").stdout
