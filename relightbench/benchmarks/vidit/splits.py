"""Builds the training scenes and the splits from the files of a `ViditStore`."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from relightbench.benchmarks.vidit.holdout import create_track1_case, draw_cases
from relightbench.benchmarks.vidit.layout import (
    FULL_SET,
    SMALL_SET,
    SMALL_SIDE,
    TRAINING_DEPTH,
    Part,
    list_depth_parts,
    list_input_parts,
)
from relightbench.benchmarks.vidit.lighting import VIDIT_LIGHTING
from relightbench.benchmarks.vidit.lights import (
    LIGHTS,
    TRACK1_SOURCE,
    TRACK1_TARGET,
    Light,
    parse_labelled_name,
)
from relightbench.benchmarks.vidit.store import ViditStore
from relightbench.data.benchmark import ESTIMATE, RELIGHT, Benchmark, Task
from relightbench.data.cases import SYNTHETIC, Case, DepthMap, ImageTransform, Picture, Split
from relightbench.data.matching import sort_naturally
from relightbench.data.root import IncompleteTruthError
from relightbench.data.scenes import Scenes
from relightbench.data.truth import (
    attach_inputs,
    index_pictures,
    read_input_cases,
    read_truth,
    select_image_files,
)
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images
from relightbench.io.files import File

_ScenePictures = dict[str, dict[Light, Picture]]


def _downsample_image(decoded: images.DecodedImage) -> images.Pixels:
    """Resize a full-size image as the organisers did for AIM's track 3."""
    if SYNTHETIC in decoded.mark or len(decoded.pixels) <= SMALL_SIDE:
        return decoded.pixels
    return images.resize_bicubic(decoded.pixels, (SMALL_SIDE, SMALL_SIDE))


_DOWNSAMPLE = ImageTransform("halved", _downsample_image)


def load_training_scenes(store: ViditStore, task: Task) -> Scenes:
    """Return the complete scenes under all 40 lights, or track 1's pairs if only those are here.

    Raises:
        RelightbenchError: If `store` has no complete scene that serves `task`.
    """
    store.require_usable()
    has_depth = store.edition.has_depth
    is_small = task.has_guide and not has_depth
    preferred = (SMALL_SET, FULL_SET) if is_small else (FULL_SET, SMALL_SET)
    part = next((part for part in preferred if part in store.index), None)
    if part:
        pictures = _group_labelled_files(store.index[part], _DOWNSAMPLE if is_small else None)
    else:
        pictures = _group_pairs(store) if task.has_fixed_target else {}
    if not pictures:
        raise RelightbenchError(
            f"{store.path} holds no training scenes for this task. Get VIDIT with\n"
            f"  {store.get_repair_command(task if has_depth else ESTIMATE, 'train')}\n"
            "or render synthetic scenes, and then pass --data scenes:\n"
            "  relightbench data render scenes --scenes 100 --size 64"
        )
    depth_files = store.index.get(TRAINING_DEPTH, []) if has_depth else []
    scenes = Scenes(
        pictures={name: pictures[name] for name in sort_naturally(pictures)},
        lighting=VIDIT_LIGHTING,
        depths={file.stem: DepthMap(file) for file in depth_files},
        is_paired=not part and has_depth,
    ).select_complete(LIGHTS if part else [TRACK1_SOURCE, TRACK1_TARGET])
    if not scenes:
        missing = format_truncated_list(scenes.missing_images)
        raise RelightbenchError(
            f"no training scene is complete, for lack of {missing}; run\n"
            f"  {store.get_repair_command(part.task if part else RELIGHT, 'train')}"
        )
    return scenes


def _group_labelled_files(files: list[File], transform: ImageTransform | None) -> _ScenePictures:
    """Group files that are named like Image239_4500_E.png by scene and light."""
    pictures: _ScenePictures = defaultdict(dict)
    for file in files:
        if label := parse_labelled_name(file.stem):
            scene, light = label
            other = pictures[scene].get(light)
            # Both sizes of the training set use these names, and the larger can serve as either.
            if other is None or file.size > other.file.size:
                pictures[scene][light] = Picture(file, transform)
    return pictures


