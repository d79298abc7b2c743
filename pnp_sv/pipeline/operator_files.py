"""Saving an operator together with the orientation of the images that it belongs to."""

from pathlib import Path

from pnp_sv.io import Metadata
from pnp_sv.physics import BlurOperator


def check_operator_name(path: Path) -> None:
    if path.suffix.lower() != ".safetensors":
        raise ValueError(f"got the output {path}; an operator's name must end in .safetensors")


def save_operator(physics: BlurOperator, path: Path, metadata: Metadata) -> None:
    """Save an operator, and note in its report which way its images' rows and planes run.

    The operator can then be flipped for an image that runs the other way.
    """
    orientation = {}
    if metadata.row_order:
        orientation["row_order"] = metadata.row_order
    if metadata.z_direction and len(physics.shape) == 3:
        orientation["z_direction"] = metadata.z_direction
    physics.rebuild(physics.arguments() | {"report": physics.report | orientation}).save(path)
