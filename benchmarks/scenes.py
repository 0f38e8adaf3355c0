"""Dense synthetic scenes that look nothing like photographs. No training code draws them.

Each generator takes `(rng, size)` and returns a (size, size) array in arbitrary units.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage, signal, special


def draw_scene(index, size):
    """Return the name of generator `index`, cyclically, and a scene of it scaled to [0, 1]."""
    generator = GENERATORS[index % len(GENERATORS)]
    scene = generator(np.random.default_rng([7, index]), size).astype(float)
    return generator.__name__.removeprefix("draw_"), (scene - scene.min()) / np.ptp(scene)


def _get_radii(rng, size):
    """Return the distance of each pixel from a random centre."""
    return np.hypot(*(np.indices((size, size)) - rng.uniform(0, size, (2, 1, 1))))


def draw_turing_pattern(rng, size):
    """Return the labyrinth or spots of an activator-inhibitor system."""
    state, width, bias = rng.normal(size=(size, size)), rng.uniform(0.9, 3), rng.uniform(0, 0.4)
    for _ in range(20):
        activation = ndimage.gaussian_filter(state, width) - ndimage.gaussian_filter(
            state, 2 * width
        )
        state = np.tanh(5 * activation + bias)
    return state


def draw_zone_plate(rng, size):
    """Return rings whose frequency grows with the radius."""
    return np.cos(_get_radii(rng, size) ** 2 * rng.uniform(0.2, 0.8) / size)


def draw_powder_pattern(rng, size):
    """Return the rings of a powder diffraction pattern on a decaying background."""
    radii = _get_radii(rng, size)
    scene = 3 / (1 + radii / 30)
    for radius in rng.uniform(10, 1.2 * size, 40):
        scene += rng.lognormal(0, 1) / (1 + ((radii - radius) / rng.uniform(0.7, 2)) ** 2)
    return scene


def draw_sinogram(rng, size):
    """Return the projections of many small balls at all angles."""
    angles, offsets = np.linspace(0, np.pi, size)[:, None], np.arange(size) - size / 2
    scene = np.zeros((size, size))
    for _ in range(rng.integers(20, 150)):
        centres = rng.uniform(0, size / 2) * np.cos(angles - rng.uniform(0, 2 * np.pi))
        scene += np.sqrt((rng.uniform(1.5, 7) ** 2 - (offsets - centres) ** 2).clip(0))
    return scene


def draw_seismic_section(rng, size):
    """Return folded and faulted layers, convolved with a Ricker wavelet."""
    times = np.arange(-20, 21) / rng.uniform(1.3, 3.5)
    trace = np.convolve(
        rng.laplace(size=3 * size), (1 - times**2) * np.exp(-(times**2) / 2), "same"
    )
    shifts = np.cumsum(ndimage.gaussian_filter1d(rng.normal(0, 2.5, size), 8))
    shifts += np.cumsum(rng.normal(0, 8, size) * (rng.random(size) < 0.02))
    return np.interp(size + np.arange(size)[:, None] + shifts, np.arange(3 * size), trace)


def draw_spectrogram(rng, size):
    """Return the magnitude spectrogram of overlapping chirps."""
    times = np.linspace(0, 1, 64 * size + 512)
    sound = sum(
        rng.lognormal()
        * signal.chirp(times, *rng.uniform(0, 32 * size, 1), 1, rng.uniform(0, 32 * size))
        for _ in range(rng.integers(8, 40))
    )
    frames = np.lib.stride_tricks.sliding_window_view(sound, 2 * size)[::64][:size]
    return abs(np.fft.rfft(frames * np.hanning(2 * size)))[:, :size].T


def draw_julia_set(rng, size):
    """Return the smoothed escape time of a Julia set."""
    axis = np.linspace(-1, 1, size) * rng.uniform(0.5, 1.3)
    points, constant = axis[:, None] * 1j + axis, 0.7885 * np.exp(1j * rng.uniform(1.4, 3.2))
    scene = np.zeros((size, size))
    for _ in range(40):
        points = np.where(abs(points) < 50, points**2 + constant, points)
        scene += np.exp(-abs(points))
    return scene


def draw_truchet_tiles(rng, size):
    """Return a maze of quarter circles."""
    period = rng.uniform(6, 16)
    cells, phases = np.divmod(np.indices((size, size)) / period, 1)
    is_flipped = (rng.random((size, size)) < 0.5)[*cells.astype(int)]
    y, x = phases[0], np.where(is_flipped, 1 - phases[1], phases[1])
    distances = np.minimum(abs(np.hypot(x, y) - 0.5), abs(np.hypot(1 - x, 1 - y) - 0.5))
    return np.exp(-((distances * period / rng.uniform(0.8, 1.6)) ** 2))


def draw_gel(rng, size):
    """Return the lanes and bands of an electrophoresis gel."""
    lane_width = int(rng.integers(8, 24))
    bands = rng.exponential(size=(size, size)) * (rng.random((size, size)) < rng.uniform(0.05, 0.3))
    columns = np.arange(size)
    scene = bands[:, columns // lane_width] * (columns % lane_width > 2)
    return ndimage.gaussian_filter(scene, rng.uniform(0.7, 1.5))


def draw_bacteria(rng, size):
    """Return a crowded layer of rods with the halo of phase contrast."""
    canvas = Image.new("F", (2 * size, 2 * size))
    length = rng.uniform(8, 24)
    for _ in range(int(rng.uniform(0.3, 1) * size**2 / length / 2)):
        start, angle = rng.uniform(0, 2 * size, 2), rng.uniform(0, np.pi)
        end = start + length * np.array([np.cos(angle), np.sin(angle)])
        ImageDraw.Draw(canvas).line([*start, *end], rng.uniform(0.6, 1), int(length / 3))
    rods = np.array(canvas.reduce(2))
    return ndimage.gaussian_filter(rods, 2.5) - ndimage.gaussian_filter(rods, 0.7)


def draw_hologram(rng, size):
    """Return the in-line hologram of many particles."""
    wave, scale = np.ones((size, size), complex), rng.uniform(15, 60)
    for _ in range(rng.integers(10, 60)):
        radii = _get_radii(rng, size)
        wave += 0.4 * np.exp(1j * radii**2 / scale - (radii / scale * 1.3) ** 2)
    return abs(wave) ** 2


def draw_airy_emitters(rng, size):
    """Return single molecules under a diffraction-limited objective."""
    radii = np.hypot(*np.mgrid[-12:13, -12:13]).clip(1e-3) * rng.uniform(0.6, 1.5)
    emitters = rng.gamma(3, size=(size, size)) * (
        rng.random((size, size)) < rng.uniform(0.005, 0.08)
    )
    return signal.fftconvolve(emitters, (special.j1(radii) / radii) ** 2, "same")


def draw_ising_domains(rng, size):
    """Return magnetic domains after a quench, through a slightly blurred probe."""
    spins = rng.choice([-1.0, 1.0], (size, size))
    for _ in range(rng.integers(3, 25)):
        spins = np.sign(ndimage.uniform_filter(spins, 3) + rng.normal(0, 0.15, spins.shape))
    return ndimage.gaussian_filter(spins, rng.uniform(0.5, 1.2))


def draw_hillshade(rng, size):
    """Return the shaded relief of ridged terrain."""
    height = sum(
        width**2 * -abs(ndimage.gaussian_filter(rng.normal(size=(size, size)), width))
        for width in rng.uniform(1.5, 3) * 2.0 ** np.arange(4)
    )
    y_slope, x_slope = np.gradient(height * rng.uniform(0.5, 3))
    return (1 + x_slope + y_slope) / np.sqrt(1 + x_slope**2 + y_slope**2)


def draw_stirred_dye(rng, size):
    """Return stripes of dye after a few cycles of chaotic mixing."""
    coordinates = np.indices((2 * size, 2 * size)) * np.pi / size
    for step in range(rng.integers(4, 8)):
        shear = np.sin(2 * coordinates[step % 2] + rng.uniform(0, 2 * np.pi))
        coordinates[1 - step % 2] += 0.9 * shear
    return np.sin(3 * coordinates[0]).reshape(size, 2, size, 2).mean(axis=(1, 3))


GENERATORS = [
    draw_turing_pattern,
    draw_zone_plate,
    draw_powder_pattern,
    draw_sinogram,
    draw_seismic_section,
    draw_spectrogram,
    draw_julia_set,
    draw_truchet_tiles,
    draw_gel,
    draw_bacteria,
    draw_hologram,
    draw_airy_emitters,
    draw_ising_domains,
    draw_hillshade,
    draw_stirred_dye,
]
