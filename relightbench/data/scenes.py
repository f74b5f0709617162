"""Training data: an image for each scene and light."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relightbench.data.cases import Case, DepthMap, Picture
from relightbench.data.lighting import Lighting
from relightbench.io import storage
from relightbench.io.files import File
from relightbench.utils.hashing import hash_bytes
from relightbench.utils.parallel import map_in_threads

_CHUNK_SIZE = 200  # Part of the fingerprint that stored runs hold, so it must not change.


@dataclass(frozen=True)
class Scenes(Mapping[str, Mapping[Any, Picture]]):
    """Scenes in name order. `scenes[name][light].read()` returns an image.

    Attributes:
        pictures: The images by scene name and light.
        lighting: What is known about the lights.
        depths: The depth maps by scene name.
        missing_images: The images for lack of which scenes were left out.
        is_paired: Whether each scene has only an input, its ground truth and perhaps a guide.
        overlapping_scenes: The scenes that were left out because the scored split shows them too.
    """

    pictures: Mapping[str, Mapping[Any, Picture]]
    lighting: Lighting = field(default_factory=Lighting)
    depths: Mapping[str, DepthMap] = field(default_factory=dict)
    missing_images: tuple[str, ...] = ()
    is_paired: bool = False
    overlapping_scenes: tuple[str, ...] = ()

    @classmethod
    def from_cases(cls, cases: Iterable[Case]) -> "Scenes":
        """Return each case as a scene whose lights are "input", "truth" and "guide"."""
        pictures = {}
        depths = {}
        for case in cases:
            roles = {"input": case.input, "truth": case.truth, "guide": case.guide}
            pictures[case.name] = {role: picture for role, picture in roles.items() if picture}
            if case.depth:
                depths[case.name] = case.depth
        return cls(pictures, depths=depths, is_paired=True)

    def __getitem__(self, name: str) -> Mapping[Any, Picture]:
        return self.pictures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.pictures)

    def __len__(self) -> int:
        return len(self.pictures)

    @property
    def lights(self) -> tuple[Any, ...]:
        """The lights that every scene has."""
        first_scene: Iterable[Any] = next(iter(self.values()), {})
        lights = self.lighting.lights or list(first_scene)
        return tuple(light for light in lights if all(light in scene for scene in self.values()))

    @property
    def first_picture(self) -> Picture:
        """The first scene under its first light."""
        return next(iter(next(iter(self.values())).values()))

    def list_pictures(self) -> list[Picture]:
        """Return every scene under each of its lights."""
        return [picture for scene in self.values() for picture in scene.values()]

    def exclude_scenes(self, names: Collection[str]) -> "Scenes":
        """Return the scenes other than `names`, which are compared case-insensitively."""
        excluded = {name.casefold() for name in names}
        pictures = {name: self[name] for name in self if name.casefold() not in excluded}
        return replace(self, pictures=pictures)

    def select_complete(self, lights: Collection[Any]) -> "Scenes":
        """Return the scenes that have all `lights`, with the others' gaps as `missing_images`."""
        gaps = [(name, light) for name in self for light in lights if light not in self[name]]
        missing = tuple(f"{name}_{self.lighting.format_light(light)}" for name, light in gaps)
        return replace(self.exclude_scenes([name for name, _ in gaps]), missing_images=missing)

    def compute_fingerprint(self) -> str:
        """Return a hash of all files' bytes. They are read again only if a file has changed."""
        files = [picture.file for picture in self.list_pictures()]
        files += [self.depths[name].file for name in self if name in self.depths]
        stamps = [file.get_stamp() for file in files]
        cache_path = storage.get_cache_directory() / "decoded" / "known" / _hash_repr(stamps)
        if all(stamps) and (cached := storage.read_cache_file(cache_path)):
            return cached.decode()
        chunks = [files[start : start + _CHUNK_SIZE] for start in range(0, len(files), _CHUNK_SIZE)]
        fingerprint = _hash_repr(map_in_threads(_compute_checksums, chunks))
        if all(stamps):
            storage.write_cache_file(cache_path, fingerprint.encode())
        return fingerprint


def _compute_checksums(files: Sequence[File]) -> list[int]:
    checksums = {file: zlib.crc32(file.read()) for file in set(files)}
    return [checksums[file] for file in files]


def _hash_repr(value: object) -> str:
    return hash_bytes(repr(value).encode())[:16]
