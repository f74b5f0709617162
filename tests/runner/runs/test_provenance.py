"""A run's record says what happened, detects changes, and stays readable in later releases."""

import json
import shutil
import sys
import tarfile
import zipfile
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import relightbench
from relightbench import DataRoot, RelightbenchError
from relightbench.runner.registry import find_baseline
from tests.support import (
    FORMATS,
    build_training_command,
    create_image,
    run_cli,
    save_image,
    train_tiny_model,
)

VERSION_1_SCORES = [
    (1, "track1/validation", "truth:0cdc932c7b79|items:2", 12.734563160083116),
    (3, "track3/validation/input", "truth:ef3e9386f3e9|items:8", 11.7538206377007),
]
PLUGIN = """
from safetensors.torch import load_file
from tests.plugins import Linear, Pairs, Update

class Mine(Linear):
    def __init__(self, settings, track):
        super().__init__(settings, track)
        self.mix.load_state_dict(load_file("start.safetensors"))

    def stages(self, data):
        def loss(batch, memo):
            from my_losses import distance
            return {"loss": distance(self.mix(batch["source"]) - batch["target"])}

        update = Update("mix", (self,), loss, self.adam())
        return [self.stage("mix", Pairs(data, self.settings), update)]
"""


def test_changed_code_and_starting_weights_are_rejected_by_name(rendered, tmp_path, monkeypatch):
    def write_starting_weights(seed):
        torch.manual_seed(seed)
        save_file(torch.nn.Conv2d(3, 3, 1).state_dict(), "start.safetensors")

    def train_plugin(*arguments, exit_code=0):
        for module in ("my_plugin", "my_losses"):
            sys.modules.pop(module, None)
        command = build_training_command(rendered, "run", *arguments, name="my_plugin:Mine")
        return run_cli(*command, exit_code=exit_code)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    losses = tmp_path / "my_losses.py"
    losses.write_text("def distance(gap): return gap.abs().mean()")
    write_starting_weights(0)
    first = train_plugin()
    assert "already finished" not in first.stderr
    losses.write_text("# L1\ndef distance(gap):\n    return gap.abs().mean()")
    assert "already finished" in train_plugin().stderr
    write_starting_weights(1)
    assert "starting weights changed in mix.bias, mix.weight" in train_plugin(exit_code=1).stderr
    write_starting_weights(0)
    losses.write_text("def distance(gap): return gap.square().mean()")
    assert "code changed in my_losses.py" in train_plugin(exit_code=1).stderr
    (tmp_path / "run/notes.txt").write_text("mine")
    assert train_plugin("--overwrite").stdout != first.stdout
    assert (tmp_path / "run/notes.txt").exists()


@pytest.fixture
def version_1_render(tmp_path):
    with tarfile.open(FORMATS / "render-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return DataRoot(tmp_path / "render-1")


def test_version_1_render_keeps_its_scores_and_signatures(version_1_render):
    root = version_1_render
    for track, inputs, truth, psnr in VERSION_1_SCORES:
        result = relightbench.evaluate(
            root.path / inputs, track=track, data=root.path, metrics="psnr,ssim"
        )
        assert result.scores["psnr"] == pytest.approx(psnr, abs=1e-9)
        fields = f"track:{track}|data:synthetic|{truth}|ssim:gaussian|crop:0"
        assert result.signature == f"relightbench|protocol:1|{fields}"
    assert [len(root.split(track, "test").cases) for track in (1, 2, 3)] == [2, 8, 8]


def test_version_1_run_opens():
    model = relightbench.load_run(FORMATS / "run-1")
    output = model.relight(torch.ones(1, 3, 1, 1), None)
    assert output.flatten().tolist() == pytest.approx([0.9072, 0.8112, 0.6647], abs=1e-4)
    assert model.settings.enlargement == "bicubic"


def test_unfinished_version_1_run_resumes_under_changed_presets(
    version_1_render, tmp_path, monkeypatch
):
    model_class = find_baseline("retinex-net")
    monkeypatch.setattr(model_class, "defaults", replace(model_class.defaults, flips=False))
    directory = shutil.copytree(FORMATS / "unfinished-run-1", tmp_path / "run")
    stored_log = (directory / "log.csv").read_text()
    (result,) = relightbench.train_baseline(
        "retinex-net",
        preset="quick",
        settings={"size": 32, "width": 2, "batch_size": 2, "steps": 4},
        data=version_1_render.path,
        metrics="psnr",
        precision="fp32",
        device="cpu",
        out=directory,
    )
    assert (directory / "log.csv").read_text().startswith(stored_log)
    assert result.training["settings"]["flips"]


@pytest.mark.parametrize("damage", [{"settings": None}, {"method": 3}, {"stage_steps": "4"}])
def test_damaged_config_is_named(tmp_path, damage):
    record = json.loads((FORMATS / "run-2/settings.json").read_text())
    (tmp_path / "settings.json").write_text(json.dumps(record | damage))
    with pytest.raises(RelightbenchError, match=r"settings\.json is damaged"):
        relightbench.load_run(tmp_path)


def test_record_describes_the_data_and_recipe_that_were_used(rendered, tmp_path):
    kitchen = tmp_path / "kitchen"
    for scene in range(4):
        for offset, role in enumerate(("input", "target")):
            image = create_image(2 * scene + offset, 64, 64)
            save_image(kitchen / f"train/{role}/Image00{scene}.png", image)
    for name in ("validation", "validation_gt"):
        shutil.copytree(rendered.path / "track1" / name, kitchen / "track1" / name)
    settings = {"sources": "track1", "mirror": False}
    own = train_tiny_model("unet", DataRoot(kitchen), tmp_path / "own", settings, preset="paper")
    assert "kitchen" in own.training["training_set"]
    assert "VIDIT" not in own.training["training_set"]
    assert own.training["preset"] == "modified paper"
    idle = train_tiny_model("tests.plugins:Idle", rendered, tmp_path / "idle", preset="paper")
    assert (idle.training["training_set"], idle.training["preset"]) == ("none", "default")

    for result, extra_data in [(own, b"1"), (idle, b"0")]:
        upload = result.folder.with_suffix(".zip")
        method = result.training["method"]
        relightbench.predict(result.folder, [kitchen / "train/input"], upload, method=method)
        with zipfile.ZipFile(upload) as archive:
            assert b"No Extra Data [0] : " + extra_data in archive.read("readme.txt")


def test_missing_guides_and_truths_stop_a_run_before_it_trains(rendered, tmp_path):
    root = DataRoot(shutil.copytree(rendered.path, tmp_path / "data"))
    (root.path / "track3/validation/guide/Pair003.png").unlink()
    command = build_training_command(root, tmp_path / "run", "--track", 3, name="cfrn")
    assert "missing for Pair003" in run_cli(*command, exit_code=1).stderr
    (root.path / "track3/validation_gt/Pair003.png").unlink()
    assert "--truth" not in run_cli(*command, exit_code=1).stderr
    assert not (tmp_path / "run").exists()
