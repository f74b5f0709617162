"""Forces torch to compute in IEEE float32. This module does not import Numba."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def _set_ieee_flags(restore: ExitStack) -> None:
    """Disable TF32 and bf16 kernels, and push onto `restore` what undoes each change."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # torch 2.16 starts cuDNN's flags in a "default" state that no public setter accepts.
    if hasattr(backends, "_get_fp32_precision_state"):
        restore.callback(backends._set_fp32_precision_state, backends._get_fp32_precision_state())
    # A flag without a value of its own reads as its parent's, so parents are cleared first.
    owners = [backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul]
    owners += [mkldnn.conv, mkldnn.rnn, mkldnn.matmul]
    for owner in owners:
        restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        owner.fp32_precision = "none"
    # The legacy flags must agree with those above, or `cudnn.flags()` and the getters raise.
    try:
        allowed_tf32 = cudnn.allow_tf32
    except RuntimeError:  # The flag is True, which contradicts "none".
        allowed_tf32 = True
    restore.callback(setattr, cudnn, "allow_tf32", allowed_tf32)
    restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for owner in owners:
        owner.fp32_precision = "ieee"


class _SharedFlags:
    """Reference-counts the process-wide flags: the last thread to exit restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                with ExitStack() as restore:
                    _set_ieee_flags(restore)
                    self._restore = restore.pop_all()
            self._reference_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._restore.close()


_ieee_flags = _SharedFlags()


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast, TF32 and bf16 kernels, which change scores in the fourth decimal.

    Convolutions, recurrent layers and matrix products are covered. The context may be nested, or
    entered by several threads, and restores every flag that it sets.

    Args:
        device: The device for whose type autocast is disabled in the calling thread.
    """
    with _ieee_flags, torch.autocast(device.type, enabled=False):
        yield
