"""The TIFF tags that tifffile does not handle: EXIF's, and the one that holds `Image.record`."""

import io
import struct
from pathlib import Path
from typing import Any

import PIL.Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from pnp_sv.io.exif import exif_tags

#: This tag holds the record as JSON. It lies in the range that TIFF leaves for private use.
RECORD_TAG = 65123

# EXIF shares these text tags with TIFF. Its other tags lie in directories that a page points to.
_TEXT_TAGS = Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright
_DIRECTORY_TAGS = IFD.Exif, IFD.GPSInfo


def read_exif(path: Path, page: Any, recorded_exif: bytes | None) -> bytes | None:
    """Return the EXIF of one of tifffile's pages.

    ``recorded_exif`` comes from the file's record, and is complete but for the GPS position.
    """
    directories = [code for code in _DIRECTORY_TAGS if code in page.tags]
    if recorded_exif and IFD.GPSInfo not in directories:
        return recorded_exif
    tags = exif_tags(recorded_exif)
    for code in _TEXT_TAGS:
        text = page.tags.valueof(code)
        if isinstance(text, str):
            tags[code] = text.encode()
    orientation = page.tags.valueof(Base.Orientation, 1)
    if orientation != 1:
        tags[Base.Orientation] = int(orientation)
    if directories and not page.parent.is_bigtiff:
        with path.open("rb") as file:
            in_file = PIL.Image.Exif()
            in_file.endian = page.parent.byteorder
            in_file.load_from_fp(file, page.offset)
            tags.update({code: _directory_entries(in_file, code) for code in directories})
    return tags.tobytes() if tags else None


def exif_extratags(exif: bytes | None, *, with_directories: bool) -> list[tuple[Any, ...]]:
    """Return EXIF's tags as ``extratags`` for ``tifffile.imwrite``.

    tifffile will not write a pointer to a directory. A placeholder therefore reserves its entry,
    and `append_exif_directories` completes the file afterwards.
    """
    tags = exif_tags(exif)
    extratags: list[tuple[Any, ...]] = []
    for code in _TEXT_TAGS:
        if isinstance(tags.get(code), str):
            # Pillow decoded the text as Latin-1, so this restores its original bytes.
            extratags.append((code, "s", 0, tags[code].encode("latin-1"), True))
    if Base.Orientation in tags:
        extratags.append((Base.Orientation, "H", 1, int(tags[Base.Orientation]), True))
    for directory in _DIRECTORY_TAGS:
        if tags.get_ifd(directory) and with_directories:
            extratags.append((_placeholder(directory), "I", 1, 0, True))
    return extratags


def append_exif_directories(path: Path, page: Any, exif: bytes | None) -> None:
    """Append the EXIF and GPS directories to a file, and turn its placeholders into pointers."""
    tags = exif_tags(exif)
    byte_order = page.parent.byteorder
    prefix = b"II" if byte_order == "<" else b"MM"
    with path.open("r+b") as file:
        for code in _DIRECTORY_TAGS:
            placeholder = page.tags.get(_placeholder(code))
            if placeholder is None:
                continue
            directory = ImageFileDirectory_v2(prefix=prefix, group=code)
            directory.update(_directory_entries(tags, code))
            if file.seek(0, io.SEEK_END) % 2:  # A directory must begin at an even byte.
                file.write(b"\0")
            start = file.tell()
            file.write(directory.tobytes(start))
            file.seek(placeholder.offset)
            file.write(struct.pack(f"{byte_order}HHII", code, placeholder.dtype, 1, start))


def _placeholder(code: int) -> int:
    """Return the tag that stands in for ``code``. It is adjacent, because tags must be sorted."""
    return code - 1


def _directory_entries(tags: PIL.Image.Exif, code: int) -> dict[int, Any]:
    """Return a directory's entries. A nested Interop directory replaces the pointer to it."""
    entries = dict(tags.get_ifd(code))
    if code == IFD.Exif and IFD.Interop in entries:
        entries[IFD.Interop] = tags.get_ifd(IFD.Interop)
    return entries
