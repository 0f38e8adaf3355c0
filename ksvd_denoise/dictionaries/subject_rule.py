"""How patches are coded over a subject's dictionary, and weighted in their average.

Denoising applies this rule, and training scores its candidates by it.
"""

import math

import numpy as np

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.dictionaries.model import Dictionary

MAX_SUBJECT_ATOMS = 8  # Per patch
# Noise alone reduces the squared error by about 2 ln(n_atoms) variances through its best atom. An
# atom must exceed that by this many, which noise does in about one patch of six.
REDUCTION_MARGIN = 1.0
COST_EXPONENT = 3  # A patch has the weight `cost ** -COST_EXPONENT` in the average.
MAX_MISFIT = 1e3  # Keeps that weight within float32.


def compute_min_reduction(dictionary: Dictionary) -> float:
    """Return the reduction of the squared error, in noise variances, that justifies an atom."""
    return 2 * math.log(len(dictionary.atoms)) + REDUCTION_MARGIN


def compute_costs(counts: FloatArray, errors: FloatArray, length: int) -> FloatArray:
    """Return the cost of each patch of `length` values: 1, plus its atom count, plus its misfit.

    `errors` are the squared norms of the residuals, in noise variances.
    """
    # In half standard deviations of the noise's squared norm
    misfits = (errors - length) / math.sqrt(length / 2)
    return np.asarray(1 + counts + misfits.clip(0, MAX_MISFIT))
