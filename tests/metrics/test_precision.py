"""`full_precision` against each way in which a caller can set torch's precision flags."""

import threading

import pytest
import torch
from torch import backends

from relightbench.metrics.precision import use_full_precision

CPU = torch.device("cpu")
OPERATORS = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
OPERATORS += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
CALLER_SETTINGS = {
    "defaults": lambda: None,
    "global": lambda: setattr(backends, "fp32_precision", "tf32"),
    "cudnn": lambda: setattr(backends.cudnn, "fp32_precision", "ieee"),
    "one-operator": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "cuda-matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "mkldnn-conv": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "legacy-cudnn": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "legacy-matmul": lambda: torch.set_float32_matmul_precision("medium"),
}


def read_operator_flags():
    return [operator.fp32_precision for operator in OPERATORS]


def read_observable_state():
    """Return the flags under each value of the global flag, which shows the inherited ones."""
    original = backends.fp32_precision
    state = [original]
    for value in ("none", "ieee", "tf32"):
        backends.fp32_precision = value
        state.append(read_operator_flags())
        for getter in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
            try:
                state.append(getter())
            except RuntimeError:
                state.append("inconsistent")
    backends.fp32_precision = original
    return state


@pytest.fixture(autouse=True)
def restore_flags():
    if hasattr(backends, "_get_fp32_precision_state"):
        state = backends._get_fp32_precision_state()
        yield
        backends._set_fp32_precision_state(state)
        return
    yield
    torch.set_float32_matmul_precision("highest")
    for owner in (backends, backends.cudnn, *OPERATORS):
        owner.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("setting", CALLER_SETTINGS)
def test_full_precision_sets_and_restores_every_flag(setting):
    CALLER_SETTINGS[setting]()
    expected = read_observable_state()
    with use_full_precision(CPU):
        assert read_operator_flags() == ["ieee"] * len(OPERATORS)
        with backends.cudnn.flags(enabled=True, deterministic=True):
            assert backends.cudnn.deterministic
        assert read_operator_flags() == ["ieee"] * len(OPERATORS)
        assert not backends.cuda.matmul.allow_tf32
    assert read_observable_state() == expected


def test_flags_stay_set_until_the_last_thread_exits():
    expected = read_observable_state()
    entered = threading.Event()
    released = threading.Event()

    def hold_context():
        with use_full_precision(CPU):
            entered.set()
            released.wait(10)

    thread = threading.Thread(target=hold_context)
    with use_full_precision(CPU):
        thread.start()
        assert entered.wait(10)
    flags_while_held = read_operator_flags()
    released.set()
    thread.join()
    assert flags_while_held == ["ieee"] * len(OPERATORS)
    assert read_observable_state() == expected
