# TRANSITIONAL FILE: the final script removes it. Use the names of pnp_sv.physics.linear.
from typing import Any

from pnp_sv.physics.linear import FunctionOperator, is_linear_operator


class _Meta(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return is_linear_operator(instance)

    def __call__(cls, A: Any = None, A_adjoint: Any = None) -> Any:
        return FunctionOperator(A, A_adjoint)


LinearPhysics: Any = _Meta("LinearPhysics", (), {})
