"""PNG, JPEG, WebP and BMP."""

import io
import json
import struct
import warnings
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from PIL import ImageOps, PngImagePlugin

from pnp_sv.io.colour import SRGB, encoding
from pnp_sv.io.image import Image, check_declared, recorded
from pnp_sv.io.metadata import Metadata

_PNG_HEADER = 33  # The signature and the IHDR chunk.
_HISTORY, _RECORD = "pnp-sv", "pnp-sv metadata"
# JPEG's marker for EXIF. Pillow leaves it on what it reads from JPEG and PNG, but not from WebP.
_EXIF = b"Exif\0\0"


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

    comment = text.pop(_HISTORY, "") or info.get("comment", b"").decode(errors="replace")
    record, exif = json.loads(text.pop(_RECORD, "{}")), info.get("exif")
    exif = _EXIF + exif.removeprefix(_EXIF) if exif else None
    declared = (
        {"srgb": True} if "srgb" in info and not icc else encoding(icc, exif, info.get("gamma"))
    )
    has_dpi = "dpi" in info and not record.keys() & {"pixel_size", "dpi"}
    shown = {"photograph": picture.format in ("JPEG", "MPO", "WEBP")}  # These never hold counts.
    metadata = Metadata(
        dpi=(float(info["dpi"][0]), float(info["dpi"][1])) if has_dpi else None,
        icc_profile=icc,
        exif=exif,
        history=tuple(comment.splitlines()),
        native={"png": text, "gamma": info.get("gamma"), "xmp": info.get("xmp")} | shown,
        **declared,
    )
    return recorded(data, "YXS"[: data.ndim], metadata, record)


def write(path: Path, image: Image, name: str) -> None:
    meta, kind = image.metadata, PIL.Image.registered_extensions()[Path(name).suffix.lower()]
    image = image.arranged("QTZCYXS" if image.rows == "Y" else "QTYCZXS")
    pixels = np.ascontiguousarray(image.data).reshape(*image.shape, -1)
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    given = {"dpi": meta.dpi, "icc_profile": meta.icc_profile, "exif": meta.exif}
    if image.spacing and kind == "PNG" and min(image.spacing) > 1e-3:  # It counts them in a metre.
        given["dpi"] = 25400 / image.spacing[1], 25400 / image.spacing[0]
    options: dict[str, Any] = {key: value for key, value in given.items() if value}
    if kind == "PNG":
        path.write_bytes(_png(pixels, image, options))
        return
    picture = PIL.Image.fromarray(pixels)
    if kind == "BMP" and meta.exif:  # It has no orientation tag, so turn the pixels.
        picture.getexif().load(meta.exif)
        picture = ImageOps.exif_transpose(picture)
    if meta.srgb and not encoding(meta.icc_profile, meta.exif):
        options["icc_profile"] = _srgb_profile(gray=picture.mode == "L" and kind == "JPEG")
    options |= {"comment": "\n".join(meta.history), "xmp": meta.native.get("xmp") or b""}
    picture.save(path, kind, quality=97, subsampling=0, lossless=True, exact=True, **options)


def _srgb_profile(*, gray: bool) -> bytes:
    if not gray:
        return imagecodecs.cms_profile("srgb")
    curve = SRGB.decode(np.linspace(0, 1, 256)).astype(np.float32)
    return imagecodecs.cms_profile("gray", whitepoint=(0.3127, 0.329), transferfunction=curve)


def _png(pixels: np.ndarray, image: Image, options: dict[str, Any]) -> bytes:
    """imagecodecs writes every depth but no metadata; Pillow supplies those chunks."""
    meta, chunks = image.metadata, PngImagePlugin.PngInfo()
    record = json.dumps(image.record({"history", "icc_profile", "exif"}))
    own = {_HISTORY: "\n".join(meta.history), _RECORD: record}
    for key, value in (meta.native.get("png", {}) | own).items():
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
