"""The table of formats: who reads and writes each, and what it can hold."""

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pnp_sv.io.metadata import FIELDS

_NUMBERS = ("float32", "float64", "uint8", "uint16", "int16", "uint32", "int32")
_ALL = frozenset([*FIELDS, "axes"])


@dataclass(frozen=True)
class Format:
    """A module of this package, with a ``read`` and perhaps a ``write``. It loads on first use.

    Attributes:
        functions: What follows ``read`` and ``write`` in their names.
        dtypes: Those that it can hold, the default first.
        keeps: The fields of the metadata that it can hold, and whether the "axes".
        streams: Whether a plane is read and written piece by piece.
        output: For a format that is only read, the extension that its results get.
        install: What pip needs to be told, to get the reader.
    """

    module: str
    functions: str = ""
    dtypes: tuple[str, ...] = _NUMBERS
    keeps: frozenset[str] = _ALL
    alpha: bool = True
    streams: bool = False
    output: str | None = None
    install: str = "pnp-sv"

    @property
    def picture(self) -> bool:
        """Whether it holds just one plane, of integers."""
        return "float32" not in self.dtypes

    def function(self, verb: str) -> Any:
        try:
            return getattr(import_module(f"pnp_sv.io.{self.module}"), verb + self.functions)
        except ImportError as error:
            advice = f'run: pip install "{self.install}"'
            raise ValueError(f"its reader is not installed ({error}); {advice}") from error


TIFF, ZARR = Format("tiff", streams=True), Format("ome_zarr", streams=True)
FITS = Format("fits", keeps=_ALL - {"icc_profile", "exif"} | {"fits header", "uncertainty"})
MAT, NPY = Format("matlab"), Format("arrays", "_npy", keeps=frozenset(), streams=True)
_SHOWN = frozenset(["icc_profile", "exif", "srgb", "dpi"])
_JPEG = Format("pictures", dtypes=("uint8",), keeps=_SHOWN, alpha=False)
_RAW = ".dng .cr2 .cr3 .crw .nef .nrw .arw .raf .orf .rw2 .pef .srw .3fr .iiq"

FORMATS = {
    **dict.fromkeys([".tif", ".tiff", ".btf", ".tf8"], TIFF),
    ".png": Format("pictures", dtypes=("uint8", "uint16")),
    **dict.fromkeys([".jpg", ".jpeg"], _JPEG),
    ".webp": replace(_JPEG, keeps=_SHOWN - {"dpi"}, alpha=True),
    ".bmp": replace(_JPEG, keeps=frozenset(["dpi"])),
    **{
        stem + packed: FITS
        for stem in (".fits", ".fit", ".fts")
        for packed in ("", ".fz", ".gz", ".bz2")
    },
    ".npy": NPY,
    ".zarr": ZARR,
    ".npz": Format("arrays", "_npz"),
    ".mat": MAT,
    ".nd2": Format("vendors.nikon", output=".ome.tif", install="pnp-sv[nd2]"),
    ".czi": Format("vendors.zeiss", output=".ome.tif", install="pnp-sv[czi]", streams=True),
    ".lif": Format("vendors.leica", output=".ome.tif", install="pnp-sv[lif]"),
    ".xisf": Format("vendors.pixinsight", output=".fits", install="pnp-sv[xisf]"),
    **dict.fromkeys(
        _RAW.split(), Format("vendors.camera", output=".ome.tif", install="pnp-sv[raw]")
    ),
}


def extension(path: Path) -> str | None:
    """The known extension that ``path`` ends in, in lower case."""
    endings = "".join(path.suffixes[-2:]).lower(), path.suffix.lower()
    return next((ending for ending in endings if ending in FORMATS), None)


def format_of(path: Path) -> Format:
    if (known := extension(path)) is None:
        names = " ".join(name for name in FORMATS if name.count(".") == 1)
        raise ValueError(f"{path} has no known image extension; use one of {names}")
    return FORMATS[known]


def stem(path: Path) -> str:
    return path.name[: len(path.name) - len(extension(path) or path.suffix)]
