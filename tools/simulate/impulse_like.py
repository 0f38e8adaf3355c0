"""Simulators of signal and noise that resemble impulses, and that impulse removal must keep.

They have the signature of the simulators in `tools.simulate.noises`, and return one channel.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from tools.simulate.noises import NoisySample
from tools.simulate.subjects import (
    NATURAL_SUBJECTS,
    SCIENTIFIC_SUBJECTS,
    TEXT_CHARACTERS,
    blur_gaussian,
    generate_smooth_field,
    sample_key,
    sample_log_uniform,
)

MIN_PSF_SIGMA = 0.39  # In pixels. Such a star has 4% of its peak in the adjacent pixel.


def simulate_line_art(rng, subjects, size):
    """Simulate aliased lines, text, shapes or a periodic pattern, at any contrast to the noise."""
    renderers = {render_lines: 3, render_text: 4, render_shapes: 2, render_pattern: 3}
    mask = sample_key(rng, renderers)(rng, size)
    if rng.random() < 0.2:
        mask = mask | sample_key(rng, renderers)(rng, size)
    mask = np.rot90(mask, rng.integers(4))
    contrast = sample_log_uniform(rng, 6, 100 if rng.random() < 0.6 else 3e4)
    background_contrast = rng.choice([0, sample_log_uniform(rng, 2, 60)])
    background = background_contrast * subjects.draw_image(NATURAL_SUBJECTS)[0]
    foreground = contrast * np.exp(rng.choice([0, 0, 0.3]) * generate_smooth_field(rng, size, 40))
    clean = np.where(mask, foreground + rng.integers(2) * background, background)
    if rng.random() < 0.15:
        clean = blur_gaussian(clean, rng.uniform(0.25, 0.6))
    if rng.random() < 0.4:
        clean = clean.max() - clean
    noisy = _add_sensor_noise(rng, clean)
    if rng.random() < 0.2:  # An overlay, which is drawn after the noise
        noisy = np.where(mask, clean, noisy)
    return NoisySample(clean[None], noisy[None])


def render_lines(rng, size):
    """Return a (size, size) mask of one-pixel lines and ellipses."""
    canvas = Image.new("1", (size, size))
    context = ImageDraw.Draw(canvas)
    for _ in range(int(sample_log_uniform(rng, 1, 40))):
        centre, radius = rng.integers(0, size, 2), sample_log_uniform(rng, 2, 2 * size)
        angle = rng.integers(4) * np.pi / 4 if rng.random() < 0.5 else rng.uniform(0, np.pi)
        offset = np.rint(radius * np.array([np.cos(angle), np.sin(angle)]))
        if rng.random() < 0.8:
            context.line([*(centre - offset), *(centre + offset)], 1)
        else:
            context.ellipse([*(centre - abs(offset) - 1), *(centre + abs(offset) + 1)], None, 1)
    return np.array(canvas)


def render_text(rng, size):
    """Return a (size, size) mask of small aliased text, with or without dot leaders."""
    canvas = Image.new("1", (size, size))
    font_size = int(rng.integers(7, 17))
    is_bitmap_font = rng.random() < 0.2
    font = (
        ImageFont.load_default_imagefont() if is_bitmap_font else ImageFont.load_default(font_size)
    )
    leader = rng.choice(["", ".", ". ", ".  "])
    for top in range(0, size, round(font_size * sample_log_uniform(rng, 1.1, 3))):
        start, end = ("".join(rng.choice(TEXT_CHARACTERS, rng.integers(2, 24))) for _ in range(2))
        line = start + leader * int(rng.integers(3, 30)) + end
        ImageDraw.Draw(canvas).text((int(rng.integers(-40, 8)), top), line, 1, font)
    return np.array(canvas)


def render_shapes(rng, size):
    """Return a (size, size) mask of filled rectangles and triangles."""
    canvas = Image.new("1", (size, size))
    context = ImageDraw.Draw(canvas)
    for _ in range(int(sample_log_uniform(rng, 1, 30))):
        corner, extent = rng.integers(0, size, 2), sample_log_uniform(rng, 2, size / 2)
        if rng.random() < 0.6:
            context.rectangle([*corner, *(corner + extent * rng.uniform(0.5, 1, 2))], 1)
        else:
            context.polygon((corner + extent * rng.uniform(-2, 2, (3, 2))).ravel().tolist(), 1)
    return np.array(canvas)


def render_pattern(rng, size):
    """Return a (size, size) mask of checks, a tiled motif or random modules, in a rectangle."""
    kind = sample_key(rng, {"checks": 2, "motif": 2, "modules": 1})
    if kind == "checks":
        cells = np.indices((size, size)).sum(axis=0) % 2 == 1
    elif kind == "motif":
        motif = rng.random(rng.integers(2, 7, 2)) < rng.uniform(0, 0.6)
        motif[0, 0] = True
        cells = np.tile(motif, (size // 2,) * 2)
    else:
        cells = rng.random((size, size)) < rng.uniform(0.2, 0.7)
    cell_size = rng.integers(2, 5) if kind == "modules" else rng.choice([1, 1, 1, 2, 3])
    pattern = cells[np.ix_(*[np.arange(size) // cell_size] * 2)]
    top, left = rng.integers(-size // 4, size // 2, 2).clip(0)
    height, width = rng.integers(16, size, 2)
    mask = np.zeros((size, size), bool)
    mask[top : top + height, left : left + width] = True
    return mask & pattern


def simulate_crowded_stars(rng, _subjects, size):
    """Simulate sparse to confused stars with power-law fluxes, often on a structured background."""
    supersampling = 3
    count = int(sample_log_uniform(rng, 1e-3, 0.3) * size**2)
    fluxes = (1 + rng.pareto(rng.uniform(0.6, 1.8), count)).clip(None, 1e4)
    positions = rng.integers(0, size * supersampling, (2, count))
    if rng.random() < 0.3:  # Centred on pixels, where a star has the faintest wings
        positions -= positions % supersampling
    sources = np.zeros((size * supersampling,) * 2, np.float32)
    np.add.at(sources, tuple(positions), fluxes)
    psf_sigma = sample_log_uniform(rng, MIN_PSF_SIGMA, 1.2)
    for axis in 0, 1:
        sigma = supersampling * max(MIN_PSF_SIGMA, psf_sigma * rng.lognormal(0, 0.1))
        sources = sigma * ndimage.gaussian_filter1d(sources, sigma, axis)
        sources = sources.take(range(0, size * supersampling, supersampling), axis)
    halo_weight = rng.choice([0, rng.uniform(0, 0.6)])
    clean = 2 * np.pi * (sources + halo_weight * blur_gaussian(sources, rng.uniform(1, 3)))
    if rng.random() < 0.5:
        nebula = generate_smooth_field(rng, size, sample_log_uniform(rng, 5, 60))
        clean += sample_log_uniform(rng, 0.1, 10) * np.exp(rng.uniform(0.3, 1.2) * nebula)
    clean *= sample_log_uniform(rng, 0.5, 100)
    noisy = _add_sensor_noise(rng, clean)
    if rng.random() < 0.2:
        noisy = noisy.clip(None, np.quantile(noisy, 1 - sample_log_uniform(rng, 3e-4, 1e-2)))
    return NoisySample(clean[None], noisy[None])


def simulate_bayer_frame(rng, subjects, size):
    """Simulate a colour mosaic that is read as a grey image."""
    colours = subjects.draw_image(NATURAL_SUBJECTS, n_channels=3) ** 2.2
    colours *= sample_log_uniform(rng, 20, 2000) * rng.uniform(0.3, 1, (3, 1, 1))
    clean = np.choose((np.indices((size, size)) % 2).sum(axis=0), colours)
    return NoisySample(clean[None], _add_sensor_noise(rng, clean)[None])


def simulate_heavy_tailed_noise(rng, subjects, size):
    """Simulate noise with frequent outliers of a few sigma, such as random telegraph noise.

    The denoiser removes these. If the isolated ones are interpolated first, it takes the remaining
    pairs for signal.
    """
    clean = sample_log_uniform(rng, 2, 100) * subjects.draw_image(SCIENTIFIC_SUBJECTS)
    is_outlier = rng.random((size, size)) < sample_log_uniform(rng, 0.005, 0.15)
    signs = np.where(rng.random((size, size)) < rng.choice([0, 0.5, 1]), -1, 1)
    offsets = rng.uniform(2, 7) * rng.lognormal(0, rng.uniform(0, 0.25), (size, size))
    return NoisySample(clean, rng.normal(clean + is_outlier * signs * offsets))


def add_bright_object(rng, plane):
    """Return `plane` with a rectangle or star far above its range, and a mask of that object."""
    size = len(plane)
    distances = abs(np.indices(plane.shape) - rng.uniform(0, size, (2, 1, 1)))
    if rng.random() < 0.5:
        profile = np.float32((distances < rng.uniform(2, size / 4, (2, 1, 1))).all(axis=0))
    else:
        profile = np.exp(-(distances**2).sum(axis=0) / 2 / rng.uniform(0.6, 3) ** 2)
    value_range = np.ptp(plane) or 1
    signal = sample_log_uniform(rng, 2, 1e4) * profile
    noise = rng.choice([0, sample_log_uniform(rng, 0.01, 0.3)]) * rng.normal(0, np.sqrt(signal))
    return np.float32(plane + value_range * (signal + noise)), signal > 0.1


def _add_sensor_noise(rng, clean):
    """Return `clean`, in units of the read noise, with read noise and optional photon noise."""
    gain = rng.choice([0, sample_log_uniform(rng, 0.01, 1)])
    noisy = rng.normal(clean, np.sqrt(1 + gain * clean.clip(0)) * (rng.random() < 0.93))
    step = sample_log_uniform(rng, 0.05, 1)
    return step * np.rint(noisy / step) if rng.random() < 0.5 else noisy
