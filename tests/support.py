"""Images, files, servers and command runners that the tests share."""

import functools
import http.server
import io
import os
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import relightbench
from relightbench.cli import main
from relightbench.metrics.lpips.network import LPIPS_NETWORKS, LpipsWeights
from relightbench.metrics.lpips.weights import read_published_heads

ROOT = Path(__file__).resolve().parents[1]
FORMATS = ROOT / "tests" / "formats"
SHARED = ROOT.parent / "shared"
REAL = SHARED / "real"
ALEXNET = SHARED / "weights" / "alexnet-features.pth"
needs_shared = pytest.mark.skipif(
    not ALEXNET.exists(), reason="needs the real images and weights in ../shared"
)
TINY_SETTINGS = {"size": 32, "width": 4, "batch_size": 2, "steps": 4, "pretrained": False}
FAST_METRICS = ("--metrics", "psnr,ssim")


def create_image(seed, height=48, width=48):
    """Return a seeded H x W x 3 uint8 image of smooth colour with slight noise."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.random((6, 6, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(smooth * 255 + rng.normal(0, 4, smooth.shape), 0, 255).astype(np.uint8)


def add_noise(image, seed=0, sigma=12):
    noise = np.random.default_rng(seed).normal(0, sigma, image.shape)
    return np.clip(image + noise, 0, 255).astype(np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def load_image(path):
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def write_zip(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_zip(members))
    return path


def encode_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            info = name if isinstance(name, zipfile.ZipInfo) else zipfile.ZipInfo(name)
            archive.writestr(info, content)
    return buffer.getvalue()


def read_directory(directory):
    """Return the content of every file under `directory`, by relative path."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def train_tiny_model(name, root, out, settings=None, **options):
    """Train with `TINY_SETTINGS` and randomly initialised backbones, and return the result."""
    options = {"preset": "quick", "metrics": "psnr,ssim", "data": root.path, "name": name} | options
    (result,) = relightbench.train_baseline(
        name, out=out, settings=TINY_SETTINGS | (settings or {}), **options
    )
    return result


def run_cli_in_subprocess(*arguments, setup_code="", **environment):
    """Run the command line in a new process, after the Python code `setup_code`."""
    if setup_code:
        launcher = ["-c", f"{setup_code}\nfrom relightbench.cli import main; main()"]
    else:
        launcher = ["-m", "relightbench"]
    return subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )


def build_training_command(root, out, *extra_arguments, name="unet"):
    settings = [f"--set={key}={value}" for key, value in TINY_SETTINGS.items()]
    return [
        "train-baseline",
        name,
        "--name",
        name,
        "--preset",
        "quick",
        "--data",
        root.path,
        "--out",
        out,
        *settings,
        *FAST_METRICS,
        *extra_arguments,
    ]


def write_noisy_submission(directory, truth_directory, sigma):
    for path in truth_directory.glob("*.png"):
        save_image(directory / path.name, add_noise(load_image(path), 0, sigma))
    return directory


def run_cli(*arguments, exit_code=0):
    """Run the command line in this process. An unhandled exception fails the test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@functools.cache
def create_random_lpips_weights(network):
    """Return a seeded, randomly initialised backbone with the published linear heads."""
    rng = np.random.default_rng(0)
    arrays = {}
    for layer in LPIPS_NETWORKS[network].layers:
        shape = (layer.out_channels, layer.in_channels, layer.kernel_size, layer.kernel_size)
        deviation = (2 / np.prod(shape[1:])) ** 0.5
        arrays[f"features.{layer.index}.weight"] = rng.normal(0, deviation, shape).astype("f4")
        arrays[f"features.{layer.index}.bias"] = rng.normal(0, 0.1, shape[0]).astype("f4")
    return LpipsWeights(network, arrays | read_published_heads(network), unofficial_tag="seed0")


@contextmanager
def serve_files(files, start_offsets=None):
    """Run a loopback server, and yield its URL.

    `files` maps a path to bytes, or to (bytes, Content-Length). If `start_offsets` is a list, the
    server supports Range requests and appends the start offset of each response to it.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.get(self.path.lstrip("/"))
            if content is None:
                return self.send_error(404)
            body, length = content if isinstance(content, tuple) else (content, len(content))
            start = 0
            etag = f'"{length}"'
            if start_offsets is not None:
                if self.headers.get("If-Range", etag) == etag:
                    start = int(self.headers.get("Range", "bytes=0-")[6:-1])
                start_offsets.append(start)
            self.send_response(206 if start else 200)
            self.send_header("ETag", etag)
            self.send_header("Content-Length", str(length - start))
            self.end_headers()
            self.wfile.write(body[start:])

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
