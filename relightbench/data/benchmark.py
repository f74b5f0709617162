"""The three tasks, and the record that defines a benchmark."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from relightbench.data.cases import Case, ImageTransform
from relightbench.data.lighting import Lighting
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError


@dataclass(frozen=True)
class Task:
    """What a method receives and predicts.

    Attributes:
        number: The AIM 2020 track that poses this task. A method's `tracks` hold these numbers.
        description: A verb phrase for messages.
        inputs: The fields of a `Case` that a method receives.
        makes_images: Whether the prediction is an image.
    """

    number: int
    description: str
    inputs: tuple[str, ...]
    makes_images: bool = True

    @property
    def has_guide(self) -> bool:
        """Whether a guide image gives the target light."""
        return "guide" in self.inputs

    @property
    def has_fixed_target(self) -> bool:
        """Whether every input is relit to the same light."""
        return self.makes_images and not self.has_guide

    @property
    def estimates_light(self) -> bool:
        """Whether the prediction is a light and not an image."""
        return not self.makes_images


RELIGHT = Task(1, "relight to one fixed light", ("input",))
ESTIMATE = Task(2, "estimate the light", ("input",), makes_images=False)
GUIDED = Task(3, "relight to a guide image's light", ("input", "guide"))
TASKS = {task.number: task for task in (RELIGHT, ESTIMATE, GUIDED)}


def get_task(track: int) -> Task:
    """Return the task with the number `track`.

    Raises:
        RelightbenchError: If `track` is not 1, 2 or 3.
    """
    if track not in TASKS:
        raise RelightbenchError(f"track must be 1, 2 or 3, got {track!r}")
    return TASKS[track]


def list_no_cases(directory: Path, split: str) -> Iterable[Case]:
    """Return no cases: the default for a benchmark whose `data_class` lists them."""
    return ()


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A task, its data and its scoring protocol.

    Attributes:
        name: The value of `--benchmark`.
        task: `RELIGHT`, `ESTIMATE` or `GUIDED`.
        cases: Lists the cases of a split, given the data directory and the name of the split.
        splits: The names of the splits. The first is scored by default.
        archives: The URLs of each split's zips. Each is unpacked into a directory of its own name.
        metrics: The metrics that are computed by default.
        ranked_by: The metric that ranks entries.
        has_depth: Whether cases carry depth maps.
        size: The width and height at which all images are scored, or None if they differ.
        private_splits: The splits whose images and per-item values no report may show.
        protocol: A version of the cases and scores, which is part of every signature.
        title: The name in tables and messages.
        licence: The licence of the data.
        citation: The paper to cite.
        published: A CSV file of published rows.
        scenes: Loads the training scenes from the data directory, where each has many lights.
        lighting: What is known about the lights.
        data_class: A subclass of `BenchmarkData`, for data that `cases` cannot describe.
        import_path: `module:NAME`, if the benchmark was imported that way.
        track: The value of `--track`, for AIM 2020.
        alternative_tasks: Tasks that replace `task` when all cases have their inputs.
        transform: The preprocessing of images that are given as `--truth` or `--inputs`.
        splits_share_names: Whether the validation and test cases have the same names, so that a
            submission for one could be taken for the other.
    """

    name: str
    task: Task
    cases: Callable[[Path, str], Iterable[Case]] = list_no_cases
    splits: Sequence[str] = ("test", "train")
    archives: Mapping[str, Sequence[str]] = field(default_factory=dict)
    metrics: Sequence[str] = ("psnr", "ssim", "lpips")
    ranked_by: str = "mps"
    has_depth: bool = False
    size: tuple[int, int] | None = None
    private_splits: Sequence[str] = ()
    protocol: str = ""
    title: str = ""
    licence: str = "not stated"
    citation: str = ""
    published: Path | None = None
    scenes: Callable[[Path], Scenes] | None = None
    lighting: Lighting = field(default_factory=Lighting)
    data_class: type | None = None
    import_path: str = ""
    track: int | None = None
    alternative_tasks: Sequence[Task] = ()
    transform: ImageTransform | None = None
    splits_share_names: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        """The fields of a `Case` that a method may receive."""
        return (*self.task.inputs, "depth") if self.has_depth else self.task.inputs

    @property
    def cli_option(self) -> str:
        """The command-line option that selects this benchmark."""
        if self.track:
            return f"--track {self.track}"
        return f"--benchmark {self.import_path or self.name}"

    def select_task(self, cases: Sequence[Case]) -> "Benchmark":
        """Return this benchmark with the first alternative task whose inputs all `cases` have."""
        for task in self.alternative_tasks:
            if all(getattr(case, role) for case in cases for role in task.inputs):
                return replace(self, task=task)
        return self
