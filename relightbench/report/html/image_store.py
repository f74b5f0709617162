"""The directory of full-size images beside the report page."""

import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Self

from relightbench.data.cases import PRIVATE, SYNTHETIC, Picture
from relightbench.errors import RelightbenchError
from relightbench.io import images, storage
from relightbench.utils.hashing import hash_bytes

_FILE_NAME = re.compile(r"[0-9a-f]{16}\.png")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB8_FORMAT = (8, 2)  # IHDR's bit depth and colour type
_PIXEL_CHUNKS = (b"IHDR", b"IDAT", b"IEND")
_IGNORED_CHUNKS = (b"pHYs", b"tIME")


class ImageStore:
    """Writes images as PNG files that a browser shows with exactly the scored pixels.

    Files are named by a hash of their source, so a rerun writes only new ones. As a context
    manager, it removes unused files on success, because they could show what the new page hides,
    and removes the files that it created on failure.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._existing_names = self._list_names()
        self._used_names = set[str]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        kept_names = self._existing_names if error_type else self._used_names
        for name in self._list_names() - kept_names:
            (self.directory / name).unlink()
        storage.remove_stale_temporary_files(self.directory)
        with suppress(OSError):  # Only empty directories are removed.
            self.directory.rmdir()
            self.directory.parent.rmdir()

    def add(self, picture: Picture | None, size: images.Size | None, allow_private: bool) -> str:
        """Store `picture`, resized to `size` if that is given, and return its file name.

        The name is empty if `picture` is None, is unreadable, or is marked private while
        `allow_private` is false.
        """
        if picture is None:
            return ""
        try:
            content = picture.file.read()
            variant = f"{picture.transform and picture.transform.name} {size} {allow_private}"
            name = f"{hash_bytes(content + variant.encode())[:16]}.png"
            if name not in self._existing_names and name not in self._used_names:
                encoded = None if picture.transform else _extract_plain_png(content, size)
                encoded = encoded or _reencode(picture, size, allow_private)
                if encoded is None:
                    return ""
                storage.write_file(self.directory / name, encoded)
        except RelightbenchError:  # A run's images may have been damaged after scoring.
            return ""
        self._used_names.add(name)
        return name

    def read_size(self, name: str) -> images.Size:
        """Return the width and height of a stored image."""
        return Picture.at(self.directory / name).read_stored_size()

    def _list_names(self) -> set[str]:
        return {
            path.name for path in self.directory.glob("*.png") if _FILE_NAME.fullmatch(path.name)
        }


def _reencode(picture: Picture, size: images.Size | None, allow_private: bool) -> bytes | None:
    """Return a PNG file without any profile, alpha or rotation for a browser to apply."""
    decoded = picture.decode()
    if PRIVATE in decoded.mark and not allow_private:
        return None
    pixels = decoded.pixels
    if size and size != images.get_image_size(pixels):
        pixels = images.resize_bicubic(pixels, size)
    return images.encode_png(pixels)


def _extract_plain_png(content: bytes, size: images.Size | None) -> bytes | None:
    """Return the pixel chunks of an 8-bit RGB PNG file, which avoids decoding and encoding it.

    Returns None for any other format or size, and for a file with metadata that could affect its
    appearance or mark it private.
    """
    if not content.startswith(_PNG_SIGNATURE) or not images.is_complete_png(content):
        return None
    if tuple(content[24:26]) != _RGB8_FORMAT:
        return None
    if size and content[16:24] != struct.pack(">II", *size):
        return None
    chunks = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        chunk = content[start:end]
        chunk_type = chunk[4:8]
        is_synthetic_mark = chunk_type == b"tEXt" and chunk[:-4].endswith(f"\0{SYNTHETIC}".encode())
        if chunk_type in _PIXEL_CHUNKS:
            chunks.append(chunk)
        elif chunk_type not in _IGNORED_CHUNKS and not is_synthetic_mark:
            return None
        start = end
    return b"".join(chunks)
