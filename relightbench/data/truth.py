"""Reads ground truth, inputs and masks that the user gives as a directory, zip or table."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import Case, DepthMap, ImageTransform, Picture, Split, merge_marks
from relightbench.data.lighting import Lighting, require_estimated_lighting
from relightbench.data.matching import match_names, sort_naturally
from relightbench.data.naming import (
    ROLE_AND_MASK_SYNONYMS,
    list_scene_directories,
    parse_image_path,
    shorten_paths,
    strip_role_affixes,
)
from relightbench.errors import RelightbenchError, ValidationError, format_truncated_list
from relightbench.io import images
from relightbench.io.files import File

LABELS_FILE = "labels.csv"
UNUSED_MASKS_NOTE = "the masks in the data were not applied; give them as --masks to apply them"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".md", ".json", ".yaml", ".yml", ".xml", ".log", ".py")


def select_image_files(files: Sequence[File]) -> list[File]:
    """Return the files whose extension is that of an image."""
    return [file for file in files if file.suffix in images.SUFFIXES]


def list_unknown_files(files: Sequence[File]) -> list[File]:
    """Return the files that are neither images, nor text, nor named like an image."""
    stems = {file.stem.casefold() for file in select_image_files(files)}
    return [
        file
        for file in files
        if file.suffix not in images.SUFFIXES
        and file.suffix not in _TEXT_SUFFIXES
        and file.stem.casefold() not in stems
    ]


def is_labels_file(file: File) -> bool:
    """Return whether `file` is the table of scenes and lights beside a ground truth."""
    return file.name.lower() == LABELS_FILE


def is_table_file(file: File) -> bool:
    """Return whether `file` is a CSV, TSV or text file other than a readme."""
    return file.suffix in (".csv", ".tsv", ".txt") and not file.stem.lower().startswith("readme")


def is_guide_file(file: File) -> bool:
    """Return whether `file` is below a directory of guides."""
    return "guide" in map(ROLE_AND_MASK_SYNONYMS.get, file.directory_names)


def is_mask_file(file: File) -> bool:
    """Return whether `file` is below a directory of masks."""
    return "mask" in map(ROLE_AND_MASK_SYNONYMS.get, file.directory_names)


def exclude_guides(files: Sequence[File]) -> list[File]:
    """Return the files that are not below a directory of guides."""
    return [file for file in files if not is_guide_file(file)]


def index_pictures(files: Sequence[File], subject: str, nested: bool = False) -> dict[str, Picture]:
    """Return the images among `files` by name, in name order.

    Args:
        files: The files of a directory or zip.
        subject: What they are, for the error message.
        nested: Whether names include directories where stems repeat.

    Raises:
        ValidationError: If there is no image, or two have the same name.
    """
    files = select_image_files(files)
    names = shorten_paths([file.path_without_suffix if nested else file.stem for file in files])
    paths_by_name = defaultdict(list)
    for name, file in zip(names, files, strict=True):
        paths_by_name[name.casefold()].append(file.path)
    problems = [
        f"{format_truncated_list(paths)} share a name; give the directory that holds just one"
        for paths in paths_by_name.values()
        if len(paths) > 1
    ]
    if len(problems) > 3:  # Three examples show that whole directories repeat each other.
        problems[3:] = [f"and {len(problems) - 3} more names"]
    if problems or not files:
        raise ValidationError(f"{subject} cannot be used", problems or ["it holds no images"])
    pictures = dict(zip(names, map(Picture, files), strict=True))
    return {name: pictures[name] for name in sort_naturally(pictures)}


def read_truth(files: Sequence[File], benchmark: Benchmark, name: str) -> Split:
    """Return the split `name` whose ground truth and labels are `files`.

    Unless the benchmark fixes the names of its cases, each subdirectory is a scene.

    Raises:
        ValidationError: If the images or labels are ambiguous, or do not fit each other.
    """
    if benchmark.task.estimates_light:
        return require_estimated_lighting(benchmark.lighting).read_truth(files, name)
    mask_files = select_image_files(list(filter(is_mask_file, files)))
    files = [file for file in files if not is_mask_file(file)]
    pictures = _index_role(files, benchmark, "truth", f"the truth {name}")
    paths = [picture.file.path for picture in pictures.values()]
    scenes = [None] * len(paths) if benchmark.size else list_scene_directories(paths)
    cases = (
        Case(key, truth=truth, scene=scene)
        for (key, truth), scene in zip(pictures.items(), scenes, strict=True)
    )
    notes = [UNUSED_MASKS_NOTE] if mask_files else []
    if unknown_files := list_unknown_files(files):
        if links := [file.path for file in unknown_files if not file.disk_path.exists()]:
            problem = f"{format_truncated_list(links)} are broken links; repair or delete them"
            raise ValidationError(f"the truth {name} cannot be used", [problem])
        listing = format_truncated_list([file.path for file in unknown_files])
        notes.append(f"in the truth, files in no known image format were not used: {listing}")
    split = Split(name, tuple(cases), notes=tuple(notes))
    return apply_labels(split, list(filter(is_labels_file, files)), benchmark.lighting)


def read_input_cases(files: Sequence[File], benchmark: Benchmark) -> tuple[Case, ...]:
    """Return a case without ground truth for each input among `files`, named as when scored.

    Raises:
        ValidationError: If there is no input, or two have the same name.
    """
    pictures = _index_role(_select_inputs(files), benchmark, "input", "the directory of inputs")
    return tuple(Case(name, input=picture) for name, picture in pictures.items())


def _index_role(
    files: Sequence[File], benchmark: Benchmark, role: str, subject: str
) -> dict[str, Picture]:
    """Return the images by case name, which lacks any prefix or suffix that states `role`."""
    pictures = index_pictures(files, subject, nested=not benchmark.size)
    names = strip_role_affixes(list(pictures), role)
    renamed = dict(zip(names, pictures.values(), strict=True))
    return {
        name: Picture(renamed[name].file, benchmark.transform) for name in sort_naturally(names)
    }


def _select_inputs(files: Sequence[File]) -> list[File]:
    """Return `files` without guides, masks, and any ground truth that lies beside its input."""
    files = [file for file in exclude_guides(files) if not is_mask_file(file)]
    paths = list(map(parse_image_path, select_image_files(files)))
    keys = {path.bare_key.casefold() for path in paths if path.role == "input"}
    others = {
        path.file for path in paths if path.role != "input" and path.bare_key.casefold() in keys
    }
    return [file for file in files if file not in others]


def apply_labels(
    split: Split, label_files: Sequence[File], lighting: Lighting, allow_extra_rows: bool = False
) -> Split:
    """Return `split` with the scenes, lights and marks in `label_files`, if there are any.

    Raises:
        ValidationError: Unless each case has one row and, without `allow_extra_rows`, each row
            has a case.
    """
    if not label_files:
        return split
    tables = list(map(lighting.read_labels, label_files))
    rows = [row for table in tables for row in table.cases]
    candidates = [(row.name, row.name) for row in rows]
    matches = match_names([case.name for case in split.cases], candidates)
    problems = matches.problems
    if matches.extra and not (problems or allow_extra_rows):
        names = format_truncated_list(matches.extra)
        problems = [f"{names} have a row and no image; add the images, or delete the rows"]
    if problems:
        paths = format_truncated_list([file.path for file in label_files])
        raise ValidationError(f"the rows of {paths} do not fit the truth {split.name}", problems)
    cases = []
    for case in split.cases:
        row = rows[matches.indices[case.name]]
        scene = row.scene or case.scene
        cases.append(replace(case, scene=scene, light=row.light, source_light=row.source_light))
    mark = merge_marks(split.mark, *(table.mark for table in tables))
    return replace(split, cases=tuple(cases), mark=mark, label_files=tuple(label_files))


def create_depth_finder(files: Sequence[File]) -> Callable[[Picture | None], DepthMap | None]:
    """Return a lookup of the `.npy` file named like an image: beside it, or else the only one."""
    depth_files = [file for file in files if file.suffix == ".npy"]
    files_by_path = {file.path_without_suffix.casefold(): file for file in depth_files}
    files_by_stem = defaultdict(list)
    for file in depth_files:
        files_by_stem[file.stem.casefold()].append(file)

    def find_depth(picture: Picture | None) -> DepthMap | None:
        if picture is None:
            return None
        if file := files_by_path.get(picture.file.path_without_suffix.casefold()):
            return DepthMap(file)
        candidates = files_by_stem[picture.file.stem.casefold()]
        return DepthMap(candidates[0]) if len(candidates) == 1 else None

    return find_depth


def attach_inputs(
    split: Split,
    benchmark: Benchmark,
    files: Sequence[File],
    guides: Sequence[File] = (),
    require_guides: bool = True,
) -> Split:
    """Return `split` with the inputs, guides and depth maps that are named like its cases.

    Raises:
        ValidationError: If a case has no input or several. With `require_guides`, likewise
            for its guide, unless there are no guides at all.
    """
    names = [case.name for case in split.cases]
    if not split.has_case_names:
        pictures = index_pictures(files, "the directory of inputs")
        names = list(pictures) if len(pictures) == len(names) else names
    try:
        input_files = _match_files(names, files, "inputs", benchmark.lighting.strip_labels)
    except ValidationError:
        files = _select_inputs(files)
        input_files = _match_files(names, files, "inputs", benchmark.lighting.strip_labels)
    is_strict = require_guides and bool(select_image_files(guides))
    guide_files = _match_files(names, guides, "guides", is_strict=is_strict)
    find_depth = create_depth_finder(files)
    find_guide_depth = create_depth_finder(guides)
    cases = []
    for case, name in zip(split.cases, names, strict=True):
        source = Picture(input_files[name], benchmark.transform)
        guide = Picture(guide_files[name], benchmark.transform) if name in guide_files else None
        cases.append(
            replace(
                case,
                name=name,
                input=source,
                guide=guide,
                depth=find_depth(source),
                guide_depth=find_guide_depth(guide),
            )
        )
    return replace(split, cases=tuple(cases), has_case_names=True)


def attach_masks(split: Split, files: Sequence[File]) -> Split:
    """Return `split` with the image among `files` that is named like each case as its mask.

    A mask must have the size at which its ground truth is scored. It is intersected with any mask
    that the case already has.

    Raises:
        ValidationError: If a case has no mask or several.
    """
    mask_files = _match_files([case.name for case in split.cases], files, "masks")
    cases = []
    for case in split.cases:
        transform = _create_intersection(case.mask) if case.mask else None
        cases.append(replace(case, mask=Picture(mask_files[case.name], transform)))
    notes = tuple(note for note in split.notes if note != UNUSED_MASKS_NOTE)
    return replace(split, cases=tuple(cases), notes=notes)


def _create_intersection(mask: Picture) -> ImageTransform:
    def intersect_masks(decoded: images.DecodedImage) -> images.Pixels:
        pixels = mask.read()
        if pixels.shape != decoded.pixels.shape:
            sizes = (*images.get_image_size(pixels), *images.get_image_size(decoded.pixels))
            raise RelightbenchError("masks must be {} x {}, got {} x {}".format(*sizes))
        is_scored = images.extract_mask(decoded) & pixels.any(axis=2)
        return np.dstack([is_scored.astype(np.uint8) * 255] * 3)

    return ImageTransform(f"within-{images.hash_pixels(mask.read())}", intersect_masks)


def _match_files(
    names: Sequence[str],
    files: Sequence[File],
    subject: str,
    get_alias: Callable[[str], str] = str,
    is_strict: bool = True,
) -> dict[str, File]:
    """Return the one image among `files` for each of `names`. `is_strict` requires them all."""
    files = select_image_files(files)
    candidates = [(file.path_without_suffix, file.path) for file in files]
    matches = match_names(names, candidates, get_alias)
    if matches.problems and is_strict:
        raise ValidationError(f"the {subject} do not fit the truth", matches.problems)
    return {name: files[index] for name, index in matches.indices.items()}
