"""Validates predicted images: whether they can be scored, and whether they were saved wrongly."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial

import cv2
import numpy as np
from numpy.typing import NDArray

from relightbench.data.cases import Picture, Split
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images
from relightbench.scoring.cache import ScoreCache
from relightbench.scoring.submission import ValidationReport
from relightbench.utils.parallel import map_in_threads

SWAPPED_NOTE = "red and blue look swapped (OpenCV reads and writes BGR)"
IDENTICAL_NOTE = "identical to the truth"
BLACK_NOTE = "all black, though the truth is not (were values from 0 to 1 saved as 8 bits?)"

_SPLIT_SAMPLE_SIZE = 16
_MIN_SPLIT_SAMPLE_SIZE = 8  # without the other split's inputs
# Predictions that resemble neither split favour either one by chance, so three quarters of the
# sample must correlate better with the other split's inputs by this margin.
_CORRELATION_MARGIN = 0.1
# Unrelated scenes correlate below this, and one scene under two lights usually above it.
_MAX_CHANCE_CORRELATION = 0.15
# An image is in the wrong orientation if the other one raises its correlation by this much.
_ORIENTATION_MARGIN = 0.2


@dataclass(frozen=True)
class ImageMetadata:
    """What validation needs to know about a decoded image."""

    pixel_hash: str
    width: int
    height: int
    notes: Sequence[str]
    mark: str
    orientation: int

    @property
    def size(self) -> images.Size:
        return self.width, self.height


class CachedImage:
    """A picture that is decoded at most once, and not at all if cached metadata suffices."""

    def __init__(self, picture: Picture, cache: ScoreCache | None = None) -> None:
        self.picture = picture
        self.cache = cache or ScoreCache()

    @cached_property
    def decoded(self) -> images.DecodedImage:
        return self.picture.decode()

    @cached_property
    def metadata(self) -> ImageMetadata:
        transform_name = self.picture.transform.name if self.picture.transform else ""
        key = ("image metadata", self.picture.file.get_stamp(), transform_name)
        values = self.cache.get_or_compute(key, lambda: asdict(self._compute_metadata()))
        return ImageMetadata(**values)

    def _compute_metadata(self) -> ImageMetadata:
        width, height = images.get_image_size(self.decoded.pixels)
        return ImageMetadata(
            pixel_hash=images.hash_pixels(self.decoded.pixels),
            width=width,
            height=height,
            notes=self.decoded.notes,
            mark=self.decoded.mark,
            orientation=self.decoded.orientation,
        )


@dataclass
class ImageResult:
    """The validation result and metric values of one image file."""

    path: str = ""
    problem: str = ""
    pixel_hash: str = ""
    is_resized: bool = False
    notes: list[str] = field(default_factory=list)
    values: dict[str, float | None] = field(default_factory=dict)


def validate_image(
    prediction: CachedImage, reference: CachedImage | images.Size, resize: bool
) -> ImageResult:
    """Check that `prediction` decodes, and has the size and orientation of `reference`.

    Args:
        prediction: The submitted image.
        reference: Its ground truth or input, or else only the expected width and height.
        resize: Whether another size is accepted.
    """
    path = prediction.picture.file.path
    try:
        metadata = prediction.metadata
    except RelightbenchError as error:
        return ImageResult(path, problem=str(error))
    if isinstance(reference, CachedImage):
        if problem := _detect_wrong_orientation(prediction, reference):
            return ImageResult(path, problem=f"{path} {problem}")
        size = reference.metadata.size
    else:
        size = reference
    result = ImageResult(path, pixel_hash=metadata.pixel_hash, notes=list(metadata.notes))
    if metadata.size == size:
        return result
    actual_size = f"{metadata.width} x {metadata.height}"
    if not resize:
        advice = "save it at that size, or score with --resize"
        if metadata.size == size[::-1]:
            advice = "its sides are exchanged, as when an input's EXIF orientation is not applied"
        problem = f"{path} is {actual_size}, not {size[0]} x {size[1]}; {advice}"
        return ImageResult(path, problem=problem)
    result.is_resized = True
    result.notes.append(f"resized from {actual_size} (bicubic)")
    return result


def _detect_wrong_orientation(prediction: CachedImage, reference: CachedImage) -> str | None:
    """Describe a prediction that fits `reference` only if an EXIF orientation is disregarded."""
    actual = prediction.metadata
    expected = reference.metadata
    if actual.orientation != 1:
        correction = images.invert_orientation(actual.orientation)
        problem = (
            f"has EXIF orientation {actual.orientation}, but fits only without it; remove the tag "
            "from an image that is already upright"
        )
    elif expected.orientation != 1:
        correction = expected.orientation
        problem = (
            f"fits {reference.picture.file.path} only as that is stored, before its EXIF "
            f"orientation {expected.orientation} is applied; orient the inputs when loading them "
            "(PIL.ImageOps.exif_transpose), or copy their EXIF tag to the predictions"
        )
    else:
        return None
    is_transposing = correction >= 5
    if is_transposing and (actual.width - actual.height) * (expected.width - expected.height) < 0:
        return problem

    def compute_margin() -> float:
        """Compare content, since a flipped, square or resized image can have the right size."""
        pixels = prediction.decoded.pixels
        target = _extract_texture(reference.decoded.pixels)
        corrected = _extract_texture(images.orient_pixels(pixels, correction))
        return float(corrected @ target) - max(0, float(_extract_texture(pixels) @ target))

    key = ("orientation margin", actual.pixel_hash, expected.pixel_hash, correction)
    margin = prediction.cache.get_or_compute(key, compute_margin)
    return problem if margin > _ORIENTATION_MARGIN else None


def summarize_image_results(results: Sequence[ImageResult]) -> ValidationReport:
    """Return every problem in `results`, and one note for each distinct finding."""
    paths_by_note = defaultdict(list)
    for result in results:
        for note in result.notes:
            paths_by_note[note].append(result.path)
    # A channel swap affects every file, so a minority that looks swapped is only badly predicted.
    if len(paths_by_note.get(SWAPPED_NOTE, ())) * 2 < len(results):
        paths_by_note.pop(SWAPPED_NOTE, None)
    return ValidationReport(
        problems=[result.problem for result in results if result.problem],
        notes=[f"{note}: {format_truncated_list(paths)}" for note, paths in paths_by_note.items()],
    )


def detect_saving_mistakes(prediction: images.Pixels, target: images.Pixels) -> list[str]:
    """Return a note if `prediction` equals `target`, is black, or has red and blue swapped."""
    step = max(1, min(target.shape[:2]) // 64)
    predicted = prediction[::step, ::step].reshape(-1, 3).astype(float)
    expected = target[::step, ::step].reshape(-1, 3).astype(float)
    if np.array_equal(predicted, expected) and np.array_equal(prediction, target):
        return [IDENTICAL_NOTE]
    if predicted.max() <= 1 and prediction.max() <= 1 < target.max():
        return [BLACK_NOTE]
    if np.square(predicted[:, ::-1] - expected).sum() >= np.square(predicted - expected).sum():
        return []
    # Swapping also brings a cool image closer to a warm target, so require that object colours,
    # which no change of light reverses, are anticorrelated too.
    predicted_colour = _extract_object_colour(predicted)
    expected_colour = _extract_object_colour(expected)
    norm = np.linalg.norm(predicted_colour) * np.linalg.norm(expected_colour)
    return [SWAPPED_NOTE] if predicted_colour @ expected_colour < -0.3 * norm else []


def _extract_object_colour(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return red minus blue of the N x 3 `samples`, less its cubic fit to brightness."""
    colour = samples[:, 0] - samples[:, 2]
    basis = np.vander(samples.mean(axis=1) / 255, 4)
    return np.asarray(colour - basis @ np.linalg.lstsq(basis, colour)[0], np.float64)


