"""sRGB. Optics blur light, not the values that encode it."""

import io

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms


def declares_srgb(icc_profile: bytes | None, exif: bytes | None) -> bool:
    if icc_profile:
        try:
            name = ImageCms.getProfileDescription(io.BytesIO(icc_profile)).lower()
        except ImageCms.PyCMSError:
            return False
        return "srgb" in name and "linear" not in name
    tags = PIL.Image.Exif()
    tags.load(exif or b"")
    return tags.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 1


def decode_srgb(values: np.ndarray) -> np.ndarray:
    """Linear light from values whose white is 1. The curve continues past both ends."""
    curve = ((np.maximum(values, 0.04045) + 0.055) / 1.055) ** 2.4
    return np.where(values > 0.04045, curve, values / 12.92)


def encode_srgb(light: np.ndarray) -> np.ndarray:
    curve = 1.055 * np.maximum(light, 0.0031308) ** (1 / 2.4) - 0.055
    return np.where(light > 0.0031308, curve, light * 12.92)
