"""Choose the sources of one channel to model, within the user's ``sources`` and ``exclude``."""

from collections import Counter
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.spatial import KDTree

from pnp_sv.calibration.points.sources import Source, SourceImage, SourceVerdict, places_of

# Only this many of a picture's brightest sources are modelled. More would add time, not accuracy.
_MAX_SOURCES = 1500
# A position from the user matches a source within this many pixels, or within that source's core.
_MATCH_RADIUS = 3
# The radius and the FWHM, in pixels, of a given source in a picture where none was found.
_DEFAULT_SIZE = 3


@dataclass(frozen=True)
class Selection:
    """One channel of one picture. The ``modelled`` sources are fitted, the others only listed."""

    image: SourceImage
    modelled: list[Source]
    unmodelled: list[Source]


def select_sources(
    image: SourceImage,
    sources: list[Source],
    raw_pixels: np.ndarray,
    exclude: np.ndarray,
    given: np.ndarray | None,
) -> Selection:
    """Apply the user's choices to the ``sources`` that were found in an ``image``.

    Args:
        raw_pixels: The channel as the user gave it, with its excluded parts.
        given: The ``(n, axes)`` places of the only sources to use, if the user named any.
    """

    def is_hidden(source: Source) -> bool:
        return _touches(exclude, source, 0)

    if exclude.any():
        # The search could not see under the mask, but the table lists those sources too.
        light = np.nan_to_num(raw_pixels - image.background, posinf=0, neginf=0)
        hidden = filter(is_hidden, image.find_sources(light))
        sources = [*(source for source in sources if not is_hidden(source)), *hidden]
    if given is not None:
        sources = _restrict_to(given, sources, image)

    modelled, unmodelled = [], []
    for source in sorted(sources, key=lambda source: (not source.given, -source.flux)):
        core_radius = np.maximum(source.radius / 2, source.widths or 0)
        if _touches(exclude, source, core_radius):
            source.verdict = SourceVerdict.EXCLUDED
        if source.verdict == SourceVerdict.HOT or is_hidden(source):
            unmodelled.append(source)
        else:
            modelled.append(source)
    surplus = modelled[_MAX_SOURCES:]
    for source in surplus:
        if source.used:
            source.verdict = SourceVerdict.FAINT
    return Selection(image, modelled[:_MAX_SOURCES], unmodelled + surplus)


def check_usable(selections: list[Selection], channel: int | None, places_given: bool) -> None:
    """Refuse a channel that has no usable source in any picture, and say what it has instead."""
    sources = [source for selection in selections for source in selection.modelled]
    if any(source.used for source in sources):
        return
    sources += [source for selection in selections for source in selection.unmodelled]
    verdicts = Counter(source.verdict for source in sources)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    where = "" if channel is None else f" in channel {channel}"
    hint = ", and their positions with the row before the column" if places_given else ""
    raise ValueError(
        f"found no usable source{where}, only {counts or 'noise'}; give an image of separate, "
        "unsaturated points that stand well above its noise of "
        f"{selections[0].image.noise_std:.3g}{hint}"
    )


def _restrict_to(places: np.ndarray, sources: list[Source], image: SourceImage) -> list[Source]:
    """Let only the sources at these ``places`` be used, and add any that the search missed.

    The other sources stay in the list, so that their light is still subtracted.
    """
    unmatched = np.ones(len(places), bool)
    if sources and len(places):
        distances, nearest = KDTree(places_of(sources)).query(places)
        for index in distances.argsort():
            source = sources[nearest[index]]
            limit = max(_MATCH_RADIUS, source.radius / 2, *source.widths)
            if not source.given and distances[index] <= limit:
                source.given = True
                unmatched[index] = False
    for source in sources:
        if source.verdict in (SourceVerdict.USED, SourceVerdict.FAINT):
            source.verdict = SourceVerdict.USED if source.given else SourceVerdict.NOT_GIVEN
    return sources + _missed_sources(list(compress(places, unmatched)), sources, image)


def _missed_sources(
    places: list[np.ndarray], detected: list[Source], image: SourceImage
) -> list[Source]:
    """Sources at places where the search found none. They get the median size of the others."""
    sized = [source for source in detected if source.verdict != SourceVerdict.HOT]
    radius = float(np.median([source.radius for source in sized] or _DEFAULT_SIZE))
    widths: tuple[float, ...] = ()
    if image.pixels.ndim == 3:
        widths = tuple(np.median([source.widths for source in sized] or [(_DEFAULT_SIZE,) * 3], 0))

    light = image.light * image.valid
    missed = []
    for place in places:
        window = _window(place, 1, light.shape)
        core = light[window]
        if image.saturated[window].any():
            verdict = SourceVerdict.SATURATED
        elif core.size < 3**core.ndim:
            verdict = SourceVerdict.EDGE
        elif core.mean() > 2 * image.noise_std:  # For the mean of 3×3 pixels, this is 6 σ.
            verdict = SourceVerdict.USED
        else:
            verdict = SourceVerdict.FAINT
        flux = max(float(core.mean() if widths else core.sum()), 0)
        missed.append(Source(image.index, place.copy(), flux, radius, verdict, widths, given=True))
    return missed


def _window(
    place: np.ndarray, radius: np.ndarray | float, shape: tuple[int, ...]
) -> tuple[slice, ...]:
    """The pixels of an image that are within ``radius`` of a place along each axis."""
    first, last = np.round([place - radius, place + radius]).clip(0, np.array(shape) - 1)
    return tuple(map(slice, first.astype(int), last.astype(int) + 1))


def _touches(mask: np.ndarray, source: Source, radius: np.ndarray | float) -> bool:
    return bool(mask[_window(source.place, radius, mask.shape)].any())
