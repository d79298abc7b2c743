"""A photograph's EXIF tags, and their directories in a TIFF file."""

import io
import struct
from pathlib import Path
from typing import Any

import PIL.Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

# Make, model, date, artist and copyright: the texts that EXIF shares with TIFF.
_TEXTS = Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright
_DIRECTORIES = IFD.Exif, IFD.GPSInfo


def exif_tags(exif: bytes | None) -> PIL.Image.Exif:
    tags = PIL.Image.Exif()
    tags.load(exif or b"")
    return tags


def position(exif: bytes | None) -> str | None:
    """Where the photograph was taken, in words, if it has GPS tags."""
    if not (gps := exif_tags(exif).get_ifd(IFD.GPSInfo)):
        return None
    angles = (GPS.GPSLatitude, GPS.GPSLatitudeRef), (GPS.GPSLongitude, GPS.GPSLongitudeRef)
    if not all(isinstance(gps.get(angle), tuple) for angle, _ in angles):
        return "tags without coordinates"
    return ", ".join(
        f"{sum(float(part) / 60**i for i, part in enumerate(gps[angle])):.5f}° {gps.get(side, '')}"
        for angle, side in angles
    )


def without_position(exif: bytes) -> bytes:
    """Less the GPS tags, and the maker's note, in which some cameras repeat them."""
    tags = exif_tags(exif)
    if tags.pop(IFD.GPSInfo, None) is None:
        return exif
    tags.get_ifd(IFD.Exif).pop(Base.MakerNote, None)
    return tags.tobytes()


def orientation_alone(orientation: int | None) -> bytes | None:
    """EXIF that says only how the image is to be shown, if that is not as it is stored."""
    if orientation in (None, 1):
        return None
    tags = PIL.Image.Exif()
    tags[Base.Orientation] = orientation
    return tags.tobytes()


def read_from_tiff(path: Path, page: Any, recorded: bytes | None) -> bytes | None:
    """The EXIF of a ``page`` of tifffile's. We may have ``recorded`` more of it in our own tag."""
    directories = [code for code in _DIRECTORIES if code in page.tags]
    if recorded and IFD.GPSInfo not in directories:
        return recorded
    tags = exif_tags(recorded)
    texts = {code: page.tags.valueof(code) for code in _TEXTS}
    tags.update({code: text.encode() for code, text in texts.items() if isinstance(text, str)})
    if (orientation := page.tags.valueof(Base.Orientation, 1)) != 1:
        tags[Base.Orientation] = int(orientation)
    if directories and not page.parent.is_bigtiff:
        with path.open("rb") as file:
            stored = PIL.Image.Exif()
            stored.endian = page.parent.byteorder
            stored.load_from_fp(file, page.offset)
            tags.update({code: _directory(stored, code) for code in directories})
    return tags.tobytes() if tags else None


def tiff_tags(exif: bytes | None) -> list[tuple[Any, ...]]:
    """The ``extratags`` for tifffile, to be completed by `append_directories`.

    tifffile does not write a pointer to a directory, so the code just below holds its place.
    """
    tags = exif_tags(exif)
    # Pillow hands over the bytes of a text as Latin-1.
    texts = {code: tags[code] for code in _TEXTS if isinstance(tags.get(code), str)}
    found: list[Any] = [
        (code, "s", 0, text.encode("latin-1"), True) for code, text in texts.items()
    ]
    if Base.Orientation in tags:
        found.append((Base.Orientation, "H", 1, int(tags[Base.Orientation]), True))
    return found + [(code - 1, "I", 1, 0, True) for code in _DIRECTORIES if tags.get_ifd(code)]


def append_directories(path: Path, page: Any, exif: bytes | None) -> None:
    """Add the EXIF and GPS directories to the end of a file that has the `tiff_tags`."""
    tags, order = exif_tags(exif), page.parent.byteorder
    with path.open("r+b") as file:
        for code in _DIRECTORIES:
            if (entry := page.tags.get(code - 1)) is None:
                continue
            directory = ImageFileDirectory_v2(prefix=b"II" if order == "<" else b"MM", group=code)
            directory.update(_directory(tags, code))
            file.write(bytes(file.seek(0, io.SEEK_END) % 2))  # A directory begins at an even byte.
            start = file.tell()
            file.write(directory.tobytes(start))
            file.seek(entry.offset)
            file.write(struct.pack(f"{order}HHII", code, entry.dtype, 1, start))


def _directory(tags: PIL.Image.Exif, code: int) -> dict[int, Any]:
    """Its entries, with the one directory that may lie within it in place of a pointer."""
    entries = dict(tags.get_ifd(code))
    if code == IFD.Exif and IFD.Interop in entries:
        entries[IFD.Interop] = tags.get_ifd(IFD.Interop)
    return entries
