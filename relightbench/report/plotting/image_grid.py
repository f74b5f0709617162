"""Draws rows of images, with headings, scores and insets, across a two-column page."""

import math
import textwrap
from dataclasses import dataclass, replace

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from relightbench.io import images
from relightbench.report.plotting.fonts import select_fonts
from relightbench.report.plotting.zoom import Box

# In inches.
_FIGURE_WIDTH = 6.875
_GAP_WIDTH = 0.03
_HEADING_HEIGHT = 0.3
_SCORE_HEIGHT = 0.15

_INSET_FRACTION = 0.48
_BOX_STYLE = {"color": "#ff2a2a", "linewidth": 0.7}
_MAX_EXACT_SIDE = 1024  # An image up to this size keeps every pixel.
_PRINT_DPI = 600
_MIN_PNG_DPI = 200
_MAX_PNG_DPI = 1200


@dataclass(frozen=True)
class Tile:
    """One image of the grid. `box` and `size` are in the pixels of the unreduced image."""

    heading: str
    score_text: str
    size: images.Size
    pixels: images.Pixels
    box: Box | None = None
    inset_pixels: images.Pixels | None = None


def create_tile(heading: str, score_text: str, pixels: images.Pixels, column_count: int) -> Tile:
    """Return a tile with `pixels` reduced to the resolution that a printer can show."""
    width, height = images.get_image_size(pixels)
    printed_side = _compute_tile_width(column_count) * max(width, height) / width
    max_side = max(_MAX_EXACT_SIDE, round(_PRINT_DPI * printed_side))
    return Tile(heading, score_text, (width, height), images.shrink_to_fit(pixels, max_side))


def add_inset(tile: Tile, full_pixels: images.Pixels, box: Box) -> Tile:
    """Return `tile` with an inset that is cropped from its unreduced image."""
    crop = full_pixels[box.top : box.top + box.side, box.left : box.left + box.side].copy()
    return replace(tile, box=box, inset_pixels=images.shrink_to_fit(crop, _MAX_EXACT_SIDE))


def draw_grid(rows: list[list[Tile]]) -> tuple[Figure, float]:
    """Return the figure, and the dots per inch at which a PNG of it keeps the tiles' pixels."""
    tile_width = _compute_tile_width(len(rows[0]))
    row_heights = [tile_width * row[-1].size[1] / row[-1].size[0] for row in rows]
    figure_height = _HEADING_HEIGHT + sum(row_heights) + _SCORE_HEIGHT * len(rows)
    figure = Figure((_FIGURE_WIDTH, figure_height))
    font_size = min(8.0, 8 * tile_width)

    def add_text(column: int, y: float, text: str, va: str, size: float) -> None:
        text, families = select_fonts(text)
        figure.text(
            (column * (tile_width + _GAP_WIDTH) + tile_width / 2) / _FIGURE_WIDTH,
            y / figure_height,
            textwrap.fill(text, int(120 * tile_width / size), max_lines=2, placeholder="…"),
            ha="center",
            va=va,
            fontsize=size,
            fontfamily=families,
            parse_math=False,
        )

    top = figure_height - _HEADING_HEIGHT
    for column, tile in enumerate(rows[0]):
        add_text(column, top + 0.03, tile.heading, va="bottom", size=font_size)
    for row, row_height in zip(rows, row_heights, strict=True):
        bottom = top - row_height
        for column, tile in enumerate(row):
            bounds = (
                column * (tile_width + _GAP_WIDTH) / _FIGURE_WIDTH,
                bottom / figure_height,
                tile_width / _FIGURE_WIDTH,
                row_height / figure_height,
            )
            _draw_tile(figure.add_axes(bounds), tile)
            add_text(column, bottom - 0.025, tile.score_text, va="top", size=0.9 * font_size)
        top = bottom - _SCORE_HEIGHT
    pixel_width = max(tile.pixels.shape[1] for row in rows for tile in row)
    upsampling_factor = math.ceil(_MIN_PNG_DPI * tile_width / pixel_width)
    return figure, min(_MAX_PNG_DPI, pixel_width * upsampling_factor / tile_width)


def _compute_tile_width(column_count: int) -> float:
    return (_FIGURE_WIDTH - _GAP_WIDTH * (column_count - 1)) / column_count


def _draw_tile(axes: Axes, tile: Tile) -> None:
    width, height = tile.size
    # Without interpolation, a PDF embeds the pixels unchanged.
    axes.imshow(tile.pixels, interpolation="none", extent=(0, width, height, 0))
    axes.set_axis_off()
    if tile.box is None or tile.inset_pixels is None:
        return
    left, top, side = tile.box
    axes.add_patch(Rectangle((left, top), side, side, fill=False)).set(**_BOX_STYLE)
    inset_width = _INSET_FRACTION * min(1, height / width)
    inset_height = _INSET_FRACTION * min(1, width / height)
    # The inset takes the corner that is farthest from its box.
    inset_left = 1 - inset_width if 2 * left + side < width else 0
    inset_bottom = 1 - inset_height if 2 * top + side >= height else 0
    bounds = (inset_left, inset_bottom, inset_width, inset_height)
    inset = axes.inset_axes(bounds, xticks=[], yticks=[])
    inset.imshow(tile.inset_pixels, interpolation="none")
    inset.spines[:].set(**_BOX_STYLE)
