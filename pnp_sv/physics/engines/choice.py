"""Choose the engine that applies a blur.

An operator states its blur in one of a few forms, with tensors of the dtype and device of the
images. Every engine for a form gives the same result, up to rounding.
"""

import numpy as np

from pnp_sv.physics.engines.fused import FusedStripEngine
from pnp_sv.physics.engines.layers import LayerEngine, Layers
from pnp_sv.physics.engines.protocol import Engine
from pnp_sv.physics.engines.rings import RadialPSFs, RingEngine
from pnp_sv.physics.engines.strips import StripEngine, StripPlan, grid_plan
from pnp_sv.physics.engines.terms import FusedTermEngine, TermEngine, WeightedKernels
from pnp_sv.physics.engines.tiles import NodePSFs, TileEngine
from pnp_sv.physics.nodes import GridNodes

BlurForm = NodePSFs | StripPlan | WeightedKernels | Layers | RadialPSFs


def choose_engine(form: BlurForm, *, fused: bool) -> Engine:
    """Build the fastest engine for a blur. ``fused`` allows those that use compiled kernels."""
    match form:
        case NodePSFs(nodes=GridNodes()):
            return choose_engine(grid_plan(form), fused=fused)
        case NodePSFs():
            return TileEngine(form)
        case StripPlan():
            return FusedStripEngine(form) if fused else StripEngine(form)
        case WeightedKernels():
            return FusedTermEngine(form) if fused else TermEngine(form)
        case Layers() if form.is_psf_grid and _tiles_are_cheaper(form):
            return choose_engine(form.as_psf_grid(), fused=fused)
        case Layers():
            return LayerEngine(form)
        case RadialPSFs():
            return RingEngine(form)


def _tiles_are_cheaper(layers: Layers) -> bool:
    """Whether the tiles of a layer's grid of PSFs have fewer pixels than all of its terms."""
    margin = layers.margin
    spacing = np.array(layers.full_frame.full_shape) / (np.array(layers.grid) - 1)
    tiles = margin.frame / spacing + 1
    tile_sides = 2 * spacing + margin.psf_shape
    return bool((tiles * tile_sides).prod() < layers.rank * np.prod(margin.scene))
