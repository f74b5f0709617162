"""Scoring of light estimates on track 2."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import relightbench
from relightbench.benchmarks.vidit.lights import LIGHTS, Light, compute_light_errors
from tests.support import create_image, run_cli, save_image, write_zip

TRUTH = "image,angle,temperature\nImage300,0,2500\nImage301,0,6500\nImage302,90,4500\n"
CLEAN = "image,angle,temperature\nImage300,315,0.25\nImage301,180,1\nImage302,0,0.125\n"


@pytest.fixture
def score_table(tmp_path):
    def write_and_score(text, truth=TRUTH):
        (tmp_path / "truth.csv").write_text(truth)
        (tmp_path / "results.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return relightbench.evaluate(
            tmp_path / "results.csv", track=2, truth=tmp_path / "truth.csv"
        )

    return write_and_score


def test_losses_equal_hand_computed_values(score_table):
    result = score_table(CLEAN)
    assert [item["angle_loss"] for item in result.items] == [1 / 16, 1, 1 / 4]
    assert [item["temperature_loss"] for item in result.items] == [1 / 16, 0, 9 / 64]
    assert result.scores == pytest.approx(
        {
            "loss": (21 / 16 + 13 / 64) / 3,
            "angle_loss": 21 / 16 / 3,
            "temperature_loss": 13 / 64 / 3,
            # Modulo 180, 315 degrees are 135 off and 180 degrees are perfect.
            "printed_loss": math.sqrt(9 / 16 + 0 + 1 / 4 + 13 / 64),
            "angle_accuracy": 0,
            "temperature_accuracy": 1 / 3,
        }
    )


def test_random_guess_has_the_analytic_expected_loss():
    errors = [compute_light_errors(guess, light) for guess in LIGHTS for light in LIGHTS]
    assert sum(error["angle_loss"] for error in errors) / 1600 == 11 / 32
    assert sum(error["temperature_loss"] for error in errors) / 1600 == 1 / 4


@given(st.floats(-360, 720), st.floats(-360, 720))
def test_angle_loss_uses_the_shorter_arc(first, second):
    between = math.acos(math.cos(math.radians(first - second))) / math.pi
    errors = compute_light_errors(Light(first, 2500), Light(second, 2500))
    assert errors["angle_loss"] == pytest.approx(between**2, abs=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Our results; final, really\n" + CLEAN,
        CLEAN.replace("315", "-45").replace(",0,", ",360,"),
        "TEMPERATURE,Direction,Image\n"
        "3000K,n,image302.png\n3500 K,NW,a\\Image300.PNG\n6500,S,Image301\n",
        ",image,angle (deg),temperature [K]\n"
        "0,Image300,315°,3500\n1,Image301,180,6500\n2,Image302,0,3000",
        CLEAN.removeprefix("image"),
        "0.25,315\n1,180\n0.125,0\n",
        "Results\n0,25;315\n1;180\n\n0,125;0\n",
        "2.5e-01 3.15e+02\n1.0e+00 1.8e+02\n1.25e-01 0.0e+00\n",
    ],
)
def test_table_variants_score_identically(score_table, text):
    clean = score_table(CLEAN)
    result = score_table(text)
    assert (result.items, result.predictions_hash) == (clean.items, clean.predictions_hash)
    assert any("by position" in note for note in result.notes) == ("mage" not in text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("180", "NaN"), "line 3: the angle 'NaN'"),
        (CLEAN.replace(",1\n", ",\n"), "line 3: the temperature ''"),
        (CLEAN + "Image300,0,0\n", r"more than once \(Image300 on line 2, Image300 on line 5"),
        (CLEAN.replace("Image301,180,1\n", ""), "add Image301"),
        (CLEAN.replace("0.25", "3500"), "mixed units"),
        (CLEAN.replace("angle,temperature", "temperature,angle"), "swapped"),
        (CLEAN.replace("315", "5.5").replace("180", "3.14"), "radians"),
        (CLEAN.replace("315", "8").replace("180", "5").replace(",0,", ",1,"), "class numbers"),
        (CLEAN.replace(".", ","), "decimal commas"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("0.25,315\n1,180\n", "2 rows for 3 images"),
        ("nan,nan\n0.25,315\n1,180\n0.125,0\n", "line 1: the angle 'nan'"),
        ("315,0.25\n180,1\n0,0.125\n", "swapped"),
        ("angle,temperature\n315,0.25\n180,1\n0,0.125\n", "without an image column"),
        ("", "holds no table"),
    ],
)
def test_errors_name_the_row_or_cause(score_table, text, message):
    with pytest.raises(relightbench.RelightbenchError, match=message):
        score_table(text)


def test_truth_formats_share_one_signature(score_table, tmp_path):
    clean = score_table(CLEAN)
    bare = score_table(CLEAN, truth="0,0\n1,0\n0.5,90\n")
    for name in ("Image300_2500_N", "Image301_6500_N", "Image302_4500_E"):
        save_image(tmp_path / "images" / f"{name}.png", create_image(0))
    archive = write_zip(
        tmp_path / "entry.zip",
        {"a/results.csv": CLEAN, "readme.txt": "runtime per image [s] : 0,5"},
    )
    named = relightbench.evaluate(archive, track=2, truth=tmp_path / "images")
    for result in (bare, named):
        assert (result.scores, result.signature) == (clean.scores, clean.signature)
    assert named.runtime_seconds == 0.5
    assert score_table(CLEAN, truth=TRUTH.replace("90", "45")).signature != clean.signature


def test_headerless_table_is_rejected_if_name_order_is_ambiguous(score_table):
    with pytest.raises(relightbench.RelightbenchError, match="sort in two ways"):
        score_table("0,0\n1,90\n", truth="image,angle,temperature\nScene2,0,0\nScene10,90,1\n")


def test_validate_counts_rows(tmp_path):
    (table := tmp_path / "results.csv").write_text("0.5,90\n" * 45)
    assert "is a valid" in run_cli("validate", "--track", 2, table).stdout
    table.write_text("0.5,90\n" * 44)
    assert "44 rows for 45" in run_cli("validate", "--track", 2, table, exit_code=1).stderr
