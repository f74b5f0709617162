"""The cache directory, atomic writes and versioned JSON records."""

import errno
import json
import os
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from relightbench.errors import RelightbenchError

PathLike = str | os.PathLike[str]
TEMPORARY_PREFIX = ".partial-"
_HOST_ID = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_STALE_AFTER_SECONDS = 86_400
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_cache_directory() -> Path:
    """Return `RELIGHTBENCH_HOME`, or else the platform's cache directory for relightbench."""
    override = os.environ.get("RELIGHTBENCH_HOME")
    return Path(override).expanduser() if override else user_cache_path("relightbench")


def remove_path(path: Path) -> None:
    """Remove a file, symlink or directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _is_stale(temporary_path: Path) -> bool:
    """Return whether the owning process has exited, or is on another host and a day has passed."""
    import psutil

    match temporary_path.name.removeprefix(TEMPORARY_PREFIX).split("-"):
        case [host_id, process_id, _] if host_id == _HOST_ID and process_id.isdigit():
            return not psutil.pid_exists(int(process_id))
        case [_, _, _]:
            return time.time() - temporary_path.lstat().st_mtime > _STALE_AFTER_SECONDS
    return True


def remove_stale_temporary_files(directory: Path, recursive: bool = False) -> None:
    """Remove the temporary files and directories that killed processes left in `directory`."""
    glob = directory.rglob if recursive else directory.glob
    for path in list(glob(f"{TEMPORARY_PREFIX}*")):
        with suppress(OSError):
            if _is_stale(path):
                remove_path(path)


@contextmanager
def reserve_temporary_path(directory: Path, suffix: str = "") -> Iterator[Path]:
    """Yield an unused hidden path in `directory`, and remove whatever is there on exit."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{TEMPORARY_PREFIX}{_HOST_ID}-{os.getpid()}-{uuid.uuid4().hex[:8]}{suffix}"
    try:
        yield path
    finally:
        remove_path(path)


@contextmanager
def name_write_errors(destination: Path) -> Iterator[None]:
    """Name `destination` in an `OSError` that reports a full disk or a temporary path."""
    try:
        yield
    except OSError as error:
        is_unnamed = error.filename is None and error.errno in _DISK_FULL_ERRNOS
        if is_unnamed or TEMPORARY_PREFIX in str(error.filename):
            raise OSError(error.errno, error.strerror, str(destination)) from error
        raise


@contextmanager
def stage_output(destination: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `destination` on success.

    Args:
        destination: The final path. A directory there is replaced only if it is empty.
        overwrite: Whether to replace a file. If not, of several processes exactly one succeeds.

    Raises:
        RelightbenchError: `overwrite` is false, and `destination` has been written meanwhile.
    """
    remove_stale_temporary_files(destination.parent)
    suffix = destination.suffix.replace("-", "")
    with (
        name_write_errors(destination),
        reserve_temporary_path(destination.parent, suffix) as temporary_path,
    ):
        yield temporary_path
        try:
            _publish(temporary_path, destination, overwrite)
        except OSError as error:
            if overwrite or error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
            raise RelightbenchError(
                f"{destination} already exists, perhaps from another process, and was not "
                "replaced; choose a new output path"
            ) from error


def _publish(temporary_path: Path, destination: Path, overwrite: bool) -> None:
    if temporary_path.is_dir():
        if destination.is_dir():
            remove_stale_temporary_files(destination)
            with suppress(FileNotFoundError):
                destination.rmdir()  # Windows does not rename over an empty directory.
    elif not overwrite:
        try:
            destination.hardlink_to(temporary_path)
            return
        except OSError:  # Without hard links, claim the name. Both fail if it exists.
            destination.touch(exist_ok=False)
    temporary_path.replace(destination)


def write_file(destination: Path, content: str | bytes) -> None:
    """Write `content` atomically, as UTF-8 if it is text, and create the parent directories."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with (
        name_write_errors(destination),
        reserve_temporary_path(destination.parent) as temporary_path,
    ):
        temporary_path.write_bytes(data)
        temporary_path.replace(destination)


def write_cache_file(path: Path, content: bytes) -> None:
    """Write `content` with a checksum, and ignore any failure to do so."""
    with suppress(OSError):
        write_file(path, content + zlib.crc32(content).to_bytes(4))


def read_cache_file(path: Path) -> bytes | None:
    """Return what `write_cache_file` wrote to `path`, or None if it is missing or damaged."""
    with suppress(OSError):
        data = path.read_bytes()
        content = data[:-4]
        if content and zlib.crc32(content).to_bytes(4) == data[-4:]:
            return content
    return None


def require_free_space(directory: Path, byte_count: int, purpose: str) -> None:
    """Raise `RelightbenchError` unless the file system of `directory` has `byte_count` free."""
    ancestors = (directory.absolute(), *directory.absolute().parents)
    free_bytes = shutil.disk_usage(next(path for path in ancestors if path.exists())).free
    if free_bytes < byte_count:
        raise RelightbenchError(
            f"{purpose} needs {byte_count / 1e9:.1f} GB in {directory}, which has "
            f"{free_bytes / 1e9:.1f} GB free"
        )


def get_disk_usage(path: Path) -> int:
    """Return the size in bytes of the file `path`, or of all files below the directory `path`."""
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def write_json(destination: Path, record: object) -> None:
    """Write `record` atomically as strict JSON."""
    write_file(destination, json.dumps(record, indent=1, allow_nan=False) + "\n")


def read_json(path: Path, format_name: str) -> Any:
    """Parse the JSON file `path`, or raise `RelightbenchError` that names `format_name`."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RelightbenchError(f"{path} is not a relightbench {format_name}: {error}") from error


def read_record(path: Path, format_name: str, latest_version: int) -> dict[str, Any]:
    """Read the JSON file `path`, and apply `validate_record` to it."""
    return validate_record(read_json(path, format_name), path, format_name, latest_version)


def validate_record(
    record: Any, path: Path, format_name: str, latest_version: int
) -> dict[str, Any]:
    """Return `record`, which was read from `path`.

    Raises:
        RelightbenchError: Its `format` is not `relightbench-<format_name>`, or its
            `format_version` is not between 1 and `latest_version`.
    """
    if not isinstance(record, dict) or record.get("format") != f"relightbench-{format_name}":
        raise RelightbenchError(f"{path} is not a relightbench {format_name}")
    if record.get("format_version") not in range(1, latest_version + 1):
        raise RelightbenchError(
            f"{path} has format version {record.get('format_version')}, and this release reads "
            f"up to {latest_version}: upgrade relightbench"
        )
    return record


def is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` is missing, or holds only temporary files and locks."""
    if not directory.exists():
        return True
    return directory.is_dir() and all(
        child.name.startswith((TEMPORARY_PREFIX, ".lock")) for child in directory.iterdir()
    )


def get_file_stamp(path: Path) -> str:
    """Return a string that changes whenever the file does; ctime covers copies that keep mtime."""
    status = path.stat()
    times = f"{status.st_mtime_ns}|{status.st_ctime_ns}"
    return f"{path.absolute()!a}|{status.st_ino}|{status.st_size}|{times}"
