"""How `run` calls an outside model, and what it counts."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import relightbench
from relightbench import RelightbenchError
from relightbench.utils import plugins
from tests.runner.inference.workspace import assert_prediction_equals
from tests.support import load_image


class Residual(nn.Module):
    """Its output in training mode is far from that in eval mode."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, image):
        return functional.dropout(image, 0.5, self.training) + 0.1 * self.convolution(image)


def compute_expected(network, image):
    with torch.no_grad():
        return copy.deepcopy(network).eval()(image)


def test_size_upsamples_bicubically_and_ratio_is_opt_in(workspace):
    image = workspace.load_input()
    small = functional.interpolate(image, (32, 32), mode="area") * 0.6
    plain = workspace.run(lambda image: image * 0.6, size=32)
    assert_prediction_equals(
        plain, functional.interpolate(small, (48, 48), mode="bicubic"), tolerance=1
    )
    assert plain.training["enlargement"] == "bicubic"
    ratio = workspace.run(lambda image: image * 0.6, size=32, settings={"enlargement": "ratio"})
    assert ratio.training["enlargement"] == "ratio"
    assert ratio.predictions_hash != plain.predictions_hash
    assert workspace.run(lambda image: image).training["enlargement"] is None


def test_value_range_converts_inputs_and_outputs(workspace):
    result = workspace.run(lambda image: image.abs() - 1, value_range=(-1, 1))
    assert_prediction_equals(result, (workspace.load_input() - 0.5).abs(), tolerance=1)
    assert not result.notes
    unconverted = workspace.run(lambda image: image * 2 - 1.5)
    assert "--value-range" in unconverted.notes[0]
    assert unconverted.training["clamped_fraction"] > 0.1
    with pytest.raises(RelightbenchError, match=r"two increasing numbers, got \(1, -1\)"):
        workspace.run(lambda image: image, value_range=(1, -1))


@pytest.mark.parametrize(
    ("wrap", "key", "choices"),
    [
        (lambda relit: (relit * 0, relit), "1", "0, 1"),
        (lambda relit: [relit * 0, relit], -1, "0, 1"),
        (lambda relit: {"coarse": relit * 0, "fine": relit}, "fine", "coarse, fine"),
        (lambda relit: Sample(relit), "sample", "sample"),
    ],
)
def test_output_key_selects_the_prediction(workspace, wrap, key, choices):
    def model(image):
        return wrap(1 - image)

    assert_prediction_equals(workspace.run(model, output_key=key), 1 - workspace.load_input())
    with pytest.raises(RelightbenchError, match=f"choose one of {choices} with --output-key"):
        workspace.run(model)
    with pytest.raises(RelightbenchError, match=f"must be one of {choices}"):
        workspace.run(model, output_key="7")


class Sample:
    def __init__(self, sample):
        self.sample = sample


class Pipeline:
    def __init__(self, network):
        self.parts = {"live": network, "ema": copy.deepcopy(network)}

    def __call__(self, image):
        return self.parts["live"].forward(image)  # This bypasses its hooks.


def apply_network(network, image):
    return network(image)


def hide_network(network):
    holder = type("Holder", (), {"network": network})  # Classes are not searched.
    return lambda image: holder.network(image)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda network: lambda image: network(image),
        lambda network: network.forward,
        lambda network: functools.partial(apply_network, network),
        Pipeline,
        hide_network,
    ],
)
def test_network_behind_a_function_runs_in_eval_mode_and_is_counted_once(workspace, wrap):
    network = Residual()
    result = workspace.run(wrap(network))
    assert_prediction_equals(result, compute_expected(network, workspace.load_input()))
    assert (result.cost["parameters"], result.cost["flops"]) == (84, 2 * 81 * 48 * 48)
    assert network.training
    assert network.convolution.training


def test_ema_copy_inside_a_module_is_not_counted(workspace):
    network = Residual()
    network.ema = copy.deepcopy(network)
    assert workspace.run(network).cost["parameters"] == 84


def test_cost_of_a_function_outside_torch_is_unknown(workspace):
    cost = workspace.run(lambda image: torch.from_numpy(np.sqrt(image.numpy()))).cost
    assert (cost["parameters"], cost["flops"], cost["peak_bytes"]) == (None, None, None)
    assert cost["seconds"] > 0


