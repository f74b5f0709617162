"""What the package imports and exports. import-linter checks the layers; see pyproject.toml."""

import re

import pytest

import relightbench
from tests.support import ROOT, run_cli_in_subprocess

PACKAGE = ROOT / "relightbench"
# VIDIT's temperatures, directions and file names.
VIDIT_CONSTANTS = re.compile(r"\b[2-6]500\b|\b(?:NE|SE|SW|NW)\b|(?:Image|Pair)\d|TRACK1_")


def test_only_benchmarks_and_the_renderer_contain_vidit_constants():
    packages = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if VIDIT_CONSTANTS.search(path.read_text())
    }
    assert packages - {"synthetic"} == {"benchmarks"}


def test_every_exported_name_resolves_to_an_object_of_that_name():
    for name in set(dir(relightbench)) - {"__version__"}:
        assert getattr(relightbench, name).__name__ == name


def test_help_imports_no_heavy_library():
    setup_code = "import sys; sys.modules.update(torch=None, numba=None, matplotlib=None)"
    process = run_cli_in_subprocess("--help", setup_code=setup_code)
    assert process.returncode == 0, process.stderr
    assert "evaluate" in process.stdout


def test_command_that_imports_triton_exits_without_a_leak_report():
    pytest.importorskip("triton")
    process = run_cli_in_subprocess("benchmarks", setup_code="import triton")
    assert process.returncode == 0
    assert process.stderr == ""
