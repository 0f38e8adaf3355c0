"""The K-SVD estimate over a dictionary of the image's own subject.

Such a dictionary has an atom for a whole letter or cell at each offset, but seldom for all of them.
Of the many patches that cover a pixel, a few are therefore explained by a single atom, and the
average relies on those.
"""

import math
from dataclasses import dataclass

import numpy as np

from ksvd_denoise.arrays.filters import compute_aligned_mean, downsample
from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.dictionaries.subject_rule import (
    COST_EXPONENT,
    MAX_MISFIT,
    MAX_SUBJECT_ATOMS,
    compute_costs,
    compute_min_reduction,
)
from ksvd_denoise.patches.coding import CLASSIC_TOLERANCE_MARGIN, CodedPatches, code_patches
from ksvd_denoise.stages.base import Estimate, StageInput, SubjectCoding
from ksvd_denoise.stages.sparse_coding import CodingSpace, pack_dictionary

MAX_REFINEMENT = 4  # In standard deviations. Gaussian noise exceeds it in one pixel of 30,000.


@dataclass(frozen=True)
class SubjectCodingStage:
    """Code each patch with the atoms that stand out from the noise, and average by the fit.

    The stage also sets `Estimate.coding`. Its conditioning channels are the logarithms of the local
    cost, of 1 plus the local number of atoms, of the stride and of the patch size.

    Attributes
    ----------
    dictionary : Dictionary
        The atoms.
    stride : int
        Distance between patches, in pixels.
    max_atoms : int
        Maximum number of atoms per patch.
    tolerance_margin : float, optional
        If given, coding stops at this error bound instead; see `CodingSpace.extract_signals`.
    """

    dictionary: Dictionary
    stride: int = 1
    max_atoms: int = MAX_SUBJECT_ATOMS
    tolerance_margin: float | None = None

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return the average of the coded patches, which does not depend on `estimate`."""
        dictionary = self.dictionary
        space = CodingSpace.from_input(stage_input, dictionary.n_channels, dictionary.patch_shape)
        patch_height, patch_width = dictionary.patch_shape
        # At the centre of each patch: 1, its weight and its number of atoms
        statistics = np.zeros((len(space.image), 3, *space.image.shape[2:]), np.float32)

        def approximate_patches(corners: IntArray) -> tuple[FloatArray, FloatArray]:
            """Return the estimate and the weight of each patch at `corners`."""
            (patches, counts, _), costs = self._fit_patches(space, corners)
            weights = costs**-COST_EXPONENT
            planes, rows, columns = np.add(corners, (0, patch_height // 2, patch_width // 2)).T
            for channel, values in enumerate((np.ones_like(counts), weights, counts)):
                statistics[planes, channel, rows, columns] = values
            return patches, weights

        image = space.average_approximations(approximate_patches, self.stride)
        result = estimate.push_image(image)
        conditioning = self._build_conditioning(stage_input, statistics)
        return result._replace(coding=SubjectCoding(result.image, conditioning))

    def _fit_patches(
        self, space: CodingSpace, corners: IntArray
    ) -> tuple[CodedPatches, FloatArray]:
        """Code the patches of `space` at `corners`, and return them with their costs."""
        length, power = self.dictionary.atoms.shape[1], space.noise_power
        margin = self.tolerance_margin
        signals = space.extract_signals(
            corners, CLASSIC_TOLERANCE_MARGIN if margin is None else margin
        )
        min_reductions = signals.variances * compute_min_reduction(self.dictionary)
        atoms = pack_dictionary(self.dictionary, False)
        coded = code_patches(
            signals, atoms, self.max_atoms, min_reductions if margin is None else None
        )
        costs = compute_costs(coded.counts, coded.errors / (power * signals.variances), length)
        return coded, costs

    def _build_conditioning(self, stage_input: StageInput, statistics: FloatArray) -> FloatArray:
        """Return the conditioning channels, from the `statistics` at the patches' centres."""
        n_planes, _, height, width = stage_input.values.shape
        # A grey dictionary codes each colour channel as a plane.
        sums = downsample(statistics.reshape(n_planes, -1, 3, height, width).sum(axis=1))
        origin = stage_input.origin[0] // 2, stage_input.origin[1] // 2
        # Near a border there is no centre, and a wider mean takes over.
        narrow_sums, wide_sums = (compute_aligned_mean(sums, n, origin) for n in (1, 4))
        sums = narrow_sums + 0.001 * wide_sums
        weights, counts = (sums[:, 1:] / (sums[:, :1] + 1e-20)).swapaxes(0, 1)
        constants = math.log2(self.stride) / 2, math.log2(max(self.dictionary.patch_shape) / 8)
        channels = [
            np.log(weights + MAX_MISFIT**-COST_EXPONENT) / -COST_EXPONENT - 1,
            np.log1p(counts) - 0.5,
            *(np.full_like(counts, constant) for constant in constants),
        ]
        return np.stack(channels, axis=1)


def limit_refinement(stage_input: StageInput, estimate: Estimate) -> Estimate:
    """Return `estimate` clipped to the range of the input and the OMP estimate, plus their noise.

    A network can diverge locally, where the atoms fit far worse than any did in its training.
    """
    assert estimate.coding
    margins = (MAX_REFINEMENT * np.sqrt(stage_input.variance)).repeat(2, axis=2).repeat(2, axis=3)
    images = stage_input.values, estimate.coding.image
    return estimate.push_image(
        estimate.image.clip(np.minimum(*images) - margins, np.maximum(*images) + margins)
    )
