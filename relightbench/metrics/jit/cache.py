"""Stores compiled kernels with a checksum. Numba's own cache runs damaged machine code."""

import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys
from numba.core.serialize import dumps

from relightbench.io.storage import read_cache_file, write_cache_file
from relightbench.utils.hashing import hash_bytes, hash_file, hash_strings


@cache
def _hash_sources(directory: Path) -> bytes:
    """Hash Numba's version, the compiler options and the modules in `directory`.

    A kernel may inline code from the modules beside its own.
    """
    paths = [Path(__file__).with_name("__init__.py"), *sorted(directory.glob("*.py"))]
    return hash_strings([numba.__version__, *map(hash_file, paths)]).encode()


class ChecksummedCache(FunctionCache):
    """Stores each overload in one file. A damaged, stale or unwritable file is a cache miss."""

    def _get_path(self, signature: object, codegen: Any) -> Path:
        key = repr(
            (
                self._py_func.__module__,
                signature,
                codegen.magic_tuple(),
                sys.implementation.cache_tag,
            )
        )
        name = f"{self._py_func.__name__}-{hash_bytes(key.encode())[:16]}.nbc"
        return Path(self.cache_path) / name

    def _get_source_hash(self) -> bytes:
        return _hash_sources(Path(self._py_func.__code__.co_filename).parent)

    def load_overload(self, signature: object, context: Any) -> object:
        content = read_cache_file(self._get_path(signature, context.codegen()))
        source_hash = self._get_source_hash()
        if content is None or not content.startswith(source_hash):
            context.refresh()
            return None
        # `refresh` imports all of Numba's compiler and SciPy, which takes 0.25 s.
        rtsys.initialize(context)
        return self._impl.rebuild(context, pickle.loads(content[len(source_hash) :]))

    def save_overload(self, signature: object, result: Any) -> None:
        if self._impl.check_cachable(result):
            content = self._get_source_hash() + dumps(self._impl.reduce(result))
            write_cache_file(self._get_path(signature, result.codegen), content)
