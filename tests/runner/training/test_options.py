"""Budgets, initial weights, extension, monitoring and overwriting of training runs."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import relightbench
from relightbench import RelightbenchError
from relightbench.runner import torch_utils
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.settings import QUICK_OVERRIDES
from relightbench.runner.training import budget, callbacks
from relightbench.runner.training.step import StepExecutor
from relightbench_baselines.unet import UNet
from tests.runner.training.support import Interrupt, StepCounter, StepHook, read_log, read_weights
from tests.support import (
    FAST_METRICS,
    TINY_SETTINGS,
    build_training_command,
    create_image,
    read_directory,
    run_cli,
    save_image,
    train_tiny_model,
)


def train_methods(methods, root, out, **options):
    options = {"preset": "quick", "metrics": "psnr", "device": "cpu"} | options
    return relightbench.train_baseline(
        methods, data=root.path, settings=TINY_SETTINGS, out=out, **options
    )


def test_budget_is_divided_among_stages_and_resumes_to_its_recorded_steps(
    rendered, tmp_path, monkeypatch
):
    clock = SimpleNamespace(seconds=0.0)
    clock.perf_counter = lambda: clock.seconds
    run_step = StepExecutor.run_step

    def advance_clock(executor, batch, step_index):  # Trial steps call no callback.
        clock.seconds += {"fine": 1, "whole": 3}[executor.stage.name]
        return run_step(executor, batch, step_index)

    monkeypatch.setattr(StepExecutor, "run_step", advance_clock)
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(torch_utils, "time", clock)
    arguments = "cfrn", rendered, tmp_path / "a", {"steps": 100}
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(*arguments, budget="1m30s", device="cpu", callbacks=[Interrupt(9)])
    steps = train_tiny_model(*arguments, budget="1m30s", device="cpu").training["stage_steps"]
    assert clock.seconds == pytest.approx(90, abs=2)
    assert steps[1] == pytest.approx(5 * steps[0], abs=3)
    train_tiny_model("cfrn", rendered, tmp_path / "b", steps=steps, device="cpu")
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")


def test_several_methods_give_one_table_despite_a_failure(rendered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = [f"--set={key}={value}" for key, value in TINY_SETTINGS.items()]
    options = ["--track", 1, "--preset", "quick", "--data", rendered.path, *settings, *FAST_METRICS]
    output = run_cli("train-baseline", "unet", "sa-ae", "wdrn", *options, exit_code=1)
    assert output.stdout.count("Submission") == 1
    assert "wdrn (batch_size=2" in output.stdout
    assert "is for track 3" in output.stderr
    run_cli("train-baseline", "unet", *options, "--set", "width=6")
    names = sorted(path.name[:4] + path.name[-7:] for path in Path("runs").iterdir())
    assert names == ["unetwidth=4", "unetwidth=6", "wdrnwidth=4"]


def test_init_loads_a_run_which_can_then_be_deleted(rendered, tmp_path):
    first = train_tiny_model("wdrn", rendered, tmp_path / "first")
    options = {"settings": {"learning_rate": 0}, "init": tmp_path / "first", "seed": 1}
    assert train_tiny_model("wdrn", rendered, tmp_path / "second", **options).scores == first.scores
    shutil.rmtree(tmp_path / "first")
    second = train_tiny_model("wdrn", rendered, tmp_path / "second", **options)
    assert "starting from a run on synthetic" in second.training["training_set"]


def test_init_takes_the_ema_weights_of_a_file_unless_a_key_is_given(rendered, tmp_path):
    states = {
        key: {"mix.weight": torch.full((3, 3, 1, 1), value), "mix.bias": torch.zeros(3)}
        | {"processes": torch.ones(())}
        for key, value in {"model": 0.1, "ema": 0.2}.items()
    }
    torch.save(states, tmp_path / "start.pt")
    method = "tests.plugins:Idle"
    for key, expected in [(None, 0.2), ("model", 0.1)]:
        directory = tmp_path / str(key)
        train_tiny_model(method, rendered, directory, init=tmp_path / "start.pt", weights_key=key)
        assert relightbench.load_run(directory, method).mix.weight.mean().item() == pytest.approx(
            expected
        )


def test_init_from_a_run_that_saw_the_scored_split_is_rejected(rendered, tmp_path):
    run_cli("data", "split", tmp_path / "held", "--scenes", 3, "--data", rendered.path)
    split = tmp_path / "held.json"
    train_tiny_model("unet", rendered, tmp_path / "all")
    train_tiny_model("unet", rendered, tmp_path / "part", split=split)
    with pytest.raises(RelightbenchError, match="was trained on the images of 3 cases"):
        train_tiny_model("unet", rendered, tmp_path / "a", init=tmp_path / "all", split=split)
    train_tiny_model("unet", rendered, tmp_path / "b", init=tmp_path / "part", split=split)


def test_training_hashes_pass_through_init_and_copies_are_left_out(rendered, tmp_path):
    for name, seed in [("train/a", 0), ("train/b", 1), ("train/copy", 2), ("test/c", 2)]:
        split, stem = name.split("/")
        save_image(tmp_path / f"pairs/{split}/input/{stem}.png", create_image(seed))
        save_image(tmp_path / f"pairs/{split}/gt/{stem}.png", create_image(10 + seed))
    train_tiny_model("unet", rendered, tmp_path / "first")
    pairs = relightbench.DataRoot(tmp_path / "pairs")
    options = {"benchmark": "pairs", "init": tmp_path / "first"}
    result = train_tiny_model("unet", pairs, tmp_path / "second", **options)
    assert "2 pairs" in result.training["training_set"]
    assert "scenes that the scored split shows too are left out of training: copy" in result.notes
    first, second = (
        RunDirectory(tmp_path / name).read_training_hashes() for name in ("first", "second")
    )
    assert first < second
    assert len(second - first) == 4


def test_further_seed_needs_the_initial_weights(rendered, tmp_path):
    train_tiny_model("unet", rendered, tmp_path / "start")
    train_methods("unet", rendered, tmp_path / "tuned", init=tmp_path / "start", seeds=2)
    shutil.rmtree(tmp_path / "start")
    with pytest.raises(RelightbenchError, match="which is gone"):
        train_methods("unet", rendered, tmp_path / "tuned", init=tmp_path / "start", seeds=3)


@pytest.mark.parametrize("ema_decay", [0, 0.8])
def test_extended_run_equals_a_longer_one_at_a_constant_learning_rate(
    ema_decay, rendered, tmp_path
):
    settings = {"cosine": False, "ema_decay": ema_decay}
    for name, steps in [("a", 4), ("a", 7), ("b", 7)]:
        result = train_tiny_model("pix2pix", rendered, tmp_path / name, settings | {"steps": steps})
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")
    assert read_weights(tmp_path / "a") != read_weights(tmp_path / "a/after-4-steps")
    assert relightbench.Result.load(tmp_path / "a/result.json").scores == result.scores
    with pytest.raises(RelightbenchError, match="not shortened"):
        train_tiny_model("pix2pix", rendered, tmp_path / "a", settings | {"steps": 5})


def test_extension_without_the_steps_override_takes_the_steps_of_the_preset(
    rendered, tmp_path, monkeypatch
):
    monkeypatch.setitem(QUICK_OVERRIDES, "steps", 6)
    monkeypatch.setattr(UNet, "quick", {"width": 4, "batch_size": 2, "size": 32, "epochs": 1})
    options = {"preset": "quick", "metrics": "psnr", "data": rendered.path, "out": tmp_path}
    relightbench.train_baseline("unet", settings={"steps": 2}, **options)
    (result,) = relightbench.train_baseline("unet", **options)
    assert result.training["stage_steps"] == [6]


def test_extension_killed_before_its_first_checkpoint_needs_no_initial_weights(rendered, tmp_path):
    train_tiny_model("unet", rendered, tmp_path / "start")
    arguments = "unet", rendered, tmp_path / "run"
    train_tiny_model(*arguments, init=tmp_path / "start")
    shutil.rmtree(tmp_path / "start")
    options = {"settings": {"steps": 6}, "init": tmp_path / "start"}
    with pytest.raises(SystemExit):
        train_tiny_model(*arguments, callbacks=[StepHook(lambda *_: sys.exit())], **options)
    assert train_tiny_model(*arguments, **options).training["stage_steps"] == [6]


def test_run_killed_just_after_saving_its_weights_can_be_extended(rendered, tmp_path):
    train_tiny_model("unet", rendered, tmp_path)
    (tmp_path / "result.json").unlink()
    (tmp_path / "optimizer.pt").rename(tmp_path / "checkpoint.pt")
    train_tiny_model("unet", rendered, tmp_path)
    assert train_tiny_model("unet", rendered, tmp_path, {"steps": 5}).training["stage_steps"] == [5]


@pytest.mark.parametrize("method", ["unet", "tests.plugins:Scaled"])
def test_monitoring_writes_files_and_changes_no_weight(method, rendered, tmp_path, monkeypatch):
    settings = {"ema_decay": 0.8}
    train_tiny_model(method, rendered, tmp_path / "quiet", settings)
    monkeypatch.setattr(callbacks, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(callbacks, "PLOT_INTERVAL_SECONDS", 0)
    listings = []
    hook = StepHook(lambda trainer, batch: listings.append(read_directory(trainer.directory.path)))
    train_tiny_model(method, rendered, tmp_path / "monitored", settings, callbacks=[hook])
    assert {"log.csv", "losses.png", "examples.png"} <= listings[-1].keys()
    assert read_weights(tmp_path / "monitored") == read_weights(tmp_path / "quiet")


def test_watch_logs_the_scores_of_held_out_scenes(rendered, tmp_path):
    command = build_training_command(rendered, tmp_path, "--watch", 2, "--log", "tensorboard")
    assert "loss " in run_cli(*command).stderr
    assert [row["step"] for row in read_log(tmp_path) if row["term"] == "watched psnr"] == [
        "2",
        "4",
    ]
    assert "10 scenes" in json.loads((tmp_path / "settings.json").read_text())["training_set"]
    assert b"watched psnr" in b"".join(read_directory(tmp_path / "tensorboard").values())


@pytest.mark.parametrize(("methods", "seeds"), [("unet", 3), (["unet", "wdrn", "dmshn"], 1)])
def test_requeued_overwrite_repeats_no_step(methods, seeds, rendered, tmp_path):
    def count_steps(interrupted_step=None):
        counter = StepCounter()

        def interrupt(trainer, batch):
            if counter.step_count == interrupted_step:
                Interrupt(trainer.state.step).on_step_start(trainer, batch)

        options = {"seeds": seeds, "overwrite": True, "callbacks": [counter, StepHook(interrupt)]}
        with suppress(KeyboardInterrupt):
            train_methods(methods, rendered, tmp_path, **options)
        return counter.step_count

    step_count = 3 * TINY_SETTINGS["steps"]
    assert count_steps() == step_count
    assert count_steps(interrupted_step=5) == 6
    assert count_steps() == step_count - 6
    assert not list(tmp_path.rglob(".overwrite*"))
