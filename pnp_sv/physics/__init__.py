"""Operators: A, its adjoint, the data step and saving."""

from pnp_sv.physics.checks import PSFWarning
from pnp_sv.physics.loading import load_physics
from pnp_sv.physics.motion import MaskedMotionBlur, motion_kernel
from pnp_sv.physics.neural import ShiftVaryingNeuralOperator
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.product_convolution import ProductConvolution
from pnp_sv.physics.ring import RingConvolution
from pnp_sv.physics.shift_varying import ShiftVaryingBlur
from pnp_sv.physics.verification import check_operator

__all__ = [
    "BlurOperator",
    "MaskedMotionBlur",
    "PSFWarning",
    "ProductConvolution",
    "RingConvolution",
    "ShiftVaryingBlur",
    "ShiftVaryingNeuralOperator",
    "check_operator",
    "load_physics",
    "motion_kernel",
]