def _extract_texture(pixels: images.Pixels) -> NDArray[np.float64]:
    """Return a unit vector of high-pass brightness at 64 x 64, which relighting mostly keeps."""
    thumbnail = cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_AREA)
    brightness = np.sqrt(thumbnail.mean(axis=2))
    texture = (brightness - cv2.GaussianBlur(brightness, (0, 0), 2)).ravel()
    return np.asarray(texture / (np.linalg.norm(texture) + 1e-6), np.float64)


def _read_texture(picture: Picture) -> NDArray[np.float64]:
    return _extract_texture(picture.read())


def detect_wrong_split(
    split: Split, predictions: dict[str, Picture], cache: ScoreCache
) -> list[str]:
    """Return a problem if `predictions` are for another split, whose cases have the same names."""
    if other_split := split.confusable_split:
        is_wrong = _matches_other_split(split, other_split, predictions, cache)
        problem = (
            f"these images match the inputs of the {other_split.name} split better than those of "
            f"the {split.name} split, whose items have the same names; predict from the "
            f"{split.name} inputs"
        )
    else:
        is_wrong = _shows_other_scenes(split, predictions, cache)
        problem = (
            "these images show other scenes than the expected ones. The validation and test items "
            "have the same names, so they are probably for the other split; predict from this "
            "split's inputs"
        )
    advice = "If they are for this split, the command accepts them with --skip-split-check"
    return [f"{problem}. {advice}"] if is_wrong else []