def test_flops_include_attention_and_state_their_size(workspace):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(96, 2, batch_first=True)

        def forward(self, image):
            tokens = image.reshape(1, 32, 96)
            return self.attention(tokens, tokens, tokens, need_weights=False)[0].view_as(image)

    cost = workspace.run(Attention(), size=32).cost
    projections = 4 * 32 * 96 * 96
    products = 2 * 32 * 32 * 96
    assert cost["flops"] == 2 * (projections + products)
    assert (cost["size"], cost["flops_size"]) == ([48, 48], [32, 32])
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_model_of_another_precision_gets_its_dtype_only_if_it_needs_it(workspace, dtype):
    network = Residual().to(dtype)
    image = workspace.load_input()
    assert_prediction_equals(workspace.run(network), compute_expected(network, image.to(dtype)))
    assert network.convolution.weight.dtype == dtype
    casting = workspace.run(lambda image: image + 0 * network(image.to(dtype)).float())
    assert_prediction_equals(casting, image)


def test_exported_program_runs_unless_it_was_exported_in_training_mode(workspace):
    image = workspace.load_input()
    program = torch.export.export(Residual().eval(), (image,))
    for model in (program, nn.Sequential(program.module())):
        result = workspace.run(model)
        assert_prediction_equals(result, compute_expected(Residual(), image))
        assert result.cost["parameters"] == 84
    with pytest.raises(RelightbenchError, match="exported for one input shape"):
        workspace.run(program, size=32)
    with pytest.raises(RelightbenchError, match="exported in training mode"):
        workspace.run(torch.export.export(Residual(), (image,)))


def test_compiled_and_parallel_modules_run(workspace):
    expected = compute_expected(Residual(), workspace.load_input())
    for model in (torch.compile(Residual(), backend="eager"), nn.DataParallel(Residual())):
        result = workspace.run(model)
        assert_prediction_equals(result, expected)
        assert result.cost["flops"] == 2 * 81 * 48 * 48


def test_arguments_reach_the_build_function_and_name_the_row(workspace):
    workspace.write_module(
        "gain_model",
        """
        def build(gain=1, label="", invert=False):
            assert label == "a b" and invert is True
            return lambda image: (1 - image) * gain
        """,
    )
    arguments = ["--arg", "gain=0.5", "--arg", "label=a b", "--arg", "invert=True"]
    workspace.run_cli("gain_model:build", *arguments, "--out", "out")
    result = relightbench.Result.load("out/result.json")
    assert result.name == "gain_model:build (gain=0.5, invert=True, label=a b)"
    assert result.training["arguments"] == {"gain": 0.5, "label": "a b", "invert": True}
    expected = (255 - load_image(workspace.path / "inputs/a.png")) / 2
    assert np.abs(load_image(workspace.path / "out/predictions/a.png") - expected).max() <= 0.5
    other = workspace.run_cli("gain_model:build", *arguments[2:], "--out", "out", exit_code=1)
    assert "arguments was" in other.stderr
    unknown = workspace.run_cli("gain_model:build", "--arg", "gian=1", exit_code=1)
    assert "its parameters are gain, label, invert" in unknown.stderr


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("torch.nn:Identity", ["--set", "steps=50"], "give --arg steps=VALUE"),
        ("torch.nn:Identity", ["--set", "prompt=sun"], "give --arg prompt=VALUE"),
        ("torch.nn:Identity", ["--set", "size=32"], "it needs --size"),
        ("torch.nn:Identity", ["--set", "enlargement=ratio"], "it needs --size"),
        ("torch.nn:Identity", ["--preset", "quick"], "--preset has no effect"),
        ("torch.nn:Identity", ["--weights-key", "ema"], "--weights-key needs --weights"),
        ("copy", ["--set", "learning_rate=1"], "learning_rate=1 has no effect"),
        ("copy", ["--arg", "steps=1"], "--arg has no effect"),
        ("copy", ["--value-range=-1,1"], "--value-range has no effect"),
        ("gain-field", ["--set", "epochs=3"], "epochs=3 has no effect"),
    ],
)
def test_option_without_effect_is_rejected(workspace, model, arguments, message):
    assert message in workspace.run_cli(model, *arguments, exit_code=1).stderr
    assert not (workspace.path / "runs").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("plain.py", "such as plain:build"),
        ("inputs/a.png", "--weights inputs/a.png"),
        ("unte", "an installed baseline"),
    ],
)
def test_name_that_is_no_model_is_explained(workspace, model, message):
    workspace.write_module("plain", "")
    assert message in workspace.run_cli(model, exit_code=1).stderr


