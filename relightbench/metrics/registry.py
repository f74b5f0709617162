"""Every built-in metric's heading, direction, range and description."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class MetricSpec:
    """How a metric is displayed and ranked."""

    heading: str
    direction: int  # 1 if higher is better, -1 if lower is, and 0 if unknown
    description: str = ""
    decimals: int = 3  # as papers print it
    minimum: float = -math.inf
    maximum: float = math.inf
    is_skewed: bool = False  # mostly at one end of its range, with rare large errors
    is_mean: bool = True  # whether a split's score is the mean of its items' values


def _create_light_spec(
    heading: str, direction: int, description: str, maximum: float = 1
) -> MetricSpec:
    return MetricSpec(
        heading, direction, description, decimals=4, minimum=0, maximum=maximum, is_skewed=True
    )


# If a benchmark's ranking metric was not computed, the first computed one here decides the rank.
METRIC_SPECS = {
    "signed_rmse": MetricSpec(
        "Signed RMSE", -1, "the root mean squared error on values from -1 to 1", minimum=0
    ),
    "signed_ssim": MetricSpec(
        "Signed SSIM", 1, "SSIM on values from -1 to 1", minimum=-1, maximum=1
    ),
    "corrected_rmse": MetricSpec(
        "Corrected RMSE", -1, "signed RMSE after removing each channel's mean error", minimum=0
    ),
    "corrected_ssim": MetricSpec(
        "Corrected SSIM", 1, "signed SSIM after the same correction", minimum=-1, maximum=1
    ),
    "mps": MetricSpec(
        "MPS", 1, "the mean perceptual score, (SSIM + 1 - LPIPS) / 2", decimals=4, maximum=1
    ),
    "ssim": MetricSpec("SSIM", 1, "structural similarity", minimum=-1, maximum=1),
    "lpips": MetricSpec("LPIPS", -1, "a learned perceptual distance", minimum=0),
    "psnr": MetricSpec(
        "PSNR", 1, "the peak signal-to-noise ratio in decibels", decimals=2, minimum=0
    ),
    "rmse": MetricSpec("RMSE", -1, "the root mean squared error on values from 0 to 1", minimum=0),
    "delta_e": MetricSpec(
        "Delta E", -1, "the mean CIEDE2000 colour difference", decimals=2, minimum=0
    ),
    "gain_psnr": MetricSpec(
        "Gain PSNR", 1, "PSNR after scaling each channel by its best gain", decimals=2, minimum=0
    ),
    "ms_ssim": MetricSpec("MS-SSIM", 1, "multi-scale structural similarity", minimum=0, maximum=1),
    "dists": MetricSpec("DISTS", -1, "a learned distance of structure and texture", minimum=0),
    "fid": MetricSpec(
        "FID", -1, "the Fréchet Inception distance of the whole set", decimals=2, is_mean=False
    ),
    "kid": MetricSpec(
        "KID", -1, "the kernel Inception distance of the whole set", decimals=4, is_mean=False
    ),
    "loss": _create_light_spec(
        "Loss", -1, "the sum of the angle and temperature losses", maximum=2
    ),
    "angle_loss": _create_light_spec(
        "Angle loss", -1, "the mean squared error of the angle, in half turns"
    ),
    "temperature_loss": _create_light_spec(
        "Temperature loss", -1, "the mean squared error of the temperature, scaled from 0 to 1"
    ),
    "printed_loss": MetricSpec(
        "Printed loss", -1, "the loss as the challenge report prints it", decimals=4, is_mean=False
    ),
    "angle_accuracy": _create_light_spec("Angle accuracy", 1, "the share of right directions"),
    "temperature_accuracy": _create_light_spec(
        "Temperature accuracy", 1, "the share of right temperatures"
    ),
}

DIAGNOSTIC_SPECS = {
    "shading": MetricSpec(
        "Shading", 1, "how far the light moved, from 0 for a copy of the input to 1 for the truth"
    ),
    "shadows": MetricSpec("Shadows", 1, "the mean of Removed and Cast"),
    "shadows_removed": MetricSpec(
        "Removed", 1, "the same as Shading, where a shadow should disappear"
    ),
    "shadows_cast": MetricSpec("Cast", 1, "the same as Shading, where a shadow should appear"),
    "colour_error": MetricSpec(
        "Colour error",
        -1,
        "the mean angle between predicted and true colours, in degrees",
        decimals=2,
    ),
}

SIGNED_METRICS = ("signed_rmse", "signed_ssim", "corrected_rmse", "corrected_ssim")
IMAGE_METRICS = (
    *SIGNED_METRICS,
    *("psnr", "ssim", "lpips", "rmse", "delta_e", "gain_psnr", "ms_ssim", "dists"),
)
SET_METRICS = ("fid", "kid")  # These score a whole set, and have no per-image values.
UNBOUNDED_METRICS = ("psnr", "gain_psnr")  # These are infinite for an exact prediction.


def compute_mps(ssim: float, lpips: float) -> float:
    """Return the mean perceptual score: equation 1 of the AIM 2020 report."""
    return 0.5 * (ssim + 1 - lpips)
