"""Escapes user text for Markdown and LaTeX."""

import re

from relightbench.io.text_tables import escape_unprintable

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar\allowbreak{}",
    "`": r"\textasciigrave{}", '"': "''", "[": "{[}", "]": "{]}", "*": "{*}", "-": "-{}",
    "±": r"$\pm$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "†": r"$^\dagger$",
    "\N{MULTIPLICATION SIGN}": r"$\times$", "∞": r"$\infty$",
    "✓": r"\ifdefined\checkmark\checkmark\else$\surd$\fi{}",
} | {character: f"\\{character}" for character in "#$%&_{}"}  # fmt: skip


def escape_markdown(text: str) -> str:
    """Escape every character of `text` that could start markup or a link, or end a cell."""
    text = escape_unprintable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text`, with opening and closing quotation marks."""
    parts = re.split(r'(?<!\S)"', escape_unprintable(text))
    return "``".join(part.translate(str.maketrans(_LATEX_ESCAPES)) for part in parts)
