"""Rendered pixels. A change that moves them must raise `RENDERER` and replace `render.png`."""

import json
from pathlib import Path

import numpy as np

from relightbench import Light
from tests.support import load_image

VIEWS = [("Image000", "N", 2500), ("Image001", "E", 4500), ("Image005", "SW", 6500)]


def test_seed_gives_the_pinned_pixels(rendered):
    scenes = rendered.scenes()
    images = [scenes[scene][Light.named(*light)].read() for scene, *light in VIEWS]
    images.append(load_image(rendered.path / "track3/validation_gt/Pair000.png"))
    expected = load_image(Path(__file__).with_name("render.png"))
    assert json.loads((rendered.path / "render.json").read_text())["renderer"] == 3
    # Processors round differently, which can move a few samples across an edge.
    assert (np.hstack(images) == expected).mean() > 0.995
