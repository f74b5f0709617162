"""Lazily decoded images, the cases that they form, and splits of cases."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from relightbench.errors import RelightbenchError
from relightbench.io import depth, images, storage
from relightbench.io.files import ZIP_ERRORS, File, FileError
from relightbench.utils.hashing import hash_bytes

# The words of a mark, which rendered and exported files carry.
SYNTHETIC = "synthetic"
PRIVATE = "private"


@dataclass(frozen=True)
class ImageTransform:
    """The preprocessing that a protocol applies to a stored image, such as a resize.

    Attributes:
        name: Identifies the transform in cache keys, so it must change whenever `apply` does.
        apply: Maps the decoded file to H x W x 3 8-bit RGB.
        is_memoized: Whether results are kept in memory, for small images that many cases share.
        is_cached: Whether results are kept on disk, for sources that are slow to decode.
    """

    name: str
    apply: Callable[[images.DecodedImage], images.Pixels]
    is_memoized: bool = False
    is_cached: bool = False


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file that is decoded, and transformed, on demand."""

    file: File
    transform: ImageTransform | None = None

    @classmethod
    def at(cls, path: storage.PathLike) -> "Picture":
        """Return the picture stored at `path`, without opening it."""
        return cls(File(Path(path).parent, Path(path).name))

    def read(self) -> images.Pixels:
        """Return the transformed pixels as H x W x 3 8-bit RGB."""
        return self.decode().pixels

    def decode(self) -> images.DecodedImage:
        """Return the transformed pixels with the metadata of the file.

        Raises:
            RelightbenchError: If the file cannot be read or decoded.
        """
        if self.transform and self.transform.is_memoized and (stamp := self.file.get_stamp()):
            decoded = _decode_memoized(self, stamp)
            return replace(decoded, pixels=decoded.pixels.copy())
        return _decode_picture(self)

    def decode_with_source(self) -> tuple[images.DecodedImage, images.DecodedImage]:
        """Return the transformed image and the stored one, and fill the transform's disk cache.

        Raises:
            RelightbenchError: If the file cannot be read or decoded.
        """
        stamp = self.file.get_stamp() if self.transform and self.transform.is_cached else None
        try:
            source = images.decode_image(self.file.read())
            if self.transform is None:
                return source, source
            pixels = self.transform.apply(source)
            decoded = images.DecodedImage(pixels, orientation=source.orientation, mark=source.mark)
        except (FileError, images.ImageError) as error:
            raise RelightbenchError(f"{self.file.path} {error}") from error
        if stamp and decoded.pixels.shape != source.pixels.shape:
            _write_cached_image(self, stamp, decoded)
        return decoded, source

    def read_stored_size(self) -> images.Size:
        """Return the width and height in the file's header, or (0, 0) if that is unreadable."""
        with suppress(*images.DECODING_ERRORS, *ZIP_ERRORS), self.file.open() as stream:
            return images.read_image_size(stream)
        return 0, 0

    def read_pixel_count(self) -> int:
        """Return the pixel count in the file's header, or 0 if decoding would reject the file."""
        width, height = self.read_stored_size()
        return width * height if width * height <= images.MAX_PIXEL_COUNT else 0


def _decode_picture(picture: Picture) -> images.DecodedImage:
    is_cached = picture.transform and picture.transform.is_cached
    return (_read_cached_image(picture) if is_cached else None) or picture.decode_with_source()[0]


def _get_cache_path(picture: Picture) -> Path:
    """Return a path that does not depend on the stamp, so that a changed file replaces its copy."""
    key = (
        picture.file.root.absolute(),
        picture.file.path,
        picture.transform and picture.transform.name,
    )
    return storage.get_cache_directory() / "resized" / hash_bytes(ascii(key).encode())[:32]


def _write_cached_image(picture: Picture, stamp: str, decoded: images.DecodedImage) -> None:
    header = json.dumps([stamp, decoded.pixels.shape, decoded.orientation, decoded.mark]).encode()
    storage.write_cache_file(_get_cache_path(picture), header + b"\n" + decoded.pixels.tobytes())


