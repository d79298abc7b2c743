"""Telling an operator's keywords from the others that deepinv passes along with them."""

import inspect
from collections.abc import Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

# These are what our blurs and deepinv's call their PSFs, so none is meant for a noise model.
_PSF_KEYWORDS = {"psf", "psfs", "kernel", "kernels", "filter", "filters"}
# A keyword counts as misspelt if difflib finds it this similar to one of ours. A heuristic.
_MISSPELLING_SIMILARITY = 0.8


def operator_keywords(
    operator: "BlurOperator", keywords: Mapping[str, Any], *, strict: bool = False
) -> dict[str, Any]:
    """The ``keywords`` that name an argument or a tensor of the operator, and are not None.

    deepinv gives the same keywords to the operator and to its noise model, so others are ignored.
    They raise a `ValueError` if the call is ``strict``, or if they seem meant for the operator.
    """
    if not keywords:
        return {}
    parameters = inspect.signature(type(operator)).parameters
    known = {*operator.arguments(), *parameters, *operator.state_dict()}
    given = {name: value for name, value in keywords.items() if value is not None}
    for name in sorted(given.keys() - known):
        similar = get_close_matches(name, known, 1, _MISSPELLING_SIMILARITY)
        if similar:
            advice = f"{similar[0]}="
        elif strict or name in _PSF_KEYWORDS:
            advice = f"an argument of its constructor: {', '.join(parameters)}"
        else:
            continue
        raise ValueError(
            f"got {name}=, which a {type(operator).__name__} does not have; give {advice}"
        )
    return {name: value for name, value in given.items() if name in known}
