"""A camera pipeline with random parameters, from photons on a Bayer sensor to a JPEG file."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

from tools.simulate.subjects import blur_gaussian, compute_luma, sample_log_uniform

# Bilinear interpolation of the red or blue sites, and of the green sites
_RED_BLUE_KERNEL = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 4
_GREEN_KERNEL = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]], np.float32) / 4


def simulate_camera_pair(rng, scene):
    """Return the (3, size, size) `scene` as one random camera renders it without and with noise."""
    # Invert the tone curve, colour matrix and white balance to get the sensor's linear values.
    size = scene.shape[1]
    gamma, toe = rng.uniform(1.8, 2.5), sample_log_uniform(rng, 0.002, 0.03)
    white_balance = np.float32([rng.uniform(1.4, 2.6), 1, rng.uniform(1.3, 2.6)])[:, None, None]
    crosstalk = rng.uniform(0.2, 1, (3, 3)) * [[0, 1, 0.3], [0.6, 0, 0.6], [0.2, 1, 0]]
    crosstalk *= rng.uniform(0, 0.35)
    rgb_to_sensor = (crosstalk + np.diag(1 - crosstalk.sum(axis=1))).astype(np.float32)
    black, white = toe ** (1 / gamma), (1 + toe) ** (1 / gamma)
    linear_rgb = (scene * (white - black) + black) ** gamma - toe
    sensor_rgb = np.einsum("sc,cyx->syx", rgb_to_sensor, linear_rgb) / white_balance

    bayer_mask = np.zeros((3, size, size), np.float32)
    bayer_mask[0, ::2, ::2] = 1
    bayer_mask[1, 1::2, ::2] = bayer_mask[1, ::2, 1::2] = 1
    bayer_mask[2, 1::2, 1::2] = 1
    clean_mosaic = (sensor_rgb * bayer_mask).sum(axis=0)
    is_raw = rng.random() < 0.45  # Developed with next to no noise reduction
    gain = sample_log_uniform(rng, 2.5e-4, 3e-2 if is_raw else 2e-2)  # The signal of one photon
    read_sigma = gain * sample_log_uniform(rng, 0.4, 3)
    sigmas = np.sqrt(gain * clean_mosaic.clip(0) + read_sigma**2)
    noisy_mosaic = clean_mosaic + sigmas * rng.standard_normal(clean_mosaic.shape, np.float32)

    demosaic = _create_demosaicker(rng, bayer_mask)
    luma_blur = 0 if is_raw or rng.random() < 0.4 else rng.uniform(0.4, 1)
    chroma_blur = rng.uniform(0, 0.7) if is_raw else sample_log_uniform(rng, 0.6, 4)
    # In-camera noise reduction is stronger at higher noise.
    coring_threshold = 0 if is_raw or rng.random() < 0.5 else gain**0.5 * rng.uniform(0.3, 1.2)
    sharpening = 0 if rng.random() < 0.3 + 0.5 * is_raw else rng.uniform(0.2, 1.3)
    sharpening_radius = rng.uniform(0.7, 1.6)
    min_value = rng.choice([0, -np.inf])

    def develop_mosaic(mosaic):
        """Return `mosaic` demosaicked, colour-corrected, tone-mapped and filtered."""
        linear = demosaic(mosaic.clip(min_value)[None] * bayer_mask * white_balance)
        linear = np.einsum("cs,syx->cyx", np.linalg.inv(rgb_to_sensor), linear)
        image = ((linear.clip(0, 1) + toe) ** (1 / gamma) - black) / (white - black)
        luma = compute_luma(image)
        chroma = blur_gaussian(image - luma, chroma_blur)
        luma = blur_gaussian(luma, luma_blur)
        if coring_threshold:  # Attenuates weak detail and preserves strong detail.
            detail = luma - blur_gaussian(luma, 1.1)
            luma -= 0.8 * detail / (1 + (detail / coring_threshold) ** 2)
        if sharpening:
            luma += sharpening * (luma - blur_gaussian(luma, sharpening_radius))
        return (luma + chroma).clip(0, 1).astype(np.float32)

    clean, noisy = develop_mosaic(clean_mosaic), develop_mosaic(noisy_mosaic)
    if not is_raw and rng.random() < 0.35:  # An edge-preserving chroma filter leaves luma noise.
        luma_noise = compute_luma(noisy - clean)
        noisy = clean + luma_noise + rng.uniform(0, 0.4) * (noisy - clean - luma_noise)
    return clean, noisy


def _create_demosaicker(rng, bayer_mask):
    """Return a random demosaicking function: bilinear, or by colour differences from green."""
    is_bilinear, is_edge_directed = rng.random() < 0.15, rng.random() < 0.6

    def convolve_image(image, kernel):
        """Convolve with a boundary mode that preserves the Bayer phase."""
        return ndimage.convolve(image, kernel, mode="mirror")

    def demosaic_samples(samples):
        """Return the RGB image for `samples`, which is 0 outside `bayer_mask`."""
        if is_bilinear:
            kernels = _RED_BLUE_KERNEL, _GREEN_KERNEL, _RED_BLUE_KERNEL
            return np.array(list(map(convolve_image, samples, kernels, strict=True)))
        mosaic = samples.sum(axis=0)
        taps = np.float32([[-1, 2, 2, 2, -1]]) / 4
        x_estimate, y_estimate = convolve_image(mosaic, taps), convolve_image(mosaic, taps.T)
        x_weight = 0.5
        if is_edge_directed:  # Favour the direction with the smaller gradient.
            derivative = np.float32([[1, 0, -1]])
            x_energy, y_energy = (
                convolve_image(abs(convolve_image(mosaic, kernel)), _RED_BLUE_KERNEL) ** 2 + 1e-12
                for kernel in (derivative, derivative.T)
            )
            x_weight = y_energy / (x_energy + y_energy)
        green = np.where(bayer_mask[1], mosaic, x_weight * x_estimate + (1 - x_weight) * y_estimate)
        red, blue = (
            green + convolve_image((mosaic - green) * bayer_mask[channel], _RED_BLUE_KERNEL)
            for channel in (0, 2)
        )
        return np.array([red, green, blue])

    return demosaic_samples


def magnify_image(image, zoom):
    """Return `image` magnified by `zoom` >= 1 about its top left corner, in the same shape."""
    size = image.shape[1]
    box = 0, 0, size / zoom, size / zoom
    return np.array(
        [Image.fromarray(channel).resize((size, size), Image.BICUBIC, box) for channel in image]
    )


def downscale_image(image, size):
    """Return `image` resampled to shape (n_channels, size, size)."""
    return np.array(
        [Image.fromarray(channel).resize((size, size), Image.LANCZOS) for channel in image]
    )


def apply_jpeg_compression(rng, image, quality_range=(62, 99)):
    """Return `image`, from 0 to 1, after a JPEG round trip of random quality and subsampling."""
    pixels = np.moveaxis(np.rint(image.clip(0, 1) * 255).astype(np.uint8), 0, 2).squeeze()
    stream = io.BytesIO()
    quality, subsampling = int(rng.integers(*quality_range)), int(rng.choice([0, 1, 2, 2]))
    Image.fromarray(pixels).save(stream, "JPEG", quality=quality, subsampling=subsampling)
    return np.moveaxis(np.atleast_3d(np.array(Image.open(stream), np.float32)), 2, 0) / 255
