# TRANSITIONAL FILE: the final script removes it.
from pnp_sv.physics.linear import Linear as Linear
from pnp_sv.physics.preconditioner import SquaredMTF
from pnp_sv.physics.resampling import voxel_aspect

Power = SquaredMTF
aspect = voxel_aspect
