"""The command line of the benchmarks: `python -m speed [PARTS]`."""

import os
import sys
import tempfile
from pathlib import Path

import click

from relightbench.errors import RelightbenchError
from relightbench.metrics.lpips.weights import find_weights_file
from speed import benchmarks, commands, gpu_scoring, scoring
from speed.processes import time_process
from speed.seeded_weights import write_seeded_weights

CPU_PARTS = ("checks", "scoring", "training", "benchmarks", "functions", "commands", "organiser")
GPU_PARTS = ("checks", "gpu-scoring", "training")
# Each library's own switch for running as on a processor that has nothing beyond AVX2.
_AVX2_ENVIRONMENT = {
    "SPEED_OPENBLAS_CORETYPE": "Haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENCV_CPU_DISABLE": "AVX512-SKX",
}
_EXISTING_PATH = click.Path(exists=True, path_type=Path)


def _find_or_create_weights(directory: Path) -> Path:
    try:
        return find_weights_file("alex").resolve()
    except (RelightbenchError, OSError):
        print("AlexNet's weights are unavailable, so both sides use seeded ones.", flush=True)
        return write_seeded_weights(directory)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(sorted({*CPU_PARTS, *GPU_PARTS})))
@click.option(
    "--pairs",
    "pairs_directory",
    type=_EXISTING_PATH,
    help="A directory with input/ and truth/ to derive the pairs from [default: generated pairs].",
)
@click.option("--data", type=_EXISTING_PATH, help="A data root to train on [default: rendered].")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--avx2", is_flag=True, help="Restrict every library to AVX2, on both sides.")
@click.option(
    "--scale",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    help="Multiply the image counts of the scoring parts, for a trial run.",
)
@click.option(
    "--benchmark",
    "benchmark_names",
    multiple=True,
    type=click.Choice(list(benchmarks.BENCHMARKS)),
    help="Limit the part `benchmarks` to this one; repeatable.",
)
@click.option(
    "--submissions",
    "submission_count",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="The larger job of the part `benchmarks`; 1 skips it.",
)
def main(
    parts: tuple[str, ...],
    pairs_directory: Path | None,
    data: Path | None,
    device: str,
    avx2: bool,
    scale: float,
    benchmark_names: tuple[str, ...],
    submission_count: int,
) -> None:
    """Print speed ratios and peak memory, for all PARTS that suit the device unless some are named.

    With --device cuda, the parts are checks, gpu-scoring and training.
    """
    parts = parts or (GPU_PARTS if device == "cuda" else CPU_PARTS)
    if avx2:
        os.environ.update(_AVX2_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["RELIGHTBENCH_HOME"] = str(root / "home")
        os.environ["NUMBA_CACHE_DIR"] = str(root / "kernels")
        weights = _find_or_create_weights(root)
        os.environ["RELIGHTBENCH_LPIPS_WEIGHTS"] = str(weights)
        workload = scoring.Workload(weights, pairs_directory, scale)
        if "checks" in parts:
            from speed import checks

            checks.check_device(root / "checks", device)
        if "scoring" in parts:
            scoring.time_scoring(root / "scoring", workload)
        if "gpu-scoring" in parts:
            gpu_scoring.time_gpu_scoring(root / "gpu-scoring", workload, device)
        if "benchmarks" in parts:
            benchmarks.time_benchmarks(
                root / "benchmarks", workload, benchmark_names, submission_count
            )
        if "training" in parts:
            from speed import training

            training.time_training(root / "training", device, data)
        if "functions" in parts:
            print(time_process(sys.executable, "-m", "speed.functions", weights).output)
        if "commands" in parts:
            commands.time_commands(root / "commands", pairs_directory)
        if "organiser" in parts:
            commands.time_leaderboard(root / "organiser", pairs_directory)


main()
