"""The words of the OME schema for how a specimen was imaged. ZEISS's files use them too."""

from collections.abc import Sequence

import numpy as np

#: The mode of a bright-field, phase-contrast or DIC channel, which does not show fluorescence.
TRANSMITTED = "transmitted light"

# Our name for each of OME's acquisition modes. None is for those that leave the optics open.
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
_CONTRASTS = {"Brightfield", "Phase", "DIC", "HoffmanModulation", "ObliqueIllumination"}
_CONTRASTS |= {"PolarizedLight", "Darkfield"}
# The refractive index of each immersion. That of glycerol is for its usual mixture with water.
_INDICES = {"Air": 1.0, "Water": 1.333, "WaterDipping": 1.333, "Silicone": 1.406}
_INDICES |= {"Glycerol": 1.46, "Oil": 1.518}


def mode_of(acquisition: str | None, contrast: str | None, illumination: str | None) -> str | None:
    """A channel's mode, from its ``AcquisitionMode``, ``ContrastMethod`` and ``IlluminationType``.

    A mode that the schema does not have keeps the file's word for it.
    """
    if contrast in _CONTRASTS or (illumination == "Transmitted" and contrast != "Fluorescence"):
        return TRANSMITTED
    mode = _MODES.get(acquisition or "", acquisition)
    return "two-photon" if illumination == "NonLinear" and mode in (None, "confocal") else mode


def acquisition_mode(mode: str | None) -> str | None:
    """OME's ``AcquisitionMode`` for one of our modes."""
    return mode and next((word for word, name in _MODES.items() if name == mode), "Other")


def immersion_index(*words: str | None) -> float | None:
    """The index of the first of these media that is known."""
    return next((_INDICES[word] for word in words if word in _INDICES), None)


def z_direction(positions: Sequence[float] | np.ndarray) -> str | None:
    """From the focus drive's position at each plane, which grows towards the specimen."""
    travel = positions[-1] - positions[0]
    return "inward" if travel > 0 else "outward" if travel < 0 else None
