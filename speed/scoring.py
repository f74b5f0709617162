"""Times `relightbench evaluate` on a CPU against the peer script, as whole processes."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from relightbench.io import storage
from speed.pairs import PILLOW_COMPRESSION, write_pairs
from speed.processes import RELIGHTBENCH, Timing, take_median_timing, time_process
from speed.seeded_weights import SEEDED_WEIGHTS_NAME

TOLERANCE = 1e-5
Pair = tuple[str, Path, Path]  # a case's name, prediction and truth
Items = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Workload:
    """The inputs that the scoring parts share."""

    weights: Path
    pairs_directory: Path | None
    scale: float

    def scale_count(self, count: int) -> int:
        """Return the number of images that stands for `count` in this run."""
        return max(2, round(count * self.scale))

    def time_evaluate(self, *arguments: object, device: str = "cpu") -> Timing:
        """Time `relightbench evaluate`, with JSON output."""
        is_seeded = self.weights.name == SEEDED_WEIGHTS_NAME
        program = (sys.executable, "-m", "speed.seeded_weights") if is_seeded else RELIGHTBENCH
        options = ("--device", device, "--lpips-weights", self.weights, "--format", "json")
        return time_process(*program, "evaluate", *arguments, *options)

    def time_first_call(self, *arguments: object) -> Timing:
        """Time `relightbench evaluate` after removing every cache."""
        for variable in ("RELIGHTBENCH_HOME", "NUMBA_CACHE_DIR"):  # `python -m speed` sets both.
            storage.remove_path(Path(os.environ[variable]))
        return self.time_evaluate(*arguments)

    def time_peer(
        self, pairs: Sequence[Pair], protocol: str = "pairs", device: str | None = None
    ) -> Timing:
        """Time the loop over scikit-image, or the batched script if `device` is given."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "pairs.json"
            path.write_text(json.dumps(pairs, default=str))
            module = "speed.batched_peer" if device else "speed.peer"
            command = [sys.executable, "-m", module, protocol, self.weights, path]
            return time_process(*command, *([device] if device else []))


def list_pairs(submission: Path, truth_directory: Path) -> list[Pair]:
    """Return the pairs of two directories whose files have the same names."""
    paths = sorted(truth_directory.glob("*.png"))
    return [(path.stem, submission / path.name, path) for path in paths]


def parse_items(timing: Timing) -> Items:
    """Return the first submission's per-image values from the output of `evaluate`."""
    record = json.loads(timing.output)[0]
    return {item["name"]: {key: item[key] for key in record["scores"]} for item in record["items"]}


def compute_gaps(expected: Items, actual: Items) -> dict[str, float]:
    """Return each metric's largest absolute difference over the items of `expected`."""
    keys = next(iter(expected.values()))
    return {
        key: max(abs(values[key] - actual[name][key]) for name, values in expected.items())
        for key in keys
    }


def print_row(cells: Iterable[str]) -> None:
    """Print one table row at once, so that a run that is cut short keeps its results."""
    name, *values = cells
    print(f"{name:<48}" + "".join(f"{value:>30}" for value in values), flush=True)


def print_comparison(name: str, peer: Timing, ours: Timing, image_count: int) -> None:
    """Print a row for `image_count` images, scaling the peer's loop if it scored fewer."""
    record = json.loads(peer.output)
    gap = max(compute_gaps(record["items"], parse_items(ours)).values())
    if not gap <= TOLERANCE:
        raise SystemExit(f"{name}: the scores differ from the peer's by up to {gap}")
    extra_count = image_count - len(record["items"])
    seconds = peer.seconds + extra_count * record["seconds_per_pair"]
    label = " (scaled)" if extra_count else ""
    peer_cell = f"{seconds:.2f} s{label}, {peer.megabytes:.0f} MB"
    print_row([name, peer_cell, str(ours), f"{seconds / ours.seconds:.1f}x, gap {gap:.0e}"])


def _time_other_size(directory: Path, workload: Workload, count: int, side: int) -> None:
    truth, (submission,) = write_pairs(
        directory, workload.pairs_directory, count, side, compression=PILLOW_COMPRESSION
    )
    peer = workload.time_peer(list_pairs(submission, truth))
    arguments = [submission, "--benchmark", "pairs", "--truth", truth]
    ours = take_median_timing(lambda: workload.time_evaluate(*arguments))
    print_comparison(f"{count} pairs at {side}", peer, ours, count)


def time_scoring(directory: Path, workload: Workload) -> None:
    """Print the ratios for one and ten submissions at 1024, the first call, and other sizes."""
    count = workload.scale_count(45)
    truth, submissions = write_pairs(
        directory / "1024",
        workload.pairs_directory,
        count,
        side=1024,
        submission_count=10,
        compression=PILLOW_COMPRESSION,
    )
    pairs = list_pairs(submissions[0], truth)
    options = ["--track", 1, "--truth", truth]
    workload.time_peer(pairs[:1])  # The page cache then holds the libraries.
    print_row(["Scoring", "Peer", "relightbench", "Ratio"])
    peer = workload.time_peer(pairs)
    first = take_median_timing(lambda: workload.time_first_call(submissions[0], *options))
    print_comparison(f"{count} pairs at 1024, on the first call ever", peer, first, count)
    later = take_median_timing(lambda: workload.time_evaluate(submissions[0], *options))
    print_comparison(f"{count} pairs at 1024", peer, later, count)
    ten = workload.time_evaluate(*submissions, *options)
    print_comparison(f"Ten submissions of {count} at 1024", peer, ten, 10 * count)
    for image_count, side in ((750, 224), (90, 701)):
        _time_other_size(directory / str(side), workload, workload.scale_count(image_count), side)
    print(flush=True)
