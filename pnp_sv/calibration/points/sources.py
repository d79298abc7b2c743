"""A bead or star, and the image in which it lies. The fit updates both in place."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np


class SourceVerdict(StrEnum):
    """Whether a source shapes the field of PSFs, or the reason why it does not."""

    USED = "used"
    SATURATED = "saturated"
    EDGE = "cut by the edge"
    CLUMP = "clump"
    CROWDED = "crowded"
    FAINT = "too faint"
    HOT = "hot pixel"
    EXCLUDED = "excluded"
    NOT_GIVEN = "not given"


@dataclass
class Source:
    """A spot of light in one channel of a picture.

    Attributes:
        picture: The index of the picture that shows it.
        place: Its centre, in pixels.
        flux: Its total light. In a stack, this is its peak until the photometry ends, because no
            stack holds all of a bead's light.
        radius: In a plane, how far its light was seen when it was found, in pixels.
        widths: In a stack, its FWHM along each axis when it was found, in voxels.
        anchored: Whether its place is known from another colour, and so is not fitted.
        misfit: The squared error with which the field last predicted its unit-flux stamp.
        given: Whether the user named it. Such a source is listed even if it has no light.
    """

    picture: int
    place: np.ndarray
    flux: float
    radius: float = 0.0
    verdict: SourceVerdict = SourceVerdict.USED
    widths: tuple[float, ...] = ()
    anchored: bool = False
    misfit: float = 0.0
    given: bool = False

    @property
    def used(self) -> bool:
        return self.verdict == SourceVerdict.USED


def used_sources(sources: Iterable[Source]) -> list[Source]:
    return [source for source in sources if source.used]


def places_of(sources: Iterable[Source]) -> np.ndarray:
    return np.array([source.place for source in sources])


@dataclass(kw_only=True)
class SourceImage(ABC):
    """One channel of one picture, with its background and its noise.

    Attributes:
        index: The picture's index among those that the user gave.
        sites: The pixels that can hold a measurement of this channel. The others hold a guess.
        valid: False at saturated, hot and missing pixels.
        noise_std: The standard deviation of the noise at the level of the background.
        gain: The variance that each unit of light adds to that of the background.
    """

    index: int
    pixels: np.ndarray
    sites: np.ndarray
    valid: np.ndarray
    saturated: np.ndarray
    background: np.ndarray
    noise_std: float
    gain: float

    @property
    def light(self) -> np.ndarray:
        """The pixels without their background."""
        return self.pixels - self.background

    def noise_at(self, place: np.ndarray) -> float:
        """The standard deviation of all that disturbs a source at this place."""
        return self.noise_std

    @abstractmethod
    def find_sources(self, light: np.ndarray) -> list[Source]:
        """The sources in ``light``, which is this image's light or a model's residual."""
