"""Layers, transforms and optimisers, against independent implementations."""

import numpy as np
import pytest
import torch
from skimage.color import rgb2lab
from torch import nn
from torch.nn import functional

from relightbench_baselines.aim2020.iresnet import compute_uv_histogram
from relightbench_baselines.aim2020.nrunet import upsample_with_guided_filter
from relightbench_baselines.aim2020.wdrn import apply_wavelet_transform, invert_wavelet_transform
from relightbench_baselines.common.channels_last import BilinearResize, InstanceNorm
from relightbench_baselines.common.classifiers import compute_cross_entropies
from relightbench_baselines.common.colour import convert_lab_to_rgb, convert_rgb_to_lab, to_signed
from relightbench_baselines.common.gan import extract_shadows
from relightbench_baselines.common.layers import create_conv
from relightbench_baselines.common.optim import Muon, orthogonalise_matrices
from relightbench_baselines.drn.recipes import fuse_exposures
from tests.support import create_image


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_same_output_and_gradient(function, reference):
    features = torch.rand(3, 4, 9, 12, dtype=torch.float64)
    features = features.contiguous(memory_format=torch.channels_last).requires_grad_()
    actual = function(features)
    expected = reference(features)
    torch.testing.assert_close(actual, expected)
    gradient = torch.rand_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, features, gradient),
        torch.autograd.grad(expected, features, gradient),
    )


@pytest.mark.parametrize("affine", [False, True])
def test_instance_norm_matches_torch(affine):
    assert_same_output_and_gradient(
        InstanceNorm(4, affine=affine).double(), nn.InstanceNorm2d(4, affine=affine).double()
    )


@pytest.mark.parametrize(("kernel_size", "dilation"), [(3, 1), (7, 1), (3, 8)])
def test_reflected_conv_matches_torch(kernel_size, dilation):
    conv = create_conv(4, 5, kernel_size, dilation=dilation, reflect=True).double()
    assert_same_output_and_gradient(conv, lambda features: nn.Conv2d.forward(conv, features))


