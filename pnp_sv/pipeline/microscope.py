"""The microscope that a file describes, completed by what the user says."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from pnp_sv.io.image import Image
from pnp_sv.io.microscopy import TRANSMITTED
from pnp_sv.optics.microscope import GLASS, STOKES_RATIO, Microscope, PerChannel
from pnp_sv.pipeline.channels import each_channel

logger = logging.getLogger("pnp_sv")

_OTHER_ROUTES = (
    "give the blur in another way: --psf auto to have deblur estimate it, --fwhm PIXELS for a "
    "Gaussian, --f-number N for a lens, or --psf FILE for PSFs or an operator from pnp-sv calibrate"
)
# The modes that a `Microscope` models without a pinhole, and those that it models with one.
_WIDE_FIELD = {"wide-field", "TIRF"}
_CONFOCAL = {"confocal", "spinning-disc", "swept-field confocal", "slit-scanning confocal"}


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
    inward: bool | None = None,
) -> Microscope:
    """`Microscope` from the image's metadata. The arguments win, and a note lists every value.

    A mode that is not modelled is refused, unless a ``pinhole`` says what it is: 0 is wide-field.
    A channel in transmitted light, or without an emission wavelength, is not blurred.
    """
    meta, notes = image.metadata, _Notes()
    if pinhole is None:
        _check_modes(image)
    na = notes.choose("NA {}", na, meta.na)
    lights = _emissions(image, each_channel(image, "wavelength", wavelength), notes)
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
        "inward": meta.z_direction != "outward" if inward is None else inward,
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
        source = notes.read if meta.z_direction else notes.assumed
        side = f"the {'first' if scope.inward else 'last'} plane nearest the coverslip"
        (source if inward is None else notes.given).append(f"{side} (--inward, --outward)")
        notes.assumed += ["that plane at the coverslip (--depth)"] * (depth is None)
    names = meta.channel_names or [""] * len(lights)
    dark = [names[c] or f"channel {c}" for c, light in enumerate(lights) if light is None]
    rest = f"; left as they are, for lack of fluorescence: {', '.join(dark)}" if dark else ""
    logger.warning("microscope %s%s", notes, rest)
    return scope


def _check_modes(image: Image) -> None:
    modes = set(image.metadata.modes or ()) - {None, TRANSMITTED, *_WIDE_FIELD, *_CONFOCAL}
    if modes:
        raise ValueError(
            f"the file's acquisition mode is {' and '.join(sorted(map(str, modes)))}, whose PSF we "
            "cannot compute; give a measured one by --psf FILE (pnp-sv calibrate makes it from "
            "beads), a Gaussian by --fwhm, or --psf auto. If the file is wrong, give --pinhole in "
            "Airy units, or 0 for wide-field"
        )


def _emissions(image: Image, given: tuple[Any, ...] | None, notes: "_Notes") -> Any:
    """A channel in transmitted light has none, unless the user gives one for each channel."""
    modes = image.metadata.modes or ()
    lights = given or image.metadata.emissions
    if TRANSMITTED in modes and len(given or ()) < len(modes):
        if set(modes) == {TRANSMITTED}:
            raise ValueError(
                "the image is in transmitted light, and a microscope's PSF is that of "
                f"fluorescence; {_OTHER_ROUTES}"
            )
        if lights:
            lights = tuple(None if mode == TRANSMITTED else v for mode, v in _zip(modes, lights))
    return notes.choose("emission {} µm", given and lights, lights)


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
    meta = image.metadata
    if given is not None:
        given = tuple(size or None for size in given)
        notes.given.append(f"pinhole {_numbers(given)} AU" if any(given) else "wide-field")
        return given if any(given) else None
    stated_sizes = meta.airy_units or [None], meta.pinholes or [None]
    columns = meta.modes or [None], *stated_sizes, wide.wavelength
    sizes: list[float | None] = []
    words = {}
    for mode, airy_units, diameter, light in _zip(*columns):
        size, stated = None, mode in _WIDE_FIELD
        if not light:
            sizes.append(None)
            continue
        if stated or not (airy_units or diameter or mode in _CONFOCAL):
            text = "wide-field"
        elif airy_units:
            size, text, stated = airy_units, f"pinhole {airy_units:.2g} AU", True
        elif diameter and meta.magnification:
            size = diameter / meta.magnification / (1.22 * light / wide.na)
            text = f"pinhole {size:.2g} AU from {diameter:.3g} µm at {meta.magnification:g}×"
        else:
            size, text = 1.0, "pinhole 1 AU"
        sizes.append(size)
        words[text] = stated
        if size and mode in _CONFOCAL - {"confocal"}:
            words[f"a single pinhole for the {mode} microscope"] = False
    for text, stated in words.items():
        (notes.read if stated else notes.assumed).append(text + " (--pinhole)" * (not stated))
    return tuple(sizes) if any(sizes) else None
