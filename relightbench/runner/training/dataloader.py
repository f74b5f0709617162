"""The inputs of each training step: its prefetched batch and its random seed."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from lightning_fabric import Fabric

from relightbench.runner.api import Stage
from relightbench.runner.batches import Batch, draw_batch
from relightbench.utils.parallel import map_with_prefetch
from relightbench.utils.resources import get_cpu_count

_MAX_THREAD_COUNT = 4  # More would only contend for the interpreter lock.


def iterate_batches(
    stage: Stage, first_step: int, fabric: Fabric, *entropy: int
) -> Generator[Batch]:
    """Yield this rank's samples of each step from `first_step` on, as host tensors."""

    def draw_step(step: int) -> Batch:
        positions = range(step * stage.samples_per_step, (step + 1) * stage.samples_per_step)
        local_positions = positions[fabric.global_rank :: fabric.world_size]
        batch = draw_batch(stage.samples, local_positions, *entropy)
        if fabric.device.type != "cuda":
            return batch
        with torch.cuda.device(fabric.device):
            return {key: values.pin_memory() for key, values in batch.items()}

    thread_count = 1 if fabric.device.type == "cpu" else min(_MAX_THREAD_COUNT, get_cpu_count())
    with ThreadPoolExecutor(thread_count) as pool:
        yield from map_with_prefetch(draw_step, range(first_step, stage.steps), pool, thread_count)


def seed_torch(device: torch.device, *entropy: int) -> None:
    """Seed the generators of the CPU and of `device` from `entropy`."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    # torch.manual_seed would also queue a call for every device type that is not in use.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)
