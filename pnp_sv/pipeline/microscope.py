"""The microscope that a file describes, completed by what the user says."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io.image import Image
from pnp_sv.io.microscopy import TRANSMITTED
from pnp_sv.optics.microscope import GLASS, STOKES_RATIO, Microscope, PerChannel
from pnp_sv.pipeline.channels import per_channel

_OTHER_ROUTES = (
    "give the blur in another way: --psf auto to have deblur estimate it, --fwhm PIXELS for a "
    "Gaussian, --f-number N for a lens, or --psf FILE for PSFs or an operator from pnp-sv calibrate"
)
# A `Microscope` models these acquisition modes without a pinhole, and those with one.
_WIDE_FIELD = {"wide-field", "TIRF"}
_CONFOCAL = {"confocal", "spinning-disc", "swept-field confocal", "slit-scanning confocal"}
# One Airy unit, the diameter of the Airy disc, is this times the wavelength over the NA.
_AIRY_DIAMETER = 1.22


class _Provenance:
    """The microscope's settings in words, sorted by whether they were read, given or assumed."""

    def __init__(self) -> None:
        self.from_file: list[str] = []
        self.given: list[str] = []
        self.assumed: list[str] = []

    def choose(self, template: str, given: Any, stated: Any = None, separator: str = "/") -> Any:
        """The user's setting, or else the one that the file states. It is recorded unless None."""
        setting = stated if given is None else given
        if setting is not None:
            group = self.from_file if given is None else self.given
            group.append(template.format(_format_numbers(setting, separator)))
        return setting

    def __str__(self) -> str:
        groups = {"from the file": self.from_file, "as given": self.given, "assumed": self.assumed}
        return "; ".join(f"{title}: {', '.join(words)}" for title, words in groups.items() if words)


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
    """Build a `Microscope` from an image's metadata, and list every value in a note.

    The arguments are those of `Microscope`, and take precedence over the file. An acquisition mode
    that is not modelled is refused, unless a ``pinhole`` says what it is: 0 is wide-field. A
    channel in transmitted light, or without an emission wavelength, is not blurred.
    """
    meta = image.metadata
    provenance = _Provenance()
    if pinhole is None:
        _check_modes(image)
    na = provenance.choose("NA {}", na, meta.na)
    emissions = _emissions(image, per_channel(image, "wavelength", wavelength), provenance)
    voxel_size = _voxel_size(image, voxel_size, provenance)
    essentials = {"--na": na, "--wavelength": emissions, "--voxel-size": voxel_size}
    if missing := [option for option, setting in essentials.items() if setting is None]:
        raise ValueError(
            f"the file does not describe its microscope fully: add {', '.join(missing)} "
            f"(lengths in µm); or {_OTHER_ROUTES}"
        )

    immersion = provenance.choose("immersion index {}", immersion, meta.immersion)
    glass = max(GLASS, immersion or 0)  # Objectives for denser oils come with denser coverslips.
    settings = {
        "na": na,
        "wavelength": emissions,
        "voxel_size": voxel_size,
        "immersion": immersion,
        "sample": provenance.choose("sample index {}", sample),
        "depth": provenance.choose("depth {} µm", depth) or 0.0,
        "inward": meta.z_direction != "outward" if inward is None else inward,
        "coverslip": glass,
        "design_coverslip": glass,
    }
    wide_field = Microscope(**settings)  # This checks the numbers that pinholes are derived from.

    pinholes = _pinholes(image, per_channel(image, "pinhole", pinhole), wide_field, provenance)
    lasers = per_channel(image, "excitation", excitation)
    if pinholes:
        lasers = provenance.choose("excitation {} µm", lasers, meta.excitations)
        channels = _zip_channels(emissions, lasers or [None], pinholes)
        if not lasers or any(emission and not laser for emission, laser, _ in channels):
            provenance.assumed.append(f"excitation at {STOKES_RATIO} of the emission wavelength")
    microscope = Microscope(**settings, pinhole=pinholes, excitation=lasers or meta.excitations)

    objective = microscope.objective
    if immersion is None:
        provenance.assumed.append(f"immersion index {objective.immersion:g} (--immersion)")
    if sample is None:
        provenance.assumed.append("a sample of the immersion's index (--sample)")
    elif objective.sample != objective.immersion:
        # Only under an index mismatch does the PSF depend on the distance from the coverslip.
        if inward is not None:
            group = provenance.given
        else:
            group = provenance.from_file if meta.z_direction else provenance.assumed
        nearest = "first" if microscope.inward else "last"
        group.append(f"the {nearest} plane nearest the coverslip (--inward, --outward)")
        if depth is None:
            provenance.assumed.append("that plane at the coverslip (--depth)")

    text = f"microscope {provenance}"
    if unblurred := _channels_without_emission(image, emissions):
        text += f"; left as they are, for lack of fluorescence: {', '.join(unblurred)}"
    note(text)
    return microscope


