"""SHA-256 digests, as 64 hexadecimal digits."""

import hashlib
from collections.abc import Buffer, Iterable
from pathlib import Path


def hash_bytes(*chunks: Buffer) -> str:
    """Return the digest of the concatenation of `chunks`."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def hash_strings(parts: Iterable[str]) -> str:
    """Return the digest of `parts` joined by newlines and encoded as UTF-8."""
    return hash_bytes("\n".join(parts).encode(errors="backslashreplace"))


def hash_file(path: Path) -> str:
    """Return the digest of the file at `path`, read in constant memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
