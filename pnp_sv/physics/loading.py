"""Open a saved operator."""

from collections.abc import Mapping

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import load_tensors
from pnp_sv.physics.motion import MaskedMotionBlur
from pnp_sv.physics.neural import ShiftVaryingNeuralOperator
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.product_convolution import ProductConvolution
from pnp_sv.physics.ring import RingConvolution
from pnp_sv.physics.saving import OPERATORS
from pnp_sv.physics.shift_varying import ShiftVaryingBlur

OPERATORS |= {
    operator_class.__name__: operator_class
    for operator_class in (
        ShiftVaryingBlur,
        ProductConvolution,
        MaskedMotionBlur,
        RingConvolution,
        ShiftVaryingNeuralOperator,
    )
}
# NumPy, SciPy and torch raise these when a file holds arguments of the wrong kind.
_MALFORMED = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError


def load_physics(path: StrPath) -> BlurOperator:
    """The operator that ``physics.save(path)`` wrote."""
    from pnp_sv.physics.public import PUBLIC_CLASSES

    classes = {name: PUBLIC_CLASSES.get(listed, listed) for name, listed in OPERATORS.items()}
    return load_operator(path, classes)


def load_operator(
    path: StrPath, classes: Mapping[str, type[BlurOperator]] = OPERATORS
) -> BlurOperator:
    """Open a saved operator as one of ``classes``. By default, deepinv is not imported."""
    tensors, settings = load_tensors(path, "operator")
    try:
        return classes[settings["class"]].rebuild(settings["arguments"] | tensors)
    except _MALFORMED as error:
        message = f"{path} is not an operator that this release knows ({error!r})"
        raise ValueError(message) from error
