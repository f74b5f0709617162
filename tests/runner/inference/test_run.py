"""`run` on runs, baselines and spandrel checkpoints, and the safety of its directory."""

import csv
import json
import platform
import shutil
import zipfile

import numpy as np
import pytest
import torch

import relightbench
from relightbench import RelightbenchError
from relightbench.runner.inference.geometry import relight_batch
from relightbench.runner.registry import find_baseline
from relightbench.runner.settings import apply_overrides
from tests.runner.inference.workspace import assert_prediction_equals
from tests.support import (
    FAST_METRICS,
    REAL,
    SHARED,
    load_image,
    needs_shared,
    read_directory,
    run_cli,
    save_image,
    train_tiny_model,
)

METHOD = """
    from tests.plugins import Linear

    class Ours(Linear):
        def relight(self, source, guide):
            from ours_helpers import GAIN
            return self.mix(source) * GAIN

    class Other(Ours):
        pass
"""


@pytest.fixture(scope="module")
def trained(rendered, tmp_path_factory):
    """A U-Net that was scored on the test split. Tests must not change it."""
    return train_tiny_model("unet", rendered, tmp_path_factory.mktemp("trained"), split="test")


def test_run_reproduces_the_scores_of_a_training_run(trained, rendered, tmp_path):
    options = {"data": rendered.path, "metrics": "psnr,ssim", "split": "test"}
    assert relightbench.run(trained.folder, out=tmp_path / "a", **options).scores == trained.scores
    weights = trained.folder / "weights.safetensors"
    with pytest.raises(RelightbenchError, match=r"\.weight is \(4, 3, 3, 3\) and not \("):
        relightbench.run("unet", weights=weights, preset="quick", out=tmp_path / "b", **options)
    with pytest.raises(RelightbenchError, match="do not fit"):
        relightbench.run(trained.folder, settings={"width": 6}, out=tmp_path / "b", **options)


def test_poor_predictions_are_not_taken_for_those_of_another_split(rendered, tmp_path):
    options = {"track": 3, "data": rendered.path, "metrics": "psnr", "out": tmp_path}
    assert relightbench.run(lambda image, guide: guide, **options).scores["psnr"] < 20


def test_run_never_replaces_the_weights_that_it_scores(trained, rendered):
    before = read_directory(trained.folder)
    options = ["--data", rendered.path, *FAST_METRICS, "--out", trained.folder, "--overwrite"]
    weights = trained.folder / "weights.safetensors"
    for model in (
        [trained.folder],
        ["unet", "--weights", weights, "--preset=quick", "--set=width=4"],
    ):
        assert "holds the weights" in run_cli("run", *model, *options, exit_code=1).stderr
    assert read_directory(trained.folder) == before


def test_other_predictions_replace_a_run_only_with_overwrite(workspace):
    def create_model(gain):
        return lambda image: image * gain

    first = workspace.run(create_model(1), out="out")
    before = read_directory(first.folder)
    with pytest.raises(RelightbenchError, match="other predictions"):
        workspace.run(create_model(0.5), out="out")
    with pytest.raises(RelightbenchError, match="TypeError"):
        workspace.run(create_model(None), out="out", overwrite=True)
    assert read_directory(first.folder) == before
    assert workspace.run(create_model(0.5), out="out", overwrite=True).scores != first.scores


def test_renamed_copies_of_training_images_are_rejected(trained, rendered, workspace):
    case = rendered.split(1, "train").cases[0]
    workspace.write_pairs(["a", "b"], size=64)
    save_image(workspace.path / "truth/c.bmp", case.truth.read())
    save_image(workspace.path / "inputs/c.png", case.input.read()[::-1])
    weights = {"weights": trained.folder / "weights.safetensors", "settings": {"width": 4}}
    for model, keywords in [(trained.folder, {}), ("unet", weights)]:
        with pytest.raises(RelightbenchError, match=r"trained on the images of 1 of the 3 .*: c\."):
            workspace.run(model, **keywords)


def test_training_split_is_scored_when_asked_for(trained, rendered, tmp_path):
    options = {"data": rendered.path, "metrics": "psnr", "split": "train", "limit": 2}
    assert "training scores" in relightbench.run(trained.folder, out=tmp_path, **options).notes[0]


@pytest.mark.parametrize("has_hashes", [True, False])
def test_held_out_split_of_training_scenes_is_rejected(trained, rendered, tmp_path, has_hashes):
    directory = shutil.copytree(trained.folder, tmp_path / "run")
    if not has_hashes:  # as in a run of an earlier release
        (directory / "training-images.txt").unlink()
    run_cli("data", "split", tmp_path / "held", "--data", rendered.path, "--scenes", 2)
    options = {"data": rendered.path, "metrics": "psnr", "split": tmp_path / "held.json"}
    with pytest.raises(RelightbenchError, match="trained on the images of 2 of the 2 cases"):
        relightbench.run(directory, out=tmp_path / "out", **options)


def test_training_run_is_scored_only_with_its_recorded_code(workspace, rendered):
    workspace.write_module("ours", METHOD)
    workspace.write_module("ours_helpers", "GAIN = 1")
    expected = train_tiny_model("ours:Ours", rendered, "run")
    options = {"data": rendered.path, "metrics": "psnr,ssim"}
    with pytest.raises(RelightbenchError, match="add --method ours:Ours, or --trust-code"):
        relightbench.run("run", **options)
    workspace.write_module("ours_helpers", "# a comment\nGAIN = 1")
    assert relightbench.run("run", method="ours:Ours", **options).scores == expected.scores
    with pytest.raises(RelightbenchError, match="is a run of ours:Ours"):
        relightbench.run("run", method="ours:Other", **options)
    workspace.write_module("ours_helpers", "GAIN = 0.5")
    with pytest.raises(RelightbenchError, match=r"code changed in ours_helpers\.py"):
        relightbench.run("run", method="ours:Ours", **options)
    with pytest.raises(RelightbenchError, match=r"code changed in ours_helpers\.py"):
        relightbench.predict("run", "inputs", "relit", method="ours:Ours")
    with pytest.raises(RelightbenchError, match=r"code changed in ours_helpers\.py"):
        relightbench.load_run("run", "ours:Ours")
    before = read_directory(expected.folder)
    assert relightbench.run("run", trust_code=True, **options).scores == expected.scores
    assert read_directory(expected.folder) == before


