"""The table of file formats: which module reads and writes each, and what each can hold.

A format's module has ``read(path, array_name) -> Image``, where ``array_name`` is what followed
``::`` in the path, or None. Unless the format is only read, the module also has
``write(path, image, final_name)``. There ``path`` is temporary, so any choice that depends on the
extension goes by ``final_name``.

A writer puts each field of `Metadata` in the format's standard place, if it has one, and stores
`Image.record` as JSON for the rest. On reading, the standard place wins over the record.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from pnp_sv.io.metadata import FIELDS

_SCIENTIFIC_DTYPES = ("float32", "float64", "uint8", "uint16", "int16", "uint32", "int32")
_ALL_METADATA = frozenset([*FIELDS, "axes"])


@dataclass(frozen=True)
class FileFormat:
    """One file format, and the limits of what it can hold.

    Attributes:
        module: The name of its module in this package.
        dtypes: The types that it can hold, with the default first.
        keeps: What it can hold beside the values: fields of `Metadata`, ``"axes"``,
            ``"uncertainty"`` and ``"fits header"``.
        has_alpha: Whether it can hold an alpha channel.
        streams: Whether a plane is read and written piece by piece. Its ``read`` then also takes
            ``large``, which admits planes beyond the usual limit.
        output: For a format that is only read, the extension that its results get.
        requirement: What pip must install for its module to work.
    """

    module: str
    dtypes: tuple[str, ...] = _SCIENTIFIC_DTYPES
    keeps: frozenset[str] = _ALL_METADATA
    has_alpha: bool = True
    streams: bool = False
    output: str | None = None
    requirement: str = "pnp-sv"

    @property
    def is_picture(self) -> bool:
        """Whether the format is made for display, and so holds just one plane of integers."""
        return "float32" not in self.dtypes

    def load(self) -> ModuleType:
        """Import the format's module. That waits for its first use, since some take long."""
        try:
            return import_module(f"{__name__}.{self.module}")
        except ImportError as error:
            advice = f'run: pip install "{self.requirement}"'
            raise ValueError(f"its reader is not installed ({error}); {advice}") from error


TIFF = FileFormat("tiff", streams=True)
ZARR = FileFormat("ome_zarr", streams=True)
FITS = FileFormat(
    "fits", keeps=(_ALL_METADATA - {"icc_profile", "exif"}) | {"fits header", "uncertainty"}
)
MAT = FileFormat("matlab")
NPY = FileFormat("npy", keeps=frozenset(), streams=True)
NPZ = FileFormat("npz")
_JPEG = FileFormat(
    "pictures",
    dtypes=("uint8",),
    keeps=frozenset(["icc_profile", "exif", "srgb", "dpi"]),
    has_alpha=False,
)
_CAMERA_RAW = FileFormat("vendors.camera", output=".ome.tif", requirement="pnp-sv[raw]")
_CAMERA_RAW_EXTENSIONS = ".dng .cr2 .cr3 .crw .nef .nrw .arw .raf .orf .rw2 .pef .srw .3fr .iiq"

FORMATS = {
    **dict.fromkeys([".tif", ".tiff", ".btf", ".tf8"], TIFF),
    ".png": FileFormat("pictures", dtypes=("uint8", "uint16")),
    **dict.fromkeys([".jpg", ".jpeg"], _JPEG),
    ".webp": replace(_JPEG, keeps=_JPEG.keeps - {"dpi"}, has_alpha=True),
    ".bmp": replace(_JPEG, keeps=frozenset(["dpi"])),
    **{
        suffix + compression: FITS
        for suffix in (".fits", ".fit", ".fts")
        for compression in ("", ".fz", ".gz", ".bz2")
    },
    ".npy": NPY,
    ".zarr": ZARR,
    ".npz": NPZ,
    ".mat": MAT,
    ".nd2": FileFormat("vendors.nikon", output=".ome.tif", requirement="pnp-sv[nd2]"),
    ".czi": FileFormat("vendors.zeiss", output=".ome.tif", requirement="pnp-sv[czi]", streams=True),
    ".lif": FileFormat("vendors.leica", output=".ome.tif", requirement="pnp-sv[lif]"),
    ".xisf": FileFormat("vendors.pixinsight", output=".fits", requirement="pnp-sv[xisf]"),
    **dict.fromkeys(_CAMERA_RAW_EXTENSIONS.split(), _CAMERA_RAW),
}


def extension(path: Path) -> str | None:
    """Return the known extension of ``path`` in lower case, such as ``.fits.gz``, or None."""
    double = "".join(path.suffixes[-2:]).lower()
    single = path.suffix.lower()
    return next((ending for ending in (double, single) if ending in FORMATS), None)


def format_of(path: Path) -> FileFormat:
    """Return the format that the extension of ``path`` names, or raise a ``ValueError``."""
    ending = extension(path)
    if ending is None:
        names = " ".join(name for name in FORMATS if name.count(".") == 1)
        raise ValueError(f"{path} has no known image extension; use one of {names}")
    return FORMATS[ending]


def stem(path: Path) -> str:
    """Return the file's name without its extension, which may have two parts."""
    ending = extension(path) or path.suffix
    return path.name[: len(path.name) - len(ending)]
