"""The blur from the image alone."""

from pnp_sv.calibration.blind.estimate import estimate_blur as estimate_blur
