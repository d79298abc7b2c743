"""Which of the sources in a channel's pictures are modelled, given what the user says."""

from collections import Counter
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pnp_sv.calibration.points.sources import Plane, Source, Verdict

# More sources than this in a plane add time and no accuracy, so the faintest are not modelled.
_MOST_SOURCES = 1500
# A given position names the source that is within this many pixels, or within half its reach.
_NEAR = 3


class Selection(NamedTuple):
    """The light of the ``sources`` is modelled. Those set ``aside`` are only listed."""

    planes: list[Plane]
    sources: list[Source]
    aside: list[Source]


def select(
    read: list[tuple[Plane, list[Source]]],
    pictures: np.ndarray,
    masks: list[np.ndarray],
    given: list[np.ndarray] | None,
    where: str,
) -> Selection:
    """Pool what was ``read`` from the ``pictures`` outside their ``masks``."""
    planes, sources, aside = [plane for plane, _ in read], [], []
    for index, ((plane, own), picture, mask) in enumerate(zip(read, pictures, masks, strict=True)):
        if mask.any():
            hidden = plane.find(
                np.nan_to_num(picture - plane.background, posinf=0, neginf=0), index
            )
            own = [s for s in own if not _within(mask, s, 0)]
            own += [s for s in hidden if _within(mask, s, 0)]
        if given is not None:
            own = _named(own, given[index], plane, index)
        lit = []
        for source in sorted(own, key=lambda source: (not source.given, -source.flux)):
            # The core of a source is about half its reach, or its FWHM.
            if _within(mask, source, np.maximum(source.reach / 2, source.widths or 0)):
                source.verdict = Verdict.EXCLUDED
            if source.verdict == Verdict.HOT or _within(mask, source, 0):
                aside.append(source)
            else:
                lit.append(source)
        for source in lit[_MOST_SOURCES:]:
            source.verdict = Verdict.FAINT if source.verdict == Verdict.USED else source.verdict
        sources += lit[:_MOST_SOURCES]
        aside += lit[_MOST_SOURCES:]
    if not any(source.verdict == Verdict.USED for source in sources):
        verdicts = Counter(source.verdict for source in sources + aside)
        counts = ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items())
        raise ValueError(
            f"found no usable source{where}, only {counts or 'noise'}; give an image of separate, "
            f"unsaturated points that stand well above its noise of {planes[0].deviation:.3g}"
            + ", and their positions with the row before the column"
            * (given is not None)
        )
    return Selection(planes, sources, aside)


def _around(source: Source, reach: np.ndarray | float, shape: tuple[int, ...]) -> tuple[slice, ...]:
    ends = [(source.place + way * reach).round().clip(0, np.array(shape) - 1) for way in (-1, 1)]
    return tuple(map(slice, ends[0].astype(int), ends[1].astype(int) + 1))


def _within(mask: np.ndarray, source: Source, reach: np.ndarray | float) -> bool:
    return bool(mask[_around(source, reach, mask.shape)].any())


def _named(found: list[Source], places: np.ndarray, plane: Plane, index: int) -> list[Source]:
    """The sources at ``places``, and the others that were ``found``, which are only subtracted."""
    unmatched = np.ones(len(places), bool)
    if found and len(places):
        distances, nearest = KDTree([source.place for source in found]).query(places)
        for which in distances.argsort():
            source = found[nearest[which]]
            if not source.given and distances[which] <= max(
                _NEAR, source.reach / 2, *source.widths
            ):
                source.given, unmatched[which] = True, False
    # One that the search missed starts with the usual size.
    sized = [source for source in found if source.verdict != Verdict.HOT]
    reach = float(np.median([source.reach for source in sized] or _NEAR))
    widths = tuple(np.median([source.widths for source in sized] or [(_NEAR,) * 3], 0))
    missed, light = [], plane.light * plane.valid
    for place in compress(places, unmatched):
        source = Source(index, place.copy(), 0, reach, Verdict.FAINT, given=True)
        source.widths = widths if len(place) == 3 else ()
        core = light[_around(source, 1, light.shape)]
        source.flux = max(float(core.mean() if source.widths else core.sum()), 0)
        if _within(plane.saturated, source, 1):
            source.verdict = Verdict.SATURATED
        elif core.size < 3**core.ndim:
            source.verdict = Verdict.EDGE
        elif core.mean() > 2 * plane.deviation:  # In a plane that is 6 σ of the mean.
            source.verdict = Verdict.USED
        missed.append(source)
    for source in found:
        if source.verdict in (Verdict.USED, Verdict.FAINT):
            source.verdict = Verdict.USED if source.given else Verdict.NOT_GIVEN
    return found + missed
