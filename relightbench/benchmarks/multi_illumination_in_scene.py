"""Multi-Illumination under the in-scene protocol of UniRelight (2025)."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from relightbench.benchmarks import multi_illumination
from relightbench.benchmarks.multi_illumination import (
    LIGHTS,
    MULTI_ILLUMINATION,
    ROOMS_FILE,
    CaseDraw,
    MultiIlluminationData,
    create_case,
    find_test_scenes,
    find_training_scenes,
    select_guide_scene,
)
from relightbench.data.cases import Case, ImageTransform, Picture, Split
from relightbench.data.truth import attach_masks, is_mask_file
from relightbench.errors import RelightbenchError
from relightbench.io import images, storage
from relightbench.io.files import open_files
from relightbench.utils.hashing import hash_bytes

# Each is a width and a height.
FULL_SIZE = 6000, 4000  # the frame in which `meta.json` locates the probes
RESIZED_SIZE = 864, 486
SIZE = 832, 448
_LIGHT_OFFSET = 12

_Box = tuple[int, int, int, int]  # left, top, right, bottom in the resized frame


def _crop_center(pixels: images.Pixels) -> images.Pixels:
    left, top = ((outer - inner) // 2 for outer, inner in zip(RESIZED_SIZE, SIZE, strict=True))
    return pixels[top : top + SIZE[1], left : left + SIZE[0]].copy()


def _resize_and_crop(decoded: images.DecodedImage) -> images.Pixels:
    resized = Image.fromarray(decoded.pixels).resize(RESIZED_SIZE, Image.Resampling.BILINEAR)
    return _crop_center(np.asarray(resized))


_FRAME = ImageTransform("in-scene", _resize_and_crop)


def _read_probe_boxes(path: Path) -> list[_Box]:
    """Return the bounding boxes of both light probes in a `meta.json`, rounded outwards."""
    x_scale, y_scale = (
        resized / full for resized, full in zip(RESIZED_SIZE, FULL_SIZE, strict=True)
    )
    try:
        record = storage.read_json(path, "scene description")
        return [
            (
                max(0, math.floor(box["x"] * x_scale)),
                max(0, math.floor(box["y"] * y_scale)),
                math.ceil((box["x"] + box["w"]) * x_scale),
                math.ceil((box["y"] + box["h"]) * y_scale),
            )
            for box in (record[probe]["bounding_box"] for probe in ("chrome", "gray"))
        ]
    except (OSError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise RelightbenchError(
            f"{path} must give the bounding_box of the chrome and gray probes, which this protocol "
            f"masks ({error!r}); restore it from the scene's archive"
        ) from error


def _draw_probe_mask(boxes: list[_Box], decoded: images.DecodedImage) -> images.Pixels:
    mask = np.full((RESIZED_SIZE[1], RESIZED_SIZE[0], 3), 255, np.uint8)
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = 0
    return _crop_center(mask)


def _create_probe_mask(picture: Picture) -> Picture:
    """Return the mask of a scene, as a transform of one of its images."""
    boxes = _read_probe_boxes(picture.file.disk_path.with_name("meta.json"))
    draw_mask = partial(_draw_probe_mask, boxes)
    return Picture(picture.file, ImageTransform(f"probes-{boxes}", draw_mask, is_memoized=True))


def iter_case_draws() -> Iterator[CaseDraw]:
    """Yield all 750 cases. Each guide scene is drawn by a hash of the case's name."""
    for scene in multi_illumination.TEST_SCENES:
        for source in LIGHTS:
            name = f"{scene}_{source:02d}"
            guide = select_guide_scene(scene, int(hash_bytes(name.encode()), 16))
            yield name, scene, source, (source + _LIGHT_OFFSET) % len(LIGHTS), guide


def _list_cases(directory: Path, split: str) -> list[Case]:
    scenes = find_test_scenes(directory, split, _FRAME)
    cases = [create_case(scenes, draw) for draw in iter_case_draws()]
    if (directory / ROOMS_FILE).exists():  # Rendered rooms have no probes.
        return cases
    masks = {name: _create_probe_mask(scene[0]) for name, scene in scenes.items()}
    return [replace(case, mask=masks[str(case.scene)]) for case in cases]


class _InSceneData(MultiIlluminationData):
    def iter_draws(self) -> Iterator[CaseDraw]:
        return iter_case_draws()

    def _read_truth(self, truth: Path, name: str, stack: ExitStack) -> Split:
        split = super()._read_truth(truth, name, stack)
        if masks := list(filter(is_mask_file, stack.enter_context(open_files(truth)))):
            return attach_masks(split, masks)
        note = "this truth has no mask/ directory, so the protocol's probe masks are absent"
        return replace(split, notes=(*split.notes, note))


MULTI_ILLUMINATION_IN_SCENE = replace(
    MULTI_ILLUMINATION,
    name="multi-illumination-in-scene",
    cases=_list_cases,
    metrics=("psnr", "ssim", "lpips"),
    ranked_by="psnr",
    size=SIZE,
    protocol="unirelight-1",
    title="Multi-Illumination, in-scene",
    scenes=partial(find_training_scenes, transform=_FRAME),
    data_class=_InSceneData,
)
