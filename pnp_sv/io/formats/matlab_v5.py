"""The structure of a MAT file of version 5, as far as it must be checked before SciPy reads it.

SciPy does not check the type code of a data element, and a damaged one crashes the process. It also
unpacks a variable whole, however large it is. The layout is that of MathWorks' "MAT-File Format".
"""

import io
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

_HEADER_BYTES = 128
_MATRIX_TYPE, _COMPRESSED_TYPE = 14, 15
# These are the types of data element that hold integers, floats and Unicode text.
_VALUE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
# These classes of array hold cells, and text or numbers.
_CELL_CLASS, _VALUE_CLASSES = 1, {4, *range(6, 16)}
_COMPLEX_FLAG = 0x800


@dataclass(frozen=True)
class Variable:
    """The first bytes of a variable, unpacked. ``is_whole`` says whether they are all of it."""

    content: bytes
    byte_order: str
    is_whole: bool

    def check(self) -> None:
        """Refuse all but an array of real numbers or of text, and a cell array of such arrays."""
        stream = io.BytesIO(self.content)
        array_class, size = self._read_array(stream)
        for _ in range(size if array_class == _CELL_CLASS else 0):
            if self._read_array(stream)[0] == _CELL_CLASS:
                raise ValueError("its cell array holds other cell arrays; save one numeric array")

    def _read_array(self, stream: io.BytesIO) -> tuple[int | None, int]:
        """Return an array's class and size, and move on to its first cell or past its values."""
        element_type, length = self._unpack("II", stream)
        if element_type != _MATRIX_TYPE:
            raise ValueError("an array in it is damaged")
        if not length:
            return None, 0
        _, _, flags, _ = self._unpack("IIII", stream)
        _, _, dimensions = self._read_element(stream)
        self._read_element(stream)  # This is the array's name.
        shape = struct.unpack_from(f"{self.byte_order}{len(dimensions) // 4}i", dimensions)
        if len(shape) < 2 or min(shape) < 0:
            raise ValueError("the shape of an array in it is damaged")
        array_class = flags & 0xFF
        if array_class != _CELL_CLASS:
            if array_class not in _VALUE_CLASSES or flags & _COMPLEX_FLAG:
                raise ValueError("it holds complex, sparse or structured data; give real numbers")
            value_type, value_bytes, _ = self._read_element(stream)
            if value_type not in _VALUE_TYPES or value_bytes < math.prod(shape):
                raise ValueError("the values of an array in it are damaged")
        return array_class, math.prod(shape)

    def _read_element(self, stream: io.BytesIO) -> tuple[int, int, bytes]:
        """Return a data element's type, its stated length, and as much of it as was read."""
        (tag,) = self._unpack("I", stream)
        if short_length := tag >> 16:  # An element of up to 4 bytes has a short form.
            return tag & 0xFFFF, short_length, stream.read(4)[:short_length]
        (length,) = self._unpack("I", stream)
        return tag, length, stream.read(length + -length % 8)[:length]

    def _unpack(self, layout: str, stream: io.BytesIO) -> tuple[int, ...]:
        return struct.unpack(self.byte_order + layout, stream.read(4 * len(layout)))


def read_variable(path: Path, position: int, max_bytes: int) -> Variable:
    """Read up to about ``max_bytes`` of the variable at this ``position`` among the file's."""
    with path.open("rb") as file:
        byte_order = "<" if file.read(_HEADER_BYTES).endswith(b"IM") else ">"
        length = 0
        for _ in range(position + 1):
            file.seek(length, io.SEEK_CUR)
            tag = file.read(8)
            element_type, length = struct.unpack(byte_order + "II", tag)
        if element_type != _COMPRESSED_TYPE:
            content = tag + file.read(min(length, max_bytes))
            return Variable(content, byte_order, length <= max_bytes)
        # The unpacked size is not stored, so the variable is unpacked in small steps.
        decompressor = zlib.decompressobj()
        unpacked = bytearray()
        while len(unpacked) <= max_bytes and not decompressor.eof and (packed := file.read(2**14)):
            unpacked += decompressor.decompress(packed)
        return Variable(bytes(unpacked), byte_order, len(unpacked) <= max_bytes)
