"""The `Problem` of each kind of measurement, and the settings that a solver is built with."""

import ast
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.registry import SOLVERS
from pnp_sv.solvers import algorithms
from pnp_sv.solvers.loop import run_algorithm
from tests.helpers import gaussian

PSF = gaussian(7, 1.1)
OPERATORS = {
    "image": lambda: ps.ShiftVaryingBlur(PSF, (24, 24)),
    "mosaic": lambda: ps.Mosaic(ps.ShiftVaryingBlur(PSF, (24, 24)), "RGGB"),
    "volume": lambda: ps.ShiftVaryingBlur(np.multiply.outer([1, 3, 1], PSF), (6, 16, 16)),
}
BARE = {"noise": 0.02, "screen": False, "skip": "operator_error", "dtype": torch.float64}


def linear_denoiser(x, sigma):
    """An iterative denoiser would stop by the error of the whole batch."""
    return x.lerp((x.roll(1, -1) + x.roll(1, -2)) / 2, sigma)


def problem_of(physics, seed):
    y = np.random.default_rng(seed).uniform(0.3, 0.7, physics.shape)
    solver = ps.HQSplitting(physics, linear_denoiser, accuracy=1e-6, data_range=(0, 1), **BARE)
    return solver, next(solver.inputs(y).measurements()).problem


@pytest.mark.parametrize("kind", OPERATORS)
def test_a_batch_of_problems_has_the_solution_of_each_alone(kind):
    physics = OPERATORS[kind]()
    (solver, first), (_, second) = problem_of(physics, 0), problem_of(physics, 1)
    second = replace(first, y=second.y, start=second.start)
    batch = replace(
        first, y=torch.cat([first.y, second.y]), start=torch.cat([first.start, second.start])
    )
    together = batch.data_step(batch.start, 0.05, accuracy=1e-9).x
    alone = [one.data_step(one.start, 0.05, accuracy=1e-9).x for one in (first, second)]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-6, rtol=0)
    alone = [run_algorithm(solver, one).x for one in (first, second)]
    torch.testing.assert_close(run_algorithm(solver, batch).x, torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", OPERATORS)
def test_the_gradient_is_the_slope_of_the_data_term(kind):
    _, problem = problem_of(OPERATORS[kind](), 0)
    x = problem.start
    direction = torch.tensor(np.random.default_rng(2).standard_normal(x.shape))
    ahead, behind = (problem.data_term(problem.residual(x + t * direction)) for t in (1e-3, -1e-3))
    slope = (problem.gradient(problem.residual(x)) * direction).sum()
    assert float(slope) == pytest.approx((ahead - behind) / 2e-3, rel=1e-6)


@pytest.mark.parametrize(
    "file", sorted(Path(algorithms.__file__).parent.glob("*.py")), ids=lambda file: file.stem
)
def test_no_algorithm_asks_what_kind_of_problem_it_has(file):
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    assert not names & {"VolumeProblem", "MosaicProblem", "aspect", "tile", "sampling"}


@pytest.mark.parametrize("kind", SOLVERS.values())
def test_no_setting_can_be_changed_or_misspelt(kind):
    solver = kind(OPERATORS["image"]())
    for field in fields(solver):
        with pytest.raises(AttributeError, match=field.name):
            setattr(solver, field.name, 1)
    with pytest.raises(AttributeError, match="strenght"):
        solver.strenght = 2
    with pytest.raises(TypeError, match="strenght"):
        kind(solver.physics, strenght=2)


def test_a_users_solver_may_have_a_constructor_and_attributes_of_its_own():
    class Scaled(ps.Solver):
        def __init__(self, physics, factor, **settings):
            super().__init__(physics, **settings)
            self.factor = factor

        def iterate(self, problem):
            yield ps.solvers.Step(self.factor * problem.start, converged=True)

    y = np.random.default_rng(0).random((24, 24))
    solver = Scaled(ps.ShiftVaryingBlur(np.ones((1, 1)), y.shape), 0.5, noise=0.01, textbook=True)
    np.testing.assert_allclose(solver.reconstruct(y), y / 2, atol=1e-6)
    np.testing.assert_allclose(solver.through(solver.physics).reconstruct(y), y / 2, atol=1e-6)


def test_the_attributes_of_a_solver_for_several_frames_are_those_of_the_first():
    operators = [OPERATORS["image"](), OPERATORS["image"]()]
    solver = ps.DPIR(operators, noise=[0.1, 0.2], background=[1, 2])
    assert (solver.physics, solver.noise, solver.background) == (operators[0], 0.1, 1)
    assert [frame.assumptions.noise.read_noise for frame in solver.frames] == [0.1, 0.2]


def test_a_solver_for_a_list_of_one_operator_takes_lists_through_another_operator_too():
    y = np.random.default_rng(0).random((24, 24))
    solver = ps.Wiener([OPERATORS["image"]()], noise=0.1)
    through_another = solver.through(OPERATORS["image"]())
    np.testing.assert_array_equal(through_another.reconstruct([y]), solver.reconstruct([y]))
