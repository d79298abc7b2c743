# TRANSITIONAL FILE: the final script removes it.
from pnp_sv.physics.composite import Joined as Joined
