"""Fit and print `ERROR_PARAMETERS` and `MIN_ERROR_RATIO`, for `restoration/compression.py`."""

import io
from typing import NamedTuple

import click
import numpy as np
from scipy.optimize import minimize

from ksvd_denoise import denoise
from ksvd_denoise.io.image import open_image
from ksvd_denoise.io.quantization import JPEG_BLOCK_SIZE, QuantizationTable
from ksvd_denoise.noise.bands import PATCH_SCALE_BANDS, average_bands, compute_dct, view_as_blocks
from ksvd_denoise.restoration.compression import (
    ErrorParameters,
    create_compression_model,
    get_luma_amplitude,
)
from tools.simulate.subjects import load_photographs

IMAGE_SIZE = 112
QUALITY_RANGE = 10, 95
# In dB. The objective is a soft minimum of this width, so that a loss outweighs an equal gain.
SOFT_MINIMUM_WIDTH = 0.5
INITIAL_PARAMETERS = ErrorParameters(5.0, 3.0, 0.4, 0.8, 1.2, 1.0)
INITIAL_LOG_STEP = 0.3
BOUND_QUANTILE = 0.25


class Example(NamedTuple):
    """A crop of a photograph, (height, width, n_channels), before and after compression."""

    clean: np.ndarray
    decoded: np.ndarray
    tables: list[QuantizationTable]


def create_example(rng, photograph):
    """Return a random crop of `photograph`, in grey or colour, at a random quality."""
    left, top = (int(rng.integers(length - IMAGE_SIZE + 1)) for length in photograph.size)
    crop = photograph.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE))
    crop = crop.convert("L" if rng.random() < 0.35 else "RGB")
    stream = io.BytesIO()
    subsampling = "4:2:0" if rng.random() < 0.7 else "4:4:4"
    crop.save(stream, "JPEG", quality=int(rng.integers(*QUALITY_RANGE)), subsampling=subsampling)
    with open_image(stream.getvalue()) as reader:
        decoded = np.atleast_3d(reader.read_plane(0).pixels)
        return Example(np.atleast_3d(crop).astype(float), decoded, reader.get_quantization_tables())


def create_model(example, parameters):
    """Return the noise model that the tables of `example` imply."""
    n_channels = len(example.tables)
    value_ranges = np.array([[0.0, 255.0]] * n_channels)
    return create_compression_model(
        value_ranges, example.tables, is_colour=n_channels == 3, parameters=parameters
    )


def measure_error_ratio(example, parameters):
    """Return the actual luma error at the scale of a patch, divided by the model's."""
    errors = (example.decoded - example.clean).mean(axis=2)
    errors = np.roll(errors, JPEG_BLOCK_SIZE // 2, axis=(0, 1))  # Blocks then span the JPEG grid.
    powers = average_bands(compute_dct(view_as_blocks(errors)) ** 2)[..., PATCH_SCALE_BANDS]
    return np.sqrt(powers.mean()) / get_luma_amplitude(create_model(example, parameters))


def measure_gain(example, parameters):
    """Return the PSNR in dB that denoising `example` gains with only the compression error."""
    clean, decoded, _ = example
    model = create_model(example, parameters)
    result = denoise(decoded, noise=model, channel_axis=-1, hot_pixels="keep")
    # The variance of rounding keeps the ratio finite for a constant crop.
    before, after = (np.mean((image - clean) ** 2) + 1 / 12 for image in (decoded, result))
    return 10 * np.log10(before / after)


def fit_error_parameters(examples, n_evaluations):
    """Return the `ErrorParameters` that maximize the soft minimum of the gain, and the gains."""

    def measure_gains(log_parameters):
        """Return the gain of each example for the logarithms of the parameters."""
        parameters = ErrorParameters(*np.exp(log_parameters))
        return np.array([measure_gain(example, parameters) for example in examples])

    def compute_loss(log_parameters):
        """Return the negative soft minimum of the gains."""
        terms = np.exp(-measure_gains(log_parameters) / SOFT_MINIMUM_WIDTH)
        return SOFT_MINIMUM_WIDTH * np.log(terms.mean())

    start = np.log(INITIAL_PARAMETERS)
    simplex = np.vstack([start, start + INITIAL_LOG_STEP * np.eye(len(start))])
    options = {"initial_simplex": simplex, "maxfev": n_evaluations}
    best = minimize(compute_loss, start, method="Nelder-Mead", options=options).x
    return ErrorParameters(*np.exp(best).round(2).tolist()), measure_gains(best)


@click.command()
@click.argument(
    "directories", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False)
)
@click.option("--evaluations", "n_evaluations", default=70, help="Evaluations of the objective.")
def main(directories, n_evaluations):
    """Fit to one crop of each PNG file in DIRECTORIES."""
    rng = np.random.default_rng(0)
    examples = [create_example(rng, photograph) for photograph in load_photographs(directories)]
    parameters, gains = fit_error_parameters(examples, n_evaluations)
    ratios = [measure_error_ratio(example, parameters) for example in examples]
    print(f"MIN_ERROR_RATIO = {np.quantile(ratios, BOUND_QUANTILE):.2f}")
    print(f"ERROR_PARAMETERS = {parameters}")
    print(f"gain: mean {gains.mean():.2f} dB, minimum {gains.min():.2f} dB")


if __name__ == "__main__":
    main()
