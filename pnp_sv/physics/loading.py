"""Open a saved operator."""

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import load_tensors
from pnp_sv.physics.neural import ShiftVaryingNeuralOperator
from pnp_sv.physics.operator import OPERATORS, BlurOperator
from pnp_sv.physics.product_convolution import MaskedMotionBlur, ProductConvolution
from pnp_sv.physics.ring import RingConvolution
from pnp_sv.physics.shift_varying import ShiftVaryingBlur

OPERATORS |= {
    kind.__name__: kind
    for kind in (
        ShiftVaryingBlur,
        ProductConvolution,
        MaskedMotionBlur,
        RingConvolution,
        ShiftVaryingNeuralOperator,
    )
}
# What NumPy, SciPy and torch raise for arguments of the wrong kind.
_MALFORMED = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError


def load_physics(path: StrPath) -> BlurOperator:
    """The operator that ``physics.save(path)`` wrote."""
    tensors, settings = load_tensors(path, "operator")
    try:
        return OPERATORS[settings["class"]].rebuild(settings["arguments"] | tensors)
    except _MALFORMED as error:
        message = f"{path} is not an operator that this release knows ({error!r})"
        raise ValueError(message) from error
