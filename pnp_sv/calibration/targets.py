"""`calibrate`: one entry point for every kind of calibration target."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from pnp_sv.calibration.chart.fit import fit_chart
from pnp_sv.calibration.points.fit import fit_beads
from pnp_sv.calibration.result import Calibration
from pnp_sv.physics import ShiftVaryingBlur

_FITS: dict[str, Callable[..., Calibration]] = {"points": fit_beads, "edges": fit_chart}


def calibrate(image: Any, *, target: str = "points", **settings: Any) -> ShiftVaryingBlur:
    """The operator of the system that took ``image``: one picture of a target, or a list.

    Each picture is ``(H, W)``, ``(C, H, W)`` or ``(H, W, C)``, or with ``volume=True`` a stack of
    ``(D, H, W)`` or ``(C, D, H, W)``. Channels keep their shifts from each other, but distortion
    is not corrected. The operator's ``report`` tells what was found.

    Args:
        target: "points" for beads, pinholes or stars; "edges" for slanted edges or a chequerboard.
        settings: The arguments of `fit_beads` or `fit_chart`. Those two also return the evidence.
    """
    if not isinstance(target, str) or target not in _FITS:
        raise ValueError(f"got target={target!r}; give {' or '.join(map(repr, _FITS))}")
    accepted = {kind: list(signature(fit).parameters)[1:] for kind, fit in _FITS.items()}
    for name in settings:
        # A name that no target takes is passed on, and the call below raises a TypeError.
        if name not in accepted[target] and any(name in names for names in accepted.values()):
            raise ValueError(
                f"got {name}, which does not apply to target={target!r}; "
                f"that takes {', '.join(accepted[target])}"
            )
    return _FITS[target](image, **settings).physics