def _matches_other_split(
    split: Split, other_split: Split, predictions: dict[str, Picture], cache: ScoreCache
) -> bool:
    inputs = {case.name: case.input for case in split.cases if case.input}
    other_inputs = {case.name: case.input for case in other_split.cases if case.input}

    def get_margin(name: str) -> float:
        pictures = (predictions[name], other_inputs[name], inputs[name])
        key = ["split margin", *(picture.file.get_stamp() for picture in pictures)]
        with suppress(RelightbenchError):  # Scoring reports a damaged file.
            return float(cache.get_or_compute(key, partial(_compute_margin, *pictures)))
        return 0

    names = [name for name in predictions if name in inputs and name in other_inputs]
    margins = map_in_threads(get_margin, names[:_SPLIT_SAMPLE_SIZE])
    return bool(margins and np.quantile(margins, 0.25) > _CORRELATION_MARGIN)


def _compute_margin(prediction: Picture, other_input: Picture, own_input: Picture) -> float:
    return float(
        _read_texture(prediction) @ (_read_texture(other_input) - _read_texture(own_input))
    )


def _shows_other_scenes(split: Split, predictions: dict[str, Picture], cache: ScoreCache) -> bool:
    pairs = [
        (predictions[case.name], scene)
        for case in split.cases
        if case.name in predictions and (scene := case.input or case.truth)
    ][:_SPLIT_SAMPLE_SIZE]
    if len(pairs) < _MIN_SPLIT_SAMPLE_SIZE:
        return False
    key = ["other scenes", *(picture.file.get_stamp() for pair in pairs for picture in pair)]
    with suppress(RelightbenchError):  # Scoring reports a damaged file.
        return bool(cache.get_or_compute(key, partial(_are_unrelated_pairs, pairs)))
    return False


def _are_unrelated_pairs(pairs: Sequence[tuple[Picture, Picture]]) -> bool:
    """Return whether the predictions are real images that match their scenes only by chance."""
    predictions, scenes = (
        np.array(map_in_threads(_read_texture, pictures)) for pictures in zip(*pairs, strict=True)
    )
    # Flat images, one image for all cases, and noise are poor predictions, not other scenes.
    mutual_correlations = (predictions @ predictions.T)[np.triu_indices(len(predictions), 1)]
    are_distinct = np.median(mutual_correlations) < 0.5
    are_smooth = np.median((predictions[:, 1:] * predictions[:, :-1]).sum(axis=1)) > 0.2
    correlations = abs(predictions @ scenes.T)
    # Where many cases share a scene, the quantile reflects true matches and not chance.
    chance_level = min(float(np.quantile(correlations, 0.85)), _MAX_CHANCE_CORRELATION)
    are_unrelated = np.median(correlations.diagonal()) < chance_level
    return bool(are_distinct and are_smooth and are_unrelated)
