"""Finds the incomplete frames that an interrupt left in the output of renderers 1 and 2.

Such a file is a valid PNG in which some blocks of 16 x 16 pixels lack their direct light.
"""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from relightbench.benchmarks.vidit.root import ViditRoot
from relightbench.benchmarks.vidit.status import get_store_status
from relightbench.data.cases import DepthMap, Picture
from relightbench.data.maintenance import DataStatus
from relightbench.data.root import BenchmarkData
from relightbench.errors import RelightbenchError
from relightbench.io import depth, images
from relightbench.io.files import File, list_files
from relightbench.synthetic.dataset import RENDERER, read_secret
from relightbench.synthetic.meshes import Array
from relightbench.synthetic.plans import create_outdoor_plan
from relightbench.synthetic.workers import run_render_tasks
from relightbench.utils.parallel import map_in_threads

# From this version on, a seed gives the same scenes, which differ only in sampling noise.
_FIRST_REPRODUCIBLE_RENDERER = 2
_BLOCK_SIZE = 16
_MAX_LEVEL_DIFFERENCE = 12  # in the mean of a block, out of 255
_MAX_SKY_DIFFERENCE = 0.5  # in the fraction of a block that has depth 1


def verify_data(root: BenchmarkData, progress: bool = False) -> DataStatus:
    """Decode every file of `root`, and check rendered scenes for incomplete frames.

    Args:
        root: The data of any benchmark.
        progress: Whether to show a progress bar.

    Returns:
        The status, in which incomplete frames count as damaged files.
    """
    if not isinstance(root, ViditRoot) or not (settings := root.store.render):
        return root.get_status(verify=True)
    directory = root.store.path
    if settings["renderer"] < _FIRST_REPRODUCIBLE_RENDERER:
        incomplete = _find_black_blocks(directory)
    elif settings["renderer"] <= RENDERER:
        incomplete = _compare_with_new_render(directory, settings, progress)
    else:
        incomplete = set()
    status = get_store_status(root.store, verify=True, damaged_paths=incomplete)
    if status.repair_commands and settings["renderer"] != RENDERER:
        remedy = "render into a new directory: this release cannot repair the output of renderer"
        return replace(status, repair_commands=[f"{remedy} {settings['renderer']}"])
    return status


def _compare_with_new_render(directory: Path, settings: dict[str, int], progress: bool) -> set[str]:
    validation_count = settings["scenes"] - settings["training_scenes"]
    plan = create_outdoor_plan(
        settings["scenes"], validation_count, settings["seed"], read_secret(directory)
    )
    incomplete = set()

    def compare_file(path: str, expected: bytes) -> None:
        if not _matches(File(directory, path), expected):
            incomplete.add(path)

    run_render_tasks(
        plan.create_tasks(settings["size"], lambda path: (directory / path).is_file()),
        compare_file,
        pixel_count=settings["size"] ** 2,
        progress_label="Rendering again to compare" if progress else None,
    )
    return incomplete


def _matches(file: File, expected_content: bytes) -> bool:
    actual: Array
    expected: Array
    try:
        if file.suffix == ".npy":
            actual = DepthMap(file).read() == 1
            expected = depth.decode_depth(expected_content) == 1
            tolerance = _MAX_SKY_DIFFERENCE
        else:
            actual = Picture(file).read()
            expected = images.decode_image(expected_content).pixels
            tolerance = _MAX_LEVEL_DIFFERENCE
    except RelightbenchError:
        return False
    if actual.shape != expected.shape:
        return False
    block_count = len(actual) // _BLOCK_SIZE
    differences = cv2.resize(
        actual.astype(np.float32) - expected,
        (block_count, block_count),
        interpolation=cv2.INTER_AREA,
    )
    return bool(np.abs(differences).max() <= tolerance)


def _find_black_blocks(directory: Path) -> set[str]:
    files = [file for file in list_files(directory) if file.suffix == ".png"]
    verdicts = map_in_threads(_has_black_block, files)
    return {file.path for file, verdict in zip(files, verdicts, strict=True) if verdict}


def _has_black_block(file: File) -> bool:
    """Return whether the image is black, or has a black block that cuts off a lit surface.

    Renderer 1 had no indirect light, so a block that it did not render is black.
    """
    try:
        brightness = Picture(file).read().max(axis=2)
    except RelightbenchError:
        return True
    if not brightness.any():
        return True
    for rotated in (np.rot90(_pad_to_blocks(brightness), turns) for turns in range(4)):
        count = len(rotated) // _BLOCK_SIZE
        blocks = rotated.reshape(count, _BLOCK_SIZE, count, _BLOCK_SIZE).transpose(0, 2, 1, 3)
        is_black = ~blocks[1:].any(axis=(2, 3))
        edge, inner = blocks[:-1, :, -1], blocks[:-1, :, -2]
        # A real boundary is antialiased and seldom follows the block grid for half of a block.
        is_cut = ((edge > 2 * _MAX_LEVEL_DIFFERENCE) & (edge > 0.9 * inner)).mean(axis=2) > 0.5
        if (is_black & is_cut).any():
            return True
    return False


def _pad_to_blocks(values: Array) -> Array:
    side = -(-max(values.shape) // _BLOCK_SIZE) * _BLOCK_SIZE
    return np.pad(values, [(0, side - length) for length in values.shape], mode="edge")
