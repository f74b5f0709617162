"""Inter-process locks on directories."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from relightbench.errors import RelightbenchError

_SOFT_LOCK_TIMEOUT_SECONDS = 3


def _acquire_lock(directory: Path, wait: bool) -> BaseFileLock:
    lock: BaseFileLock = FileLock(directory / ".lock", fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except (Timeout, PermissionError):
            raise
        except OSError:
            # Without flock, the existence of a file is the lock. It needs a separate name, since a
            # released `.lock` would appear held, and a timeout, since its owner may have died.
            with suppress(OSError):
                (directory / ".lock").unlink()
            lock = SoftFileLock(directory / ".lock-owner")
            lock.acquire(timeout=_SOFT_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        advice = f" If none is, delete {lock.lock_file}." if isinstance(lock, SoftFileLock) else ""
        raise RelightbenchError(
            f"Another process is writing to {directory}. Wait until it has finished.{advice}"
        ) from None
    return lock


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. A new one is removed again if it stays empty.

    Raises:
        RelightbenchError: Another process holds the lock, and `wait` is false.
    """
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = _acquire_lock(directory, wait)
    try:
        yield
    finally:
        with suppress(OSError):
            # This is safe while the lock is held: filelock retries if its file was unlinked.
            (directory / ".lock").unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                directory.rmdir()
