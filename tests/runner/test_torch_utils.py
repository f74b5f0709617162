import torch

from relightbench.runner.torch_utils import enable_determinism


def test_determinism_is_enabled_and_then_restored():
    with enable_determinism():
        assert torch.get_deterministic_debug_mode() == 1  # warn
        with enable_determinism(False):
            assert torch.get_deterministic_debug_mode() == 0
        assert torch.get_deterministic_debug_mode() == 1
    assert torch.get_deterministic_debug_mode() == 0
