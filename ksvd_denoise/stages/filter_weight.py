"""The stage that discards the update of the filters across planes where the planes are unrelated.

Those filters improve on the shrinkage network only if other planes hold matching patches. Frame
fusion has already measured where they do: it reduced the noise variance there.
"""

from dataclasses import dataclass

import numpy as np

from ksvd_denoise.arrays.filters import upsample
from ksvd_denoise.stages.base import Estimate, StageInput

# `tools/fit_fusion.py` fits both. `FilterWeightStage` describes them.
MAX_WEIGHT = 0.8
SATURATION_REDUCTION = 0.2


@dataclass(frozen=True)
class FilterWeightStage:
    """Weight the change to the estimate since frame fusion by the fusion's noise reduction.

    Attributes
    ----------
    max_weight : float
        The upper limit of the weight.
    saturation_reduction : float
        The fraction of the noise variance that fusion must remove for the weight to reach that
        limit. Below it, the weight is proportional to the fraction.
    """

    max_weight: float = MAX_WEIGHT
    saturation_reduction: float = SATURATION_REDUCTION

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return the interpolation between `estimate.fusion.image` and `estimate.image`."""
        fusion = estimate.get_fusion()
        weights = np.minimum((1 - fusion.variance_ratio) / self.saturation_reduction, 1)
        weights = upsample(self.max_weight * weights, fusion.image.shape)
        return estimate.push_image(fusion.image + weights * (estimate.image - fusion.image))
