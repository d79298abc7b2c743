"""The ways in which a user can say what the blur is. Each is a `Route`."""

from pnp_sv.pipeline.routes.base import Route
from pnp_sv.pipeline.routes.optics import LensRoute, MicroscopeRoute
from pnp_sv.pipeline.routes.psfs import PSFRoute
from pnp_sv.pipeline.routes.saved import SavedRoute
from pnp_sv.pipeline.routes.width import WidthRoute

__all__ = ["LensRoute", "MicroscopeRoute", "PSFRoute", "Route", "SavedRoute", "WidthRoute"]
