"""Weight tying, which teaches a network all eight flips and rotations of a patch at once.

A convolutional network is equivariant to the symmetries of the square if its hidden channels come
in groups of eight, which the symmetries permute, and its weights are equal within each orbit (Cohen
and Welling, "Group Equivariant Convolutional Networks"). Averaging the gradients over each orbit
keeps them equal.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from pnp_sv.denoisers.networks.network import Trainable

#: Each symmetry of the square is a product of some of these, in this order.
REFLECTIONS: list[Callable[[Tensor], Tensor]] = [
    lambda square: square.flip(-1),
    lambda square: square.flip(-2),
    lambda square: square.mT,
]
# A layout draws a group of channels on a square, with −1 where there is none. Reflecting the
# square then shows how that reflection permutes the group.
# A network's input and output have the four pixels of a 2×2 cell as their channels.
_PIXEL_LAYOUT = torch.arange(4).view(2, 2)
_HIDDEN_LAYOUT = torch.tensor([[-1, 0, 1, -1], [2, -1, -1, 3], [4, -1, -1, 5], [-1, 6, 7, -1]])
_ORBIT_SIZE = 8


@contextmanager
def tied_weights(network: Trainable) -> Iterator[None]:
    """If the network is ``tied``, make it equivariant, and keep its gradients so in this block."""
    with ExitStack() as hooks:
        for name, weight in network.named_parameters() if network.tied else ():
            layer = name.partition(".")[0]
            outputs = _PIXEL_LAYOUT if layer in network.output_layers else _HIDDEN_LAYOUT
            inputs = _PIXEL_LAYOUT if layer in network.input_layers else _HIDDEN_LAYOUT
            orbits = _orbits(weight.shape, outputs, inputs).to(weight.device)
            weight.data.copy_(weight.data.flatten()[orbits])
            hook = partial(_average_gradient, _in_memory_order(orbits).flatten())
            hooks.callback(weight.register_post_accumulate_grad_hook(hook).remove)
        yield


def _orbits(shape: torch.Size, output_layout: Tensor, input_layout: Tensor) -> Tensor:
    """The smallest flat index in the orbit of each entry of a weight of this ``shape``."""
    is_kernel = len(shape) > 2
    # A bias or a matrix has no taps to reflect, and its inputs are not permuted.
    layouts = [output_layout, input_layout] if is_kernel else [output_layout]
    smallest = torch.arange(shape.numel()).view(shape)
    for reflect in REFLECTIONS:
        reflected = reflect(smallest) if is_kernel else smallest
        for axis, layout in enumerate(layouts):
            permutation = reflect(layout)[layout >= 0]
            group_starts = torch.arange(0, shape[axis], len(permutation))
            channels = group_starts[:, None] + permutation
            reflected = reflected.index_select(axis, channels.flatten())
        smallest = smallest.minimum(reflected)
    return smallest


def _average_gradient(orbits: Tensor, weight: Tensor) -> None:
    """Overwrite each entry of the weight's gradient with the sum over its orbit, divided by 8."""
    assert weight.grad is not None
    gradient = _in_memory_order(weight.grad)
    sums = gradient.new_zeros(len(orbits)).scatter_add_(0, orbits, gradient.flatten())
    gradient.copy_(sums.index_select(0, orbits).view(gradient.shape)).div_(_ORBIT_SIZE)


def _in_memory_order(weight: Tensor) -> Tensor:
    """A kernel with its input channels last, as it is stored, so that flattening needs no copy."""
    return weight.movedim(1, -1) if weight.ndim > 2 else weight
