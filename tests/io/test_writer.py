"""The writer protocol: the caller pushes planes, and the writer retains none."""

import gc
import io
import weakref

import numpy as np
import pytest
import tifffile

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.image import open_image, open_writer, write_image
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.io.registry import FORMATS

WRITABLE_FORMATS = [name for name, format in FORMATS.items() if not format.default_output_format]
STACK_FORMATS = ["tiff", "fits", "mrc", "nifti", "npy"]
STACK = np.arange(5 * 6 * 7, dtype=np.uint8).reshape(5, 6, 7)


def encode_imagej(pixels):
    tifffile.imwrite(stream := io.BytesIO(), pixels, imagej=True)
    return stream.getvalue()


@pytest.fixture
def stack_template():
    with open_image(encode_imagej(STACK)) as image:
        yield image


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_writer_releases_each_plane(format):
    source = encode_imagej(STACK if format in STACK_FORMATS else STACK[0])
    with open_image(source) as image, open_writer(io.BytesIO(), format, template=image) as writer:
        for index in range(image.n_planes):
            pixels = STACK[index].copy()
            reference = weakref.ref(pixels)
            writer.write_plane(Plane(pixels))
            del pixels
            assert reference() is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", STACK_FORMATS)
def test_nothing_is_written_after_an_error(stack_template, format):
    stream = io.BytesIO()
    with pytest.raises(KeyError), open_writer(stream, format, template=stack_template) as writer:
        for pixels in STACK[:3]:
            writer.write_plane(Plane(pixels))
        partial_content = stream.getvalue()
        raise KeyError
    del writer
    gc.collect()
    assert stream.getvalue() == partial_content


@pytest.mark.parametrize("format", STACK_FORMATS)
@pytest.mark.parametrize("n_planes", [0, 4, 6])
def test_plane_count_must_match_the_template(stack_template, format, n_planes):
    with pytest.raises(ValueError, match=f"expected 5 planes, got {n_planes}"):
        write_image(io.BytesIO(), format, [Plane(STACK[0])] * n_planes, template=stack_template)


def test_single_plane_format_rejects_a_stack(stack_template):
    with pytest.raises(InputError, match="a stack of 5 planes"):
        write_image(io.BytesIO(), "png", map(Plane, STACK), template=stack_template)
