"""Teaching a network all eight flips and turns of each patch for the price of one.

A convolutional network commutes with the symmetries of the square if its hidden channels come in
eights, which those permute, and its weights are equal within each orbit (Cohen and Welling, "Group
Equivariant Convolutional Networks"). Gradients that are averaged over the orbits keep them equal.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from pnp_sv.denoisers.networks.network import Trainable

# Channels move as these places do. The first and last layers have the four pixels of a cell.
_CELL = torch.arange(4).view(2, 2)
_EIGHT = torch.tensor([[-1, 0, 1, -1], [2, -1, -1, 3], [4, -1, -1, 5], [-1, 6, 7, -1]])
#: Each symmetry is a product of some of these, in this order.
MOVES: list[Callable[[Tensor], Tensor]] = [
    lambda square: square.flip(-1),
    lambda square: square.flip(-2),
    lambda square: square.mT,
]


@contextmanager
def symmetric(network: Trainable) -> Iterator[None]:
    """Make the network symmetric, if it is ``tied``, and keep its gradients so in this block."""
    with ExitStack() as hooks:
        for name, weight in network.named_parameters() if network.tied else ():
            layer = name.partition(".")[0]
            places = (
                _CELL if layer in ends else _EIGHT for ends in (network.lasts, network.firsts)
            )
            orbits = _orbits(weight.shape, *places).to(weight.device)
            weight.data.copy_(weight.data.flatten()[orbits])
            hook = partial(_average, _in_memory(orbits).flatten())
            hooks.callback(weight.register_post_accumulate_grad_hook(hook).remove)
        yield


def _orbits(shape: torch.Size, outputs: Tensor, inputs: Tensor) -> Tensor:
    """For each weight, the index of the first of those that must equal it."""
    first = torch.arange(shape.numel()).view(shape)
    for move in MOVES:
        # Only kernels have inputs that move.
        moved, axes = (move(first), [outputs, inputs]) if len(shape) > 2 else (first, [outputs])
        for axis, places in enumerate(axes):
            order = move(places)[places >= 0]
            channels = torch.arange(0, shape[axis], len(order))[:, None] + order
            moved = moved.index_select(axis, channels.flatten())
        first = first.minimum(moved)
    return first


def _average(orbits: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    gradient = _in_memory(weight.grad)
    sums = gradient.new_zeros(len(orbits)).scatter_add_(0, orbits, gradient.flatten())
    gradient.copy_(sums.index_select(0, orbits).view(gradient.shape)).div_(8)


def _in_memory(weight: Tensor) -> Tensor:
    """With the axes in the order in which a kernel is stored."""
    return weight.movedim(1, -1) if weight.ndim > 2 else weight
