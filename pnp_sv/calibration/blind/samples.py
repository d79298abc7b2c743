"""The data of a blind fit: small crops of the images, prepared for each of the two likelihoods."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from pnp_sv.calibration.blind.crops import Crops, select_crops
from pnp_sv.calibration.blind.periodograms import Periodograms
from pnp_sv.calibration.blind.scorer import PATCH_SIDE, bundled_scorer
from pnp_sv.physics.boundary import Shape

# These are a block's sides in an image and in a volume. Smaller blocks follow a changing scene
# more closely, and larger ones resolve more of a transfer function.
_BLOCK_SIDES = {2: (32, 32), 3: (16, 24, 24)}
# More pixels than this would not help, since the scene's departures from its prior, and not
# sampling error, then limit the fit.
_MAX_PIXELS = 500_000


@dataclass(frozen=True)
class ImageSamples:
    """Blocks for the spectral likelihood, and patches for the scorer's.

    Attributes:
        periodograms: The blocks and their power spectra.
        patches: None for a volume, which the scorer does not know, or for too small an image.
        voxel_aspect: A voxel's depth over its width.
    """

    periodograms: Periodograms
    patches: Crops | None
    voxel_aspect: float

    @classmethod
    def from_images(
        cls, images: np.ndarray, carriers: np.ndarray | None = None, voxel_aspect: float = 1
    ) -> Self | None:
        """Sample ``(B, C, *space)`` images with NaN at bad pixels. None if they have no detail.

        Frequencies near a raw frame's ``carriers`` are left out of the periodograms.
        """
        frame = images.shape[2:]
        sides = tuple(np.minimum(_BLOCK_SIDES[len(frame)], np.subtract(frame, 1)).tolist())
        blocks = select_crops(images, sides, _MAX_PIXELS // math.prod(sides))
        if blocks is None:
            return None
        patches = None
        if len(frame) == 2:
            patches = select_crops(images, (PATCH_SIDE, PATCH_SIDE), _MAX_PIXELS // PATCH_SIDE**2)
        return cls(Periodograms.from_crops(blocks, carriers), patches, voxel_aspect)

    @property
    def blocks(self) -> Crops:
        return self.periodograms.blocks

    @property
    def frame(self) -> Shape:
        return self.blocks.frame

    @cached_property
    def patch_embeddings(self) -> Tensor:
        """The scorer's vector for each patch, which is computed once for all fits."""
        assert self.patches is not None
        return bundled_scorer().embed_patches(self.patches.pixels)

    def subsample(self, count: int) -> Self:
        """At most ``count`` of the blocks and as many of the patches, for a faster fit."""
        patches = self.patches and self.patches[self.patches.random_indices(count)]
        return replace(self, periodograms=self.periodograms.subsample(count), patches=patches)
