"""Retries, against a loopback server."""

import http.server
import threading

import pytest

from relightbench.errors import RelightbenchError
from relightbench.io import downloads


@pytest.fixture
def server(monkeypatch):
    """Answer with each of `server.statuses` in turn; None closes the connection instead."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if status := self.server.statuses.pop(0):
                self.send_response(status)
                self.send_header("Content-Length", "4")
                self.end_headers()
                self.wfile.write(b"data" if status == 200 else b"busy")

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", 0)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/file"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("failures", "retries"), [([503], 0), ([429, 502, 504], 0), ([None], 1)])
def test_transient_failures_are_retried(server, tmp_path, failures, retries):
    server.statuses = [*failures, 200]
    downloads.download_file(server.url, tmp_path / "file", str, retries=retries)
    assert (tmp_path / "file").read_bytes() == b"data"


@pytest.mark.parametrize(("status", "request_count"), [(404, 1), (503, 5), (None, 3)])
def test_persistent_failures_end_the_download(server, tmp_path, status, request_count):
    server.statuses = [status] * 20
    with pytest.raises(RelightbenchError, match=f"could not download .*{status or 'reached'}"):
        downloads.download_file(server.url, tmp_path / "file", str, retries=2)
    assert len(server.statuses) == 20 - request_count
    assert list(tmp_path.iterdir()) == []
