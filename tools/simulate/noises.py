"""Noise simulators.

A simulator takes `(rng, subjects, size)`, where `subjects` is a `SubjectSampler`, and returns a
`NoisySample`. `simulate_sample` picks a simulator from a table of weights and runs it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import ndimage

from tools.simulate.camera import (
    apply_jpeg_compression,
    downscale_image,
    magnify_image,
    simulate_camera_pair,
)
from tools.simulate.subjects import (
    LUMA_WEIGHTS,
    NATURAL_SUBJECTS,
    SCIENTIFIC_SUBJECTS,
    blur_gaussian,
    draw_discrete_image,
    draw_graphic,
    draw_photograph,
    draw_subject,
    draw_texture,
    generate_smooth_field,
    render_bright_spots,
    render_sharp_stars,
    sample_key,
    sample_log_uniform,
)

LOW_QUALITY_RANGE = 10, 45  # Of JPEG compression


@dataclass(frozen=True)
class NoisySample:
    """A clean and a noisy image, and what is known about the noise.

    Attributes
    ----------
    clean, noisy : (n_channels, size, size) arrays
        In any units.
    variance_function : callable, optional
        Maps intensity to the noise variance before clipping. None if there is no closed form.
    field : (size, size) array or float
        The factor on the standard deviation at each pixel.
    is_white : bool
        Whether the noise is spatially uncorrelated.
    limits : pair of floats
        The lower and upper values at which `noisy` was clipped.
    has_noise : bool
        Whether the estimator should report noise.
    is_photon_noise : bool
        Whether the variance is that of photon counts plus read noise.
    """

    clean: np.ndarray
    noisy: np.ndarray
    variance_function: Callable | None = None
    field: np.ndarray | float = 1.0
    is_white: bool = False
    limits: tuple = (-np.inf, np.inf)
    has_noise: bool = True
    is_photon_noise: bool = False


@dataclass(frozen=True)
class SubjectSampler:
    """The arguments of `draw_subject` that are fixed for one sample."""

    rng: np.random.Generator
    size: int
    n_channels: int
    photographs: list

    def draw_image(self, subject_weights, size=None, n_channels=None):
        """Return a clean image; `size` and `n_channels` override those of the sampler."""
        size, n_channels = size or self.size, n_channels or self.n_channels
        return draw_subject(self.rng, size, n_channels, self.photographs, subject_weights)


def simulate_sample(rng, size, n_channels, photographs, simulator_weights):
    """Return a float32 `NoisySample` from a simulator that is sampled from `simulator_weights`."""
    simulator = sample_key(rng, simulator_weights)
    return run_simulator(rng, simulator, SubjectSampler(rng, size, n_channels, photographs))


def run_simulator(rng, simulator, subjects):
    """Return the `NoisySample` of `simulator` for the sampler `subjects`, as float32."""
    sample = simulator(rng, subjects, subjects.size)
    return replace(sample, clean=np.float32(sample.clean), noisy=np.float32(sample.noisy))


def simulate_gaussian_noise(rng, subjects, size):
    """Simulate white Gaussian noise, sometimes varying with channel or position, or clipped."""
    clean = subjects.draw_image(NATURAL_SUBJECTS)
    sigma_range = (12, 70) if rng.random() < 0.7 else (1.5, 110)
    sigma = sample_log_uniform(rng, *sigma_range) / 255
    sigmas = np.full((len(clean), 1, 1), sigma, np.float32)
    if rng.random() < 0.08:
        sigmas *= rng.lognormal(0, 0.35, sigmas.shape)
    field = _sample_sigma_field(rng, size, probability=0.12)
    noisy = clean + sigmas * field * _sample_normal(rng, clean.shape)
    sample = NoisySample(clean, noisy, lambda levels: sigmas**2 + 0 * levels, field, is_white=True)
    return _quantize_sample(sample) if rng.random() < 0.3 else sample


def simulate_weak_noise(rng, subjects, _size):
    """Simulate weak white noise, or none, on the most textured of three sharp images."""
    subject_weights = {partial(draw_photograph, zoom=rng.uniform(0.5, 1)): 8, draw_texture: 1.5}
    images = [subjects.draw_image(subject_weights) for _ in range(3)]
    clean = max(images, key=lambda image: np.median(abs(np.diff(image))))
    if rng.random() < 0.25:
        return NoisySample(clean, clean, has_noise=False)
    sigma = sample_log_uniform(rng, 1.5, 12) / 255
    noisy = clean + sigma * _sample_normal(rng, clean.shape)
    sample = NoisySample(clean, noisy, lambda levels: sigma**2 + 0 * levels, is_white=True)
    return _quantize_sample(sample)


def simulate_photon_noise(rng, subjects, _size):
    """Simulate photon noise, with optional detector multiplication, read noise and quantization."""
    clean = subjects.draw_image(SCIENTIFIC_SUBJECTS)
    peak_range = (0.3, 10) if rng.random() < 0.3 else (5, 2000)
    peak = sample_log_uniform(rng, *peak_range)  # The expected photon count at intensity 1
    counts = rng.poisson(peak * clean).astype(np.float32)
    excess_variance = 0 if rng.random() < 0.6 else rng.uniform(0.1, 1)
    if excess_variance:
        counts = rng.gamma(counts / excess_variance, excess_variance).astype(np.float32)
    read_sigma = 0 if rng.random() < 0.4 else sample_log_uniform(rng, 0.1, 4)
    noisy = (counts + read_sigma * _sample_normal(rng, clean.shape)) / peak
    if rng.random() < 0.5:
        n_levels = peak * sample_log_uniform(rng, 1, 30) if excess_variance or read_sigma else peak
        noisy = np.rint(noisy * n_levels) / n_levels

    def compute_variance(levels):
        """Return the variance of `noisy` at the intensities `levels`."""
        return ((1 + excess_variance) * peak * levels.clip(0) + read_sigma**2) / peak**2

    sample = NoisySample(clean, noisy, compute_variance, is_white=True, is_photon_noise=True)
    variant = sample_key(rng, {"linear": 9, "saturated": 2 * (peak > 10), "blurred": 7, "gamma": 1})
    if variant == "saturated":
        return replace(sample, noisy=noisy.clip(None, 1), limits=(-np.inf, 1))
    if variant == "blurred":  # By the amplifier of a scanning detector, or by interpolation
        blur_image = _create_detector_blur(rng)
        impulse = np.zeros((1, 25, 25))
        impulse[0, 12, 12] = 1
        variance_gain = np.sum(blur_image(impulse) ** 2)
        return NoisySample(
            blur_image(clean),
            blur_image(noisy),
            lambda levels: variance_gain * compute_variance(levels),
        )
    if variant == "gamma":
        return NoisySample(clean.clip(0) ** 0.5, noisy.clip(0) ** 0.5)
    return sample


def simulate_read_noise(rng, subjects, size):
    """Simulate low photon counts on a CMOS sensor whose read noise differs between pixels."""
    peak = sample_log_uniform(rng, 2, 60)
    factors = rng.lognormal(0, rng.uniform(0.25, 0.55), (size, size))
    clean = subjects.draw_image(SCIENTIFIC_SUBJECTS) * peak
    read_sigma = sample_log_uniform(rng, 1.5, 6)
    pixel_sigmas = read_sigma * factors / np.sqrt(np.mean(factors**2))
    noisy = rng.poisson(clean) + pixel_sigmas * _sample_normal(rng, clean.shape)
    return NoisySample(
        clean,
        noisy,
        lambda levels: levels.clip(0) + read_sigma**2,
        is_white=True,
        is_photon_noise=True,
    )


def simulate_star_field(rng, _subjects, size):
    """Simulate white or slightly correlated noise on sharp stars, which must count as signal."""
    clean = render_sharp_stars(rng, size)[None] * rng.uniform(0.3, 1)
    clean = blur_gaussian(clean, rng.choice([0, rng.uniform(0.4, 1.5)]))
    noise = _sample_normal(rng, clean.shape)
    if rng.random() < 0.6:
        noise = _create_detector_blur(rng)(noise)
    noise = noise / noise.std()
    gain = rng.choice([0, sample_log_uniform(rng, 0.02, 0.4)])
    noisy = clean + np.sqrt(1 + gain * clean) * noise
    return NoisySample(clean, noisy, lambda levels: 1 + gain * levels.clip(0))


def simulate_night_sky(rng, _subjects, size):
    """Simulate a processed RGB image of stars and galaxies, with noise shared between channels."""
    clean = rng.uniform(0.02, 0.2) * rng.lognormal(0, 0.15, (3, 1, 1))
    sigma, shared_fraction = sample_log_uniform(rng, 1.5, 14) / 255, rng.random()
    for _ in range(4):
        stars = blur_gaussian(render_sharp_stars(rng, size), sample_log_uniform(rng, 0.3, 3))
        clean = clean + rng.lognormal(0, 0.3, (3, 1, 1)) * sigma * stars * rng.uniform(0, 1.5)
    channel_noise = _sample_normal(rng, clean.shape)
    channel_noise = blur_gaussian(channel_noise, rng.choice([0, rng.uniform(0.4, 1.5)]))
    shared_noise = _sample_normal(rng, (1, size, size))
    noise = shared_fraction**0.5 * shared_noise + (1 - shared_fraction) ** 0.5 * channel_noise
    if rng.random() < 0.6:
        noise = _create_detector_blur(rng)(noise)
    noisy = (clean + sigma * noise / noise.std()).clip(0, 1)
    if rng.random() < 0.6:
        noisy = apply_jpeg_compression(rng, noisy)
    return NoisySample(clean.clip(0, 1), noisy)


def simulate_bright_spots(rng, _subjects, size):
    """Simulate photon noise on bright spots only.

    A network that always sees bright spots among many faint ones learns to underestimate them.
    """
    background = sample_log_uniform(rng, 4, 300)
    clean = background + background**0.5 * render_bright_spots(rng, size)[None]
    noisy = rng.poisson(clean)
    return NoisySample(clean, noisy, lambda levels: levels, is_white=True, is_photon_noise=True)


def simulate_speckle(rng, subjects, _size):
    """Simulate multiplicative gamma noise, whose sigma is proportional to intensity."""
    clean = subjects.draw_image(NATURAL_SUBJECTS) ** rng.uniform(1, 2.2) + 0.01
    n_looks = sample_log_uniform(rng, 2, 200)
    noisy = clean * rng.gamma(n_looks, 1 / n_looks, clean.shape).astype(np.float32)
    return NoisySample(clean, noisy, lambda levels: levels**2 / n_looks, is_white=True)


def simulate_film_grain(rng, subjects, size):
    """Simulate film grain: blurred noise that channels may share, strongest in the mid-tones."""
    clean = subjects.draw_image(NATURAL_SUBJECTS)
    noise = _sample_grain(rng, clean.shape, sample_log_uniform(rng, 0.4, 2.4))
    white_sigma = rng.choice([0, sample_log_uniform(rng, 0.05, 0.7)])
    noise = noise + white_sigma * _sample_normal(rng, clean.shape)
    tone_factors = 1 - rng.choice([0, rng.uniform(0, 3)]) * (clean - 0.5) ** 2
    field = _sample_sigma_field(rng, size, probability=0.05)
    sigma = sample_log_uniform(rng, 3, 30) / 255
    noise *= sigma * tone_factors * field * _sample_local_variation(rng, size)
    noisy = (clean + noise).astype(np.float32)
    if rng.random() < 0.4:  # Printing or scanning raises contrast and sharpness.
        contrast, sharpening = rng.uniform(1, 1.8), rng.uniform(0, 1.5)

        def enhance_image(image):
            """Return `image` after unsharp masking and a contrast stretch."""
            sharpened = image + sharpening * (image - blur_gaussian(image, 1))
            return (contrast * (sharpened - 0.5) + 0.5).clip(0, 1)

        clean, noisy = enhance_image(clean), enhance_image(noisy)
    if rng.random() < 0.4:
        noisy = apply_jpeg_compression(rng, noisy)
    elif rng.random() < 0.7:
        noisy = _quantize_image(noisy)
    return NoisySample(clean, noisy, field=field)


def simulate_stripe_noise(rng, subjects, size):
    """Simulate white noise plus a random offset for each row or each column of the sensor."""
    clean = subjects.draw_image(rng.choice([NATURAL_SUBJECTS, SCIENTIFIC_SUBJECTS]))
    sigma = sample_log_uniform(rng, 2, 30) / 255
    shape = (1, size, 1) if rng.random() < 0.6 else (1, 1, size)
    offsets = sample_log_uniform(rng, 0.25, 1.5) * _sample_normal(rng, shape)
    return NoisySample(clean, clean + sigma * (_sample_normal(rng, clean.shape) + offsets))


def simulate_compressed_noise(rng, subjects, _size):
    """Simulate white noise that was then magnified or JPEG-compressed."""
    clean = subjects.draw_image(NATURAL_SUBJECTS)
    noisy = clean + sample_log_uniform(rng, 4, 35) / 255 * _sample_normal(rng, clean.shape)
    if rng.random() < 0.3:
        zoom = rng.uniform(1.1, 2.5)
        return NoisySample(magnify_image(clean, zoom), magnify_image(noisy, zoom))
    quality_range = LOW_QUALITY_RANGE if rng.random() < 0.25 else (62, 99)
    return NoisySample(clean, apply_jpeg_compression(rng, noisy, quality_range))


def simulate_jpeg_artifacts(rng, subjects, _size):
    """Simulate a noise-free image that was compressed so strongly that blocks and ringing show."""
    clean = subjects.draw_image(NATURAL_SUBJECTS)
    return NoisySample(clean, apply_jpeg_compression(rng, clean, LOW_QUALITY_RANGE))


def simulate_film_scan(rng, subjects, size):
    """Simulate a whole scanned frame: soft, grainy, and with a tone curve that crushes shadows."""
    draw_magnified = partial(draw_photograph, zoom=sample_log_uniform(rng, 0.7, 4))
    scene = subjects.draw_image({draw_magnified: 1})
    scene = scene * np.exp(rng.uniform(0, 0.6) * generate_smooth_field(rng, size, size / 2))
    sigma = sample_log_uniform(rng, 2, 14) / 255
    grain = sigma * _sample_grain(rng, scene.shape, sample_log_uniform(rng, 0.3, 1.3))
    grain *= _sample_local_variation(rng, size)
    black = np.quantile(scene, rng.uniform(0, 0.65))
    contrast, toe = rng.uniform(1, 2.5), sample_log_uniform(rng, 0.003, 0.06)
    fog = rng.choice([0, rng.uniform(0, 0.08)])

    def apply_tone_curve(image):
        """Return `image` with a soft knee at `black`, and clipped at white."""
        return (fog + contrast * toe * np.logaddexp(0, (image - black) / toe)).clip(0, 1)

    clean, noisy = apply_tone_curve(scene), apply_tone_curve(scene + grain)
    is_compressed = rng.random() < 0.7
    return NoisySample(
        clean, apply_jpeg_compression(rng, noisy) if is_compressed else _quantize_image(noisy)
    )


def simulate_camera_noise(rng, subjects, size):
    """Simulate the 8-bit output of a camera, optionally downscaled or JPEG-compressed."""
    sensor_size = size if rng.random() < 0.85 else round(size * rng.uniform(1.1, 1.8) / 2) * 2
    # At full resolution, camera images are softer than the training photographs, and often dark.
    draw_magnified = partial(draw_photograph, zoom=sample_log_uniform(rng, 0.75, 3.5))
    is_scientific = rng.random() < (0.45 if subjects.n_channels == 1 else 0.05)
    if is_scientific:  # Microscopes and telescopes often store a single channel as a grey image.
        subject_weights = SCIENTIFIC_SUBJECTS
        grey_weights = np.eye(3)[rng.integers(3)]
    else:
        subject_weights = NATURAL_SUBJECTS | {draw_photograph: 10, draw_magnified: 75}
        grey_weights = LUMA_WEIGHTS
    scene = subjects.draw_image(subject_weights, sensor_size, n_channels=3)
    scene = scene * min(1, rng.uniform(0.3, 1.4)) + rng.uniform(0, 0.08)
    clean, noisy = simulate_camera_pair(rng, scene)
    noisy = np.float32(clean + _sample_local_variation(rng, sensor_size) * (noisy - clean))
    if sensor_size != size:
        clean, noisy = downscale_image(clean, size), downscale_image(noisy, size)
    if subjects.n_channels == 1:
        clean, noisy = (np.einsum("c,cyx->yx", grey_weights, rgb)[None] for rgb in (clean, noisy))
    if rng.random() < 0.45:
        return NoisySample(clean, apply_jpeg_compression(rng, noisy))
    return NoisySample(clean, _quantize_image(noisy))


def simulate_noise_free(rng, subjects, size):
    """Simulate an image without noise: discrete, or 8-bit and possibly JPEG-compressed."""
    if rng.random() < 0.2:
        clean = draw_discrete_image(rng, size, subjects.n_channels, subjects.photographs)
        return NoisySample(clean, clean, has_noise=False)
    # At full resolution, some of the training photographs have visible noise.
    draw_downscaled = partial(draw_photograph, zoom=rng.uniform(0.5, 0.9))
    subject_weights = {draw_photograph: 20, draw_downscaled: 60, draw_graphic: 14}
    clean = subjects.draw_image(NATURAL_SUBJECTS | subject_weights)
    if rng.random() < 0.25:
        clean = magnify_image(clean, rng.uniform(1, 3))
    clean = _quantize_image(clean)
    if rng.random() < 0.2:
        clean = apply_jpeg_compression(rng, clean)
    return NoisySample(clean, clean, has_noise=False)


def add_impulses(rng, image):
    """Return a copy of `image` with sparse or dense impulse noise, and a mask of the impulses."""
    low, high = image.min(), image.max()
    kind = sample_key(rng, {"salt_and_pepper": 3, "hot": 4, "stuck": 1, "uniform": 1})
    density_range = (3e-5, 5e-3) if kind == "hot" else (2e-4, 0.3)
    density = sample_log_uniform(rng, *density_range)
    shape = image.shape if rng.random() < 0.5 else image.shape[1:]  # Per channel, or shared
    variates = rng.random(shape)
    is_single_impulse = kind == "hot" and rng.random() < 0.3
    threshold = variates.min() if is_single_impulse else density
    impulse_mask = np.broadcast_to(variates <= threshold, image.shape)
    if kind == "hot":
        signs = np.where(rng.random(shape) < rng.choice([0, 0.3]), -1, 1)
        amplitude = (high - low) * sample_log_uniform(rng, 0.1, 20)
        values = image + signs * amplitude * rng.lognormal(0, 0.7, shape)
        if rng.random() < 0.3:
            values = values.clip(low, high)
    else:
        margin = (high - low) * rng.choice([0, 0.3])
        bounds = np.array([low, high]) + margin * np.array([-1, 1])
        fractions_by_kind = {
            "salt_and_pepper": rng.integers(2, size=shape),
            "uniform": rng.random(shape),
            "stuck": rng.integers(2),
        }
        values = bounds[0] + np.ptp(bounds) * fractions_by_kind[kind]
    return np.where(impulse_mask, values, image).astype(np.float32), impulse_mask


def _sample_normal(rng, shape):
    """Return float32 standard normal noise."""
    return rng.standard_normal(shape, np.float32)


def _sample_grain(rng, shape, blur_sigma):
    """Return blurred noise of unit variance, a random fraction of which all channels share."""
    shared_fraction = rng.choice([0, 1, rng.random()])
    shared_noise, channel_noise = _sample_normal(rng, (1, *shape[1:])), _sample_normal(rng, shape)
    noise = shared_fraction**0.5 * shared_noise + (1 - shared_fraction) ** 0.5 * channel_noise
    noise = blur_gaussian(noise, blur_sigma)
    return noise / noise.std()


def _sample_sigma_field(rng, size, probability):
    """Return, with `probability`, a (size, size) factor on sigma whose RMS is 1; otherwise 1.0.

    The factor grows radially, varies smoothly, or steps down at a straight line.
    """
    if rng.random() > probability:
        return 1.0
    y, x = np.indices((size, size), np.float32) / size - rng.uniform(0.3, 0.7, (2, 1, 1))
    kind = sample_key(rng, {"radial": 2, "smooth": 1, "step": 1.5})
    if kind == "radial":
        field = 1 + sample_log_uniform(rng, 1.5, 12) * (y**2 + x**2)
    elif kind == "smooth":
        log_sigma = rng.uniform(0.2, 0.6)
        field = np.exp(log_sigma * generate_smooth_field(rng, size, size * rng.uniform(0.4, 1)))
    else:
        angle = rng.integers(4) * np.pi / 2 + (rng.random() < 0.3) * rng.uniform(0, 2)
        half_plane = np.cos(angle) * y + np.sin(angle) * x > 0
        field = np.where(half_plane, 1, sample_log_uniform(rng, 0.01, 0.6))
    return (field / np.sqrt(np.mean(field**2))).astype(np.float32)


def _sample_local_variation(rng, size):
    """Return a (size, size) factor on sigma near 1, since real noise varies between patches."""
    feature_size = sample_log_uniform(rng, 3, 40)
    log_sigma = rng.choice([0, rng.uniform(0.05, 0.35)])
    return np.exp(log_sigma * generate_smooth_field(rng, size, feature_size))


def _create_detector_blur(rng):
    """Return a function that applies a random blur: an anisotropic core plus a faint, wide halo.

    The sigma of the core is up to about one pixel. Sometimes the core blurs only along rows.
    """
    core_sigma = rng.uniform(0.33, 0.5 if rng.random() < 0.6 else 1.0)
    axis_sigmas = core_sigma * rng.lognormal(0, 0.1, 2)
    axis_sigmas[0] *= rng.random() < 0.8
    halo_sigma, halo_weight = rng.uniform(1, 3), rng.choice([0, rng.uniform(0, 0.5)])

    def blur_image(image):
        """Return the blurred (n_channels, height, width) `image`."""
        core = ndimage.gaussian_filter(image, (0, *axis_sigmas))
        return (core + halo_weight * blur_gaussian(core, halo_sigma)) / (1 + halo_weight)

    return blur_image


def _quantize_image(image):
    """Return `image` clipped to [0, 1] and rounded to 256 levels."""
    return np.rint(image.clip(0, 1) * 255) / 255


def _quantize_sample(sample):
    """Return `sample` with its noisy image stored as 8 bits."""
    return replace(sample, noisy=_quantize_image(sample.noisy), limits=(0, 1))
