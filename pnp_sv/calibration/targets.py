"""One way in for every kind of calibration target."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from pnp_sv.calibration.chart.fit import fit_chart
from pnp_sv.calibration.points.fit import fit_beads
from pnp_sv.physics import ShiftVaryingBlur

_FITS: dict[str, Callable[..., Any]] = {"points": fit_beads, "edges": fit_chart}


def calibrate(image: Any, *, target: str = "points", **settings: Any) -> ShiftVaryingBlur:
    """The operator of the system that took ``image``: one picture of a target, or a list.

    Each picture is ``(H, W)``, ``(C, H, W)`` or ``(H, W, C)``, or with ``volume=True`` a stack of
    ``(D, H, W)`` or ``(C, D, H, W)``. Channels keep their shifts from each other, but distortion
    is not corrected. The operator's ``report`` tells what was found.

    Args:
        target: "points" for beads, pinholes or stars; "edges" for slanted edges or a chequerboard.
        settings: Those of `fit_beads` or of `fit_chart`, which also return what was measured.
    """
    if not isinstance(target, str) or target not in _FITS:
        raise ValueError(f"got target={target!r}; give {' or '.join(map(repr, _FITS))}")
    known = {name: list(signature(fit).parameters)[1:] for name, fit in _FITS.items()}
    for name in settings:
        if name not in known[target] and any(name in own for own in known.values()):
            raise ValueError(
                f"got {name}, which does not apply to target={target!r}; "
                f"that takes {', '.join(known[target])}"
            )
    return _FITS[target](image, **settings).physics
