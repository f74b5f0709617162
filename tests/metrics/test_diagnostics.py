import cv2
import numpy as np
import pytest

import relightbench
from relightbench import Light
from relightbench.io.images import shrink_to_fit
from relightbench.metrics import diagnostics
from relightbench.metrics.diagnostics import Diagnostics
from tests.support import REAL, add_noise, create_image, load_image, needs_shared, run_cli

DIAGNOSTIC_NAMES = ("shading", "shadows")


def quantize(values):
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def create_recolourings(image):
    return [
        quantize(image * [1.0, 0.85, 0.6]),
        quantize(image * [0.7, 0.9, 1.1]),
        quantize(255 * (image / 255) ** 0.8),
    ]


@pytest.fixture(
    params=[
        *(f"rendered {n}" for n in range(4)),
        *(pytest.param(f"real {n}", marks=needs_shared) for n in (1, 2, 3)),
    ]
)
def scene(request, rendered):
    kind, number = request.param.split()
    if kind == "real":
        return [load_image(REAL / side / f"Scene{number}.png") for side in ("input", "truth")]
    views = rendered.scenes()[f"Image00{number}"]
    return [views[light].read() for light in (Light.named("N", 6500), Light.named("E", 4500))]


def test_the_truth_scores_one_whatever_its_colour(scene):
    diagnose = Diagnostics(*scene)
    truth = scene[1]
    assert [diagnose(truth)[key] for key in (*DIAGNOSTIC_NAMES, "colour_error")] == pytest.approx(
        [1, 1, 0], abs=1e-5
    )
    for image in [*create_recolourings(truth), add_noise(truth, sigma=1.5)]:
        assert min(diagnose(image)[key] for key in DIAGNOSTIC_NAMES) > 0.85
    assert diagnose(create_recolourings(truth)[0])["colour_error"] > 5


def test_scores_rise_monotonically_from_input_to_truth(scene):
    source, truth = scene
    diagnose = Diagnostics(source, truth)
    blends = [
        diagnose(quantize(source * (1 - fraction) + truth * fraction))
        for fraction in np.linspace(0, 1, 6)
    ]
    for key in DIAGNOSTIC_NAMES:
        assert np.diff([blend[key] for blend in blends]).min() > 0.05


def test_no_global_edit_of_the_input_scores_above_zero(scene):
    source = scene[0]
    diagnose = Diagnostics(*scene)
    small = shrink_to_fit(source, 256)
    blurs = [
        cv2.GaussianBlur(small, (0, 0), len(small) * fraction)
        for fraction in (0.005, 0.02, 0.08, 0.3)
    ]
    flat = [np.full_like(source, level) for level in (0, 40, 128)]
    for image in [source, *create_recolourings(source), quantize(source * 0.4), *blurs, *flat]:
        assert max(diagnose(image)[key] for key in DIAGNOSTIC_NAMES) < 0.05


def test_the_opposite_light_scores_low(rendered):
    scores = []
    for views in rendered.scenes().values():
        source, truth, opposite = (
            views[Light.named(direction, 4500)].read() for direction in ("N", "E", "W")
        )
        scores.append([Diagnostics(source, truth)(opposite)[key] for key in DIAGNOSTIC_NAMES])
    assert np.mean(scores, axis=0).max() < 0.15


def test_an_unchanged_direction_is_not_applicable_and_counted(rendered):
    inputs = rendered.path / "track3/validation/input"
    result = relightbench.evaluate(
        inputs, track=3, data=rendered.path, metrics="psnr", diagnostics=True
    )
    cases = rendered.split(3).cases
    is_unchanged = [case.light.angle == case.source_light.angle for case in cases]
    assert [item["shading"] is None for item in result.items] == is_unchanged
    assert result.diagnostics["shading"] == {
        "mean": pytest.approx(0, abs=1e-9),
        "not_applicable": sum(is_unchanged),
    }
    for views in rendered.scenes().values():
        cool, warm = (views[Light.named("E", kelvin)].read() for kelvin in (6500, 2500))
        assert Diagnostics(cool, warm)(warm)["shading"] is None


@needs_shared
def test_real_pairs_without_labels_are_classified_by_their_pixels():
    arguments = [
        "evaluate",
        "--track",
        1,
        REAL / "truth",
        "--truth",
        REAL / "truth",
        "--metrics",
        "psnr",
        "--diagnostics",
    ]
    assert "--inputs" in run_cli(*arguments, exit_code=1).stderr
    assert "1.000 (3 n/a)" in run_cli(*arguments, "--inputs", REAL / "input").stdout


@pytest.mark.parametrize("size", [(128, 128), (128, 85), (9, 128), (47, 33)])
def test_wide_blurs_give_opencvs_levels(size):
    image = cv2.resize(create_image(0), size)
    for fraction in diagnostics._BLUR_FRACTIONS:
        expected = cv2.GaussianBlur(image, (0, 0), fraction * max(size))
        assert np.array_equal(diagnostics._blur_image(image, fraction), expected)
