"""The stages that apply a shrinkage network. `tools/fit_shrinkage.py` configures its training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import itemgetter

import numpy as np

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.data import load_arrays
from ksvd_denoise.stages.base import Estimate, StageInput
from ksvd_denoise.stages.shrinkage.network import (
    Architecture,
    build_input_pyramid,
    condition_weights,
    run_network,
)
from ksvd_denoise.stages.shrinkage.step import StepWeights, pack_weights
from ksvd_denoise.stages.transforms import DihedralTransform

MAX_BATCH_PIXELS = 2**19  # Bounds the memory of the hidden state.
MIN_BAND_SIGMA = 0.05  # Relative to white noise. A weaker band is effectively noise-free.


def get_weights_filename(name: str, n_channels: int) -> str:
    """Return the name of the file in `data/shrinkage` for the network `name`."""
    return f"{name}_{'colour' if n_channels == 3 else 'grey'}.npz"


class NetworkArrays(dict[str, FloatArray]):
    """A network's arrays by name. It is hashed by identity, so that it can be a cache key."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@cache
def load_network_weights(name: str, n_channels: int) -> NetworkArrays:
    """Return the arrays that `condition_weights` takes, and the fields of the `Architecture`."""
    arrays = load_arrays(f"shrinkage/{get_weights_filename(name, n_channels)}")
    # Weights are stored as float16, and the architecture as vectors of integers.
    return NetworkArrays(
        (key, array.astype(np.float32) if array.ndim > 1 else array)
        for key, array in arrays.items()
    )


@lru_cache(8)
def _prepare_step_weights(arrays: NetworkArrays, spectrum_bytes: bytes) -> list[StepWeights]:
    """Return the packed weights of each step, for the float32 log spectrum in `spectrum_bytes`."""
    weights = condition_weights(np, arrays, np.frombuffer(spectrum_bytes, np.float32)[None])
    return [
        pack_weights(StepWeights(*(matrices[0] for matrices in step)))
        for step in zip(*weights, strict=True)
    ]


def build_network_inputs(
    stage_input: StageInput, estimate: Estimate
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the inputs of a shrinkage network, other than the estimate that it refines.

    Returns
    -------
    sources : array of shape (n_sources, n_planes, n_channels, height, width)
        The input values, the previous estimate, and any `estimate.coding`.
    conditioning : array of shape (n_planes, 1 + n_conditioning, height / 2, width / 2)
        For each 2×2 block, the noise's standard deviation, then in colour each channel's log ratio
        to it. With a `valid_mask`: 1, then the mask of the block's four pixels as ±0.5. That of any
        `estimate.coding` follows.
    log_spectrum : array of shape (n_channels * N_BANDS,)
        Logarithm of the noise spectrum.
    """
    variance = stage_input.mean_variance[:, None]
    if stage_input.valid_mask is not None:
        mask = stage_input.valid_mask[:, :1].astype(np.float32) - 0.5
        mask_phases = (mask[..., row::2, column::2] for row, column in np.ndindex(2, 2))
        # Masked inputs are normalized by their contrast, which replaces the standard deviation.
        conditioning = [np.ones_like(variance), *mask_phases]
    elif stage_input.variance.shape[1] > 1:
        conditioning = [np.sqrt(variance), np.log(stage_input.variance / variance).clip(-4) / 2]
    else:
        conditioning = [np.sqrt(variance)]
    sources = [stage_input.values, estimate.previous]
    if estimate.coding:
        sources.append(estimate.coding.image)
        conditioning.append(estimate.coding.conditioning)
    log_spectrum = np.log(stage_input.spectrum.clip(MIN_BAND_SIGMA), dtype=np.float32).ravel()
    return np.array(sources), np.concatenate(conditioning, axis=1), log_spectrum


@dataclass(frozen=True)
class ShrinkageStage:
    """Refine the estimate with a shrinkage network, from the input and the previous estimate.

    Attributes
    ----------
    name : str
        The network's name; see `get_weights_filename`.
    transforms : sequence of DihedralTransform
        The network runs once under each of these, and the results are averaged.
    """

    name: str
    transforms: Sequence[DihedralTransform] = (DihedralTransform(),)

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return the refined estimate."""
        planes_per_batch = max(1, MAX_BATCH_PIXELS // estimate.image[0, 0].size)
        batches = []
        for first_plane in range(0, len(estimate.image), planes_per_batch):
            planes = slice(first_plane, first_plane + planes_per_batch)
            batch_input = stage_input.select_planes(planes)
            batch_estimate = estimate.map_stacks(itemgetter(planes))
            results = [
                self._refine_image(batch_input, batch_estimate, transform)
                for transform in self.transforms
            ]
            batches.append(results[0] if len(results) == 1 else sum(results) / len(results))
        return estimate.push_image(stage_input.restore_valid_values(np.concatenate(batches)))

    def _refine_image(
        self, stage_input: StageInput, estimate: Estimate, transform: DihedralTransform
    ) -> FloatArray:
        """Apply `transform`, run the network, and return its result with `transform` undone."""
        stage_input = transform.transform_input(stage_input)
        estimate = estimate.map_stacks(transform.transform_image)
        arrays = load_network_weights(self.name, stage_input.values.shape[1])
        sources, conditioning, log_spectrum = build_network_inputs(stage_input, estimate)
        step_weights = _prepare_step_weights(arrays, log_spectrum.tobytes())
        architecture = Architecture(arrays["scales"].tolist(), arrays["sources"].tolist())
        pyramid = build_input_pyramid(sources[: max(architecture.sources) + 1], conditioning)
        result = run_network(estimate.image, pyramid, architecture, step_weights)
        return transform.undo_transform(result)


@dataclass(frozen=True)
class LumaShrinkageStage:
    """Apply a grey shrinkage network to the mean of the channels, and add its update to each.

    Attributes
    ----------
    name : str
        The network's name; see `get_weights_filename`.
    """

    name: str

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return `estimate` with its luma refined."""
        luma_input = StageInput(
            _average_channels(stage_input.values),
            _average_channels(stage_input.variance),
            stage_input.spectrum[:1],
            None if stage_input.valid_mask is None else stage_input.valid_mask[:, :1],
        )
        luma = estimate.map_stacks(_average_channels)
        refined_luma = ShrinkageStage(self.name)(luma_input, luma)
        image = estimate.image + refined_luma.image - luma.image
        return estimate.push_image(stage_input.restore_valid_values(image))


def _average_channels(stack: FloatArray) -> FloatArray:
    """Return the mean of the channels, shape (n_planes, 1, height, width)."""
    return np.asarray(stack.mean(axis=1, keepdims=True))
