"""Full-resolution images stored as compressed tiles, so that a crop decodes only its own tiles."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from relightbench.io import storage

_TILE_SIDE = 128
_CHECKSUM_SIZE = 4


def _encode_tile(tile: NDArray[Any]) -> bytes:
    """Deflate the differences of vertically adjacent bytes. zlib's format has a checksum."""
    rows = np.ascontiguousarray(tile).reshape(len(tile), -1).view(np.uint8)
    return bytes(imagecodecs.deflate_encode(imagecodecs.delta_encode(rows, axis=0), level=1))


def save_tiles(path: Path, image: NDArray[Any]) -> None:
    """Write an H x W x C array as a header line, its checksum, and the tiles in row-major order."""
    tiles = [
        _encode_tile(image[top : top + _TILE_SIDE, left : left + _TILE_SIDE])
        for top in range(0, image.shape[0], _TILE_SIDE)
        for left in range(0, image.shape[1], _TILE_SIDE)
    ]
    offsets = [0, *accumulate(map(len, tiles))]
    header = f"{json.dumps([image.shape, image.dtype.str, offsets])}\n".encode()
    storage.write_file(
        path, b"".join([header, zlib.crc32(header).to_bytes(_CHECKSUM_SIZE), *tiles])
    )


class TiledImage:
    """An H x W x C array that is read on demand, by `image[top:bottom, left:right]` or NumPy.

    Args:
        path: The file of `save_tiles`. If it is missing or corrupt, it is written again.
        compute_image: Returns the content of that file.
    """

    ndim = 3

    def __init__(self, path: Path, compute_image: Callable[[], NDArray[Any]]) -> None:
        self._path = path
        self._compute_image = compute_image
        try:
            self._read_header()
        except (OSError, ValueError):
            self._rebuild_file()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:, :], dtype)

    def __getitem__(self, region: tuple[slice, slice]) -> NDArray[Any]:
        rows, columns = (range(self.shape[axis])[region[axis]] for axis in (0, 1))
        with suppress(OSError, ValueError, imagecodecs.DeflateError):
            return self._read_region(rows, columns)
        self._rebuild_file()
        return self._read_region(rows, columns)

    def _rebuild_file(self) -> None:
        save_tiles(self._path, self._compute_image())
        self._read_header()

    def _read_header(self) -> None:
        with self._path.open("rb") as file:
            header = file.readline()
            if file.read(_CHECKSUM_SIZE) != zlib.crc32(header).to_bytes(_CHECKSUM_SIZE):
                raise ValueError(f"the header of {self._path} is corrupt")
            self._data_offset = file.tell()
        shape, dtype, self._offsets = json.loads(header)
        self.shape: tuple[int, ...] = tuple(shape)
        self.dtype = np.dtype(dtype)

    def _read_region(self, rows: range, columns: range) -> NDArray[Any]:
        height, width, channel_count = self.shape
        tiles_per_row = -(-width // _TILE_SIDE)
        tops, lefts = (
            range(span.start - span.start % _TILE_SIDE, span.stop, _TILE_SIDE)
            for span in (rows, columns)
        )
        canvas_shape = len(tops) * _TILE_SIDE, len(lefts) * _TILE_SIDE, channel_count
        canvas = np.empty(canvas_shape, self.dtype)
        with self._path.open("rb", buffering=0) as file:
            for top in tops:
                for left in lefts:
                    index = top // _TILE_SIDE * tiles_per_row + left // _TILE_SIDE
                    start, end = self._offsets[index : index + 2]
                    file.seek(self._data_offset + start)
                    target = canvas[top - tops.start :, left - lefts.start :]
                    tile_height = min(_TILE_SIDE, height - top)
                    tile_width = min(_TILE_SIDE, width - left)
                    _decode_tile(file.read(end - start), target[:tile_height, :tile_width])
        region = canvas[rows.start - tops.start :, columns.start - lefts.start :]
        return region[: len(rows), : len(columns)]


def _decode_tile(content: bytes, target: NDArray[Any]) -> None:
    content = imagecodecs.deflate_decode(content, out=target.nbytes)
    rows = imagecodecs.delta_decode(
        np.frombuffer(content, np.uint8).reshape(len(target), -1), axis=0
    )
    target[:] = rows.view(target.dtype).reshape(target.shape)
