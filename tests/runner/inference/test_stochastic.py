"""Seeds, subsets and resuming."""

import json
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import relightbench
from relightbench import RelightbenchError
from relightbench.data.cases import Case, Picture, Split
from relightbench.runner.api import ANY_SIZE, Relighter, Settings
from relightbench.runner.inference.case_selection import select_subset
from relightbench.runner.inference.predictor import Predictor
from tests.support import ROOT, create_image, read_directory, run_cli, save_image

# It logs each call, and raises the signal that the file `faults/<case>` names, once.
NOISY_MODEL = """
    import pathlib, random, signal
    import numpy as np, torch

    def build(strength=0.1):
        def relight(image, case):
            if (fault := pathlib.Path("faults", case[0].name)).exists():
                number = int(fault.read_text())
                fault.unlink()
                signal.raise_signal(number)
            with open("calls.txt", "a") as log:
                print(case[0].name, file=log)
            noise = torch.randn_like(image) + np.random.normal() + random.gauss()
            return image + strength * noise

        return relight
"""


def set_fault(workspace, name, number):
    (workspace.path / "faults").mkdir(exist_ok=True)
    (workspace.path / "faults" / name).write_text(str(int(number)))


def pop_calls(workspace):
    path = workspace.path / "calls.txt"
    names = path.read_text().split()
    path.unlink()
    return names


def read_images(directory):
    return {name: data for name, data in read_directory(directory).items() if name.endswith("png")}


def test_200_cases_killed_twice_give_the_files_of_an_uninterrupted_run(workspace):
    workspace.write_pairs([f"{index:03}" for index in range(200)], size=32)
    workspace.write_module("noisy", NOISY_MODEL)
    workspace.run_cli("noisy:build", "--seed", 7, "--out", "whole")
    pop_calls(workspace)
    command = list(map(str, workspace.build_command("noisy:build", "--seed", 7, "--out", "killed")))
    finished = set()
    for name in ("003", "120"):
        set_fault(workspace, name, signal.SIGKILL)
        process = subprocess.run([sys.executable, "-m", "relightbench", *command], timeout=200)
        assert process.returncode == -signal.SIGKILL
        assert finished.isdisjoint(pop_calls(workspace))
        finished = {path.stem for path in workspace.path.glob("killed/unfinished/*/[0-9]*.png")}
    assert 100 < len(finished) <= 120
    run_cli(*command)
    assert set(pop_calls(workspace)) == {f"{index:03}" for index in range(200)} - finished

    killed = read_directory(workspace.path / "killed")
    whole = read_directory(workspace.path / "whole")
    assert killed.keys() == whole.keys()
    # These hold times, or the commands of the three processes.
    volatile = {"result.json", "predictions/readme.txt", "environment.json"}
    assert {name for name in whole if killed[name] != whole[name]} <= volatile
    results = [json.loads(files["result.json"]) for files in (killed, whole)]
    for key in ("scores", "items", "training", "signature", "predictions_hash"):
        assert results[0][key] == results[1][key]
    (earlier,) = json.loads(killed["environment.json"])["earlier"]
    assert earlier["command"].endswith(shlex.join(["relightbench", *command]))


def test_interrupted_run_rejects_other_settings_and_repairs_damaged_files(workspace):
    workspace.write_module("noisy", NOISY_MODEL)
    expected = workspace.run("noisy:build")
    set_fault(workspace, "c", signal.SIGINT)
    command = ["noisy:build", "--out", "out"]
    assert "same command resumes" in workspace.run_cli(*command, exit_code=130).stderr
    assert "seed was 0, not 1" in workspace.run_cli(*command, "--seed", 1, exit_code=1).stderr
    original = (workspace.path / "inputs/a.png").read_bytes()
    save_image(workspace.path / "inputs/a.png", create_image(99))
    assert "inputs was" in workspace.run_cli(*command, exit_code=1).stderr
    (workspace.path / "inputs/a.png").write_bytes(original)
    (workspace.path / "out/unfinished/predictions/b.png").write_bytes(b"")
    with (workspace.path / "out/unfinished/journal.jsonl").open("a") as journal:
        journal.write('\n{"names": ["c"], "check')
    pop_calls(workspace)
    workspace.run_cli(*command, "--overwrite")  # A requeued job repeats this option.
    assert set(pop_calls(workspace)) == {"b", "c"}
    assert read_images(workspace.path / "out") == read_images(expected.folder)


def test_interrupted_function_in_memory_is_not_mixed_with_another(workspace):
    def create_model(gain, fails_on=None):
        def relight(image, case):
            if case[0].name == fails_on:
                raise KeyboardInterrupt
            return image * gain

        return relight

    with pytest.raises(KeyboardInterrupt):
        workspace.run(create_model(1, fails_on="c"), out="out")
    with pytest.raises(RelightbenchError, match="other predictions, of an interrupted run"):
        workspace.run(create_model(0.5), out="out")
    resumed = workspace.run(create_model(1, fails_on="b"), out="out")
    assert resumed.scores == workspace.run(create_model(1)).scores


