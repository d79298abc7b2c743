"""One operator for all the images of a batch, kept in a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pnp_sv.digest import content_hash
from pnp_sv.io import Image, Metadata
from pnp_sv.physics import BlurOperator, load_physics
from pnp_sv.pipeline.batch import Batch
from pnp_sv.pipeline.channels import channel_count
from pnp_sv.pipeline.estimation import MOST_FRAMES, spread
from pnp_sv.pipeline.operators import OperatorSource


def check_operator_name(path: Path) -> None:
    if path.suffix.lower() != ".safetensors":
        raise ValueError(f"got the output {path}; an operator's name must end in .safetensors")


def save_operator(physics: BlurOperator, path: Path, frames: Metadata) -> None:
    """With the order of its ``frames``' rows and planes, so that it can be turned for others."""
    order = {"row_order": frames.row_order} if frames.row_order else {}
    if frames.z_direction and len(physics.shape) == 3:
        order["z_direction"] = frames.z_direction
    physics.rebuild(physics.arguments() | {"report": physics.report | order}).save(path)


@contextmanager
def keeping(
    file: Path,
    batch: Batch,
    source: OperatorSource,
    read: Callable[[Path], Image],
    build: Callable[..., BlurOperator],
) -> Iterator[Callable[[Image], BlurOperator]]:
    """Yields the function from an image to that operator, which is saved at the end.

    It is ``build(*images)`` of a few images from all through the batch. The first of them sets
    their kind, and an image of another kind is refused.
    """
    picks = spread([job.source for job in batch.jobs], MOST_FRAMES)
    found: list[tuple[Any, Image, BlurOperator]] = []

    def kind(image: Image) -> Any:
        meta, physics = image.metadata, source.stated(image)
        blur = physics and content_hash(physics.arguments())
        layout = image.shape, channel_count(image), image.colours
        return blur, layout, meta.mosaic, meta.row_order, meta.z_direction

    def settle(first: Image, *others: Image) -> None:
        own = kind(first)
        alike = [image for image in others if source.estimates and kind(image) == own]
        found.append((own, first, load_physics(file) if saved else build(first, *alike)))

    def operator(image: Image) -> BlurOperator:
        if not found:
            settle(image)
        if kind(image) != found[0][0]:
            raise ValueError(
                "--save-psf keeps one operator, and this image needs another: it differs from the "
                "rest in size, channels or optics; give it on its own"
            )
        return found[0][2]

    with batch.sharing(file, picks, decides=source.estimates) as saved:
        images = []
        for path in picks:
            with suppress(ValueError, OSError):  # Its own job will say what is wrong with it.
                source.stated(image := read(path))
                images.append(image)
        if images:
            settle(*images)
        yield operator
        if found and not saved and batch.count["failed"] < len(batch.jobs):
            save_operator(found[0][2], file, found[0][1].metadata)