def _group_pairs(store: ViditStore) -> _ScenePictures:
    pictures: _ScenePictures = defaultdict(dict)
    for role, light in (("input", TRACK1_SOURCE), ("truth", TRACK1_TARGET)):
        for file in select_image_files(store.index.get(Part(RELIGHT.number, "train", role), [])):
            pictures[file.stem][light] = Picture(file)
    return pictures


def create_training_split(scenes: Scenes, task: Task) -> Split:
    """Return cases of `task` on the training scenes. Guided ones are a fixed sample."""
    if task.estimates_light:
        cases = [
            Case(f"{name}_{light.name}", input=scenes[name][light], light=light, scene=name)
            for name in scenes
            for light in LIGHTS
        ]
    else:
        specs = draw_cases(list(scenes), 0) if task.has_guide else map(create_track1_case, scenes)
        cases = [spec.create_case(scenes) for spec in specs if spec.track == task.number]
    return Split("train", tuple(cases))


def load_stored_split(store: ViditStore, benchmark: Benchmark, name: str) -> Split:
    """Return the validation split, or an organiser's test split.

    Raises:
        IncompleteTruthError: If the ground truth has other cases than the split should.
    """
    task = benchmark.task
    files = store.get_files(Part(task.number, name, "truth"))
    expected = {key.casefold() for key in store.list_expected_names(task, name)}
    if task.makes_images:  # Before the labels are read, which would report a missing image too.
        actual = {file.stem.casefold() for file in select_image_files(files)}
    else:
        actual = {case.name.casefold() for case in read_truth(files, benchmark, name).cases}
    if len(actual) != len(expected) or (task.makes_images and actual != expected):
        raise IncompleteTruthError(
            f"the {name} truth in {store.path} has {len(actual)} items, and not the "
            f"{len(expected)} expected; run\n  {store.get_repair_command(task, name)}"
        )
    split = read_truth(files, benchmark, name)
    if task.has_fixed_target:
        cases = (
            replace(create_track1_case(case.name).create_case(), truth=case.truth)
            for case in split.cases
        )
        split = replace(split, cases=tuple(cases))
    with suppress(RelightbenchError):  # Scoring needs no inputs, and prediction checks for them.
        split = _attach_stored_inputs(store, benchmark, split)
    return _attach_confusable_split(store, task, split) if benchmark.splits_share_names else split


def load_input_split(store: ViditStore, benchmark: Benchmark, name: str) -> Split:
    """Return the validation or test split with only its inputs, and those of the other one.

    Raises:
        RelightbenchError: If its inputs are absent.
    """
    try:
        files = store.get_files(Part(benchmark.task.number, name, "input"))
    except RelightbenchError as error:
        raise RelightbenchError(f"{error}\nor give the {name} inputs as --inputs") from error
    split = Split(name, read_input_cases(files, benchmark))
    return _attach_confusable_split(store, benchmark.task, split)


def _attach_confusable_split(store: ViditStore, task: Task, split: Split) -> Split:
    """Return the validation or test `split` with the other one's inputs, which share its names."""
    other = "test" if split.name == "validation" else "validation"
    try:
        pictures = index_pictures(store.get_files(Part(task.number, other, "input")), other)
    except RelightbenchError:
        return split
    cases = tuple(Case(name, input=picture) for name, picture in pictures.items())
    return replace(split, confusable_split=Split(other, cases))


def _attach_stored_inputs(store: ViditStore, benchmark: Benchmark, split: Split) -> Split:
    image_parts = list_input_parts(benchmark.task, split.name)
    depth_parts = list_depth_parts(benchmark.task, split.name)
    files = (
        store.get_files(image_part) + store.index.get(depth_part, [])
        for image_part, depth_part in zip(image_parts, depth_parts, strict=True)
    )
    inputs, *guides = files
    return attach_inputs(
        split, benchmark, inputs, guides[0] if guides else (), require_guides=False
    )