def test_coauthor_repeats_a_run_from_its_directory(workspace):
    (workspace.path / "lab").mkdir()
    workspace.write_module("lab/__init__", "from lab.networks import build")
    source = """
        import pathlib, torch
        pathlib.Path("imported").touch()
        def build(size):
            return torch.nn.Conv2d(3, 3, size, padding="same")
    """
    workspace.write_module("lab/networks", source)
    torch.save(torch.nn.Conv2d(3, 3, 3).state_dict(), "first.pth")
    first = workspace.run("lab:build", arguments={"size": 3}, weights="first.pth", size=32)
    environment = json.loads((first.folder / "environment.json").read_text())
    assert environment["python"] == platform.python_version()
    assert environment["torch"] == torch.__version__
    assert environment["relightbench"] == relightbench.__version__

    shutil.rmtree("lab")
    workspace.forget_modules()
    (workspace.path / "imported").unlink()
    (workspace.path / "first.pth").rename("moved.pth")
    with pytest.raises(RelightbenchError, match="if you trust it"):
        workspace.run(first.folder)
    assert not (workspace.path / "imported").exists()
    repeated = workspace.run(first.folder, trust_code=True, weights="moved.pth")
    assert repeated.predictions_hash == first.predictions_hash
    torch.save(torch.nn.Conv2d(3, 3, 3).state_dict(), "first.pth")
    with pytest.raises(RelightbenchError, match="not those that the run scored"):
        workspace.run(first.folder, trust_code=True)


def test_stored_options_cannot_grant_trust(workspace):
    workspace.write_module("plain", "def build(): return lambda image: image")
    path = workspace.run("plain:build").folder / "settings.json"
    trusting = {"model_options": {"trust_code": True, "method": "plain:build"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | trusting))
    with pytest.raises(RelightbenchError, match="if you trust it"):
        workspace.run(path.parent)


def test_spandrel_detects_the_architecture_and_takes_the_ema_weights(workspace):
    from spandrel.architectures.NAFNet import NAFNet

    def create_network():
        return NAFNet(width=4, middle_blk_num=1, enc_blk_nums=[1], dec_blk_nums=[1])

    averaged = create_network().eval()
    torch.save({"params": create_network().state_dict(), "params_ema": averaged.state_dict()}, "w")
    result = workspace.run("spandrel", weights="w")
    assert_prediction_equals(result, averaged(workspace.load_input()))
    assert result.name == "NAFNet (weights=w)"
    assert result.training["weights_key"] == "params_ema"
    assert "'params' also fit" in result.notes[0]
    assert result.cost["parameters"] == sum(tensor.numel() for tensor in averaged.parameters())
    assert result.cost["flops"] > 2 * 48 * 48 * 27 * 4
    torch.save(torch.nn.Conv2d(3, 3, 1).state_dict(), "w")
    with pytest.raises(RelightbenchError, match="spandrel knows no such architecture"):
        workspace.run("spandrel", weights="w")


def test_run_drn_and_init_read_checkpoints_from_before_torch_1_6(rendered, tmp_path):
    settings = {"steps": 1, "blocks": 1}
    expected = train_tiny_model("drn", rendered, tmp_path / "trained", settings)
    path = tmp_path / "latest_net_G.pth"
    state_dict = relightbench.load_run(tmp_path / "trained").state_dict()
    torch.save({"epoch": 3, "net": state_dict}, path, _use_new_zipfile_serialization=False)
    assert not zipfile.is_zipfile(path)
    overrides = ["--set", "width=4", "--set", "blocks=1", "--size", 32, "--preset", "quick"]
    output = ["--data", rendered.path, *FAST_METRICS, "--out", tmp_path / "scored"]
    run_cli("run", "drn", "--weights", path, *overrides, *output)
    assert relightbench.Result.load(tmp_path / "scored/result.json").scores == expected.scores
    frozen = settings | {"learning_rate": 0}
    tuned = train_tiny_model("drn", rendered, tmp_path / "tuned", frozen, init=path, seed=1)
    assert tuned.scores == expected.scores


@needs_shared
def test_released_drn_checkpoint_gives_the_output_of_its_authors():
    random = np.random.default_rng(0)
    released = {}
    for row in csv.DictReader((SHARED / "drn-release/keys.csv").read_text().splitlines()):
        values = random.standard_normal(tuple(map(int, row["shape"].split("x"))), np.float32)
        released[row["key"]] = torch.from_numpy(values * np.float32(0.02))
    model_class = find_baseline("drn")
    state_dict, implied = model_class.convert_state_dict(released)
    with torch.device("meta"):
        model = model_class(apply_overrides(model_class.defaults, implied), 1)
    model.load_state_dict(state_dict, assign=True)
    source = torch.from_numpy(load_image(REAL / "input/Scene1.png")).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        relit = relight_batch(model.eval().to(memory_format=torch.channels_last), source, None)
    expected = load_image(SHARED / "drn-release/Scene1.png")
    assert abs(relit[0].permute(1, 2, 0).numpy() * 255 - expected).max() < 1.01
