"""A challenge track on VIDIT as a benchmark."""

from typing import Any

from relightbench.benchmarks.vidit.lighting import VIDIT_LIGHTING
from relightbench.benchmarks.vidit.root import ViditRoot
from relightbench.data.benchmark import Benchmark, Task


def create_track(name: str, task: Task, side: int, **fields: Any) -> Benchmark:
    """Return a benchmark on square VIDIT images of `side` pixels, with further `fields`."""
    return Benchmark(
        name,
        task,
        splits=("validation", "train", "test"),
        ranked_by="loss" if task.estimates_light else "mps",
        splits_share_names=task.has_guide,
        size=(side, side),
        private_splits=("test",),
        licence="see github.com/majedelhelou/VIDIT",
        lighting=VIDIT_LIGHTING,
        data_class=ViditRoot,
        **fields,
    )
