"""Every public way to get an operator gives one that deepinv accepts, of the public class."""

import pickle
import subprocess
import sys

import deepinv
import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv import physics as core
from pnp_sv.physics.public import as_public
from tests.helpers import blurred, gaussian, matrix, photo
from tests.physics.test_operators import OPERATORS, make, noise
from tests.physics.test_storage import Complete

pytestmark = [
    pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning"),
    pytest.mark.filterwarnings("ignore::pnp_sv.calibration.CoverageWarning"),
]
SHAPE = 12, 12
PSF = gaussian(5, 1.0)
LENS = ps.SeidelLens(coma=0.3)


def blur():
    return ps.ShiftVaryingBlur(np.stack([PSF, PSF, gaussian(5, 0.7)])[None, None], SHAPE)


def motion():
    return ps.MaskedMotionBlur(ps.motion_kernel(3), np.tri(*SHAPE))


def ring():
    return ps.RingConvolution.from_lens(LENS, SHAPE, count=2, psf_size=7)


def neural():
    return ps.ShiftVaryingNeuralOperator.untrained(SHAPE, psf_size=3, rank=2)


def beads():
    return ps.calibration.simulate_beads(LENS, (128, 128))


def chart():
    return ps.calibration.simulate_chart(LENS, (256, 256))


def pairs():
    sharp = np.random.default_rng(0).random((3, 24, 24))
    return sharp, np.stack([blurred(image, PSF) for image in sharp])


def assert_is_public(physics, public_class):
    assert type(physics) is public_class
    assert isinstance(physics, deepinv.physics.LinearPhysics)
    assert isinstance(physics, ps.BlurOperator | ps.Mosaic)
    x = noise(1, 3 if public_class is ps.Mosaic else physics.channels, *physics.shape)
    y = physics.A(x)

    copy = pickle.loads(pickle.dumps(physics))
    assert type(copy) is public_class
    torch.testing.assert_close(copy(x), y)

    doubled = deepinv.physics.LinearPhysics(lambda x: 2 * x, lambda y: 2 * y) * physics
    torch.testing.assert_close(doubled.A_adjoint(y), 2 * physics.A_adjoint(y))
    copy.set_noise_model(deepinv.physics.GaussianNoise(0.1, rng=torch.Generator().manual_seed(0)))
    assert (copy(x) - y).std() == pytest.approx(0.1, rel=0.5)


