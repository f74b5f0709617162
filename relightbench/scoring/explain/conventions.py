"""The ways in which papers compute PSNR, RMSE, SSIM and LPIPS, including known mistakes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import cv2
import numpy as np
from PIL import Image

from relightbench.io.images import IntensityArray, Pixels, get_image_size, resize_bicubic
from relightbench.metrics.lpips.network import LpipsWeights
from relightbench.metrics.pixelwise import compute_mse, convert_mse_to_psnr
from relightbench.metrics.signed import SIGNED_ZERO
from relightbench.metrics.ssim import SSIM_WINDOWS, compute_ssim

RESIZED_SIDE = 256
_RESIZED_SIZE = (RESIZED_SIDE, RESIZED_SIDE)


def _resize_with_pillow(image: Pixels, resampling: Image.Resampling) -> Pixels:
    return np.array(Image.fromarray(image).resize(_RESIZED_SIZE, resampling))


def _resize_with_opencv(image: Pixels, interpolation: int) -> Pixels:
    return np.asarray(cv2.resize(image, _RESIZED_SIZE, interpolation=interpolation), np.uint8)


_RESIZERS: dict[str, Callable[[Pixels], Pixels]] = {
    "Pillow bicubic": partial(_resize_with_pillow, resampling=Image.Resampling.BICUBIC),
    "Pillow bilinear": partial(_resize_with_pillow, resampling=Image.Resampling.BILINEAR),
    "OpenCV bilinear": partial(_resize_with_opencv, interpolation=cv2.INTER_LINEAR),
    "OpenCV bicubic": partial(_resize_with_opencv, interpolation=cv2.INTER_CUBIC),
    "OpenCV area": partial(_resize_with_opencv, interpolation=cv2.INTER_AREA),
}


@dataclass(frozen=True)
class Geometry:
    """What is done to both images before any metric: a border crop, a resize, or neither."""

    crop_border: int = 0
    resizer: str = ""

    def __str__(self) -> str:
        if self.resizer:
            return f"resized to {RESIZED_SIDE} x {RESIZED_SIDE} ({self.resizer})"
        return f"{self.crop_border} pixels cropped" if self.crop_border else "full size"

    def apply(self, prediction: Pixels, target: Pixels) -> tuple[Pixels, Pixels]:
        """Return the transformed pair. A prediction of another size is resized to match."""
        if self.resizer:
            return _RESIZERS[self.resizer](prediction), _RESIZERS[self.resizer](target)
        if prediction.shape != target.shape:
            prediction = resize_bicubic(prediction, get_image_size(target))
        inside = slice(self.crop_border, -self.crop_border or None)
        return prediction[inside, inside].copy(), target[inside, inside].copy()


GEOMETRIES = (
    Geometry(),
    *(Geometry(crop_border=border) for border in (2, 4, 8)),
    *(Geometry(resizer=name) for name in _RESIZERS),
)


@dataclass(frozen=True)
class Convention:
    """One way to compute one metric.

    Attributes:
        metric: `psnr`, `rmse`, `ssim` or `lpips`.
        description: How it is computed.
        measure: Returns a statistic of one pair. Conventions that share it share its results.
        aggregate: Returns the score from every pair's statistic and pixel count.
        field: The value of the signature's field for `metric`, which `evaluate` also writes.
        deviations: Further signature fields, for choices that `evaluate` does not offer.
        is_mistake: Whether it misuses a library, and so gets no signature.
    """

    metric: str
    description: str
    measure: Callable[[Pixels, Pixels], float]
    aggregate: Callable[[Sequence[float], Sequence[int]], float] = lambda values, _: fmean(values)
    field: str = ""
    deviations: tuple[str, ...] = ()
    is_mistake: bool = False


def _mix_channels(image: Pixels, weights: tuple[float, ...], offset: float = 0) -> IntensityArray:
    """Return one weighted sum of the channels, repeated in all three."""
    return cv2.transform(image.astype(np.float64), np.array([[*weights, offset]] * 3))


@dataclass(frozen=True)
class _ColourSpace:
    key: str
    description: str
    convert: Callable[[Pixels], IntensityArray]

    def get_deviations(self, metric: str) -> tuple[str, ...]:
        return () if self.key == "rgb" else (f"{metric}-colour:{self.key}",)


_RGB = _ColourSpace("rgb", "RGB", lambda image: image)
_COLOUR_SPACES = (
    _RGB,
    _ColourSpace(
        "luma",
        "luma (Y of YCbCr, as MATLAB and BasicSR)",
        partial(_mix_channels, weights=(65.481 / 255, 128.553 / 255, 24.966 / 255), offset=16),
    ),
    _ColourSpace(
        "grey",
        "8-bit grey (as OpenCV and Pillow)",
        lambda image: cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB),
    ),
    _ColourSpace(
        "grey-709",
        "grey (as scikit-image's rgb2gray)",
        partial(_mix_channels, weights=(0.2125, 0.7154, 0.0721)),
    ),
)


def _measure_converted(
    metric: Callable[[IntensityArray, IntensityArray], float],
    convert: Callable[[Pixels], IntensityArray],
    prediction: Pixels,
    target: Pixels,
) -> float:
    return metric(convert(prediction), convert(target))


def _aggregate_errors(
    convert_mse: Callable[[float], float],
    is_pooled: bool,
    errors: Sequence[float],
    pixel_counts: Sequence[int],
) -> float:
    if is_pooled:
        return convert_mse(fmean(errors, pixel_counts))
    return fmean(map(convert_mse, errors))


def _generate_error_conventions(
    metric: str,
    description: str,
    measure: Callable[[Pixels, Pixels], float],
    convert_mse: Callable[[float], float],
    deviations: tuple[str, ...],
) -> Iterator[Convention]:
    """Yield the mean over images, and the value of the pooled error."""
    yield Convention(
        metric,
        f"{description}, mean over images",
        measure,
        aggregate=partial(_aggregate_errors, convert_mse, False),
        deviations=deviations,
    )
    yield Convention(
        metric,
        f"{description}, from the error pooled over all images",
        measure,
        aggregate=partial(_aggregate_errors, convert_mse, True),
        deviations=(*deviations, f"{metric}-average:pooled"),
    )


def generate_psnr_conventions() -> Iterator[Convention]:
    """Yield PSNR in each colour space, averaged or pooled, and with uint8 overflow."""
    for space in _COLOUR_SPACES:
        measure = partial(_measure_converted, compute_mse, space.convert)
        yield from _generate_error_conventions(
            "psnr", space.description, measure, convert_mse_to_psnr, space.get_deviations("psnr")
        )
    yield Convention(
        "psnr",
        "RGB, with squared errors that overflow in uint8",
        lambda prediction, target: float(np.square(prediction - target).mean()),
        aggregate=partial(_aggregate_errors, convert_mse_to_psnr, False),
        is_mistake=True,
    )


def _scale_rmse(span: float, mse: float) -> float:
    return math.sqrt(mse) * span / 255


def generate_rmse_conventions() -> Iterator[Convention]:
    """Yield RMSE on each usual scale, averaged or pooled."""
    for low, high in ((0, 1), (-1, 1), (0, 255)):
        yield from _generate_error_conventions(
            "rmse",
            f"RGB from {low} to {high}",
            compute_mse,
            partial(_scale_rmse, high - low),
            deviations=() if (low, high) == (0, 1) else (f"rmse-span:{high - low}",),
        )


def _pad_for_gaussian_window(image: Pixels, border_type: int) -> IntensityArray:
    radius = len(SSIM_WINDOWS["gaussian"].taps) // 2
    return cv2.copyMakeBorder(image, radius, radius, radius, radius, border_type, value=(0, 0, 0))


def _create_ssim_convention(
    variant: str,
    description: str,
    convert: Callable[[Pixels], IntensityArray],
    deviations: tuple[str, ...] = (),
    is_mistake: bool = False,
) -> Convention:
    window = "Gaussian 11 x 11" if variant == "gaussian" else "uniform 7 x 7"
    return Convention(
        "ssim",
        f"{window} window, {description}",
        partial(_measure_converted, partial(compute_ssim, variant=variant), convert),
        field=variant,
        deviations=deviations,
        is_mistake=is_mistake,
    )


def generate_ssim_conventions() -> Iterator[Convention]:
    """Yield SSIM with each window and colour space, with padded borders, and on other ranges."""
    for space in _COLOUR_SPACES:
        for variant in SSIM_WINDOWS:
            deviations = space.get_deviations("ssim")
            yield _create_ssim_convention(variant, space.description, space.convert, deviations)
    for key, library, border_type in (
        ("mirrored", "torchmetrics", cv2.BORDER_REFLECT_101),
        ("zero", "pytorch-ssim", cv2.BORDER_CONSTANT),
    ):
        yield _create_ssim_convention(
            "gaussian",
            f"RGB, {key} padding (as {library})",
            partial(_pad_for_gaussian_window, border_type=border_type),
            deviations=(f"ssim-padding:{key}",),
        )
    yield _create_ssim_convention(
        "uniform",
        "RGB from -1 to 1 (as signed_ssim)",
        lambda image: image - SIGNED_ZERO,
        deviations=("ssim-range:signed",),
    )
    for variant in SSIM_WINDOWS:
        yield _create_ssim_convention(
            variant,
            "RGB from 0 to 1 with data_range=2 (scikit-image's old default for floats)",
            lambda image: image / 2,
            is_mistake=True,
        )


def generate_lpips_conventions(weights: LpipsWeights) -> Iterator[Convention]:
    """Yield LPIPS with `weights`, on the right input range and on two wrong ones."""
    from relightbench.metrics.lpips.cpu import CpuLpips  # imports Numba

    model = CpuLpips(weights)

    def compute_distance(prediction: IntensityArray, target: IntensityArray) -> float:
        return float(model.compare_images(prediction[None], target[None])[0])

    def misread_range(peak: float, image: Pixels) -> IntensityArray:
        return (image.astype(np.float32) * (peak / 255) + 1) * SIGNED_ZERO

    network = {"alex": "AlexNet", "vgg": "VGG"}[weights.network]
    yield Convention("lpips", network, compute_distance, field=weights.label)
    for peak in (1, 255):
        yield Convention(
            "lpips",
            f"{network}, given values from 0 to {peak} where it expects -1 to 1",
            partial(_measure_converted, compute_distance, partial(misread_range, peak)),
            is_mistake=True,
        )
