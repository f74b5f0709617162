"""Depth files: a `.npy` array, or NTIRE's pickled dictionary, which is parsed as data only."""

import io
import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.errors import RelightbenchError
from relightbench.io.images import MAX_PIXEL_COUNT, Size
from relightbench.io.pickles import PickleParser, Placeholder

Depth = NDArray[np.float32]  # H x W, from 0 to 1
_DEPTH_KEY = "normalized_depth"


class DepthError(RelightbenchError):
    """A file is not a usable depth map. The caller prefixes the message with the file's name."""


def _read_pickled_depth(stream: io.BytesIO) -> NDArray[Any]:
    (record,) = PickleParser().parse(stream).state[-1]
    array = record[_DEPTH_KEY]
    if not array.name.startswith("numpy."):
        raise DepthError(
            f"refers to {array.name}, so it could run code and was not loaded; save the depth as a "
            "plain array with numpy.save"
        )
    _, shape, stored_dtype, is_fortran, data = array.state
    if isinstance(data, Placeholder) and data.name == "_codecs.encode" and data.arguments:
        data = data.arguments[0]  # Pickle protocol 2, used up to NumPy 1.16, has no bytes type.
    if isinstance(data, str):
        data = data.encode("latin-1")
    dtype = np.dtype(stored_dtype.state[1] + stored_dtype.arguments[0])  # byte order, type code
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def decode_depth(data: bytes) -> Depth:
    """Return the H x W depth map in the `.npy` file content `data`.

    Raises:
        DepthError: `data` is damaged, too large, not two-dimensional, or not within [0, 1].
    """
    try:
        stream = io.BytesIO(data)
        major_version, _ = np.lib.format.read_magic(stream)
        if major_version == 1:
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        if math.prod(shape) > MAX_PIXEL_COUNT:
            raise DepthError("is over the limit of 64 megapixels")
        values = _read_pickled_depth(stream) if dtype.hasobject else np.load(io.BytesIO(data))
        depth = np.array(np.squeeze(values), np.float32, order="C")
    except DepthError:
        raise
    except Exception as error:  # An unexpected structure can raise any type.
        raise DepthError(
            f"is damaged, or is neither an array nor a dictionary with {_DEPTH_KEY!r} saved by "
            "numpy.save"
        ) from error
    if depth.ndim != 2 or not depth.size or not -0.01 <= depth.min() <= depth.max() <= 1.01:
        raise DepthError("is not a two-dimensional array of values from 0 to 1; scale it to those")
    return depth


def encode_depth(depth: Depth) -> bytes:
    """Return the content of a `.npy` file that holds `depth`."""
    buffer = io.BytesIO()
    np.save(buffer, depth)
    return buffer.getvalue()


def resize_depth(depth: Depth, size: Size) -> Depth:
    """Resize `depth` to `size` (width, height) by area averaging."""
    return np.asarray(cv2.resize(depth, size, interpolation=cv2.INTER_AREA), np.float32)
