"""Each form of a blur gets the engine that is meant for it, and all engines keep one protocol."""

import pytest
import torch

from pnp_sv.physics.engines.choice import choose_engine
from pnp_sv.physics.engines.fused import FusedStripEngine, can_fuse
from pnp_sv.physics.engines.layers import LayerEngine
from pnp_sv.physics.engines.rings import RingEngine
from pnp_sv.physics.engines.strips import StripEngine
from pnp_sv.physics.engines.terms import FusedTermEngine, TermEngine
from pnp_sv.physics.engines.tiles import TileEngine
from tests.physics import test_operators as operators
from tests.physics.test_operators import make, noise

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")


@pytest.mark.parametrize(
    ("build", "fused", "expected"),
    [
        (operators.grid, False, StripEngine),
        (operators.grid, True, FusedStripEngine),
        (operators.volume, False, StripEngine),
        (operators.scattered, True, TileEngine),
        (operators.scattering, False, TermEngine),
        (operators.gathering, True, FusedTermEngine),
        (operators.learned, False, StripEngine),
        (operators.neural, True, LayerEngine),
        (operators.deep, False, LayerEngine),
        (operators.ring, False, RingEngine),
    ],
)
def test_the_chosen_engine_blurs_as_float64_does_and_has_an_adjoint(build, fused, expected):
    physics = make(build)
    scene = noise(1, 1, *physics.margin.scene, dtype=torch.float32)
    frame = noise(1, 1, *physics.shape, dtype=torch.float32)
    if fused and not can_fuse(scene, 2):
        pytest.skip("no compiled kernels")
    engine = choose_engine(physics._form(scene), fused=fused)
    assert type(engine) is expected
    assert engine.cost > 0
    blurred = engine.forward(scene)
    torch.testing.assert_close(blurred, physics.observe(scene.double()).float(), atol=1e-5, rtol=0)
    products = (blurred * frame).sum(), (scene * engine.adjoint(frame)).sum()
    torch.testing.assert_close(*products, atol=1e-4, rtol=0)