def _check_modes(image: Image) -> None:
    modes = set(image.metadata.modes or ()) - {None, TRANSMITTED, *_WIDE_FIELD, *_CONFOCAL}
    if modes:
        raise ValueError(
            f"the file's acquisition mode is {' and '.join(sorted(map(str, modes)))}, whose PSF we "
            "cannot compute; give a measured one by --psf FILE (pnp-sv calibrate makes it from "
            "beads), a Gaussian by --fwhm, or --psf auto. If the file is wrong, give --pinhole in "
            "Airy units, or 0 for wide-field"
        )


def _emissions(image: Image, given: tuple[Any, ...] | None, provenance: _Provenance) -> Any:
    """The emission wavelengths in µm, or None if they are unknown.

    A channel in transmitted light has none, unless the user gives one for each channel.
    """
    modes = image.metadata.modes or ()
    emissions = given or image.metadata.emissions
    if TRANSMITTED in modes and len(given or ()) < len(modes):
        if set(modes) == {TRANSMITTED}:
            raise ValueError(
                "the image is in transmitted light, and a microscope's PSF is that of "
                f"fluorescence; {_OTHER_ROUTES}"
            )
        if emissions:
            emissions = tuple(
                None if mode == TRANSMITTED else emission
                for mode, emission in _zip_channels(modes, emissions)
            )
    return provenance.choose("emission {} µm", emissions if given else None, emissions)


def _channels_without_emission(image: Image, emissions: Sequence[float | None]) -> list[str]:
    """The names of the channels that have no emission wavelength."""
    names = image.metadata.channel_names or [""] * len(emissions)
    return [
        names[channel] or f"channel {channel}"
        for channel, emission in enumerate(emissions)
        if emission is None
    ]


def _voxel_size(image: Image, given: Sequence[float] | None, provenance: _Provenance) -> Any:
    """(z, y, x) or (y, x) in µm, or None if the file lacks a size that its axes need."""
    meta = image.metadata
    is_stack = image.size("Z") > 1 or bool(image.depth_axis and meta.z_step)
    # A pixel size that is given for a stack is completed by the file's Z step, if it has one.
    can_add_step = is_stack and meta.z_step
    if given is not None and not (np.shape(given) == (2,) and can_add_step):
        template = "voxels {} µm" if np.size(given) == 3 else "pixels {} µm"
        return provenance.choose(template, given, separator=" × ")
    pixel = provenance.choose("pixels {} µm", given, meta.pixel_size, separator=" × ")
    if not is_stack:
        return pixel
    z_step = provenance.choose("Z step {} µm", None, meta.z_step)
    return None if pixel is None or z_step is None else (z_step, *pixel)


def _pinholes(
    image: Image, given: tuple[Any, ...] | None, wide_field: Microscope, provenance: _Provenance
) -> tuple[float | None, ...] | None:
    """Each channel's pinhole in Airy units, or None if all the channels are wide-field.

    An instrument that can do both may state its pinhole for a camera's image too, so the
    acquisition mode decides where the file has one.
    """
    if given is not None:
        if not any(given):
            provenance.given.append("wide-field")
            return None
        given = tuple(size or None for size in given)
        provenance.given.append(f"pinhole {_format_numbers(given)} AU")
        return given

    meta = image.metadata
    channels = _zip_channels(
        meta.modes or [None],
        meta.airy_units or [None],
        meta.pinholes or [None],
        wide_field.wavelength,
    )
    sizes: list[float | None] = []
    is_stated: dict[str, bool] = {}  # Channels with the same description share one entry.
    for mode, airy_units, diameter, emission in channels:
        if not emission:
            sizes.append(None)
            continue
        if mode in _WIDE_FIELD or not (airy_units or diameter or mode in _CONFOCAL):
            size = None
            is_stated["wide-field"] = mode in _WIDE_FIELD
        elif airy_units:
            size = airy_units
            is_stated[f"pinhole {size:.2g} AU"] = True
        elif diameter and meta.magnification:
            size = diameter / meta.magnification / (_AIRY_DIAMETER * emission / wide_field.na)
            derivation = f"{diameter:.3g} µm at {meta.magnification:g}×"
            is_stated[f"pinhole {size:.2g} AU from {derivation}"] = False
        else:
            size = 1.0
            is_stated["pinhole 1 AU"] = False
        sizes.append(size)
        if size and mode in _CONFOCAL - {"confocal"}:
            is_stated[f"a single pinhole for the {mode} microscope"] = False

    for description, stated in is_stated.items():
        if stated:
            provenance.from_file.append(description)
        else:
            provenance.assumed.append(f"{description} (--pinhole)")
    return tuple(sizes) if any(sizes) else None


def _format_numbers(numbers: Any, separator: str = "/") -> str:
    return separator.join("none" if n is None else f"{n:.4g}" for n in np.ravel(numbers))


def _zip_channels(*settings: Any) -> Any:
    """Iterate over the channels' settings as `zip` does. A single value serves every channel."""
    return np.broadcast(*(np.array(setting, object) for setting in settings))
