"""JPEG files: their quantization tables, the error that these imply, and when they are copied."""

import io
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from ksvd_denoise import NoiseModel, denoise, denoise_file
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.io.image import open_image
from ksvd_denoise.io.quantization import QuantizationTable
from ksvd_denoise.restoration.compression import (
    ERROR_PARAMETERS,
    apply_compression_bound,
    create_compression_model,
)

PHOTOGRAPH = Image.fromarray(skimage.data.astronaut()).reduce(4)  # This averages out its noise.
# With these, every coefficient has the uniform error of its step.
UNIFORM_ERROR = ERROR_PARAMETERS._replace(
    luma_amplitude=1e9, chroma_amplitude=1e9, luma_factor=1, chroma_factor=1
)


def read_tables(image, **options):
    """Return the quantization tables that are read from `image`, saved as JPEG with `options`."""
    stream = io.BytesIO()
    image.save(stream, "JPEG", **options)
    with open_image(stream.getvalue()) as reader:
        return reader.get_quantization_tables()


@pytest.mark.parametrize("first_step", [1, 250])  # The second needs 16 bits.
@pytest.mark.parametrize(("name", "subsampling"), [("4:2:2", (1, 2)), ("4:2:0", (2, 2))])
def test_tables_are_read_in_frequency_order(first_step, name, subsampling):
    steps = first_step + np.arange(128).reshape(2, 64)
    tables = read_tables(PHOTOGRAPH, qtables=steps.tolist(), subsampling=name)
    np.testing.assert_array_equal([table.steps.ravel() for table in tables], steps[[0, 1, 1]])
    assert [table.subsampling for table in tables] == [(1, 1), subsampling, subsampling]


def test_rgb_and_cmyk_components_have_no_tables():
    assert read_tables(PHOTOGRAPH, keep_rgb=True) == read_tables(PHOTOGRAPH.convert("CMYK")) == []


@pytest.mark.parametrize("n_channels", [1, 3])
def test_equal_steps_give_white_noise_of_the_uniform_variance(n_channels):
    table = QuantizationTable(np.full((8, 8), 10 * 12**0.5), (1, 1))
    value_ranges = np.array([[0.0, 255.0]] * n_channels)
    model = create_compression_model(
        value_ranges, [table], is_colour=n_channels == 3, parameters=UNIFORM_ERROR
    )
    np.testing.assert_allclose(model.sigmas, 10, rtol=1e-5)
    np.testing.assert_allclose(model.spectrum[0], n_channels**0.5, rtol=1e-5)
    np.testing.assert_allclose(model.spectrum[1:], 0, atol=1e-5)


@pytest.mark.parametrize(
    ("sigma", "quality", "is_kept"), [(1, 20, False), (9, 20, True), (0, 99, True)]
)
def test_estimate_is_replaced_only_below_the_bound(sigma, quality, is_kept):
    grey = PHOTOGRAPH.convert("L")
    estimate = NoiseModel.from_sigma(np.array([[0.0, 255.0]]), sigma)
    plane, tables = Stack(np.array(grey)[None, None]), read_tables(grey, quality=quality)
    model = apply_compression_bound(estimate, plane, tables, None)
    assert (model is estimate) == is_kept and model.sigma >= sigma


@pytest.mark.parametrize("quality", [20, 60, 90])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_artifacts_are_reduced_by_default(compute_psnr, mode, quality):
    PHOTOGRAPH.convert(mode).save("truth.png")
    PHOTOGRAPH.convert(mode).save("in.jpg", quality=quality)
    denoise_file("in.jpg", "out.png")
    assert compute_psnr("out.png", "truth.png") > compute_psnr("in.jpg", "truth.png") + 0.6


def test_grey_that_is_stored_as_colour_stays_grey(compute_psnr, read_pixels):
    grey = PHOTOGRAPH.convert("L").convert("RGB")
    grey.save("truth.png")
    grey.save("in.jpg", quality=40)
    denoise_file("in.jpg", "out.png")
    assert not np.ptp(read_pixels("out.png"), axis=2).any()
    assert compute_psnr("out.png", "truth.png") > compute_psnr("in.jpg", "truth.png") + 0.8


def test_noise_command_reports_the_model_that_denoising_uses(run_cli, read_pixels):
    PHOTOGRAPH.save("in.jpg", quality=30)
    model = NoiseModel.from_dict(run_cli("noise in.jpg --json").records[0])
    assert denoise_file("in.jpg", "out.png", hot_pixels="keep")["sigma"] == model.sigma > 0
    expected = denoise(read_pixels("in.jpg"), channel_axis=-1, noise=model, hot_pixels="keep")
    np.testing.assert_array_equal(read_pixels("out.png"), expected)


def test_given_sigma_is_not_raised():
    PHOTOGRAPH.save("in.jpg", quality=10)
    assert denoise_file("in.jpg", "out.png", sigma=1)["sigma"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "is_copy"),
    [({"sigma": 1}, True), ({"sigma": 1, "quality": 95}, False), ({"sigma": 20}, False)],
)
def test_negligible_change_copies_the_file(options, is_copy):
    PHOTOGRAPH.save("in.jpg", quality=98)
    record = denoise_file("in.jpg", "out.jpg", **options)
    assert (Path("out.jpg").read_bytes() == Path("in.jpg").read_bytes()) == is_copy
    assert record.get("note", "").startswith("copied") == is_copy


def test_removal_of_one_hot_pixel_is_not_negligible(read_pixels):
    image = np.random.default_rng(0).normal(60, 3, (256, 256))
    image[100, 100] = 255
    Image.fromarray(np.uint8(image)).save("in.jpg", quality=98)
    denoise_file("in.jpg", "out.jpg", sigma=0, hot_pixels="remove")
    assert read_pixels("out.jpg")[100, 100] < 100
