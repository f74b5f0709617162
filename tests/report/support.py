"""Helpers that the tests of tables share."""

import csv
import subprocess
from dataclasses import replace

import numpy as np

from relightbench import Result
from relightbench.scoring.results import aggregate_scores

COST = {
    "parameters": 1_230_000,
    "flops": 8e9,
    "peak_bytes": 50e6,
    "size": [1024, 1024],
    "flops_size": [256, 256],
    "seconds": 0.02,
    "hardware": "H100",
}


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def run_program(directory, *command):
    """Run `command` in `directory`, and return its standard output."""
    process = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-2000:]
    return process.stdout


def create_result(method, level, seed=0, benchmark="aim2020-1", training=None, **fields):
    """Return a trained method's result on twelve scenes, whose mean PSNR is `level` + 1.375."""
    noise = np.random.default_rng([seed, len(method)]).normal(0, 0.01, 12)
    noise -= noise.mean()
    items = [
        {"name": f"s{index}", "psnr": level + index / 4 + noise[index], "ssim": level / 40}
        for index in range(12)
    ]
    default_training = {"method": method, "name": method, "seed": seed, "preset": "paper"}
    default_training |= {"parameters": 1_230_000, "training_set": "VIDIT, 300 scenes, 1 light"}
    result = Result(
        name=f"{method}-seed{seed}",
        track=1,
        signature=f"relightbench|benchmark:{benchmark}|truth:{benchmark}|ssim:gaussian",
        scores=aggregate_scores(items),
        items=items,
        split="validation",
        benchmark=benchmark,
        ranked_by="psnr",
        training=default_training | (training or {}),
        cost=COST,
    )
    return replace(result, **fields)


def write_run(directory, method, *levels, **options):
    """Write `create_result` for a seed at each of `levels`, and return their parent directory."""
    for seed, level in enumerate(levels):
        create_result(method, level, seed, **options).write(directory / method / f"seed{seed}")
    return directory / method


def read_markdown_rows(path):
    """Return the cells of each line of the table in `path`, without the rule."""
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if line[:1] == "|"]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines[:1] + lines[2:]]
