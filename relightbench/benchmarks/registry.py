"""Finds benchmarks, built-in ones included, by entry point or as `module:NAME`."""

from dataclasses import replace

from relightbench.data.benchmark import Benchmark, get_task
from relightbench.data.cases import Split
from relightbench.data.root import open_benchmark_data
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError
from relightbench.io.storage import PathLike
from relightbench.utils import plugins

ENTRY_POINT_GROUP = "relightbench.benchmarks"


def list_benchmark_names() -> list[str]:
    """Return the sorted names of the installed benchmarks."""
    return sorted(plugins.get_entry_points(ENTRY_POINT_GROUP).names)


def get_track_benchmark_name(track: int) -> str:
    """Return the benchmark name of AIM 2020's `track`, which must be 1, 2 or 3."""
    return f"aim2020-{get_task(track).number}"


def find_benchmark(name: str | Benchmark | None = None, track: int | None = None) -> Benchmark:
    """Return the benchmark that exactly one of the arguments selects.

    Args:
        name: An installed benchmark's name, `module:NAME`, or the benchmark itself.
        track: A track of AIM 2020.

    Raises:
        RelightbenchError: If both or neither are given, or there is no such benchmark.
    """
    if (name is None) == (track is None):
        raise RelightbenchError(
            "give either --track or --benchmark; `relightbench benchmarks` lists them"
        )
    if isinstance(name, Benchmark):
        return name
    name = name or get_track_benchmark_name(track or 0)
    benchmark = plugins.load_plugin(name, ENTRY_POINT_GROUP)
    if not isinstance(benchmark, Benchmark):
        raise RelightbenchError(f"{name} is not a relightbench.benchmarks.Benchmark")
    return replace(benchmark, import_path=name) if ":" in name else benchmark


def find_installed_benchmark(name: str) -> Benchmark | None:
    """Return the installed benchmark `name`, or None. Safe for names read from stored files.

    Unlike `find_benchmark`, it never imports `module:NAME`.
    """
    return find_benchmark(name) if name in list_benchmark_names() else None


class DataRoot:
    """A directory of benchmark data.

    Args:
        path: The directory. Defaults to `RELIGHTBENCH_DATA`, and then to the cache directory.
        progress: Whether downloads show progress bars.
    """

    def __init__(self, path: PathLike | None = None, progress: bool = False) -> None:
        self._user_path = path
        self._progress = progress
        self.path = open_benchmark_data(find_benchmark(track=1), path).path

    def scenes(
        self, track: int | None = None, *, benchmark: str | Benchmark | None = None
    ) -> Scenes:
        """Return the training images by scene name and light.

        Args:
            track: A track of AIM 2020. Defaults to 1 if `benchmark` is not given either.
            benchmark: A benchmark or its name.

        Raises:
            RelightbenchError: If the directory holds no complete training scene.
        """
        selected = find_benchmark(benchmark, track or (None if benchmark else 1))
        return open_benchmark_data(selected, self._user_path, self._progress).load_scenes()

    def split(
        self,
        track: int | None = None,
        name: PathLike | None = None,
        *,
        benchmark: str | Benchmark | None = None,
    ) -> Split:
        """Return the cases of a split, with their ground truth.

        The train split of a guided task on VIDIT is a small fixed sample: four triples for each
        scene, none with an N or E target. `RelightingDataset` draws from all triples.

        Args:
            track: A track of AIM 2020.
            name: A split's name or a manifest's path. Defaults to the benchmark's first split.
            benchmark: A benchmark or its name, in place of `track`.

        Raises:
            RelightbenchError: If the split is unknown, absent or incomplete.
        """
        selected = find_benchmark(benchmark, track)
        return open_benchmark_data(selected, self._user_path, self._progress).load_split(name)
