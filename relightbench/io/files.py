"""Lists and reads the files of a directory or a zip archive, without extracting them."""

import errno
import lzma
import os
import re
import stat
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.io.images import SUFFIXES

MAX_MEMBER_COUNT = 100_000
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_FILE_BYTES = 2**29  # 64 megapixels of uncompressed 16-bit RGBA
TIMESTAMP_RESOLUTION_SECONDS = 2
UNREADABLE_ARCHIVE_SUFFIXES = (".rar", ".7z", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".zst")
ARCHIVE_SUFFIXES = (".zip", *UNREADABLE_ARCHIVE_SUFFIXES)
# Links to directories can multiply a tree exponentially, so entries listed again are limited.
MAX_REPEATED_ENTRY_COUNT = 200_000
ZIP_ERRORS: tuple[type[Exception], ...] = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError,
)  # fmt: skip
_ZIP_METHODS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA}
with suppress(ImportError):  # Python has Zstandard from 3.14, as an optional module.
    from compression.zstd import ZstdError

    ZIP_ERRORS += (ZstdError,)
    _ZIP_METHODS.add(zipfile.ZIP_ZSTANDARD)
_SYSTEM_FILE_PATTERN = re.compile(
    r"\.(_.*|ds_store|git.*|ipynb_checkpoints|lock.*)|__macosx|__pycache__|thumbs\.db|desktop\.ini"
    rf"|lost\+found|@eadir|{re.escape(storage.TEMPORARY_PREFIX)}.*",
    re.IGNORECASE,
)


class FileError(RelightbenchError):
    """A file cannot be read. The caller prefixes the message with the file's name."""


class DamagedZipError(RelightbenchError):
    """A zip archive is truncated or corrupt."""


