"""Work that differs has another digest, and the same work has the same one anywhere."""

import copy
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from functools import cached_property, partial
from pathlib import Path

import dask.array as da
import deepinv
import numpy as np
import pytest
import torch
import zarr
from scipy import sparse

import pnp_sv as ps
from pnp_sv.digest import digest
from pnp_sv.training.identity import training_digest
from tests.helpers import gaussian
from tests.physics.test_operators import OPERATORS, make, noise

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")

SCRIPT = """
import dataclasses, functools
import deepinv, numpy as np, skimage, torch
import pnp_sv as ps

SHARE = 0.11

@functools.cache
def gain():
    return 0.12

class Shifted(ps.BlurOperator):
    leak = 0.13

    def __init__(self, shape):
        super().__init__(shape=shape, psf_shape=(1, 1))
        self._hidden, self.table = 0.14, np.full(5000, 0.5)
        self.table[2500] = 0.15
        self.register_buffer("unsaved", torch.tensor(0.16), persistent=False)

    @property
    def factor(self):
        return 0.17

    @staticmethod
    def helper(x, scale=0.18):
        return [v * SHARE * scale for v in x if "a" in {"a", "b", "c"}]

    @torch.no_grad()
    def observe(self, scene):
        return scene * gain() * 0.19

    backproject = observe

class Ghost(Shifted):
    pass

def smoother(weight):
    return lambda x, sigma: skimage.restoration.denoise_tv_chambolle(x, weight * sigma)

@dataclasses.dataclass
class Prior:
    inner: object
    names: set = dataclasses.field(default_factory=lambda: {"x", "y", "z"})

    def __call__(self, x, sigma):
        return self.inner(x, sigma) * 0.21

class Landweber(ps.solvers.Solver):
    def iterate(self, problem):
        yield problem.start * 0.22

network = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.LeakyReLU(0.23))
torch.nn.init.ones_(network[0].weight), torch.nn.init.zeros_(network[0].bias)
torch.nn.utils.parametrizations.weight_norm(network[0])
network.register_forward_hook(lambda module, x, y: y * 0.24)
wrapped = deepinv.physics.compose(Ghost((8, 8)), deepinv.physics.LinearPhysics(lambda x: x * 0.25))
work = Landweber(wrapped), Prior(smoother(0.26)), network
"""


def work_of(script):
    exec(script, names := {"__name__": "__main__"})
    return digest(names["work"])


@pytest.mark.parametrize("number", [f"0.{n}" for n in range(11, 27) if n != 20])
def test_any_number_changed_in_a_users_script_is_other_work(number):
    assert SCRIPT.count(number) == 1
    assert work_of(SCRIPT) == work_of(f"# A comment.\nx = shape = 1\n{SCRIPT}")
    assert work_of(SCRIPT) != work_of(SCRIPT.replace(number, "0.99"))


def test_the_same_work_has_the_same_digest_in_another_process(tmp_path):
    script = f"""{SCRIPT}
blur = ps.ShiftVaryingBlur(np.ones((3, 3, 3)), (9, 9), positions=[(0, 0), (1, 7), (8, 2)])
work += tuple(ps.DPIR(blur, name).portable(1) for name in ("default", "tv", "wnnm", "nlm"))
"""
    (tmp_path / "a.py").write_text(f"{script}\nimport pnp_sv.digest as d\nprint(d.digest(work))")
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, tmp_path / "a.py"], env=environment)
    assert printed.decode().strip() == work_of(script)


def test_a_helper_in_another_file_of_the_users_counts():
    def through(body):
        helpers = type(sys)("helpers")
        exec(f"def smooth(x): return {body}", vars(helpers))
        return digest(eval("lambda x, sigma: helpers.smooth(x)", {"helpers": helpers}))

    assert through("x / 2") == through("x / 2") != through("x / 3")


@pytest.mark.parametrize("build", OPERATORS)
def test_an_operator_is_the_same_after_use_and_differs_by_any_setting(build):
    physics = make(build)
    y = noise(1, 1, *physics.shape)
    before = digest(physics)
    ps.Wiener(physics, noise=0.1).reconstruct(y)
    assert digest(physics) == digest(copy.deepcopy(physics)) == digest(make(build)) == before
    others = [make(build, boundary="zero"), make(build, error=0.1), make(build, offset=1)]
    others += [make(build, (12, 12)), build(np.random.default_rng(1), (12, 11), (4, 5))]
    assert len({before, *map(digest, others)}) == 6


