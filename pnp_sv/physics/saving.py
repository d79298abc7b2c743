"""Save an operator as the name of its class and the arguments of its constructor."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import save_tensors

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

#: The classes that can be saved and loaded, by name. `pnp_sv.physics.loading` adds the package's.
OPERATORS: dict[str, type["BlurOperator"]] = {}


def save_operator_file(operator: "BlurOperator", path: StrPath) -> None:
    """Write a safetensors file, unless loading it would fail or would give another blur."""
    name = type(operator).__name__
    if not _is_registered(operator):
        raise ValueError(
            f"load_physics could not open a saved {name}; first add the class to "
            "pnp_sv.physics.loading.OPERATORS, under its name"
        )
    arguments = operator.arguments()
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    settings = {key: value for key, value in arguments.items() if key not in tensors}
    try:
        settings = json.loads(json.dumps(settings))
    except TypeError as error:
        raise ValueError(f"a saved {name} holds only tensors and JSON ({error})") from error
    check_rebuilds(operator, settings | tensors)
    save_tensors(path, "operator", tensors, {"class": name, "arguments": settings})


@torch.no_grad()
def check_rebuilds(operator: "BlurOperator", arguments: Mapping[str, Any]) -> None:
    """Refuse a user's operator if ``arguments`` build one that blurs a random image differently."""
    if operator.is_builtin:
        return
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(1, operator.channels, *operator.shape, generator=generator)
    x = x.to(operator._device_holder.device)
    try:
        rebuilt = operator.rebuild(arguments).to(x.device)
        same = rebuilt.A(x).allclose(operator.A(x), atol=1e-6)
    except (TypeError, ValueError):
        same = False
    if not same:
        raise ValueError(
            f"{type(operator).__name__}.arguments() does not rebuild this operator; add to it "
            "every argument of the constructor"
        )


def _is_registered(operator: "BlurOperator") -> bool:
    registered = OPERATORS.get(type(operator).__name__)
    if registered is not None and operator.is_builtin:
        # A public class is saved under the entry of its base class, which has the same name.
        return isinstance(operator, registered)
    return type(operator) is registered
