"""The lists of stages for each denoising preset, for inpainting and for demosaicking."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ksvd_denoise.dictionaries.builtin import get_builtin_dictionary, is_builtin
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.options import BayerPattern, HotPixels, PresetName
from ksvd_denoise.patches.coding import CLASSIC_TOLERANCE_MARGIN
from ksvd_denoise.stages.base import Stage
from ksvd_denoise.stages.filter_weight import FilterWeightStage
from ksvd_denoise.stages.frame_fusion import FrameFusionStage
from ksvd_denoise.stages.mean_correction import correct_local_mean
from ksvd_denoise.stages.nonlocal_filter import load_nonlocal_stages
from ksvd_denoise.stages.shrinkage.stage import LumaShrinkageStage, ShrinkageStage
from ksvd_denoise.stages.sparse_coding import SparseCodingStage, convert_gain_to_margin
from ksvd_denoise.stages.subject_coding import SubjectCodingStage, limit_refinement
from ksvd_denoise.stages.transforms import DihedralTransform
from ksvd_denoise.stages.transients import TransientStage

CLASSIC_INPUT_WEIGHT = 30 / 255  # Their λ = 30 / σ, on a scale of 0 to 255
MASKED_SPARSITY = 10  # In trials with 4 to 20 atoms, more than this did not improve inpainting.
# The ridge of each pass of frame fusion, by the name of the non-local stages that follow it. The
# second of two passes has more accurate estimates. Each is the best of 0.1, 0.3 and 1 in trials.
FUSION_RIDGES = {"single fusion": 0.3, "first fusion": 0.3, "second fusion": 0.1}
MAX_MATCHING_RADIUS = 3  # In planes. More distant ones seldom hold a better match.
# The multiplications that coding over a subject's dictionary may take: about a second on two cores,
# plus half the time of `standard`.
SUBJECT_PRODUCTS = 2.5e10
SUBJECT_PRODUCTS_PER_PIXEL = 2e4
PATCH_OVERHEAD_ATOMS = 150  # Extracting and averaging a patch takes as long as this many atoms do.


class CodingSettings(NamedTuple):
    """The parameters of OMP that the user has set, and the size of the job."""

    sparsity: int | None = None
    error_gain: float | None = None
    stride: int | None = None
    n_pixels: int = 1  # Of all planes together, which limits the default stride


class Preset(NamedTuple):
    """A denoising pipeline and its defaults.

    Attributes
    ----------
    build_stages : callable
        `build_stages(dictionary, neighbours, settings)` returns the stages, where `neighbours` is
        the number of planes used before and after each plane.
    hot_pixels : HotPixels
        Default policy for hot pixels.
    uses_neighbours : bool
        Whether the planes of a stack are denoised jointly.
    """

    build_stages: Callable[[Dictionary, int, CodingSettings], list[Stage]]
    hot_pixels: HotPixels = "auto"
    uses_neighbours: bool = True


def _apply_settings[CodingStage: (SparseCodingStage, SubjectCodingStage)](
    stage: CodingStage, settings: CodingSettings
) -> CodingStage:
    """Return `stage` with the parameters that `settings` gives."""
    if settings.error_gain is not None:
        margin = convert_gain_to_margin(settings.error_gain, stage.dictionary.atoms.shape[1])
        stage = replace(stage, tolerance_margin=margin)
    if settings.sparsity:
        stage = replace(stage, max_atoms=settings.sparsity)
    return replace(stage, stride=settings.stride or stage.stride)


def _create_generic_stage(dictionary: Dictionary) -> SparseCodingStage:
    """Return the OMP stage for a built-in dictionary, which gains little from more patches."""
    return SparseCodingStage(dictionary, stride=4, tolerance_margin=0.8, max_atoms=8)


def _create_subject_stage(dictionary: Dictionary, n_pixels: int) -> SubjectCodingStage:
    """Return the OMP stage for a subject's dictionary, at the smallest affordable stride."""
    n_atoms, length = dictionary.atoms.shape
    products_per_patch = length * (n_atoms + PATCH_OVERHEAD_ATOMS)
    products_per_pixel = SUBJECT_PRODUCTS / n_pixels + SUBJECT_PRODUCTS_PER_PIXEL
    return SubjectCodingStage(
        dictionary, math.ceil((products_per_patch / products_per_pixel) ** 0.5)
    )


def _create_network_preset(
    build_refinement: Callable[[bool], list[Stage]], *, fuses_twice: bool = True
) -> Preset:
    """Return a preset that refines an OMP estimate with the stages from `build_refinement`.

    Its argument is whether the dictionary is a subject's. Such an estimate has its own networks,
    because they are too small to be equally good at both kinds.

    If `fuses_twice`, a stack first gets a pass of frame fusion with the stages of `fast`.
    """

    def build_stages(
        dictionary: Dictionary, neighbours: int, settings: CodingSettings
    ) -> list[Stage]:
        """Return the preset's stages; see `Preset`."""
        stages: list[Stage]
        if is_builtin(dictionary):
            coding = _apply_settings(_create_generic_stage(dictionary), settings)
            stages = [coding, *build_refinement(False)]
        else:
            subject_coding = _create_subject_stage(dictionary, settings.n_pixels)
            stages = [
                _apply_settings(subject_coding, settings),
                *build_refinement(True),
                limit_refinement,
            ]
            coding = _create_generic_stage(
                get_builtin_dictionary("natural", dictionary.colour_space)
            )
        if neighbours:
            # These stages only guide the fusion, or denoise a residual that is not the subject.
            fast_stages: list[Stage] = [coding, *_build_fast_refinement(False)]
            stages = _build_fusion_stages(stages, fast_stages, neighbours, fuses_twice)
        return [*stages, correct_local_mean]

    return Preset(build_stages)


