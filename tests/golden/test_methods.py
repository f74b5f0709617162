"""Each method keeps its state-dict layout, and the weights that a seeded run gives.

After an intended change, `python -m tests.golden.test_methods NAME...` rewrites those entries.
"""

import csv
import hashlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

import relightbench
from relightbench.runner.registry import find_baseline
from relightbench_baselines.common.channels_last import InstanceNorm
from tests.baselines.support import METHODS, create_model, disable_loss_plots, get_small_backbones

GOLDEN_PATH = Path(__file__).with_name("methods.json")
RENDER_ARCHIVE = Path(__file__).parents[1] / "formats" / "render-1.tar.xz"
# Gradients clipped to near Adam's epsilon make its step proportional to them. Otherwise the step is
# their sign, which rounding errors reverse for many weights. A step then has a norm of about
# STEP_NORM, so another loss, batch or schedule moves a projection by about 1.
LEARNING_RATE = 1e-3
CLIP_NORM = 1e-7
STEP_NORM = LEARNING_RATE * CLIP_NORM / 1e-8
PROJECTION_TOLERANCE = 0.1
# The gradients of these differ so much between CPUs that a projection moves by up to 0.6. Their
# projections therefore pin the initial weights only, and their losses pin the recipe.
ILL_CONDITIONED_TOLERANCES = {"bpae": 3, "drn": 3}
SETTINGS = {
    "size": 32,
    "width": 4,
    "batch_size": 4,
    "steps": 2,
    "cosine": False,
    "clip_norm": CLIP_NORM,
    "learning_rate": LEARNING_RATE,
    "pretrained": False,
}


def describe_state_dict(name, track):
    """Return the tensor count and a digest of the keys and shapes, under the `paper` preset."""
    with torch.device("meta"):
        model = create_model(name, track, {"depth": find_baseline(name).uses_depth})
    state_dict = model.state_dict()
    layout = json.dumps(sorted((key, list(value.shape)) for key, value in state_dict.items()))
    return {"count": len(state_dict), "sha256": hashlib.sha256(layout.encode()).hexdigest()[:16]}


def extract_render(directory):
    """Extract the stored render, and add rotated training scenes so that folds can be made."""
    with tarfile.open(RENDER_ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    for path in sorted(directory.glob("render-1/VIDIT_train/*.png")):
        with Image.open(path) as image:
            for index in (1, 2):
                name = path.name.replace("Image", f"Image{index}")
                image.rotate(90 * index).save(path.with_name(name))
    return directory / "render-1"


def patch_training(monkeypatch):
    disable_loss_plots(monkeypatch)
    # Muon would use bf16 on some CPUs, whatever the precision of the run.
    monkeypatch.setattr("relightbench_baselines.common.optim.has_bf16", lambda device_type: False)
    # At this width, the rounding errors of the channels-last kernel move DRN's gradients by 5%.
    monkeypatch.setattr(InstanceNorm, "forward", torch.nn.InstanceNorm2d.forward)


def describe_seeded_run(name, track, data_directory, run_directory):
    """Train for two steps, and return the first losses and projections of the weights."""
    relightbench.train_baseline(
        name,
        track=track,
        data=data_directory,
        out=run_directory,
        preset="quick",
        settings=SETTINGS | get_small_backbones(name),
        device="cpu",
        precision="fp32",
        **({} if track == 2 else {"metrics": "psnr"}),
    )
    log_path = run_directory / "log.csv"
    rows = csv.DictReader(log_path.read_text().splitlines()) if log_path.exists() else []
    return {
        "losses": {
            f"{row['stage']}: {row['term']}": float(f"{float(row['value']):.5g}")
            for row in rows
            if row["step"] == "1"
        },
        "projections": project_weights(load_file(run_directory / "weights.safetensors")),
    }


def project_weights(state_dict):
    """Project the weights on four random directions, in units of STEP_NORM.

    Biases are excluded: before a normalisation layer, their gradient is only rounding error.
    """
    matrices = [value.ravel() for _, value in sorted(state_dict.items()) if value.ndim > 1]
    if not matrices:
        return []
    weights = np.concatenate(matrices, dtype=np.float64)
    # The streams of RandomState, unlike those of Generator, are fixed across NumPy releases.
    signs = 2.0 * np.random.RandomState(0).randint(2, size=(4, len(weights)), dtype=np.int8) - 1
    return (signs @ weights / STEP_NORM).round(3).tolist()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return extract_render(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize(("name", "track"), METHODS)
def test_state_dict_and_seeded_weights_match_golden_values(
    name, track, data_directory, tmp_path, monkeypatch
):
    patch_training(monkeypatch)
    expected = json.loads(GOLDEN_PATH.read_text())[f"{name} {track}"]
    assert describe_state_dict(name, track) == expected["state_dict"]
    actual = describe_seeded_run(name, track, data_directory, tmp_path / "run")
    assert actual["losses"] == pytest.approx(expected["losses"], rel=0.01)
    tolerance = ILL_CONDITIONED_TOLERANCES.get(name, PROJECTION_TOLERANCE)
    assert actual["projections"] == pytest.approx(expected["projections"], abs=tolerance)


def update_golden_values(names):
    golden = json.loads(GOLDEN_PATH.read_text())
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        patch_training(monkeypatch)
        data_directory = extract_render(Path(temporary_directory))
        for name, track in METHODS:
            if name in names:
                run_directory = Path(temporary_directory, f"{name}-{track}")
                golden[f"{name} {track}"] = {
                    "state_dict": describe_state_dict(name, track),
                    **describe_seeded_run(name, track, data_directory, run_directory),
                }
    lines = (f"  {json.dumps(key)}: {json.dumps(golden[key])}" for key in sorted(golden))
    GOLDEN_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    update_golden_values(sys.argv[1:])