WAYS = {
    "constructor": (blur, ps.ShiftVaryingBlur),
    "from_lens": (lambda: ps.ShiftVaryingBlur.from_lens(LENS, SHAPE), ps.ShiftVaryingBlur),
    "changed": (lambda: blur().changed(boundary="zero"), ps.ShiftVaryingBlur),
    "cropped": (lambda: blur().cropped((1, 1), (8, 8)), ps.ShiftVaryingBlur),
    "binned": (lambda: blur().binned(2), ps.ShiftVaryingBlur),
    "channel": (lambda: blur().channel(1), ps.ShiftVaryingBlur),
    "from_blur": (lambda: ps.ProductConvolution.from_blur(blur()), ps.ProductConvolution),
    "motion": (motion, ps.MaskedMotionBlur),
    "motion changed": (lambda: motion().changed(kernel=PSF), ps.MaskedMotionBlur),
    "motion cropped": (lambda: motion().cropped((1, 1), (8, 8)), ps.ProductConvolution),
    "ring": (ring, ps.RingConvolution),
    "ring cropped": (lambda: ring().cropped((1, 1), (8, 8)), ps.RingConvolution),
    "neural": (neural, ps.ShiftVaryingNeuralOperator),
    "neural cropped": (lambda: neural().cropped((1, 1), (8, 8)), ps.ShiftVaryingNeuralOperator),
    "mosaic": (lambda: ps.Mosaic(blur(), "RGGB"), ps.Mosaic),
    "mosaic cropped": (lambda: ps.Mosaic(blur(), "RGGB").cropped((1, 1), (8, 8)), ps.Mosaic),
    "subclass": (lambda: Complete(SHAPE, 0.5), Complete),
    "calibrate": (lambda: ps.calibrate(beads()), ps.ShiftVaryingBlur),
    "fit_beads": (lambda: ps.calibration.fit_beads(beads()).physics, ps.ShiftVaryingBlur),
    "fit_chart": (lambda: ps.calibration.fit_chart(chart()).physics, ps.ShiftVaryingBlur),
    "estimate_blur": (lambda: ps.estimate_blur(beads()), ps.ShiftVaryingBlur),
    "learn_operator": (lambda: ps.learn_operator(*pairs(), 5), ps.ShiftVaryingNeuralOperator),
    "problem": (lambda: ps.evaluation.problem("quarter-f5").physics, ps.ShiftVaryingBlur),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_a_linear_physics_of_the_public_class(way):
    build, public_class = WAYS[way]
    assert_is_public(build(), public_class)


def test_the_public_classes_keep_their_kinship_and_their_help():
    assert issubclass(ps.MaskedMotionBlur, ps.ProductConvolution)
    assert issubclass(ps.ProductConvolution, ps.BlurOperator)
    assert issubclass(ps.BlurOperator, deepinv.physics.LinearPhysics)
    assert "positions:" in ps.ShiftVaryingBlur.__doc__
    with pytest.raises(TypeError, match="backproject, observe"):
        ps.BlurOperator(shape=SHAPE, psf_shape=(1, 1))


@pytest.mark.parametrize("build", OPERATORS)
def test_a_file_opens_with_or_without_deepinv_as_the_same_blur(build, tmp_path):
    original = make(build, error=0.01, report={"sources": 5})
    original.save(tmp_path / "a")
    internal = core.load_operator(tmp_path / "a")
    assert not isinstance(internal, deepinv.physics.LinearPhysics)
    internal.save(tmp_path / "b")
    expected = matrix(original.A, original.shape)
    np.testing.assert_allclose(matrix(internal.A, original.shape), expected, atol=1e-14)
    for physics in ps.load_physics(tmp_path / "b"), as_public(internal):
        assert_is_public(physics, type(original))
        assert (physics.error, physics.report) == (0.01, {"sources": 5})
        np.testing.assert_allclose(matrix(physics.A, original.shape), expected, atol=1e-14)


def test_a_public_copy_keeps_the_layout_of_its_psfs():
    internal = core.ShiftVaryingBlur(np.ones((2, 3, 5, 5)), SHAPE)
    assert as_public(internal).state_dict()["psfs"].shape == (2, 3, 5, 5)


def test_a_solver_gives_the_same_result_for_both_classes():
    # This PSF is so wide that the solver bins the image, which it does only for our own classes.
    psf = gaussian(41, 5.0)
    y = blurred(photo(96), psf)
    public, internal = (
        ps.HQSplitting(module.ShiftVaryingBlur(psf, y.shape), "tv", noise=0.01).reconstruct(y)
        for module in (ps, core)
    )
    np.testing.assert_array_equal(public, internal)


def test_the_package_works_without_deepinv_and_can_import_it_later():
    program = """
import sys, numpy as np, pnp_sv as ps
internal = ps.physics.ShiftVaryingBlur(np.ones((3, 3)), (16, 16))
ps.Wiener(internal, noise=0.01).reconstruct(np.eye(16))
assert "deepinv" not in sys.modules
public = ps.ShiftVaryingBlur(np.ones((3, 3)), (16, 16))
assert isinstance(public, sys.modules["deepinv"].physics.LinearPhysics)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "command", ["info scope.safetensors", "deblur y.tif --psf scope.safetensors -o x.tif"]
)
def test_the_command_opens_a_saved_operator_without_deepinv(command, tmp_path):
    ps.ShiftVaryingBlur(PSF, (32, 32)).save(tmp_path / "scope.safetensors")
    ps.write_image(tmp_path / "y.tif", blurred(photo(32), PSF))
    arguments = [sys.executable, "-X", "importtime", "-m", "pnp_sv", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert "torch" in done.stderr.split()
    assert "deepinv" not in done.stderr.split()
