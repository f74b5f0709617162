"""`explain` recovers conventions that independent scripts planted."""

import functools

import cv2
import lpips
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from skimage.color import rgb2gray, rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torchmetrics.functional.image import structural_similarity_index_measure

import relightbench
from relightbench import RelightbenchError
from relightbench.cli.explain import explain as explain_command
from relightbench.scoring.explain import search
from tests.metrics.support import (
    SSIM_OPTIONS,
    compute_reference_lpips,
    compute_reference_ssim,
    convert_to_tensor,
    load_reference_lpips,
)
from tests.support import add_noise, create_image, create_random_lpips_weights, save_image

TRUTHS = [create_image(seed, 40, 44) for seed in range(2)]
PAIRS = [
    (add_noise((truth * [0.9, 1, 0.7]).astype(np.uint8), 0, sigma), truth)
    for truth, sigma in zip(TRUTHS, (9, 30), strict=True)
]
compute_psnr = functools.partial(peak_signal_noise_ratio, data_range=255)
compute_plain_ssim = functools.partial(structural_similarity, data_range=255)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("explain")
    for index, (prediction, truth) in enumerate(PAIRS):
        save_image(root / f"predictions/{index}.png", prediction)
        save_image(root / f"small/{index}.png", prediction[::2, ::2])
        save_image(root / f"truth/{index}.png", truth)
    return root / "predictions", root / "truth"


def explain(directories, expect, name="predictions"):
    return search.explain(
        directories[0].with_name(name),
        truth=directories[1],
        expect=expect,
        lpips_weights=create_random_lpips_weights("alex"),
        vgg_weights=create_random_lpips_weights("vgg"),
    )


def average(metric, transform=lambda image: image):
    return np.mean([metric(*map(transform, pair)) for pair in PAIRS])


def compute_unit_range_lpips(prediction, truth):
    model = load_reference_lpips(create_random_lpips_weights("alex"))
    model.spatial = False
    return model(*((lpips.im2tensor(image) + 1) / 2 for image in (prediction, truth))).item()


def plant_basicsr():
    def convert(image):
        return rgb2ycbcr(image)[4:-4, 4:-4, 0]

    ssim = functools.partial(compute_plain_ssim, **SSIM_OPTIONS["gaussian"])
    vgg = functools.partial(compute_reference_lpips, create_random_lpips_weights("vgg"))
    return {
        "psnr": average(compute_psnr, convert),
        "ssim": average(ssim, convert),
        "lpips": average(vgg),
    }


def plant_resized():
    def resize(image):
        return np.array(Image.fromarray(image).resize((256, 256)))

    ssim = functools.partial(compute_reference_ssim, variant="uniform")
    return {"psnr": average(compute_psnr, resize), "ssim": average(ssim, resize)}


def plant_pooled_and_grey():
    predictions, truths = np.stack(PAIRS, axis=1)
    ssim = average(compute_plain_ssim, lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    return {"psnr": compute_psnr(truths, predictions), "ssim": ssim}


def plant_torchmetrics():
    ssim = functools.partial(structural_similarity_index_measure, data_range=1.0)
    rmse = average(
        lambda first, second: torch.dist(first, second) / first.numel() ** 0.5,
        convert_to_unit_tensor,
    )
    return {"ssim": average(ssim, convert_to_unit_tensor), "rmse": 255 * rmse}


def convert_to_unit_tensor(image):
    return convert_to_tensor(image).double() / 255


def plant_wrong_lpips_range():
    return {"psnr": average(compute_psnr), "lpips": average(compute_unit_range_lpips)}


def plant_wrong_ssim_range():
    ssim = functools.partial(structural_similarity, channel_axis=2, data_range=2)
    psnr = functools.partial(peak_signal_noise_ratio, data_range=1)
    return {"psnr": average(psnr, rgb2gray), "ssim": average(ssim, lambda image: image / 255)}


@pytest.mark.parametrize(
    ("plant", "expected_fields"),
    [
        (
            plant_basicsr,
            "ssim:gaussian|crop:4|lpips:vgg-0.1-stand-in-seed0|psnr-colour:luma|ssim-colour:luma"
            "|lpips-crop:0",
        ),
        (plant_resized, "ssim:uniform|crop:0|size:256-pillow-bicubic"),
        (plant_pooled_and_grey, "ssim:uniform|crop:0|psnr-average:pooled|ssim-colour:grey"),
        (plant_torchmetrics, "ssim:gaussian|crop:0|rmse-span:255|ssim-padding:mirrored"),
    ],
)
def test_a_planted_convention_is_recovered(directories, plant, expected_fields):
    (match,) = explain(
        directories, {name: f"{value:.4f}" for name, value in plant().items()}
    ).matches
    assert match.signature.endswith(f"|items:2|{expected_fields}")
    assert match.options is None


@pytest.mark.parametrize(
    ("plant", "metric", "description"),
    [
        (plant_wrong_lpips_range, "lpips", "AlexNet, given values from 0 to 1 "),
        (plant_wrong_ssim_range, "ssim", "uniform 7 x 7 window, RGB from 0 to 1 with data_range=2"),
    ],
)
def test_a_planted_mistake_is_recovered_without_a_signature(
    directories, plant, metric, description
):
    (match,) = explain(
        directories, {name: f"{value:.4f}" for name, value in plant().items()}
    ).matches
    assert match.candidates[metric].convention.description.startswith(description)
    assert match.signature is None


@pytest.mark.parametrize(("name", "suffix"), [("predictions", ""), ("small", " --resize")])
def test_a_convention_of_evaluate_gets_its_signature_and_options(directories, name, suffix):
    result = relightbench.evaluate(
        directories[0].with_name(name),
        benchmark="pairs",
        truth=directories[1],
        lpips_weights=create_random_lpips_weights("alex"),
        ssim="uniform",
        crop_border=2,
        resize=True,
    )
    expect = ",".join(f"{key}={result.scores[key]:.5f}" for key in ("ssim", "psnr", "lpips"))
    (match,) = explain(directories, expect, name).matches
    assert match.signature == result.signature
    assert match.options == f"--metrics psnr,ssim,lpips --ssim uniform --crop-border 2{suffix}"


def test_the_command_prints_matches_or_else_the_closest_values(directories):
    def invoke(expect):
        arguments = [directories[0], "--truth", directories[1], "--expect", expect]
        return CliRunner().invoke(explain_command, list(map(str, arguments)))

    psnr = average(compute_psnr)
    matching = invoke(f"psnr={psnr:.4f}")
    assert matching.exit_code == 0
    assert f"1. psnr {psnr:.6f}: RGB, mean over images; full size\n" in matching.stdout
    differing = invoke(f"psnr={psnr + 1e-4:.4f}")
    assert differing.exit_code == 1
    assert f"differs psnr {psnr:.6f}: RGB, mean over images; full size\n" in differing.stdout


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ("fid=3", "got 'fid'"),
        ("psnr=22,12", "decimal point"),
        ("psnr=1,psnr=2", "at most once"),
        ("psnr=high", "psnr must be a finite number, got 'high'"),
        ("psnr=nan", "finite number"),
        ("psnr=1e999", "finite number"),
        ("", "names no metric"),
    ],
)
def test_malformed_expected_values_name_the_cause(directories, expect, message):
    with pytest.raises(RelightbenchError, match=message):
        explain(directories, expect)
