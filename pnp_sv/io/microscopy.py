"""The OME schema's words for how a specimen was imaged, which ZEISS's files use too."""

from collections.abc import Sequence

import numpy as np

#: The mode of a bright-field, phase-contrast or DIC channel, which does not show fluorescence.
TRANSMITTED = "transmitted light"

# This maps OME's AcquisitionMode to `Metadata.modes`. A mode that does not imply any particular
# optics maps to None.
_MODES = {
    "WideField": "wide-field",
    "LaserScanningConfocalMicroscopy": "confocal",
    "SpinningDiskConfocal": "spinning-disc",
    "SweptFieldConfocal": "swept-field confocal",
    "SlitScanConfocal": "slit-scanning confocal",
    "MultiPhotonMicroscopy": "two-photon",
    "SecondHarmonicGenerationImaging": "second-harmonic",
    "StructuredIllumination": "SIM",
    "SPIM": "light-sheet",
    "NearFieldScanningOpticalMicroscopy": "near-field",
    "BrightField": TRANSMITTED,
    **{name: name for name in ("TIRF", "STED", "PALM", "STORM")},
    "TotalInternalReflection": "TIRF",
    **dict.fromkeys(["FluorescenceLifetime", "FluorescenceCorrelationSpectroscopy", "FSM", "LCM"]),
    **dict.fromkeys(["SingleMoleculeImaging", "SpectralImaging", "Other", ""]),
}
_TRANSMITTED_CONTRAST_METHODS = {
    "Brightfield",
    "Darkfield",
    "DIC",
    "HoffmanModulation",
    "ObliqueIllumination",
    "Phase",
    "PolarizedLight",
}
_REFRACTIVE_INDICES = {
    "Air": 1.0,
    "Water": 1.333,
    "WaterDipping": 1.333,
    "Silicone": 1.406,
    "Glycerol": 1.46,  # Immersion glycerol is usually mixed with water.
    "Oil": 1.518,
}


def mode_from_ome(
    acquisition: str | None, contrast: str | None, illumination: str | None
) -> str | None:
    """Return the mode for OME's ``AcquisitionMode``, ``ContrastMethod`` and ``IlluminationType``.

    An acquisition mode that is not in the schema is returned as the file spells it.
    """
    is_lit_from_behind = illumination == "Transmitted" and contrast != "Fluorescence"
    if contrast in _TRANSMITTED_CONTRAST_METHODS or is_lit_from_behind:
        return TRANSMITTED
    mode = _MODES.get(acquisition or "", acquisition)
    if illumination == "NonLinear" and mode in (None, "confocal"):
        return "two-photon"
    return mode


def mode_to_ome(mode: str | None) -> str | None:
    """Return OME's ``AcquisitionMode`` for an entry of `Metadata.modes`."""
    return mode and next((ome_name for ome_name, name in _MODES.items() if name == mode), "Other")


def immersion_index(*media: str | None) -> float | None:
    """Return the refractive index of the first of these immersion media that is known."""
    return next((_REFRACTIVE_INDICES[name] for name in media if name in _REFRACTIVE_INDICES), None)


def z_direction(positions: Sequence[float] | np.ndarray) -> str | None:
    """Return `Metadata.z_direction`, from the position of the focus drive at each plane.

    The position is taken to increase towards the specimen.
    """
    travel = positions[-1] - positions[0]
    if travel > 0:
        return "inward"
    return "outward" if travel < 0 else None
