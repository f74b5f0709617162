"""The automatic zoom box, and the size of a figure's tiles."""

import numpy as np
import pytest

from relightbench.report.plotting.image_grid import add_inset, create_tile
from relightbench.report.plotting.zoom import Box, find_zoom_box
from tests.support import add_noise, create_image


@pytest.mark.parametrize("scale", [1, 12])
@pytest.mark.parametrize("gain", [1, 0.15])
def test_box_avoids_a_dark_region_in_which_the_entries_differ_most(scale, gain):
    truth = (np.clip(create_image(0, 100, 150), 90, 240) * gain).astype(np.uint8)
    truth[:, :100] = 2
    different = truth.copy()
    different[:, :100] = 40
    different[60:80, 120:140] += 10
    left, top, side = find_zoom_box([truth, different], truth, (150 * scale, 100 * scale))
    assert side == 20 * scale
    assert 100 * scale <= left < 130 * scale < left + side
    assert top < 70 * scale < top + side


def test_box_prefers_detail_to_a_flat_region():
    truth = np.full((100, 100, 3), 128, np.uint8)
    truth[70:90, 10:30] = add_noise(truth[70:90, 10:30], sigma=15)
    prediction = truth + np.linspace(8, 4, 100).astype(np.uint8)[:, None, None]
    left, top, _ = find_zoom_box([prediction], truth, (100, 100))
    assert (left, top) == pytest.approx((10, 70), abs=10)


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (2000, 7)])
@pytest.mark.parametrize("level", [0, 255])
def test_box_lies_inside_a_uniform_image_of_any_shape(shape, level):
    image = np.full((*shape, 3), level, np.uint8)
    left, top, side = find_zoom_box([image, image], image, shape[::-1])
    assert 0 <= left < left + side <= shape[1]
    assert 0 <= top < top + side <= shape[0]


def test_large_tile_is_reduced_but_its_inset_keeps_every_pixel():
    pixels = np.tile(create_image(0, 50, 50), (40, 60, 1))
    tile = create_tile("Input", "", pixels, column_count=5)
    tile = add_inset(tile, pixels, Box(left=1000, top=500, side=300))
    assert tile.pixels.shape == (683, 1024, 3)
    assert np.array_equal(tile.inset_pixels, pixels[500:800, 1000:1300])
