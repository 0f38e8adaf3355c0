"""FITS, MRC, NIfTI and NumPy files, written and read back by their own libraries."""

import gzip
import io

import mrcfile
import nibabel
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from image_files import (
    assert_identical,
    create_cast_transform,
    encode_with_tifffile,
    generate_noise,
    halve_pixels,
    open_with_tifffile,
    read_first_plane,
    read_plane_grids,
    rewrite_file,
)

from ksvd_denoise.errors import InputError


def encode_with_astropy(*hdus, **options):
    fits.HDUList(list(hdus)).writeto(stream := io.BytesIO(), **options)
    return stream.getvalue()


def open_with_astropy(content, **options):
    hdus = fits.open(io.BytesIO(content), checksum=True, **options)
    hdus.verify("exception")
    return hdus


def encode_with_numpy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.fixture
def encode_with_mrcfile(tmp_path):
    def encode_with_mrcfile(array, edit_header=lambda file: None):
        with mrcfile.new(tmp_path / "in.mrc", array, overwrite=True) as file:
            edit_header(file)
        return (tmp_path / "in.mrc").read_bytes()

    return encode_with_mrcfile


@pytest.fixture
def read_with_mrcfile(tmp_path):
    def read_with_mrcfile(content):
        (tmp_path / "out.mrc").write_bytes(content)
        assert mrcfile.validate(tmp_path / "out.mrc")  # This checks the statistics too.
        with mrcfile.open(tmp_path / "out.mrc") as file:
            return file.data.copy(), file.header.copy(), file.voxel_size, file.extended_header

    return read_with_mrcfile


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_fits_keeps_every_type(dtype):
    pixels = generate_noise(2, 5, 7, dtype=dtype)
    content = encode_with_astropy(fits.PrimaryHDU(pixels.copy()))
    assert_identical(read_first_plane(content).pixels, pixels[0])
    assert (
        open_with_astropy(rewrite_file(content, transform=halve_pixels))[0].data.tolist()
        == (pixels // 2).tolist()
    )


def test_fits_keeps_tables_spectra_and_coordinates_around_its_images():
    wcs = WCS({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 83.6, "CDELT1": -1e-4})
    first, second, compressed = (
        generate_noise(6, 8, dtype="i2"),
        generate_noise(3, 4, 5, dtype="f4"),
        generate_noise(9, 7),
    )
    science = fits.ImageHDU(first, wcs.to_header(), name="SCI")
    science.header.update(OBJECT="0012", DATAMAX=1e9)
    table = fits.BinTableHDU(np.rec.fromarrays([[1.5, 2.5]], names="flux"), name="STARS")
    hdus = [science, table, fits.ImageHDU(second), fits.ImageHDU(np.arange(9.0))]
    content = encode_with_astropy(
        fits.PrimaryHDU(), *hdus, fits.CompImageHDU(compressed), checksum=True
    )
    assert read_plane_grids(content) == [([[0]], False), ([[1, 2, 3]], True), ([[4]], False)]
    result = open_with_astropy(rewrite_file(content, transform=halve_pixels))
    expected_by_hdu = {1: first // 2, 3: second // 2, 4: np.arange(9), 5: compressed // 2}
    for hdu_index, expected in expected_by_hdu.items():
        assert result[hdu_index].data.tolist() == expected.tolist()
    assert result["STARS"].data["flux"].tolist() == [1.5, 2.5]
    assert_identical(
        WCS(result["SCI"].header).all_pix2world([[3, 4]], 0), wcs.all_pix2world([[3, 4]], 0)
    )
    assert (result[1].header["OBJECT"], result[1].header["DATAMAX"]) == ("0012", first.max() // 2)
    assert "CHECKSUM" not in result[1].header


@pytest.mark.parametrize("dtype", ["i2", "u2", "u1", "f4"])
def test_scaled_fits_keeps_physical_values_in_any_dtype(dtype):
    hdu = fits.PrimaryHDU(np.int16([[1, 2], [7, 200]]))
    hdu.header.update(BSCALE=0.5, BZERO=10, BLANK=7)
    content = encode_with_astropy(hdu)
    assert read_first_plane(content).to_masked_array().tolist() == [[1, 2], [None, 200]]
    result = open_with_astropy(rewrite_file(content, transform=create_cast_transform(dtype)))[
        0
    ].data
    np.testing.assert_array_equal(result, [[10.5, 11], [np.nan, 110]])


def test_unsigned_fits_with_blank_becomes_float():
    hdu = fits.PrimaryHDU(np.uint16([[0, 40000]]))
    hdu.header["BLANK"] = -32768
    result = open_with_astropy(
        rewrite_file(encode_with_astropy(hdu), transform=create_cast_transform("f4"))
    )[0].data
    np.testing.assert_array_equal(result, [[np.nan, 40000]])


def test_fits_polarizations_have_separate_grids():
    hdu = fits.PrimaryHDU(generate_noise(2, 3, 4, 5))
    hdu.header.update(CTYPE3="FREQ", CTYPE4="STOKES")
    assert read_plane_grids(encode_with_astropy(hdu)) == [([[0, 1, 2]], True), ([[3, 4, 5]], True)]


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "u2", "f2", "<f4", ">f4"])
def test_mrc_keeps_its_headers_and_gets_new_statistics(
    encode_with_mrcfile, read_with_mrcfile, dtype
):
    pixels = generate_noise(3, 5, 7, dtype="i1").clip(0).astype(dtype)

    def set_calibration(file):
        file.voxel_size, file.header.origin, file.header.exttyp = (1.5, 2, 4), (7, 8, 9), b"CCP4"
        file.set_extended_header(np.frombuffer(b"X,  Y,  Z".ljust(80), "V1"))

    content = encode_with_mrcfile(pixels, set_calibration)
    assert read_plane_grids(content) == [([[0, 1, 2]], True)]
    data, header, voxel, extended = read_with_mrcfile(rewrite_file(content, transform=halve_pixels))
    assert_identical(data, (pixels // 2).astype(dtype))
    assert (voxel.tolist(), header.origin.tolist()) == ((1.5, 2, 4), (7, 8, 9))
    assert extended.tobytes().startswith(b"X,  Y,  Z")


@pytest.mark.parametrize(("dtype", "stored"), [("f4", "f4"), ("u2", "u2"), ("u1", "u2")])
def test_mrc_image_stack_in_another_type(encode_with_mrcfile, read_with_mrcfile, dtype, stored):
    content = encode_with_mrcfile(
        generate_noise(2, 5, 7).astype("i2"), lambda file: file.set_image_stack()
    )
    assert read_plane_grids(content) == [([[0], [1]], True)]
    data, *_ = read_with_mrcfile(rewrite_file(content, transform=create_cast_transform(dtype)))
    assert_identical(data, generate_noise(2, 5, 7).astype(stored))


def test_imod_bytes_are_unsigned(encode_with_mrcfile):
    content = bytearray(encode_with_mrcfile(np.int8([[-56, 5]])))
    content[152:156] = b"IMOD"
    assert read_first_plane(bytes(content)).pixels.tolist() == [[200, 5]]
    assert rewrite_file(bytes(content), transform=halve_pixels)[1024:] == bytes([100, 2])


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(("order", "dtype"), [("<", "i2"), (">", "i2"), ("<", "f4"), (">", "u1")])
def test_nifti_keeps_geometry_scaling_and_extensions(image_class, order, dtype):
    voxels, affine = generate_noise(7, 5, 3, 2).astype("i2"), np.diag([-2, 3, 4, 1.0])
    scan = image_class(voxels, affine, image_class.header_class(endianness=order), dtype="i2")
    scan.header.set_slope_inter(0.5, 10)
    scan.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"two runs"))
    content = gzip.compress(scan.to_bytes())
    assert read_plane_grids(content) == [([[0, 1, 2], [3, 4, 5]], True)]
    result = image_class.from_bytes(
        rewrite_file(
            content, transform=lambda plane: create_cast_transform(dtype)(halve_pixels(plane))
        )
    )
    assert result.get_data_dtype() == order + dtype
    assert_identical(result.get_fdata(), voxels // 2 * 0.5 + 10)
    assert_identical(result.affine, affine)
    assert result.header.extensions[0].get_content() == b"two runs"


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3), (2, 5, 7), (2, 3, 5, 7, 3)])
@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda a: a.astype(">i2")])
def test_npy_keeps_its_shape(shape, stored):
    pixels = generate_noise(*shape, dtype="i2")
    content = encode_with_numpy(stored(pixels))
    assert_identical(
        np.load(io.BytesIO(rewrite_file(content, transform=halve_pixels))), pixels // 2
    )
    [([row], is_declared)] = read_plane_grids(content)
    assert (row, is_declared) == (sorted(row), False)


