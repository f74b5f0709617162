"""What a CPU can check of a training step on CUDA.

A tensor on the meta device holds no data, so a read on the host raises an error. It also takes the
code paths of an accelerator, because it is not on the CPU.
"""

import os
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relightbench.runner.registry import find_baseline
from relightbench.runner.training.trainer import collect_modules
from relightbench.runner.training_images import TrainingImages
from relightbench_baselines.common.optim import Muon
from tests.baselines.support import (
    METHODS_AND_VARIANTS,
    METHODS_WITHOUT_STAGES,
    create_batch,
    create_tiny_model,
)

# Prefixes of the operators for which `torch.use_deterministic_algorithms` lists no deterministic
# CUDA kernel, and of the bilinear backward pass, which has only a slow one.
NONDETERMINISTIC_OPERATORS = (
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d_backward",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "bincount",
    "fractional_max_pool",
    "grid_sampler",
    "histc",
    "max_unpool",
    "nll_loss",
    "put",
    "reflection_pad1d_backward",
    "reflection_pad2d_backward",
    "reflection_pad3d_backward",
    "scatter_reduce",
    "upsample_bicubic2d_backward",
    "upsample_bilinear2d_backward",
    "upsample_linear1d_backward",
    "upsample_trilinear3d_backward",
)

every_trained_method = pytest.mark.parametrize(
    ("name", "track", "overrides"),
    [case for case in METHODS_AND_VARIANTS if case[0] not in METHODS_WITHOUT_STAGES],
    ids=str,
)

# Tracing takes seconds for each method. These cover the shared layers, losses and optimisers.
ALWAYS_TRACED = {
    ("shadadv", 1),
    ("unet", 1),
    ("wdrn", 1),
    ("nafnet", 1),
    ("i-resnet", 2),
    ("gain-field", 3),
}


class OperatorRecorder(TorchDispatchMode):
    """Counts operators, and records those that take or return a CPU tensor other than a scalar."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.cpu_operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.counts[name] += 1
        output = operator(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, output)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            self.cpu_operators.add(name)
        return output

    def list_nondeterministic_operators(self):
        return [name for name in self.counts if name.startswith(NONDETERMINISTIC_OPERATORS)]


@pytest.fixture
def create_stages(rendered, monkeypatch):
    """Return a function that builds a tiny method's stages, with depth if it can use it."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # Meta has no autocast.

    def create_stages(name, track, overrides, device):
        uses_depth = find_baseline(name).uses_depth
        model = create_tiny_model(name, track, overrides | {"depth": uses_depth})
        scenes = rendered.scenes(benchmark="ntire2021-1")
        stages = model.stages(TrainingImages(scenes, 32, 64))
        assert stages
        collect_modules(model, stages).to(device, memory_format=model.memory_format)
        return stages

    return create_stages


def record_operators(stages, batch_size):
    recorder = OperatorRecorder()
    for stage in stages:
        batch = create_batch(stage, batch_size, "meta")
        memo = {}
        with recorder:
            for update in stage.updates:
                loss = sum(update.loss(batch, memo).values())
                torch.autograd.grad(loss, list(nn.ModuleList(update.trains).parameters()))
    return recorder


def test_recorder_detects_nondeterministic_operators_and_cpu_tensors():
    features = torch.zeros(1, 1, 8, 8, device="meta", requires_grad=True)
    with OperatorRecorder() as recorder:
        nn.functional.adaptive_avg_pool2d(features, 2).sum().backward()
        torch.ones(3).to("meta")
    assert recorder.list_nondeterministic_operators() == ["_adaptive_avg_pool2d_backward"]
    assert recorder.cpu_operators == {"ones", "_to_copy"}


@every_trained_method
def test_step_is_deterministic_on_device_and_independent_of_batch_size(
    name, track, overrides, create_stages
):
    stages = create_stages(name, track, overrides, "meta")
    recorder = record_operators(stages, batch_size=2)
    assert recorder.list_nondeterministic_operators() == []
    assert recorder.cpu_operators == set()
    assert record_operators(stages, batch_size=3).counts.total() == recorder.counts.total()


@every_trained_method
def test_losses_trace_as_one_graph(name, track, overrides, create_stages):
    if (overrides or (name, track) not in ALWAYS_TRACED) and not os.environ.get(
        "TRACE_ALL_METHODS"
    ):
        pytest.skip("slow; set TRACE_ALL_METHODS=1")
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    for stage in create_stages(name, track, overrides, "meta"):
        batch = create_batch(stage, device="meta")
        memo = {}
        for update in stage.updates:
            graphs.clear()
            torch.compiler.reset()
            torch.compile(update.loss, backend=record_graph, fullgraph=True)(batch, memo)
            assert len(graphs) == 1


def test_muon_step_stays_on_device_with_a_fixed_number_of_matrix_products():
    weights = [nn.Parameter(torch.zeros(16 + index, 16, 3, 3, device="meta")) for index in range(5)]
    weights.append(nn.Parameter(torch.zeros(16, device="meta")))
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    learning_rate = torch.zeros((), device="meta")
    with OperatorRecorder() as recorder:
        Muon(weights, learning_rate, learning_rate).step()
    assert recorder.cpu_operators == set()
    assert recorder.counts["bmm"] + recorder.counts["baddbmm"] == 12
