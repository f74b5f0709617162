"""Writes the inputs of splits apart from their ground truth, for entrants or a remote model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from relightbench.data.cases import (
    PRIVATE,
    SYNTHETIC,
    DepthMap,
    Picture,
    Split,
    merge_marks,
    read_split_mark,
)
from relightbench.data.root import BenchmarkData
from relightbench.data.truth import LABELS_FILE
from relightbench.errors import RelightbenchError
from relightbench.io import depth, images, storage
from relightbench.utils.parallel import map_in_threads

_Source = tuple[Picture | DepthMap, str]  # a file, and the mark that its copies get


def export_splits(
    splits: Sequence[tuple[BenchmarkData, Split]], output_directory: Path, progress: bool = False
) -> None:
    """Write inputs and guides to `entrants/`, and ground truth and labels to `organiser/`.

    Raises:
        RelightbenchError: If `output_directory` is not empty.
    """
    if not storage.is_empty_directory(output_directory):
        raise RelightbenchError(f"{output_directory} is not empty; export into a new directory")
    with storage.stage_output(output_directory.resolve()) as temporary_directory:
        destinations: dict[_Source, list[Path]] = defaultdict(list)
        for data, split in splits:
            mark = read_split_mark(split)
            if data.benchmark.private_splits:  # A competition's data is exported for another one.
                mark = merge_marks(mark, PRIVATE)
            for source, path in _iter_files(data, split, mark):
                destinations[source].append(temporary_directory / path)
            if any(case.light is not None or case.scene for case in split.cases):
                directory = Path("organiser", data.get_export_directory(split.name, "truth"))
                labels = data.benchmark.lighting.format_labels(split.cases, mark)
                storage.write_file(temporary_directory / directory / LABELS_FILE, labels)
        map_in_threads(
            lambda source: _write_copies(*source, destinations[source]),
            list(destinations),
            progress_label="Exporting" if progress else None,
        )


def _iter_files(data: BenchmarkData, split: Split, mark: str) -> Iterator[tuple[_Source, str]]:
    """Yield each file of `split` with its path in the export. `mark` is the ground truth's."""
    public_mark = SYNTHETIC if SYNTHETIC in mark else ""
    for case in split.cases:
        inputs = {"input": (case.input, case.depth), "guide": (case.guide, case.guide_depth)}
        for role, (picture, depth_map) in inputs.items():
            path = f"entrants/{data.get_export_directory(split.name, role)}/{case.name}"
            if picture:
                yield (picture, public_mark), f"{path}.png"
            if depth_map and data.benchmark.has_depth:
                yield (depth_map, ""), f"{path}.npy"
        for role, picture in {"truth": case.truth, "mask": case.mask}.items():
            if picture:
                directory = data.get_export_directory(split.name, role)
                yield (picture, mark), f"organiser/{directory}/{case.name}.png"


def _write_copies(source: Picture | DepthMap, mark: str, paths: Sequence[Path]) -> None:
    # Re-encoding drops any metadata that could name the light.
    if isinstance(source, Picture):
        content = images.encode_png(source.read(), mark)
    else:
        content = depth.encode_depth(source.read())
    for path in paths:
        storage.write_file(path, content)
