import os
import signal
from types import SimpleNamespace

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

import relightbench
from relightbench.metrics.lpips import weights as lpips_weights
from tests.support import add_noise, create_image, save_image, serve_files

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and several tests send that signal.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core.
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)


@pytest.fixture(scope="session")
def empty_server():
    with serve_files({}) as url:
        yield url


def isolate_environment(monkeypatch, home, server_url):
    """Use empty caches, and replace the download hosts by a loopback server with no files."""
    for name in [name for name in os.environ if name.startswith("RELIGHTBENCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RELIGHTBENCH_HOME", str(home))
    monkeypatch.setenv("TORCH_HOME", str(home / "torch"))
    monkeypatch.setenv("RELIGHTBENCH_VIDIT_URL", server_url)
    monkeypatch.setenv("RELIGHTBENCH_MULTI_ILLUMINATION_URL", server_url)
    file_name = lpips_weights.ALEXNET_URL.rsplit("/", 1)[1]
    monkeypatch.setattr(lpips_weights, "ALEXNET_URL", server_url + file_name)


@pytest.fixture(scope="session", autouse=True)
def isolated_session(tmp_path_factory, empty_server):
    """Isolates module and session fixtures, which run before `isolated`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        isolate_environment(monkeypatch, tmp_path_factory.mktemp("home"), empty_server)
        yield


@pytest.fixture(scope="session")
def shared_decoded_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("decoded")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory, monkeypatch, empty_server, shared_decoded_cache):
    """Tests on `rendered` share its decoded images, unless they have the mark `empty_cache`."""
    home = tmp_path_factory.mktemp("home")
    if "rendered" in request.fixturenames and not request.node.get_closest_marker("empty_cache"):
        (home / "decoded").symlink_to(shared_decoded_cache)
    isolate_environment(monkeypatch, home, empty_server)


@pytest.fixture(scope="session")
def rendered(tmp_path_factory):
    """Fifteen small scenes with a private test split. Tests must not change them."""
    return relightbench.render(
        tmp_path_factory.mktemp("rendered"), scenes=15, size=64, private=True
    )


@pytest.fixture
def pair(tmp_path):
    """Three ground-truth images, Image300 to Image302, and a clean submission for them."""
    for number in range(300, 303):
        save_image(tmp_path / "truth" / f"Image{number}.png", create_image(number))
        save_image(
            tmp_path / "preds" / f"Image{number}.png", add_noise(create_image(number), number)
        )
    preds = tmp_path / "preds"
    return SimpleNamespace(truth=tmp_path / "truth", preds=preds, first=preds / "Image300.png")
