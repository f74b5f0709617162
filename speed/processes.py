"""Times whole processes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

RELIGHTBENCH = (sys.executable, "-m", "relightbench")

# A child's peak memory starts at its parent's, so a small intermediate process launches it.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print("\\n", usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=sys.stderr)
sys.exit(code)
"""


@dataclass(frozen=True)
class Timing:
    """A process's wall time, CPU time, peak memory and output."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def take_median_timing(measure: Callable[[], Timing]) -> Timing:
    """Return the median by wall time of three calls of `measure`."""
    return sorted((measure() for _ in range(3)), key=lambda timing: timing.seconds)[1]


def time_process(*command: object) -> Timing:
    """Run `command`, and exit with its error output if it fails."""
    # An inherited override of OpenBLAS's choice of kernel would measure an older processor.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")
    }
    if core_type := os.environ.get("SPEED_OPENBLAS_CORETYPE"):
        environment["OPENBLAS_CORETYPE"] = core_type
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)],
        capture_output=True,
        text=True,
        env=environment,
        check=False,
    )
    seconds = time.perf_counter() - start_time
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{process.stderr[-3000:]}")
    cpu_seconds, peak_memory = map(float, process.stderr.split()[-2:])
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return Timing(seconds, cpu_seconds, peak_memory * bytes_per_unit / 1e6, process.stdout)
