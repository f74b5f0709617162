"""Resizing, padding and tiling."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from relightbench.runner.api import ANY_SIZE, Settings
from relightbench.runner.inference.geometry import relight_batch
from relightbench.runner.inference.models.adapter import ModelAdapter
from relightbench.runner.registry import find_baseline
from relightbench.runner.requirements import get_preset_settings
from relightbench.runner.resizing import interpolate_images
from tests.runner.inference.workspace import assert_prediction_equals


def create_random_images(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@given(height=st.integers(1, 150), width=st.integers(1, 150), tile=st.integers(32, 70))
def test_tiles_cover_every_pixel_with_unit_weight(height, width, tile):
    shapes = set()

    def relight(image, guide, depth):
        shapes.update((image.shape[-2:], guide.shape[-2:], depth.shape[-2:]))
        return image * depth

    settings = Settings(inference_size=ANY_SIZE, tile=tile, depth=True)
    source = create_random_images(1, 3, height, width)
    guide = create_random_images(1, 3, 40, 40)
    relit = relight_batch(ModelAdapter(relight, settings, 3), source, guide, source[:, 1:2])
    torch.testing.assert_close(relit, source * source[:, 1:2])
    assert shapes == {tuple(max(32, min(side, tile)) for side in (height, width))}


def test_model_trained_on_patches_gets_the_crop_of_the_guide_under_each_tile():
    settings = Settings(inference_size=ANY_SIZE, patch_size=32, tile=32)
    guide = create_random_images(1, 3, 70, 90)
    model = ModelAdapter(lambda image, guide: guide, settings, 3)
    torch.testing.assert_close(relight_batch(model, torch.zeros_like(guide), guide), guide)


def test_tiled_convolution_has_no_seams(workspace):
    blur = nn.Conv2d(3, 3, 3, padding=1, bias=False, groups=3)
    nn.init.constant_(blur.weight, 1 / 9)
    workspace.write_pairs(["a"], size=160)
    result = workspace.run(blur, tile=64)
    assert_prediction_equals(result, blur(workspace.load_input()), tolerance=1)
    assert result.cost["flops"] == 9 * (2 * 27 * 64 * 64)
    assert result.name == "Conv2d (tile=64)"


def test_multiple_pads_and_crops(workspace):
    def relight(image):
        assert image.shape[-2:] == (70, 70)
        return image

    assert_prediction_equals(workspace.run(relight, multiple=35), workspace.load_input())


def test_ratio_upsampling_keeps_detail_and_only_quick_presets_use_it():
    source = create_random_images(1, 3, 128, 128)
    errors = {}
    for method in ("ratio", "bicubic"):
        model = ModelAdapter(lambda image: image * 0.6, Settings(size=32, enlargement=method), 1)
        errors[method] = (relight_batch(model, source, None) - 0.6 * source).abs().mean()
    assert errors["ratio"] < 0.02
    assert errors["bicubic"] > 0.1
    for name in ("drn", "unet", "sa-ae", "ian"):
        assert get_preset_settings(find_baseline(name), "paper").enlargement == "bicubic"
        assert get_preset_settings(find_baseline(name), "quick").enlargement == "ratio"


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(34, 46), (100, 151), (9, 23), (1, 40)])
def test_opencv_interpolation_equals_torch(mode, size):
    images = create_random_images(2, 3, 17, 23)
    expected = functional.interpolate(images.double(), size, mode=mode).float()
    with torch.no_grad():
        actual = interpolate_images(images, size, mode)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_exported_interpolation_depends_on_its_input():
    class Upsample(nn.Module):
        def forward(self, images):
            return interpolate_images(images, (16, 16), "bicubic")

    example, other = create_random_images(2, 1, 3, 8, 8)
    with torch.no_grad():
        exported = torch.export.export(Upsample(), (example,)).module()
        torch.testing.assert_close(exported(other), Upsample()(other))
