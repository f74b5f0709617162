"""Downloads and extracts data set archives. An intact archive is kept if extraction fails."""

import re
from collections.abc import Callable
from pathlib import Path

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.io.downloads import download_file
from relightbench.io.files import ZIP_ERRORS, DamagedZipError, File, FileError, open_files
from relightbench.io.locks import lock_directory
from relightbench.utils.hashing import hash_file
from relightbench.utils.parallel import map_in_threads

ARCHIVE_HASHES_FILE = "archives.json"
DOWNLOAD_DIRECTORY = "downloads"
RETRY_COUNT = 2
MAX_UNPACKED_BYTES = 64 * 2**30  # A training set is larger than any submission.


def download_and_unpack(
    url: str, root: Path, unpack: Callable[[Path], bool], advice: str, progress: bool
) -> None:
    """Download a zip archive into the data root `root`, and pass its path to `unpack`.

    Args:
        url: The archive's URL.
        root: The data root, which is locked meanwhile.
        unpack: Returns whether the archive had the expected content, and so can be deleted.
        advice: Appended to the message if the download fails.
        progress: Whether to show a progress bar.

    Raises:
        RelightbenchError: The download or `unpack` failed.
    """
    path = root / DOWNLOAD_DIRECTORY / url.rpartition("/")[2]
    with lock_directory(root, wait=True):
        try:
            download_file(
                url, path, _reject_web_page, retries=RETRY_COUNT, progress=progress, copies=2
            )
        except RelightbenchError as error:
            raise RelightbenchError(f"{error}\n{advice}") from error
        try:
            has_expected_content = unpack(path)
        except DamagedZipError as error:
            path.unlink()
            raise RelightbenchError(f"{error}\nRun the command again to fetch it anew.") from error
        except (RelightbenchError, OSError) as error:
            raise RelightbenchError(
                f"{error}\nThe archive itself is intact. It is kept as {path}, and the same "
                "command uses it again. Unzipped, it also works as --truth and --inputs."
            ) from error
        if has_expected_content:
            path.unlink()


def _reject_web_page(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(512).lstrip().startswith(b"<"):
            raise RelightbenchError(f"the server sent a web page in place of {path.stem}")


def read_member(file: File, source: Path) -> bytes:
    """Return the content of `file`, a member of the archive or directory `source`.

    Raises:
        DamagedZipError: The member is corrupt.
        RelightbenchError: It cannot be read for another reason.
    """
    try:
        return file.read()
    except FileError as error:
        is_corrupt = isinstance(error.__cause__, ZIP_ERRORS)
        error_class = DamagedZipError if is_corrupt else RelightbenchError
        raise error_class(f"in {source.name}, {file.path} {error}") from error


def extract_archive(source: Path, destination: Path, progress: bool) -> None:
    """Extract the archive `source` atomically into the new directory `destination`."""
    with (
        open_files(source, MAX_UNPACKED_BYTES) as files,
        storage.stage_output(destination) as temporary_directory,
    ):
        byte_count = sum(file.size for file in files)
        storage.require_free_space(temporary_directory, byte_count, f"unpacking {source.name}")

        def extract_member(file: File) -> None:
            # Without drive letters and `..`, no member can escape the directory.
            parts = [part for part in file.path.split("/") if re.search(r"[^. ]", part)]
            path = temporary_directory.joinpath(*(part.replace(":", "_") for part in parts))
            storage.write_file(path, read_member(file, source))

        temporary_directory.mkdir()
        label = f"Unpacking {source.name}" if progress else None
        map_in_threads(extract_member, files, progress_label=label)


def record_archive_hash(archive: Path, root: Path) -> None:
    """Add the SHA-256 of `archive` to `root/archives.json`; the hosts publish no checksums."""
    path = root / ARCHIVE_HASHES_FILE
    hashes = storage.read_json(path, "list of archives")["sha256"] if path.exists() else {}
    hashes[archive.name] = hash_file(archive)
    storage.write_json(path, {"format_version": 1, "sha256": hashes})
