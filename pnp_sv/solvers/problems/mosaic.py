"""The inverse problem of a colour mosaic, in which each pixel tells of all three colours."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.base.gradients import piecewise_linear
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.boundary import Margin
from pnp_sv.physics.linear import Linear
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.tuning import for_mosaic

# These three were fitted on the photographs of CID22. They are the variance of luminance, the share
# of it that chrominance has in the finest detail, and the σ in pixels of the Gaussian whose
# spectrum the rest of chrominance has.
_LUMINANCE_VARIANCE = 0.8
_FINE_CHROMINANCE = 0.23
_CHROMINANCE_WIDTH = 1.5
# Between these noise levels, the error in x turns from missing detail, which the colours share, to
# noise, which they do not. The levels are a heuristic.
_DECOUPLING_NOISE = 0.008, 0.04


@dataclass(frozen=True, eq=False, kw_only=True)
class MosaicProblem(ImageProblem):
    """With ``couples_colours``, the data step's prior covariance links R, G and B."""

    couples_colours: bool = True

    _defaults = staticmethod(for_mosaic)

    def colour_covariance(self, x: Tensor) -> Tensor:
        """Apply the colours' covariance periodically, so that it commutes with a Fourier filter."""
        margin = Margin(tuple(x.shape[2:]), (2 * math.ceil(3 * _CHROMINANCE_WIDTH) + 1,) * 2)
        # The factor leaves each colour about the variance that it would have alone.
        return 2 * margin.crop(_photographic_covariance(margin.extend(x, "wrap")))

    def with_independent_colours(self) -> ImageProblem:
        return replace(self, couples_colours=False)

    def _prior_covariance(self) -> Linear:
        if not self.couples_colours:
            return super()._prior_covariance()
        prior_scale = self.prior_scale
        scale = 1 if prior_scale is None else prior_scale
        independence = piecewise_linear(self.sigma, _DECOUPLING_NOISE, (0, 1))
        weight = tensor_like(independence, self.start)
        return lambda x: scale * _photographic_covariance(scale * x).lerp(scale * x, weight)


def _photographic_covariance(x: Tensor) -> Tensor:
    """Apply the covariance that R, G and B have in photographs.

    Luminance varies at every scale, and chrominance mainly at large ones.
    """
    luminance = x.mean(1, keepdim=True)
    chrominance = x - luminance
    coarse = smooth(chrominance.flatten(0, 1), _CHROMINANCE_WIDTH).view_as(x)
    return _LUMINANCE_VARIANCE * (luminance + coarse.lerp(chrominance, _FINE_CHROMINANCE))
