"""What a user should be told of a solve, from its settings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

#: How the notes begin, so that those of an image's planes and blocks can be told once.
BEGINNINGS = _LEFT_OUT, _MISFIT, _UNFINISHED = (
    "pixels left out of the fit",
    "the model does not fit the data",
    "the solve did not converge",
)
# A right model leaves a residual of less than this many times the noise and the PSFs' usual error.
_POOR_FIT = 1.5


def verdicts(parts: Sequence[Mapping[str, Any]], overlapping: bool = False) -> Iterator[str]:
    """The notes on the ``parts`` of one image, from the settings of each."""
    left_out = sum((Counter(part["left_out"]) for part in parts), Counter())
    if left_out:
        counts = ", ".join(f"{n} {cause}" for cause, n in sorted(left_out.items()))
        yield f"{_LEFT_OUT}: {counts}" + ", counted in blocks that overlap" * overlapping

    def among(some: Sequence[Any]) -> str:
        return f" in {len(some)} of {len(parts)} parts" if len(parts) > 1 else ""

    if poor := list(filter(_fits_poorly, parts)):
        worst = max(poor, key=lambda part: part["residual"])
        confirmed = "misfit" in worst["stages"]
        done = ", so it was counted as noise" if confirmed else ""
        if (shrinkage := worst["shrinkage"]) >= 0.01:
            done += f", and {shrinkage:.0%} of the result is the measurement itself"
        prior = "" if confirmed else "a prior that smooths too much, "
        yield (
            f"{_MISFIT}{among(poor)}: the residual is {worst['residual']:.1f} times the noise"
            f"{done}. The likely cause is a PSF that is too wide or of another shape. Others are "
            f"{prior}an image that is already sharpened or not linear in light, and a noise that "
            "was given too low"
        )
    if unfinished := [part for part in parts if not part["converged"]]:
        yield (
            f"{_UNFINISHED}{among(unfinished)} in {unfinished[0]['iterations']} iterations, so the "
            "result may be less sharp than it could be. The likely cause is too few iterations, or "
            "a noise so low that the problem is ill-conditioned; allow more, or raise the strength"
        )


def _fits_poorly(part: Mapping[str, Any]) -> bool:
    """The residual of a solve that is unfinished or underfitted says nothing about the model.

    A strength above 1 is meant to leave more in the residual.
    """
    judged = part["converged"] and not part["underfitted"]
    return judged and part["misfit"] > _POOR_FIT * max(part["strength"], 1)
