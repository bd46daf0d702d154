"""A matplotlib figure that owes nothing to the user's settings and leaves them alone."""

from __future__ import annotations

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from matplotlib.text import Text
from PIL import Image, ImageDraw, ImageFont

from nbmem.render import palette
from nbmem.render.sections import Picture
from nbmem.render.text import printable

WIDTH = 880  # pixels, which at 72 to the inch are also matplotlib's points
LETTER = 6.4  # the width of an average letter, in points
_FONT_SIZE, _PRINT_DPI = 11, 96
_ANCHORS = {"left": "l", "center": "m", "right": "r", "baseline": "s"}  # Pillow's names
_STYLE = {
    "svg.fonttype": "none",  # the browser sets the text: smaller, sharper, and in any script
    "svg.hashsalt": "nbmem",  # the same chart gives the same bytes, so notebooks diff cleanly
    "font.size": _FONT_SIZE,
    "text.hinting": "no_hinting",  # quicker
    "font.sans-serif": ["Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": palette.INK,
}


@contextlib.contextmanager
def own_figure(height: float) -> Iterator[Figure]:
    """A transparent figure. pyplot is never imported, so no backend is chosen and no figure is left open."""
    with _own_style():
        yield Figure(figsize=(WIDTH / 72, height / 72), dpi=72, frameon=False)


@contextlib.contextmanager
def _own_style() -> Iterator[None]:
    # matplotlib is slow to check each setting, so those that are right already are left out.
    current, defaults = dict(dict.items(matplotlib.rcParams)), dict.items(matplotlib.rcParamsDefault)
    changed: Any = {key: usual for key, usual in defaults if key != "backend" and current[key] != usual}
    with matplotlib.rc_context(changed | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Glyph|does not support)")
        yield


def plain(text: str) -> str:
    """A user's text on one line."""
    return " ".join(printable(text).split())


def picture(figure: Figure, description: str) -> Picture:
    drawn = io.StringIO()
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    FigureCanvasSVG(figure).print_svg(drawn, metadata=unsigned)  # type: ignore[no-untyped-call]
    return Picture(drawn.getvalue(), description, functools.cache(lambda: _png(figure)))


def _png(figure: Figure) -> bytes:
    """On white, for paper. A palette makes it a third of the size, and quicker to compress."""
    texts = [artist for artist in figure.artists if isinstance(artist, Text)]
    for text in texts:
        text.set_visible(False)
    with _own_style():
        figure.set(dpi=_PRINT_DPI, frameon=True, facecolor="white")
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # type: ignore[no-untyped-call]
        pixels = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).convert("RGB")  # type: ignore[no-untyped-call]
        _set_texts(pixels, texts)
    drawn = io.BytesIO()
    pixels.quantize(128, Image.Quantize.FASTOCTREE).save(drawn, "png")
    return drawn.getvalue()


def _set_texts(pixels: Image.Image, texts: list[Text]) -> None:
    """Pillow does it in a tenth of matplotlib's time."""
    pen, font_in = ImageDraw.Draw(pixels), functools.cache(ImageFont.truetype)
    for text in texts:
        font = font_in(str(findfont(text.get_fontproperties())), round(_FONT_SIZE * _PRINT_DPI / 72))
        x, y = text.get_transform().transform(text.get_position())
        anchor = _ANCHORS[text.get_horizontalalignment()] + _ANCHORS[text.get_verticalalignment()]
        pen.text(
            (round(x), round(pixels.height - y)), text.get_text(), to_hex(text.get_color()), font, anchor
        )
