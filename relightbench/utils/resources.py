"""The CPUs, memory and devices that this process may use."""

import math
import os
import sys
from pathlib import Path

import psutil

from relightbench.errors import RelightbenchError

DEVICES = ("auto", "cpu", "cuda", "mps")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",
    "out of memory",
    "Insufficient memory",
    "start new thread",
)


def _read_cgroup_limits(*file_names: str) -> list[list[int]]:
    """Return the integers in `file_names`, for each enclosing cgroup that sets them."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return []
    limits = []
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        group = Path(group_name.lstrip("/"))
        for directory in (group, *group.parents):
            paths = [CGROUP_ROOT / controllers / directory / name for name in file_names]
            values = [word for path in paths if path.exists() for word in path.read_text().split()]
            if values and all(value.isdigit() for value in values):
                limits.append([int(value) for value in values])
    return limits


def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quotas allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _read_cgroup_limits("cpu.max")
    quotas += _read_cgroup_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([count or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def get_available_memory() -> int:
    """Return the available memory in bytes, capped by the cgroup limits."""
    limits = _read_cgroup_limits("memory.max") + _read_cgroup_limits("memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def get_descriptor_limit() -> int:
    """Return how many files this process may have open."""
    if sys.platform == "win32":
        return 512
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def get_default_worker_count(bytes_per_worker: int = 1) -> int:
    """Return one worker per CPU, or as many as fit in two thirds of the available memory."""
    return max(1, min(get_cpu_count(), get_available_memory() * 2 // 3 // bytes_per_worker))


def select_device(device: str) -> str:
    """Return the torch device type for `device`; `auto` is `cuda` if available, else `cpu`.

    Raises:
        RelightbenchError: `device` is not one of `DEVICES`, or is not available.
    """
    if device not in DEVICES:
        raise RelightbenchError(
            f"device must be one of {', '.join(DEVICES)}, got {device!r}; CUDA_VISIBLE_DEVICES "
            "selects among several GPUs"
        )
    import torch

    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not getattr(torch, device).is_available():
        raise RelightbenchError(f"torch finds no {device} device here; use --device cpu")
    return device


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation; torch and OpenCV raise generic types."""
    return isinstance(error, MemoryError) or any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )
