"""Counts the parameters, operations and memory of one forward pass."""

import platform
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relightbench.runner.inference.models.networks import observe_module_calls


@dataclass(frozen=True)
class ForwardProfile:
    """What one forward pass used. The counts are None if the model cannot run under the counters.

    Attributes:
        parameter_count: The elements of the parameters that the pass used.
        flops: Two operations for each multiply-add of convolutions, matrix products and attention.
        activation_bytes: The most bytes that the tensors created by the pass held at once.
        weight_bytes: The bytes of the parameters and buffers of the modules that ran.
    """

    parameter_count: int
    flops: int | None
    activation_bytes: int | None
    weight_bytes: int


class _TensorTracker(TorchDispatchMode):
    """Records the parameters that operators read, and the peak size of the tensors they create."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parameters: dict[int, Tensor] = {}
        self.peak_bytes = 0
        self._live_bytes = 0
        self._storage_sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, nn.Parameter):
                self.parameters[id(value)] = value
                self._track_storage(value, is_counted=False)  # A view of it takes no memory.
        outputs = func(*args, **(kwargs or {}))
        for value in tree_leaves(outputs):
            if isinstance(value, Tensor):
                self._track_storage(value, is_counted=True)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return outputs

    def _track_storage(self, tensor: Tensor, is_counted: bool) -> None:
        if tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        if id(storage) not in self._storage_sizes:
            self._storage_sizes[id(storage)] = storage.nbytes() if is_counted else 0
            self._live_bytes += self._storage_sizes[id(storage)]
            weakref.finalize(storage, self._release_storage, id(storage))

    def _release_storage(self, key: int) -> None:
        self._live_bytes -= self._storage_sizes.pop(key)


@contextmanager
def _disable_fused_attention() -> Iterator[None]:
    """The fused path of `nn.MultiheadAttention` and `nn.TransformerEncoder` counts as 0 FLOPs."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def profile_forward(forward: Callable[[], object]) -> ForwardProfile:
    """Call `forward` under the counters, and a second time without them if that fails."""
    from torch.utils import flop_counter  # It is slow to import.

    # Older releases of torch have no formula for the CPU's attention kernel.
    aten = torch.ops.aten
    formulas = {aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops}
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)
    tracker = _TensorTracker()
    modules: set[nn.Module] = set()
    is_counted = True
    with observe_module_calls(modules.add), _disable_fused_attention():
        try:
            with counter, tracker:
                forward()
        except Exception:  # The second call raises again if the counters were not the cause.
            is_counted = False
        if not is_counted:
            forward()
    parameters = _deduplicate(
        [*tracker.parameters.values(), *(item for m in modules for item in m.parameters(False))]
    )
    buffers = _deduplicate(item for module in modules for item in module.buffers(recurse=False))
    return ForwardProfile(
        parameter_count=sum(parameter.numel() for parameter in parameters),
        flops=counter.get_total_flops() if is_counted else None,
        activation_bytes=tracker.peak_bytes if is_counted else None,
        weight_bytes=count_bytes([*parameters, *buffers]),
    )


def _count_attention_flops(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
    """Count both matrix products, from shapes of the form ... x length x width."""
    return int(2 * torch.Size(query[:-1]).numel() * key[-2] * (query[-1] + value[-1]))


def _deduplicate(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def count_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the total size of the elements of `tensors`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def get_hardware_name(device: torch.device) -> str:
    """Return the name of the GPU, or that of the CPU with torch's thread count."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name}, {device.type}, {torch.get_num_threads()} threads"
