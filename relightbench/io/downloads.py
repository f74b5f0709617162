"""Resumable downloads. This is the only module that uses the network."""

import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.utils.parallel import create_progress_bar

if TYPE_CHECKING:
    import requests

STATUS_RETRY_COUNT = 4
BACKOFF_SECONDS = 0.5  # doubled after each failure
TIMEOUT_SECONDS = (4, 60)  # to connect, and between two chunks
_ERROR_DESCRIPTIONS = {
    "ChunkedEncodingError": "the connection was cut before the file ended",
    "ConnectionError": "the host cannot be reached",
    "ConnectTimeout": "the host does not answer",
}


def download_file(
    url: str,
    destination: Path,
    validate: Callable[[Path], object],
    *,
    retries: int,
    progress: bool = False,
    copies: int = 1,
) -> None:
    """Download `url` to `destination`, unless that exists. The caller locks its directory.

    Received bytes stay in `<destination>.part`, from which a later attempt resumes.

    Args:
        url: The file's URL.
        destination: The path that the file gets once `validate` has accepted it.
        validate: Raises `RelightbenchError` if the complete file is wrong; it is then deleted.
        retries: How often to retry a connection that fails without progress. A busy server's
            status, such as 503, is retried `STATUS_RETRY_COUNT` times regardless.
        progress: Whether to show a progress bar.
        copies: The free space required, as a multiple of the file's size.

    Raises:
        RelightbenchError: The download failed, or the disk has too little space.
    """
    import requests

    if destination.exists():
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial_path = destination.with_name(f"{destination.name}.part")
    failure_count = 0
    while True:
        previous_size = _get_size(partial_path)
        try:
            with _create_session(retries) as session, storage.name_write_errors(partial_path):
                _resume_download(session, url, partial_path, progress, copies)
            break
        except requests.RequestException as error:
            if _get_size(partial_path) <= previous_size:
                failure_count += 1
            # The session has retried a failed request. It cannot resume an interrupted body, whose
            # errors carry no request.
            if error.request is not None or not retries or failure_count > retries:
                reason = _ERROR_DESCRIPTIONS.get(type(error).__name__, str(error))
                message = f"could not download {url}: {reason}."
                if _get_size(partial_path):
                    message += " The same command continues from there."
                raise RelightbenchError(message) from error
            time.sleep(BACKOFF_SECONDS * failure_count)
    partial_path.with_suffix(".version").unlink(missing_ok=True)
    try:
        validate(partial_path)
    except RelightbenchError:
        partial_path.unlink()
        raise
    partial_path.replace(destination)


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _create_session(retries: int) -> "requests.Session":
    from requests import Session
    from requests.adapters import HTTPAdapter
    from urllib3.util import Retry

    retry = Retry(
        total=None,
        connect=retries,
        read=retries,
        other=0,
        status=STATUS_RETRY_COUNT,
        status_forcelist=(408, 429, 500, 502, 503, 504),
        backoff_factor=BACKOFF_SECONDS,
        retry_after_max=60,
        raise_on_status=False,
    )
    session = Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session


def _resume_download(
    session: "requests.Session", url: str, partial_path: Path, progress: bool, copies: int
) -> None:
    version_path = partial_path.with_suffix(".version")
    offset = _get_size(partial_path)
    headers = {"Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if stored_version := storage.read_cache_file(version_path):
            headers["If-Range"] = stored_version.decode()  # A changed file is then sent whole.
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            if response.headers.get("Content-Range") != f"bytes */{offset}":
                partial_path.unlink()
                _resume_download(session, url, partial_path, progress, copies)
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        name = partial_path.stem
        total = offset + int(response.headers.get("Content-Length", 0))
        required_bytes = copies * total - _get_size(partial_path)
        storage.require_free_space(partial_path.parent, required_bytes, name)
        version = response.headers.get("ETag", "W/")
        if version.startswith("W/"):  # If-Range does not accept a weak ETag.
            version = response.headers.get("Last-Modified", "")
        with (
            partial_path.open("ab" if offset else "wb") as file,
            create_progress_bar(name if progress else None, total, offset, in_bytes=True) as bar,
        ):
            storage.write_cache_file(version_path, version.encode())
            for chunk in response.iter_content(2**16):
                bar.update(file.write(chunk))


def download_hub_weights(repository: str) -> Path:
    """Return the path of a Hugging Face repository's `model.safetensors`, cached or downloaded.

    Raises:
        RelightbenchError: The file is not cached and cannot be downloaded.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise RelightbenchError(
            f"could not get {repository} from huggingface.co: {reason}"
        ) from error
