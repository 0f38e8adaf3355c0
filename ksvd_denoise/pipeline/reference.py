"""Scoring the planes of a result against a reference file."""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.errors import InputError, wrap_file_errors
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.metadata.exif import get_orientation, orient_array
from ksvd_denoise.io.plane import PlaneInfo, Scaling, get_full_scale
from ksvd_denoise.metrics import compute_scores
from ksvd_denoise.options import Crop
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import get_input_name


class _Alignment(NamedTuple):
    """One way in which a reference may correspond to the input."""

    orientations: tuple[int, int]  # The arguments of `orient_array` for the reference
    is_normalized: bool  # Whether the float 1 in one image is the white of the other's integers


class ReferenceScorer:
    """Accumulates the PSNR and SSIM of each plane."""

    def __init__(
        self,
        path: Path,
        source: ImageReader,
        crop: Crop | None,
        max_pixels: int,
        resources: ExitStack,
    ) -> None:
        """Open the reference at `path` within `resources`, and check that it matches `source`."""
        self._name, self._window = get_input_name(path), crop.window if crop else ...
        self._reader = resources.enter_context(open_input(path, max_pixels))
        self._source_infos = source.plane_infos
        self._scores: defaultdict[str, list[float]] = defaultdict(list)
        with wrap_file_errors(self._name):
            alignments = _list_alignments(self._reader, source)
        self._alignment = self._select_alignment(alignments, source)

    def add_plane(self, index: int, noisy: NDArray[Any], denoised: NDArray[Any]) -> None:
        """Score the cropped input and result for the plane at `index`, in physical values."""
        clean = orient_array(self._read_clean(index), *self._alignment.orientations)
        images = map(self._get_scaling(index, self._alignment).map_values, (noisy, denoised))
        white_level = self._reader.plane_infos[index].white_level
        scores = compute_scores(clean[self._window], *images, white_level=white_level)
        for name, score in scores.items():
            self._scores[name].append(score)

    def get_means(self) -> dict[str, float]:
        """Return the mean of each score over the planes."""
        return {name: fmean(scores) for name, scores in self._scores.items()}

    def _select_alignment(self, alignments: list[_Alignment], source: ImageReader) -> _Alignment:
        """Return the one of `alignments` with which the middle planes are most similar."""
        if len(alignments) == 1:
            return alignments[0]
        index = source.n_planes // 2
        clean, noisy = self._read_clean(index), source.read_plane(index).mask_missing_values()

        def compute_error(alignment: _Alignment) -> float:
            """Return the sum of the finite absolute differences, in the reference's units."""
            values = self._get_scaling(index, alignment).map_values(noisy).astype(np.float32)
            with np.errstate(all="ignore"):
                errors = np.ma.filled(abs(values - orient_array(clean, *alignment.orientations)), 0)
            return float(errors.sum(dtype=float, where=np.isfinite(errors)))

        return min(alignments, key=compute_error)

    def _read_clean(self, index: int) -> NDArray[Any]:
        """Return the physical values of the reference's plane at `index`."""
        with wrap_file_errors(self._name):
            pixels = self._reader.read_plane(index).mask_missing_values()
        return self._reader.plane_infos[index].scaling.map_values(pixels)

    def _get_scaling(self, index: int, alignment: _Alignment) -> Scaling:
        """Return the mapping from the input's stored values to the reference's physical ones."""
        infos = self._reader.plane_infos[index], self._source_infos[index]
        clean_white, noisy_white = (
            info.white_level or get_full_scale(info.dtype) if _format_integer_type(info) else 1
            for info in infos
        )
        factor = clean_white / noisy_white if alignment.is_normalized else 1
        return Scaling(*(factor * term for term in infos[1].scaling))


def _list_alignments(reference: ImageReader, source: ImageReader) -> list[_Alignment]:
    """Return the alignments that the headers allow, or raise `InputError` if there is none.

    A reference without an orientation may show the input as it is displayed or as it is stored.
    """
    if reference.n_planes != source.n_planes:
        raise InputError(f"reference has {reference.n_planes} planes, the input {source.n_planes}")
    own, target = (get_orientation(reader.metadata.exif) for reader in (reference, source))
    candidates = [(own, target), (1, 1)] if own == 1 != target else [(own, target)]
    has_mixed_types = False
    for clean, noisy in dict.fromkeys(zip(reference.plane_infos, source.plane_infos, strict=True)):
        candidates = [
            pair for pair in candidates if _format_shape(clean, *pair) == _format_shape(noisy)
        ]
        if not candidates:
            shapes = _format_shape(clean, own), _format_shape(noisy, target)
            raise InputError("reference is {}, the input {}".format(*shapes))
        types = _format_integer_type(clean), _format_integer_type(noisy)
        if all(types) and types[0] != types[1]:
            raise InputError("reference is {}, the input {}".format(*types))
        has_mixed_types |= types[0] != types[1]
    return [
        _Alignment(pair, is_normalized)
        for pair in candidates
        for is_normalized in ([False, True] if has_mixed_types else [False])
    ]


def _format_integer_type(info: PlaneInfo) -> str | None:
    """Return the dtype with its polarity and white level, or None for physical floats."""
    if info.dtype.kind == "f" or info.scaling != Scaling():
        return None
    name = "inverted " * info.zero_is_white + info.dtype.name
    return name + (f" with white level {info.white_level}" if info.white_level else "")


def _format_shape(info: PlaneInfo, orientation: int = 1, target: int = 1) -> str:
    """Return width×height×channels, after `orient_array` with these arguments."""
    placeholder = np.broadcast_to(False, (info.height, info.width))
    height, width = orient_array(placeholder, orientation, target).shape
    return f"{width}×{height}×{info.n_channels}"
