"""A photograph's EXIF tags, which `Metadata` holds as bytes."""

import PIL.Image
from PIL.ExifTags import GPS, IFD, Base


def exif_tags(exif: bytes | None) -> PIL.Image.Exif:
    """Parse serialised EXIF. None gives an empty set of tags."""
    tags = PIL.Image.Exif()
    tags.load(exif or b"")
    return tags


def gps_position(exif: bytes | None) -> str | None:
    """Return the latitude and the longitude as text, or None if there are no GPS tags."""
    gps = exif_tags(exif).get_ifd(IFD.GPSInfo)
    if not gps:
        return None
    coordinates = (GPS.GPSLatitude, GPS.GPSLatitudeRef), (GPS.GPSLongitude, GPS.GPSLongitudeRef)
    if not all(isinstance(gps.get(angle), tuple) for angle, _ in coordinates):
        return "tags without coordinates"
    texts = []
    for angle, hemisphere in coordinates:
        # An angle is stored as degrees, minutes and seconds.
        degrees = sum(float(part) / 60**i for i, part in enumerate(gps[angle]))
        texts.append(f"{degrees:.5f}° {gps.get(hemisphere, '')}")
    return ", ".join(texts)


def remove_gps(exif: bytes) -> bytes:
    """Remove any GPS tags, and with them the maker note, in which some cameras repeat them."""
    tags = exif_tags(exif)
    if tags.pop(IFD.GPSInfo, None) is None:
        return exif
    tags.get_ifd(IFD.Exif).pop(Base.MakerNote, None)
    return tags.tobytes()


def orientation_exif(orientation: int | None) -> bytes | None:
    """Return EXIF with only this orientation tag, or None if the image is shown as it is stored."""
    if orientation in (None, 1):
        return None
    tags = PIL.Image.Exif()
    tags[Base.Orientation] = orientation
    return tags.tobytes()
