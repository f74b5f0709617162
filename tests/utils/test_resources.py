"""Worker counts under CPU and memory limits."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relightbench
from relightbench.utils import parallel, resources
from tests.support import save_image


def test_default_worker_count_follows_cgroup_limits(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    assert resources.get_default_worker_count() == 16
    (tmp_path / "job/cpu.max").write_text("350000 100000\n")
    assert resources.get_default_worker_count() == 4
    (tmp_path / "job/memory.max").write_text("300000000\n")
    assert resources.get_default_worker_count(100_000_000) == 2


def test_scoring_sizes_its_pool_for_the_largest_image(tmp_path, monkeypatch):
    worker_counts = []

    def create_pool(worker_count):
        worker_counts.append(worker_count)
        return ThreadPoolExecutor(worker_count)

    monkeypatch.setattr(resources, "get_available_memory", lambda: 30_000_000)
    monkeypatch.setattr(resources, "get_cpu_count", lambda: 8)
    monkeypatch.setattr(parallel, "ThreadPoolExecutor", create_pool)
    for name, side, expected in [("a", 16, 8), ("b", 900, 1)]:
        save_image(tmp_path / f"{name}.png", np.zeros((side, side, 3), np.uint8))
        relightbench.evaluate(tmp_path, track=1, truth=tmp_path, metrics="psnr")
        assert worker_counts[-1] == expected


@pytest.mark.parametrize("device", ["gpu", "cuda:0"])
def test_unknown_device_names_the_valid_ones(device):
    with pytest.raises(
        relightbench.RelightbenchError, match=f"auto, cpu, cuda, mps, got '{device}'"
    ):
        resources.select_device(device)
