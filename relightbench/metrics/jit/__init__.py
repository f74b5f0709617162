"""Compiles the CPU kernels with Numba, which is imported only when the first kernel is called.

A kernel receives all of its arrays, and uses only loops and arithmetic: Numba would also compile
each NumPy call in it, which slows the first call. Indices are unsigned where Numba's check for
negative indices would prevent vectorisation.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

CACHE_LINE_BYTES = 64

# Sums may be reordered and fused so that loops vectorise; no operation is approximated.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

_lock = threading.Lock()
_unregistered_helpers: list[Callable[..., Any]] = []


def _create_dispatcher(function: Callable[..., Any]) -> Any:
    import numba
    from numba.extending import register_jitable

    from relightbench.metrics.jit.cache import ChecksummedCache

    while _unregistered_helpers:
        register_jitable(forceinline=True, **_OPTIONS)(_unregistered_helpers.pop())
    options: dict[str, Any] = _OPTIONS | {"nogil": True, "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(**options)(function)
    with suppress(RuntimeError):  # Numba found no writable cache directory.
        dispatcher._cache = ChecksummedCache(function)  # type: ignore[no-untyped-call]
    return dispatcher


class _LazyKernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dispatcher: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._dispatcher is None:
            with _lock:
                self._dispatcher = self._dispatcher or _create_dispatcher(self._function)
        return self._dispatcher(*arguments)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` to compile on first use, cache on disk, and release the GIL."""
    return cast(Function, _LazyKernel(function))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, which remains an ordinary Python function too."""
    _unregistered_helpers.append(function)
    return function


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array that starts on a cache line."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[offset : offset + byte_count].view(dtype).reshape(shape)


def flatten_rows(image: NDArray[Any]) -> NDArray[Any]:
    """Reshape H x W x C to H x WC, copying a read-only or strided array to avoid recompiling."""
    return np.require(image, requirements=["C", "W"]).reshape(len(image), -1)
