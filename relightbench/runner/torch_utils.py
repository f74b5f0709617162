"""Process-wide torch settings that training and prediction change temporarily."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from relightbench.utils.resources import get_cpu_count


@cache
def has_bf16(device: str) -> bool:
    """Return whether the device type has bf16 instructions. Emulation is slower than float32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device != "cpu" or os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2"):
        return False
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def enable_determinism(deterministic: bool = True) -> Iterator[None]:
    """Use deterministic kernels on the available cores, and restore the caller's state on exit."""
    flags: Any = torch.utils.deterministic
    thread_count = torch.get_num_threads()
    fills_memory = flags.fill_uninitialized_memory
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_num_threads(min(thread_count, get_cpu_count()))
    # The public setters also import Inductor, which takes over a second.
    torch._C._set_deterministic_algorithms(deterministic, warn_only=True)
    flags.fill_uninitialized_memory = False  # a debugging aid that costs a pass over each tensor
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(thread_count)
        torch._C._set_deterministic_algorithms(was_deterministic, warn_only=warned_only)
        flags.fill_uninitialized_memory = fills_memory


def time_call[T](function: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """Return the result of `function`, and its seconds including the work queued on `device`."""
    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    start = time.perf_counter()
    result = function()
    synchronize()
    return result, time.perf_counter() - start
