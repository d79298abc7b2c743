"""The formats that are made for display: PNG, JPEG, WebP and BMP."""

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

from pnp_sv.io.colour import SRGB, encoding_fields
from pnp_sv.io.image import Image
from pnp_sv.io.limits import check_declared
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.records import image_with_record
from pnp_sv.io.units import MICROMETRES

# These are the keys of the PNG text chunks that hold the history and the record.
_HISTORY_KEY = "pnp-sv"
_RECORD_KEY = "pnp-sv metadata"
# A PNG begins with a signature and the IHDR chunk, which together have this length.
_PNG_HEADER_BYTES = 33
# PNG counts the pixels in a metre with 32 bits, which overflows a little below this size in µm.
_MIN_PNG_PIXEL_SIZE = 1e-3
# Pillow leaves this prefix on the EXIF that it reads from JPEG and PNG, but not from WebP.
_EXIF_PREFIX = b"Exif\0\0"
_D65_WHITE_POINT = 0.3127, 0.329


def read(path: Path, array_name: str | None) -> Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
        picture = PIL.Image.open(path, formats=["PNG", "JPEG", "WEBP", "BMP"])
    with picture:
        check_declared(picture.size, np.uint8, "XY")
        # An MPO is a camera's JPEG with further images, such as previews, after the main one.
        if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":
            raise ValueError("it is an animation; save its frames as a TIFF stack")
        picture.load()
        data = _decode(picture, path)
        metadata, record = _read_metadata(picture)
    return image_with_record(data, "YXS"[: data.ndim], metadata, record)


def _decode(picture: PIL.Image.Image, path: Path) -> np.ndarray:
    if picture.format == "PNG":  # Pillow would drop half the bits of 16-bit colour.
        return imagecodecs.png_decode(path.read_bytes())
    if picture.mode in ("L", "RGB", "RGBA"):
        return np.asarray(picture)
    return np.asarray(picture.convert("L" if picture.mode == "1" else "RGB"))


def _read_metadata(picture: PIL.Image.Image) -> tuple[Metadata, dict[str, Any]]:
    """Return what the format's standard fields state, and any `Image.record` in the file."""
    info = picture.info
    png_texts = dict(getattr(picture, "text", {}))
    history = png_texts.pop(_HISTORY_KEY, "") or info.get("comment", b"").decode(errors="replace")
    record = json.loads(png_texts.pop(_RECORD_KEY, "{}"))

    # A CMYK profile does not describe the RGB values that the picture was converted to.
    icc_profile = info.get("icc_profile") if picture.mode != "CMYK" else None
    exif = _EXIF_PREFIX + info["exif"].removeprefix(_EXIF_PREFIX) if info.get("exif") else None
    encoding: dict[str, Any]
    if "srgb" in info and not icc_profile:
        encoding = {"srgb": True}
    else:
        encoding = encoding_fields(icc_profile, exif, info.get("gamma"))
    # A record has the resolution without rounding, and says whether it is a pixel size.
    use_dpi = "dpi" in info and not record.keys() & {"pixel_size", "dpi"}
    metadata = Metadata(
        dpi=(float(info["dpi"][0]), float(info["dpi"][1])) if use_dpi else None,
        icc_profile=icc_profile,
        exif=exif,
        history=tuple(history.splitlines()),
        native={
            "png": png_texts,
            "gamma": info.get("gamma"),
            "xmp": info.get("xmp"),
            "photograph": picture.format in ("JPEG", "MPO", "WEBP"),  # These never hold counts.
        },
        **encoding,
    )
    return metadata, record


def write(path: Path, image: Image, final_name: str) -> None:
    format_name = PIL.Image.registered_extensions()[Path(final_name).suffix.lower()]
    meta = image.metadata
    image = image.with_axis_order("QTZCYXS" if image.rows == "Y" else "QTYCZXS")
    pixels = np.ascontiguousarray(image.data).reshape(*image.shape, -1)
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]

    fields = {"dpi": meta.dpi, "icc_profile": meta.icc_profile, "exif": meta.exif}
    if format_name == "PNG" and image.spacing and min(image.spacing) > _MIN_PNG_PIXEL_SIZE:
        height, width = image.spacing
        fields["dpi"] = MICROMETRES["inch"] / width, MICROMETRES["inch"] / height
    options: dict[str, Any] = {name: value for name, value in fields.items() if value}
    if format_name == "PNG":
        path.write_bytes(_encode_png(pixels, image, options))
        return

    picture = PIL.Image.fromarray(pixels)
    if format_name == "BMP" and meta.exif:  # BMP has no orientation tag, so the pixels are turned.
        picture.getexif().load(meta.exif)
        picture = ImageOps.exif_transpose(picture)
    if meta.srgb and not encoding_fields(meta.icc_profile, meta.exif):
        # Without a profile, the file would be read back as linear.
        options["icc_profile"] = _srgb_profile(gray=picture.mode == "L" and format_name == "JPEG")
    options |= {"comment": "\n".join(meta.history), "xmp": meta.native.get("xmp") or b""}
    # JPEG gets a high quality with full colour resolution, and WebP is lossless.
    picture.save(path, format_name, quality=97, subsampling=0, lossless=True, exact=True, **options)


def _srgb_profile(*, gray: bool) -> bytes:
    if not gray:
        return imagecodecs.cms_profile("srgb")
    curve = SRGB.decode(np.linspace(0, 1, 256)).astype(np.float32)
    return imagecodecs.cms_profile("gray", whitepoint=_D65_WHITE_POINT, transferfunction=curve)


def _encode_png(pixels: np.ndarray, image: Image, options: dict[str, Any]) -> bytes:
    """Return a PNG file with ``pixels`` and the metadata of ``image``.

    imagecodecs writes every bit depth but no metadata, and Pillow cannot write 16-bit colour. So
    Pillow writes the metadata around a dummy pixel, and those chunks are spliced in.
    """
    meta = image.metadata
    texts = meta.native.get("png", {}) | {
        _HISTORY_KEY: "\n".join(meta.history),
        _RECORD_KEY: json.dumps(image.record(without={"history", "icc_profile", "exif"})),
    }
    chunks = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        chunks.add_itxt(key, text)
    if meta.srgb and not meta.icc_profile:
        chunks.add(b"sRGB", b"\0")
    if gamma := meta.native.get("gamma"):
        chunks.add(b"gAMA", struct.pack(">I", round(gamma * 1e5)))

    buffer = io.BytesIO()
    PIL.Image.new("L", (1, 1)).save(buffer, "PNG", pnginfo=chunks, **options)
    dummy = buffer.getvalue()
    pixels_start = dummy.rindex(b"IDAT") - 4  # A chunk's length comes before its name.
    metadata_chunks = dummy[_PNG_HEADER_BYTES:pixels_start]
    encoded = bytes(imagecodecs.png_encode(pixels))
    return encoded[:_PNG_HEADER_BYTES] + metadata_chunks + encoded[_PNG_HEADER_BYTES:]
