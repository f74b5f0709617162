"""Seeds the global random generators of Python, NumPy and every torch device."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from relightbench.utils.hashing import hash_strings


def derive_case_seed(seed: int, case_name: str) -> int:
    """Return a 63-bit seed that depends on nothing but the arguments."""
    return int(hash_strings([str(seed), case_name])[:16], 16) >> 1


class GlobalGenerators:
    """The generators that a model on `device` can draw from without being given one."""

    def __init__(self, device: torch.device) -> None:
        self._uses_mps = device.type == "mps"
        if device.type == "cuda":
            torch.cuda.init()

    def _list_torch_generators(self) -> list[torch.Generator]:
        # The CUDA generators exist once CUDA is initialised, which a model may do by itself.
        return [torch.default_generator, *torch.cuda.default_generators]

    def set_seed(self, seed: int) -> None:
        """Seed all generators."""
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        for generator in self._list_torch_generators():
            generator.manual_seed(seed)
        if self._uses_mps:
            torch.mps.manual_seed(seed)

    def get_fingerprint(self) -> list[object]:
        """Return a value that changes when a number is drawn from any generator."""
        states = [generator.get_state() for generator in self._list_torch_generators()]
        if self._uses_mps:
            states.append(torch.mps.get_rng_state())
        numpy_state: Any = np.random.get_state()
        torch_bytes = [state.numpy().tobytes() for state in states]
        return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], *torch_bytes]

    @contextmanager
    def preserve_states(self) -> Iterator[None]:
        """Restore the state of all generators on exit."""
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch_states = [(item, item.get_state()) for item in self._list_torch_generators()]
        mps_state = torch.mps.get_rng_state() if self._uses_mps else None
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in torch_states:
                generator.set_state(state)
            if mps_state is not None:
                torch.mps.set_rng_state(mps_state)


@contextmanager
def use_fixed_seed(device: torch.device) -> Iterator[None]:
    """Seed all generators with 0, so that a model is built alike each time; then restore them."""
    generators = GlobalGenerators(device)
    with generators.preserve_states():
        generators.set_seed(0)
        yield
