"""Minimal CZI and LIF encoders, and a substitute for the `nd2` library's file class."""

import struct
from types import SimpleNamespace

import numpy as np

ND2_SIGNATURE = b"\xda\xce\xbe\x0a"
_CZI_PIXEL_TYPES = {("uint8", 2): 0, ("uint16", 2): 1, ("uint8", 3): 3}
_LIF_DIMENSION_IDS = {"X": 1, "Y": 2, "Z": 3, "T": 4, "λ": 5, "M": 10}


def encode_czi(subblocks, metadata="", file_part=0):
    """Return a CZI of (start coordinates, pixels) pairs, with the XML `metadata`."""

    def encode_segment(name, body):
        return struct.pack("<16sqq", name, len(body), len(body)) + body

    header_size, content, entries = 32 + 512, b"", b""
    for starts, pixels in subblocks:
        sizes = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        starts = {"X": 0, "Y": 0} | starts
        pixel_type = _CZI_PIXEL_TYPES[pixels.dtype.name, pixels.ndim]
        offset = header_size + len(content)
        entry = struct.pack("<2siqi10xi", b"DV", pixel_type, offset, file_part, len(starts))
        for axis, start in starts.items():
            size = sizes.get(axis, 1)
            entry += struct.pack("<4siifi", axis.encode(), start, size, 0, size)
        body = struct.pack("<8xq240s", pixels.nbytes, entry) + pixels.tobytes()
        content, entries = content + encode_segment(b"ZISRAWSUBBLOCK", body), entries + entry
    directory_offset = header_size + len(content)
    content += encode_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(subblocks)) + entries)
    metadata_offset = header_size + len(content)
    xml = f"<ImageDocument><Metadata>{metadata}</Metadata></ImageDocument>".encode()
    content += encode_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    header = struct.pack("<i48xqq444x", 1, directory_offset, metadata_offset)
    return encode_segment(b"ZISRAWFILE", header) + content


def encode_lif(images):
    """Return a LIF of (name, axes, array, SI step by axis) tuples. The axis C has dye names."""
    elements, blocks = "", b""
    for index, (name, axes, array, steps) in enumerate(images):
        strides = dict(zip(axes, array.strides, strict=True))
        sizes = dict(zip(axes, array.shape, strict=True))
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="{8 * array.itemsize}"'
            ' NameOfMeasuredQuantity="" Min="0" Max="1" Unit="" LUTName="" IsLUTInverted="0"'
            f' BytesInc="{channel * strides.get("C", 0)}" BitInc="0"><ChannelProperty>'
            f"<Key>DyeName</Key><Value>Dye {channel}</Value></ChannelProperty></ChannelDescription>"
            for channel in range(sizes.pop("C", 1))
        )
        dimensions = "".join(
            f'<DimensionDescription DimID="{_LIF_DIMENSION_IDS[axis]}" NumberOfElements="{size}"'
            f' Origin="{5e-7 * (axis == "λ")}" Length="{steps.get(axis, 0) * (size - 1)}" Unit="m"'
            f' BytesInc="{strides[axis]}" BitInc="0"/>'
            for axis, size in sizes.items()
        )
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{array.nbytes}" MemoryBlockID="{index}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 16, 0x2A, array.nbytes, 0x2A, 1)
        blocks += str(index).encode("utf-16-le") + array.tobytes()
    xml = (
        f'<LMSDataContainerHeader Version="2"><Element Name="Project"><Children>{elements}'
        "</Children></Element></LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml))
    return header + xml.encode("utf-16-le") + blocks


def create_nd2_class(axes, array, channel_names=(), loops=()):
    """Return a substitute for `nd2.ND2File` that opens any file as `array`, with 0.25 µm pixels."""
    frame_shape = [size for axis, size in zip(axes, array.shape, strict=True) if axis in "CYXS"]
    volume = SimpleNamespace(axesCalibration=(0.25, 0.25, 1), axesCalibrated=(True, True, False))
    channels = [
        SimpleNamespace(channel=SimpleNamespace(name=name), volume=volume) for name in channel_names
    ]
    return lambda stream: SimpleNamespace(
        sizes=dict(zip(axes, array.shape, strict=True)),
        dtype=array.dtype,
        components_per_channel=3 if "S" in axes else 1,
        metadata=SimpleNamespace(channels=channels),
        experiment=loops,
        read_frame=np.reshape(array, (-1, *frame_shape)).__getitem__,
    )
