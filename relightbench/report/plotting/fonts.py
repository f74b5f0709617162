"""Text in Matplotlib figures, in fonts that a publisher's PDF check accepts."""

import io
from functools import cache

from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure

from relightbench.io.text_tables import escape_unprintable

_DEFAULT_FAMILY = "DejaVu Sans"
_TRUETYPE = 42  # Publishers reject Matplotlib's default, Type 3.


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(font_path).get_charmap())


@cache
def _find_font_families(text: str) -> list[str] | None:
    """Return installed fonts that together cover `text`, or None if there are none."""
    families = [_DEFAULT_FAMILY]
    missing = set(map(ord, text)) - _read_code_points(str(font_manager.findfont(_DEFAULT_FAMILY)))
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        if not missing:
            break
        # Matplotlib's "Last Resort" font has a placeholder glyph for every code point.
        if "last resort" not in font.name.lower() and missing & _read_code_points(font.fname):
            families.append(font.name)
            missing -= _read_code_points(font.fname)
    return None if missing else families


def select_fonts(text: str) -> tuple[str, list[str]]:
    """Return `text` and its font families. A character in no font becomes `[U+XXXX]`."""
    text = escape_unprintable(text)
    if _find_font_families(text) is None:
        text = "".join(
            character if _find_font_families(character) else f"[U+{ord(character):04X}]"
            for character in text
        )
    return text, _find_font_families(text) or [_DEFAULT_FAMILY]


def truncate_middle(text: str, max_length: int) -> str:
    """Replace the middle of a long `text` by an ellipsis, since names often differ at the end."""
    kept_length = max_length // 2
    return text if len(text) <= max_length else f"{text[:kept_length]}…{text[-kept_length:]}"


def encode_figure(figure: Figure, file_format: str, dpi: float = 160) -> bytes:
    """Return `figure` as the content of a "png" or "pdf" file."""
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": _TRUETYPE, "image.composite_image": False}):
        figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()