def test_seeds_form_one_entry_and_finished_seeds_are_not_repeated(workspace):
    workspace.write_module("noisy", NOISY_MODEL)
    first, second = workspace.run("noisy:build", seeds=2, out="out")
    assert first.scores != second.scores
    assert second.scores == workspace.run("noisy:build", seed=1).scores
    pop_calls(workspace)
    set_fault(workspace, "c", signal.SIGINT)
    command = ["noisy:build", "--seeds", 3, "--out", "out"]
    workspace.run_cli(*command, exit_code=130)
    assert Counter(pop_calls(workspace))["b"] == 1
    assert "over 3 seeds" in workspace.run_cli(*command, "--overwrite").stdout
    assert set(pop_calls(workspace)) == {"c"}
    board = relightbench.leaderboard(
        ["out"], out="board", benchmark="pairs", truth="truth", metrics="psnr"
    )
    (entry,) = board.tables[0].entries
    scores = [relightbench.Result.load(f"out/seed{seed}/result.json").scores for seed in range(3)]
    assert entry.result.scores["psnr"] == pytest.approx(np.mean([item["psnr"] for item in scores]))


class NoisyMethod(Relighter):
    tracks = frozenset({1})

    def relight(self, source, guide):
        return source + 0.1 * torch.randn_like(source)


def test_output_depends_on_neither_order_nor_batch_and_generators_are_restored(workspace):
    workspace.write_pairs(list("abcdefgh"))
    paths = sorted(workspace.path.glob("inputs/*"))
    cases = [Case(path.stem, input=Picture.at(path)) for path in paths]
    cases.append(replace(cases[0], name="twin"))
    states = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    outputs = []
    for index, (ordered, timed) in enumerate([(cases, True), (cases[::-1], False)]):
        predictor = Predictor(
            NoisyMethod(Settings(inference_size=ANY_SIZE), 1), torch.device("cpu")
        )
        predictor.write_predictions(ordered, workspace.path / f"order{index}", timed=timed)
        outputs.append(read_images(workspace.path / f"order{index}"))
    assert outputs[0] == outputs[1]
    assert outputs[0]["twin.png"] != outputs[0]["a.png"]
    assert states[0] == random.getstate()
    assert states[1] == np.random.get_state()[1].tolist()
    assert states[2] == torch.get_rng_state().tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_seed_covers_cuda_and_a_network_behind_a_function_is_moved_there(workspace):
    network = torch.nn.Conv2d(3, 3, 1).half()

    def relight(image):
        assert image.is_cuda
        return network(image) * 0.1 + torch.rand_like(image)

    state = torch.cuda.get_rng_state()
    hashes = [
        workspace.run(relight, seed=seed, tile=32, device="cuda").predictions_hash
        for seed in (1, 1, 2)
    ]
    assert hashes[0] == hashes[1] != hashes[2]
    assert network.weight.is_cpu
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_subset_is_spread_over_scenes_nested_and_independent_of_order():
    cases = [Case(f"{scene}/{index}", scene=scene) for scene in "abcde" for index in range(20)]
    previous = set()
    for limit in (3, 5, 12, 100):
        subset = select_subset(Split("test", tuple(cases)), limit).cases
        counts = Counter(case.scene for case in subset)
        assert len(subset) == limit
        assert max(counts.values()) - min(counts[scene] for scene in "abcde") <= 1
        assert subset == select_subset(Split("test", tuple(cases[::-1])), limit).cases[::-1]
        assert previous <= {case.name for case in subset}
        previous = {case.name for case in subset}
    pinned = select_subset(Split("test", tuple(cases)), 3).cases
    assert [case.name for case in pinned] == ["b/10", "c/4", "d/9"]  # in every release


def test_limit_scores_a_subset_under_its_own_signature(workspace):
    whole = workspace.run("copy")
    subset = workspace.run("copy", limit=2)
    assert len(subset.items) == 2
    assert all(item in whole.items for item in subset.items)
    assert subset.training["limit"] == 2
    assert "limit" not in workspace.run("copy", limit=3).training
    assert subset.signature != whole.signature
    assert subset.signature == workspace.run(lambda image: image * 0, limit=2).signature
    assert subset.notes == ["these scores are for a fixed subset: 2 of the 3 cases"]


def test_documented_examples_run(workspace, rendered, monkeypatch):
    page = (ROOT / "docs/your-model.md").read_text()
    sources = re.findall(r"```python\n(.*?)```", page, re.S)
    for name, source in zip(("my_model", "my_diffusion"), sources, strict=True):
        workspace.write_module(name, source)
    torch.save(torch.nn.Conv2d(3, 3, 3).state_dict(), "checkpoint.pth")
    for name in ("validation", "validation_gt"):  # There is no training data.
        shutil.copytree(rendered.path / "track1" / name, f"data/track1/{name}")
    monkeypatch.setenv("RELIGHTBENCH_DATA", "data")
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines()
    outputs = [run_cli(*shlex.split(line)[1:], "--metrics", "psnr,ssim").stdout for line in lines]
    assert "Ours" in outputs[1]

    ours = relightbench.Result.load("runs/ours/result.json")
    scored = relightbench.evaluate("runs/ours/predictions", track=1, metrics="psnr,ssim")
    assert ours.scores == scored.scores
    assert (ours.cost["parameters"], ours.cost["flops"]) == (84, 2 * 81 * 64 * 64)
    assert ours.cost["peak_bytes"] >= 2 * 4 * 3 * 64 * 64
    assert "cpu" in ours.cost["hardware"]

    seeds = [relightbench.Result.load(f"runs/diffusion/seed{seed}/result.json") for seed in (0, 1)]
    assert seeds[0].scores != seeds[1].scores
    assert seeds[0].cost["parameters"] > 10_000
    repeated = relightbench.run("runs/diffusion/seed1", trust_code=True, limit=2, metrics="psnr")
    assert repeated.predictions_hash == seeds[1].predictions_hash