@dataclass(frozen=True, slots=True)
class File:
    """A file below the directory `root`, or a member of the zip archive `root`."""

    root: Path
    path: str  # relative, with forward slashes
    member: tuple[zipfile.ZipFile, zipfile.ZipInfo] | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def suffix(self) -> str:
        """The extension in lower case, with its dot."""
        return self.name[len(self.stem) :].lower()

    @property
    def path_without_suffix(self) -> str:
        return self.path[: len(self.path) - len(self.suffix)]

    @property
    def directory_names(self) -> list[str]:
        """The directories of `path`, in lower case."""
        return self.path.lower().split("/")[:-1]

    @property
    def size(self) -> int:
        """The uncompressed size in bytes."""
        return self.member[1].file_size if self.member else self.disk_path.stat().st_size

    @property
    def disk_path(self) -> Path:
        """The path of the file, or of the archive that contains it."""
        return self.root if self.member else self.root / self.path

    def open(self) -> IO[bytes]:
        if self.member:
            return self.member[0].open(self.member[1])
        if not stat.S_ISREG(self.disk_path.stat().st_mode):  # Opening a named pipe would block.
            raise OSError(errno.EINVAL, "it is not a regular file", str(self.disk_path))
        return self.disk_path.open("rb")

    def read(self, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        """Return the content, or raise `FileError` if it is unreadable or exceeds `max_bytes`."""
        try:
            if self.size > max_bytes:
                raise FileError(f"is over the limit of {max_bytes >> 20} MiB for such a file")
            with self.open() as stream:
                return stream.read(self.size + 1)
        except ZIP_ERRORS as error:
            raise FileError(f"cannot be unzipped ({error}); make the zip again") from error
        except OSError as error:
            raise FileError(f"cannot be read ({error.strerror or error})") from error

    def get_stamp(self) -> str | None:
        """Return a string that changes with the content, or None if that is not yet guaranteed."""
        try:
            # Timestamps are coarse, so a recently changed file can change again under one stamp.
            if time.time() - self.disk_path.stat().st_ctime < TIMESTAMP_RESOLUTION_SECONDS:
                return None
            return f"{storage.get_file_stamp(self.disk_path)}|{self.path!a}"
        except OSError:
            return None

    def get_inode(self) -> tuple[int, int] | None:
        """Return the device and inode numbers of `disk_path`, or None if they are unknown."""
        try:
            status = self.disk_path.stat()
        except OSError:
            return None
        return (status.st_dev, status.st_ino) if status.st_ino else None


def is_system_file(name: str) -> bool:
    """Return whether an operating system, a tool or relightbench creates entries named `name`."""
    return bool(_SYSTEM_FILE_PATTERN.fullmatch(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") and name not in (".", "..")


def _has_data_file(files: Iterable[File]) -> bool:
    """Return whether any of `files` is an image or could be a table of predictions."""
    return any(
        file.suffix in SUFFIXES or file.suffix in (".csv", ".tsv", ".txt")
        for file in files
        if not file.name.lower().startswith("readme")
    )


class _Directory(NamedTuple):
    prefix: str  # its path below the root, with a trailing slash unless it is empty
    parent: "_Directory | None"
    inode: tuple[int, int] | None = None  # known once it has been listed


class _DirectoryWalker:
    """Lists a tree depth-first, without recursion, following symlinks that form no loop."""

    def __init__(self, root: Path, include_hidden: bool) -> None:
        self._root = root
        self._include_hidden = include_hidden
        self._outer_inodes = {File(parent, "").get_inode() for parent in root.resolve().parents}
        self._visited_inodes: set[tuple[int, int]] = set()
        self._repeated_entry_count = 0
        self._files: list[File] = []
        self._hidden_directories: list[_Directory] = []

    def list_files(self) -> list[File]:
        pending = [_Directory("", None)]
        while pending:
            directory = pending.pop()
            try:
                pending += reversed(self._list_directory(directory))
            except (OSError, FileError) as error:
                if not (self._include_hidden and directory.parent):
                    reason = getattr(error, "strerror", None) or error
                    path = self._root / directory.prefix
                    raise RelightbenchError(f"{path} cannot be listed ({reason})") from error
                self._files.append(File(self._root, directory.prefix.removesuffix("/")))
            if not pending and self._hidden_directories and not _has_data_file(self._files):
                pending = self._hidden_directories[::-1]
                self._hidden_directories = []
        return self._files

    def _list_directory(self, directory: _Directory) -> list[_Directory]:
        """Collect the files of `directory`, and return the subdirectories to list next."""
        path = os.path.join(self._root, directory.prefix)  # noqa: PTH118 (Path parses every part)
        status = os.stat(path)  # noqa: PTH116
        inode = (status.st_dev, status.st_ino)
        is_repeated = bool(status.st_ino) and inode in self._visited_inodes
        if inode in self._outer_inodes or (is_repeated and _is_ancestor(inode, directory)):
            return []
        if is_repeated and self._repeated_entry_count > MAX_REPEATED_ENTRY_COUNT:
            raise FileError(f"links repeat over {MAX_REPEATED_ENTRY_COUNT:,} directory entries")
        self._visited_inodes.add(inode)
        with os.scandir(path) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        if is_repeated:
            self._repeated_entry_count += len(entries)
        parent = directory._replace(inode=inode)
        children: list[_Directory] = []
        for entry in entries:
            if is_system_file(entry.name) and not self._include_hidden:
                continue
            is_visible = self._include_hidden or not _is_hidden(entry.name)
            if _is_directory(entry):
                child = _Directory(f"{directory.prefix}{entry.name}/", parent)
                (children if is_visible else self._hidden_directories).append(child)
            elif is_visible:
                self._files.append(File(self._root, directory.prefix + entry.name))
        return children


def _is_directory(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # A link that cannot be resolved is listed as a file.
        return entry.is_dir()
    return False


def _is_ancestor(inode: tuple[int, int], directory: _Directory) -> bool:
    ancestor = directory.parent
    while ancestor and ancestor.inode != inode:
        ancestor = ancestor.parent
    return ancestor is not None


def list_files(root: Path, include_hidden: bool = False) -> list[File]:
    """List the files below the directory `root`, following symlinks, without opening any.

    System files and hidden files are left out. So are hidden directories, unless no image or table
    lies outside them, as in a copy of `home/me/.cache/out`.

    Args:
        root: The directory. If it does not exist, the list is empty.
        include_hidden: List every entry instead, and an unreadable directory as a file.

    Raises:
        RelightbenchError: A directory cannot be listed.
    """
    return _DirectoryWalker(root, include_hidden).list_files() if root.is_dir() else []


@contextmanager
def open_files(path: Path, max_bytes: int = MAX_UNPACKED_BYTES) -> Iterator[list[File]]:
    """Yield the files of a directory or zip archive, as `list_files` selects them, or one file.

    Args:
        path: The directory, archive or file. An archive stays open until the context exits.
        max_bytes: The limit on the total uncompressed size of an archive.

    Raises:
        RelightbenchError: `path` does not exist, or is an unreadable or oversized archive.
    """
    if path.is_dir():
        yield list_files(path)
    elif not path.exists():
        raise RelightbenchError(f"{path} does not exist")
    elif not path.is_file():
        raise RelightbenchError(f"{path} is a named pipe or a device, not a regular file")
    elif path.suffix.lower() == ".zip" or (not path.suffix and zipfile.is_zipfile(path)):
        with _open_zip(path) as archive:
            yield _list_members(path, archive, max_bytes)
    else:
        yield [File(path.parent, path.name)]


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        with path.open("rb") as stream:
            # ZipFile has no public way to count members before it has parsed them all.
            end_record = zipfile._EndRecData(stream)  # type: ignore[attr-defined]
        if end_record and end_record[zipfile._ECD_ENTRIES_TOTAL] > MAX_MEMBER_COUNT:  # type: ignore[attr-defined]
            raise RelightbenchError(
                f"{path.name} is over the limit of {MAX_MEMBER_COUNT:,} members"
            )
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # A system error.
            raise
        raise DamagedZipError(
            f"{path.name} is damaged or not a zip ({error}); make or copy it again"
        ) from error


def _list_members(path: Path, archive: zipfile.ZipFile, max_bytes: int) -> list[File]:
    members = archive.infolist()
    if sum(member.file_size for member in members) > max_bytes:
        raise RelightbenchError(f"{path.name} is over the limit of {max_bytes >> 30} GiB unpacked")
    if any(member.flag_bits & 1 for member in members):
        raise RelightbenchError(f"{path.name} is encrypted; zip it again without a password")
    if unsupported := {member.compress_type for member in members} - _ZIP_METHODS:
        method = zipfile.compressor_names.get(min(unsupported), "an unknown method")  # type: ignore[attr-defined]
        raise RelightbenchError(
            f"{path.name} is compressed with {method}, which Python cannot read. Unzip it and give "
            "the directory, or zip it again with ordinary Deflate compression"
        )
    files = (File(path, info.filename.replace("\\", "/"), (archive, info)) for info in members)
    return sorted(_exclude_hidden_members(files), key=lambda file: file.path)


def _exclude_hidden_members(members: Iterable[File]) -> list[File]:
    """Select from the members of an archive what `list_files` would from its extracted copy."""
    by_hidden_depth = defaultdict(list)
    for file in members:
        parts = file.path.split("/")
        if file.name and not _is_hidden(file.name) and not any(map(is_system_file, parts)):
            by_hidden_depth[sum(map(_is_hidden, parts))].append(file)
    files = []
    for depth in sorted(by_hidden_depth):
        files += by_hidden_depth[depth]
        if _has_data_file(by_hidden_depth[depth]):
            break
    return files
