"""A directory of pairs and user modules, in which the tests call `run` and `predict`."""

import importlib
import itertools
import shutil
import sys
import textwrap

import numpy as np
import torch

import relightbench
from tests.support import create_image, load_image, run_cli, save_image


class Workspace:
    def __init__(self, path):
        self.path = path
        self._run_indices = itertools.count()
        self._module_names = set()

    def write_pairs(self, names, size=48):
        for role, offset in (("inputs", 0), ("truth", 10_000)):
            shutil.rmtree(self.path / role, ignore_errors=True)
            for index, name in enumerate(names):
                image = create_image(index + offset, size, size)
                save_image(self.path / role / f"{name}.png", image)

    def write_module(self, name, source):
        (self.path / f"{name}.py").write_text(textwrap.dedent(source))
        self._module_names.add(name.replace("/", ".").removesuffix(".__init__"))
        self.forget_modules()

    def forget_modules(self):
        for name in self._module_names:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def run(self, model, **keywords):
        defaults = {"benchmark": "pairs", "truth": "truth", "inputs": "inputs", "metrics": "psnr"}
        defaults |= {"out": f"run{next(self._run_indices)}", "device": "cpu"}
        return relightbench.run(model, **defaults | keywords)

    def build_command(self, model, *arguments):
        data = ["--benchmark", "pairs", "--truth", "truth", "--inputs", "inputs"]
        return ["run", model, *data, "--metrics", "psnr", "--device", "cpu", *arguments]

    def run_cli(self, model, *arguments, exit_code=0):
        return run_cli(*self.build_command(model, *arguments), exit_code=exit_code)

    def load_input(self, name="a"):
        """Return 1 x 3 x H x W floats from 0 to 1."""
        pixels = load_image(self.path / "inputs" / f"{name}.png")
        return torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 255


def assert_prediction_equals(result, expected, name="a", tolerance=0):
    """Compare a saved prediction with 1 x 3 x H x W floats, to `tolerance` grey levels."""
    levels = (expected.detach().float().clamp(0, 1) * 255).round()[0].permute(1, 2, 0).numpy()
    actual = load_image(result.folder / "predictions" / f"{name}.png")
    assert np.abs(actual - levels).max() <= tolerance
