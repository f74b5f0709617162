"""The on-disk cache of compiled kernels."""

import struct

import numba
import pytest

from relightbench.metrics import jit
from relightbench.metrics.jit import cache
from tests.support import FAST_METRICS, run_cli_in_subprocess


def scale_value(value):
    return value * 1.2345678


def call_new_dispatcher():
    """Return the kernel's value and the number of cache hits, as a new process would see them."""
    dispatcher = jit._create_dispatcher(scale_value)
    return dispatcher(1.0), sum(dispatcher.stats.cache_hits.values())


@pytest.fixture
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert call_new_dispatcher() == (1.2345678, 0)
    (path,) = tmp_path.rglob("*.nbc")
    return path


def flip_bit_of_constant(content):
    index = content.index(struct.pack("d", 1.2345678)) + 5
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize(
    "damage", [flip_bit_of_constant, lambda content: content[:500], lambda content: b""]
)
def test_a_damaged_file_is_recompiled_and_replaced(cache_file, damage):
    cache_file.write_bytes(damage(cache_file.read_bytes()))
    assert call_new_dispatcher() == (1.2345678, 0)
    assert call_new_dispatcher() == (1.2345678, 1)


def test_a_file_from_other_source_code_is_not_used(cache_file, monkeypatch):
    monkeypatch.setattr(cache, "_hash_sources", lambda directory: b"another release")
    assert call_new_dispatcher() == (1.2345678, 0)


def test_a_second_process_loads_the_kernels_that_the_first_compiled(pair, tmp_path):
    command = ["evaluate", pair.preds, "--track", 1, "--truth", pair.truth, *FAST_METRICS]
    outcomes = []
    for _ in range(2):
        process = run_cli_in_subprocess(*command, NUMBA_CACHE_DIR=str(tmp_path / "kernels"))
        assert process.returncode == 0, process.stderr
        (path,) = (tmp_path / "kernels").rglob("*.nbc")
        outcomes.append((process.stdout, path.stat().st_mtime_ns))
    assert outcomes[0] == outcomes[1]
