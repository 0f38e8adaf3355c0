"""The eight flips and rotations of an image."""

from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.noise.bands import N_BANDS, N_RINGS
from ksvd_denoise.stages.base import StageInput


class DihedralTransform(NamedTuple):
    """Optional flips of the last two axes, then an optional transposition.

    Attributes
    ----------
    y_step, x_step : {1, -1}
        Slice step of the rows and of the columns; -1 flips that axis.
    is_transposed : bool
        Whether the two axes are swapped after the flips.
    """

    y_step: int = 1
    x_step: int = 1
    is_transposed: bool = False

    def transform_image(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return a transformed view of `image`."""
        image = image[..., :: self.y_step, :: self.x_step]
        return image.swapaxes(-1, -2) if self.is_transposed else image

    def undo_transform(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return a view of `image` with the inverse of `transform_image` applied."""
        image = image.swapaxes(-1, -2) if self.is_transposed else image
        return image[..., :: self.y_step, :: self.x_step]

    def transform_spectrum(self, spectrum: FloatArray) -> FloatArray:
        """Return the spectrum of the transformed noise: transposing swaps the two stripe bands."""
        bands = [*range(N_RINGS), N_RINGS + self.is_transposed, N_RINGS + 1 - self.is_transposed]
        return spectrum.reshape(-1, N_BANDS)[:, bands].reshape(spectrum.shape)

    def transform_input(self, stage_input: StageInput) -> StageInput:
        """Return `stage_input` with its stacks and its spectrum transformed."""
        transformed = stage_input.map_stacks(self.transform_image)
        return replace(transformed, spectrum=self.transform_spectrum(stage_input.spectrum))
