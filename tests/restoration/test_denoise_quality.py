"""Output quality of `denoise` for every preset, mode and dictionary."""

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw
from restoration_helpers import (
    add_noise,
    assert_progress_completes,
    build_dct_dictionary,
    compute_psnr,
    compute_psnr_gain,
    get_channel_axis,
    load_photo,
    load_sample,
    render_text,
)
from skimage.restoration import denoise_nl_means

from ksvd_denoise import (
    Denoiser,
    Dictionary,
    denoise,
    estimate_noise,
    limit_threads,
    train_dictionary,
)
from ksvd_denoise.dictionaries.builtin import get_builtin_dictionary
from ksvd_denoise.restoration import tiling

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PRESETS = ["fast", "standard", "best", "classic"]
parametrize_colour = pytest.mark.parametrize("colour", [False, True], ids=["grey", "colour"])


@pytest.mark.parametrize(
    ("clean", "min_standard_gain", "min_best_gain"),
    [
        # In dB, about half of the measured gains. Block matching helps most where patches repeat.
        pytest.param(load_photo(128), 0.03, 0.005, id="grey"),
        pytest.param(load_photo(128, colour=True), 0.04, 0.015, id="colour"),
        pytest.param(skimage.data.brick()[:128, :128].astype(float), 0.4, 0.15, id="texture"),
    ],
)
def test_each_preset_outperforms_the_faster_one_and_non_local_means(
    clean, min_standard_gain, min_best_gain
):
    noisy, axis = add_noise(clean, 25), get_channel_axis(clean)
    nl_means = denoise_nl_means(noisy, 5, 6, 15, sigma=25, channel_axis=axis, preserve_range=True)
    fast, standard, best = (
        denoise(noisy, 25, channel_axis=axis, preset=preset, dictionary="natural")
        for preset in ("fast", "standard", "best")
    )
    assert compute_psnr_gain(fast, nl_means, clean) > 0.4
    assert compute_psnr_gain(standard, fast, clean) > min_standard_gain
    assert compute_psnr_gain(best, standard, clean) > min_best_gain


@parametrize_colour
@pytest.mark.parametrize(("sigma", "min_gain"), [(5, 2), (25, 7), (75, 9)])
def test_estimated_sigma_performs_nearly_as_well_as_known_sigma(colour, sigma, min_gain):
    clean = load_photo(160, colour)
    noisy = add_noise(clean, sigma).clip(0, 255).round().astype(np.uint8)
    estimated_result = denoise(noisy, channel_axis=get_channel_axis(clean))
    known_sigma_result = denoise(noisy, sigma, channel_axis=get_channel_axis(clean))
    assert compute_psnr(estimated_result, clean) > compute_psnr(known_sigma_result, clean) - 0.4
    assert compute_psnr_gain(known_sigma_result, noisy, clean) > min_gain


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("mode", ["fixed", "tune", "learn"])
@pytest.mark.parametrize("name", ["natural", "dct"])
@parametrize_colour
def test_every_preset_mode_and_dictionary_removes_noise(preset, mode, name, colour):
    clean = load_photo(48, colour)
    noisy = add_noise(clean)
    options = {"preset": preset, "mode": mode, "dictionary": name}
    result = denoise(noisy, 20, channel_axis=get_channel_axis(clean), **options)
    assert compute_psnr_gain(result, noisy, clean) > 4


@parametrize_colour
@pytest.mark.parametrize("colour_space", ["grey", "opponent"])
@pytest.mark.parametrize(
    ("patch_shape", "mode"), [((2, 2), "learn"), ((4, 9), "tune"), ((16, 16), "fixed")]
)
def test_atoms_of_any_shape_and_colour_space_remove_noise(colour, colour_space, patch_shape, mode):
    clean = load_photo(48, colour)
    noisy = add_noise(clean)
    dictionary = build_dct_dictionary(patch_shape, colour_space)
    options = {"channel_axis": get_channel_axis(clean), "dictionary": dictionary, "mode": mode}
    assert compute_psnr_gain(denoise(noisy, 20, **options), noisy, clean) > 3.5
    # Only `classic` depends on these atoms alone. The default can give them a weight of 0.
    assert compute_psnr_gain(denoise(noisy, 20, preset="classic", **options), noisy, clean) > 3


@pytest.mark.parametrize("preset", PRESETS)
def test_builtin_dictionaries_give_different_results_in_every_preset(preset):
    noisy = add_noise(load_photo())
    natural, dct = (
        denoise(noisy, 20, preset=preset, dictionary=name, mode="fixed")
        for name in ("natural", "dct")
    )
    assert np.std(natural - dct) > 0.2


@pytest.fixture(scope="module")
def text_dictionary():
    pages = [render_text(seed) for seed in (1, 2, 3)]
    return train_dictionary(pages, n_atoms=384, n_iterations=8, sigma=0)


# In dB, about half of the measured gains. The slower presets leave less error to remove.
@pytest.mark.parametrize(
    ("preset", "min_gain"), [("fast", 1.2), ("standard", 0.5), ("best", 0.15), ("classic", 2.5)]
)
def test_matching_dictionary_outperforms_mismatched_and_generic_ones(
    text_dictionary, preset, min_gain
):
    transposed_atoms = text_dictionary.patches.swapaxes(2, 3).reshape(text_dictionary.atoms.shape)
    mismatched_dictionary = Dictionary(transposed_atoms, text_dictionary.patch_shape)
    clean = render_text(0, size=96)
    noisy = add_noise(clean, 25)
    matching, mismatched, generic = (
        denoise(noisy, 25, preset=preset, dictionary=dictionary, mode="fixed")
        for dictionary in (text_dictionary, mismatched_dictionary, "natural")
    )
    assert compute_psnr_gain(matching, mismatched, clean) > min_gain
    assert compute_psnr_gain(matching, generic, clean) > min_gain


