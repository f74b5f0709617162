"""Writes distinct image pairs of any number and size, for timing."""

import io
import json
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import relightbench
from relightbench.benchmarks.multi_illumination import LIGHTS, TEST_SCENES
from relightbench.data.cases import Picture
from relightbench.io import images
from relightbench.utils.parallel import map_in_threads

PILLOW_COMPRESSION = 6  # Pillow's default level, at which most submissions are saved
_MAX_SOURCE_COUNT = 45


def _generate_pair(seed: int) -> list[images.Pixels]:
    """Return one multi-scale texture under two different spotlights, with a dark surround."""
    random = np.random.default_rng(seed)
    layers = (random.random((side, side, 3), np.float32) for side in (8, 48, 300))
    texture = sum(
        cv2.resize(layer, (1024, 1024), interpolation=cv2.INTER_CUBIC) for layer in layers
    )
    y, x = np.indices((1024, 1024, 1), sparse=True)[:2]
    lights = (np.exp(-((x - centre) ** 2 + (y - 700) ** 2) / 2e5) for centre in (400, 700))
    return [np.clip(texture * light * 130 - 8, 0, 255).astype(np.uint8) for light in lights]


@cache
def _read_source_pairs(directory: Path | None) -> list[list[images.Pixels]]:
    if directory is None:
        return map_in_threads(_generate_pair, range(6))
    names = sorted(path.name for path in (directory / "truth").glob("*.png"))
    if not names:
        raise SystemExit(f"{directory} needs input/ and truth/ with PNG files of the same names")
    return [
        [Picture.at(directory / role / name).read() for role in ("input", "truth")]
        for name in names[:_MAX_SOURCE_COUNT]
    ]


def load_source_pairs(directory: Path | None, size: images.Size) -> list[list[images.Pixels]]:
    """Return each input and truth in `directory`, or generated ones, resized to `size`."""
    pairs = _read_source_pairs(directory)
    return [[images.resize_bicubic(image, size) for image in pair] for pair in pairs]


def derive_pair(source_pairs: list[list[images.Pixels]], index: int) -> list[images.Pixels]:
    """Return a source pair, shifted horizontally so that each `index` gives other pixels."""
    return [np.roll(image, 3 * index, axis=1) for image in source_pairs[index % len(source_pairs)]]


def encode_image(pixels: images.Pixels, file_format: str, compression: int | None = None) -> bytes:
    """Encode with Pillow, or for a PNG without a `compression` level with our faster encoder."""
    if file_format == "PNG" and compression is None:
        return images.encode_png(pixels)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, file_format, compress_level=compression)
    return stream.getvalue()


def write_pairs(
    directory: Path,
    pairs_directory: Path | None,
    count: int,
    side: int,
    submission_count: int = 1,
    compression: int | None = None,
) -> tuple[Path, list[Path]]:
    """Write `count` truths and some submissions, all distinct, and return their directories."""
    source_pairs = load_source_pairs(pairs_directory, (side, side))
    truth_directory = directory / "truth"
    submissions = [directory / f"entry{number}" for number in range(submission_count)]
    for path in (truth_directory, *submissions):
        path.mkdir(parents=True)

    def write_case(index: int) -> None:
        source, truth = derive_pair(source_pairs, index)
        name = f"Image{index:03d}.png"
        (truth_directory / name).write_bytes(encode_image(truth, "PNG", compression))
        for number, submission in enumerate(submissions):
            fraction = number / (submission_count + 1)
            blend = cv2.addWeighted(source, 1 - fraction, truth, fraction, 0)
            (submission / name).write_bytes(
                encode_image(np.asarray(blend, np.uint8), "PNG", compression)
            )

    map_in_threads(write_case, range(count))
    return truth_directory, submissions


def write_multi_illumination_scenes(directory: Path, pairs_directory: Path | None) -> Path:
    """Write the 30 test scenes at their published size, and return `directory`."""
    photographs = [truth for _, truth in load_source_pairs(pairs_directory, (1500, 1000))]

    def write_scene(index: int) -> None:
        (scene := directory / TEST_SCENES[index]).mkdir(parents=True)
        probes = {
            name: {"bounding_box": {"x": x + 10 * index, "y": 2610, "w": 700, "h": 700}}
            for name, x in (("chrome", 1210), ("gray", 3910))
        }
        (scene / "meta.json").write_text(json.dumps(probes))
        for light in LIGHTS:
            pixels = np.roll(photographs[index % len(photographs)], 25 * index + 7 * light, axis=1)
            (scene / f"dir_{light}_mip2.jpg").write_bytes(encode_image(pixels, "JPEG"))

    map_in_threads(write_scene, range(len(TEST_SCENES)))
    return directory


def export_role(data: Path, benchmark: str, role: str, directory: Path) -> Path:
    """Write each case's `input` or `truth` as a PNG file, and return `directory`."""
    paths: dict[Picture, list[Path]] = {}
    for case in relightbench.DataRoot(data).split(benchmark=benchmark).cases:
        paths.setdefault(getattr(case, role), []).append(directory / f"{case.name}.png")

    def write_picture(picture: Picture) -> None:
        content = images.encode_png(picture.read())
        for path in paths[picture]:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    map_in_threads(write_picture, list(paths))
    return directory
