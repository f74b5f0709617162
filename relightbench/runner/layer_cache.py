"""One decoded image for each scene, of any sizes, in a memory-mapped file with a checksum."""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.io import storage
from relightbench.utils.parallel import map_in_threads

Layer = Callable[[int], NDArray[Any]]  # a scene's index -> one H x W x C image of it
_CHUNK_SCENE_COUNT = 64  # decoded before they are written


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def load_layer(path: Path) -> Layer | None:
    """Return the layer that `save_layer` wrote, or None if `path` is missing or corrupt."""
    with suppress(OSError):
        index = json.loads(storage.read_cache_file(path.with_suffix(".index")) or "{}")
        if index and index["checksum"] == _compute_checksum(path):
            values = np.asarray(np.memmap(path, index["type"], "r"))
            shapes = index["shapes"]
            offsets = np.cumsum([0, *map(math.prod, shapes)])
            return lambda scene: values[offsets[scene] : offsets[scene + 1]].reshape(shapes[scene])
    return None


@contextmanager
def disable_opencv_threads() -> Iterator[None]:
    """Make OpenCV deterministic: exposure fusion sums in the order in which threads finish."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


def save_layer(path: Path, layer: Layer, scene_count: int) -> None:
    shapes = []
    checksum = 0
    # Not through a memory map: a full disk kills its writer, and Windows cannot rename it.
    with (
        disable_opencv_threads(),
        storage.stage_output(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        for start in range(0, scene_count, _CHUNK_SCENE_COUNT):
            scenes = range(start, min(start + _CHUNK_SCENE_COUNT, scene_count))
            for image in map_in_threads(layer, scenes):
                shapes.append(image.shape)
                file.write(content := image.tobytes())
                checksum = zlib.crc32(content, checksum)
    index = {"checksum": checksum, "type": image.dtype.str, "shapes": shapes}
    storage.write_cache_file(path.with_suffix(".index"), json.dumps(index).encode())
