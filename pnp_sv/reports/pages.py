"""The parts of a self-contained HTML page. All text is escaped here, and all images embedded."""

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
    """Return a whole page. ``body`` is HTML, and ``style`` is CSS that adds to the common style."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"{tag('title', title)}<style>{_STYLE}{style}</style>\n" + "\n".join(body) + "</html>\n"
    )


def tag(name: str, text: str) -> str:
    """Return an element that holds plain ``text``."""
    return f"<{name}>{escape(text)}</{name}>"


def table_tag(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row_tag(cell_name: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(tag(cell_name, cell) for cell in cells)}</tr>"

    body = "".join(row_tag("td", row) for row in rows)
    return f"<table>{row_tag('th', header)}{body}</table>"


def apply_colormap(values: np.ndarray, colormap: str = "magma") -> np.ndarray:
    """Convert values between 0 and 1 to RGB, along a new last axis. NaN becomes white."""
    return colormaps[colormap].with_extremes(bad="white")(values)[..., :3]


def image_tag(image: np.ndarray, description: str, *, thumbnail_side: int | None = None) -> str:
    """Embed an ``(H, W, 1 or 3)`` image with values from 0 to 1.

    The image is stored without loss, unless ``thumbnail_side`` gives a size to shrink it to.
    """
    levels = np.round(255 * np.nan_to_num(image).clip(0, 1)).astype(np.uint8)
    picture = PIL.Image.fromarray(levels[..., 0] if image.shape[2] == 1 else levels)
    if thumbnail_side:
        picture.thumbnail((thumbnail_side, thumbnail_side))
    file = io.BytesIO()
    picture.save(file, "WEBP", quality=92, lossless=not thumbnail_side)
    return f'<img alt="{escape(description)}" src="{_data_url(file, "webp")}">'


def plot_tag(figure: Figure, description: str) -> str:
    """Embed a Matplotlib figure."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return f'<img class="plot" alt="{escape(description)}" src="{_data_url(file, "png")}">'


def _data_url(file: io.BytesIO, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
