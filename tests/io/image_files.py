"""Helpers that encode test files with other libraries, and pass them through `ksvd_denoise.io`."""

import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import tifffile
from PIL import Image

from ksvd_denoise.io.image import check_format_supports, open_image, write_image


def generate_noise(*shape, dtype="uint8"):
    """Return reproducible random values: normal for floats, the full range for integers."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def encode_with_pillow(image, format, **options):
    """Return the file content for `image`, an array or a Pillow image."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def encode_with_tifffile(pixels, **options):
    tifffile.imwrite(stream := io.BytesIO(), pixels, **options)
    return stream.getvalue()


def create_palette_image(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def encode_png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def assemble_png(width, height, bit_depth, colour_type, rows, *extra_chunks):
    """Return a PNG of unfiltered `rows`, with the (name, body) `extra_chunks` before them."""
    header = struct.pack(">IIBB3x", width, height, bit_depth, colour_type)
    pixel_data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [(b"IHDR", header), *extra_chunks, (b"IDAT", pixel_data), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks)


def open_with_pillow(content):
    return Image.open(io.BytesIO(content))


def open_with_tifffile(content):
    return tifffile.TiffFile(io.BytesIO(content))


def read_first_plane(source, **options):
    with open_image(source, **options) as image:
        return image.read_plane(0)


def rewrite_file(source, format=None, transform=lambda plane: plane, **options):
    """Read and write `source` as the command does, with `transform` instead of the denoiser."""
    with open_image(source) as image:
        format = format or image.format
        check_format_supports(image, format)
        planes = (transform(image.read_plane(index)) for index in range(image.n_planes))
        write_image(stream := io.BytesIO(), format, planes, template=image, **options)
    return stream.getvalue()


def assert_identical(actual, expected):
    """Assert that the shapes, dtypes and values are equal."""
    np.testing.assert_array_equal(actual, expected, strict=True)


def create_cast_transform(dtype):
    """Return a `transform` for `rewrite_file` that casts the pixels to `dtype`."""
    return lambda plane: replace(plane, pixels=plane.pixels.astype(dtype))


def halve_pixels(plane):
    return replace(plane, pixels=plane.pixels // 2)


def read_plane_grids(content):
    """Return each `PlaneGrid` of the file as (nested list of indices, is_declared)."""
    with open_image(content) as image:
        return [(grid.indices.tolist(), grid.is_declared) for grid in image.get_plane_grids()]
