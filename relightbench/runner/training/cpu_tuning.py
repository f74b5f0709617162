"""Process-wide changes that speed up training on a CPU, and are undone afterwards."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MIN_ELEMENT_COUNT = 2**18
_MIN_CHANNEL_COUNT = 32
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
# The values at which glibc's own tuning settles in a program with large arrays.
_MALLOC_DEFAULTS = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc keep freed tensors' memory. Otherwise each step faults in every page again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for parameter, value in _MALLOC_DEFAULTS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def _is_planar_faster(gradient: Tensor, inputs: Tensor, weight: Tensor, stride: list[int]) -> bool:
    """In float32, oneDNN computes a large layer's weight gradient up to 3x as fast from NCHW.

    That includes the conversion. With AVX-512 it holds only for strided layers; in bf16, for none.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    return (
        (capability == "AVX2" or (capability == "AVX512" and max(stride) > 1))
        and weight.dtype == torch.float32
        and weight.is_contiguous(memory_format=torch.channels_last)
        and weight.shape[-1] > 1
        and min(weight.shape[:2]) >= _MIN_CHANNEL_COUNT
        and max(gradient.numel(), inputs.numel()) >= _MIN_ELEMENT_COUNT
    )


@contextmanager
def use_planar_weight_gradients() -> Iterator[None]:
    """Compute this thread's convolution weight gradients from NCHW, where that is faster.

    It wraps torch's CPU kernel, because a dispatch mode would break `torch.cond` and compiled code.
    """
    kernel: Any = torch.library.get_kernel("aten::convolution_backward", "CPU")
    thread_id = threading.get_ident()

    def compute_gradients(keys: Any, *arguments: Any) -> Any:
        gradient, inputs, weight, *options, (needs_inputs, needs_weight, needs_bias) = arguments
        if not (
            threading.get_ident() == thread_id
            and needs_weight
            and _is_planar_faster(gradient, inputs, weight, options[1])
        ):
            return kernel.call_boxed(keys, *arguments)
        # Only the weight's shape and layout are read, so its values need no copy.
        planar = gradient.contiguous(), inputs.contiguous(), weight.new_empty(weight.shape)
        _, weight_gradient, bias_gradient = kernel.call_boxed(
            keys, *planar, *options, [False, True, needs_bias]
        )
        input_gradient = None
        if needs_inputs:
            input_gradient = kernel.call_boxed(keys, *arguments[:-1], [True, False, False])[0]
        return input_gradient, torch.empty_like(weight).copy_(weight_gradient), bias_gradient

    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution_backward", compute_gradients, "CPU", with_keyset=True)
    try:
        yield
    finally:
        del library  # Its finaliser unregisters the kernel.


@contextmanager
def tune_cpu_training() -> Iterator[None]:
    with retain_freed_memory(), use_planar_weight_gradients():
        yield
