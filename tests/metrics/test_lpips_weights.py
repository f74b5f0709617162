import hashlib
import os
import pickle
from pathlib import Path

import torch

import relightbench
from relightbench.metrics.lpips import weights as lpips_weights
from tests.support import (
    ALEXNET,
    create_random_lpips_weights,
    needs_shared,
    run_cli,
    run_cli_in_subprocess,
    serve_files,
)

DEFAULT_URL = lpips_weights.ALEXNET_URL  # read before the fixtures replace it
NAME = "alexnet-owt-7be5be79.pth"


def run_evaluate(pair, *options, code=0):
    return run_cli(
        "evaluate", "--track", 1, pair.preds, "--truth", pair.truth, *options, exit_code=code
    )


def test_missing_weights_name_the_alternatives(pair):
    result = run_evaluate(pair, code=1)
    for alternative in (
        "--lpips-weights",
        "RELIGHTBENCH_LPIPS_WEIGHTS",
        "--lpips-net vgg",
        "psnr,ssim",
    ):
        assert alternative in result.stderr
    assert result.stdout == ""


def test_random_renamed_and_pickled_weights_are_rejected(pair, tmp_path):
    class MaliciousPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    state = {
        key: torch.tensor(value)
        for key, value in create_random_lpips_weights("alex").arrays.items()
    }
    torch.save(state, tmp_path / "random.pth")
    state["features.4.weight"] = state.pop("features.3.weight")
    torch.save(state, tmp_path / "renamed.pth")
    (tmp_path / "pickled.pth").write_bytes(pickle.dumps(MaliciousPayload(), protocol=2))
    for name, message in [
        ("random", "does not hold torchvision's ImageNet weights"),
        ("renamed", "no tensor features.3.weight"),
        ("pickled", "pickled.pth"),
        ("absent", "is not a file"),
    ]:
        assert (
            message
            in run_evaluate(pair, "--lpips-weights", tmp_path / f"{name}.pth", code=1).stderr
        )
    assert not (tmp_path / "executed").exists()


def test_unofficial_weights_show_in_the_signature(pair):
    result = relightbench.evaluate(
        pair.preds, track=1, truth=pair.truth, lpips_weights=create_random_lpips_weights("alex")
    )
    assert "lpips:alex-0.1-stand-in-seed0" in result.signature


@needs_shared
def test_a_download_is_checked_then_kept_where_torch_looks(pair, monkeypatch):
    cached = Path(torch.hub.get_dir()) / "checkpoints" / NAME
    with serve_files({NAME: ALEXNET.read_bytes()}) as url:
        monkeypatch.setattr(lpips_weights, "ALEXNET_URL", url + NAME)
        monkeypatch.setattr(lpips_weights, "ALEXNET_SHA256_PREFIX", "00000000")
        assert "wrong SHA-256" in run_evaluate(pair, code=1).stderr
        assert list(cached.parent.glob("*")) == []
        digest = hashlib.sha256(ALEXNET.read_bytes()).hexdigest()
        monkeypatch.setattr(lpips_weights, "ALEXNET_SHA256_PREFIX", digest[:8])
        first = run_evaluate(pair).stdout
    assert cached.read_bytes() == ALEXNET.read_bytes()
    assert run_evaluate(pair).stdout == first


@needs_shared
def test_a_whole_model_is_taken_and_a_changed_file_checked_again(pair, tmp_path, monkeypatch):
    state = torch.load(ALEXNET) | {"classifier.1.weight": torch.zeros(4, 4)}
    torch.save(state, path := tmp_path / "whole.pth")
    monkeypatch.setenv("RELIGHTBENCH_LPIPS_WEIGHTS", str(path))
    assert run_evaluate(pair).stdout == run_evaluate(pair, "--lpips-weights", ALEXNET).stdout
    original_status = path.stat()
    state["features.10.bias"] += 0.5
    torch.save(state, path)
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert "does not hold" in run_evaluate(pair, code=1).stderr


def test_the_url_is_torchvisions():
    from torchvision.models import AlexNet_Weights

    assert AlexNet_Weights.IMAGENET1K_V1.url == DEFAULT_URL


@needs_shared
def test_legacy_format_weights_load_without_torch(pair, tmp_path):
    path = tmp_path / "legacy.pth"
    torch.save(torch.load(ALEXNET), path, _use_new_zipfile_serialization=False)
    arguments = ["evaluate", "--track", 1, pair.preds, "--truth", pair.truth]
    process = run_cli_in_subprocess(
        *arguments, "--lpips-weights", path, setup_code="import sys; sys.modules['torch'] = None"
    )
    assert process.stdout == run_evaluate(pair, "--lpips-weights", ALEXNET).stdout, process.stderr
