"""A measurement whose problem and result carry gradients, to y and to the operator.

The sensor's terms are estimated with NumPy, and held constant. All that follows from them is
differentiated as it is computed: the scale, the schedules, and each step of each inner solve.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from pnp_sv.base.filters import inpaint
from pnp_sv.base.gradients import gradient_carrier
from pnp_sv.base.notes import note
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.conditions import Scale, scale_of
from pnp_sv.sensor.operator_error import stated_error
from pnp_sv.solvers.measurement import Measurement


@dataclass(frozen=True, eq=False, kw_only=True)
class Tracked(Measurement):
    """``y`` is the ``(C, *space)`` part of the user's, and ``learning`` its operator's model."""

    y: Tensor
    learning: ForwardModel

    @property
    def model(self) -> ForwardModel:
        return self.learning

    @cached_property
    def images(self) -> tuple[Tensor, Tensor]:
        model, sample = self.model, self.sample
        camera, light, picture = self.conditions.camera, *super().images
        found = {
            "points": sample.points is not None,
            "stripes": any(camera.correlation.stripes),
            "offset": camera.offset != (self.given.noise.offset if self.given.noise else 0),
            "operator's error": camera.operator_error > stated_error([sample]),
        }
        if held := ", ".join(name for name, there in found.items() if there):
            note(f"gradients leave out the estimated {held}; give screen=False")
        more = inpaint(gradient_carrier(self.y.cpu().double()).expand_as(light), sample.weights > 0)
        # This is the picture again, without its points. Only its gradient is taken.
        if model.carries_light:
            flat = model.flat[0].cpu().double().clamp_min(0.05)
            rough = inpaint((light + more) / flat, ~sample.model.blind)
        else:
            rough = model.At(model.tensor(light + more))[0].cpu().double()
        return light + more, picture + gradient_carrier(rough / model.gain)

    @cached_property
    def scale(self) -> Scale:
        view = self.sample, self.reading, self.model, self.images[1]
        return self.given.scale or scale_of([view], self.conditions.camera, self.given.data_range)
