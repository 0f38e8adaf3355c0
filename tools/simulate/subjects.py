"""Generators of clean images.

A subject generator takes `(rng, size, photographs)` and returns an RGB array of shape
(3, size, size), nominally from 0 to 1. `draw_subject` picks one, and augments and clips its result.
"""

import string
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
POINT_MARGIN = 16  # The maximum radius of a point source, in pixels
BAYER_DITHER_MATRIX = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]]) / 16
# Repeated characters are sampled more often.
TEXT_CHARACTERS = list(
    string.ascii_lowercase * 2 + string.ascii_uppercase + "0123456789....,,:" + " " * 14
)


def sample_log_uniform(rng, low, high):
    """Return a number from `low` to `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_key(rng, weights_by_key):
    """Return a key of `weights_by_key`, with probability proportional to its value."""
    weights = np.array(list(weights_by_key.values()), float)
    return list(weights_by_key)[rng.choice(len(weights), p=weights / weights.sum())]


def blur_gaussian(image, sigma):
    """Return `image` blurred over its last two axes, with `sigma` in pixels."""
    return ndimage.gaussian_filter(image, sigma, axes=(-2, -1), truncate=3)


def compute_luma(rgb):
    """Return the (height, width) luma of a (3, height, width) image."""
    return np.einsum("c,cyx->yx", LUMA_WEIGHTS, rgb)


def generate_smooth_field(rng, size, feature_size):
    """Return a (size, size) random field of variance near 1 and scale `feature_size` pixels."""
    knots = rng.standard_normal((int(size / feature_size) + 3,) * 2, np.float32)
    return np.array(Image.fromarray(knots).resize((size, size), Image.BICUBIC))


@cache
def load_photographs(directories):
    """Return the PNG files in the tuple `directories` as Pillow RGB images."""
    paths = [path for directory in directories for path in sorted(Path(directory).glob("*.png"))]
    if not paths:
        raise FileNotFoundError(f"no PNG files in directories={list(map(str, directories))}")
    return [Image.open(path).convert("RGB") for path in paths]


def draw_photograph(rng, size, photographs, zoom=None):
    """Return a random crop of a photograph, magnified by `zoom` (random by default)."""
    source = photographs[rng.integers(len(photographs))]
    zoom = zoom or (1 if rng.random() < 0.4 else sample_log_uniform(rng, 0.55, 1.7))
    crop_size = min(round(size / zoom), *source.size)
    left, top = (int(rng.integers(length - crop_size + 1)) for length in source.size)
    crop = source.crop((left, top, left + crop_size, top + crop_size))
    channels = [band.convert("F").resize((size, size), Image.LANCZOS) for band in crop.split()]
    gamma = sample_log_uniform(rng, 0.75, 1.25)
    image = (np.array(channels) / 255).clip(0, 1) ** gamma
    # Most crops are desaturated, because the training photographs are vivid.
    saturation = min(1, rng.uniform(0.35, 1.25))
    luma = compute_luma(image)
    image = luma + saturation * (image - luma)
    if rng.random() < 0.25:  # Lens blur if the factor is positive, scanner sharpening if negative
        image += rng.uniform(-0.7, 1) * (blur_gaussian(image, 0.8) - image)
    return image[rng.permutation(3)] if rng.random() < 0.1 else image


def draw_fabric(rng, size, photographs):
    """Return a photograph that is partly modulated by warped stripes, or two crossed sets."""
    y, x = np.indices((size, size), np.float32)
    pattern, base_angle = 0, rng.uniform(0, np.pi)
    for index in range(rng.integers(1, 3)):
        angle = base_angle + index * np.pi / 2
        position = np.cos(angle) * y + np.sin(angle) * x
        position += rng.uniform(0, 9) * generate_smooth_field(rng, size, rng.uniform(30, 90))
        period = sample_log_uniform(rng, 2.6, 14)
        pattern += np.tanh(np.sin(2 * np.pi * position / period) * rng.uniform(0.5, 2))
    amplitude = (4 * generate_smooth_field(rng, size, 70) + 1).clip(0, 1) * rng.uniform(0.08, 0.5)
    return draw_photograph(rng, size, photographs) * (0.85 + amplitude * pattern).astype(np.float32)


def draw_lattice(rng, size, _photographs):
    """Return a crystal, grating or halftone screen that leaves no flat region."""
    coordinates = np.indices((size, size), np.float32)
    frequency = sample_log_uniform(rng, 0.3, 2.2)
    warp_amplitude = rng.choice([0, 2])
    warp = np.array([generate_smooth_field(rng, size, 80) for _ in range(2)])
    coordinates += warp_amplitude * warp
    image = 0
    for _ in range(rng.integers(1, 4)):
        angle, phase = rng.uniform(0, 2 * np.pi, 2)
        position = np.cos(angle) * coordinates[0] + np.sin(angle) * coordinates[1]
        image += np.sin(frequency * rng.uniform(0.75, 1.3) * position + phase)
    return _apply_tint(rng, 0.5 + sample_log_uniform(rng, 0.04, 0.25) * image)


def draw_texture(rng, size, photographs):
    """Return a photograph that is partly modulated by a random texture, as of sand or fur."""
    noise = rng.standard_normal((size, size), np.float32) ** rng.choice([1, 3])
    texture = ndimage.gaussian_filter(noise, [sample_log_uniform(rng, 0.4, 2.5) for _ in range(2)])
    texture = ndimage.rotate(texture, rng.uniform(0, 90), reshape=False, mode="reflect", order=1)
    coverage = (2 * generate_smooth_field(rng, size, 60) + 0.3).clip(0, 1)
    amplitude = coverage * sample_log_uniform(rng, 0.03, 0.25)
    return draw_photograph(rng, size, photographs) * (1 + amplitude * texture / texture.std())


def draw_graphic(rng, size, _photographs):
    """Return a page of text, or shapes with sparse text, on a constant background."""
    supersampling = int(rng.integers(1, 3))
    canvas_size = size * supersampling

    def sample_colour():
        """Return a random 8-bit RGB tuple."""
        return tuple(rng.integers(0, 256, 3).tolist())

    dark_grey = (int(rng.integers(0, 90)),) * 3
    light_grey = (int(rng.integers(170, 256)),) * 3
    colour_schemes = {(light_grey, dark_grey): 3, (dark_grey, sample_colour()): 1}
    background, foreground = sample_key(rng, colour_schemes)
    canvas = Image.new("RGB", (canvas_size, canvas_size), background)
    context = ImageDraw.Draw(canvas)
    is_text_only = rng.random() < 0.6
    for _ in range(0 if is_text_only else rng.integers(5, 60)):
        corner = rng.uniform(-0.1, 1, 2) * canvas_size
        extent = rng.uniform(0.02, 0.4, 2) * canvas_size
        context.line([*rng.uniform(0, canvas_size, 4)], sample_colour(), int(rng.integers(1, 4)))
        draw_shape = context.ellipse if rng.random() < 0.5 else context.rectangle
        fill = sample_colour() if rng.random() < 0.6 else None
        draw_shape([*corner, *(corner + extent)], fill, foreground)
    font_size = round(sample_log_uniform(rng, 8, 30)) * supersampling
    line_spacing = round(font_size * rng.uniform(1.1, 1.6) * (1 if is_text_only else 5))
    for top in range(0, canvas_size, line_spacing):
        text = "".join(rng.choice(TEXT_CHARACTERS, 2 * canvas_size // font_size + 4))
        context.text((-2, top), text, foreground, ImageFont.load_default(font_size))
    return np.moveaxis(np.array(canvas.reduce(supersampling), np.float32), 2, 0) / 255


def _render_point_sources(rng, size, count, psf_sigma, max_log_sigma=1.3):
    """Return a (size, size) image of `count` Gaussian spots at sub-pixel positions.

    Their peaks are log-normal, with a sigma of up to `max_log_sigma` in the logarithm.
    """
    image = np.zeros((size + 2 * POINT_MARGIN,) * 2, np.float32)
    radius = min(POINT_MARGIN, int(4 * psf_sigma) + 2)
    offsets = np.arange(-radius, radius + 1)
    log_sigma = rng.uniform(0.1, max_log_sigma)
    for _ in range(count):
        row, column = rng.integers(POINT_MARGIN, size + POINT_MARGIN, 2)
        shifts = rng.uniform(-0.5, 0.5, (2, 1)) * rng.choice([0.2, 1])
        y_profile, x_profile = np.exp(-((offsets - shifts) ** 2) / 2 / psf_sigma**2)
        window = np.s_[row - radius : row + radius + 1, column - radius : column + radius + 1]
        image[window] += rng.lognormal(0, log_sigma) * np.outer(y_profile, x_profile)
    return image[POINT_MARGIN:-POINT_MARGIN, POINT_MARGIN:-POINT_MARGIN]


def draw_spots(rng, size, _photographs):
    """Return stars or fluorescent puncta on a background that may be non-uniform."""
    count = int(sample_log_uniform(rng, 1e-4, 1e-2) * size**2) + 2
    image = _render_point_sources(rng, size, count, sample_log_uniform(rng, 0.38, 2.5))
    image /= image.max() * sample_log_uniform(rng, 0.3, 1) + 1e-6
    background_level = sample_log_uniform(rng, 0.005, 0.4)
    shading = np.exp(rng.uniform(0, 0.5) * generate_smooth_field(rng, size, 80))
    return _apply_tint(rng, image + background_level * shading)


def render_sharp_stars(rng, size, min_psf_sigma=0.36):
    """Return a (size, size) image of undersampled stars on zero, in units of the noise sigma."""
    count = int(sample_log_uniform(rng, 1e-4, 5e-3) * size**2) + 1
    amplitude = sample_log_uniform(rng, 5, 40 if rng.random() < 0.4 else 500)
    return amplitude * _render_point_sources(rng, size, count, rng.uniform(min_psf_sigma, 0.8))


def render_bright_spots(rng, size):
    """Return a (size, size) image of similar spots well above the detection limit.

    The values are in units of the noise sigma.
    """
    count = int(sample_log_uniform(rng, 5e-4, 4e-3) * size**2)
    psf_sigma = sample_log_uniform(rng, 0.8, 2.2)
    snr = sample_log_uniform(rng, 7, 25)  # Of a matched filter
    return snr / (psf_sigma * np.pi**0.5) * _render_point_sources(rng, size, count, psf_sigma, 0.3)


def draw_cells(rng, size, _photographs):
    """Return a fluorescence micrograph of nuclei, membranes, filaments and vesicles."""
    level_set = generate_smooth_field(rng, size, sample_log_uniform(rng, 20, 110))
    level_set += 0.08 * generate_smooth_field(rng, size, 7)
    interior = (rng.uniform(2, 12) * (level_set - rng.uniform(-0.6, 0.8))).clip(0, 1)
    intensity, texture_contrast = rng.uniform(0.05, 0.6), rng.uniform(0.05, 0.5)
    texture = generate_smooth_field(rng, size, sample_log_uniform(rng, 2, 12))
    image = intensity * interior * np.exp(texture_contrast * texture)
    if rng.random() < 0.3:  # Membranes
        image += interior * (1 - interior) * rng.uniform(0.5, 3)
    if rng.random() < 0.6:
        image += render_filaments(rng, size) * (interior + 0.03)
    if rng.random() < 0.4:  # Vesicles
        psf_sigma = sample_log_uniform(rng, 0.8, 2.5)
        image += interior * _render_point_sources(rng, size, size**2 // 500, psf_sigma) / 3
    in_focus = blur_gaussian(image, sample_log_uniform(rng, 0.5, 2.5))
    image = in_focus + rng.uniform(0, 0.8) * blur_gaussian(image, 5)
    image /= np.quantile(image, 0.999) + 1e-3
    return _apply_tint(rng, image * rng.uniform(0.5, 1) + sample_log_uniform(rng, 0.003, 0.2))


def render_filaments(rng, size):
    """Return a (size, size) image of curved lines with a preferred direction."""
    canvas = Image.new("F", (2 * size, 2 * size))
    context = ImageDraw.Draw(canvas)
    mean_angle = rng.uniform(0, np.pi)
    n_segments = rng.integers(3, 30)
    angle_sigma = sample_log_uniform(rng, 0.15, 3)
    for _ in range(int(rng.uniform(0.005, 0.05) * size**2 / n_segments)):
        start_angle = rng.normal(mean_angle, angle_sigma)
        angles = start_angle + np.cumsum(rng.normal(0, 1 / n_segments, n_segments))
        segments = 7 * np.c_[np.cos(angles), np.sin(angles)]
        vertices = rng.uniform(0, 2 * size, 2) + np.cumsum(segments, 0)
        context.line(vertices.ravel().tolist(), rng.lognormal(-0.7, 0.6), int(rng.integers(1, 5)))
    return np.array(canvas.reduce(2))


def _apply_tint(rng, grey):
    """Return the 2-D image `grey` as RGB, with a random gain per channel."""
    return grey * rng.uniform(0.5, 1, (3, 1, 1)).astype(np.float32)


def draw_flat_field(rng, size, _photographs):
    """Return a nearly constant image, such as a wall, a sky or a dark frame."""
    amplitude = sample_log_uniform(rng, 0.002, 0.2)
    shading = amplitude * generate_smooth_field(rng, size, sample_log_uniform(rng, 60, 400))
    return _apply_tint(rng, rng.uniform(0.1, 0.8) + shading)


# The sampling weight of each generator
NATURAL_SUBJECTS = {
    draw_photograph: 80,
    draw_fabric: 6,
    draw_lattice: 3,
    draw_texture: 5,
    draw_graphic: 4,
    draw_spots: 2,
    draw_cells: 2,
    draw_flat_field: 1,
}
SCIENTIFIC_SUBJECTS = {
    draw_photograph: 30,
    draw_fabric: 2,
    draw_lattice: 5,
    draw_texture: 2,
    draw_graphic: 3,
    draw_spots: 20,
    draw_cells: 38,
    draw_flat_field: 5,
}


def draw_subject(rng, size, n_channels, photographs, subject_weights):
    """Return a float32 (n_channels, size, size) image from 0 to 1, randomly rotated and flipped.

    `subject_weights` maps subject generators to their sampling weights.
    """
    image = sample_key(rng, subject_weights)(rng, size, photographs)
    image = np.rot90(image, rng.integers(4), (1, 2))[:, :, :: rng.choice([1, -1])]
    if n_channels == 1:
        image = compute_luma(image)[None]
    return np.ascontiguousarray(image.clip(0, 1), np.float32)


def draw_discrete_image(rng, size, n_channels, photographs):
    """Return a dithered image, mask or label image, whose content resembles noise."""
    subject_weights = SCIENTIFIC_SUBJECTS | {draw_photograph: 100}
    grey = draw_subject(rng, size, 1, photographs, subject_weights)[0]
    kind = sample_key(rng, {"error_diffusion": 3, "ordered_dither": 1, "labels": 2, "points": 2})
    if kind == "error_diffusion":
        image = np.array(Image.fromarray((255 * grey).astype(np.uint8)).convert("1"), np.float32)
    elif kind == "ordered_dither":
        image = np.float32(grey > np.tile(BAYER_DITHER_MATRIX, (size // 4,) * 2))
    elif kind == "labels":
        image, label_count = ndimage.label(grey > np.quantile(grey, rng.uniform(0.4, 0.95)))
        image = np.minimum(image, rng.choice([1, label_count]))
    else:
        image = np.zeros_like(grey)
        point_count = int(sample_log_uniform(rng, 3e-4, 2e-2) * size**2) + 3
        image[*rng.integers(0, size, (2, point_count))] = np.arange(1, point_count + 1)
    return np.repeat(np.float32(image / max(1, image.max()))[None], n_channels, axis=0)
