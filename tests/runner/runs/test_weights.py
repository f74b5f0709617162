"""Finding the weights that fit in checkpoints as training scripts write them."""

import argparse
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from relightbench import RelightbenchError
from relightbench.runner.runs.weights_search import load_module_weights


def create_network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def create_optimizer_state():
    network = create_network(5)
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.rand(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def create_cycle(state_dict):
    content = {"net": state_dict}
    content["self"] = content
    return content


class Command:
    def __reduce__(self):
        return os.mkdir, ("executed",)


EXPECTED = create_network(1).state_dict()
OTHER = create_network(2).state_dict()
EXTRAS = {
    "args": argparse.Namespace(rate=1),
    "best": np.float64(3),
    "step": torch.tensor(7),
    "optimizer": create_optimizer_state(),
    "hook": Command(),
    "discriminator": nn.Conv2d(3, 64, 3).state_dict(),
}
LAYOUTS = {
    "plain": (EXPECTED, ""),
    "extras": ({"net": EXPECTED, **EXTRAS}, "net"),
    "parallel": (add_prefix("module.", EXPECTED), ""),
    "compiled": ({"model": add_prefix("_orig_mod.module.", EXPECTED)}, "model"),
    "compiled layer": ({k.replace("0.", "0._orig_mod."): v for k, v in EXPECTED.items()}, ""),
    "lightning": (
        {"state_dict": add_prefix("model.", EXPECTED) | {"vgg.weight": torch.zeros(9999)}},
        "state_dict.model",
    ),
    "list": ([3, EXPECTED], "1"),
    "cycle": (create_cycle(EXPECTED), "net"),
    "namespace": (argparse.Namespace(generator=EXPECTED), "generator"),
    "whole module": ({"model": create_network(1)}, "model"),
    "identical": ({"last": EXPECTED, "best": dict(EXPECTED)}, "last"),
    "ema": ({"model": OTHER, "ema": EXPECTED}, "ema"),
    "params_ema": ({"params": OTHER, "params_ema": EXPECTED}, "params_ema"),
    "camel case": ({"netG": OTHER, "netGEma": EXPECTED, "schema": OTHER}, "netGEma"),
    "ema prefix": (add_prefix("net.", OTHER) | add_prefix("net_ema.", EXPECTED), "net_ema"),
    "ema inside": ({**OTHER, "ema": EXPECTED}, "ema"),
    "AveragedModel": (
        {"net": OTHER, "ema": add_prefix("module.", EXPECTED) | {"n_averaged": torch.tensor(1)}},
        "ema.module",
    ),
    "ema_pytorch": (
        {"ema": add_prefix("online_model.", OTHER) | add_prefix("ema_model.", EXPECTED)},
        "ema.ema_model",
    ),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "weights.pth"


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_in_any_layout_and_no_code_runs(path, layout, is_zip):
    content, expected_key = LAYOUTS[layout]
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    network = create_network(0)
    assert load_module_weights(path, network).key == expected_key
    torch.testing.assert_close(network.state_dict(), EXPECTED, rtol=0, atol=0)
    assert os.listdir() == [path.name]  # noqa: PTH208


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_data_parallel_model_takes_any_prefix(path, prefix):
    save_file(add_prefix(prefix, EXPECTED), path)
    network = nn.DataParallel(create_network(0))
    load_module_weights(path, network)
    torch.testing.assert_close(network.module.state_dict(), EXPECTED, check_device=False)


def test_key_chooses_among_weights_that_fit(path):
    network = create_network(0)
    torch.save({**EXPECTED, "ema": OTHER}, path)
    assert "'ema' in weights.pth; '.' also fit" in load_module_weights(path, network).note
    load_module_weights(path, network, ".")
    torch.testing.assert_close(network.state_dict(), EXPECTED)
    torch.save({"G_A": EXPECTED, "G_B": OTHER}, path)
    with pytest.raises(RelightbenchError, match="G_A, G_B; choose one with --weights-key"):
        load_module_weights(path, network)
    load_module_weights(path, network, "G_B")
    torch.testing.assert_close(network.state_dict(), OTHER)
    with pytest.raises(RelightbenchError, match="no weights under 'G'; it has G_A, G_B"):
        load_module_weights(path, network, "G")


def test_optional_and_renamed_keys_follow_the_modules_own_load(path):
    torch.save({k: v for k, v in EXPECTED.items() if "num_batches" not in k}, path)
    load_module_weights(path, network := create_network(0))
    torch.testing.assert_close(network.state_dict(), EXPECTED)

    magnitude, direction = torch.rand(3, 1), torch.rand(3, 2)
    torch.save({"net": {"weight_g": magnitude, "weight_v": direction}}, path)
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3, bias=False))
    load_module_weights(path, layer)
    torch.testing.assert_close(layer.weight, magnitude * nn.functional.normalize(direction))


def test_module_versions_and_extra_state_reach_the_module(path):
    class Versioned(nn.Linear):
        _version = 2
        offset = None

        def get_extra_state(self):
            return {"offset": torch.ones(1)}

        def set_extra_state(self, state):
            self.offset = state["offset"]

        def _load_from_state_dict(self, state_dict, prefix, metadata, *arguments):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    torch.save({"net": nn.DataParallel(nn.Sequential(Versioned(2, 2))).state_dict()}, path)
    load_module_weights(path, network := nn.Sequential(Versioned(2, 2)))
    assert network[0].loaded_version == 2
    assert network[0].offset.tolist() == [1]


def test_tied_tensors_need_one_name(path):
    saved, network = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(saved, path)
    load_module_weights(path, network)
    torch.testing.assert_close(network.state_dict(), saved.state_dict())


def test_lenient_module_does_not_accept_unrelated_tensors(path):
    class Lenient(nn.Sequential):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict, strict=False)

    torch.save({"net": EXPECTED}, path)
    load_module_weights(path, network := Lenient(*create_network(0)))
    torch.testing.assert_close(network.state_dict(), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"net": {k: v for k, v in EXPECTED.items() if k != "2.bias"}}, "are missing: 2.bias\n?$"),
        ({"net": {**EXPECTED, "3.bias": torch.zeros(1)}}, "no such tensors: 3.bias"),
        ({"net": {**EXPECTED, "2.bias": torch.zeros(5)}}, r"2.bias is \(5,\) and not \(3,\)"),
        ({"epoch": 3}, "holds no tensors"),
    ],
)
def test_mismatch_is_reported_for_the_closest_state_dict(path, content, message):
    torch.save(content, path)
    with pytest.raises(RelightbenchError, match=message):
        load_module_weights(path, create_network(0))


def test_shared_containers_are_not_expanded_exponentially(path):
    shared = [1]
    for _ in range(30):
        shared = [shared, shared]
    torch.save({"history": shared, "net": EXPECTED}, path)
    assert load_module_weights(path, create_network(0)).key == "net"