def test_learning_improves_on_dct_and_a_given_dictionary_is_fixed_by_default():
    clean, dct = load_photo(128), get_builtin_dictionary("dct", "grey")
    noisy = add_noise(clean)
    fixed, learned = (
        Denoiser.fit([noisy], 20, preset="classic", dictionary=dct, mode=mode)
        for mode in (None, "learn")
    )
    np.testing.assert_array_equal(fixed.dictionary.atoms, dct.atoms)
    assert compute_psnr(learned.apply(noisy), clean) > compute_psnr(fixed.apply(noisy), clean) + 0.1


def test_joint_colour_denoising_outperforms_per_channel_denoising():
    clean = load_photo(colour=True)
    noisy = add_noise(clean)
    per_channel = np.dstack([denoise(noisy[..., channel], 20) for channel in range(3)])
    assert compute_psnr_gain(denoise(noisy, 20, channel_axis=2), per_channel, clean) > 0.7


def test_strength_scales_sigma():
    noisy = add_noise(load_photo())
    residual_stds = [
        np.std(noisy - denoise(noisy, strength=strength)) for strength in (0, 0.5, 1, 2)
    ]
    assert residual_stds[0] == 0 and (np.diff(residual_stds) > 0.5).all()
    assert compute_psnr(denoise(noisy, 10, strength=2), denoise(noisy, 20)) > 45


def test_low_strength_preserves_fine_texture():
    texture = add_noise(np.zeros((64, 64)), 20)
    assert abs(denoise(texture, 20, strength=0.05) - texture).max() < 10


def test_given_noise_model_replaces_estimation():
    noisy = add_noise(load_photo())
    np.testing.assert_array_equal(denoise(noisy, noise=estimate_noise(noisy)), denoise(noisy))
    low_noise_model = estimate_noise(add_noise(load_photo(), sigma=5))
    removed_noise = noisy - denoise(noisy, noise=low_noise_model)
    assert removed_noise.std() < 0.5 * np.std(noisy - denoise(noisy))


@pytest.mark.parametrize("offset", [0, -150, 300])
def test_fitted_denoiser_generalizes_to_other_intensities(offset):
    clean = load_photo()
    denoiser = Denoiser.fit([add_noise(clean, seed=seed) for seed in (1, 2)])
    noisy = add_noise(clean + offset)
    assert compute_psnr_gain(denoiser.apply(noisy), noisy, clean + offset) > 5


@pytest.mark.parametrize("name", ["clean", "grey_clean"])
def test_clean_photographs_are_barely_changed(name):
    clean = load_sample(name)
    assert compute_psnr(denoise(clean, channel_axis=get_channel_axis(clean)), clean) > 36


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("subject", ["small text", "large text", "diagram", "text on a gradient"])
def test_noise_free_graphics_are_preserved(mode, subject):
    canvas = Image.new("RGB", (192, 192), "white")
    if subject == "text on a gradient":
        ramp = (120 + np.add.outer(0.4 * np.arange(192), 0.3 * np.arange(192))).astype(np.uint8)
        canvas = Image.fromarray(ramp).convert("RGB")
    draw = ImageDraw.Draw(canvas)
    font_size = 20 if subject == "large text" else 10
    for top in range(0, 192, font_size + 1):
        if subject == "diagram":
            draw.line((0, top, 191, 191 - top), "navy")
            draw.ellipse((top, 20, top + 40, 70), "gold", "red")
        else:
            text = "Pack my box with five dozen liquor jugs. " * 2
            draw.text((2, top), text[top % 17 :], "navy", font_size=font_size)
    image = np.asarray(canvas.convert(mode))
    assert compute_psnr(denoise(image, channel_axis=get_channel_axis(image)), image) >= 50


@pytest.mark.parametrize("preset", PRESETS)
def test_result_is_independent_of_thread_count(monkeypatch, preset):
    monkeypatch.setattr(tiling, "TILE_SIZE", 64)
    noisy, results = add_noise(load_photo(144, colour=True))[:, :48], []
    for thread_count in 1, 2, 5:
        with limit_threads(thread_count):
            results.append(denoise(noisy, channel_axis=2, preset=preset))
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_tile_boundaries_have_no_discontinuity(monkeypatch):
    clean = load_photo(192)
    noisy = add_noise(clean, 25)
    untiled = denoise(noisy)
    monkeypatch.setattr(tiling, "TILE_SIZE", 96)
    tiled = denoise(noisy)
    assert abs(compute_psnr_gain(tiled, untiled, clean)) < 0.1
    for axis in 0, 1:
        gradients = abs(np.diff(tiled - untiled, axis=axis)).mean(axis=1 - axis)
        assert gradients[95] < 1.5 * max(gradients[85:95].max(), gradients[96:106].max())


@parametrize_colour
@pytest.mark.parametrize("tile_size", [40, 1024])
def test_progress_increases_to_one(monkeypatch, colour, tile_size):
    monkeypatch.setattr(tiling, "TILE_SIZE", tile_size)
    noisy, fractions = add_noise(load_photo(96, colour))[:, :40], []
    with limit_threads(2):
        denoise(noisy, channel_axis=get_channel_axis(noisy), progress=fractions.append)
    assert_progress_completes(fractions)
