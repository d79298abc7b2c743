"""Operators: the blur A, its adjoint, the data step and saving.

The classes here are plain torch modules. Users get the subclasses in `pnp_sv.physics.public`.
"""

from pnp_sv.physics.checks import PSFWarning as PSFWarning
from pnp_sv.physics.export import without_deepinv as without_deepinv
from pnp_sv.physics.loading import load_operator as load_operator
from pnp_sv.physics.loading import load_physics as load_physics
from pnp_sv.physics.mosaic import Mosaic as Mosaic
from pnp_sv.physics.motion import MaskedMotionBlur as MaskedMotionBlur
from pnp_sv.physics.motion import motion_kernel as motion_kernel
from pnp_sv.physics.neural import ShiftVaryingNeuralOperator as ShiftVaryingNeuralOperator
from pnp_sv.physics.operator import BlurOperator as BlurOperator
from pnp_sv.physics.product_convolution import ProductConvolution as ProductConvolution
from pnp_sv.physics.ring import RingConvolution as RingConvolution
from pnp_sv.physics.shift_varying import ShiftVaryingBlur as ShiftVaryingBlur
from pnp_sv.physics.verification import check_operator as check_operator
