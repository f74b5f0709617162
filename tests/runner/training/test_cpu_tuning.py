import pytest
import torch

from relightbench.runner.training.cpu_tuning import use_planar_weight_gradients
from tests.support import train_tiny_model


@pytest.mark.parametrize("layer_class", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
@pytest.mark.parametrize(
    "options", [{"padding": "same"}, {"stride": 2, "bias": False}, {"groups": 2}]
)
def test_planar_weight_gradients_equal_the_default_ones(layer_class, options, monkeypatch):
    if layer_class is torch.nn.ConvTranspose2d:
        options = options | {"padding": 1}
    torch.manual_seed(0)
    layer = layer_class(64, 96, 3, **options).to(memory_format=torch.channels_last)
    inputs = torch.randn(2, 64, 47, 50).to(memory_format=torch.channels_last).requires_grad_()
    loss = layer(inputs).square().mean()
    leaves = [inputs, *layer.parameters()]
    expected = torch.autograd.grad(loss, leaves, retain_graph=True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    with torch.profiler.profile() as profile, use_planar_weight_gradients():
        loss.backward()
    assert any(event.name == "aten::new_empty" for event in profile.events())
    for leaf, gradient in zip(leaves, expected, strict=True):
        torch.testing.assert_close(leaf.grad, gradient, rtol=0, atol=1e-4 * gradient.abs().max())


def test_training_restores_the_convolution_kernel(rendered, tmp_path):
    def describe_kernels():
        return torch._C._dispatch_dump_table("aten::convolution_backward")

    original = describe_kernels()
    with use_planar_weight_gradients():
        assert describe_kernels() != original
    train_tiny_model("unet", rendered, tmp_path, device="cpu")
    assert describe_kernels() == original