@pytest.mark.parametrize("size", [(18, 24), (20, 13), (4, 5)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_bilinear_resize_matches_torch(size, align_corners):
    assert_same_output_and_gradient(
        lambda features: BilinearResize.apply(features, size, align_corners),
        lambda features: functional.interpolate(
            features, size, mode="bilinear", align_corners=align_corners
        ),
    )


def test_cross_entropy_matches_torch():
    logits = torch.randn(6, 8)
    labels = torch.randint(8, (6,))
    losses = compute_cross_entropies({"direction": logits}, {"direction": labels})
    torch.testing.assert_close(losses, {"direction": functional.cross_entropy(logits, labels)})


def test_shadow_transform_saturates_above_level_15():
    dark, dim, white = (
        extract_shadows(to_signed(torch.full((1, 3, 1, 1), level / 255))) for level in (14, 16, 255)
    )
    assert dark < dim
    assert dim == white


def test_fusion_keeps_channel_order_and_selects_the_lit_half_of_each_image():
    lit = (create_image(0, 64, 64) * [0.5, 0.3, 0.1] + 30).astype(np.uint8)
    left = lit.copy()
    left[:, 32:] = 0
    right = lit.copy()
    right[:, :32] = 0
    fused = fuse_exposures([left, right])
    assert abs(fused[:, :16] - lit[:, :16].astype(float)).mean() < 25
    assert fused[:, :16, 0].mean() > fused[:, :16, 2].mean() + 30
    assert fused[:, 48:].mean() > 40


def test_fusion_weights_by_well_exposedness():
    """The two images have the same contrast and saturation; only the first is well exposed."""
    texture = np.random.default_rng(0).integers(-6, 7, (64, 64, 1)) + np.array([8, 0, -8])
    weights = np.exp(-3 * (np.array([128, 235]) / 255 - 0.5) ** 2 / (2 * 0.2**2))
    fused = fuse_exposures([(level + texture).astype(np.uint8) for level in (128, 235)])
    assert fused.mean() == pytest.approx(np.average([128, 235], weights=weights), abs=1.5)


def test_wavelet_transform_gives_haar_bands_and_is_invertible():
    bands = apply_wavelet_transform(torch.tensor([[[[1.0, 2], [4, 8]]]]))
    assert bands.flatten().tolist() == [7.5, -2.5, -4.5, 1.5]
    features = torch.rand(2, 3, 8, 6)
    torch.testing.assert_close(
        invert_wavelet_transform(apply_wavelet_transform(features)), features
    )


def test_lab_conversion_matches_scikit_image():
    pixels = create_image(0) // np.arange(1, 49, dtype=np.uint8)[:, None, None]
    image = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    lab = convert_rgb_to_lab(image)
    unscaled = lab[0].permute(1, 2, 0).numpy() * [100, 128, 128]
    assert unscaled == pytest.approx(rgb2lab(pixels), abs=1e-3)
    torch.testing.assert_close(convert_lab_to_rgb(lab), image)


@pytest.mark.parametrize(("channel", "other_channels"), [(0, [1, 2]), (1, [0, 2]), (2, [0, 1])])
def test_uv_histogram_matches_numpy(channel, other_channels):
    pixels = np.random.default_rng(0).random((3, 400))
    pixels[1, :50] = 0
    nonzero = pixels[:, 50:]
    expected, *_ = np.histogram2d(
        *np.log(nonzero[channel] / nonzero[other_channels]),
        bins=np.linspace(-3.2, 3.2, 33) - 0.1,
        weights=np.linalg.norm(nonzero, axis=0),
    )
    images = torch.from_numpy(np.stack([np.zeros_like(pixels), pixels])).view(2, 3, 20, 20)
    black, actual = compute_uv_histogram(images, 32)
    assert actual[channel].numpy() == pytest.approx(100 * np.sqrt(expected / expected.sum()))
    assert not black.any()


def test_guided_filter_restores_the_detail_of_the_source():
    source = torch.rand(1, 1, 64, 64).repeat(1, 3, 1, 1)
    target = source * torch.tensor([0.9, 0.6, 0.3]).view(3, 1, 1)
    upsampled = upsample_with_guided_filter(functional.avg_pool2d(target, 2), source)
    assert (upsampled - target).abs().mean() < 0.005


def test_zero_padding_does_not_change_orthogonalisation():
    """On a GPU, Muon pads all matrices to one shape."""
    matrix = torch.randn(16, 40)
    padded = orthogonalise_matrices(functional.pad(matrix, (0, 24, 0, 16)))
    torch.testing.assert_close(padded[:16, :40], orthogonalise_matrices(matrix), atol=0.02, rtol=0)


@pytest.mark.parametrize("convert_learning_rate", [float, torch.tensor])
def test_muon_matches_torch_muon_and_adam(convert_learning_rate):
    shapes = [(32, 16, 3, 3), (32, 16, 3, 3), (48, 16), (3, 16, 3, 3), (32,)]
    weights = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    expected = [nn.Parameter(torch.zeros(shape).view(shape[0], -1)) for shape in shapes]
    optimizer = Muon(weights, convert_learning_rate(0.01), convert_learning_rate(0.05))
    reference_optimizers = [torch.optim.Adam(expected[3:], 0.01, betas=(0.9, 0.99))]
    for matrix in expected[:3]:
        # torch multiplies the learning rate of a tall matrix by the root of its aspect ratio.
        learning_rate = 0.05 / max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
        reference_optimizers.append(
            torch.optim.Muon([matrix], learning_rate, weight_decay=0.02, momentum=0.9, ns_steps=4)
        )
    for _ in range(3):
        for weight, reference in zip(weights, expected, strict=True):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad.view_as(reference).clone()
        for stepped in (optimizer, *reference_optimizers):
            stepped.step()
    for weight, reference in zip(weights, expected, strict=True):
        # torch orthogonalises in bf16.
        assert (weight.view_as(reference) - reference).norm() < 0.03 * reference.norm()


def test_muon_resumes_from_a_state_with_an_integer_count():
    weight = nn.Parameter(torch.zeros(4))
    weight.grad = torch.ones(4)
    optimizer = Muon([weight], 0.1, 0.1)
    optimizer.step()
    state_dict = optimizer.state_dict()
    state_dict["state"][0]["count"] = 1
    resumed = Muon([weight], 0.1, 0.1)
    resumed.load_state_dict(state_dict)
    resumed.step()
    assert weight.tolist() == pytest.approx([-0.2] * 4, rel=1e-4)
