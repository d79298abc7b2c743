# TRANSITIONAL FILE: the final script removes it.
from pnp_sv.physics.composite import Moved as Moved
from pnp_sv.physics.composite import Stacked as Stacked
from pnp_sv.physics.composite import crop_or_pad_centred
from pnp_sv.physics.model.stacked import StackedModel as StackedModel

centred = crop_or_pad_centred
