"""Finds and reads the pretrained weights of metrics, without torch."""

import os
from pathlib import Path

from relightbench.errors import RelightbenchError
from relightbench.io.checkpoints import StoredTensor, read_checkpoint
from relightbench.io.downloads import download_file
from relightbench.io.locks import lock_directory
from relightbench.io.storage import PathLike
from relightbench.utils.hashing import hash_file


def require_weights_file(source: PathLike) -> Path:
    """Return `source` as a path, and raise `RelightbenchError` unless it is a file."""
    path = Path(source).expanduser()
    if not path.is_file():
        raise RelightbenchError(f"{path} is not a file")
    return path


def download_torch_hub_file(url: str, sha256_prefix: str, progress: bool = False) -> Path:
    """Return the path of `url` in torch's checkpoint cache, downloading it if necessary.

    Raises:
        RelightbenchError: The download fails, or its hash does not start with `sha256_prefix`.
    """

    def verify_hash(download: Path) -> None:
        if not hash_file(download).startswith(sha256_prefix):
            raise RelightbenchError(f"the download from {url} has the wrong SHA-256")

    # This equals torch.hub.get_dir(), which would import torch.
    default_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "torch"
    directory = Path(os.environ.get("TORCH_HOME", default_home)).expanduser() / "hub/checkpoints"
    path = directory / url.rsplit("/", 1)[1]
    if not path.exists():
        with lock_directory(directory, wait=True):
            download_file(url, path, verify_hash, retries=0, progress=progress)
    return path


def read_named_tensors(path: Path) -> dict[str, StoredTensor]:
    """Return the top-level tensors of the checkpoint at `path`."""
    state = read_checkpoint(path)
    if not isinstance(state, dict):
        raise RelightbenchError(f"{path} holds no state dict")
    return {name: value for name, value in state.items() if isinstance(value, StoredTensor)}
