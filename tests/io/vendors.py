"""Small files in the formats of instruments."""

import math
import struct
from pathlib import Path

import numpy as np
import tifffile
from pylibCZIrw import czi


def write_czi(path, scenes, first=0):
    with czi.create_czi(str(path)) as file:
        for scene, stack in enumerate(scenes):
            for z, c in np.ndindex(stack.shape[:2]):
                place = {
                    "location": (5000 * scene - 7, 3),
                    "plane": {"Z": first + z, "C": first + c, "T": first},
                }
                file.write(stack[z, c], scene=scene, **place)
        file.write_metadata(
            channel_names={0: "a", 1: "b"}, scale_x=1e-7, scale_y=2e-7, scale_z=3e-7
        )


def write_lif(path, edits=(), **scenes):
    """``(Z, C, Y, X)`` stacks, with two detectors in two passes. ``edits`` replace some text."""

    def text(value):
        return struct.pack("<BI", 0x2A, len(value)) + value.encode("utf-16-le")

    def scan(detector, laser):
        return (
            f'<ATLConfocalSettingDefinition Pinhole="{detector}e-4"><DetectorList><Detector '
            f'Channel="{detector}" IsActive="1" Name="PMT {detector}"/></DetectorList>'
            f'<LaserLineSetting LaserLine="{laser}" IntensityDev="2"/>'
            "</ATLConfocalSettingDefinition>"
        )

    elements, blocks = "", b""
    for name, stack in scenes.items():
        channels = (
            f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="12" Min="0" Max="4095" '
            f'NameOfMeasuredQuantity="" Unit="" LUTName="{colour}" IsLUTInverted="0" BitInc="0" '
            f'BytesInc="{i * stack.strides[1]}"/>'
            for i, colour in enumerate(["Green", "Red"])
        )
        sides = (
            f'<DimensionDescription DimID="{i}" NumberOfElements="{stack.shape[axis]}" Origin="0" '
            f'Length="{(stack.shape[axis] - 1) * i}e-7" Unit="m" BitInc="0" '
            f'BytesInc="{stack.strides[axis]}"/>'
            for i, axis in enumerate([3, 2, 0], 1)
        )
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{"".join(channels)}'
            f"</Channels><Dimensions>{''.join(sides)}</Dimensions></ImageDescription>"
            '<Attachment Name="HardwareSetting"><ATLConfocalSettingDefinition NumericalAperture='
            '"1.4"><MultiBand Channel="1" LeftWorld="500" RightWorld="540"/><MultiBand Channel="2" '
            'LeftWorld="600" RightWorld="700"/></ATLConfocalSettingDefinition>'
            "<LDM_Block_Sequential>"
            f"<LDM_Block_Sequential_List>{scan(2, 561)}{scan(1, 488)}</LDM_Block_Sequential_List>"
            f'</LDM_Block_Sequential></Attachment></Image></Data><Memory Size="{stack.nbytes}" '
            f'MemoryBlockID="{name}"/></Element>'
        )
        blocks += struct.pack("<IIBQ", 0x70, 0, 0x2A, stack.nbytes) + text(name) + stack.tobytes()
    for old, new in edits:
        assert old in elements
        elements = elements.replace(old, new)
    header = text(
        f'<LMSDataContainerHeader Version="2"><Element Name="all"><Children>{elements}</Children>'
        "</Element></LMSDataContainerHeader>"
    )
    Path(path).write_bytes(struct.pack("<II", 0x70, len(header)) + header + blocks)


def write_dng(path, counts, pattern, orientation=1, margin=0):
    tags = [
        (274, "H", 1, orientation),
        (33421, "H", 2, (math.isqrt(len(pattern)),) * 2),
        (33422, "B", len(pattern), ["RGB".index(colour) for colour in pattern]),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50714, "H", 1, 64),
        (50717, "H", 1, 4095),
        (50829, "I", 4, (margin, margin, *counts.shape)),
    ]
    tifffile.imwrite(path, counts, photometric="cfa", extratags=tags, metadata=None)
