"""One operator for all the images of a batch, as ``--save-psf`` asks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pnp_sv.digest import content_hash
from pnp_sv.io import Image, Metadata
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.channels import channel_count
from pnp_sv.pipeline.operators import OperatorSource


class _Reference(NamedTuple):
    """The shared operator, with the `_signature` and the metadata of the first image."""

    physics: BlurOperator
    signature: Any
    metadata: Metadata


class SharedOperator:
    """Gives every image the same operator, and refuses an image that would need another.

    The operator is ``build(*images)`` of the first of the ``samples`` and, for an estimate, of the
    others that are like it. Without samples, it is built from the first image that asks for it.

    Attributes:
        reference: None until the operator is built.
    """

    def __init__(
        self, source: OperatorSource, build: Callable[..., BlurOperator], samples: Sequence[Image]
    ) -> None:
        self._source = source
        self._build = build
        self.reference = self._build_reference(*samples) if samples else None

    def for_image(self, image: Image) -> BlurOperator:
        if self.reference is None:
            self.reference = self._build_reference(image)
        if self._signature(image) != self.reference.signature:
            raise ValueError(
                "--save-psf keeps one operator, and this image needs another: it differs from the "
                "rest in size, channels or optics; give it on its own"
            )
        return self.reference.physics

    def _build_reference(self, first: Image, *others: Image) -> _Reference:
        signature = self._signature(first)
        alike = []
        if self._source.settings.is_estimated:
            alike = [image for image in others if self._signature(image) == signature]
        return _Reference(self._build(first, *alike), signature, first.metadata)

    def _signature(self, image: Image) -> Any:
        """A value that is equal for images that can share an operator."""
        given = self._source.given_operator(image)
        blur = None if given is None else content_hash(given.arguments())
        layout = image.shape, channel_count(image), image.colours
        meta = image.metadata
        return blur, layout, meta.mosaic, meta.row_order, meta.z_direction