def test_long_prompt_fits_in_the_default_directory_name(workspace):
    workspace.write_module("prompted", "def build(prompt): return lambda image: image")
    result = workspace.run("prompted:build", arguments={"prompt": "夕日/" * 200}, out=None)
    assert result.folder.parent.name == "runs"
    assert (result.folder / "result.json").exists()


def test_setting_that_a_method_reads_while_predicting_is_accepted(workspace):
    result = workspace.run("gain-field", settings={"texture": 0})
    assert result.training["settings"]["texture"] == 0


def test_case_parameter_gets_cases_without_ground_truth(rendered, tmp_path):
    seen = {}

    def relight(image, guide, case):
        (seen[case[0].name],) = case
        return image

    def estimate(image, case):
        (seen[case[0].name],) = case
        return [0.0], [4500.0]

    options = {"data": rendered.path, "metrics": "psnr"}
    relightbench.run(relight, track=3, out=tmp_path / "relight", **options)
    cases = rendered.split(3, "validation").cases
    assert {name: case.light for name, case in seen.items()} == {c.name: c.light for c in cases}
    assert all(case.truth is None and case.guide for case in seen.values())
    seen.clear()
    relightbench.run(estimate, track=2, out=tmp_path / "estimate", **options)
    assert {(case.light, case.source_light, *case.tags) for case in seen.values()} == {(None, None)}


@pytest.mark.parametrize(
    ("definition", "expected", "unexpected"),
    [
        ("return lambda image, prompt: image", "argument: 'prompt'", "--multiple"),
        ("return lambda image: {}['sun']", "KeyError: 'sun'\n  at ", "--multiple"),
        ("return lambda image: image + image[..., 1:]", "--multiple", "Traceback"),
        ("return lambda image: image[:, :1]", "input's shape", "--multiple"),
        ("return lambda image: image / 0", "output for a is not finite", "--multiple"),
        ("raise MemoryError", "building faulty:build failed: MemoryError", "--tile"),
        ("return lambda image: bytearray(2**60)", "--tile", "--multiple"),
        ("return int('x')", "faulty.py:2, in build", "--arg"),
        ("return (", "importing faulty:build failed: SyntaxError", "Traceback"),
        ("return 3", "returned a int", "Traceback"),
    ],
)
def test_model_error_gives_only_advice_that_fits(workspace, definition, expected, unexpected):
    workspace.write_module("faulty", f"def build():\n    {definition}\n")
    message = workspace.run_cli("faulty:build", "--out", "out", exit_code=1).stderr
    assert expected in message
    assert unexpected not in message
    assert not (workspace.path / "out").exists()


def test_installed_library_is_recorded_by_version_and_not_parsed(workspace, monkeypatch):
    monkeypatch.setattr(plugins, "ast", None)
    result = workspace.run("torch.nn:Identity")
    code = json.loads((result.folder / "settings.json").read_text())["code"]
    assert list(code) == ["torch"]
    assert str(torch.__version__).startswith(code["torch"])
    assert result.cost["parameters"] == 0
    assert not (result.folder / "source-code").exists()


def test_models_get_contiguous_full_size_inputs_and_depth_if_they_ask(rendered, tmp_path):
    shapes = set()

    def relight(image, guide, depth=None):
        shapes.add((image.shape, guide.shape, getattr(depth, "shape", None)))
        return image.view(-1).view(image.shape).mul_(0.5)

    options = {"data": rendered.path, "metrics": "psnr"}
    relightbench.run(relight, track=3, out=tmp_path / "a", **options)
    relightbench.run(relight, benchmark="ntire2021-2", size=32, out=tmp_path / "b", **options)
    assert shapes == {
        ((1, 3, 64, 64), (1, 3, 64, 64), None),
        ((1, 3, 32, 32), (1, 3, 32, 32), (1, 1, 32, 32)),
    }


def test_function_that_estimates_the_light_scores_like_the_baseline(rendered, tmp_path):
    options = {"track": 2, "data": rendered.path}
    result = relightbench.run(
        lambda image: torch.tensor([[0, 4500]]), out=tmp_path / "a", **options
    )
    assert result.scores == relightbench.run("constant", out=tmp_path / "b", **options).scores
