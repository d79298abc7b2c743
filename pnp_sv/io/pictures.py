"""PNG, JPEG, WebP and BMP."""

import io
import struct
import warnings
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from PIL import ImageOps, PngImagePlugin

from pnp_sv.io.colour import declares_srgb
from pnp_sv.io.image import Image, Metadata, check_declared

_PNG_HEADER = 33  # The signature and the IHDR chunk.


def read(path: Path, array: str | None) -> Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
        picture = PIL.Image.open(path, formats=["PNG", "JPEG", "WEBP", "BMP"])
    with picture:
        check_declared(picture.size, np.uint8, "XY")
        if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":
            raise ValueError("it is an animation; save its frames as a TIFF stack")
        picture.load()
        if picture.format == "PNG":  # Pillow would drop half the bits of 16-bit colour.
            data = imagecodecs.png_decode(path.read_bytes())
        elif picture.mode in ("L", "RGB", "RGBA"):
            data = np.asarray(picture)
        else:
            data = np.asarray(picture.convert("L" if picture.mode == "1" else "RGB"))
        info, text = picture.info, dict(getattr(picture, "text", {}))
        icc = info.get("icc_profile") if picture.mode != "CMYK" else None

    comment = text.pop("pnp-sv", "") or info.get("comment", b"").decode(errors="replace")
    metadata = Metadata(
        dpi=tuple(map(float, info["dpi"])) if "dpi" in info else None,  # type: ignore[arg-type]
        srgb="srgb" in info or declares_srgb(icc, info.get("exif")),
        icc_profile=icc,
        exif=info.get("exif"),
        history=tuple(comment.splitlines()),
        native={"png": text, "gamma": info.get("gamma"), "xmp": info.get("xmp")},
    )
    return Image(data, "YXS"[: data.ndim], metadata)


def write(path: Path, image: Image, name: str) -> None:
    meta, kind = image.metadata, PIL.Image.registered_extensions()[Path(name).suffix.lower()]
    pixels = np.moveaxis(image.stack.reshape(-1, *image.shape), 0, -1)
    pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    given = {"dpi": meta.dpi, "icc_profile": meta.icc_profile, "exif": meta.exif}
    if meta.pixel_size and meta.unit == "µm" and kind == "PNG":
        given["dpi"] = 25400 / meta.pixel_size[1], 25400 / meta.pixel_size[0]
    options: dict[str, Any] = {key: value for key, value in given.items() if value}
    if kind == "PNG":
        path.write_bytes(_png(pixels, meta, options))
        return
    picture = PIL.Image.fromarray(pixels)
    if kind == "BMP" and meta.exif:  # It has no orientation tag, so turn the pixels.
        picture.getexif().load(meta.exif)
        picture = ImageOps.exif_transpose(picture)
    options |= {"comment": "\n".join(meta.history), "xmp": meta.native.get("xmp") or b""}
    picture.save(path, kind, quality=97, subsampling=0, lossless=True, exact=True, **options)


def _png(pixels: np.ndarray, meta: Metadata, options: dict[str, Any]) -> bytes:
    """imagecodecs writes every depth but no metadata; Pillow supplies those chunks."""
    chunks = PngImagePlugin.PngInfo()
    for key, value in {**meta.native.get("png", {}), "pnp-sv": "\n".join(meta.history)}.items():
        chunks.add_itxt(key, value)
    if meta.srgb and not meta.icc_profile:
        chunks.add(b"sRGB", b"\0")
    if meta.native.get("gamma"):
        chunks.add(b"gAMA", struct.pack(">I", round(meta.native["gamma"] * 1e5)))
    carrier = io.BytesIO()
    PIL.Image.new("L", (1, 1)).save(carrier, "PNG", pnginfo=chunks, **options)
    described, encoded = carrier.getvalue(), bytes(imagecodecs.png_encode(pixels))
    metadata = described[_PNG_HEADER : described.rindex(b"IDAT") - 4]
    return encoded[:_PNG_HEADER] + metadata + encoded[_PNG_HEADER:]
