"""Writes output files, replacing only those that the same command wrote and nobody has edited."""

import json
from collections.abc import Mapping
from pathlib import Path

from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import storage
from relightbench.utils.hashing import hash_bytes, hash_file


def replace_outputs(directory: Path, writer: str, files: Mapping[str, str | bytes]) -> None:
    """Write `files`, and remove the files that `writer` wrote before and no longer writes.

    A stale file could show labels that the new files are meant to hide.

    Args:
        directory: The output directory.
        writer: Names the hidden manifest that holds the hashes of the written files.
        files: The content for each relative path.

    Raises:
        RelightbenchError: If one of `files` exists, and `writer` did not write that content.
    """
    for path in (directory / name for name in files):
        if path.exists() and not path.is_file():
            raise RelightbenchError(f"{path} exists and is not a file; choose another --out")
    manifest_path = directory / f".relightbench-{writer}.json"
    recorded_hashes: dict[str, list[str]] = (
        json.loads(manifest_path.read_bytes()) if manifest_path.exists() else {}
    )
    current_hashes = {
        name: hash_file(directory / name)
        for name in {*files, *recorded_hashes}
        if (directory / name).is_file()
    }
    unedited = {
        name for name, digest in current_hashes.items() if digest in recorded_hashes.get(name, ())
    }
    if conflicts := sorted(current_hashes.keys() & files.keys() - unedited):
        raise RelightbenchError(
            f"in {directory}, {format_truncated_list(conflicts)} was edited or not written by this "
            "command; move it away, or choose another --out"
        )
    contents = {
        name: content.encode(errors="replace") if isinstance(content, str) else content
        for name, content in files.items()
    }
    # Record the old and the new hashes first, so that an interruption does not block a rerun.
    hashes = {name: [current_hashes[name]] for name in unedited}
    for name, content in contents.items():
        hashes.setdefault(name, []).append(hash_bytes(content))
    storage.write_json(manifest_path, hashes)
    for name, content in contents.items():
        storage.write_file(directory / name, content)
    for name in unedited - files.keys():
        (directory / name).unlink()
    storage.write_json(manifest_path, {name: hashes[name][-1:] for name in files})
