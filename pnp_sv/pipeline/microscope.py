"""The microscope that a file describes, completed by what the user says."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from pnp_sv.io.image import Image
from pnp_sv.optics.microscope import GLASS, STOKES_RATIO, Microscope, PerChannel
from pnp_sv.pipeline.channels import each_channel

logger = logging.getLogger("pnp_sv")

_OTHER_ROUTES = (
    "give the blur in another way: --psf auto to have deblur estimate it, --fwhm PIXELS for a "
    "Gaussian, --f-number N for a lens, or --psf FILE for PSFs or an operator from pnp-sv calibrate"
)


def microscope_of(
    image: Image,
    *,
    na: float | None = None,
    wavelength: PerChannel = None,
    excitation: PerChannel = None,
    voxel_size: Sequence[float] | None = None,
    immersion: float | None = None,
    sample: float | None = None,
    pinhole: PerChannel = None,
    depth: float | None = None,
    inward: bool = True,
) -> Microscope:
    """`Microscope` from the image's metadata. The arguments win, and a note lists every value.

    ``pinhole=0`` says wide-field, whatever the file states. A channel without an emission
    wavelength, as in bright-field, is not sharpened.
    """
    if image.rows == "Z":
        raise ValueError(
            "the image is a vertical section, and a microscope's PSF needs whole planes; "
            "give the section's own PSF with --psf FILE"
        )
    meta, notes = image.metadata, _Notes()
    na = notes.choose("NA {}", na, meta.na)
    lights = notes.choose(
        "emission {} µm", each_channel(image, "wavelength", wavelength), meta.emissions
    )
    voxel_size = _voxel(image, voxel_size, notes)
    essentials = {"--na": na, "--wavelength": lights, "--voxel-size": voxel_size}
    if missing := [option for option, value in essentials.items() if value is None]:
        raise ValueError(
            f"the file does not describe its microscope fully: add {', '.join(missing)} "
            f"(lengths in µm); or {_OTHER_ROUTES}"
        )
    immersion = notes.choose("immersion index {}", immersion, meta.immersion)
    glass = max(GLASS, immersion or 0)  # Objectives for denser oils come with denser coverslips.
    settings = {
        "na": na,
        "wavelength": lights,
        "voxel_size": voxel_size,
        "immersion": immersion,
        "sample": notes.choose("sample index {}", sample),
        "depth": notes.choose("depth {} µm", depth) or 0.0,
        "inward": inward,
        "coverslip": glass,
        "design_coverslip": glass,
    }
    wide = Microscope(**settings)  # This checks the numbers that the pinholes are derived from.
    pinholes = _pinholes(image, each_channel(image, "pinhole", pinhole), wide, notes)
    lasers = each_channel(image, "excitation", excitation)
    if pinholes:
        lasers = notes.choose("excitation {} µm", lasers, meta.excitations)
        if not lasers or any(e and not x for e, x, _ in _zip(lights, lasers, pinholes)):
            notes.assumed.append(f"excitation at {STOKES_RATIO} of the emission wavelength")
    scope = Microscope(**settings, pinhole=pinholes, excitation=lasers or meta.excitations)

    objective = scope.objective
    if immersion is None:
        notes.assumed.append(f"immersion index {objective.immersion:g} (--immersion)")
    if sample is None:
        notes.assumed.append("a sample of the immersion's index (--sample)")
    elif objective.sample != objective.immersion:
        side = f"the {'first' if inward else 'last'} plane"
        place = "at the coverslip (--depth)" if depth is None else "nearest the coverslip"
        notes.assumed.append(f"{side} {place}")
    names = meta.channel_names or [""] * len(lights)
    dark = [names[c] or f"channel {c}" for c, light in enumerate(lights) if light is None]
    rest = f"; not sharpened, for lack of an emission wavelength: {', '.join(dark)}" if dark else ""
    logger.warning("microscope %s%s", notes, rest)
    return scope


class _Notes:
    """The settings in words, by where they come from."""

    def __init__(self) -> None:
        self.read: list[str] = []
        self.given: list[str] = []
        self.assumed: list[str] = []

    def choose(self, words: str, given: Any, stated: Any = None) -> Any:
        value, notes = (stated, self.read) if given is None else (given, self.given)
        if value is not None:
            notes.append(words.format(_numbers(value, " × " if "xel" in words else "/")))
        return value

    def __str__(self) -> str:
        groups = {"from the file": self.read, "as given": self.given, "assumed": self.assumed}
        return "; ".join(f"{title}: {', '.join(notes)}" for title, notes in groups.items() if notes)


def _numbers(value: Any, between: str = "/") -> str:
    return between.join("none" if v is None else f"{v:.4g}" for v in np.ravel(value))


def _zip(*columns: Any) -> Any:
    """Like zip, with a single value standing for every channel."""
    return np.broadcast(*(np.array(column, object) for column in columns))


def _voxel(image: Image, given: Sequence[float] | None, notes: _Notes) -> Any:
    """``(z, y, x)`` or ``(y, x)``. None if the file lacks a step that its axes need."""
    meta = image.metadata
    stack = image.size("Z") > 1 or bool(image.depth_axis and meta.z_step)
    if given is not None and (np.shape(given) != (2,) or not stack or not meta.z_step):
        return notes.choose("voxels {} µm" if np.size(given) == 3 else "pixels {} µm", given)
    pixel = notes.choose("pixels {} µm", given, meta.pixel_size)
    if not stack:
        return pixel
    step = notes.choose("Z step {} µm", None, meta.z_step)
    return None if pixel is None or step is None else (step, *pixel)


def _pinholes(
    image: Image, given: tuple[Any, ...] | None, wide: Microscope, notes: _Notes
) -> tuple[float | None, ...] | None:
    """Each channel's pinhole in Airy units, or None if all are wide-field.

    An instrument that can do both may state its pinhole for a camera's image too, so the
    acquisition mode decides where the file has one.
    """
    meta, count = image.metadata, image.size("C")
    if given is not None:
        given = tuple(size or None for size in given)
        notes.given.append(f"pinhole {_numbers(given)} AU" if any(given) else "wide-field")
        return given if any(given) else None
    described = meta.native.get("ome", {}).get("channels", [])
    modes = [c.get("AcquisitionMode") for c in described] if len(described) == count else [None]
    columns = modes, meta.airy_units or [None], meta.pinholes or [None], wide.wavelength
    sizes: list[float | None] = []
    words = {}
    for mode, airy_units, diameter, light in _zip(*columns):
        size, stated = None, mode == "WideField"
        if not light:
            sizes.append(None)
            continue
        if stated or not (airy_units or diameter or "Confocal" in (mode or "")):
            text = "wide-field" + ("" if stated or not mode else f" for {mode}")
        elif airy_units:
            size, text, stated = airy_units, f"pinhole {airy_units:.2g} AU", True
        elif diameter and meta.magnification:
            size = diameter / meta.magnification / (1.22 * light / wide.na)
            text = f"pinhole {size:.2g} AU from {diameter:.3g} µm at {meta.magnification:g}×"
        else:
            size, text = 1.0, "pinhole 1 AU"
        sizes.append(size)
        words[text] = stated
    for text, stated in words.items():
        (notes.read if stated else notes.assumed).append(text + " (--pinhole)" * (not stated))
    return tuple(sizes) if any(sizes) else None
