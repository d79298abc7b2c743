"""The ways in which a user can say what the blur is. Each is a `Route`."""

from pnp_sv.pipeline.routes.base import Route
from pnp_sv.pipeline.routes.gaussian import GaussianRoute
from pnp_sv.pipeline.routes.optics import LensRoute, MicroscopeRoute
from pnp_sv.pipeline.routes.psfs import PSFRoute
from pnp_sv.pipeline.routes.saved import SavedRoute
from pnp_sv.pipeline.settings import BlurSettings


def choose_route(
    settings: BlurSettings, voxel_size: tuple[float, ...] | None, memory: int | str | None
) -> Route | None:
    """The route that the settings name, or None if the blur is to be estimated from nothing.

    `OperatorSource` describes the arguments.
    """
    if settings.psf == "auto":
        return None
    if path := settings.psf_file:
        kind = SavedRoute if settings.is_saved_operator else PSFRoute
        return kind(settings, path)
    if settings.fwhm is not None:
        return GaussianRoute(settings, settings.fwhm, memory)
    if settings.optics.f_number is not None:
        return LensRoute(settings, settings.optics.f_number)
    return MicroscopeRoute(settings, voxel_size, memory)
