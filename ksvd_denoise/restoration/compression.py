"""The error that JPEG compression leaves, as a lower bound on the noise estimate.

A DCT coefficient that is much larger than its quantization step has a uniform error, and one that
is much smaller is lost, so that its error is its amplitude. The tables of a file therefore give
the error of every coefficient, which is converted to the bands and channels of a `NoiseModel`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ksvd_denoise.arrays.channels import can_be_colour, has_variation
from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import Float64Array
from ksvd_denoise.io.quantization import JPEG_BLOCK_SIZE, QuantizationTable
from ksvd_denoise.noise.bands import (
    BAND_FRACTIONS,
    BLOCK_SIZE,
    DCT_BASIS,
    PATCH_SCALE_BANDS,
    average_bands,
)
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.options import Channels

# In levels of 8 bits. A smaller luma error cannot be reduced in a result that is rounded to them.
MIN_LUMA_ERROR = 1.0
# From ITU-T T.871. The columns are Y, Cb and Cr.
_YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])


class ErrorParameters(NamedTuple):
    """The constants that relate a coefficient's error to its quantization step.

    A lost coefficient has the error `amplitude * step**step_exponent / (1 + frequency)**decay`.
    The resulting standard deviation is multiplied by `factor`.
    """

    luma_amplitude: float
    chroma_amplitude: float
    step_exponent: float
    decay: float
    luma_factor: float
    chroma_factor: float


# Three in four photographs have at least this fraction of the error that their tables imply, so a
# lower estimate has missed it. Both constants are from tools/fit_jpeg.py.
MIN_ERROR_RATIO = 0.49
ERROR_PARAMETERS = ErrorParameters(
    luma_amplitude=5.32,
    chroma_amplitude=2.31,
    step_exponent=0.53,
    decay=0.92,
    luma_factor=1.05,
    chroma_factor=0.71,
)


def apply_compression_bound(
    estimate: NoiseModel,
    plane: Stack,
    tables: Sequence[QuantizationTable],
    channels: Channels | None,
) -> NoiseModel:
    """Return the noise `estimate` of `plane`, or the model of its `tables` if it is too low.

    An estimate that reaches the bound already includes the compression error, and is kept whole:
    raising single bands of its spectrum makes the networks remove less camera noise.
    """
    if not tables or max(plane.size) <= JPEG_BLOCK_SIZE:
        return estimate
    if not any(map(has_variation, sample := plane.read_sample()[0])):
        return estimate
    has_chroma = can_be_colour(sample)  # Grey that is stored as YCbCr has no chroma error.
    model = create_compression_model(
        estimate.levels[:, [0, -1]],
        tables if has_chroma else tables[:1],
        is_colour=has_chroma and channels != "separate",
    )
    if not model.sigma or get_luma_amplitude(estimate) >= MIN_ERROR_RATIO * get_luma_amplitude(
        model
    ):
        return estimate
    return replace(model, has_impulses=estimate.has_impulses)


def create_compression_model(
    value_ranges: Float64Array,
    tables: Sequence[QuantizationTable],
    *,
    is_colour: bool,
    parameters: ErrorParameters = ERROR_PARAMETERS,
) -> NoiseModel:
    """Return the typical error of a photograph with these `tables`, of Y or of Y, Cb and Cr.

    `value_ranges` has shape (n_channels, 2). The sigma is 0 below `MIN_LUMA_ERROR`.
    """
    model = NoiseModel.from_sigma(value_ranges, 0, is_colour=is_colour)
    component_powers = _compute_component_powers(tables, parameters)
    if component_powers[0] @ BAND_FRACTIONS < MIN_LUMA_ERROR**2:
        return model
    mixing = _YCBCR_TO_RGB[: len(value_ranges), : len(tables)]
    powers = (RGB_TO_OPPONENT @ mixing if is_colour else mixing) ** 2 @ component_powers
    variances = powers @ BAND_FRACTIONS
    sigmas = np.sqrt(np.full(3, variances.mean()) if is_colour else variances)
    return replace(
        model,
        sigmas=model.sigmas + sigmas[:, None],
        channel_sigmas=sigmas,
        spectrum=np.sqrt(powers) / sigmas[:, None],
    )


def get_luma_amplitude(model: NoiseModel) -> float:
    """Return the noise at the scale of a patch: in the mean of RGB, or in the noisiest channel."""
    amplitudes = np.sqrt(np.mean(model.spectrum[:, PATCH_SCALE_BANDS] ** 2, axis=1))
    if model.is_colour:
        return float(model.sigma * amplitudes[0] / np.sqrt(3))
    return float(np.max(model.channel_sigmas * amplitudes))


def _compute_component_powers(
    tables: Sequence[QuantizationTable], parameters: ErrorParameters
) -> Float64Array:
    """Return the power of the error of each component in each band, (n_components, N_BANDS)."""
    frequencies = np.hypot(*np.indices((JPEG_BLOCK_SIZE, JPEG_BLOCK_SIZE)))
    powers = []
    for index, (steps, subsampling) in enumerate(tables):
        amplitude = parameters.chroma_amplitude if index else parameters.luma_amplitude
        factor = parameters.chroma_factor if index else parameters.luma_factor
        lost = amplitude * steps**parameters.step_exponent / (1 + frequencies) ** parameters.decay
        variances = factor**2 / (12 / steps**2 + 1 / lost**2)
        y_transfer, x_transfer = map(_compute_power_transfer, subsampling)
        powers.append(average_bands(y_transfer.T @ variances @ x_transfer))
    return np.array(powers, float)


def _compute_power_transfer(subsampling: int) -> Float64Array:
    """Return the power that each 1-D JPEG coefficient gives each coefficient of a noise block.

    The result has shape (8, BLOCK_SIZE). It is the mean over all offsets between the two grids.
    """
    indices = np.arange(JPEG_BLOCK_SIZE)
    cosines = np.cos(np.outer(indices, indices + 0.5) * np.pi / JPEG_BLOCK_SIZE)
    basis = (cosines / np.linalg.norm(cosines, axis=1, keepdims=True)).repeat(subsampling, axis=1)
    padded = np.pad(basis, [(0, 0), (BLOCK_SIZE - 1, BLOCK_SIZE - 1)])
    coefficients = sliding_window_view(padded, BLOCK_SIZE, axis=1) @ DCT_BASIS.T
    return np.asarray((coefficients**2).sum(axis=1) / basis.shape[1])
