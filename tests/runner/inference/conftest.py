import sys
from pathlib import Path

import pytest

from tests.runner.inference.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory with three pairs. Modules imported from it are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    workspace = Workspace(Path.cwd())
    workspace.write_pairs(["a", "b", "c"])
    yield workspace
    workspace.forget_modules()
