"""Generators of clean stacks: float32, shape (n_planes, n_channels, size, size), from 0 to 1."""

import numpy as np
from scipy import ndimage

from tools.simulate.subjects import (
    NATURAL_SUBJECTS,
    SCIENTIFIC_SUBJECTS,
    draw_subject,
    generate_smooth_field,
    sample_log_uniform,
)

MOTION_MARGIN = 24  # Pixels of scene around a frame, which motion can bring into view


def simulate_video(rng, n_planes, size, n_channels, photographs):
    """Return a background and an occluding foreground that translate and deform independently."""
    padded_size = size + 2 * MOTION_MARGIN
    subject_weights = SCIENTIFIC_SUBJECTS if rng.random() < 0.2 else NATURAL_SUBJECTS
    background, foreground = (
        draw_subject(rng, 2 * padded_size, n_channels, photographs, subject_weights)
        for _ in range(2)
    )
    foreground_mask = generate_smooth_field(rng, 2 * padded_size, padded_size) > rng.uniform(0, 2)
    background_velocity, foreground_velocity = (_sample_velocity(rng, size) for _ in range(2))

    def warp_layer(layer, velocity, time):
        """Return the view of `layer` in frame `time`, reduced by a factor of 1.5."""
        displacement = velocity * (time - n_planes / 2)
        coordinates = 1.5 * (np.indices((size, size)) + MOTION_MARGIN + displacement)
        return np.array(
            [ndimage.map_coordinates(channel, coordinates, mode="mirror") for channel in layer]
        )

    frames = []
    for time in range(n_planes):
        alpha = warp_layer(np.float32([foreground_mask]), foreground_velocity, time).clip(0, 1)
        background_frame = warp_layer(background, background_velocity, time)
        foreground_frame = warp_layer(foreground, foreground_velocity, time)
        frames.append(background_frame + alpha * (foreground_frame - background_frame))
    return np.float32(frames).clip(0, 1)


def _sample_velocity(rng, size):
    """Return a (2, size, size) velocity in pixels per frame: a translation plus a smooth field."""
    translation = sample_log_uniform(rng, 0.1, 2.5) * rng.standard_normal((2, 1, 1))
    amplitude = sample_log_uniform(rng, 0.03, 0.8)
    deformation = np.array([generate_smooth_field(rng, size, 40) for _ in range(2)])
    return translation + amplitude * deformation


def simulate_volume(rng, n_planes, size, n_channels, _photographs):
    """Return slices through folded tissue layers, at a random slice spacing."""
    feature_size, spacing = sample_log_uniform(rng, 2, 6), sample_log_uniform(rng, 0.4, 3)
    shape = n_planes, size, size
    level_set, texture = (
        ndimage.gaussian_filter(rng.standard_normal(shape), (sigma / spacing, sigma, sigma))
        for sigma in (feature_size, feature_size / 2.5)
    )
    level_set = level_set / level_set.std() + 0.15 * texture / texture.std()
    thresholds = np.sort(rng.normal(0, 0.8, 3))[:, None, None, None]
    layers = np.tanh((level_set - thresholds) * rng.uniform(1, 3) * feature_size)
    contrasts = rng.normal(0, 0.12, 3) + rng.normal(0, 0.02, (n_channels, 3))
    return np.float32(0.5 + np.einsum("ct,tzyx->zcyx", contrasts, layers)).clip(0, 1)
