"""Labelled grids of images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from relightbench.errors import RelightbenchError
from relightbench.io import images, storage

_LEFT_MARGIN = 84
_TOP_MARGIN = 44
_TILE_GAP = 2


def render_contact_sheet(
    title: str,
    columns: Sequence[str],
    rows: Sequence[tuple[str, Sequence[images.Pixels]]],
    tile_size: int = 192,
) -> bytes:
    """Return a PNG file of images in a grid.

    Args:
        title: The text at the top left.
        columns: The column headings.
        rows: For each row, its label and an H x W x 3 8-bit image for each column.
        tile_size: The longer side of each image in the grid, in pixels.
    """
    stride = tile_size + _TILE_GAP
    size = _LEFT_MARGIN + stride * len(columns), _TOP_MARGIN + stride * len(rows)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(14)
    draw.text((6, 4), title, "black", font)
    for column_index, heading in enumerate(columns):
        center = _LEFT_MARGIN + column_index * stride + tile_size // 2
        draw.text((center, _TOP_MARGIN - 4), heading, "black", font, "md")
    for row_index, (label, tiles) in enumerate(rows):
        top = _TOP_MARGIN + row_index * stride
        draw.text((_LEFT_MARGIN - 6, top + tile_size // 2), label, "black", font, "rm")
        for column_index, tile in enumerate(tiles):
            scaled = images.scale_image(tile, tile_size / max(tile.shape[:2]))
            sheet.paste(Image.fromarray(scaled), (_LEFT_MARGIN + column_index * stride, top))
    return images.encode_png(np.array(sheet))


def save_contact_sheet(path: Path, sheet: bytes) -> None:
    """Write `sheet` to `path`, or raise `RelightbenchError` if that holds other content."""
    if path.exists() and path.read_bytes() != sheet:
        raise RelightbenchError(f"{path} exists and is another picture; choose another --out")
    storage.write_file(path, sheet)
