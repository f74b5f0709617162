"""Replays a training step as one CUDA graph, in place of thousands of kernel launches."""

from collections.abc import Callable

import torch

from relightbench.runner.api import Batch, Losses

# The first calls compile kernels, choose cuDNN algorithms and allocate the optimiser state.
_EAGER_CALL_COUNT = 2


class GraphedStep:
    """Calls `function` eagerly at first, then captures it once and replays the capture.

    `function` must run the same operators on every call, and never read a tensor on the host.
    """

    def __init__(self, function: Callable[[Batch], Losses], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: Batch = {}
        self._outputs: Losses = {}
        self._call_count = 0

    def __call__(self, batch: Batch) -> Losses:
        """Run one step on a host batch. The next call overwrites the returned tensors."""
        for key, values in batch.items():
            if key not in self._inputs:
                self._inputs[key] = torch.empty_like(values, device=self._device)
            self._inputs[key].copy_(values, non_blocking=True)
        self._call_count += 1
        if self._call_count <= _EAGER_CALL_COUNT:
            return self._run_on_capture_stream()
        if not self._outputs:
            # With "thread_local", the data loader's threads can pin memory during the capture.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._outputs = self._function(self._inputs)
        self._graph.replay()
        return self._outputs

    def _run_on_capture_stream(self) -> Losses:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            outputs = self._function(self._inputs)
        torch.cuda.synchronize(self._device)
        return outputs
