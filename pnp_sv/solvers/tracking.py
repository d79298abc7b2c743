"""A measurement whose problem and result carry gradients, to y and to the operator.

The sensor's terms are estimated with NumPy, and held constant. All that follows from them is
differentiated as it is computed: the scale, the schedules, and each step of each inner solve.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from pnp_sv.base.gradients import gradient_carrier
from pnp_sv.base.notes import note
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.operator_error import stated_error
from pnp_sv.sensor.sample import MIN_FLAT_FIELD
from pnp_sv.sensor.scale import SceneScale, estimate_scale
from pnp_sv.solvers.measurement import FrameMeasurement
from pnp_sv.solvers.record import has_estimated_offset


@dataclass(frozen=True, eq=False, kw_only=True)
class TrackedMeasurement(FrameMeasurement):
    """A frame with the ``(C, *space)`` tensor of the user's ``y``, and a model with gradients."""

    y: Tensor
    tracked_model: ForwardModel

    @property
    def model(self) -> ForwardModel:
        return self.tracked_model

    @cached_property
    def light_and_picture(self) -> tuple[Tensor, Tensor]:
        self._note_constant_terms()
        model, sample = self.model, self.sample
        light, picture = super().light_and_picture
        y_gradient = gradient_carrier(self.y.cpu().double()).expand_as(light)
        light = light + sample.model.sampling.inpainted(y_gradient, sample.weights > 0)
        # The picture is computed again, without the smoothing under its points, for its gradient.
        if model.preserves_positivity:
            flat_field = model.flat_field[0].cpu().double().clamp_min(MIN_FLAT_FIELD)
            tracked_picture = sample.model.sampling.inpainted(
                light / flat_field, ~sample.model.unobserved
            )
        else:
            tracked_picture = model.A_adjoint(model.to_tensor(light))[0].cpu().double()
        return light, picture + gradient_carrier(tracked_picture / model.gain)

    @cached_property
    def scale(self) -> SceneScale:
        _, picture = self.light_and_picture
        view = self.sample, self.corrected, self.model, picture
        if self.assumptions.scale is not None:
            return self.assumptions.scale
        # The resolution carries no gradient, so it is not estimated again.
        camera, resolution = self.conditions.camera, self.conditions.scale.resolution
        return estimate_scale([view], camera, self.assumptions.data_range, resolution)

    def _note_constant_terms(self) -> None:
        camera = self.conditions.camera
        estimated = {
            "points": self.sample.points is not None,
            "stripes": any(camera.correlation.stripes),
            "offset": has_estimated_offset(self),
            "operator's error": camera.operator_error > stated_error([self.sample]),
        }
        if names := ", ".join(name for name, is_estimated in estimated.items() if is_estimated):
            note(f"gradients leave out the estimated {names}; give screen=False")
