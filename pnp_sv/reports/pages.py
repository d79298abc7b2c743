"""The parts of an HTML page that needs no other file. All text is escaped here."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
import PIL.Image
from matplotlib import colormaps
from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; padding: 0 1em; max-width: 90em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .8em; text-align: left; border-bottom: 1px solid #ddd }
.plot { max-width: 100% }
"""


def page(title: str, body: Iterable[str], style: str) -> str:
    """``body`` is HTML."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"{tag('title', title)}<style>{_STYLE}{style}</style>\n" + "\n".join(body) + "</html>\n"
    )


def tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(kind: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(tag(kind, cell) for cell in cells)}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def coloured(values: np.ndarray, colours: str = "magma") -> np.ndarray:
    """From values between 0 and 1 to RGB. NaN is white."""
    return colormaps[colours].with_extremes(bad="white")(values)[..., :3]


def picture(image: np.ndarray, description: str, *, lossy_side: int | None = None) -> str:
    """An ``(H, W, 1 or 3)`` image from 0 to 1: exact, or compressed and no larger than a side."""
    levels = np.round(255 * np.nan_to_num(image).clip(0, 1)).astype(np.uint8)
    shown, file = (
        PIL.Image.fromarray(levels[..., 0] if image.shape[2] == 1 else levels),
        io.BytesIO(),
    )
    if lossy_side:
        shown.thumbnail((lossy_side, lossy_side))
    shown.save(file, "WEBP", quality=92, lossless=not lossy_side)
    return f'<img alt="{escape(description)}" src="{_embedded(file, "webp")}">'


def plot(figure: Figure, description: str) -> str:
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return f'<img class="plot" alt="{escape(description)}" src="{_embedded(file, "png")}">'


def _embedded(file: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
