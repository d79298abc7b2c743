"""The operator classes that users hold as ``ps.ShiftVaryingBlur`` and so on.

Each is a subclass of the package's operator of the same name, and adds only deepinv's
``LinearPhysics``: noise models, composition, ``update`` and ``A_dagger``. No code in the package
needs those, so the command never imports this module. The names are the same because they appear
in messages and in saved files. Each class repeats its base's docstring, which ``help`` would not
show otherwise.
"""

from typing import Any

from deepinv.physics import LinearPhysics, ZeroNoise
from torch import Tensor, nn

import pnp_sv.physics as core
from pnp_sv.physics.keywords import operator_keywords


class PicklablePhysics(LinearPhysics):
    """deepinv's base class without its default lambdas, which no other process could receive."""

    def __init__(self) -> None:
        no_noise = ZeroNoise(noise_model=nn.Identity())
        super().__init__(A=None, noise_model=no_noise, sensor_model=nn.Identity())


class BlurOperator(core.BlurOperator, PicklablePhysics):
    __doc__ = core.BlurOperator.__doc__

    def A_dagger(self, y: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """deepinv's least-squares solution. Keywords of the operator hold for this call alone."""
        ours = operator_keywords(self, kwargs)
        for_deepinv = {name: value for name, value in kwargs.items() if name not in ours}
        return LinearPhysics.A_dagger(self.changed(**ours), y, *args, **for_deepinv)

    def update_parameters(self, **kwargs: Any) -> None:
        """Become the `changed` operator, since deepinv's ``update`` works in place.

        The noise model, the hooks and the settings of deepinv's solver stay as they are.
        """
        changed = self._for_call(kwargs)
        if changed is self:
            return
        changed.noise_model = self.noise_model
        changed.sensor_model = self.sensor_model
        changed._device_holder = self._device_holder
        unaffected = vars(LinearPhysics()).keys() - {"_parameters", "_buffers", "_modules"}
        state = changed.__getstate__()
        self.__setstate__({name: state[name] for name in state if name not in unaffected})


class ShiftVaryingBlur(core.ShiftVaryingBlur, BlurOperator):
    __doc__ = core.ShiftVaryingBlur.__doc__


class ProductConvolution(core.ProductConvolution, BlurOperator):
    __doc__ = core.ProductConvolution.__doc__

    @staticmethod
    def _general_class() -> type[core.ProductConvolution]:
        return ProductConvolution


class MaskedMotionBlur(core.MaskedMotionBlur, ProductConvolution):
    __doc__ = core.MaskedMotionBlur.__doc__


class RingConvolution(core.RingConvolution, BlurOperator):
    __doc__ = core.RingConvolution.__doc__


class ShiftVaryingNeuralOperator(core.ShiftVaryingNeuralOperator, BlurOperator):
    __doc__ = core.ShiftVaryingNeuralOperator.__doc__


class Mosaic(core.Mosaic, PicklablePhysics):
    __doc__ = core.Mosaic.__doc__
    blur: BlurOperator

    def update_parameters(self, **kwargs: Any) -> None:
        """Update the blur in place."""
        self.blur.update_parameters(**kwargs)


#: The public subclass of each of the package's blurs.
PUBLIC_CLASSES: dict[type[core.BlurOperator], type[core.BlurOperator]] = {
    core.ShiftVaryingBlur: ShiftVaryingBlur,
    core.ProductConvolution: ProductConvolution,
    core.MaskedMotionBlur: MaskedMotionBlur,
    core.RingConvolution: RingConvolution,
    core.ShiftVaryingNeuralOperator: ShiftVaryingNeuralOperator,
}


def as_public(operator: core.BlurOperator) -> core.BlurOperator:
    """Rebuild a blur as an instance of its public class, unless it already is one."""
    if isinstance(operator, LinearPhysics):
        return operator
    arguments = operator.arguments()
    # `arguments` gives the tensors a standard layout. The copy keeps the one that they came in.
    tensors = {name: getattr(operator, name) for name in operator.channel_axes}
    return PUBLIC_CLASSES[type(operator)].rebuild(arguments | tensors)
