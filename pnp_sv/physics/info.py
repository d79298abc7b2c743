"""What the pipeline asks of any operator before a solve: its frame, channels and memory."""

from dataclasses import dataclass

from pnp_sv.physics.linear import AnyOperator
from pnp_sv.physics.mosaic import Mosaic
from pnp_sv.physics.operator import BlurOperator


@dataclass(frozen=True)
class ForeignOperator:
    """The attributes of a `BlurOperator`, with cautious values for another library's operator."""

    physics: AnyOperator

    shape = None
    psf_shape = (1, 1)
    voxel_size = None
    boundary = None
    offset = (0.0,)
    channels = 1
    mixes_channels = True
    croppable = False

    def footprint(self, shape: tuple[int, ...]) -> float:
        return 0

    def channel(self, index: int) -> AnyOperator:
        return self.physics


def operator_info(physics: AnyOperator) -> BlurOperator | Mosaic | ForeignOperator:
    """The operator itself if it describes its frame as ours do, or else a stand-in that does."""
    return physics if isinstance(physics, BlurOperator | Mosaic) else ForeignOperator(physics)
