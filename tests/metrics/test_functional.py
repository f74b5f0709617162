"""The public metric functions against scikit-image and lpips, and their argument checks."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.color import deltaE_ciede2000, rgb2lab
from skimage.metrics import peak_signal_noise_ratio

import relightbench
from relightbench import RelightbenchError
from relightbench.metrics import functional
from tests.metrics.support import (
    ACCELERATORS,
    PAIR_KINDS,
    SSIM_OPTIONS,
    build_pair_strategy,
    compute_reference_scores,
    compute_reference_ssim,
    convert_to_differentiable,
    convert_to_tensor,
    create_mask,
    create_pair,
)
from tests.support import create_image, create_random_lpips_weights


def get_function(name):
    function = getattr(functional, name)
    if name in ("lpips", "mps"):
        return functools.partial(function, weights=create_random_lpips_weights("alex"))
    return function


@pytest.fixture(params=["psnr", "ssim", "lpips"])
def metric(request):
    return get_function(request.param)


@pytest.mark.parametrize("kind", PAIR_KINDS)
@settings(max_examples=10)
@given(data=st.data())
def test_psnr_and_ssim_equal_scikit_image(kind, data):
    prediction, truth = data.draw(build_pair_strategy(kind, 11, 200))
    tensor_pairs = [
        (convert_to_tensor(prediction), convert_to_tensor(truth)),
        convert_to_differentiable(prediction, truth),
    ]
    expected = peak_signal_noise_ratio(truth, prediction, data_range=255)
    assert relightbench.psnr(prediction, truth) == pytest.approx(expected, abs=1e-9)
    for tensors in tensor_pairs:
        value = relightbench.psnr(*tensors, data_range=255)
        assert value.item() == pytest.approx(expected, abs=1e-5)
    for variant in SSIM_OPTIONS:
        expected = compute_reference_ssim(prediction, truth, variant=variant)
        value = relightbench.ssim(prediction, truth, variant=variant)
        assert value == pytest.approx(expected, abs=1e-9)
        for tensors in tensor_pairs:
            value = relightbench.ssim(*tensors, data_range=255, variant=variant)
            assert value.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("level_count", [256, 4])
def test_delta_e_equals_scikit_image(level_count):
    first, second = np.random.default_rng(0).integers(0, level_count, (2, 60, 70, 3), np.uint8)
    expected = deltaE_ciede2000(rgb2lab(first), rgb2lab(second)).mean()
    assert functional.delta_e(first, second) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("is_masked", [False, True])
def test_every_function_equals_its_reference_in_every_form(is_masked):
    prediction, truth = create_pair("tinted", 1, 70, 93)
    mask = create_mask(1, 70, 93) if is_masked else None
    weights = create_random_lpips_weights("alex")
    for name, expected in compute_reference_scores(weights, prediction, truth, mask).items():
        function = functools.partial(get_function(name), mask=mask)
        values = [
            function(prediction, truth),
            function(prediction / 127.5 - 1, truth / 127.5 - 1, data_range=(-1, 1)),
            function(*convert_to_differentiable(prediction, truth), data_range=255).item(),
        ]
        assert values == pytest.approx([expected] * 3, abs=1e-5), name


def test_identical_images_get_the_best_scores():
    image = create_image(0, 150, 150)
    expected = {"psnr": math.inf, "gain_psnr": math.inf, "ssim": 1, "lpips": 0, "delta_e": 0}
    assert {name: get_function(name)(image, image) for name in expected} == expected


def test_gain_psnr_of_a_black_prediction_is_its_psnr():
    truth = create_image(0)
    black = np.zeros_like(truth)
    expected = pytest.approx(relightbench.psnr(black, truth))
    assert functional.gain_psnr(black, truth) == expected
    tensors = convert_to_differentiable(black, truth)
    assert functional.gain_psnr(*tensors, data_range=255).item() == expected


def test_every_form_of_a_batch_gives_the_same_values(metric):
    pairs = [create_pair("textured", seed, 40, 52) for seed in range(3)]
    expected = pytest.approx([metric(*pair) for pair in pairs], abs=1e-5)
    predictions, truths = np.stack(pairs, axis=1)
    first, second = (torch.from_numpy(side).permute(0, 3, 1, 2) for side in (predictions, truths))
    assert list(metric(predictions, truths)) == expected
    assert list(metric(predictions / 255, truths / 255, data_range=1.0)) == expected
    assert metric(first / 255, second / 255, data_range=1.0).tolist() == expected
    assert metric(first.contiguous() / 255, second / 255, data_range=1.0).tolist() == expected
    assert metric(first / 127.5 - 1, second / 127.5 - 1, data_range=(-1, 1)).tolist() == expected
    assert metric(first.bfloat16(), second.half(), data_range=255).tolist() == expected


def test_uint8_values_are_from_0_to_255_whatever_the_other_range(metric):
    prediction, truth = create_pair("textured", 0, 40, 52)
    tensors = [convert_to_tensor(image) for image in (prediction, truth)]
    values = [
        metric(prediction, truth / 255, data_range=1.0),
        metric(prediction / 255, truth, data_range=1.0),
        metric(prediction / 127.5 - 1, truth, data_range=(-1, 1)),
        metric(prediction, truth.astype(np.uint16) * 257, data_range=65535),
        metric(tensors[0], tensors[1] / 255, data_range=1.0).item(),
        metric((tensors[0] / 255).requires_grad_(), tensors[1], data_range=1.0).item(),
    ]
    assert values == pytest.approx([metric(prediction, truth)] * len(values), abs=1e-5)


def test_floats_between_levels_are_not_rounded_or_modified(metric):
    generator = torch.Generator().manual_seed(0)
    truth = torch.rand(2, 3, 40, 52, generator=generator).to(memory_format=torch.channels_last)
    prediction = truth + 0.05 * torch.randn(truth.shape, generator=generator)
    original = torch.stack([prediction, truth])
    expected = metric(prediction.clone().requires_grad_(), truth, data_range=1.0).tolist()
    for pair in [(prediction, truth), (prediction, truth.double())]:
        assert metric(*pair, data_range=1.0).tolist() == pytest.approx(expected, abs=1e-5)
    assert torch.equal(torch.stack([prediction, truth]), original)


@pytest.mark.parametrize(
    "name", ["psnr", "ssim", "lpips", "rmse", "delta_e", "gain_psnr", "corrected_rmse"]
)
def test_a_prediction_with_nan_scores_nan(name):
    metric = get_function(name)
    pair = create_pair("textured", 1, 90, 90)
    prediction, truth = (convert_to_tensor(image).double() / 255 for image in pair)
    prediction[0, 1, 40, 40] = math.nan
    assert metric(prediction, truth, data_range=1.0).isnan()
    assert metric(prediction.requires_grad_(), truth, data_range=1.0).isnan()


@pytest.mark.parametrize("name", ["psnr", "ssim", "lpips", "delta_e", "gain_psnr", "signed_ssim"])
def test_a_step_along_the_gradient_raises_the_value(name):
    metric = get_function(name)
    pair = create_pair("half-black", 1, 40, 40)
    prediction, truth = (convert_to_tensor(image) / 255 for image in pair)
    with torch.inference_mode():
        initial_value = metric(prediction, truth, data_range=1.0).item()
    prediction.requires_grad_()
    metric(prediction, truth, data_range=1.0).sum().backward()
    assert prediction.grad.isfinite().all()
    updated = prediction.detach() + 1e-3 * prediction.grad.sign()
    assert metric(updated, truth, data_range=1.0).item() > initial_value


@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_autocast_and_tf32_change_nothing(metric, device):
    images = create_pair("textured", 2, 200, 200)
    precision = "bf16" if device == "cpu" else "tf32"
    with torch.backends.flags(fp32_precision=precision), torch.autocast(device, torch.bfloat16):
        tensors = (tensor.to(device) for tensor in convert_to_differentiable(*images))
        value = metric(*tensors, data_range=255).item()
    assert value == pytest.approx(metric(*images), abs=1e-5)


IMAGE = create_image(0, 130, 48)
TENSOR = convert_to_tensor(IMAGE)


@pytest.mark.parametrize(
    ("prediction", "truth", "keywords", "message"),
    [
        (IMAGE / 255, IMAGE / 255, {}, r"need data_range.* data_range=1\.0"),
        (TENSOR / 127.5 - 1, TENSOR / 127.5 - 1, {}, r"need data_range.* data_range=\(-1, 1\)"),
        (IMAGE * 1.0, IMAGE * 1.0, {"data_range": 1.0}, "outside .* truth .* data_range=255"),
        (IMAGE / 127.5 - 1, IMAGE / 127.5 - 1, {"data_range": 2}, r"data_range=\(-1, 1\)"),
        (IMAGE / 50 - 2, IMAGE / 50 - 2, {"data_range": 1.0}, "undo any normalisation"),
        (IMAGE * 1.0, IMAGE / 255, {"data_range": 1.0}, "outside .* prediction has"),
        (TENSOR / 127.5 - 1, TENSOR / 255, {"data_range": 1.0}, "outside .* prediction has"),
        (IMAGE.astype(int), IMAGE / 255, {"data_range": 1.0}, "outside .* prediction has"),
        (IMAGE / 255, IMAGE / 255, {"data_range": 255}, r"under 1% .* truth .* data_range=1\.0"),
        (IMAGE / 255, IMAGE, {"data_range": 255}, r"under 1% .* prediction .* data_range=1\.0"),
        (IMAGE, IMAGE, {"data_range": 1.0}, "uint8 values are from 0 to 255"),
        (IMAGE / 255, IMAGE, {"data_range": "full"}, "must be a number or a"),
        (IMAGE / 255, IMAGE, {"data_range": (1, 1)}, "is empty"),
        (IMAGE.transpose(2, 0, 1), IMAGE.transpose(2, 0, 1), {}, "H x W x 3"),
        (torch.from_numpy(IMAGE), torch.from_numpy(IMAGE), {}, "3 x H x W"),
        (IMAGE, TENSOR, {}, "two NumPy arrays or two"),
        ("image.png", IMAGE, {}, "prediction must be a NumPy array or a torch tensor, got str"),
        (IMAGE, IMAGE[1:], {}, "shapes differ"),
        (IMAGE, IMAGE, {"mask": np.ones((48, 130))}, r"mask must have shape \(130, 48\)"),
        (IMAGE, IMAGE, {"mask": np.zeros((130, 48))}, "mask is zero everywhere"),
    ],
)
def test_invalid_arguments_name_the_cause(prediction, truth, keywords, message):
    for name in ("psnr", "ssim", "lpips"):
        with pytest.raises(RelightbenchError, match=message):
            get_function(name)(prediction, truth, **keywords)


def test_an_untrained_output_of_any_scale_can_be_a_loss():
    prediction = torch.full((1, 3, 130, 48), 5.0, requires_grad=True)
    expected = -10 * math.log10(np.square(5 - IMAGE / 255).mean())
    assert relightbench.psnr(prediction, TENSOR, data_range=1.0).item() == pytest.approx(expected)
