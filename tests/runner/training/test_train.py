"""`train-baseline`: its directory, its checks, and exact resuming."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch

import relightbench
from relightbench import RelightbenchError
from relightbench.runner import pretrained
from relightbench.runner.training.trainer import Trainer
from tests.runner.training.support import Interrupt, StepCounter, StepHook, read_log, read_weights
from tests.support import (
    ROOT,
    TINY_SETTINGS,
    build_training_command,
    create_image,
    read_directory,
    run_cli,
    run_cli_in_subprocess,
    save_image,
    train_tiny_model,
)

FAULTY = "tests.plugins:Faulty"


def test_run_directory_holds_its_files_and_record(rendered, tmp_path):
    run_cli(*build_training_command(rendered, tmp_path))
    assert {path.name for path in tmp_path.iterdir()} >= {
        "settings.json",
        "weights.safetensors",
        "predictions",
        "result.json",
        "items.csv",
        "optimizer.pt",
        "log.csv",
        "losses.png",
        "examples.png",
    }
    assert not list(tmp_path.glob(".*"))
    record = relightbench.Result.load(tmp_path / "result.json").training
    assert record["preset"] == "quick"
    assert record["changed"] == TINY_SETTINGS
    assert record["training_set"] == "synthetic, 12 scenes, 40 lights"


def test_other_settings_leave_a_run_unchanged(rendered, tmp_path):
    run_cli(*build_training_command(rendered, tmp_path))
    original_files = read_directory(tmp_path)
    run_cli(*build_training_command(rendered, tmp_path))
    for arguments, message in [
        (["--set", "width=6"], "width was 4, not 6"),
        (["--seed", 1], "seed was 0"),
        (["--ssim", "uniform"], "signature was"),
        (["--seeds", 2], "single run"),
        (["--set", "widht=6"], "no setting"),
        (["--set", "mirror=maybe"], "type bool"),
        (["--set", "ema_decay=1"], "ema_decay must be < 1, got 1.0"),
        (["--set", "patch_size=8"], "patch_size must be 0 or >= 32, got 8"),
        (["--track", 2], "is for track 1"),
    ]:
        command = build_training_command(rendered, tmp_path, *arguments)
        assert message in run_cli(*command, exit_code=1).stderr
    command = build_training_command(rendered, tmp_path / "predictions")
    assert "neither empty nor a single run" in run_cli(*command, exit_code=1).stderr
    assert read_directory(tmp_path) == original_files


def test_seeds_differ_and_are_summarised(rendered, tmp_path):
    output = run_cli(*build_training_command(rendered, tmp_path, "--seeds", 2)).stdout
    assert "Standard deviation" in output
    assert read_weights(tmp_path / "seed0") != read_weights(tmp_path / "seed1")


def test_unknown_keyword_names_the_function():
    with pytest.raises(TypeError, match=r"train_baseline.*epochs"):
        relightbench.train_baseline("unet", epochs=3)


def test_requirements_are_checked_before_the_first_step(rendered, tmp_path, monkeypatch):
    def fail_download(repository):
        raise RelightbenchError(f"could not get {repository}")

    directory = tmp_path / "run"
    counter = StepCounter()
    monkeypatch.setattr(pretrained, "download_hub_weights", fail_download)
    message = run_cli("train-baseline", "drn", "--out", directory, exit_code=1).stderr
    assert "data download" in message
    assert "data render" in message
    with pytest.raises(RelightbenchError, match="no LPIPS weights"):
        train_tiny_model("unet", rendered, directory, metrics="mps", callbacks=[counter])
    with pytest.raises(RelightbenchError, match="timm/vgg16"):
        train_tiny_model("drn", rendered, directory, {"pretrained": True}, callbacks=[counter])
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10))
    with pytest.raises(RelightbenchError, match="GB free"):
        train_tiny_model("unet", rendered, directory, callbacks=[counter])
    assert counter.step_count == 0
    assert not directory.exists()


def test_run_of_days_prints_its_duration_first(rendered, tmp_path, capsys):
    options = {"device": "cpu", "progress": True, "callbacks": [Interrupt(0)]}
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model("unet", rendered, tmp_path, {"steps": 10**9}, **options)
    assert re.search(r"roughly \d+ days(?s:.*)--preset quick", capsys.readouterr().err)


def test_training_never_reads_a_scored_scene(rendered, tmp_path):
    run_cli("data", "split", tmp_path / "held", "--scenes", 3, "--data", rendered.path)
    held_out = json.loads((tmp_path / "held.json").read_text())["held_out"]
    targets = set()

    def record_targets(trainer, batch):
        targets.update(image.numpy().tobytes() for image in batch["target"])

    result = train_tiny_model(
        "unet",
        rendered,
        tmp_path / "run",
        {"size": 64, "sources": "track1", "mirror": False, "steps": 12},
        split=tmp_path / "held.json",
        callbacks=[StepHook(record_targets)],
    )
    names = {case.truth.read().tobytes(): case.name for case in rendered.split(1, "train").cases}
    assert {names[image] for image in targets} == set(rendered.scenes()) - set(held_out)
    assert [item["name"] for item in result.items] == held_out


def test_non_finite_loss_keeps_the_last_good_checkpoint(rendered, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "nan")
    with pytest.raises(RelightbenchError, match="not finite by step 3 of decoder"):
        train_tiny_model(FAULTY, rendered, tmp_path, device="cpu")
    weights = torch.load(tmp_path / "checkpoint.pt")["weights"]
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert not (tmp_path / "result.json").exists()


def test_early_stopping_restores_the_best_weights_after_resuming(rendered, tmp_path):
    method = "tests.plugins:Overshooting"
    with pytest.raises(KeyboardInterrupt):  # one validation after the best
        train_tiny_model(method, rendered, tmp_path, device="cpu", callbacks=[Interrupt(3)])
    train_tiny_model(method, rendered, tmp_path, device="cpu")
    assert relightbench.load_run(tmp_path, method).part[0] == 3
    assert read_log(tmp_path)[-1]["step"] == "5"
    with pytest.raises(RelightbenchError, match="if you trust it"):
        relightbench.load_run(tmp_path)


def test_run_resumes_exactly_after_sigkill(rendered, tmp_path):
    command = build_training_command(rendered, tmp_path / "a", "--device", "cpu", name=FAULTY)
    assert run_cli_in_subprocess(*command, FAULT="kill").returncode == -9
    assert torch.load(tmp_path / "a/checkpoint.pt")["position"]["step"] > 0
    for name in "ab":
        run_cli(*build_training_command(rendered, tmp_path / name, "--device", "cpu", name=FAULTY))
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")


def test_interrupt_exits_with_130_and_says_how_to_resume(rendered, tmp_path, monkeypatch):
    def interrupt(trainer):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "train", interrupt)
    command = build_training_command(rendered, tmp_path)
    assert "The same command resumes" in run_cli(*command, exit_code=130).stderr


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_steps_give_the_eager_losses(rendered, tmp_path):
    losses = []
    for name, flags in [("eager", []), ("compiled", ["--compile"])]:
        arguments = ["--precision", "fp32", *flags]
        run_cli(
            *build_training_command(
                rendered, tmp_path / name, *arguments, name="tests.plugins:Normalised"
            )
        )
        losses.append([float(row["value"]) for row in read_log(tmp_path / name)])
    assert len(losses[0]) == TINY_SETTINGS["steps"]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_compiling_without_a_compiler_is_a_clear_error(rendered, tmp_path):
    command = build_training_command(
        rendered, tmp_path / "run", "--device", "cpu", name="tests.plugins:Linear"
    )
    process = run_cli_in_subprocess(
        *command,
        "--compile",
        CXX=str(tmp_path / "absent"),
        TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "kernels"),
    )
    assert "torch.compile failed" in process.stderr
    assert "Traceback" not in process.stderr
    run_cli(*command)


def test_white_balance_recovers_a_colour_matrix(rendered, tmp_path):
    matrix = np.array([[0.9, 0.1, 0], [0.05, 0.7, 0], [0, 0.1, 0.5]])
    for scene in range(3):
        source = create_image(scene, 64, 64)
        save_image(tmp_path / f"data/train/input/Image00{scene}.png", source)
        target = np.rint(source @ matrix).astype(np.uint8)
        save_image(tmp_path / f"data/train/gt/Image00{scene}.png", target)
    for name in ("validation", "validation_gt"):
        shutil.copytree(rendered.path / "track1" / name, tmp_path / "data/track1" / name)
    options = {"data": tmp_path / "data", "metrics": "psnr"}
    relightbench.train_baseline("white-balance", out=tmp_path / "run", **options)
    fitted = relightbench.load_run(tmp_path / "run").matrices[0].numpy()
    assert fitted == pytest.approx(matrix, abs=2e-3)
    with pytest.raises(RelightbenchError, match="needs the full training set"):
        relightbench.train_baseline("unet", preset="quick", out=tmp_path / "unet", **options)


def test_documented_method_and_callback_run(rendered, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/adding-a-method.md").read_text()
    method_source, callback_example = re.findall(r"```python\n(.*?)```", page, re.S)
    (tmp_path / "my_module.py").write_text(method_source)
    (tmp_path / "scenes").symlink_to(rendered.path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_module", raising=False)
    exec(callback_example, {})
    assert "relight 5 net/l1" in capsys.readouterr().out


def test_baselines_are_listed_with_their_tracks():
    records = json.loads(run_cli("baselines", "--format", "json").stdout)
    tracks = {record["name"]: record["tracks"] for record in records}
    assert tracks["drn"] == [1]
    assert tracks["copy"] == [1, 3]
    assert tracks["random"] == [2]
