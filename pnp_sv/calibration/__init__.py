"""Operators from data: beads, stars, charts and image pairs."""

from pnp_sv.calibration.blind import estimate_blur
from pnp_sv.calibration.chart.fit import fit_chart
from pnp_sv.calibration.chart.simulation import simulate_chart
from pnp_sv.calibration.coverage import CoverageWarning
from pnp_sv.calibration.pairs.learn import learn_operator
from pnp_sv.calibration.points.fit import fit_beads
from pnp_sv.calibration.points.simulation import simulate_beads
from pnp_sv.calibration.targets import calibrate

__all__ = [
    "CoverageWarning",
    "calibrate",
    "estimate_blur",
    "fit_beads",
    "fit_chart",
    "learn_operator",
    "simulate_beads",
    "simulate_chart",
]
