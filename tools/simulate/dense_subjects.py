"""Generators of dense scenes, which leave no flat region in which to measure the noise.

A generator takes `(rng, size)` and returns a (size, size) array in arbitrary units.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from tools.simulate.subjects import (
    blur_gaussian,
    draw_lattice,
    generate_smooth_field,
    render_filaments,
    sample_key,
    sample_log_uniform,
)


def draw_dense_scene(rng, size):
    """Return a float32 (size, size) scene from 0 to 1: one or two patterns, perhaps blurred."""
    scene = _standardize_scene(sample_key(rng, DENSE_SUBJECTS)(rng, size))
    if rng.random() < 0.2:
        second = _standardize_scene(sample_key(rng, DENSE_SUBJECTS)(rng, size))
        scene = scene + sample_log_uniform(rng, 0.05, 1) * second
    if rng.random() < 0.3:
        scene = blur_gaussian(scene, sample_log_uniform(rng, 0.4, 1.5))
    scene = scene - scene.min()
    if rng.random() < 0.3:  # Uneven illumination or density
        scene = scene * np.exp(rng.uniform(0, 1) * generate_smooth_field(rng, size, size / 2))
    scene = np.rot90(scene, rng.integers(4))
    return np.ascontiguousarray(scene / (scene.max() or 1), np.float32)


def draw_crowded_points(rng, size):
    """Return stars or emitters up to the confusion limit, with equal or heavy-tailed fluxes."""
    count = int(sample_log_uniform(rng, 2e-3, 0.3) * size**2) + 1
    fluxes = {
        "equal": np.ones(count),
        "lognormal": rng.lognormal(0, rng.uniform(0.2, 1.5), count),
        "pareto": 1 + rng.pareto(rng.uniform(0.8, 2.5), count),
    }[sample_key(rng, {"equal": 1, "lognormal": 2, "pareto": 2})]
    points = np.bincount(rng.integers(size**2, size=count), fluxes, size**2).reshape(size, size)
    psf_sigma = sample_log_uniform(rng, 0.55, 2.5)
    scene = ndimage.gaussian_filter(points, psf_sigma * rng.lognormal(0, 0.1, 2))
    halo_weight = rng.choice([0, rng.uniform(0, 1)])
    return scene + halo_weight * blur_gaussian(scene, psf_sigma * rng.uniform(1.5, 4))


def draw_random_field(rng, size):
    """Return a Gaussian field with a random spectrum, often through a nonlinear function."""
    y, x = np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)
    angle = rng.choice([0, rng.uniform(0, np.pi)])
    stretch = rng.choice([1, sample_log_uniform(rng, 1, 12)])
    along, across = np.cos(angle) * y + np.sin(angle) * x, np.cos(angle) * x - np.sin(angle) * y
    frequency = np.hypot(along * stretch, across)
    cutoff = sample_log_uniform(rng, 0.02, 0.25)
    kind = sample_key(rng, {"power_law": 2, "low_pass": 2, "band_pass": 2})
    if kind == "power_law":
        amplitude = (frequency + cutoff / 5) ** -rng.uniform(1.3, 3)
    elif kind == "low_pass":
        amplitude = np.exp(-((frequency / cutoff) ** rng.uniform(1, 3)))
    else:
        amplitude = np.exp(-(((frequency / cutoff - 1) / rng.uniform(0.1, 0.6)) ** 2))
    spectrum = np.fft.rfft2(rng.standard_normal((size, size))) * amplitude
    field = _standardize_scene(np.fft.irfft2(spectrum, (size, size)))
    gain = sample_log_uniform(rng, 0.7, 5)
    functions = {
        lambda: field: 3,
        lambda: np.tanh(gain * (field - rng.uniform(0, 1))): 3,
        lambda: abs(field) * rng.choice([1, -1]): 1,
        lambda: np.exp(rng.uniform(0.3, 1.5) * field): 1,
        lambda: np.exp(-((gain * field) ** 2)): 1,
        lambda: np.gradient(abs(field))[0]: 0.5,
    }
    return sample_key(rng, functions)()


def draw_fringes(rng, size):
    """Return the contour fringes of a smooth surface, as in an interferogram or wood grain."""
    feature_size = sample_log_uniform(rng, 15, 150)
    surface = generate_smooth_field(rng, size, feature_size)
    phase = surface * feature_size * sample_log_uniform(rng, 0.1, 1.5)
    return np.tanh(sample_log_uniform(rng, 0.3, 4) * np.sin(phase))


def draw_tessellation(rng, size):
    """Return Voronoi cells as flat grains, as walls, or as the distance from their seeds."""
    is_background = rng.random((size, size)) > sample_log_uniform(rng, 2e-3, 0.04)
    is_background[0, 0] = False
    distances, nearest = ndimage.distance_transform_edt(is_background, return_indices=True)
    grains = rng.random((size, size))[*nearest]
    kind = sample_key(rng, {"grains": 2, "walls": 2, "distance": 1, "domes": 1})
    if kind == "distance":
        return distances * rng.choice([1, -1])
    if kind == "domes":
        return grains * np.exp(-((distances / distances.mean()) ** rng.uniform(1, 6)))
    if kind == "walls":
        is_wall = ndimage.maximum_filter(grains, 2) != ndimage.minimum_filter(grains, 2)
        grains = is_wall * rng.choice([1, -1]) + rng.uniform(0, 1) * grains
    return blur_gaussian(grains, rng.choice([0, 1, 1]) * rng.uniform(0.5, 1.5))


def draw_dead_leaves(rng, size):
    """Return overlapping discs or rectangles, which cover the image."""
    supersampling = int(rng.integers(1, 3))
    canvas = Image.new("F", (size * supersampling,) * 2)
    context = ImageDraw.Draw(canvas)
    draw_shape = context.ellipse if rng.random() < 0.7 else context.rectangle
    diameter = sample_log_uniform(rng, 4, 20)
    count = int(rng.uniform(0.3, 2) * (size / diameter) ** 2) + 2
    corners = rng.uniform(-0.05, 1, (count, 2)) * size
    extents = diameter * rng.lognormal(0, rng.uniform(0, 0.6), (count, 1))
    boxes = np.c_[corners, corners + extents] * supersampling
    for box, value in zip(boxes.tolist(), rng.random(count).tolist(), strict=True):
        draw_shape(box, value)
    return np.array(canvas.reduce(supersampling))


def draw_radiograph(rng, size):
    """Return the thickness of many overlapping spheres or cylinders, sampled without blur."""
    y, x = np.indices((size, size), np.float32)
    max_radius, scene = sample_log_uniform(rng, 4, 25), np.zeros((size, size), np.float32)
    is_cylinder, mean_angle, spread = rng.random() < 0.5, rng.uniform(0, np.pi), rng.uniform(0.1, 2)
    for _ in range(rng.integers(15, 70)):
        dy, dx = y - rng.uniform(0, size), x - rng.uniform(0, size)
        angle, radius = rng.normal(mean_angle, spread), max_radius * rng.uniform(0.2, 1)
        if is_cylinder:
            squares = (float(np.cos(angle)) * dy + float(np.sin(angle)) * dx) ** 2
        else:
            squares, radius = dy * dy + dx * dx, 2 * radius
        scene += np.sqrt(np.maximum(radius**2 - squares, 0))
    return scene


def draw_modules(rng, size):
    """Return random rectangular modules, as in a matrix code, a bar code or a sensor array."""
    height, width = rng.integers(2, 9, 2) if rng.random() < 0.7 else (rng.integers(1, 4), size)
    values = rng.random((size // height + 1, size // width + 1))
    values = values > 0.5 if rng.random() < 0.6 else values
    return values.astype(float).repeat(height, axis=0).repeat(width, axis=1)[:size, :size]


def draw_fibres(rng, size):
    """Return a dense network of filaments."""
    fibres = sum(render_filaments(rng, size) for _ in range(rng.integers(1, 4)))
    return blur_gaussian(fibres, sample_log_uniform(rng, 0.4, 1.6))


def draw_crystal(rng, size):
    """Return a lattice whose peaks may be sharpened, as atom columns are."""
    return np.exp(rng.uniform(0.1, 1.5) * _standardize_scene(draw_lattice(rng, size, None)[0]))


def _standardize_scene(scene):
    """Return `scene` with zero mean and unit variance."""
    return (scene - scene.mean()) / (scene.std() or 1)


# The sampling weight of each generator
DENSE_SUBJECTS = {
    draw_crowded_points: 5,
    draw_random_field: 7,
    draw_fringes: 3,
    draw_tessellation: 3,
    draw_dead_leaves: 1.5,
    draw_radiograph: 2,
    draw_modules: 1.5,
    draw_fibres: 1.5,
    draw_crystal: 1,
}
