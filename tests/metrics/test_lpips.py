"""LPIPS against the lpips package, and the compiled convolution against torch's."""

import csv
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relightbench
from relightbench import RelightbenchError
from relightbench.metrics.lpips import network
from relightbench.metrics.lpips.cpu import CpuLpips
from relightbench.metrics.lpips.network import LpipsWeights
from relightbench.metrics.lpips.torch_backend import TorchLpips
from relightbench.metrics.lpips.weights import load_lpips_weights
from relightbench.metrics.lpips.winograd import Convolution
from tests.metrics.support import (
    PAIR_KINDS,
    build_pair_strategy,
    compute_reference_lpips,
    convert_to_differentiable,
    convert_to_tensor,
    create_mask,
    create_pair,
)
from tests.support import (
    ALEXNET,
    REAL,
    create_image,
    create_random_lpips_weights,
    needs_shared,
    run_cli,
)


def assert_lpips_equals_the_package(weights, prediction, truth):
    expected = pytest.approx(compute_reference_lpips(weights, prediction, truth), abs=1e-5)
    assert relightbench.lpips(prediction, truth, weights=weights) == expected
    tensors = convert_to_differentiable(prediction, truth)
    assert relightbench.lpips(*tensors, data_range=255, weights=weights).item() == expected


@pytest.mark.parametrize("kind", PAIR_KINDS)
@pytest.mark.parametrize(("name", "sides"), [("alex", (31, 330)), ("vgg", (16, 45))])
@settings(max_examples=6)
@given(data=st.data())
def test_lpips_equals_the_package(kind, name, sides, data):
    pair = data.draw(build_pair_strategy(kind, *sides))
    assert_lpips_equals_the_package(create_random_lpips_weights(name), *pair)


@needs_shared
@pytest.mark.parametrize(("name", "size"), [("alex", (259, 277)), ("vgg", (91, 101))])
def test_lpips_equals_the_package_with_imagenet_weights(name, size):
    try:
        weights = load_lpips_weights(name, ALEXNET if name == "alex" else None)
    except RelightbenchError as error:
        if name == "alex" or "huggingface.co:" not in str(error):
            raise
        pytest.skip("needs VGG-16 from huggingface.co")
    for seed, kind in enumerate(PAIR_KINDS):
        assert_lpips_equals_the_package(weights, *create_pair(kind, seed, *size))


@needs_shared
@pytest.mark.parametrize(("variant", "column"), [("gaussian", "ssim"), ("uniform", "ssim_uniform")])
def test_real_pairs_give_the_expected_scores(variant, column):
    arguments = ["--truth", REAL / "truth", "--lpips-weights", ALEXNET, "--ssim", variant]
    result = run_cli("evaluate", "--track", 1, REAL / "input", *arguments, "--format", "json")
    (record,) = json.loads(result.stdout)
    rows = list(csv.DictReader((REAL / "expected.csv").read_text().splitlines()))
    for item, row in zip(record["items"], rows, strict=True):
        expected = {"name": row["name"], "ssim": float(row[column])}
        expected |= {key: float(row[key]) for key in ("psnr", "lpips")}
        expected["mps"] = (expected["ssim"] + 1 - expected["lpips"]) / 2
        assert item == pytest.approx(expected, abs=1e-5)
    assert record["notes"] == []


def test_lpips_where_one_image_activates_no_channel():
    negative_bias = {"features.0.bias": np.full(64, -2, np.float32)}
    arrays = create_random_lpips_weights("alex").arrays | negative_bias
    weights = LpipsWeights("alex", arrays, unofficial_tag="sparse")
    grey = np.full((90, 90, 3), 115, np.uint8)
    assert_lpips_equals_the_package(weights, grey, create_image(0, 90, 90))
    assert_lpips_equals_the_package(weights, create_image(0, 90, 90), grey)


def test_bgr_channels_are_reversed():
    prediction, truth = create_pair("textured", 3, 40, 40)
    weights = create_random_lpips_weights("alex")
    expected = relightbench.lpips(prediction, truth, weights=weights)
    arrays = [image[..., ::-1] for image in (prediction, truth)]
    assert relightbench.lpips(*arrays, weights=weights, channels="bgr") == expected
    first, second = (convert_to_tensor(image.copy()) / 255 for image in arrays)
    value = relightbench.lpips(
        first.requires_grad_(), second, data_range=1.0, weights=weights, channels="bgr"
    )
    assert value.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("size", [(31, 33), (97, 64), (224, 224)])
def test_a_distance_is_bit_identical_in_any_batch(size):
    model = CpuLpips(create_random_lpips_weights("alex"))
    pairs = [create_pair("textured", seed, *size) for seed in range(5)]
    predictions, truths = np.stack(pairs, axis=1)
    expected = model.compare_images(predictions, truths)
    for indices in ([0], [4], [3, 1], [2, 2, 0]):
        distances = model.compare_images(predictions[indices], truths[indices])
        assert distances.tolist() == expected[indices].tolist()


@pytest.mark.parametrize(("name", "height"), [("alex", 523), ("alex", 449), ("vgg", 341)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_lpips_in_bands_equals_lpips_of_the_whole(name, height, is_masked, monkeypatch):
    weights = create_random_lpips_weights(name)
    width = network.LPIPS_NETWORKS[name].min_side + 2
    arrays = [image[None] for image in create_pair("textured", 0, height, width)]
    masks = create_mask(0, height, width)[None] if is_masked else None
    expected = pytest.approx(CpuLpips(weights).compare_images(*arrays, masks)[0], abs=1e-6)
    monkeypatch.setattr(network, "BAND_PIXELS", 1)
    assert CpuLpips(weights).compare_images(*arrays, masks)[0] == expected
    tensors = [torch.from_numpy(array).float() for array in arrays]
    tensors += [torch.from_numpy(masks)] if is_masked else []
    assert TorchLpips(weights, torch.device("cpu")).compare_images(*tensors).item() == expected


@pytest.mark.parametrize("kernel_size", [3, 5])
def test_each_tile_size_gives_torchs_convolution(kernel_size):
    random = np.random.default_rng(kernel_size)
    weight = random.normal(0, 0.05, (32, 40, kernel_size, kernel_size)).astype(np.float32)
    bias = random.normal(size=32).astype(np.float32)
    convolution = Convolution(weight, bias)
    for image_count, height in itertools.product((1, 7), (1, 2, 3, 4, 5, 6, 7, 13, 15, 47)):
        width = height + 1 if height > 7 else height
        canvas = convolution.get_canvas(image_count, height, width)
        canvas[:] = random.random(canvas.shape)
        tensors = map(torch.from_numpy, (canvas.transpose(0, 3, 1, 2), weight, bias))
        expected = torch.conv2d(*tensors).relu().permute(0, 2, 3, 1)[:, :height, :width]
        output = convolution.apply(canvas, np.full(expected.shape, np.nan, np.float32))
        np.testing.assert_allclose(output, expected, atol=2e-4)
    assert set(convolution.transforms) == {kernel_size, 7, 9, 10}