def _build_fusion_stages(
    plane_stages: list[Stage], fast_stages: list[Stage], neighbours: int, fuses_twice: bool
) -> list[Stage]:
    """Return the stages for a stack: passes of frame fusion and non-local filters across planes.

    In the final pass, `plane_stages` denoise the fused planes. `fast_stages` denoise what that
    fusion removed, and the last stage restores what they find.
    """

    def build_pass(name: str, *fusion_stages: list[Stage]) -> list[Stage]:
        """Return a `FrameFusionStage` with `fusion_stages`, and the filters called `name`."""
        return [
            FrameFusionStage(neighbours, FUSION_RIDGES[name], *fusion_stages),
            *load_nonlocal_stages(name, min(neighbours, MAX_MATCHING_RADIUS)),
        ]

    name = "second fusion" if fuses_twice else "single fusion"
    return [
        *fast_stages,
        *(build_pass("first fusion", fast_stages) if fuses_twice else []),
        *build_pass(name, plane_stages, fast_stages),
        FilterWeightStage(),
        TransientStage(),
    ]


def _build_fast_refinement(is_subject: bool) -> list[Stage]:
    """Return the stages of `fast` that follow OMP: one shrinkage network."""
    return [ShrinkageStage("subject_first" if is_subject else "first")]


def _build_standard_refinement(is_subject: bool) -> list[Stage]:
    """Return those of `fast`, a non-local filter and a second network."""
    second_network = ShrinkageStage("subject_second" if is_subject else "second")
    return [*_build_fast_refinement(is_subject), *load_nonlocal_stages("standard"), second_network]


def _build_best_refinement(is_subject: bool) -> list[Stage]:
    """Return those of `standard`, and a wider network between further non-local filters.

    For a subject, the filter is stronger instead, and each network runs on four mirror images.
    """
    transforms = [DihedralTransform(), DihedralTransform(-1, -1, is_transposed=True)]
    if is_subject:
        transforms += [DihedralTransform(1, -1), DihedralTransform(-1, 1, is_transposed=True)]
        return [
            ShrinkageStage("subject_first", transforms),
            *load_nonlocal_stages("best intermediate"),
            ShrinkageStage("subject_second", transforms),
        ]
    return [
        *_build_standard_refinement(is_subject),
        *load_nonlocal_stages("best intermediate"),
        ShrinkageStage("third", transforms),
        *load_nonlocal_stages("best"),
    ]


def _build_classic_stages(dictionary: Dictionary, _: int, settings: CodingSettings) -> list[Stage]:
    """Return the single stage of Elad and Aharon's algorithm."""
    stage = SparseCodingStage(
        dictionary,
        stride=1,
        tolerance_margin=CLASSIC_TOLERANCE_MARGIN,
        sparsity_weight=0,
        input_weight=CLASSIC_INPUT_WEIGHT,
    )
    return [_apply_settings(stage, settings)]


PRESETS: dict[PresetName, Preset] = {
    "fast": _create_network_preset(_build_fast_refinement, fuses_twice=False),
    "standard": _create_network_preset(_build_standard_refinement),
    "best": _create_network_preset(_build_best_refinement),
    "classic": Preset(_build_classic_stages, "keep", uses_neighbours=False),
}


def _create_masked_coding_stage(dictionary: Dictionary) -> SparseCodingStage:
    """Return the OMP stage that starts inpainting and demosaicking."""
    # An odd stride samples all four phases of a Bayer pattern.
    return SparseCodingStage(dictionary, stride=3, max_atoms=MASKED_SPARSITY)


def _create_coarse_masked_coding_stage(dictionary: Dictionary) -> SparseCodingStage:
    """Return a cheaper OMP stage, for masks on which the later stages converge quickly."""
    # The final PSNR is within 0.02 dB of that with `_create_masked_coding_stage`.
    return SparseCodingStage(dictionary, stride=5, max_atoms=6)


def build_inpainting_stages(dictionary: Dictionary, neighbours: int = 0) -> list[Stage]:
    """Return the stages that fill in missing pixels, using `neighbours` planes on each side."""
    stages: list[Stage] = [
        _create_masked_coding_stage(dictionary),
        *load_nonlocal_stages("inpaint", neighbours),
    ]
    # The network sees one plane, and would discard what was recovered from the neighbours.
    return stages if neighbours else [*stages, LumaShrinkageStage("inpaint")]


def build_scattered_inpainting_stages(dictionary: Dictionary) -> list[Stage]:
    """Return shorter stages for one plane whose missing pixels have valid ones close by."""
    return [
        _create_coarse_masked_coding_stage(dictionary),
        *load_nonlocal_stages("scattered"),
        LumaShrinkageStage("scattered"),
    ]


def build_channel_inpainting_stages(dictionary: Dictionary, neighbours: int = 0) -> list[Stage]:
    """Return the stages that fill in pixels of which some channels are valid, in any pattern."""
    return [_create_masked_coding_stage(dictionary), *load_nonlocal_stages("channels", neighbours)]


def build_demosaicking_stages(
    dictionary: Dictionary, pattern: BayerPattern = "RGGB"
) -> list[Stage]:
    """Return the stages that fill in the missing channels of the Bayer `pattern`."""
    # The network is trained on RGGB. Flips convert any pattern to it, and transposing preserves it.
    red_row, red_column = divmod(pattern.index("R"), 2)
    transforms = [
        DihedralTransform(-1 if red_row else 1, -1 if red_column else 1, is_transposed)
        for is_transposed in (False, True)
    ]
    return [
        _create_coarse_masked_coding_stage(dictionary),
        ShrinkageStage("demosaic", transforms),
        *load_nonlocal_stages("demosaic"),
    ]
