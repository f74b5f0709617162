"""The `demo` command."""

from relightbench import RelightbenchError
from relightbench.cli import demo
from relightbench.metrics.lpips import weights as lpips_weights
from tests.support import run_cli


def test_demo_reports_that_it_continues_without_lpips(tmp_path, monkeypatch):
    def fail_to_download(*arguments, **keywords):
        raise RelightbenchError("the host is unreachable")

    monkeypatch.setattr(lpips_weights, "download_hub_weights", fail_to_download)
    monkeypatch.setattr(demo, "SCENE_COUNT", 10)
    monkeypatch.setattr(demo, "VALIDATION_COUNT", 2)
    monkeypatch.setattr(demo, "IMAGE_SIZE", 64)
    monkeypatch.setattr(demo, "TRAINING_BUDGET", "1s")
    result = run_cli("demo", tmp_path)
    assert "continues with LPIPS-VGG" in result.stderr
    assert "continues without LPIPS" in result.stderr
    assert "not VIDIT" in result.stdout
    assert "lpips" not in result.stdout.replace(str(tmp_path), "")
    assert "gain-field" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "figure.png").exists()
