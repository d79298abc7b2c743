# TEMPORARY
from pnp_sv.reports.residuals import check_residual as judged  # noqa
from pnp_sv.reports.residuals import power_spectrum as spectrum  # noqa
from pnp_sv.reports.residuals import radial_average as by_ring  # noqa
