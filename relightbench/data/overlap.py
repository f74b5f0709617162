"""Identifies images by their pixels, so that training data can be checked against scored data."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from relightbench.data.cases import Case, Picture
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError
from relightbench.io import images, storage
from relightbench.utils.hashing import hash_bytes
from relightbench.utils.parallel import map_in_threads

_HASH_LENGTH = 16


def compute_pixel_hashes(
    pictures: Iterable[Picture], progress: bool = False
) -> dict[Picture, frozenset[str]]:
    """Return the hashes of each picture, decoding only files that changed since the last call.

    Two pictures are the same image if their sets intersect. A set holds the hash of the stored
    pixels and, if the picture has a transform, that of the transformed pixels, which an export
    writes. It is empty for an unreadable file and for a uniform image, which identifies no scene.

    Args:
        pictures: The pictures to hash. Repeats are hashed once.
        progress: Whether to show a progress bar while decoding.
    """
    keys = {picture: _get_cache_key(picture) for picture in pictures}
    caches = {root: _read_cache(root) for root in {picture.file.root for picture in keys}}
    hashes = {
        picture: caches[picture.file.root][key]
        for picture, key in keys.items()
        if key in caches[picture.file.root]
    }
    pending = [picture for picture in keys if picture not in hashes]
    label = "Hashing images" if progress and pending else None
    hashes.update(
        zip(
            pending,
            map_in_threads(_PictureHasher().hash_picture, pending, progress_label=label),
            strict=True,
        )
    )

    updates: dict[Path, dict[str, list[str]]] = defaultdict(dict)
    for picture in pending:
        if hashes[picture] and (key := keys[picture]):
            updates[picture.file.root][key] = hashes[picture]
    for root, entries in updates.items():
        storage.write_cache_file(_get_cache_path(root), json.dumps(caches[root] | entries).encode())
    return {picture: frozenset(hashes[picture]) for picture in keys}


def compute_case_hashes(cases: Iterable[Case], progress: bool = False) -> dict[str, frozenset[str]]:
    """Return the pixel hashes of the input and ground truth of each case, by case name."""
    pictures = {case.name: list(filter(None, (case.input, case.truth))) for case in cases}
    hashes = compute_pixel_hashes((item for group in pictures.values() for item in group), progress)
    return {
        name: frozenset().union(*(hashes[picture] for picture in group))
        for name, group in pictures.items()
    }


def exclude_overlap(scenes: Scenes, scored: Sequence[Case], progress: bool = False) -> Scenes:
    """Return `scenes` without those that contain the input or ground truth of a `scored` case.

    Their names are added to `overlapping_scenes`.
    """
    scored_hashes = frozenset().union(*compute_case_hashes(scored, progress).values())
    hashes = compute_pixel_hashes(scenes.list_pictures(), progress)
    names = [
        name
        for name, scene in scenes.items()
        if any(hashes[picture] & scored_hashes for picture in scene.values())
    ]
    overlapping = (*scenes.overlapping_scenes, *names)
    return replace(scenes.exclude_scenes(names), overlapping_scenes=overlapping)


class _PictureHasher:
    """Decodes byte-identical files once."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[str, object], list[str]] = {}

    def hash_picture(self, picture: Picture) -> list[str]:
        try:
            key = hash_bytes(picture.file.read()), picture.transform
            if key not in self._hashes:
                decoded, source = picture.decode_with_source()
                arrays = [source.pixels, decoded.pixels] if picture.transform else [source.pixels]
                hashes = {images.hash_pixels(array) for array in arrays if not _is_uniform(array)}
                self._hashes[key] = sorted(value[:_HASH_LENGTH] for value in hashes)
        except RelightbenchError:
            return []
        return self._hashes[key]


def _is_uniform(pixels: images.Pixels) -> bool:
    return all((rows == pixels[0, 0]).all() for rows in (pixels[len(pixels) // 2], pixels))


def _get_cache_key(picture: Picture) -> str | None:
    stamp = picture.file.get_stamp()
    return stamp and hash_bytes(f"{stamp}|{picture.transform and picture.transform.name}".encode())


def _get_cache_path(root: Path) -> Path:
    return (
        storage.get_cache_directory()
        / "decoded"
        / "hashes"
        / hash_bytes(ascii(root.absolute()).encode())
    )


def _read_cache(root: Path) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = json.loads(
        storage.read_cache_file(_get_cache_path(root)) or "{}"
    )
    return entries