def _read_cached_image(picture: Picture) -> images.DecodedImage | None:
    if not (content := storage.read_cache_file(_get_cache_path(picture))):
        return None
    header_length = content.index(b"\n") + 1
    stamp, shape, orientation, mark = json.loads(content[:header_length])
    if stamp != picture.file.get_stamp():
        return None
    pixels = np.frombuffer(content, np.uint8, offset=header_length).reshape(shape)
    return images.DecodedImage(pixels.copy(), orientation=orientation, mark=mark)


@lru_cache(maxsize=800)
def _decode_memoized(picture: Picture, stamp: str) -> images.DecodedImage:
    """Decode `picture` once for each `stamp` of its file."""
    return _decode_picture(picture)


@dataclass(frozen=True, slots=True)
class DepthMap:
    """A `.npy` file of depth from 0 to 1."""

    file: File

    @classmethod
    def at(cls, path: storage.PathLike) -> "DepthMap":
        """Return the depth map stored at `path`, without opening it."""
        return cls(Picture.at(path).file)

    def read(self, size: images.Size | None = None) -> depth.Depth:
        """Return H x W floats from 0 to 1, resized to `size` (width, height) if that is given.

        Raises:
            RelightbenchError: If the file holds no valid depth map.
        """
        try:
            values = depth.decode_depth(self.file.read())
        except (FileError, depth.DepthError) as error:
            raise RelightbenchError(f"{self.file.path} {error}") from error
        return depth.resize_depth(values, size) if size else values


@dataclass(frozen=True)
class Case:
    """One scored item. A field is None where it is unknown or its file is absent.

    Attributes:
        name: The file name of its prediction, without the extension. It may contain directories.
        truth: The ground truth image.
        input: The image that a method receives.
        guide: An image of another scene under the target light.
        light: The light of `truth`, or the label of an estimation case.
        source_light: The light of `input`.
        scene: Groups cases that are not statistically independent.
        depth: The depth of `input`.
        guide_depth: The depth of `guide`.
        tags: Values by which breakdowns group the cases.
        mask: Only the pixels where it is non-zero are scored.
    """

    name: str
    truth: Picture | None = None
    input: Picture | None = None
    guide: Picture | None = None
    light: Any = None
    source_light: Any = None
    scene: str | None = None
    depth: DepthMap | None = None
    guide_depth: DepthMap | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    mask: Picture | None = None


@dataclass(frozen=True)
class Split:
    """Cases that are scored together, sorted by name.

    Attributes:
        name: The name in results and messages.
        cases: At least one case.
        mark: `SYNTHETIC`, `PRIVATE`, both or neither. Its images may carry further marks.
        has_case_names: False if a headerless table identified the cases by position only.
        label_files: The tables from which the ground truth was read.
        confusable_split: The inputs of another split whose cases have the same names.
        notes: Remarks on the data, which every result on this split repeats.
    """

    name: str
    cases: tuple[Case, ...]
    mark: str = ""
    has_case_names: bool = True
    label_files: tuple[File, ...] = ()
    confusable_split: "Split | None" = None
    notes: tuple[str, ...] = ()

    @property
    def has_inputs(self) -> bool:
        """Whether every case has its input."""
        return all(case.input for case in self.cases)

    @property
    def is_private(self) -> bool:
        """Whether its name, path or labels say so. Its images may carry the mark too."""
        return PRIVATE in self.mark


def merge_marks(*marks: str) -> str:
    """Return the mark that has every word of `marks`."""
    return " ".join(
        word for word in (SYNTHETIC, PRIVATE) if any(word in mark.lower() for mark in marks)
    )


def read_split_mark(split: Split) -> str:
    """Return the mark of `split`, merged with the one in its first image."""
    picture = split.cases[0].truth or split.cases[0].input
    return merge_marks(split.mark, picture.decode().mark if picture else "")
