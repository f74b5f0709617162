"""Fills a data directory with rendered scenes."""

import secrets
from pathlib import Path
from typing import NamedTuple

from relightbench.benchmarks.registry import DataRoot
from relightbench.benchmarks.vidit.store import RENDER_FILE, RENDER_FORMAT_VERSION
from relightbench.data.maintenance import is_damaged
from relightbench.errors import RelightbenchError, format_truncated_list, require_minimum
from relightbench.io import storage
from relightbench.io.files import File, list_files
from relightbench.io.locks import lock_directory
from relightbench.synthetic.plans import RenderPlan, create_outdoor_plan, create_room_plan
from relightbench.synthetic.workers import run_render_tasks

SCENE_COUNTS = range(10, 10_001)
RENDERER = 3  # Increment it with any change to the pixels, so that no directory mixes versions.
SECRET_FILE = "private/seed.json"


class _Family(NamedTuple):
    record_file: str
    sizes: range
    relative_cost: int  # the time and memory for a given `size`, relative to an outdoor scene


_FAMILIES = {
    "outdoor": _Family(RENDER_FILE, range(32, 4097), 1),
    "rooms": _Family("rooms.json", range(32, 1025), 4),
}


def render(
    folder: storage.PathLike,
    *,
    family: str = "outdoor",
    scenes: int = 100,
    size: int = 128,
    seed: int = 0,
    validation: int | None = None,
    private: bool = False,
    progress: bool = False,
) -> DataRoot:
    """Render a synthetic data set, or finish or repair one that has the same settings.

    Args:
        folder: The output directory.
        family: "outdoor" for square images in the layout of VIDIT, or "rooms" for 3:2 images in
            the layout of Multi-Illumination.
        scenes: The number of training and validation scenes, from 10 to 10,000. Rooms have no
            validation split, and 30 test scenes in addition.
        size: The height of the images in pixels, from 32 to 4096, or to 1024 for rooms.
        seed: A non-negative integer that determines the scenes.
        validation: How many of `scenes` are for validation; by default, a fifth.
        private: Whether to add a test split from a secret random seed.
        progress: Whether to show a progress bar.

    Returns:
        The rendered data.

    Raises:
        RelightbenchError: An argument is out of range, or `folder` contains other files.
    """
    if family not in _FAMILIES:
        raise RelightbenchError(f"family must be outdoor or rooms, got {family!r}")
    if family == "rooms" and (private or validation is not None):
        raise RelightbenchError("validation and private apply only to family outdoor, got rooms")
    record_file, sizes, relative_cost = _FAMILIES[family]
    _check_range("scenes", scenes, SCENE_COUNTS)
    _check_range("size", size, sizes)
    validation_count = 0
    if family == "outdoor":
        validation_count = scenes // 5 if validation is None else validation
        _check_range("validation", validation_count, range(2, scenes - 1))
    require_minimum("seed", seed, 0)
    directory = Path(folder).expanduser()
    settings = {
        "scenes": scenes,
        "size": size,
        "seed": seed,
        "renderer": RENDERER,
        "training_scenes": scenes - validation_count,
    }
    with lock_directory(directory):
        existing_paths = {file.path for file in list_files(directory)}
        _check_stored_settings(directory / record_file, settings, existing_paths)
        secret = _resolve_secret(directory, private, existing_paths)
        if family == "rooms":
            plan = create_room_plan(scenes, seed)
        else:
            plan = create_outdoor_plan(scenes, validation_count, seed, secret)
        unplanned_paths = existing_paths - plan.list_paths() - {record_file, SECRET_FILE}
        _check_unplanned_files(directory, unplanned_paths, secret is not None)

        record = {"format": "relightbench-render", "format_version": RENDER_FORMAT_VERSION}
        record |= settings
        storage.write_json(directory / record_file, record | {"finished": False})
        if secret is not None and SECRET_FILE not in existing_paths:
            _write_secret(directory, secret)
        storage.remove_stale_temporary_files(directory, recursive=True)
        _fill(directory, plan, size, relative_cost, progress)
        storage.write_json(directory / record_file, record | {"finished": True})
    return DataRoot(directory)


def read_secret(directory: Path) -> int | None:
    """Return the seed of the test split in `directory`, or None if it is not stored there."""
    path = directory / SECRET_FILE
    return int(storage.read_record(path, "seed", 1)["seed"], 16) if path.exists() else None


def _write_secret(directory: Path, secret: int) -> None:
    path = directory / SECRET_FILE
    path.parent.mkdir(mode=0o700, exist_ok=True)
    record = {"format": "relightbench-seed", "format_version": 1, "seed": f"{secret:032x}"}
    storage.write_json(path, record)


def _resolve_secret(directory: Path, private: bool, existing_paths: set[str]) -> int | None:
    if SECRET_FILE in existing_paths:
        return read_secret(directory)
    if private and any("/test" in path for path in existing_paths):
        raise RelightbenchError(
            f"{directory} contains a test split but not {SECRET_FILE}; restore that file"
        )
    return secrets.randbits(128) if private else None


def _check_range(name: str, value: int, allowed: range) -> None:
    if value not in allowed:
        raise RelightbenchError(f"{name} must be from {allowed[0]} to {allowed[-1]}, got {value}")


def _check_stored_settings(
    record_path: Path, settings: dict[str, int], existing_paths: set[str]
) -> None:
    """Raise unless the directory of `record_path` is empty or was rendered with `settings`."""
    directory = record_path.parent
    if not record_path.exists():
        if existing_paths:
            listing = format_truncated_list(sorted(existing_paths))
            raise RelightbenchError(f"{directory} contains {listing}; render into a new directory")
        return
    stored = storage.read_record(record_path, "render", RENDER_FORMAT_VERSION)
    if stored["renderer"] != RENDERER:
        raise RelightbenchError(
            f"{directory} was rendered by another release, whose pixels differ. It still works as "
            "--data, but cannot be finished or repaired; render into a new directory"
        )
    if differences := [f"{key} {stored[key]}" for key in settings if stored[key] != settings[key]]:
        raise RelightbenchError(
            f"{directory} contains a render with {', '.join(differences)}; "
            "render into a new directory"
        )


def _check_unplanned_files(directory: Path, paths: set[str], has_secret: bool) -> None:
    if not has_secret:  # An organiser may move `private/` elsewhere and keep the test inputs here.
        paths = {path for path in paths if "/test/" not in path}
    if paths:
        listing = format_truncated_list(sorted(paths))
        raise RelightbenchError(f"{directory} also contains {listing}; move that elsewhere")


def _fill(directory: Path, plan: RenderPlan, size: int, relative_cost: int, progress: bool) -> None:
    """Write the files of `plan` that are missing or truncated."""
    run_render_tasks(
        plan.create_tasks(
            size, lambda path: is_damaged(File(directory, path), decode=path.endswith(".jpg"))
        ),
        lambda path, content: storage.write_file(directory / path, content),
        pixel_count=relative_cost * size**2,
        progress_label="Rendering" if progress else None,
    )
    for path, table in plan.tables.items():
        storage.write_file(directory / path, table)