def test_time_and_depth_axes_are_copied_between_formats(read_with_mrcfile):
    pixels = generate_noise(2, 3, 5, 7, dtype="u2")
    content = encode_with_tifffile(pixels, imagej=True, metadata={"axes": "TZYX"})
    assert_identical(np.load(io.BytesIO(rewrite_file(content, "npy"))), pixels)
    assert_identical(read_with_mrcfile(rewrite_file(content, "mrc"))[0], pixels.reshape(6, 5, 7))
    assert_identical(open_with_astropy(content := rewrite_file(content, "fits"))[0].data, pixels)
    scan = nibabel.Nifti1Image.from_bytes(content := rewrite_file(content, "nifti"))
    assert_identical(np.asarray(scan.dataobj), pixels.T)
    series = open_with_tifffile(rewrite_file(content, "tiff")).series[0]
    assert series.axes == "TZYX"
    assert_identical(series.asarray(), pixels)


@pytest.mark.parametrize("format", ["fits", "mrc", "nifti", "npy"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
def test_truncated_or_oversized_file_is_rejected(format, compress, capfd):
    content = compress(
        rewrite_file(encode_with_numpy(generate_noise(2, 36, 40, dtype="u2")), format)
    )
    for length in np.linspace(400, len(content) - 1, 8, dtype=int):
        with pytest.raises(InputError, match="truncated"):
            read_first_plane(content[:length])
    with pytest.raises(InputError, match="40×36 pixels exceeds max_pixels"):
        read_first_plane(content, max_pixels=100)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("expected_message", "content"),
    [
        ("object values", encode_with_numpy(np.full((5, 5), None))),
        ("complex64 values", nibabel.Nifti1Image(np.ones((5, 5), "c8"), np.eye(4)).to_bytes()),
        ("at least 2 dimensions", encode_with_numpy(np.ones(5))),
        ("empty", encode_with_numpy(np.ones((0, 5, 5)))),
        (
            "planes are over the limit",
            encode_with_numpy(np.ones((9, 5, 5))).replace(
                b"(9, 5, 5), }      ", b"(9999999, 5, 5), }"
            ),
        ),
        ("contains no image", encode_with_astropy(fits.PrimaryHDU())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_image_array_is_rejected(expected_message, content):
    with pytest.raises(InputError, match=expected_message):
        read_first_plane(content)


def test_extensions_of_different_sizes_require_fits_or_tiff():
    content = encode_with_astropy(
        fits.PrimaryHDU(generate_noise(4, 5)), fits.ImageHDU(generate_noise(6, 5))
    )
    assert [page.shape for page in open_with_tifffile(rewrite_file(content, "tiff")).pages] == [
        (4, 5),
        (6, 5),
    ]
    with pytest.raises(InputError, match="NumPy cannot store planes of different sizes"):
        rewrite_file(content, "npy")
