"""Apple's GPUs have no double precision. A stand-in on the CPU refuses it as they do."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import pnp_sv as ps
from pnp_sv.base.devices import pick_device
from pnp_sv.denoisers.registry import TRAINING_FREE
from pnp_sv.training import Schedule, train_denoiser
from tests.helpers import photo
from tests.physics.test_operators import OPERATORS, make, noise

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")


def is_mps(value):
    return isinstance(value, str | torch.device) and str(value).startswith("mps")


def on_mps(value):
    return getattr(value, "on_mps", False)


class Apple(TorchFunctionMode):
    """Marks the tensors that would be on the device, and keeps them on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs))
        marked = any(map(on_mps, leaves))
        if name == "_parse_to":
            return function(*args, **(kwargs or {}))
        if marked and name == "__get__" and function.__self__.__name__ == "device":
            return torch.device("mps")
        if marked and name == "__get__" and function.__self__.__name__ == "is_cpu":
            return False
        if marked and name == "numpy":
            raise TypeError("a tensor on mps cannot become an array")
        if name == "to" and len(args) == 2 and torch.is_tensor(args[1]):
            marked = on_mps(args[1])
        elif name == "cpu" or any(is_mps(v) or isinstance(v, torch.device) for v in leaves):
            marked = any(map(is_mps, leaves))
        args, kwargs = tree_map(lambda leaf: "cpu" if is_mps(leaf) else leaf, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and marked != on_mps(result):
            result = result.clone()
        made = tree_leaves(args[0] if name == "__set__" else result) if marked else []
        for tensor in filter(torch.is_tensor, made):
            if tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError("mps has no float64")
            tensor.on_mps = True
        return result


def assert_same_on_mps(function, x, atol=1e-4):
    expected = function(x)
    with Apple():
        result = function(x.to("mps"))
        assert result.device.type == "mps"
    torch.testing.assert_close(result, expected, atol=atol, rtol=0)


def test_the_stand_in_refuses_double_precision():
    with Apple(), pytest.raises(TypeError, match="float64"):
        (torch.ones(1).to("mps") + 1).double()


@pytest.mark.parametrize("build", OPERATORS)
@pytest.mark.parametrize("moved", [False, True])
def test_operators(build, moved):
    def step(y):
        physics = make(build).to(y.device) if moved else make(build)
        return physics.prox_l2(y, y, 3) * physics.psf_at(*(1,) * (y.ndim - 2)).sum().item()

    assert_same_on_mps(step, noise(1, 1, *make(build).shape).float())


@pytest.mark.parametrize("name", ["default", *sorted(TRAINING_FREE.keys() - {"bm3d"})])
def test_denoisers(name):
    assert_same_on_mps(lambda x: ps.get_denoiser(name)(x, 0.1), noise(1, 1, 20, 20).float() / 8)


def test_training(tmp_path):
    def score(device):
        tiny = {"layer": "svt", "patch": 16, "scenes": 0, "batch": 1, "device": device}
        images, schedule = {"photo": photo(20)[None]}, Schedule(steps=2, warmup=1)
        return train_denoiser(images, tmp_path / "w", schedule, **tiny).predict[2].weight

    assert_same_on_mps(lambda x: score(x.device), torch.ones(1))


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has the device")
def test_a_missing_device_is_refused_in_one_line():
    with pytest.raises(ValueError, match=r"\Acannot use the device 'mps'.*\Z"):
        pick_device("mps")
