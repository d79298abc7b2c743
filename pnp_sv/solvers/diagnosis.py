"""The notes that tell a user how a solve went, from its recorded settings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# A right model leaves a residual of less than this many times the noise and the PSFs' usual error.
# The factor is a heuristic.
_POOR_FIT = 1.5


def diagnoses(parts: Sequence[Mapping[str, Any]], overlapping: bool = False) -> Iterator[str]:
    """Yield the notes on one image, from the settings of its parts, which may overlap."""

    def how_many(affected: Sequence[Any]) -> str:
        return f" in {len(affected)} of {len(parts)} parts" if len(parts) > 1 else ""

    left_out = sum((Counter(part["left_out"]) for part in parts), Counter())
    if left_out:
        counts = ", ".join(f"{count} {cause}" for cause, count in sorted(left_out.items()))
        caveat = ", counted in blocks that overlap" if overlapping else ""
        yield f"pixels left out of the fit: {counts}{caveat}"
    if poor := [part for part in parts if _fits_poorly(part)]:
        worst = max(poor, key=lambda part: part["residual"])
        yield f"the model does not fit the data{how_many(poor)}: {_explain_misfit(worst)}"
    if unfinished := [part for part in parts if not part["converged"]]:
        yield (
            f"the solve did not converge{how_many(unfinished)} in {unfinished[0]['iterations']} "
            "iterations, so the result may be less sharp than it could be. The likely cause is too "
            "few iterations, or a noise so low that the problem is ill-conditioned; allow more, or "
            "raise the strength"
        )


def _fits_poorly(part: Mapping[str, Any]) -> bool:
    # The residual of a solve that is unfinished or underfitted says nothing about the model.
    if not part["converged"] or part["underfitted"]:
        return False
    # A strength above 1 is meant to leave more in the residual.
    return part["misfit"] > _POOR_FIT * max(part["strength"], 1)


def _explain_misfit(part: Mapping[str, Any]) -> str:
    was_counted = "misfit" in part["stages"]
    remedy = ", so it was counted as noise" if was_counted else ""
    if part["shrinkage"] >= 0.01:
        remedy += f", and {part['shrinkage']:.0%} of the result is the measurement itself"
    prior = "" if was_counted else "a prior that smooths too much, "
    return (
        f"the residual is {part['residual']:.1f} times the noise{remedy}. The likely cause is a "
        f"PSF that is too wide or of another shape. Others are {prior}an image that is already "
        "sharpened or not linear in light, and a noise that was given too low"
    )
