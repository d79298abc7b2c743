"""The stages of a solve that change its result, beyond the algorithm. Each can be skipped alone."""

from collections.abc import Iterable

#: Each stage's name, and the sentence that a report's paragraph of methods has if it acted.
STAGES = {
    "faults": "Blank, clipped and faulty pixels were detected and left out",
    "offset": "A camera offset was estimated and kept out of the deconvolution",
    "noise_correlation": "The correlation of the noise between pixels was estimated and modelled",
    "operator_error": "The error of the point spread functions was counted as noise",
    "downsampling": "The oversampled data were binned, solved, and interpolated back",
    "points": "Point sources were fitted apart from the extended light",
    "reweighting": "Pixels that no scene explained were given less weight",
    "misfit": (
        "Where the residual exceeded the noise, it was counted as noise in a second solve, and the "
        "result was shrunk towards the measurement"
    ),
    "faint_light": "The residual was added back around faint compact sources",
    "lost_light": "The flux was conserved around each point source and over wide regions",
}
#: The stages that ``screen=False`` skips.
SCREENING = frozenset(STAGES) - {"operator_error", "downsampling"}


def stage_names(names: str | Iterable[str]) -> frozenset[str]:
    """Check and normalise names of stages, given as a list or as one comma-separated string."""
    listed = names.split(",") if isinstance(names, str) else names
    stages = frozenset(str(name).strip().replace("-", "_") for name in listed) - {""}
    if unknown := stages - STAGES.keys():
        raise ValueError(f"got {min(unknown)!r} to skip; name any of {', '.join(STAGES)}")
    return stages