def test_deepinvs_operators_count_by_their_tensors_and_settings():
    def blur(width, padding):
        return deepinv.physics.Blur(torch.tensor(gaussian(5, width))[None, None], padding)

    names = [digest(blur(*case)) for case in [(1, "valid"), (2, "valid"), (1, "circular")] * 2]
    assert names[:3] == names[3:]
    assert len(set(names)) == 3


def test_values_that_differ_have_different_digests():
    zeros, eye = np.zeros(4, np.float32), torch.eye(3)
    values = [zeros, zeros.view(np.int32), zeros.reshape(2, 2), np.ma.array(zeros, mask=True)]
    values += [eye, eye.bfloat16(), eye * 1j, eye * 2j, eye.to_sparse(), (2 * eye).to_sparse()]
    values += [torch.tensor(2**60), torch.tensor(2**60 + 1), sparse.eye(3), 2 * sparse.eye(3)]
    values += [np.array([{"a": 1}]), np.array([{"a": 2}]), np.empty((0, 3)), np.empty((3, 0))]
    values += ["1", 1, b"1", [1], [[1]], {1}, {1: 2}, {"1": 2}, None, slice(1), slice(2)]
    values += [partial(max, 1), partial(max, 2), partial(min, 1), np.sin, np.cos, np.sum, np.mean]
    values += [torch.float32, torch.float64, torch.nn.ReLU(), torch.nn.GELU(), torch.sin, torch.cos]
    assert len(set(map(digest, values))) == len(values)
    assert list(map(digest, values)) == list(map(digest, copy.deepcopy(values)))
    assert digest({"a": 1, "b": np.float64(2)}) == digest({"b": 2.0, "a": 1})


def test_an_array_counts_by_its_values_wherever_they_are_kept(tmp_path):
    values = np.random.default_rng(0).random((3, 700, 1600), np.float32)
    stored = zarr.create_array(tmp_path / "a", data=values)
    same = [np.asfortranarray(values), stored, da.from_array(values), torch.from_numpy(values)]
    assert set(map(digest, same)) == {digest(values)}
    values[-1, -1, -1] = 2
    assert digest(values) != digest(stored)


def test_neither_a_large_view_nor_a_large_file_is_held_whole(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2**26)
    view = np.broadcast_to(np.arange(2048.0), (2, 2048, 2048))
    tracemalloc.start()
    digest(view, tmp_path / "large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26 / 3


def test_a_folder_counts_by_its_names_and_contents_and_not_by_its_place(tmp_path):
    def store(name, files):
        for file, text in files.items():
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).write_text(text)
        (tmp_path / name / "loop").symlink_to(tmp_path / name)
        return digest(tmp_path / name)

    first = store("a", {"c/0": "x", "c/1": "y"})
    assert store("b", {"c/1": "y", "c/0": "x"}) == first
    assert store("c", {"c/0": "y", "c/1": "x"}) != first != store("d", {"c/0": "x", "e/1": "y"})
    assert digest(tmp_path / "a/c/0") == digest(tmp_path / "c/c/1") != digest(tmp_path / "a/c/1")


class Lazy:
    @cached_property
    def table(self):
        return [1]


class Counting:
    def __init__(self, strength, calls):
        self.strength, self.calls = strength, calls

    def __identity__(self):
        return self.strength


def test_caches_and_what_an_object_disowns_do_not_count():
    (used := Lazy()).table.append(2)
    assert digest(used) == digest(Lazy())
    assert digest(Counting(1, 0)) == digest(Counting(1, 5)) != digest(Counting(2, 0))


def test_what_cannot_be_read_is_never_taken_for_the_same(caplog):
    lock = threading.Lock()
    assert digest(lock) != digest(lock)
    assert "cannot be resumed" in caplog.text


@pytest.mark.parametrize(
    "changed", ["solvers/algorithms/dpir.py", "denoisers/weights/gray.safetensors"]
)
def test_the_packages_own_source_and_weights_count_except_for_checkpoints(tmp_path, changed):
    package = Path(ps.__file__).parent
    shutil.copytree(package, tmp_path / "pnp_sv", ignore=shutil.ignore_patterns("__pycache__"))
    script = (
        "from pnp_sv.digest import digest; from pnp_sv.training.identity import training_digest; "
        "print(digest(1), training_digest(1))"
    )

    def names():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    assert names().split() == [digest(1), training_digest(1)]
    with (tmp_path / "pnp_sv" / changed).open("ab") as file:
        file.write(b"\n")
    work, checkpoint = names().split()
    assert work != digest(1)
    assert checkpoint == training_digest(1)
